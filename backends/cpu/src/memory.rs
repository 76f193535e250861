//! Host memory. Large blocks are kept for reuse, because faulting fresh pages in costs more than
//! most contractions that fill them.

use std::alloc::{Layout, alloc, dealloc};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use einsmith_core::backend::Address;
use einsmith_core::host_memory::{HUGE_PAGE, advise_huge_pages};
use einsmith_core::{Error, MemoryUsage, Result};
use parking_lot::Mutex;

use crate::memory_limits;

/// The size of a cache line.
pub(crate) const CACHE_LINE: usize = 64;

/// The size of a core's L2 cache, or zero where it is not known.
pub(crate) static L2_CACHE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    std::cfg_select! {
        all(target_os = "linux", target_env = "gnu") => {
            // SAFETY: it takes any number, and gives -1 for one that it does not know.
            unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) }.max(0) as usize
        }
        _ => { 0 }
    }
});

/// Below this size the global allocator reuses memory by itself.
const MIN_POOLED_BYTES: usize = 64 << 10;

/// From this size on, the system may take an idle block's pages back when it is short of memory.
const MIN_RECLAIMABLE_BYTES: usize = 16 << 20;

const MAX_IDLE_BLOCKS: usize = 32;
const MAX_IDLE_BYTES: u64 = 8 << 30;

/// Memory from the global allocator, which goes back to it when dropped.
struct Allocation {
    address: Address,
    layout: Layout,
}

impl Allocation {
    fn new(layout: Layout) -> Option<Self> {
        // SAFETY: every caller asks for a size above zero.
        let address = unsafe { alloc(layout) } as Address;
        (address != 0).then(|| {
            advise_huge_pages(address, layout.size());
            Self { address, layout }
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the address with this layout.
        unsafe { dealloc(self.address as *mut u8, self.layout) }
    }
}

/// Pooled sizes are rounded up by at most an eighth, so that similar requests share blocks.
fn compute_layout(bytes: usize) -> Option<Layout> {
    if bytes < MIN_POOLED_BYTES {
        // Cache-line alignment takes the allocator's slow path, which is significant for small
        // tensors.
        return Layout::from_size_align(bytes, if bytes < 2048 { 16 } else { CACHE_LINE }).ok();
    }
    let size = bytes.checked_next_multiple_of(1 << (bytes.ilog2() - 3))?;
    let alignment = if size < HUGE_PAGE { CACHE_LINE } else { HUGE_PAGE };
    Some(Layout::from_size_align(size, alignment).ok()?.pad_to_align())
}

fn create_memory_error(bytes: usize) -> Error {
    Error::OutOfMemory { device: "cpu".into(), bytes }
}

/// An allocator that keeps the blocks that were released last.
#[derive(Default)]
pub(crate) struct Pool {
    /// Oldest first.
    idle: Mutex<VecDeque<Allocation>>,
    allocated_bytes: AtomicUsize,
}

impl Pool {
    /// Allocates `bytes > 0` of uninitialised memory.
    pub fn allocate(&self, bytes: usize) -> Result<Address> {
        let allocation = compute_layout(bytes).and_then(|layout| {
            self.take_idle(layout).or_else(|| Allocation::new(layout)).or_else(|| {
                self.idle.lock().clear();
                Allocation::new(layout)
            })
        });
        let allocation = allocation.ok_or_else(|| create_memory_error(bytes))?;
        self.allocated_bytes.fetch_add(allocation.layout.size(), Relaxed);
        Ok(std::mem::ManuallyDrop::new(allocation).address)
    }

    /// # Safety
    /// `address` came from `allocate(bytes)` and is not used again.
    pub unsafe fn release(&self, address: Address, bytes: usize) {
        let layout = compute_layout(bytes).expect("the same size was allocated");
        let allocation = Allocation { address, layout };
        self.allocated_bytes.fetch_sub(layout.size(), Relaxed);
        if bytes < MIN_POOLED_BYTES || layout.size() as u64 > MAX_IDLE_BYTES {
            return;
        }
        if bytes >= MIN_RECLAIMABLE_BYTES {
            // SAFETY: the contents are dead, and a block this large is made of full pages.
            #[cfg(target_os = "linux")]
            unsafe {
                libc::madvise(address as *mut _, layout.size(), libc::MADV_FREE)
            };
        }
        let mut idle = self.idle.lock();
        idle.push_back(allocation);
        while idle.len() > MAX_IDLE_BLOCKS
            || idle.iter().map(|block| block.layout.size() as u64).sum::<u64>() > MAX_IDLE_BYTES
        {
            idle.pop_front();
        }
    }

    pub fn measure_usage(&self) -> MemoryUsage {
        let cached_bytes = self.idle.lock().iter().map(|block| block.layout.size()).sum();
        MemoryUsage { allocated_bytes: self.allocated_bytes.load(Relaxed), cached_bytes }
    }

    pub fn release_cached(&self) {
        self.idle.lock().clear();
        // SAFETY: it has no preconditions. Without it, glibc keeps freed blocks of up to 32 MiB.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        unsafe {
            libc::malloc_trim(0)
        };
    }

    /// About how many bytes [`Self::allocate`] can provide now.
    pub fn query_available_bytes(&self) -> Option<usize> {
        // A resource limit counts mapped bytes: idle blocks, and the rounding in `compute_layout`.
        let unmapped = memory_limits::query_mappable_bytes();
        let mappable =
            unmapped.map(|bytes| bytes.saturating_add(self.measure_usage().cached_bytes) / 9 * 8);
        memory_limits::query_physical_bytes().into_iter().chain(mappable).min()
    }

    fn take_idle(&self, layout: Layout) -> Option<Allocation> {
        if layout.size() < MIN_POOLED_BYTES {
            return None;
        }
        let mut idle = self.idle.lock();
        let newest = idle.iter().rposition(|block| block.layout == layout)?;
        idle.remove(newest)
    }
}

/// Calls `body` with a thread-local workspace: `bytes` of initialised memory, aligned to a cache
/// line.
pub(crate) fn with_workspace<R>(bytes: usize, body: impl FnOnce(Address) -> R) -> Result<R> {
    thread_local!(static WORKSPACES: RefCell<Vec<Allocation>> = const { RefCell::new(Vec::new()) });
    if bytes == 0 {
        return Ok(body(0));
    }
    // Thread-local storage is unavailable during thread exit, so a new buffer is allocated then.
    let cached = WORKSPACES.try_with(|cached| cached.borrow_mut().pop()).ok().flatten();
    let workspace = match cached.filter(|workspace| workspace.layout.size() >= bytes) {
        Some(workspace) => workspace,
        None => {
            // One huge page keeps packed blocks from competing for cache sets and TLB entries.
            let size =
                if bytes < MIN_POOLED_BYTES { MIN_POOLED_BYTES } else { bytes.max(HUGE_PAGE) };
            let fresh = compute_layout(size).and_then(Allocation::new);
            let fresh = fresh.ok_or_else(|| create_memory_error(bytes))?;
            // SAFETY: the allocation is new and has this size.
            unsafe { (fresh.address as *mut u8).write_bytes(0, fresh.layout.size()) };
            fresh
        }
    };
    let result = body(workspace.address);
    _ = WORKSPACES.try_with(|cached| cached.borrow_mut().push(workspace));
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_block_serves_a_similar_request() {
        let pool = Pool::default();
        let first = pool.allocate(1_000_000).unwrap();
        // SAFETY: the block was just allocated with this size.
        unsafe { pool.release(first, 1_000_000) };
        assert_eq!(pool.idle.lock().len(), 1);
        assert_eq!(pool.allocate(1_010_000).unwrap(), first);
        assert!(pool.idle.lock().is_empty());
        // SAFETY: as above.
        unsafe { pool.release(first, 1_010_000) };
    }

    #[test]
    fn idle_blocks_are_bounded() {
        let pool = Pool::default();
        let blocks: Vec<_> = (0..100).map(|_| pool.allocate(MIN_POOLED_BYTES).unwrap()).collect();
        // SAFETY: each block was allocated with this size.
        blocks.into_iter().for_each(|block| unsafe { pool.release(block, MIN_POOLED_BYTES) });
        assert_eq!(pool.idle.lock().len(), MAX_IDLE_BLOCKS);
    }

    #[test]
    fn impossible_sizes_are_errors() {
        for bytes in [usize::MAX, isize::MAX as usize, isize::MAX as usize / 2] {
            assert_eq!(Pool::default().allocate(bytes), Err(create_memory_error(bytes)));
            assert_eq!(with_workspace(bytes, |_| ()), Err(create_memory_error(bytes)));
        }
    }
}
