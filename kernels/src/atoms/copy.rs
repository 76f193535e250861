//! Partitions the copy of a tile between global and shared memory among a block's threads.

use einsmith_ir::contraction::C;
use smallvec::SmallVec;

use crate::codegen::builder::KernelBuilder;
use crate::codegen::kernel::ShapeMode;
use crate::cost::{ResourceUsage, Traffic};
use crate::layout::{Layout, OperandOffsets};
use crate::memory::{count_bank_cycles, estimate_global_access};
use crate::target::Target;
use crate::tiling::Tiling;

// Indices into a copy's `OperandOffsets::offsets`.
const GLOBAL: usize = 0;
const SHARED: usize = 1;
const COORDINATE: usize = 2;

/// A coordinate beyond every limit, which disables a thread or an iteration.
const INACTIVE: OperandOffsets = OperandOffsets { offsets: [0, 0, 1 << 16], predicate: 0 };

/// A dynamic-shape kernel unrolls up to this many iterations, and loops over the rest in groups.
const MAX_UNROLLED_ITERATIONS: usize = 32;
const UNROLL_GROUP_SIZE: usize = 4;

/// The threads cover a subtile, which iterations repeat. One axis may have a remainder: along it,
/// the sum of a thread's and an iteration's coordinates must be less than `coordinate_limit`.
pub(crate) struct TileCopy {
    operand: usize,
    /// The elements in one access to global memory, and their stride in shared memory.
    pub width: usize,
    stride: usize,
    asynchronous: bool,
    /// Whether loads go through the L1 cache even if they are 16 bytes wide.
    cached: bool,
    has_remainder: bool,
    coordinate_limit: usize,
    /// Iterations up to this coordinate need no predicate.
    max_safe_coordinate: usize,
    threads: Layout,
    iterations: Layout,
    /// The number of iterations that the source unrolls.
    unrolled_iterations: usize,
}

/// The shared-memory layout that a copy reads or writes.
pub(crate) struct SharedTile {
    /// The axes of the tile, each with its stride in shared memory.
    pub axes: SmallVec<(usize, usize), 12>,
    /// The size of an element in shared memory.
    pub element_bytes: usize,
    /// In a dynamic-shape kernel, the elements of the largest tile.
    pub max_elements: Option<usize>,
}

impl TileCopy {
    /// Copies a tile of `operand` in accesses of at most `max_width` elements.
    pub fn new(
        tiling: &Tiling<'_>,
        operand: usize,
        tile: &SharedTile,
        threads: usize,
        max_width: usize,
        target: &Target,
    ) -> Self {
        let problem = tiling.problem;
        let mut axes = tile.axes.clone();
        axes.retain(|(axis, _)| tiling.tile_shape[*axis] > 1);
        // Broadcast axes go last.
        axes.sort_by_key(|&(axis, _)| problem.stride(axis, operand).unsigned_abs().wrapping_sub(1));

        let mut modes: SmallVec<(usize, OperandOffsets), 12> = SmallVec::new();
        for &(axis, shared) in &axes {
            let offsets = [problem.stride(axis, operand), shared as isize, 0];
            let stride = OperandOffsets { offsets, ..tiling.get_unit_stride(axis) };
            match modes.last_mut() {
                Some((extent, inner)) if stride.predicate == 0 && *inner * *extent == stride => {
                    *extent *= tiling.tile_shape[axis];
                }
                _ => modes.push((tiling.tile_shape[axis], stride)),
            }
        }

        let mut width = 1;
        if let [(extent, first), rest @ ..] = &modes[..]
            && first.offsets[GLOBAL] == 1
            && tiling.shape_mode == ShapeMode::Constant
        {
            let axis_extent =
                if first.predicate == 0 { 0 } else { problem.axes()[axes[0].0].extent };
            let mut strides = rest.iter().fold(extent | axis_extent, |bits, mode| {
                bits | mode.1.offsets[GLOBAL].unsigned_abs()
            });
            if first.offsets[SHARED] == 1 {
                strides |= rest.iter().fold(0, |bits, mode| bits | mode.1.offsets[SHARED] as usize);
            }
            let strides =
                tiling.list_tile_strides(operand).chain([strides as isize, max_width as isize]);
            width = problem.compute_access_width(operand, strides);
        }
        let element = problem.element_bytes(operand);
        // A permutation has no arithmetic to overlap, and runs faster on synchronous loads.
        let can_be_asynchronous =
            operand != C && problem.is_binary() && target.has_asynchronous_copies();
        let stride = modes.first().map_or(1, |mode| mode.1.offsets[SHARED] as usize);
        if stride != 1 && can_be_asynchronous && element >= 4 {
            width = 1;
        }
        let stride = if width == 1 { 1 } else { stride };
        if let Some(first) = modes.first_mut() {
            *first = (first.0 / width, first.1 * width);
        }
        let asynchronous = can_be_asynchronous && stride == 1 && width * element >= 4;
        // Every block reads the same few lines of a small operand, which would saturate their L2
        // slices.
        let is_small = problem.bytes[operand] <= 131_072.0;
        // When L1 is bypassed, two lanes share a sector only if they are also adjacent in shared
        // memory.
        let next = modes.iter().find(|mode| mode.0 > 1).map(|mode| mode.1.offsets);
        let splits_sectors = asynchronous
            && width * element == 16
            && next
                .is_some_and(|next| next[GLOBAL] == width as isize && next[SHARED] != next[GLOBAL]);
        let cached = is_small || splits_sectors;
        let copy = Self::partition_modes(operand, &modes, threads);
        let count_unrolled = |max_elements: usize| {
            max_elements.div_ceil(threads * width).min(MAX_UNROLLED_ITERATIONS)
        };
        let unrolled_iterations =
            tile.max_elements.map_or(copy.unrolled_iterations, count_unrolled);
        Self { width, stride, asynchronous, cached, unrolled_iterations, ..copy }
    }

    fn partition_modes(operand: usize, modes: &[(usize, OperandOffsets)], count: usize) -> Self {
        let (mut threads, mut iterations) = (Layout::default(), Layout::default());
        let (mut remaining_threads, mut coordinate_limit, mut max_safe_coordinate) = (count, 1, 0);
        for &(extent, stride) in modes {
            if extent <= remaining_threads {
                threads.push(extent, stride);
                remaining_threads /= extent;
            } else if remaining_threads == 1 {
                iterations.push(extent, stride);
            } else {
                let repeats = extent.div_ceil(remaining_threads);
                let lanes = if threads.modes.is_empty() {
                    remaining_threads
                } else {
                    extent.div_ceil(repeats)
                };
                let stride = stride + OperandOffsets::new([0, 0, 1]);
                threads.push(lanes, stride);
                iterations.push(repeats, stride * lanes);
                (remaining_threads, coordinate_limit, max_safe_coordinate) =
                    (1, extent, extent - lanes);
            }
        }
        threads.push(count.div_ceil(threads.len()), INACTIVE);
        let has_remainder = modes.iter().any(|mode| mode.1.predicate != 0);
        Self {
            operand,
            width: 1,
            stride: 1,
            asynchronous: false,
            cached: false,
            has_remainder,
            max_safe_coordinate,
            coordinate_limit,
            threads,
            unrolled_iterations: iterations.len(),
            iterations,
        }
    }

    pub fn count_iterations(&self) -> usize {
        self.iterations.len()
    }

    pub fn is_asynchronous(&self) -> bool {
        self.asynchronous
    }

    /// The registers per thread for loaded values.
    pub fn estimate_registers(&self, element_bytes: usize) -> usize {
        let register_count = self.unrolled_iterations * (self.width * element_bytes).div_ceil(4);
        if self.asynchronous { 0 } else { register_count }
    }

    /// The resource usage of one tile copy.
    pub fn estimate_usage(
        &self,
        tiling: &Tiling<'_>,
        traffic: &Traffic,
        shared_bytes: usize,
    ) -> ResourceUsage {
        let mut lanes = self.threads.list_offsets(33);
        lanes.retain(|position| position.offsets[COORDINATE] < INACTIVE.offsets[COORDINATE]);
        let offsets =
            |offset_index: usize| lanes.iter().map(move |position| position.offsets[offset_index]);
        let iterations = self.iterations.modes.iter().map(|mode| mode.stride.offsets[GLOBAL]);
        let strides = iterations.chain(offsets(GLOBAL).skip(32));
        let mut access =
            estimate_global_access(tiling, self.operand, offsets(GLOBAL), self.width, strides);

        let (accesses, access_width) =
            if self.stride == 1 { (1, self.width) } else { (self.width, 1) };
        let addresses = offsets(SHARED).map(|offset| offset * shared_bytes as isize);
        let banks = count_bank_cycles(addresses, (access_width * shared_bytes).min(16));
        access.wavefronts += banks * (accesses * (access_width * shared_bytes).div_ceil(16)) as f64;
        let moves = if self.asynchronous { 0 } else { 2 * accesses - 1 };
        let checks = if tiling.shape_mode == ShapeMode::Dynamic {
            6
        } else {
            3 * usize::from(self.has_remainder)
        };
        access.instructions = (2 + moves + checks) as f64;

        let active_threads = self.threads.modes.iter().filter(|mode| mode.stride != INACTIVE);
        let active_threads = active_threads.map(|mode| mode.extent).product::<usize>();
        let mut usage = access * (active_threads.div_ceil(32) * self.count_iterations()) as f64;
        // Asynchronous 16-byte copies bypass the L1 cache.
        let is_unmerged = self.asynchronous && !self.cached && self.width * shared_bytes == 16;
        if self.operand != C {
            let unmerged = f64::from(is_unmerged) * 0.75 * usage.requested_sectors;
            usage.read_sectors = traffic.sectors.max(unmerged);
        }
        usage
    }

    pub fn declare(&self, kernel: &mut KernelBuilder) {
        let is_dynamic = kernel.is_dynamic();
        let group_count = self
            .count_iterations()
            .saturating_sub(self.unrolled_iterations)
            .div_ceil(UNROLL_GROUP_SIZE);
        let has_idle_threads =
            self.threads.modes.last().is_some_and(|mode| mode.stride == INACTIVE);
        kernel.declare_struct(["CopyA", "CopyB", "CopyC"][self.operand], |copy| {
            copy.declare_constants([
                ("WIDTH", self.width),
                ("STRIDE", self.stride),
                ("ITERATIONS", self.unrolled_iterations),
                ("ASYNCHRONOUS", self.asynchronous.into()),
                ("CACHED", (self.cached || is_dynamic).into()),
                ("HAS_REMAINDER", (self.has_remainder || is_dynamic).into()),
                ("HAS_IDLE_THREADS", (has_idle_threads || is_dynamic).into()),
                ("IS_DYNAMIC", is_dynamic.into()),
                ("MAX_SAFE_COORDINATE", if is_dynamic { 0 } else { self.max_safe_coordinate }),
            ]);
            copy.declare_integer("coordinate_limit", self.coordinate_limit);
            copy.declare_layout("thread", &self.threads);
            copy.declare_integer("iteration_count", self.count_iterations());
            copy.declare_table("iteration", &self.iterations, self.unrolled_iterations, INACTIVE);
            copy.declare_integer("extra_group_count", group_count);
            let extra = self.unrolled_iterations
                ..self.unrolled_iterations + group_count * UNROLL_GROUP_SIZE;
            copy.declare_list("extra_iteration", &self.iterations, extra, INACTIVE);
        });
    }
}

/// The cheaper of storing a tile with the widest accesses and with single elements.
pub(crate) fn select_store_copy(
    tiling: &Tiling<'_>,
    tile: &SharedTile,
    threads: usize,
    target: &Target,
) -> TileCopy {
    let build_copy = |max_width| TileCopy::new(tiling, C, tile, threads, max_width, target);
    let wide = build_copy(16);
    if wide.stride == 1 {
        return wide;
    }
    let estimate_cycles = |copy: &TileCopy| {
        let usage = copy.estimate_usage(tiling, &Traffic::NONE, tile.element_bytes);
        usage.wavefronts + usage.instructions / 4.0
    };
    let narrow = build_copy(1);
    if estimate_cycles(&narrow) < estimate_cycles(&wide) { narrow } else { wide }
}
