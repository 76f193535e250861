//! Finding a good cache block by growing a small one. The search takes longer for longer
//! contractions.

use std::fmt;

use einsmith_ir::contraction::{Contraction, DimensionKind};
use std::iter::repeat_n;

use super::estimate::Estimate;
use super::geometry::Geometry;
use super::parameters::{
    Access, CYCLES_PER_THREAD, PREFERENCES, Preference, ScheduleContext, ScheduleParameters,
};
use super::vectorization::{PerLoop, VectorAxisKind, VectorizationPlan};
use crate::operands::{C, X, Y};
use crate::simd::Kernels;
use crate::simd::matrix::MATRIX_EXTENT;

/// They bound the tables of offsets along one loop. A product's have an entry for each vector.
const MAX_COPIED_SIZE: usize = 4096;
const MAX_SIZE: usize = 32768;

/// Below this many cycles, one cache block is taken without a search.
const SMALL_CYCLES: f64 = 2.0 * CYCLES_PER_THREAD;

/// From this many cycles on, the search uses small growth factors and refines its best candidates.
const LARGE_CYCLES: f64 = 5e6;

#[derive(Clone)]
struct Candidate {
    sizes: PerLoop<usize>,
    parameters: ScheduleParameters,
}

impl Candidate {
    fn score(&self) -> f64 {
        self.parameters.score
    }
}

fn select_cheapest(candidates: impl Iterator<Item = Candidate>) -> Option<Candidate> {
    candidates.min_by(|a, b| a.score().total_cmp(&b.score()))
}

pub(super) fn select_fastest(plans: Vec<VectorizationPlan>, kernels: &Kernels) -> Schedule {
    let repeats = plans[0].context.repeats;
    let searches =
        plans.iter().map(|plan| Search { plan, kernels, preference: Preference::Fastest });
    let by_score =
        |a: &(Search, Candidate), b: &(Search, Candidate)| a.1.score().total_cmp(&b.1.score());
    let unsplit = searches
        .clone()
        .filter_map(|search| Some((search, search.estimate_unsplit()?)))
        .min_by(by_score);
    if let Some((search, unsplit)) =
        unsplit.filter(|(_, unsplit)| unsplit.score() * repeats < SMALL_CYCLES)
    {
        return search.schedule(&unsplit);
    }

    let mut searches: Vec<_> =
        searches.map(|search| (search.estimate_min_cycles(), search)).collect();
    searches.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut candidates, mut best) = (Vec::new(), f64::INFINITY);
    for (lower_bound, search) in searches {
        if lower_bound < best {
            let candidate = search.grow_block(4.0);
            best = best.min(candidate.score());
            candidates.push((search, candidate));
        }
    }
    if best * repeats >= LARGE_CYCLES {
        candidates.sort_by(by_score);
        candidates.truncate(if best * repeats < 10.0 * LARGE_CYCLES { 2 } else { 5 });
        candidates.retain(|(_, candidate)| candidate.score() < 2.0 * best);
        candidates
            .iter_mut()
            .for_each(|(search, candidate)| *candidate = search.refine_block(candidate.clone()));
    }
    let (search, candidate) =
        candidates.into_iter().min_by(by_score).expect("there is always a plan");
    search.schedule(&candidate)
}

#[derive(Clone, Copy)]
pub(super) struct Search<'a> {
    pub plan: &'a VectorizationPlan,
    pub kernels: &'a Kernels,
    pub preference: Preference,
}

impl Search<'_> {
    pub fn forced(&self) -> Schedule {
        let initial = self.grow_block(4.0);
        if self.preference == Preference::Fastest {
            return self.schedule(&if initial.score() < LARGE_CYCLES {
                initial
            } else {
                self.refine_block(initial)
            });
        }
        let mut longest: PerLoop<usize> = (0..initial.sizes.len()).collect();
        longest.sort_by_key(|&index| std::cmp::Reverse(self.plan.loops[index].extent));
        let split = longest.into_iter().take(4).fold(initial, |candidate, index| {
            let mut sizes = candidate.sizes.clone();
            sizes[index] = sizes[index].min((2 * self.plan.loops[index].extent).div_ceil(5));
            self.estimate(sizes).unwrap_or(candidate)
        });
        self.schedule(&split)
    }

    fn schedule(&self, candidate: &Candidate) -> Schedule {
        let geometry = Geometry::new(self.plan, &candidate.sizes, self.kernels);
        let geometry = geometry.expect("the candidate was estimated on it");
        Schedule { plan: self.plan.clone(), geometry, parameters: candidate.parameters }
    }

    fn estimate(&self, sizes: PerLoop<usize>) -> Option<Candidate> {
        if sizes.iter().any(|&size| size > self.max_size()) {
            return None;
        }
        let geometry = Geometry::new(self.plan, &sizes, self.kernels)?;
        let parameters = Estimate::new(self.plan, &geometry, &sizes, self.kernels, self.preference)
            .select_parameters()?;
        Some(Candidate { sizes, parameters })
    }

    fn max_size(&self) -> usize {
        if self.plan.vector_axis == VectorAxisKind::Copy { MAX_COPIED_SIZE } else { MAX_SIZE }
    }

    fn estimate_unsplit(&self) -> Option<Candidate> {
        self.estimate(self.plan.loops.iter().map(|axis| axis.extent).collect())
    }

    /// A lower bound, from the lanes that can be filled and the loads that each product needs.
    fn estimate_min_cycles(&self) -> f64 {
        let size = |kind| {
            let loops = self.plan.kernel_loops().iter().filter(|axis| axis.kind == kind);
            loops.map(|axis| axis.extent as f64).product::<f64>()
        };
        let lanes = size(self.plan.vector_axis.vector_kind()).min(self.kernels.lanes as f64);
        let per_vector = match self.plan.vector_axis {
            VectorAxisKind::Outer if self.plan.uses_matrix_unit => 1.0 / MATRIX_EXTENT as f64,
            VectorAxisKind::Outer => 0.5,
            VectorAxisKind::Lanewise | VectorAxisKind::Dot => 0.75,
            VectorAxisKind::Copy => 0.0,
        };
        DimensionKind::ALL.map(size).iter().product::<f64>() / lanes * per_vector
    }

    /// The smallest cache block whose vectorised loops fill a vector, if any does.
    fn create_initial_block(&self) -> Candidate {
        let mut sizes = PerLoop::from_iter(repeat_n(1, self.plan.loops.len()));
        sizes[self.plan.kernel_loops().len()..].fill(2);
        let mut len = 1;
        for (size, axis) in sizes.iter_mut().zip(&self.plan.loops).take(self.plan.max_vector_loops)
        {
            *size = axis.extent.min(self.kernels.lanes.div_ceil(len));
            len *= *size;
        }
        self.estimate(sizes).expect("the smallest cache block is within every limit")
    }

    /// The best cache block on a path that always grows the loop that gains most.
    fn grow_block(&self, factor: f64) -> Candidate {
        let mut best = self.create_initial_block();
        let mut current = best.clone();
        loop {
            // Near the best size, large factors would overshoot.
            let factor = if current.parameters.cycles < 8.0 * self.estimate_min_cycles() {
                2.0
            } else {
                factor
            };
            let larger =
                self.list_growth_candidates(&current.sizes).into_iter().filter_map(|index| {
                    let sizes = self.resize_block(&current.sizes, index, factor)?;
                    let growth = (sizes[index] as f64 / current.sizes[index] as f64).ln();
                    let candidate = self.estimate(sizes)?;
                    Some(((candidate.score() / current.score()).ln() / growth, candidate))
                });
            match larger.min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((_, next)) if next.score() < 1.3 * best.score() => current = next,
                _ => return best,
            }
            if current.score() < best.score() {
                best = current.clone();
            }
        }
    }

    /// Grows and shrinks loops, alone and in pairs, while the score improves.
    fn refine_block(&self, start: Candidate) -> Candidate {
        let mut best =
            select_cheapest([start, self.grow_block(2.0)].into_iter()).expect("there are two");
        for _ in 0..12 {
            let shrinking = (0..best.sizes.len()).flat_map(|index| {
                [0.7, 0.3].map(|factor| self.resize_block(&best.sizes, index, factor))
            });
            let bases = shrinking.flatten().chain([best.sizes.clone()]);
            let neighbours = bases.flat_map(|base| {
                let growing = self.list_growth_candidates(&base).into_iter().flat_map(|index| {
                    [1.4, 3.0].map(|factor| self.resize_block(&base, index, factor))
                });
                let mut neighbours: Vec<_> = growing.flatten().collect();
                neighbours.push(base);
                neighbours
            });
            match select_cheapest(neighbours.filter_map(|sizes| self.estimate(sizes))) {
                Some(next) if next.score() < 0.997 * best.score() => best = next,
                _ => break,
            }
        }
        best
    }

    /// The candidate loops to grow: in each operand and class, the innermost that is split.
    fn list_growth_candidates(&self, sizes: &[usize]) -> PerLoop<usize> {
        let loop_order: PerLoop<u8> = (0..sizes.len() as u8).collect();
        let mut frontier = PerLoop::new();
        for order in self.plan.by_stride.iter().chain([&loop_order]) {
            let mut seen = [false; 4];
            for index in order.iter().map(|&index| usize::from(index)) {
                let axis = &self.plan.loops[index];
                let is_open = sizes[index] < axis.extent.min(self.max_size() / 2);
                if is_open
                    && !std::mem::replace(&mut seen[axis.kind as usize], true)
                    && !frontier.contains(&index)
                {
                    frontier.push(index);
                }
            }
        }
        frontier
    }

    /// `sizes` with one changed by about `factor`, to chunks that are even and hold full tiles.
    fn resize_block(&self, sizes: &[usize], index: usize, factor: f64) -> Option<PerLoop<usize>> {
        let (axis, old) = (&self.plan.loops[index], sizes[index]);
        let requested =
            ((old as f64 * factor + if factor > 1.0 { 0.9 } else { 0.0 }) as usize).max(1);
        let lanes = self.kernels.lanes;
        let granularities: &[usize] = match axis.kind {
            kind if kind == self.plan.vector_axis.vector_kind() => &[12 * lanes, 4 * lanes, lanes],
            DimensionKind::M if self.plan.uses_matrix_unit => &[2 * MATRIX_EXTENT, MATRIX_EXTENT],
            DimensionKind::M => &[24, 12, 6, 4],
            _ => &[16, 4],
        };
        let count = ((axis.extent + requested / 2) / requested).max(1);
        let count = if factor < 1.0 { count.max(2) } else { count };
        let even = axis.extent.div_ceil(count);
        let granularity = granularities
            .iter()
            .find(|&&granularity| even.next_multiple_of(granularity) * 3 <= even * 4);
        let size = even.next_multiple_of(*granularity.unwrap_or(&1)).min(axis.extent);
        let has_changed = if factor > 1.0 { size > old } else { size < old };
        let size = if has_changed { size } else { requested.min(axis.extent) };
        let mut result = PerLoop::from(sizes);
        result[index] = size;
        (size != old).then_some(result)
    }
}

#[derive(Clone)]
pub(crate) struct Schedule {
    pub plan: VectorizationPlan,
    pub geometry: Geometry,
    pub parameters: ScheduleParameters,
}

impl Schedule {
    pub fn select_fastest(
        contraction: &Contraction,
        context: ScheduleContext,
        kernels: &Kernels,
    ) -> Self {
        select_fastest(VectorizationPlan::list_all(contraction, context, kernels), kernels)
    }

    /// The number of schedules that [`Self::forced`] names.
    pub fn count(contraction: &Contraction, kernels: &Kernels) -> usize {
        VectorizationPlan::list_all(contraction, ScheduleContext::STANDALONE, kernels).len()
            * PREFERENCES.len()
    }

    pub fn forced(
        contraction: &Contraction,
        context: ScheduleContext,
        kernels: &Kernels,
        index: usize,
    ) -> Self {
        let plans = VectorizationPlan::list_all(contraction, context, kernels);
        let preference = PREFERENCES[index / plans.len() % PREFERENCES.len()];
        Search { plan: &plans[index % plans.len()], kernels, preference }.forced()
    }

    /// The cycles of this schedule on one core, under the weights of `kernels`.
    pub fn reestimate_cycles(&self, kernels: &Kernels) -> Option<f64> {
        let Self { plan, geometry, parameters } = self;
        let sizes: Vec<_> = geometry.partitions.iter().map(|partition| partition.size).collect();
        let estimate = Estimate::new(plan, geometry, &sizes, kernels, Preference::Fastest);
        Some(Estimate { fixed: Some(parameters), ..estimate }.select_parameters()?.cycles)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan, geometry, parameters } = self;
        let [batch, rows, columns, k] = DimensionKind::ALL.map(|kind| {
            let partitions = plan.loops.iter().zip(&geometry.partitions);
            partitions
                .filter(|(axis, _)| axis.kind == kind)
                .map(|(_, partition)| partition.size)
                .product::<usize>()
        });
        let store_mode = if parameters.non_temporal { "; C past the cache" } else { "" };
        if plan.vector_axis == VectorAxisKind::Copy {
            return write!(f, "cache blocks of {columns}{store_mode}");
        }
        let (m, n, a, b) = if plan.swapped { (columns, rows, Y, X) } else { (rows, columns, X, Y) };
        write!(f, "cache blocks of batch {batch}, M {m}, N {n}, K {k}; ")?;
        write!(f, "micro-tiles of {}×{} vectors", parameters.shape.rows, parameters.shape.columns)?;
        for (name, operand) in [("A", a), ("B", b), ("C", C)] {
            match parameters.access[operand] {
                Access::InPlace => {}
                Access::Private => write!(f, "; {name} buffered")?,
                Access::Shared => write!(f, "; {name} packed once")?,
            }
        }
        if parameters.splits > 1 {
            write!(f, "; K in {} parts", parameters.splits)?;
        }
        let pairs = if plan.paired { "; K in pairs" } else { "" };
        write!(f, "{pairs}{}{store_mode}", if plan.uses_matrix_unit { ", on AMX" } else { "" })
    }
}
