//! Distribution of indexed tasks over the threads of the caller's rayon pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use einsmith_core::Result;
use einsmith_core::backend::Address;
use smallvec::SmallVec;

use crate::memory::with_workspace;
use crate::team::{CachePadded, Worker};

/// Consecutive tasks that no thread has claimed yet.
struct TaskRange {
    next: AtomicUsize,
    end: usize,
}

impl TaskRange {
    fn new(Range { start, end }: Range<usize>) -> CachePadded<Self> {
        CachePadded(Self { next: AtomicUsize::new(start), end })
    }

    /// Adjacent tasks access adjacent memory, so they are claimed in batches. Batches shrink
    /// towards the end, so that all threads finish together.
    fn claim(&self) -> Option<Range<usize>> {
        let remaining =
            self.end.checked_sub(self.next.load(Ordering::Relaxed)).filter(|&n| n > 0)?;
        let count = remaining.div_ceil(4);
        let start = self.next.fetch_add(count, Ordering::Relaxed);
        Some(start..self.end.min(start + count))
    }
}

/// The tasks of one thread. It starts on the same range in every op, whose data may be in its
/// cache, and then steals from the other ranges.
pub(crate) struct TaskQueue<'a> {
    claimed: Range<usize>,
    ranges: &'a [CachePadded<TaskRange>],
    /// The ranges that may have unclaimed tasks. The indices wrap around.
    open: Range<usize>,
}

impl Iterator for TaskQueue<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        while self.claimed.is_empty() && !self.open.is_empty() {
            match self.ranges[self.open.start % self.ranges.len()].0.claim() {
                Some(batch) => self.claimed = batch,
                None => self.open.start += 1,
            }
        }
        self.claimed.next()
    }
}

/// What a thread does with its tasks and its workspace.
type TaskFunction<'a> = &'a (dyn Fn(TaskQueue<'_>, Address) + Sync);

/// Runs `work` on up to `max_threads` threads, the caller's among them, each with its own
/// workspace.
///
/// If it fails, no task has been started.
#[inline]
pub(crate) fn run_tasks(
    tasks: usize,
    max_threads: usize,
    workspace_bytes: usize,
    work: TaskFunction<'_>,
) -> Result<()> {
    // Small work never starts rayon's global pool.
    let requested = max_threads.min(tasks);
    match (requested > 1).then(Worker::current).filter(|caller| caller.team_size() > 1) {
        Some(caller) => run_tasks_in_team(
            &caller,
            requested.min(caller.team_size()),
            tasks,
            workspace_bytes,
            work,
        ),
        None => with_workspace(workspace_bytes, |workspace| {
            work(TaskQueue { claimed: 0..tasks, ranges: &[], open: 0..0 }, workspace);
        }),
    }
}

#[inline(never)]
fn run_tasks_in_team(
    caller: &Worker,
    threads: usize,
    tasks: usize,
    workspace_bytes: usize,
    work: TaskFunction<'_>,
) -> Result<()> {
    let ranges: SmallVec<_, 16> =
        (0..threads).map(|index| TaskRange::new(split_range(tasks, threads, index))).collect();
    with_workspace(workspace_bytes, |caller_workspace| {
        caller.submit_job(threads, &|&Worker { worker_index, .. }| {
            let queue = TaskQueue {
                claimed: 0..0,
                ranges: &ranges,
                open: worker_index..worker_index + threads,
            };
            if worker_index == caller.worker_index {
                work(queue, caller_workspace);
            } else {
                // If a worker cannot allocate its workspace, the other threads steal its tasks.
                _ = with_workspace(workspace_bytes, |workspace| work(queue, workspace));
            }
        });
    })
}

/// Copies `bytes`, on several threads if they are many.
///
/// # Safety
/// Both ranges are valid and do not overlap, and the caller has exclusive access to the target.
pub(crate) unsafe fn copy(source: Address, target: Address, bytes: usize) -> Result<()> {
    const TASK_BYTES: usize = 1 << 20;
    let tasks = (bytes / TASK_BYTES).max(1);
    run_tasks(tasks, tasks, 0, &|queue, _| {
        for Range { start, end } in queue.map(|task| split_range(bytes, tasks, task)) {
            // SAFETY: the caller guarantees that the ranges are valid, and each task copies a
            // disjoint partition.
            unsafe {
                ((target + start) as *mut u8)
                    .copy_from_nonoverlapping((source + start) as _, end - start)
            };
        }
    })
}

/// Partition `index` of `0..len`, which is split into `partition_count` nearly equal ranges.
pub(crate) fn split_range(len: usize, partition_count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / partition_count) + index.min(len % partition_count);
    start(index)..start(index + 1)
}
