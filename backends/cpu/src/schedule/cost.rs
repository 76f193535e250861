//! The cost of a cache block size, and the schedule parameters that follow from it.
//!
//! Costs are in cycles of one core. They rank schedules, and are only a rough guide to time.

use einsmith_ir::contraction::DimensionKind;
use smallvec::SmallVec;

use super::estimate::{Counts, Estimate};
use super::geometry::Geometry;
use super::parameters::{Access, CYCLES_PER_THREAD, Preference, ScheduleParameters};
use super::traffic::{AccessStrategy, FetchMode, Footprint, Tiling, TrafficCost};
use super::vectorization::{VectorAxisKind, VectorizationPlan};
use crate::memory::CACHE_LINE;
use crate::operands::{C, X, Y};
use crate::simd::Kernels;
use crate::simd::copy_strategy::CopyStrategy;
use crate::simd::matrix::MATRIX_EXTENT;
use crate::simd::micro_kernel::MicroKernelShape;
use crate::weights::Weights;

/// The maximum number of terms that a register accumulates before it is added to C. It bounds
/// rounding error.
const MAX_K_ITERATIONS: usize = 512;

/// The maximum number of cache blocks that should be accumulated sequentially, for the same reason.
const MAX_CHAINED_BLOCKS: f64 = 1024.0;

/// The maximum length of a table of rows, columns or batches.
const MAX_TABLE_LEN: usize = 2048;

const MAX_BUFFER_BYTES: f64 = (4 << 20) as f64;
const MAX_PARTIAL_BYTES: f64 = (64 << 20) as f64;

/// The maximum profitable thread count for work of `cycles`.
pub(crate) fn select_thread_count(cycles: f64) -> usize {
    (cycles / CYCLES_PER_THREAD) as usize
}

/// The cycles for each K iteration of one micro-tile, and for its prologue and epilogue.
pub(crate) fn estimate_tile_cycles(
    shape: MicroKernelShape,
    vector_axis: VectorAxisKind,
    kernels: &Kernels,
) -> (f64, f64) {
    let weights = kernels.weights;
    let (rows, columns) = (shape.rows as f64, shape.columns as f64);
    if shape.paired && kernels.has_matrix_unit {
        let registers = rows / MATRIX_EXTENT as f64;
        let iteration = (registers * columns).max(weights.matrix_load * (registers + columns));
        return (iteration, weights.per_matrix_tile + weights.matrix_store * rows * columns);
    }
    let components = if kernels.dtype.is_complex() { 2.0 } else { 1.0 };
    let products = rows * columns * components;
    let multiplying = match (kernels.dtype.is_integer(), kernels.dtype.bytes()) {
        (true, 8) => 3.0 * products,
        (true, _) => products,
        _ => 0.5 * products * if shape.lanewise { components } else { 1.0 },
    };
    let load_count = columns + if shape.lanewise { rows * columns } else { rows * components };
    let iteration = multiplying.max(weights.load * (load_count + 1.0)).max(weights.latency);
    let store = if vector_axis == VectorAxisKind::Dot {
        weights.lane_reduction
    } else {
        weights.store * components
    };
    (iteration + weights.hidden_load * load_count, weights.per_tile + store * rows * columns)
}

impl<'a> Estimate<'a> {
    pub fn new(
        plan: &'a VectorizationPlan,
        geometry: &'a Geometry,
        sizes: &'a [usize],
        kernels: &'a Kernels,
        preference: Preference,
    ) -> Self {
        let (mut work, mut block_count) = (1.0, [1.0; 2]);
        for (axis, partition) in
            plan.loops.iter().zip(&geometry.partitions).filter(|(a, c)| a.extent > c.size)
        {
            work *= axis.extent as f64 / partition.size as f64;
            block_count[usize::from(axis.kind == DimensionKind::K)] *= partition.count as f64;
        }
        let [parallel_blocks, reduction_blocks] = block_count;
        let cache = kernels.cache_bytes as f64;
        Self {
            plan,
            kernels,
            geometry,
            sizes,
            preference,
            work,
            parallel_blocks,
            reduction_blocks,
            cache,
            weights: kernels.weights,
            fixed: None,
        }
    }

    /// The best parameters for this cache block, unless it is too large.
    pub fn select_parameters(&self) -> Option<ScheduleParameters> {
        let footprints = [X, Y, C].map(|operand| self.compute_footprint(operand));
        let too_large = |footprint: &Footprint| {
            footprint.elements * self.kernels.dtype.accumulator().bytes() as f64 > MAX_BUFFER_BYTES
        };
        if footprints.iter().any(too_large) {
            return None;
        }
        let parameters = match self.plan.vector_axis {
            VectorAxisKind::Copy => self.select_copy_parameters(&footprints),
            _ => self.select_product_parameters(&footprints)?,
        };
        let threads = (parameters.cycles / CYCLES_PER_THREAD).clamp(1.0, self.plan.context.threads);
        let tasks = self.parallel_blocks * parameters.splits as f64;
        let contending =
            self.count_contended_lines(&footprints[C], threads) * self.weights.contended_line;
        // Threads wait for the last task, and some get none if there are too few.
        let idle = (0.5 * (threads - 1.0) / tasks).max(threads / tasks - 1.0);
        let inexact = self.reduction_blocks > 4.0 * MAX_CHAINED_BLOCKS * parameters.splits as f64;
        let score = (parameters.cycles + contending)
            * (1.0 + self.weights.idle * idle)
            * if inexact { 2.0 } else { 1.0 };
        Some(ScheduleParameters { score, ..parameters })
    }

    /// The number of lines of C that a cache block shares with a cache block of another thread.
    fn count_contended_lines(&self, footprint: &Footprint, threads: f64) -> f64 {
        let Self { plan, geometry, .. } = self;
        let count = |index: &u8| geometry.partitions[usize::from(*index)].count;
        let Some(across) = plan.by_stride[C].iter().find(|index| count(index) > 1) else {
            return 0.0;
        };
        // A thread takes a range of cache blocks, so only those that are far apart in the grid
        // count.
        let inner = plan.grid.iter().take_while(|&index| index != across);
        let inner = inner.filter(|&&index| plan.loops[usize::from(index)].is_in(C));
        let grid_distance: f64 = inner.map(|index| count(index) as f64).product();
        let full_lines = footprint.elements * self.kernels.dtype.bytes() as f64 / CACHE_LINE as f64;
        (footprint.lines - full_lines).max(0.0)
            * (grid_distance * (threads - 1.0)).min(self.parallel_blocks)
    }

    fn select_copy_parameters(&self, footprints: &[Footprint; 3]) -> ScheduleParameters {
        let lines = footprints[Y].lines + footprints[C].lines;
        let axes = self.plan.copy_axes(self.sizes, self.kernels.dtype.bytes());
        let copy_strategy = CopyStrategy::choose(axes, self.kernels.get_copy_target());
        let busy = self.work * self.estimate_copy_cycles(&copy_strategy, &footprints[C], lines)
            + self.parallel_blocks * self.weights.per_block;
        let strategies = [Y, C].map(|operand| {
            let footprint = &footprints[operand];
            // The source is read across its segments, so the hardware prefetcher may follow none of
            // them.
            let followed = if operand == Y {
                (self.weights.streams / footprint.segments).min(1.0)
            } else {
                1.0
            };
            let streamed = self.estimate_streaming_cost(
                operand,
                footprint,
                footprint.segments
                    + (1.0 - followed)
                        * (footprint.lines - footprint.segments)
                        * self.transposition_factor(),
            );
            let prefetch_cost =
                self.estimate_prefetch_cost(operand, footprint, lines * CACHE_LINE as f64);
            let costs = [
                (FetchMode::Hardware, Some(streamed)),
                (FetchMode::Prefetch, prefetch_cost),
                (
                    FetchMode::NonTemporal,
                    self.estimate_non_temporal_cost(operand, footprint, Some(&copy_strategy)),
                ),
            ];
            let strategies = costs.into_iter().filter_map(|(fetch, cost)| {
                Some(AccessStrategy { access: Access::InPlace, fetch, costs: [cost?; 2] })
            });
            self.filter_strategies(operand, strategies.collect())
        });
        let (cycles, [y, c]) = select_strategies(busy, &strategies, false, self.weights);
        let prefetch = [false, y.fetch == FetchMode::Prefetch, c.fetch == FetchMode::Prefetch];
        ScheduleParameters {
            prefetch,
            non_temporal: c.fetch == FetchMode::NonTemporal,
            cycles,
            ..ScheduleParameters::default()
        }
    }

    /// Retains the `fixed` strategy of `operand` if it is listed, or for tests the last one, which is
    /// the least likely to be selected.
    fn filter_strategies(
        &self,
        operand: usize,
        mut strategies: SmallVec<AccessStrategy, 6>,
    ) -> SmallVec<AccessStrategy, 6> {
        if let Some(fixed) = self.fixed {
            let is_fixed = |strategy: &&AccessStrategy| {
                strategy.access == fixed.access[operand]
                    && (strategy.fetch == FetchMode::Prefetch) == fixed.prefetch[operand]
                    && (strategy.fetch == FetchMode::NonTemporal)
                        == (fixed.non_temporal && operand == C)
            };
            if let Some(&strategy) = strategies.iter().find(is_fixed) {
                return SmallVec::from_iter([strategy]);
            }
        } else if self.preference != Preference::Fastest {
            strategies.drain(..strategies.len() - 1);
        }
        strategies
    }

    /// One if a copy's source and target are contiguous along different loops, else zero.
    fn transposition_factor(&self) -> f64 {
        (self.plan.by_stride[Y].first() != self.plan.by_stride[C].first()).into()
    }

    fn select_product_parameters(&self, footprints: &[Footprint; 3]) -> Option<ScheduleParameters> {
        let counts = self.compute_counts()?;
        let (shape, iteration_cycles, per_tile, micro_tiles) = self.select_shape(counts);
        let tiling =
            Tiling { counts, shape, micro_tiles: self.work * micro_tiles, iteration_cycles };
        let computing =
            tiling.micro_tiles * (iteration_cycles * counts.k_iterations as f64 + per_tile);
        let reading = [X, Y].map(|operand| {
            self.estimate_streaming_cost(operand, &footprints[operand], 1.0).fetching
        });
        let splits = self.select_split_count(computing + reading[0] + reading[1], &footprints[C]);
        let partial_lines = if splits > 1 {
            self.parallel_blocks
                * splits as f64
                * (footprints[C].lines + self.weights.partial_tile_lines)
        } else {
            0.0
        };
        let configuring =
            if self.plan.uses_matrix_unit { self.weights.per_matrix_block } else { 0.0 };
        let busy = computing
            + self.parallel_blocks * self.reduction_blocks * (self.weights.per_block + configuring)
            + partial_lines * self.weights.partial_write * self.weights.shared_write[0];

        let strategies = [X, Y, C].map(|operand| {
            let may_be_in_place = self.plan.in_place[operand];
            let must_be_in_place = may_be_in_place
                && (self.plan.has_lanes(operand) || operand == X && self.plan.unary);
            let accesses: &[Access] = match self.preference {
                _ if must_be_in_place || operand == C && may_be_in_place && splits == 1 => {
                    &[Access::InPlace]
                }
                _ if operand == C => &[Access::Private],
                Preference::Fastest if may_be_in_place => {
                    &[Access::InPlace, Access::Private, Access::Shared]
                }
                Preference::Private => &[Access::Private],
                _ => &[Access::Private, Access::Shared],
            };
            self.filter_strategies(
                operand,
                self.list_strategies(operand, accesses, footprints, &tiling),
            )
        });
        let orders = [false, true]
            .into_iter()
            .filter(|&rows_inner| self.fixed.is_none_or(|fixed| fixed.rows_inner == rows_inner))
            .map(|rows_inner| {
                (select_strategies(busy, &strategies, rows_inner, self.weights), rows_inner)
            });
        let ((cycles, strategies), rows_inner) = orders.min_by(|a, b| a.0.0.total_cmp(&b.0.0))?;
        Some(ScheduleParameters {
            access: strategies.map(|strategy| strategy.access),
            prefetch: strategies.map(|strategy| strategy.fetch == FetchMode::Prefetch),
            non_temporal: strategies[C].fetch == FetchMode::NonTemporal,
            shape,
            rows_inner,
            splits,
            cycles,
            score: cycles,
        })
    }

    fn compute_counts(&self) -> Option<Counts> {
        let Geometry { vector_loop_count, inner_vector_extent, panel, .. } = *self.geometry;
        let outer = self.geometry.get_outer_vector_extent(self.sizes);
        let vectors = |len: usize| (len * inner_vector_extent).div_ceil(self.kernels.lanes);
        let mut by_kind = [1usize; 4];
        by_kind[self.plan.vector_axis.vector_kind() as usize] =
            outer / panel * vectors(panel) + vectors(outer % panel);
        for (axis, &size) in self.plan.kernel_loops().iter().zip(self.sizes).skip(vector_loop_count)
        {
            by_kind[axis.kind as usize] = by_kind[axis.kind as usize].saturating_mul(size);
        }
        let [batches, rows, columns, k_iterations] = by_kind;
        let k_iterations = if self.plan.uses_matrix_unit {
            k_iterations.next_multiple_of(MATRIX_EXTENT)
        } else {
            k_iterations
        };
        let counts = match self.plan.vector_axis {
            VectorAxisKind::Outer => Counts { batches, rows, columns, k_iterations },
            _ => {
                Counts { batches: 1, rows, columns: columns.saturating_mul(batches), k_iterations }
            }
        };
        let longest = counts.batches.max(counts.rows).max(counts.columns);
        (longest <= MAX_TABLE_LEN && k_iterations <= MAX_K_ITERATIONS).then_some(counts)
    }

    /// The shape, its cycles for a K iteration and for a tile, and the number of tiles in a cache
    /// block.
    fn select_shape(&self, counts: Counts) -> (MicroKernelShape, f64, f64, f64) {
        // Boundary tiles have smaller kernels, which are less efficient.
        let [constant, factor] = self.weights.boundary_tile;
        let micro_tiles = |count: usize, size: usize| match (
            count as u32 / size as u32,
            count as u32 % size as u32,
        ) {
            (0, _) => 1.0,
            (full, 0) => f64::from(full),
            (full, remainder) => {
                f64::from(full) + constant + factor * f64::from(remainder) / size as f64
            }
        };
        let shapes = self
            .plan
            .list_shapes(self.kernels)
            .filter(|(_, shape)| self.fixed.is_none_or(|fixed| fixed.shape == *shape));
        let shapes = shapes.map(|(_, shape)| {
            let (iteration, per_tile) =
                estimate_tile_cycles(shape, self.plan.vector_axis, self.kernels);
            let count =
                micro_tiles(counts.rows, shape.rows) * micro_tiles(counts.columns, shape.columns);
            (shape, iteration, per_tile, count * counts.batches as f64)
        });
        let cycles = |&(_, iteration, per_tile, count): &(MicroKernelShape, f64, f64, f64)| {
            count * (iteration * counts.k_iterations as f64 + per_tile)
        };
        shapes.min_by(|a, b| cycles(a).total_cmp(&cycles(b))).expect("each family has a kernel")
    }

    /// The split-K factor, chosen so that there are enough tasks and no sequential sum is too long.
    fn select_split_count(&self, cycles: f64, output: &Footprint) -> usize {
        if let Some(fixed) = self.fixed {
            return fixed.splits;
        }
        if self.plan.has_lanes(C) && self.plan.in_place[C] {
            return 1;
        }
        let threads = (cycles / CYCLES_PER_THREAD).min(self.plan.context.threads);
        let for_threads = match self.preference {
            Preference::Shared => 3.0,
            _ if threads >= 2.0 && self.parallel_blocks < 2.0 * threads => {
                4.0 * threads / self.parallel_blocks
            }
            _ => 1.0,
        };
        let bytes = self.parallel_blocks
            * (output.elements * self.kernels.dtype.accumulator().bytes() as f64
                + 2.0 * CACHE_LINE as f64);
        let for_accuracy =
            (self.reduction_blocks / MAX_CHAINED_BLOCKS + 1.0).min(MAX_CHAINED_BLOCKS);
        for_threads
            .max(for_accuracy)
            .min(MAX_PARTIAL_BYTES / bytes)
            .min(self.reduction_blocks)
            .max(1.0) as usize
    }
}

/// The best of each operand's access strategies, and their total cycles including `busy`.
fn select_strategies<const N: usize>(
    busy: f64,
    strategies: &[SmallVec<AccessStrategy, 6>; N],
    rows_inner: bool,
    weights: &Weights,
) -> (f64, [AccessStrategy; N]) {
    let mut chosen = strategies.each_ref().map(|strategies| strategies[0]);
    let cycles = |chosen: &[AccessStrategy; N]| {
        let costs = chosen.iter().map(|strategy| strategy.costs[usize::from(rows_inner)]);
        costs.fold(TrafficCost { busy, fetching: 0.0 }, TrafficCost::combine).cycles(weights)
    };
    let mut min_cost = cycles(&chosen);
    for (operand, strategies) in strategies.iter().enumerate() {
        for &strategy in &strategies[1..] {
            let old = std::mem::replace(&mut chosen[operand], strategy);
            match cycles(&chosen) {
                candidate_cycles if candidate_cycles < min_cost => min_cost = candidate_cycles,
                _ => chosen[operand] = old,
            }
        }
    }
    (min_cost, chosen)
}
