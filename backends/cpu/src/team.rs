//! The threads of a rayon pool that run one caller's jobs.
//!
//! Waking a thread takes tens of microseconds, which is as long as many ops. So a worker spins for
//! the caller's next job before it returns to the pool, and the caller never waits for a worker
//! that has not started.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::time::{Duration, Instant};

use einsmith_threads::{count_forks, count_threads, spawn_task};
use parking_lot::Mutex;

/// How long a worker spins for another job.
const SPIN_TIMEOUT: Duration = Duration::from_micros(200);

/// After this long a worker exits as soon as it is idle, so that the pool's other tasks do not
/// starve.
const WORKER_TIMEOUT: Duration = Duration::from_millis(20);

thread_local!(static WORKER: RefCell<Option<Worker>> = const { RefCell::new(None) });

/// A value padded to two cache lines, because processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct CachePadded<T>(pub T);

/// Work that any number of threads may join. It has no unclaimed tasks once it returns on one
/// thread.
struct Job<'a> {
    work: &'a (dyn Fn(&Worker) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn run(&self, worker: &Worker) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(worker))) {
            *self.panic.lock() = Some(panic);
        }
    }
}

/// The slot through which one thread publishes a job.
#[derive(Default)]
struct JobSlot {
    /// The worker limit, plus [`Self::WORKER_INCREMENT`] for each worker that has joined or is
    /// trying to.
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
}

impl JobSlot {
    const WORKER_INCREMENT: u64 = 1 << 32;

    fn has_capacity(state: u64) -> bool {
        state / Self::WORKER_INCREMENT < state % Self::WORKER_INCREMENT
    }

    fn close(&self) {
        self.state.fetch_and(!(Self::WORKER_INCREMENT - 1), SeqCst);
    }

    /// Runs the job if the slot is below its worker limit, and returns whether it was.
    fn join_job(&self, worker: &Worker) -> bool {
        if !Self::has_capacity(self.state.load(Relaxed)) {
            return false;
        }
        let is_admitted = Self::has_capacity(self.state.fetch_add(Self::WORKER_INCREMENT, SeqCst));
        if is_admitted {
            // SAFETY: the job was stored before the slot opened, and lives until all workers have
            // left it.
            unsafe { &*self.job.load(Relaxed) }.run(worker);
            self.close();
        }
        self.state.fetch_sub(Self::WORKER_INCREMENT, SeqCst);
        is_admitted
    }
}

struct ThreadTeam {
    /// Whether each worker is running or has been spawned. Worker 0 is the caller.
    is_active: Box<[AtomicBool]>,
    /// One for each worker, and a last one for the parent job.
    job_slots: Box<[CachePadded<JobSlot>]>,
    /// [`count_forks`] at creation. A forked child has none of the threads that these fields count.
    fork_count: usize,
}

impl ThreadTeam {
    /// Spawns the inactive workers among the first `worker_count`. Waking a thread is slow, so this
    /// spawns two, and each of those two more.
    fn spawn_workers(self: &Arc<Self>, worker_count: usize) {
        let try_claim = |&worker_index: &usize| {
            !self.is_active[worker_index].load(SeqCst)
                && !self.is_active[worker_index].swap(true, SeqCst)
        };
        for worker_index in (1..=worker_count).filter(try_claim).take(2) {
            let new_worker = Worker { team: self.clone(), worker_index };
            spawn_task(move || new_worker.run_worker());
        }
    }

    /// Spawns workers for the open job with the highest worker limit.
    fn spawn_for_open_jobs(self: &Arc<Self>) {
        let open = self.job_slots.iter().map(|slot| slot.0.state.load(SeqCst));
        let limits = open
            .filter(|&state| JobSlot::has_capacity(state))
            .map(|state| state % JobSlot::WORKER_INCREMENT);
        self.spawn_workers(limits.max().unwrap_or(0) as usize);
    }
}

/// A thread of a team.
#[derive(Clone)]
pub(crate) struct Worker {
    team: Arc<ThreadTeam>,
    /// Its index in the team, which is the same for every job.
    pub worker_index: usize,
}

impl Worker {
    /// This thread as a worker of the team that spawned it, or else of its own. This starts the
    /// pool.
    pub fn current() -> Self {
        let create_team = || {
            let size = count_threads();
            let is_active =
                (0..size).map(|worker_index| AtomicBool::new(worker_index == 0)).collect();
            let job_slots = (0..=size).map(|_| CachePadded::default()).collect();
            Self {
                team: Arc::new(ThreadTeam { is_active, job_slots, fork_count: count_forks() }),
                worker_index: 0,
            }
        };
        // Thread-local storage is unavailable during thread exit, so a new team is created then.
        let cached = WORKER.try_with(|worker| {
            let mut worker = worker.borrow_mut();
            worker.take_if(|worker| worker.team.fork_count != count_forks());
            worker.get_or_insert_with(create_team).clone()
        });
        cached.unwrap_or_else(|_| create_team())
    }

    /// The number of threads in the pool.
    pub fn team_size(&self) -> usize {
        self.team.is_active.len()
    }

    /// Runs `work` on this thread, and on up to `threads - 1` workers that join before it returns.
    ///
    /// `work` must not submit a job itself.
    pub fn submit_job(&self, threads: usize, work: &(dyn Fn(&Self) + Sync)) {
        self.submit_to_slot(self.worker_index, threads, work);
    }

    /// The same on the whole team, for `work` that calls [`Self::submit_job`] and
    /// [`Self::join_any_job`].
    pub fn run_parent_job(&self, work: &(dyn Fn(&Self) + Sync)) {
        self.submit_to_slot(self.team_size(), self.team_size(), work);
    }

    /// Joins a job that another worker has submitted, and returns whether there was one.
    pub fn join_any_job(&self) -> bool {
        self.team.job_slots[..self.team_size()].iter().any(|slot| slot.0.join_job(self))
    }

    fn submit_to_slot(&self, index: usize, threads: usize, work: &(dyn Fn(&Self) + Sync)) {
        let (slot, job) = (&self.team.job_slots[index].0, Job { work, panic: Mutex::new(None) });
        slot.job.store((&raw const job).cast_mut().cast(), Relaxed);
        slot.state.fetch_add(threads as u64 - 1, SeqCst);
        self.team.spawn_workers(threads - 1);
        job.run(self);
        slot.close();
        let mut wait = SpinWait::default();
        while slot.state.load(SeqCst) != 0 {
            wait.run_spin_iteration();
        }
        slot.job.store(null_mut(), Relaxed);
        if let Some(panic) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }

    /// The body of a spawned worker's rayon task.
    fn run_worker(self) {
        let previous = WORKER.replace(Some(self.clone()));
        // A busy pool may run this task on the caller's thread, which then has no open job.
        if !previous.as_ref().is_some_and(|previous| Arc::ptr_eq(&previous.team, &self.team)) {
            self.poll_for_jobs();
        }
        WORKER.set(previous);
        self.team.is_active[self.worker_index].store(false, SeqCst);
        // A job that was submitted concurrently saw this worker as active, and did not spawn it.
        self.team.spawn_for_open_jobs();
    }

    fn poll_for_jobs(&self) {
        self.team.spawn_for_open_jobs();
        let (mut wait, start) = (SpinWait::default(), Instant::now());
        let mut deadline = start + SPIN_TIMEOUT;
        loop {
            if self.team.job_slots[self.team_size()].0.join_job(self) || self.join_any_job() {
                deadline = (Instant::now() + SPIN_TIMEOUT).min(start + WORKER_TIMEOUT);
            } else if wait.run_spin_iteration() && Instant::now() >= deadline {
                return;
            }
        }
    }
}

/// The state of a spin loop.
#[derive(Default)]
pub(crate) struct SpinWait(usize);

impl SpinWait {
    /// Spins once. Periodically it yields to the scheduler instead, and returns true.
    pub fn run_spin_iteration(&mut self) -> bool {
        const SPINS_PER_YIELD: usize = 256;
        self.0 = (self.0 + 1) % SPINS_PER_YIELD;
        if self.0 == 0 {
            std::thread::yield_now()
        } else {
            std::hint::spin_loop()
        }
        self.0 == 0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use rayon::ThreadPoolBuilder;

    use super::*;

    #[test]
    fn every_thread_of_the_pool_joins_job_after_job() {
        let (pool, barrier) = (ThreadPoolBuilder::new().num_threads(5).build(), Barrier::new(5));
        pool.unwrap().install(|| {
            for iteration in 0..40 {
                let joined = AtomicUsize::new(0);
                Worker::current().submit_job(5, &|worker| {
                    joined.fetch_or(1 << worker.worker_index, Relaxed);
                    barrier.wait();
                });
                assert_eq!(joined.into_inner(), 0b11111);
                // The next job finds the workers spinning, exiting or inactive.
                std::thread::sleep(SPIN_TIMEOUT * iteration / 20);
            }
        });
    }

    #[test]
    fn a_workers_panic_reaches_the_caller() {
        let (pool, barrier) = (ThreadPoolBuilder::new().num_threads(2).build(), Barrier::new(2));
        let work = |worker: &Worker| {
            barrier.wait();
            if worker.worker_index == 1 {
                resume_unwind(Box::new(7));
            }
        };
        let submit_job = AssertUnwindSafe(|| Worker::current().submit_job(2, &work));
        let panic = pool.unwrap().install(|| catch_unwind(submit_job)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&7));
    }
}
