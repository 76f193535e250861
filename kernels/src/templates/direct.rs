//! The template without shared-memory staging: each thread loads a fragment and multiplies it.
//!
//! It is for ops with little reuse: copies, reductions, dot and outer products, and small batched
//! GEMMs.

use einsmith_ir::contraction::{A, B, C, DimensionKind};

use crate::codegen::builder::KernelBuilder;
use crate::codegen::entry_point::EntryPoint;
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::Launch;
use crate::cost::{KernelProfile, ResourceUsage, Traffic, estimate_multiply_add};
use crate::layout::{Layout, OperandOffsets};
use crate::memory::{count_bank_cycles, estimate_global_access};
use crate::problem::{PerAxis, Problem};
use crate::target::{BlockResources, Target};
use crate::tiling::Tiling;

pub(crate) const DIRECT_FAMILY: &str = "direct";
const MAX_THREADS: usize = 512;

/// Without a K axis, the compiler stores each product immediately, up to this many registers.
const MAX_STREAMED_REGISTERS: usize = 144;

/// For a stage of a fused kernel: the registers besides fragments, and the multiply-adds in one
/// unrolled group.
pub(crate) const STAGE_BASE_REGISTERS: usize = 24;
const MAX_UNROLLED_MULTIPLY_ADDS: usize = 400;

/// The dimensions that index each operand's fragment, innermost first.
const FRAGMENT_DIMENSIONS: [[DimensionKind; 3]; 3] = [
    [DimensionKind::K, DimensionKind::M, DimensionKind::Batch],
    [DimensionKind::K, DimensionKind::N, DimensionKind::Batch],
    [DimensionKind::N, DimensionKind::M, DimensionKind::Batch],
];

pub(crate) struct DirectKernel<'a> {
    tiling: Tiling<'a>,
    /// The extent of a thread's tile in each dimension.
    thread_tile: [usize; 4],
    registers: [Fragment; 3],
    /// The offsets of each thread's first element.
    lanes: Layout,
    reduction: LaneReduction,
    unrolled_k_tiles: usize,
    block: BlockResources,
}

/// A thread's elements of one operand. One access covers `width` of them, `stride` apart.
struct Fragment {
    elements: Layout,
    width: usize,
    stride: usize,
}

/// The reduction among threads that differ only along K.
#[derive(Default)]
struct LaneReduction {
    /// The bits of the lane index that shuffles sum over.
    shuffle_mask: usize,
    /// The partial sums per output that remain after the shuffles, and are reduced in shared
    /// memory.
    partial_count: usize,
    outputs: usize,
    /// Maps a thread to its output index and partial-sum index.
    slots: Layout,
}

impl LaneReduction {
    fn new(lanes: impl Iterator<Item = (usize, DimensionKind)>, warp_size: usize) -> Self {
        let mut reduction = Self { partial_count: 1, outputs: 1, ..Self::default() };
        let mut stride = 1usize;
        for (count, dimension) in lanes {
            if dimension == DimensionKind::K {
                let is_aligned = stride.is_power_of_two() && stride < warp_size;
                let by_shuffle = if is_aligned {
                    1 << (count | (warp_size / stride)).trailing_zeros()
                } else {
                    1
                };
                reduction.shuffle_mask |= (by_shuffle - 1) * stride;
                reduction.slots.push(by_shuffle, OperandOffsets::default());
                let partial_stride = OperandOffsets::new([0, reduction.partial_count as isize, 0]);
                reduction.slots.push(count / by_shuffle, partial_stride);
                reduction.partial_count *= count / by_shuffle;
            } else {
                reduction
                    .slots
                    .push(count, OperandOffsets::new([reduction.outputs as isize, 0, 0]));
                reduction.outputs *= count;
            }
            stride *= count;
        }
        reduction
    }
}

impl<'a> DirectKernel<'a> {
    /// Each axis is covered by `lanes` threads with `values_per_thread` elements each. Threads are
    /// ordered by the strides of `dominant_operand`.
    pub fn new(
        problem: &'a Problem,
        lanes: &[u16],
        values_per_thread: &[u16],
        dominant_operand: usize,
        splits: usize,
        shape_mode: ShapeMode,
        target: &Target,
    ) -> Option<Self> {
        let widen = |tile_shape: &[u16]| {
            tile_shape.iter().map(|&size| size.into()).collect::<PerAxis<usize>>()
        };
        let (lanes, values_per_thread) = (widen(lanes), widen(values_per_thread));
        let (active_threads, volume) =
            (lanes.iter().product::<usize>(), values_per_thread.iter().product::<usize>());
        if active_threads > MAX_THREADS || volume > 512 {
            return None;
        }
        let tile_shape = lanes
            .iter()
            .zip(&values_per_thread)
            .map(|(lanes, values_per_thread)| lanes * values_per_thread)
            .collect();
        let tiling = Tiling::new(problem, tile_shape, splits, shape_mode)?;

        // Along each axis, a thread's elements form contiguous groups of the largest access width.
        let mut groups: PerAxis<usize> = values_per_thread.iter().map(|_| 1).collect();
        let vectors = [A, B, C].map(|operand| match problem.orders[operand][..] {
            [first, ref rest @ ..] if problem.stride(first, operand) == 1 => {
                let axis_sizes =
                    [values_per_thread[first], problem.axes()[first].extent].map(|n| n as isize);
                let strides =
                    rest.iter().map(|&axis| problem.stride(axis, operand)).chain(axis_sizes);
                let is_dynamic = shape_mode == ShapeMode::Dynamic;
                let width =
                    if is_dynamic { 1 } else { problem.compute_access_width(operand, strides) };
                groups[first] = groups[first].max(width);
                (width > 1).then_some((first, width))
            }
            _ => None,
        });
        let registers = [A, B, C].map(|operand| {
            let mut registers = Fragment { elements: Layout::default(), width: 1, stride: 1 };
            for axis in FRAGMENT_DIMENSIONS[operand]
                .iter()
                .flat_map(|&dimension| problem.axes_of(dimension))
            {
                if let Some((_, width)) = vectors[operand].filter(|vector| vector.0 == axis) {
                    (registers.width, registers.stride) = (width, registers.elements.len());
                }
                let (group, unit) = (groups[axis], tiling.get_unit_stride(axis));
                registers.elements.push(group, unit);
                registers
                    .elements
                    .push(values_per_thread[axis] / group, unit * (lanes[axis] * group));
            }
            registers
        });

        let mut order: PerAxis<usize> = (0..lanes.len()).filter(|&axis| lanes[axis] > 1).collect();
        order.sort_by_key(|&axis| {
            problem.stride(axis, dominant_operand).unsigned_abs().wrapping_sub(1)
        });
        let dimensions = order.iter().map(|&axis| (lanes[axis], problem.axes()[axis].kind()));
        let reduction = LaneReduction::new(dimensions, target.warp_size);
        let lanes =
            order.iter().map(|&i| (lanes[i], tiling.get_unit_stride(i) * groups[i])).collect();

        let thread_tile = DimensionKind::ALL
            .map(|dimension| problem.axes_of(dimension).map(|i| values_per_thread[i]).product());
        let [loaded_a, loaded_b, accumulators] = registers.each_ref().map(|r| r.elements.len());
        let registers_per_value = problem.accumulator_dtype().bytes().div_ceil(4);
        let loaded =
            registers_per_value * (loaded_a + if problem.is_binary() { loaded_b } else { 0 });
        let is_dynamic = shape_mode == ShapeMode::Dynamic;
        let unrolled_k_tiles = if is_dynamic { 1 } else { (24 / loaded).clamp(1, 4) };
        let unrolled_k_tiles = unrolled_k_tiles.min(tiling.k_tiles_per_block);
        let stays_live =
            problem.has_k_axes() || registers_per_value * accumulators > MAX_STREAMED_REGISTERS;
        let live_accumulators = if stays_live {
            registers_per_value * accumulators
        } else {
            (registers_per_value * accumulators).min(8)
        };
        let threads = if is_dynamic { active_threads.max(256) } else { active_threads }
            .next_multiple_of(target.warp_size);
        let needs_reduction_buffer =
            if is_dynamic { problem.has_k_axes() } else { reduction.partial_count > 1 };
        let block = BlockResources {
            threads,
            registers: 22
                + loaded * unrolled_k_tiles
                + live_accumulators
                + 16 * usize::from(is_dynamic),
            shared_bytes: usize::from(needs_reduction_buffer)
                * threads
                * accumulators
                * problem.accumulator_dtype().bytes(),
        };
        // AMD's compiler uses up to twice the estimate, and spills longer arrays.
        let fits_registers = match target.architecture.is_amd() {
            true => block.registers.max(accumulators) <= 128,
            false => block.registers <= 200,
        };
        (block.fits_target(target) && fits_registers).then_some(Self {
            tiling,
            thread_tile,
            registers,
            lanes,
            reduction,
            unrolled_k_tiles,
            block,
        })
    }

    /// Converts it to a stage of a fused kernel, if `threads` cover the whole problem.
    pub fn into_fused_stage(mut self, threads: usize) -> Option<Self> {
        let (accumulator, k_tile_count) =
            (self.tiling.problem.accumulator_dtype(), self.tiling.k_tile_count);
        let products = self.thread_tile.iter().product::<usize>()
            * if accumulator.is_complex() { 4 } else { 1 };
        let unroll_groups = (1..=k_tile_count.min(16))
            .rfind(|&n| n * products <= MAX_UNROLLED_MULTIPLY_ADDS)
            .unwrap_or(1);
        self.unrolled_k_tiles = k_tile_count.div_ceil(k_tile_count.div_ceil(unroll_groups));
        self.block.registers = STAGE_BASE_REGISTERS
            + self.count_fragment_elements().iter().sum::<usize>() * accumulator.bytes() / 4;
        (self.tiling.tiles == 1 && self.count_active_lanes() <= threads).then_some(self)
    }

    pub fn block(&self) -> BlockResources {
        self.block
    }

    pub fn count_active_lanes(&self) -> usize {
        self.lanes.len()
    }

    /// The elements of A, B and C per thread.
    pub fn count_fragment_elements(&self) -> [usize; 3] {
        self.registers.each_ref().map(|registers| registers.elements.len())
    }

    pub fn k_tile_count(&self) -> usize {
        self.tiling.k_tile_count
    }

    pub fn build_profile(&self, target: &Target) -> KernelProfile {
        let tiling = &self.tiling;
        let mut traffic = [A, B, C].map(|operand| Traffic::from_tiling(tiling, operand));
        if tiling.problem.is_transpose() && tiling.problem.element_bytes(A) > 2 {
            traffic[A].bytes *= target.costs.kernel.register_transpose_factor;
        }
        let lanes = self.lanes.list_offsets(33);
        let (per_block, mut per_k_tile) = self.estimate_block_usage(target, |operand| {
            let Fragment { elements, width, .. } = &self.registers[operand];
            let offsets = lanes.iter().map(|lane| lane.offsets[operand]);
            let element_strides = elements.modes.iter().map(|mode| mode.stride.offsets[operand]);
            let strides = element_strides
                .filter(|stride| stride.unsigned_abs() >= *width)
                .chain(offsets.clone().skip(32));
            ResourceUsage {
                instructions: 1.5,
                ..estimate_global_access(tiling, operand, offsets, *width, strides)
            }
        });
        per_k_tile += self.estimate_decode_usage(true, 0);
        per_k_tile.read_sectors = traffic[A].sectors + traffic[B].sectors;
        let (block, tiles, k_tile_count) = (self.block, tiling.tiles, tiling.k_tile_count);
        let k_tiles_in_flight = self.unrolled_k_tiles;
        KernelProfile {
            block,
            tiles,
            k_tile_count,
            per_block,
            per_k_tile,
            k_tiles_in_flight,
            stall_cycles: 0.0,
            prologue_sectors: 0.0,
            traffic,
        }
    }

    /// The resource usage with operands in shared memory, and the latency of one thread in cycles.
    pub fn estimate_shared_usage(&self, target: &Target) -> (ResourceUsage, f64) {
        let (lanes, k_tile_count) = (self.lanes.list_offsets(32), self.tiling.k_tile_count);
        let (per_block, per_k_tile) = self.estimate_block_usage(target, |operand| {
            let element = self.tiling.problem.element_bytes(operand);
            let addresses = lanes.iter().map(|lane| lane.offsets[operand] * element as isize);
            let wavefronts = count_bank_cycles(addresses, self.registers[operand].width * element);
            ResourceUsage { instructions: 1.0, wavefronts, ..ResourceUsage::default() }
        });
        let mut usage = per_block + per_k_tile * k_tile_count as f64;
        let unroll_groups =
            k_tile_count / self.unrolled_k_tiles + k_tile_count % self.unrolled_k_tiles;
        if unroll_groups > 1 {
            let has_one_loop = self.count_tiled_axes(true) == 1;
            usage += self.estimate_decode_usage(true, 0)
                * if has_one_loop { unroll_groups } else { k_tile_count } as f64;
        }
        let exchanges =
            self.reduction.shuffle_mask.count_ones() as usize + self.reduction.partial_count - 1;
        let issue_cycles = 2.0 * usage.instructions / self.count_warps();
        let dependency_cycles =
            (8 * k_tile_count * self.thread_tile[DimensionKind::K as usize]) as f64;
        let barriers =
            target.costs.kernel.barrier * if self.reduction.partial_count > 1 { 2.0 } else { 1.0 };
        (
            usage,
            barriers
                + issue_cycles.max(dependency_cycles)
                + target.costs.kernel.unroll_group * (unroll_groups + exchanges) as f64,
        )
    }

    fn count_warps(&self) -> f64 {
        self.block.threads.div_ceil(32) as f64
    }

    /// The number of K axes (or other axes, unless `is_k`) that have several tiles.
    fn count_tiled_axes(&self, is_k: bool) -> usize {
        let axes = self.tiling.problem.axes().iter().zip(&self.tiling.tile_counts);
        axes.filter(|(axis, count)| **count > 1 && (axis.kind() == DimensionKind::K) == is_k)
            .count()
    }

    /// The usage of decoding a tile's offsets, with `extra_modes` additional modes.
    fn estimate_decode_usage(&self, is_k: bool, extra_modes: usize) -> ResourceUsage {
        let instructions_per_mode =
            if self.tiling.shape_mode == ShapeMode::Dynamic { 16 } else { 6 };
        ResourceUsage::instructions(
            self.count_warps()
                * (4 + (self.count_tiled_axes(is_k) + extra_modes) * instructions_per_mode) as f64,
        )
    }

    /// The usage per block and per K tile, given that of one access to each operand.
    fn estimate_block_usage(
        &self,
        target: &Target,
        estimate_access: impl Fn(usize) -> ResourceUsage,
    ) -> (ResourceUsage, ResourceUsage) {
        let (tiling, problem, warps) = (&self.tiling, self.tiling.problem, self.count_warps());
        let access = |operand: usize| {
            let Fragment { elements, width, .. } = &self.registers[operand];
            let has_remainder = tiling.shape_mode == ShapeMode::Dynamic
                || problem.orders[operand].iter().any(|&i| tiling.has_remainder(i));
            let conversions = if problem.element_bytes(operand) == 2 { *width } else { 0 };
            let access = estimate_access(operand)
                + ResourceUsage::instructions(3.0 * f64::from(has_remainder) + conversions as f64);
            let partial_count =
                if operand == C { self.reduction.partial_count as f64 } else { 1.0 };
            access * ((warps / partial_count).max(1.0) * (elements.len() / width) as f64)
        };
        let products = self.thread_tile.iter().product::<usize>() as f64 * warps;
        let mut per_k_tile = estimate_multiply_add(problem.accumulator_dtype(), target) * products;
        per_k_tile += access(A);
        if problem.is_binary() {
            per_k_tile += access(B);
        }
        let registers_per_value = (self.registers[C].elements.len()
            * problem.accumulator_dtype().bytes().div_ceil(4))
            as f64;
        let shuffles = f64::from(self.reduction.shuffle_mask.count_ones()) * warps;
        let shared_exchanges = (self.reduction.partial_count - 1) as f64
            * (4.0 + self.reduction.outputs as f64 / 16.0);
        let exchanges = registers_per_value * (shuffles + shared_exchanges);
        let reduce = ResourceUsage {
            instructions: 2.0 * exchanges,
            wavefronts: exchanges,
            ..ResourceUsage::default()
        };
        (
            access(C) + reduce + self.estimate_decode_usage(false, self.lanes.modes.len() + 2),
            per_k_tile,
        )
    }

    pub fn build_launch(&self, target: &Target) -> Option<Launch> {
        let (tiling, block) = (&self.tiling, self.block);
        let entry = EntryPoint::from_tiling(tiling, DIRECT_FAMILY, block)?;
        let mut kernel = tiling.declare_types(target, false);
        tiling.declare_grid(&mut kernel, |axis| tiling.get_mode(axis));
        kernel.declare_constants([("THREADS", block.threads)]);
        self.declare_thread_layout(&mut kernel, target);
        kernel.include_header(Header::DirectMainloop);
        kernel.include_header(Header::Direct);
        entry.finish(kernel, target)
    }

    pub fn declare_fused_stage(&self, kernel: &mut KernelBuilder, target: &Target) {
        self.tiling.declare_bounds(kernel);
        self.tiling.declare_tile_layouts(kernel, |axis| self.tiling.get_mode(axis));
        self.declare_thread_layout(kernel, target);
    }

    fn declare_thread_layout(&self, kernel: &mut KernelBuilder, target: &Target) {
        let (problem, [_, rows, columns, k_extent]) = (self.tiling.problem, self.thread_tile);
        kernel.declare_constants([
            ("WARP_SIZE", target.warp_size),
            ("BINARY", problem.is_binary().into()),
            ("HAS_K", problem.has_k_axes().into()),
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("K_EXTENT", k_extent),
            ("UNROLLED_K_TILES", self.unrolled_k_tiles),
        ]);
        for (operand, registers) in self.registers.iter().enumerate() {
            kernel.declare_struct(["FragmentA", "FragmentB", "FragmentC"][operand], |scope| {
                let count = registers.elements.len();
                scope.declare_constants([
                    ("COUNT", count),
                    ("WIDTH", registers.width),
                    ("STRIDE", registers.stride),
                    ("CONJUGATE", problem.is_conjugated(operand).into()),
                ]);
                scope.declare_table(
                    "element",
                    &registers.elements,
                    count,
                    OperandOffsets::default(),
                );
            });
        }
        kernel.declare_integer("lanes", self.lanes.len());
        kernel.declare_layout("lane", &self.lanes);
        kernel.declare_integer("shuffle_mask", self.reduction.shuffle_mask);
        kernel.declare_integer("partial_count", self.reduction.partial_count);
        kernel.declare_integer("output_lanes", self.reduction.outputs);
        kernel.declare_layout("reduction_slot", &self.reduction.slots);
    }
}
