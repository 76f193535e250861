//! A bounded queue of background jobs. It has threads only while it has jobs.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::fork;
use crate::parallel::{CORE_COUNT, create_compiler_thread};

const MAX_WAITING: usize = 64;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct Background {
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    workers: usize,
}

impl Background {
    /// Queues `job`. Returns false if the queue is full.
    pub fn submit(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) -> bool {
        if fork::is_child() {
            return false;
        }
        let mut state = self.state.lock();
        // Most cores are left to the program itself.
        if state.workers < CORE_COUNT.div_ceil(4).min(4) {
            let queue = self.clone();
            state.workers +=
                usize::from(create_compiler_thread().spawn(move || queue.run_worker()).is_ok());
        }
        let has_capacity = state.workers > 0 && state.waiting.len() < MAX_WAITING;
        if has_capacity {
            state.waiting.push_back(Box::new(job));
        }
        has_capacity
    }

    /// Waits until every job has run.
    pub fn finish(&self) {
        if !fork::is_child() {
            self.idle.wait_while(&mut self.state.lock(), |state| state.workers > 0);
        }
    }

    fn run_worker(&self) {
        let mut state = self.state.lock();
        while let Some(job) = state.waiting.pop_front() {
            // A panic has been reported by its hook, and must not leave `finish` waiting.
            MutexGuard::unlocked(&mut state, || catch_unwind(AssertUnwindSafe(job)).ok());
        }
        state.workers -= 1;
        self.idle.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_bounded_and_runs_every_accepted_job() {
        let (queue, count) = (Arc::<Background>::default(), Arc::new(Mutex::new(0)));
        let blocked = count.lock();
        let accepted = (0..1000).filter(|_| {
            let count = count.clone();
            queue.submit(move || *count.lock() += 1)
        });
        let accepted = accepted.count();
        assert!((MAX_WAITING..=MAX_WAITING + 4).contains(&accepted));
        drop(blocked);
        queue.finish();
        assert_eq!(*count.lock(), accepted);
    }
}
