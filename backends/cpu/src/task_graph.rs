//! Running the steps of a program concurrently, where they do not wait for each other.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use einsmith_core::Result;

use crate::schedule::CYCLES_PER_THREAD;
use crate::team::{SpinWait, Worker};

/// Less work than this does not repay a transfer between threads.
const MIN_TASK_CYCLES: f64 = 10_000.0;

/// Steps that one thread runs sequentially.
#[derive(Default)]
struct Task {
    steps: Vec<usize>,
    /// The tasks that wait for it, and how many it waits for.
    successors: Vec<usize>,
    dependency_count: usize,
}

/// The tasks of a program. Those with the longest path to its end come first.
pub(crate) struct TaskGraph(Vec<Task>);

impl TaskGraph {
    /// From each step's cycles and the earlier steps that it waits for, unless little would overlap.
    pub fn new(cycles: &[f64], dependencies: &[Vec<usize>]) -> Option<Self> {
        let count = cycles.len();
        let (mut successors, mut critical_path_cycles) =
            (vec![Vec::new(); count], vec![0.0; count]);
        for step in (0..count).rev() {
            let longest =
                successors[step].iter().map(|&next| critical_path_cycles[next]).fold(0.0, f64::max);
            critical_path_cycles[step] = cycles[step] + longest;
            dependencies[step].iter().for_each(|&earlier| successors[earlier].push(step));
        }

        // A short task with one successor becomes the start of that successor's.
        let (mut merged_cycles, mut owner) = (cycles.to_vec(), Vec::from_iter(0..count));
        for step in 0..count {
            if let ([next], true) = (&successors[step][..], merged_cycles[step] < MIN_TASK_CYCLES) {
                merged_cycles[*next] += merged_cycles[step];
                owner[step] = *next;
            }
        }
        (0..count).rev().for_each(|step| owner[step] = owner[owner[step]]);
        let mut final_steps: Vec<_> = (0..count).filter(|&step| owner[step] == step).collect();

        let mut earliest_end = vec![0.0f64; count];
        for &last in &final_steps {
            earliest_end[last] += merged_cycles[last];
            for &next in &successors[last] {
                earliest_end[owner[next]] = earliest_end[owner[next]].max(earliest_end[last]);
            }
        }
        let longest = earliest_end.into_iter().fold(0.0, f64::max);
        if cycles.iter().sum::<f64>() - longest < CYCLES_PER_THREAD {
            return None;
        }

        final_steps.sort_by(|&a, &b| critical_path_cycles[b].total_cmp(&critical_path_cycles[a]));
        let mut task_of = vec![0; count];
        final_steps.iter().enumerate().for_each(|(task, &last)| task_of[last] = task);
        let mut tasks: Vec<_> = final_steps.iter().map(|_| Task::default()).collect();
        for step in 0..count {
            let task = task_of[owner[step]];
            tasks[task].steps.push(step);
            for next in successors[step].iter().map(|&next| task_of[owner[next]]) {
                if next != task {
                    tasks[task].successors.push(next);
                    tasks[next].dependency_count += 1;
                }
            }
        }
        Some(Self(tasks))
    }

    /// Calls `run_step` for each step, after it has returned for those that the step waits for.
    pub fn run(
        &self,
        caller: &Worker,
        run_step: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        let tasks = &self.0[..];
        let progress = Progress {
            tasks,
            dependency_count: tasks
                .iter()
                .map(|task| AtomicUsize::new(task.dependency_count))
                .collect(),
            ready: tasks.chunks(64).map(|_| AtomicU64::new(0)).collect(),
            unfinished: AtomicUsize::new(tasks.len()),
            is_finished: AtomicBool::new(false),
        };
        (0..tasks.len())
            .filter(|&task| tasks[task].dependency_count == 0)
            .for_each(|t| progress.release(t));
        let first_error = OnceLock::new();
        caller.run_parent_job(&|member| {
            let result = catch_unwind(AssertUnwindSafe(|| progress.work(member, run_step)));
            progress.is_finished.store(true, Relaxed);
            if let Err(error) = result.unwrap_or_else(|panic| resume_unwind(panic)) {
                _ = first_error.set(error);
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

/// How far one run has come.
struct Progress<'a> {
    tasks: &'a [Task],
    /// How many tasks each still waits for.
    dependency_count: Vec<AtomicUsize>,
    /// A bit for each task that waits for none, and that no thread has taken.
    ready: Vec<AtomicU64>,
    unfinished: AtomicUsize,
    is_finished: AtomicBool,
}

impl Progress<'_> {
    fn release(&self, task: usize) {
        self.ready[task / 64].fetch_or(1 << (task % 64), Release);
    }

    fn take(&self) -> Option<usize> {
        self.ready.iter().enumerate().find_map(|(index, word)| {
            let without_first = |bits: u64| bits.checked_sub(1).map(|lower| bits & lower);
            let bits = word.try_update(AcqRel, Relaxed, without_first).ok()?;
            Some(64 * index + bits.trailing_zeros() as usize)
        })
    }

    /// Runs tasks, or else helps with those of other threads, until the run is over.
    fn work(&self, member: &Worker, run_step: &dyn Fn(usize) -> Result<()>) -> Result<()> {
        let (mut wait, mut next_task) = (SpinWait::default(), None);
        while !self.is_finished.load(Relaxed) {
            let Some(task) = next_task.take().or_else(|| self.take()) else {
                _ = member.join_any_job() || wait.run_spin_iteration();
                continue;
            };
            self.tasks[task].steps.iter().try_for_each(|&step| run_step(step))?;
            for &next in &self.tasks[task].successors {
                // This thread's cache holds what a successor reads, so it keeps one.
                if self.dependency_count[next].fetch_sub(1, AcqRel) == 1 {
                    next_task.replace(next).into_iter().for_each(|other| self.release(other));
                }
            }
            if self.unfinished.fetch_sub(1, Relaxed) == 1 {
                break;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use einsmith_core::Error;

    use super::*;

    #[test]
    fn each_step_runs_once_and_after_its_dependencies() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let cycles: Vec<_> = (0..200).map(|_| 2f64.powi(rng.i32(8..18))).collect();
            let mut earlier = |step: usize| {
                let count = rng.usize(..3);
                rng.choose_multiple(step.saturating_sub(20)..step, count)
            };
            let dependencies: Vec<_> = (0..cycles.len()).map(&mut earlier).collect();
            let branches = TaskGraph::new(&cycles, &dependencies).unwrap();
            let failing = (seed % 5 == 0).then_some(100);
            let has_run: Vec<_> = cycles.iter().map(|_| AtomicBool::new(false)).collect();
            let run_step = |step: usize| {
                if Some(step) == failing {
                    return Err(Error::Device("failed".into()));
                }
                assert!(dependencies[step].iter().all(|&earlier| has_run[earlier].load(Relaxed)));
                std::thread::yield_now();
                assert!(!has_run[step].swap(true, Relaxed));
                Ok(())
            };
            let result = pool.install(|| branches.run(&Worker::current(), &run_step));
            assert_eq!(result.is_ok(), failing.is_none());
            assert_eq!(has_run.into_iter().all(AtomicBool::into_inner), failing.is_none());
        }
    }

    #[test]
    fn chains_and_tiny_programs_run_in_order() {
        assert!(TaskGraph::new(&[1e9; 3], &[vec![], vec![0], vec![1]]).is_none());
        assert!(TaskGraph::new(&[1e3; 3], &[vec![], vec![], vec![0, 1]]).is_none());
        assert!(TaskGraph::new(&[1e9; 3], &[vec![], vec![], vec![0, 1]]).is_some());
    }
}
