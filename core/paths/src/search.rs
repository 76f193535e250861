//! Generations of annealing trials: some restart, and some refine the best path so far.

use std::time::Instant;

use einsmith_threads::{count_threads, map_parallel};
use fastrand::Rng;

use crate::anneal::{Annealer, Penalty};
use crate::deadline::has_expired;
use crate::graph::Hypergraph;
use crate::sliced_path::{Cost, Limits, MAX_SLICES, SlicedPath};
use crate::slicing::SlicedTree;
use crate::{greedy, optimal};

/// The trials of a generation under [`Budget::Proportional`], however many threads there are.
const TRIALS: usize = 4;

/// A unit of the search's work takes about as long as this many multiply-adds on one core.
const MULTIPLY_ADDS_PER_WORK: f64 = 32.0;

/// The maximum work of a proportional search: a few seconds of one core.
const MAX_WORK: f64 = 1.5e9;

/// The minimum work of a trial, for each input: about ten iterations.
const MIN_WORK_PER_INPUT: u64 = 1000;

/// The cost of writing and reading an element, in multiply-adds. It applies to a path that must be
/// sliced, whose tensors are too large for any cache.
const TRAFFIC: f64 = 16.0;

/// How long a search goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// In proportion to the cost of the best path. It is counted in work, so the result is
    /// deterministic.
    Proportional,
    /// Until this time at the latest, on every thread of the rayon pool.
    Until(Instant),
}

impl Budget {
    fn deadline(self) -> Option<Instant> {
        match self {
            Self::Proportional => None,
            Self::Until(deadline) => Some(deadline),
        }
    }

    /// The total work budget. A network with few inputs has few paths, however costly.
    fn compute_work_limit(self, inputs: usize, multiply_adds: f64) -> u64 {
        let search_space = (inputs as f64).powi(3);
        let work = match self {
            Self::Proportional => {
                (multiply_adds / MULTIPLY_ADDS_PER_WORK).min(400.0 * search_space).min(MAX_WORK)
            }
            Self::Until(_) => 40_000.0 * search_space,
        };
        work as u64
    }
}

/// A cheap path without slices. It is optimal if there are few inputs.
pub fn find(graph: &Hypergraph, budget: Budget) -> SlicedPath {
    match optimal(graph, 0.0) {
        Some(merges) => SlicedPath { merges, slices: Vec::new() },
        None => {
            let start =
                SlicedPath { merges: greedy::search(graph, budget.deadline()), slices: Vec::new() };
            match has_expired(budget.deadline()) {
                true => start,
                false => improve(graph, start, &Limits::NONE, budget),
            }
        }
    }
}

/// The best sliced path that a search from `start` finds within `limits`, or else the nearest to
/// them.
pub fn improve(
    graph: &Hypergraph,
    start: SlicedPath,
    limits: &Limits,
    budget: Budget,
) -> SlicedPath {
    let setup_start = Instant::now();
    let (inputs, cost) = (graph.tensors.len(), start.cost(graph));
    let must_slice = !limits.are_met(&cost);
    if inputs < 2 || !cost.multiply_adds.is_finite() {
        return start;
    }
    let penalty = Penalty { per_element: if must_slice { TRAFFIC } else { 0.0 }, ..Penalty::NONE };
    let search = Search { graph, limits, must_slice, penalty, deadline: budget.deadline() };
    let (origin, mut best) = (SlicedTree::new(graph, &start), Candidate { path: start, cost });
    // The deadline may interrupt every trial, so a path within the limits is computed first.
    if must_slice && search.deadline.is_some() && origin.tree.largest() / MAX_SLICES <= limits.peak
    {
        let path = add_slices(graph, best.path, limits);
        best = Candidate { cost: path.cost(graph), path };
    }
    // Slicing and evaluating a trial's tree takes about as long as the setup did.
    let anneal_deadline =
        search.deadline.map(|end| end.checked_sub(setup_start.elapsed()).unwrap_or(end));
    let trials = search.deadline.map_or(TRIALS, |_| TRIALS.next_multiple_of(count_threads()));
    let (began, min_work) = (Instant::now(), MIN_WORK_PER_INPUT * inputs as u64);
    // Slicing proceeds one label at a time, which needs longer trials.
    let first_work = if must_slice { 100 * min_work * TRIALS as u64 } else { 0 };

    let mut spent = 0;
    for generation in 0.. {
        let mut remaining_work =
            budget.compute_work_limit(inputs, best.cost.multiply_adds).saturating_sub(spent);
        if let Some(deadline) = anneal_deadline.filter(|_| generation > 0) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            remaining_work = remaining_work
                .min((spent as f64 * time_left.div_duration_f64(began.elapsed())) as u64);
        }
        if has_expired(anneal_deadline)
            || (remaining_work < min_work && !(must_slice && generation == 0))
        {
            break;
        }
        // Trials grow with the search, so that some fit the network, whenever it stops.
        let work = ((spent / 4).max(first_work).min(remaining_work) / trials as u64).max(min_work);
        let run = |trial: usize| {
            if has_expired(anneal_deadline) {
                return None;
            }
            let seed = (generation * trials + trial) as u64;
            let mut annealer = Annealer::new(graph, seed, anneal_deadline);
            let candidate = match trial % 2 {
                0 => search.restart(&origin, &mut annealer, work),
                _ => search.refine(SlicedTree::new(graph, &best.path), &mut annealer, work),
            };
            Some((candidate?, annealer.work.max(work)))
        };
        // Waking the threads takes longer than a short trial.
        let results: Vec<_> = match work < 200_000 {
            true => (0..trials).map(run).collect(),
            false => map_parallel(0..trials, run),
        };
        for (candidate, work) in results.into_iter().flatten() {
            spent += work;
            if search.rank(&candidate.cost) < search.rank(&best.cost) {
                best = candidate;
            }
        }
    }
    best.path
}

/// `path` with the further slices that bring it within `limits`, or as near as they can.
pub fn add_slices(graph: &Hypergraph, mut path: SlicedPath, limits: &Limits) -> SlicedPath {
    let mut cost = path.cost(graph);
    if path.merges.is_empty() || !cost.multiply_adds.is_finite() {
        return path;
    }
    let mut sliced = SlicedTree::new(graph, &path);
    while !limits.are_met(&cost) && sliced.add_slice(cost.peak > limits.peak) {
        while sliced.exceeds_peak(limits) && sliced.add_slice(true) {}
        path = sliced.to_path(path.merges);
        cost = path.cost(graph);
    }
    path
}

struct Candidate {
    path: SlicedPath,
    cost: Cost,
}

struct Search<'a> {
    graph: &'a Hypergraph,
    limits: &'a Limits,
    must_slice: bool,
    penalty: Penalty,
    deadline: Option<Instant>,
}

impl Search<'_> {
    /// Lower is better: first how far the memory is exceeded, and then the time.
    fn rank(&self, cost: &Cost) -> (f64, f64) {
        let excess = if self.limits.fits_memory(cost) { 0.0 } else { cost.peak.max(1.0) };
        (excess, self.limits.time(cost, self.penalty.per_element))
    }

    /// Anneals `origin` from a high temperature several times, and refines the best result.
    fn restart(
        &self,
        origin: &SlicedTree<'_>,
        annealer: &mut Annealer,
        work: u64,
    ) -> Option<Candidate> {
        let restart_work = if self.must_slice { work / 5 } else { work * 2 / 3 };
        let max_attempts = restart_work / (10 * MIN_WORK_PER_INPUT * origin.tree.inputs() as u64);
        let attempts = 1 << annealer.rng.u32(..=max_attempts.max(1).ilog2());
        annealer.penalty = self.penalty;
        let annealed = (0..attempts).take_while(|_| !has_expired(self.deadline)).map(|_| {
            let (mut sliced, temperature) =
                (origin.clone(), sample_log_uniform(0.3, 1.5, &mut annealer.rng));
            annealer.anneal_tree(&mut sliced.tree, temperature, restart_work / attempts);
            (self.penalty.compute_total(&sliced.tree), sliced)
        });
        let (_, best) = annealed.min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.refine(best, annealer, work - restart_work)
    }

    /// Anneals `sliced` from a low temperature, and slices it to the limits.
    fn refine(
        &self,
        mut sliced: SlicedTree<'_>,
        annealer: &mut Annealer,
        work: u64,
    ) -> Option<Candidate> {
        let end = annealer.work + work;
        let mut temperature = sample_log_uniform(0.03, 0.4, &mut annealer.rng);
        if self.must_slice {
            self.anneal_with_memory_limit(&mut sliced, annealer, work * 4 / 5);
            temperature = 0.05;
        }
        let candidate = self.slice_to_limits(&mut sliced, annealer)?;
        let max_size = sliced.tree.largest().max(self.max_intermediate_size());
        annealer.penalty = Penalty { max_size, per_excess: 1e6, ..self.penalty };
        annealer.anneal_tree(&mut sliced.tree, temperature, end.saturating_sub(annealer.work));
        let annealed = self.slice_to_limits(&mut sliced, annealer);
        Some(
            annealed
                .filter(|annealed| self.rank(&annealed.cost) < self.rank(&candidate.cost))
                .unwrap_or(candidate),
        )
    }

    /// The intermediate size at which two of them, and some small ones, fit within the limit.
    fn max_intermediate_size(&self) -> f64 {
        (self.limits.peak / 2.2).clamp(1.0, f64::MAX)
    }

    /// Anneals the tree and the slices together, under a size bound that decreases and then
    /// hardens.
    ///
    /// A hard bound would degrade the tree before a slice became profitable. So it is a penalty,
    /// and a tensor that is far above it forces a slice.
    fn anneal_with_memory_limit(
        &self,
        sliced: &mut SlicedTree<'_>,
        annealer: &mut Annealer,
        work: u64,
    ) {
        const ITERATIONS_PER_MOVE: usize = 8;
        let (start, max_intermediate_size) = (annealer.work, self.max_intermediate_size());
        let excess = (sliced.tree.largest() / max_intermediate_size).max(1.0);
        let max_temperature = sample_log_uniform(0.1, 0.6, &mut annealer.rng);
        let min_hardness = sample_log_uniform(0.005, 0.1, &mut annealer.rng);
        while let Some(progress) = annealer.measure_progress(start, work) {
            let max_size = max_intermediate_size * excess.powf((1.0 - 2.0 * progress).max(0.0));
            let hardness = min_hardness.powf(1.0 - progress.powi(8));
            let per_excess = hardness * sliced.tree.multiply_adds() / max_size;
            annealer.penalty = Penalty { max_size, per_excess, ..self.penalty };
            let temperature = max_temperature * 0.2f64.powf(progress);
            (0..ITERATIONS_PER_MOVE)
                .for_each(|_| annealer.run_iteration(&mut sliced.tree, temperature));
            let tolerance = annealer.sample_tolerance(temperature);
            sliced.perturb_slices(&annealer.penalty, tolerance, &mut annealer.rng);
            if sliced.tree.largest() > 2.0 * max_size {
                sliced.add_slice(true);
            }
            annealer.work += 100 * sliced.tree.inputs() as u64;
        }
    }

    /// Slices until the limits are met, or no slice is left. Returns `None` past the deadline.
    fn slice_to_limits(
        &self,
        sliced: &mut SlicedTree<'_>,
        annealer: &mut Annealer,
    ) -> Option<Candidate> {
        while !has_expired(self.deadline) {
            annealer.work += 300 * sliced.tree.inputs() as u64;
            if sliced.exceeds_peak(self.limits) && sliced.add_slice(true) {
                continue;
            }
            let path = sliced.to_path(sliced.tree.merges());
            let cost = path.cost(self.graph);
            if self.limits.are_met(&cost) || !sliced.add_slice(cost.peak > self.limits.peak) {
                return Some(Candidate { path, cost });
            }
        }
        None
    }
}

/// Samples a number between `low` and `high` whose logarithm is uniform.
fn sample_log_uniform(low: f64, high: f64, rng: &mut Rng) -> f64 {
    low * (high / low).powf(rng.f64())
}
