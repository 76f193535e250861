//! The memory traffic cost of one operand's tiles, under each access strategy.

use einsmith_ir::contraction::DimensionKind;
use smallvec::SmallVec;

use super::estimate::{Counts, Estimate};
use super::parameters::{Access, CYCLES_PER_THREAD, Preference};
use super::vectorization::{Loop, VectorAxisKind, VectorizationPlan};
use crate::memory::CACHE_LINE;
use crate::operands::{C, X, Y};
use crate::simd::copy_strategy::CopyStrategy;
use crate::simd::micro_kernel::MicroKernelShape;
use crate::weights::{ByLevel, Weights};

const MAX_SHARED_BYTES: f64 = (256 << 20) as f64;
const LINE_BYTES: f64 = CACHE_LINE as f64;

/// The hardware fetches segments of this length faster than prefetch instructions do.
const LONG_SEGMENT_BYTES: f64 = 8192.0;

/// A longer table of columns leaves the L1 cache between cache blocks.
const MAX_CACHED_COLUMNS: usize = 384;

/// One operand's tile of a cache block, as it is stored in its tensor.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    pub elements: f64,
    pub lines: f64,
    /// The number of contiguous segments that the lines form.
    pub segments: f64,
    /// How many times a tile is fetched, and how many distinct tiles there are.
    pub fetches: f64,
    pub tile_count: f64,
    /// The fraction of those fetches that are compulsory misses.
    pub first: f64,
    /// The factor by which set conflicts increase its effective size in cache.
    pub conflict_factor: f64,
}

/// Cycles in which the core works or waits, and cycles of fetching that go on meanwhile.
#[derive(Clone, Copy, Default)]
pub(super) struct TrafficCost {
    pub busy: f64,
    pub fetching: f64,
}

impl TrafficCost {
    pub fn combine(self, other: Self) -> Self {
        Self { busy: self.busy + other.busy, fetching: self.fetching + other.fetching }
    }

    pub fn cycles(self, weights: &Weights) -> f64 {
        let Self { busy, fetching } = self;
        (busy * busy + fetching * fetching + 2.0 * weights.unhidden * busy * fetching).sqrt()
    }
}

/// One way to access an operand, with its costs if the inner loop is over columns and over rows.
#[derive(Clone, Copy)]
pub(super) struct AccessStrategy {
    pub access: Access,
    pub fetch: FetchMode,
    pub costs: [TrafficCost; 2],
}

/// What brings an operand's lines from memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FetchMode {
    Hardware,
    Prefetch,
    /// No fetch: they are written with non-temporal stores.
    NonTemporal,
}

/// How the kernel traverses a cache block.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub counts: Counts,
    pub shape: MicroKernelShape,
    /// The number of tiles in all cache blocks.
    pub micro_tiles: f64,
    pub iteration_cycles: f64,
}

impl Estimate<'_> {
    pub(super) fn compute_footprint(&self, operand: usize) -> Footprint {
        let bytes = self.kernels.dtype.bytes();
        let (mut span, mut segments, mut is_open) = (bytes, 1.0, true);
        let mut common_period = self.weights.set_period;
        for index in self.plan.by_stride[operand].iter().map(|&index| usize::from(index)) {
            let (stride, size) = (self.stride(index, operand), self.sizes[index]);
            is_open &= stride < span + CACHE_LINE;
            match is_open {
                true => span += stride * (size - 1),
                false => segments *= size as f64,
            }
            common_period |= if is_open || size == 1 { 0 } else { stride };
        }
        let misalignment =
            if span.is_multiple_of(CACHE_LINE) { CACHE_LINE / 8 } else { CACHE_LINE - bytes };
        let lines = segments * (span + misalignment) as f64 / LINE_BYTES;

        // Consecutive blocks share a tile until a loop that indexes the operand advances.
        let period = (1usize << common_period.trailing_zeros()) as f64;
        let conflict_factor = (period * segments / (lines * LINE_BYTES)).max(1.0);
        let mut footprint = Footprint {
            elements: 1.0,
            lines,
            segments,
            fetches: 1.0,
            tile_count: 1.0,
            first: 1.0,
            conflict_factor,
        };
        for index in self.plan.grid.iter().map(|&index| usize::from(index)) {
            let (axis, size) = (&self.plan.loops[index], self.sizes[index]);
            if axis.is_in(operand) {
                let block_count = axis.extent as f64 / size as f64;
                footprint.elements *= size as f64;
                footprint.tile_count *= block_count;
                footprint.fetches *= block_count;
            } else if footprint.tile_count > 1.0 {
                footprint.fetches *= self.geometry.partitions[index].count as f64;
            }
        }
        Footprint { first: footprint.tile_count / footprint.fetches, ..footprint }
    }

    /// The access strategies to `operand` that have one of `accesses`.
    pub(super) fn list_strategies(
        &self,
        operand: usize,
        accesses: &[Access],
        footprints: &[Footprint; 3],
        tiling: &Tiling,
    ) -> SmallVec<AccessStrategy, 6> {
        let footprint = &footprints[operand];
        let mut strategies = SmallVec::new();
        let mut add = |access,
                       fetched: [TrafficCost; 2],
                       local_cycles: [f64; 2],
                       others: [Option<TrafficCost>; 2]| {
            let with = |loads: [TrafficCost; 2]| {
                [0, 1]
                    .map(|i| loads[i].combine(TrafficCost { busy: local_cycles[i], fetching: 0.0 }))
            };
            strategies.push(AccessStrategy {
                access,
                fetch: FetchMode::Hardware,
                costs: with(fetched),
            });
            for (fetch, cost) in
                [FetchMode::Prefetch, FetchMode::NonTemporal].into_iter().zip(others)
            {
                strategies.extend(cost.map(|cost| AccessStrategy {
                    access,
                    fetch,
                    costs: with([cost; 2]),
                }));
            }
        };
        let occupied = footprints.iter().map(|footprint| footprint.lines * LINE_BYTES).sum::<f64>();
        let orders = [false, true];
        if accesses.contains(&Access::InPlace) {
            let is_spread = self.plan.vector_axis == VectorAxisKind::Dot && operand == Y;
            let starts = if is_spread { footprint.fetches } else { 0.0 };
            let start = self.interpolate_for_operand(self.weights.spread_start, operand, footprint);
            let starting = TrafficCost { busy: starts * start, fetching: 0.0 };
            let traversal_costs = orders.map(|rows_inner| {
                self.estimate_streaming_cost(
                    operand,
                    footprint,
                    self.count_read_segments(operand, footprint, tiling, rows_inner),
                )
                .combine(starting)
            });
            let prefetch_cost = self.estimate_prefetch_cost(operand, footprint, occupied);
            let local_cycles = orders.map(|rows_inner| {
                self.estimate_access_cycles(
                    operand,
                    footprint.lines,
                    Some(footprint),
                    tiling,
                    rows_inner,
                )
            });
            let segment = self.geometry.inner_vector_extent
                * self.geometry.get_outer_vector_extent(self.sizes);
            let stores_lines = self.plan.has_lanes(C)
                && self.reduction_blocks == 1.0
                && segment.is_multiple_of(self.kernels.lanes);
            let non_temporal_cost = stores_lines
                .then(|| self.estimate_non_temporal_cost(operand, footprint, None))
                .flatten();
            let table = if tiling.counts.columns > MAX_CACHED_COLUMNS {
                self.weights.non_temporal_table
            } else {
                0.0
            };
            let table =
                TrafficCost { busy: 0.0, fetching: table * footprint.fetches * footprint.lines };
            let non_temporal_cost = non_temporal_cost.map(|cost| cost.combine(table));
            add(Access::InPlace, traversal_costs, local_cycles, [prefetch_cost, non_temporal_cost]);
        }
        if accesses == [Access::InPlace] {
            return strategies;
        }

        let (narrow, wide) = (self.kernels.dtype.bytes(), self.kernels.dtype.accumulator().bytes());
        let packing = self.geometry.compute_packing(self.plan, operand, self.kernels);
        let bytes = packing.len as f64 * wide as f64;
        let mut axes = self.geometry.copy_axes(self.plan, operand, self.sizes, &packing, narrow);
        if operand == C {
            axes.iter_mut().for_each(|axis| axis.strides.reverse());
        }
        let copy_strategy = CopyStrategy::choose(axes, self.kernels.get_copy_target());
        let converting = if narrow == wide { 0.0 } else { self.weights.converted_byte * bytes };
        let copy = self.estimate_copy_cycles(
            &copy_strategy,
            footprint,
            footprint.lines + bytes / LINE_BYTES,
        ) + converting;
        let reading = orders.map(|rows_inner| {
            self.estimate_access_cycles(operand, bytes / LINE_BYTES, None, tiling, rows_inner)
        });
        // Without prefetching, a copy waits for memory while the kernel is idle.
        let fetch = self.estimate_streaming_cost(
            operand,
            &Footprint { fetches: 1.0, ..*footprint },
            footprint.segments,
        );
        let waiting =
            fetch.combine(TrafficCost { busy: copy, fetching: 0.0 }).cycles(self.weights) - copy;
        let busy = |busy| [TrafficCost { busy, fetching: 0.0 }; 2];

        let computing =
            tiling.micro_tiles * tiling.counts.k_iterations as f64 * tiling.iteration_cycles;
        let threads = (computing / CYCLES_PER_THREAD).clamp(1.0, self.plan.context.threads);
        if accesses.contains(&Access::Private) {
            // Each thread packs its own first operand tile.
            let copies = footprint.fetches.max(threads.min(self.parallel_blocks));
            let local_cycles =
                copies * (copy + self.estimate_spill_cycles(occupied + bytes) * bytes / LINE_BYTES);
            let prefetch_cost = self.estimate_prefetch_cost(operand, footprint, occupied + bytes);
            add(
                Access::Private,
                busy(footprint.fetches * waiting),
                reading.map(|reading| reading + local_cycles),
                [
                    prefetch_cost,
                    self.estimate_non_temporal_cost(operand, footprint, Some(&copy_strategy)),
                ],
            );
        }
        let fits = footprint.tile_count * bytes <= MAX_SHARED_BYTES && !self.plan.overlaps[operand];
        if accesses.contains(&Access::Shared) && fits {
            let [write, read] = [self.weights.shared_write, self.weights.shared_read].map(|cost| {
                self.interpolate_by_size(cost, footprint.tile_count * bytes) * bytes / LINE_BYTES
            });
            let packing = footprint.tile_count * (copy + waiting + write)
                + (threads + 4.0) * self.weights.barrier;
            let lines = footprint.fetches * bytes / LINE_BYTES;
            let prefetch_cost = (footprint.tile_count * bytes > self.cache).then(|| TrafficCost {
                busy: lines
                    * (self.weights.prefetch + self.estimate_spill_cycles(occupied + bytes)),
                fetching: lines
                    * self.interpolate_by_size(
                        self.weights.prefetched_line,
                        footprint.tile_count * bytes,
                    ),
            });
            let local_cycles = reading.map(|reading| reading + packing);
            add(
                Access::Shared,
                busy(footprint.fetches * read),
                local_cycles,
                [prefetch_cost, None],
            );
        }
        strategies
    }

    /// The cycles to copy one operand tile, which touches `lines` on its two sides.
    pub(super) fn estimate_copy_cycles(
        &self,
        copy_strategy: &CopyStrategy,
        footprint: &Footprint,
        lines: f64,
    ) -> f64 {
        let bytes = self.kernels.dtype.bytes();
        let missing = (1.0 - self.weights.l1_lines / lines).max(0.0);
        copy_strategy.cycles_per_byte(self.weights) * footprint.elements * bytes as f64
            + self.weights.copied_line * missing * lines
    }

    /// Leaves it to the hardware to fetch each operand tile, which is read in `segments`.
    pub(super) fn estimate_streaming_cost(
        &self,
        operand: usize,
        footprint: &Footprint,
        segments: f64,
    ) -> TrafficCost {
        let interpolate_by_size = |cost| self.interpolate_for_operand(cost, operand, footprint);
        let writing = if operand == C { self.weights.writing[0] } else { 1.0 };
        let starts = footprint.lines / (footprint.lines / segments + self.weights.start_lines);
        // A single segment continues into the next cache block.
        let starts = if segments <= 1.0 { 0.0 } else { starts };
        let (wait, line) = if operand != C && self.is_one_long_stream(operand) {
            (0.0, self.weights.long_stream_line)
        } else {
            let VectorizationPlan { in_place, elements, .. } = self.plan;
            let copied: f64 = (0..3).filter(|&i| !in_place[i]).map(|i| elements[i]).sum();
            let interrupted = (8.0 * copied / elements[operand]).min(1.0);
            let [uninterrupted_wait, interrupted_wait] =
                self.weights.streamed_wait.map(interpolate_by_size);
            (
                uninterrupted_wait + interrupted * (interrupted_wait - uninterrupted_wait),
                self.weights.streamed_line,
            )
        };
        let lines = footprint.fetches * footprint.lines * writing;
        TrafficCost {
            busy: footprint.fetches * starts * interpolate_by_size(self.weights.stream_start)
                + lines * wait,
            fetching: lines * interpolate_by_size(line),
        }
    }

    /// Prefetches each operand tile during the cache block before its own, if that can be done.
    pub(super) fn estimate_prefetch_cost(
        &self,
        operand: usize,
        footprint: &Footprint,
        occupied: f64,
    ) -> Option<TrafficCost> {
        let (bytes, tile_bytes) =
            (self.estimate_reuse_distance(operand), footprint.lines * LINE_BYTES);
        (bytes > self.cache && footprint.fetches > 2.0 && tile_bytes <= 2.0 * self.cache).then(
            || {
                let writing = if operand == C { self.weights.writing[1] } else { 1.0 };
                let fetch = footprint.lines
                    * writing
                    * self.interpolate_for_operand(
                        self.weights.prefetched_line,
                        operand,
                        footprint,
                    )
                    + footprint.segments
                        * self.interpolate_for_operand(
                            self.weights.prefetched_segment,
                            operand,
                            footprint,
                        );
                let issue = self.weights.prefetch * (footprint.lines + 2.0 * footprint.segments);
                let busy = issue
                    + self.estimate_spill_cycles(occupied + tile_bytes * footprint.conflict_factor)
                        * footprint.lines;
                TrafficCost { busy: footprint.fetches * busy, fetching: footprint.fetches * fetch }
            },
        )
    }

    /// The cost of writing C with non-temporal stores, by `copy_strategy` or else by the kernel, if
    /// that is profitable.
    pub(super) fn estimate_non_temporal_cost(
        &self,
        operand: usize,
        footprint: &Footprint,
        copy_strategy: Option<&CopyStrategy>,
    ) -> Option<TrafficCost> {
        let bytes = self.kernels.dtype.bytes();
        let is_large = self.estimate_reuse_distance(C) >= 1e6 * self.weights.non_temporal_megabytes;
        let is_selected = is_large
            || self.preference == Preference::Shared
            || self.fixed.is_some_and(|fixed| fixed.non_temporal);
        if operand != C || !is_selected || self.plan.accumulates || !self.kernels.has_line_vectors {
            return None;
        }
        let (mut segment, mut is_aligned) = (bytes, true);
        for index in self.plan.by_stride[C].iter().map(|&index| usize::from(index)) {
            let stride = self.stride(index, C);
            if stride == segment {
                segment *= self.sizes[index];
            } else {
                is_aligned &= stride.is_multiple_of(CACHE_LINE);
            }
        }
        is_aligned &= segment.is_multiple_of(CACHE_LINE);
        let ends = match copy_strategy {
            Some(copy_strategy) => copy_strategy.partial_lines_per_byte(is_aligned)?,
            None => is_aligned.then_some(0.0)?,
        };
        let total_bytes = footprint.fetches * footprint.elements * bytes as f64;
        Some(TrafficCost {
            busy: total_bytes
                * (self.weights.non_temporal_wait / LINE_BYTES
                    + ends * self.weights.non_temporal_partial_line),
            fetching: total_bytes * self.weights.non_temporal_line / LINE_BYTES,
        })
    }

    /// Whether the kernel reads `operand` in place, where its segments are long, and at most twice.
    fn is_one_long_stream(&self, operand: usize) -> bool {
        let VectorizationPlan { loops, max_vector_loops, elements, .. } = self.plan;
        let volume = |loops: &[Loop]| loops.iter().map(|axis| axis.extent as f64).product::<f64>();
        let segment_bytes = volume(&loops[..*max_vector_loops]) * self.kernels.dtype.bytes() as f64;
        self.plan.has_lanes(operand)
            && self.plan.in_place[operand]
            && segment_bytes >= LONG_SEGMENT_BYTES
            && volume(loops) <= 2.0 * elements[operand]
    }

    /// The size of the data that an operand competes with for cache.
    fn estimate_working_set(&self, operand: usize) -> f64 {
        let all: f64 = self.plan.elements.iter().sum();
        all.min(2.0 * self.plan.elements[operand]) * self.kernels.dtype.bytes() as f64
    }

    /// The same for the op's first access, which includes the traffic of earlier ops.
    fn estimate_reuse_distance(&self, operand: usize) -> f64 {
        let source = if self.plan.swapped && operand != C { X + Y - operand } else { operand };
        self.plan.context.reuse_distance_bytes[source].max(self.estimate_working_set(operand))
    }

    /// The mean `cost` over the fetches of an operand.
    fn interpolate_for_operand(&self, cost: ByLevel, operand: usize, footprint: &Footprint) -> f64 {
        let later = self.interpolate_by_size(cost, self.estimate_working_set(operand));
        later
            + footprint.first
                * (self.interpolate_by_size(cost, self.estimate_reuse_distance(operand)) - later)
    }

    fn interpolate_by_size(&self, [cached, uncached]: ByLevel, bytes: f64) -> f64 {
        let [low, high] = self.weights.last_level_megabytes.map(|megabytes| 1e6 * megabytes);
        cached * (bytes / self.cache - 0.5).clamp(0.0, 1.0)
            + (uncached - cached) * ((bytes - low) / (high - low)).clamp(0.0, 1.0)
    }

    /// The cycles for each line that waits in a cache which `occupied` bytes compete for.
    fn estimate_spill_cycles(&self, occupied: f64) -> f64 {
        self.weights.spill * (1.0 - self.weights.l2_fraction * self.cache / occupied).max(0.0)
    }

    /// In bytes.
    fn stride(&self, index: usize, operand: usize) -> usize {
        self.plan.loops[index].strides[operand].unsigned_abs() * self.kernels.dtype.bytes()
    }

    /// The stride of the innermost loop of `kind` that a cache block has, in bytes.
    fn find_inner_stride(&self, kind: DimensionKind, operand: usize) -> usize {
        let mut loops = self.plan.loops.iter().zip(self.sizes);
        let first = loops.position(|(axis, &size)| axis.kind == kind && size > 1);
        first.map_or(0, |index| self.stride(index, operand))
    }

    /// In how many contiguous segments the kernel reads an operand tile that is stored in place.
    fn count_read_segments(
        &self,
        operand: usize,
        footprint: &Footprint,
        tiling: &Tiling,
        rows_inner: bool,
    ) -> f64 {
        let Tiling { counts, shape, .. } = *tiling;
        let bytes = self.kernels.dtype.bytes();
        let mut loops = self.plan.by_stride[operand]
            .iter()
            .map(|&i| usize::from(i))
            .filter(|&i| self.sizes[i] > 1);
        let Some(first) = loops.next() else { return 1.0 };
        let kind = self.plan.loops[first].kind;
        let mut span = self.stride(first, operand) * self.sizes[first];
        let mut next_loop = None;
        for index in loops {
            if self.stride(index, operand) > span || self.plan.loops[index].kind != kind {
                next_loop = Some(index).filter(|&index| self.stride(index, operand) <= span);
                break;
            }
            span *= self.sizes[index];
        }
        // What one tile covers of the segment, and how many other segments it touches before the
        // next does.
        let k_iterations = if operand == C { 1 } else { counts.k_iterations };
        let (width, others, continues) = match kind {
            DimensionKind::K => (span, 1, true),
            DimensionKind::M => (shape.rows * bytes, k_iterations, rows_inner || operand == X),
            _ if self.plan.has_lanes(operand) => {
                let rows = if operand == Y { 1 } else { shape.rows };
                let continues = operand == Y || !rows_inner || counts.rows <= shape.rows;
                (shape.columns * self.kernels.lanes * bytes, k_iterations * rows, continues)
            }
            _ => (shape.columns * bytes, k_iterations, true),
        };
        let followed =
            if continues { (self.weights.streams / others as f64).min(1.0) } else { 0.0 };
        let tile_bytes = footprint.lines * LINE_BYTES;
        let [full_segments, partial_segments] = [span, width.min(span)]
            .map(|bytes| (tile_bytes / bytes.max(CACHE_LINE) as f64).max(footprint.segments));
        match next_loop {
            // Short segments that are stored next to each other are one segment to the hardware.
            Some(_)
                if span <= width.max(4 * CACHE_LINE)
                    && (kind == DimensionKind::K || span <= width) =>
            {
                footprint.segments.max(tile_bytes / (32.0 * span as f64))
            }
            _ => partial_segments + followed * followed * (full_segments - partial_segments),
        }
    }

    /// The cycles of the kernel's loads and stores beyond L1 hits, for a tile that is `in_tensor`,
    /// or else packed.
    fn estimate_access_cycles(
        &self,
        operand: usize,
        tile_lines: f64,
        in_tensor: Option<&Footprint>,
        tiling: &Tiling,
        rows_inner: bool,
    ) -> f64 {
        let Tiling { counts, shape, micro_tiles, iteration_cycles } = *tiling;
        let (in_place, conflict_factor) =
            (in_tensor.is_some(), in_tensor.map_or(1.0, |footprint| footprint.conflict_factor));
        let bytes = self.kernels.dtype.accumulator().bytes();
        let vector = self.kernels.lanes * bytes;
        let (rows, columns, k_iterations) =
            (shape.rows as f64, shape.columns as f64, counts.k_iterations as f64);
        let is_misaligned = |&index: &u8| {
            let stride = self.stride(usize::from(index), operand);
            stride > vector && !stride.is_multiple_of(vector)
        };
        let has_lanes = self.plan.has_lanes(operand);
        let is_split =
            in_place && has_lanes && self.plan.by_stride[operand].iter().any(is_misaligned);
        let split_fraction = if is_split { vector as f64 / LINE_BYTES } else { 0.0 };
        if operand == C {
            let revisit_fraction = 1.0 - 1.0 / self.reduction_blocks;
            let is_large = (1.0
                - self.weights.l2_fraction * self.cache
                    / ((1.0 + conflict_factor) * tile_lines * LINE_BYTES))
                .max(0.0);
            let revisit = self.weights.revisit[0] + is_large * self.weights.revisit[1];
            return micro_tiles
                * rows
                * columns
                * (split_fraction * self.weights.split_store
                    + revisit_fraction * self.weights.add)
                + revisit_fraction * self.work * tile_lines * revisit;
        }

        let loads = match operand {
            X if self.plan.unary => return 0.0,
            X if self.plan.vector_axis == VectorAxisKind::Lanewise => rows * columns,
            X => rows,
            _ => columns,
        };
        let mut lines = loads * (if has_lanes { vector } else { bytes }) as f64 / LINE_BYTES;
        // A K stride that is a multiple of a large power of two uses few of a cache's sets.
        let (mut usable, mut factor) = (1.0, 1.0);
        let k_stride = self.find_inner_stride(DimensionKind::K, operand);
        if in_place
            && self.plan.vector_axis != VectorAxisKind::Dot
            && k_stride as f64 > lines * LINE_BYTES
        {
            let row_stride_lines = self.find_inner_stride(DimensionKind::M, X) as f64 / LINE_BYTES;
            lines = match has_lanes {
                true => lines + if k_stride.is_multiple_of(CACHE_LINE) { 0.1 } else { 0.8 },
                false => {
                    (rows * row_stride_lines + 0.8).min(rows)
                        * (k_stride as f64 / LINE_BYTES).min(1.0)
                }
            };
            usable = (LINE_BYTES / (1usize << k_stride.trailing_zeros()) as f64).min(1.0);
            factor = if k_stride > CACHE_LINE { self.weights.scattered } else { 1.0 };
        }
        // Lines are reused after one micro-tile of the outer operand, or all of the inner one.
        let is_inner = rows_inner == (operand == X);
        let cycle =
            if is_inner { tile_lines / counts.batches as f64 } else { lines * k_iterations };
        let missing = |capacity: f64| {
            let fullness = (cycle / capacity).max(k_iterations / (capacity * usable).max(8.0));
            (1.5 * (fullness - 0.7)).clamp(0.0, 1.0)
        };
        let uses = (micro_tiles * k_iterations * lines / (self.work * tile_lines)).max(1.0);
        let cached = missing(self.weights.l1_lines).max(1.0 / uses);
        let l2_lines = self.weights.l2_fraction * self.cache / LINE_BYTES;
        let uncached = missing(if is_inner { l2_lines / conflict_factor } else { l2_lines })
            * (1.0 - 1.0 / uses);
        let fetching =
            lines * factor * (cached * self.weights.l2_line + uncached * self.weights.l3_line);
        let iteration = TrafficCost {
            busy: iteration_cycles + loads * split_fraction * self.weights.split_load,
            fetching,
        };
        micro_tiles * k_iterations * (iteration.cycles(self.weights) - iteration_cycles)
    }
}
