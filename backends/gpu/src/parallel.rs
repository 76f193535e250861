//! A parallel map for slow jobs.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use einsmith_core::Result;
use parking_lot::Mutex;

/// Compilers recurse deeply, and expect a main thread's stack.
const STACK_BYTES: usize = 8 << 20;

pub(crate) static CORE_COUNT: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));

pub(crate) fn create_compiler_thread() -> thread::Builder {
    thread::Builder::new().name("einsmith-compiler".into()).stack_size(STACK_BYTES)
}

/// Maps `items` on up to a thread for each core, and stops at the first error.
///
/// The threads are not rayon's: a blocked rayon worker steals other jobs, and one of those may wait
/// for the kernel that the same worker is compiling.
pub(crate) fn map<T: Sync, U: Send>(
    items: &[T],
    job: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let results = Mutex::new(Vec::with_capacity(items.len()));
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in indices.take_while(|&index| index < items.len()) {
            let result = job(&items[index]);
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            results.lock().push((index, result));
        }
    };
    thread::scope(|scope| {
        for _ in 1..items.len().min(*CORE_COUNT) {
            // If no thread can be spawned, the caller does the work.
            create_compiler_thread().spawn_scoped(scope, work).ok();
        }
        work();
    });
    let mut results = results.into_inner();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Pre-faults the pages of a large `target`, on several threads. A driver's copy would take those
/// page faults serially, which costs about as much as the transfer.
///
/// # Safety
/// The caller has exclusive access to `target`, and does not need its contents.
pub(crate) unsafe fn touch_pages(target: *mut [u8]) -> Result<()> {
    /// An allocator tends to serve smaller blocks from pages that it has used before.
    const FRESH_BYTES: usize = 32 << 20;
    const TASK_BYTES: usize = 8 << 20;
    const PAGE_BYTES: usize = 4096;
    let (start, bytes) = (target.cast::<u8>() as usize, target.len());
    if bytes < FRESH_BYTES {
        return Ok(());
    }
    let touch = |&first: &usize| {
        for offset in (first..bytes.min(first + TASK_BYTES)).step_by(PAGE_BYTES) {
            // SAFETY: the byte is within the target, and in this task's part of it.
            unsafe { ((start + offset) as *mut u8).write_volatile(0) };
        }
        Ok(())
    };
    map(&Vec::from_iter((0..bytes).step_by(TASK_BYTES)), touch).map(drop)
}
