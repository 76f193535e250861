//! Which thread of a block runs next.
//!
//! A thread runs until it blocks, and a warp runs as far ahead of the others as barriers allow. So
//! a missing barrier reliably gives a wrong result.

use std::ops::Range;

/// Threads that wait for each other: `size` of them, starting at a multiple of `size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub first: usize,
    pub size: usize,
}

/// A barrier at which some of a group's threads are waiting.
#[derive(Clone, Copy)]
struct BarrierState {
    group: Group,
    /// The members that have neither arrived nor returned.
    pending_count: usize,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// The threads that can run. The last runs first.
    ready: Vec<usize>,
    returned: Vec<bool>,
    barriers: Vec<BarrierState>,
    /// Varies the order of threads from one barrier to the next.
    release_count: u32,
}

impl Scheduler {
    pub fn start(&mut self, threads: usize) {
        self.returned.clear();
        self.returned.resize(threads, false);
        self.release(Group { first: 0, size: threads });
    }

    pub fn next(&mut self) -> Option<usize> {
        self.ready.pop()
    }

    /// Whether some thread is waiting for this group.
    pub fn has_waiters(&self, group: Group) -> bool {
        self.barriers.iter().any(|barrier| barrier.group == group)
    }

    /// Blocks the running thread until the rest of `group` has arrived or returned.
    pub fn arrive(&mut self, group: Group) {
        if !self.has_waiters(group) {
            let pending_count =
                self.list_members(group).filter(|&thread| !self.returned[thread]).count();
            self.barriers.push(BarrierState { group, pending_count });
        }
        self.decrement_pending(|other| other == group);
    }

    /// Notes that a thread has returned, so that nothing waits for it.
    pub fn finish(&mut self, thread: usize) {
        self.returned[thread] = true;
        self.decrement_pending(|group| (group.first..group.first + group.size).contains(&thread));
    }

    /// A group that is blocked. If no thread is ready, it is deadlocked.
    pub fn find_blocked_group(&self) -> Option<Group> {
        self.barriers.first().map(|barrier| barrier.group)
    }

    fn list_members(&self, group: Group) -> Range<usize> {
        group.first..(group.first + group.size).min(self.returned.len())
    }

    fn decrement_pending(&mut self, applies: impl Fn(Group) -> bool) {
        for index in (0..self.barriers.len()).rev() {
            let barrier = &mut self.barriers[index];
            barrier.pending_count -= usize::from(applies(barrier.group));
            if barrier.pending_count == 0 {
                let group = self.barriers.swap_remove(index).group;
                self.release(group);
            }
        }
    }

    fn release(&mut self, group: Group) {
        let start = self.ready.len();
        self.ready.extend(self.list_members(group).filter(|&thread| !self.returned[thread]));
        // The Thue-Morse sequence is aperiodic, so each barrier of a loop is released in both
        // orders.
        self.release_count = self.release_count.wrapping_add(1);
        if self.release_count.count_ones() % 2 == 1 {
            self.ready[start..].reverse();
        }
    }
}
