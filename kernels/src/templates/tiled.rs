//! The template for contractions with reuse: a GEMM whose tile spans any number of axes.
//!
//! Tiles of A and B stream through a multistage pipeline in shared memory, and thread groups
//! multiply them. The accumulators pass through shared memory so that they are stored in the
//! output's order.

use einsmith_ir::DType;
use einsmith_ir::contraction::{A, B, C, DimensionKind};
use serde::{Deserialize, Serialize};

use super::packing::PackedTiles;
use crate::atoms::copy::{TileCopy, select_store_copy};
use crate::atoms::dynamic_copy::{
    DynamicTileCopy, compute_offset_table_bytes, declare_offset_tables,
};
use crate::atoms::mma::{MmaKind, TiledMma};
use crate::atoms::shared_layout::{ModeGrouping, SharedLayout, TILE_DIMENSIONS};
use crate::codegen::builder::KernelBuilder;
use crate::codegen::entry_point::EntryPoint;
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::Launch;
use crate::cost::{KernelProfile, ResourceUsage, Traffic};
use crate::layout::{Layout, OperandOffsets};
use crate::memory::count_bank_cycles;
use crate::problem::Problem;
use crate::target::{BlockResources, Target};
use crate::tiling::Tiling;

/// The maximum number of accesses per thread in one tile copy.
const MAX_COPY_ITERATIONS: usize = 128;
/// The number of K tiles that a dynamic-shape kernel is optimised for.
const DYNAMIC_K_TILE_COUNT: usize = 8;
/// With bf16x3 emulation, shared memory ends with one mbarrier per stage.
const BARRIER_BYTES: usize = 64;

/// The parameters of a tiled schedule besides its tile shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TiledConfig {
    pub mma_kind: MmaKind,
    pub threads: u16,
    /// An upper bound (batch, M, N, K) on the tile shape, so that one kernel serves many shapes.
    pub max_tile_shape: Option<[u16; 4]>,
}

impl TiledConfig {
    /// The configuration of the kernel that recomputes a bf16x3 product.
    pub fn to_scalar_fallback(self) -> Self {
        Self { mma_kind: MmaKind::Scalar, threads: self.threads.max(256), ..self }
    }
}

/// How one operand's tiles pass between global and shared memory.
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
enum Transfer {
    Static(TileCopy),
    Dynamic(DynamicTileCopy),
    /// The B operand of bf16x3 emulation.
    PackedTiles,
}

impl Transfer {
    fn is_asynchronous(&self) -> bool {
        match self {
            Self::Static(copy) => copy.is_asynchronous(),
            Self::Dynamic(copy) => copy.is_asynchronous(),
            Self::PackedTiles => true,
        }
    }

    fn estimate_registers(&self, element_bytes: usize) -> usize {
        match self {
            Self::Static(copy) => copy.estimate_registers(element_bytes),
            Self::Dynamic(copy) => copy.estimate_registers(element_bytes),
            Self::PackedTiles => 0,
        }
    }
}

pub(crate) struct TiledKernel<'a> {
    pub tiling: Tiling<'a>,
    pub mode_grouping: ModeGrouping,
    pub tiled_mma: TiledMma,
    config: TiledConfig,
    layouts: [SharedLayout; 3],
    staged: DType,
    copies: [Transfer; 3],
    /// Equals the tile shape in a static-shape kernel.
    max_tile_shape: [usize; 4],
    /// The number of pipeline stages, and how many of them are prefetched.
    stages: usize,
    prefetch_distance: usize,
    block: BlockResources,
}

impl<'a> TiledKernel<'a> {
    pub fn new(
        problem: &'a Problem,
        tile_shape: &[u16],
        config: TiledConfig,
        splits: usize,
        shape_mode: ShapeMode,
        target: &Target,
    ) -> Option<Self> {
        let (mma_kind, threads, input) =
            (config.mma_kind, config.threads.into(), problem.input_dtype());
        let tiling = Tiling::new(
            problem,
            tile_shape.iter().map(|&size| size.into()).collect(),
            splits,
            shape_mode,
        )?;
        let is_dynamic = shape_mode == ShapeMode::Dynamic;
        let k_tile_count =
            if is_dynamic { DYNAMIC_K_TILE_COUNT } else { tiling.k_tiles_per_block.min(1 << 20) };
        let mode_grouping = ModeGrouping::new(&tiling, mma_kind);
        let tile_extents = DimensionKind::ALL.map(|dimension| tiling.size(dimension));
        let max_tile_shape = config
            .max_tile_shape
            .map_or(tile_extents, |max_tile_shape| max_tile_shape.map(usize::from));
        let max_width = mode_grouping.compute_max_widths(input.bytes());
        let tiled_mma = mma_kind.partition_tile(
            input,
            max_tile_shape,
            threads,
            max_width,
            k_tile_count,
            target,
        )?;

        let is_exact = tiled_mma.grid[3] == 1 && !problem.has_alpha_or_beta();
        let staged = if is_exact { problem.output } else { problem.accumulator_dtype() };
        let mut layouts = [(A, input), (B, input), (C, staged)].map(|(i, dtype)| {
            SharedLayout::new(i, &mode_grouping, mma_kind, &tiled_mma, dtype.bytes())
        });

        if mma_kind == MmaKind::Bf16x3 {
            layouts[B].len = PackedTiles::compute_tile_bytes(&tiled_mma) / input.bytes();
        }
        let copies = [A, B, C].map(|operand| {
            let tile = || layouts[operand].build_shared_tile(operand, &mode_grouping, &tiling);
            match operand {
                B if mma_kind == MmaKind::Bf16x3 => Transfer::PackedTiles,
                _ if is_dynamic => Transfer::Dynamic(DynamicTileCopy::new(
                    &tiling,
                    operand,
                    &mode_grouping,
                    max_tile_shape,
                    threads,
                    target,
                )),
                C => Transfer::Static(select_store_copy(&tiling, &tile(), threads, target)),
                _ => {
                    Transfer::Static(TileCopy::new(&tiling, operand, &tile(), threads, 16, target))
                }
            }
        });
        let loads = copies[..C].iter().filter(|load| !matches!(load, Transfer::PackedTiles));

        let copy_registers: usize =
            loads.clone().map(|load| load.estimate_registers(input.bytes())).sum();
        let addressing = 28 + 8 * usize::from(k_tile_count > 1) + copy_registers;
        let registers = mma_kind.estimate_registers(input, &tiled_mma, k_tile_count) + addressing;
        let stage_bytes = (layouts[A].len + layouts[B].len) * input.bytes();
        let accumulator_bytes = tiled_mma.grid[3] * layouts[C].len * staged.bytes();
        let barrier_bytes = if mma_kind == MmaKind::Bf16x3 { BARRIER_BYTES } else { 0 };
        let offset_table_bytes =
            if is_dynamic { compute_offset_table_bytes(max_tile_shape) } else { 0 };
        let resident_blocks =
            BlockResources { threads, registers, shared_bytes: accumulator_bytes }
                .count_resident_blocks(target);
        let max_stages = (target.shared_bytes / resident_blocks.clamp(1, 3))
            .saturating_sub(1024 + offset_table_bytes)
            / stage_bytes;
        let is_asynchronous = loads.clone().any(Transfer::is_asynchronous);
        let stages = (max_stages.clamp(2, if is_asynchronous { 4 } else { 2 })).min(k_tile_count);
        let prefetch_distance = if stages == k_tile_count { stages } else { stages - 1 };
        let shared_bytes =
            accumulator_bytes.max(stages * stage_bytes) + offset_table_bytes + barrier_bytes;
        let block = BlockResources { threads, registers, shared_bytes };
        let exceeds_max_iterations = |copy: &Transfer| matches!(copy, Transfer::Static(copy) if copy.count_iterations() > MAX_COPY_ITERATIONS);
        if !block.fits_target(target) || copies.iter().any(exceeds_max_iterations) {
            return None;
        }

        Some(Self {
            tiling,
            mode_grouping,
            tiled_mma,
            config,
            layouts,
            staged,
            copies,
            max_tile_shape,
            stages,
            prefetch_distance,
            block,
        })
    }

    /// Maps a thread group to its row, column and batch, with its K slice in `predicate`.
    fn build_group_layout(&self) -> Layout {
        let [groups_batch, groups_m, groups_n, slices] = self.tiled_mma.grid;
        let (row, column, batch) = (
            OperandOffsets::new([1, 0, 0]),
            OperandOffsets::new([0, 1, 0]),
            OperandOffsets::new([0, 0, 1]),
        );
        let (mut first, mut second) = ((groups_n, column), (groups_m, row));
        if self.layouts[C].contiguous == 1 {
            std::mem::swap(&mut first, &mut second);
        }
        let mut map = Layout::default();
        let is_batch_innermost =
            self.layouts.iter().filter(|layout| layout.contiguous == 0).count() >= 2;
        map.push(if is_batch_innermost { groups_batch } else { 1 }, batch);
        // Shared memory serves wide accesses at twice the rate if neighbouring lanes pair up.
        if groups_m % 2 == 0 && groups_n % 2 == 0 {
            for mode in [&mut first, &mut second] {
                map.push(2, mode.1);
                *mode = (mode.0 / 2, mode.1 * 2);
            }
        }
        map.push(first.0, first.1);
        map.push(second.0, second.1);
        map.push(if is_batch_innermost { 1 } else { groups_batch }, batch);
        map.push(slices, OperandOffsets { predicate: 1, ..OperandOffsets::default() });
        map
    }

    /// The usage of reading an input's fragments from shared memory, or of writing the
    /// accumulators.
    fn estimate_fragment_usage(&self, operand: usize, lanes: &[OperandOffsets]) -> ResourceUsage {
        let (layout, tiled_mma, dimensions) =
            (&self.layouts[operand], &self.tiled_mma, TILE_DIMENSIONS[operand]);
        let atom = [1, tiled_mma.atom.m, tiled_mma.atom.n, tiled_mma.atom.k];
        let elements_per_group: usize =
            dimensions.iter().map(|&c| tiled_mma.repeats[c as usize] * atom[c as usize]).product();
        let bytes = (elements_per_group * tiled_mma.count() * layout.element_bytes) as f64;
        let (instructions, wavefronts) = match (self.config.mma_kind, operand) {
            (MmaKind::Scalar, _) => {
                let width = atom[dimensions[layout.contiguous] as usize];
                let address = |lane: &OperandOffsets| {
                    let [row, column, batch] = lane.offsets;
                    let index = [batch, row, column, lane.predicate as isize];
                    let terms = dimensions.iter().zip(layout.strides);
                    let terms = terms.map(|(&c, stride)| {
                        index[c as usize] * (atom[c as usize] * stride) as isize
                    });
                    terms.sum::<isize>() * layout.element_bytes as isize
                };
                let cycles = count_bank_cycles(
                    lanes.iter().map(address),
                    (width * layout.element_bytes).min(16),
                );
                let accesses = (elements_per_group / width * tiled_mma.count_warps()) as f64;
                let conversions = if layout.element_bytes == 2 { width as f64 } else { 0.0 };
                (accesses * (1.0 + conversions), accesses * cycles)
            }
            (MmaKind::Bf16x3, B) => {
                // Each group of 64 rows reads six components, which is twice the packed tile.
                let reads = 2 * tiled_mma.repeats[1] * tiled_mma.count();
                (0.0, (reads * PackedTiles::compute_tile_bytes(tiled_mma)) as f64 / 128.0)
            }
            (_, C) => {
                let access_bytes =
                    layout.element_bytes * if layout.contiguous == 2 { 2 } else { 1 };
                let accesses = bytes / (32 * access_bytes) as f64;
                (accesses * 2.0, accesses * access_bytes.div_ceil(4) as f64)
            }
            _ => (bytes / 320.0, bytes / 128.0),
        };
        ResourceUsage { instructions, wavefronts, ..ResourceUsage::default() }
    }

    fn estimate_transfer_usage(&self, operand: usize, traffic: &Traffic) -> ResourceUsage {
        match &self.copies[operand] {
            Transfer::Static(copy) => {
                copy.estimate_usage(&self.tiling, traffic, self.layouts[operand].element_bytes)
            }
            Transfer::Dynamic(copy) => {
                copy.estimate_usage(&self.tiling, &self.mode_grouping, traffic)
            }
            Transfer::PackedTiles => ResourceUsage {
                wavefronts: traffic.sectors / 4.0,
                read_sectors: traffic.sectors,
                ..ResourceUsage::default()
            },
        }
    }

    pub fn build_profile(&self, target: &Target) -> KernelProfile {
        let mut traffic = [A, B, C].map(|operand| Traffic::from_tiling(&self.tiling, operand));
        if self.config.mma_kind == MmaKind::Bf16x3 {
            let segment_bytes = PackedTiles::compute_tile_bytes(&self.tiled_mma) as f64;
            traffic[B] = Traffic {
                bytes: traffic[B].bytes * 1.5,
                segment_bytes,
                sectors: segment_bytes / 32.0,
            };
        }
        let (problem, warps) = (self.tiling.problem, self.block.threads as f64 / 32.0);
        let lanes = self.build_group_layout().list_offsets(32);
        let costs = target.costs.kernel;
        let instructions_per_mode =
            costs.mode_instructions[usize::from(self.tiling.shape_mode == ShapeMode::Dynamic)];
        let overhead = |fixed: f64, mode_count: usize| {
            ResourceUsage::instructions(warps * (fixed + instructions_per_mode * mode_count as f64))
        };
        let count_tiled_axes = |dimension| {
            problem.axes_of(dimension).filter(|&i| self.tiling.tile_counts[i] > 1).count()
        };

        let bytes = problem.input_dtype().bytes();
        let mut per_k_tile =
            self.config.mma_kind.estimate_usage(problem.input_dtype(), &self.tiled_mma, target);
        if self.config.mma_kind == MmaKind::Bf16x3 && problem.allows_tf32() {
            per_k_tile = per_k_tile * costs.tf32_factor;
        }
        per_k_tile += overhead(costs.k_tile_instructions, count_tiled_axes(DimensionKind::K));
        for operand in [A, B] {
            per_k_tile += self.estimate_transfer_usage(operand, &traffic[operand]);
            per_k_tile += self.estimate_fragment_usage(operand, &lanes);
        }
        if self.config.mma_kind == MmaKind::Bf16x3 {
            per_k_tile.energy += costs.sector_energy * per_k_tile.read_sectors;
        }
        let tile_rank: usize = self.mode_grouping.orders.iter().map(|order| order.len()).sum();
        let grid = count_tiled_axes(DimensionKind::Batch)
            + count_tiled_axes(DimensionKind::M)
            + count_tiled_axes(DimensionKind::N);
        let accumulators = self.estimate_fragment_usage(C, &lanes);
        let mut per_block = overhead(costs.block_instructions, grid + 2 * tile_rank)
            + accumulators * if self.tiled_mma.grid[3] > 1 { 2.0 } else { 1.0 };
        if self.needs_zero_padding() {
            per_block.wavefronts +=
                (self.stages * self.count_zeroed_elements() * bytes / 128) as f64;
        }
        per_block += self.estimate_transfer_usage(C, &traffic[C]);
        // With a prefetch distance of one, the tensor cores stall on memory.
        if self.config.mma_kind == MmaKind::Bf16x3
            && self.prefetch_distance == 1
            && self.stages == 2
        {
            per_k_tile.math_cycles *= costs.two_stage_factor;
        }
        let loads_through_registers = self.copies[..C].iter().any(|load| !load.is_asynchronous());
        let k_tiles_in_flight = if loads_through_registers { 1 } else { self.prefetch_distance };
        let (block, Tiling { tiles, k_tile_count, .. }) = (self.block, &self.tiling);
        KernelProfile {
            block,
            tiles: *tiles,
            k_tile_count: *k_tile_count,
            per_block,
            per_k_tile,
            k_tiles_in_flight,
            stall_cycles: 0.0,
            prologue_sectors: per_k_tile.read_sectors,
            traffic,
        }
    }

    /// Whether padding could affect the accumulators, or the range check of bf16x3 emulation.
    fn needs_zero_padding(&self) -> bool {
        let is_dynamic = self.tiling.shape_mode == ShapeMode::Dynamic;
        let copied = |dimension: DimensionKind| {
            if is_dynamic {
                self.max_tile_shape[dimension as usize]
            } else {
                self.tiling.size(dimension)
            }
        };
        let is_padded = |dimension: DimensionKind| {
            self.tiled_mma.get_padded_shape()[dimension as usize] > copied(dimension)
        };
        is_padded(DimensionKind::K)
            || (self.config.mma_kind == MmaKind::Bf16x3 && is_padded(DimensionKind::M))
    }

    /// The number of elements at the start of each stage that may contain padding.
    fn count_zeroed_elements(&self) -> usize {
        let has_gaps = !matches!(self.copies[B], Transfer::PackedTiles);
        self.layouts[A].len + if has_gaps { self.layouts[B].len } else { 0 }
    }

    /// The launch of the main kernel. With bf16x3 emulation it reads B from `packed_tiles`.
    pub fn build_launch(
        &self,
        packed_tiles: Option<&PackedTiles>,
        conditional: bool,
        target: &Target,
    ) -> Option<Launch> {
        let (tiling, block) = (&self.tiling, self.block);
        let blocks = tiling.count_blocks()?;
        let mut problem = tiling.problem.clone();
        let mut kernel = tiling
            .declare_types(target, packed_tiles.is_some_and(PackedTiles::needs_64_bit_offsets));
        match packed_tiles {
            Some(packed_tiles) => {
                problem.buffers[B] = packed_tiles.buffer;
                tiling.declare_grid(&mut kernel, |axis| {
                    packed_tiles.get_packed_mode(tiling, axis, B)
                });
            }
            None => tiling.declare_grid(&mut kernel, |axis| tiling.get_mode(axis)),
        }
        kernel.declare_type("Staged", self.staged);
        let barriers = block.shared_bytes - if packed_tiles.is_some() { BARRIER_BYTES } else { 0 };
        kernel.declare_constants([
            ("THREADS", block.threads),
            ("STAGES", self.stages),
            ("PREFETCH_DISTANCE", self.prefetch_distance),
            ("STAGE_ELEMENTS", self.layouts[A].len + self.layouts[B].len),
            ("START_OF_B", self.layouts[A].len),
            ("ZEROED_ELEMENTS", self.count_zeroed_elements()),
            ("ZEROES_PADDING", self.needs_zero_padding().into()),
            ("BARRIERS", barriers),
        ]);
        for operand in [A, B, C] {
            match &self.copies[operand] {
                Transfer::Static(copy) => copy.declare(&mut kernel),
                Transfer::Dynamic(copy) => copy.declare(&mut kernel),
                Transfer::PackedTiles => {}
            }
            self.layouts[operand].declare(&mut kernel, operand, problem.is_conjugated(operand));
        }
        if kernel.is_dynamic() {
            kernel.declare_constants([(
                "OFFSET_TABLES",
                barriers - compute_offset_table_bytes(self.max_tile_shape),
            )]);
            declare_offset_tables(&mut kernel, tiling, &self.mode_grouping, self.max_tile_shape);
            kernel.include_header(Header::DynamicTileCopy);
        } else {
            kernel.include_header(Header::TileCopy);
        }
        self.declare_mainloop(&mut kernel, target);
        kernel.include_header(Header::Tiled);
        let family = self.config.mma_kind.family();
        EntryPoint { family, block, blocks, buffers: problem.buffers, conditional }
            .finish(kernel, target)
    }

    fn declare_mainloop(&self, kernel: &mut KernelBuilder, target: &Target) {
        let TiledMma { atom, grid, repeats: [batches, rows, columns, k_extent] } = self.tiled_mma;
        // Unrolling hides the latency of shared memory, until the loop outgrows the instruction
        // cache.
        let scalar = self.config.mma_kind == MmaKind::Scalar;
        let body = batches * rows * columns * if scalar { atom.m * atom.n * atom.k } else { 4 };
        let body = body * if self.tiling.problem.input_dtype().is_complex() { 4 } else { 1 };
        // AMD's compiler hoists the fragment loads of all unrolled iterations, and spills the
        // excess.
        let is_amd = target.architecture.is_amd();
        let loaded = batches * (rows * atom.m + columns * atom.n) * atom.k / atom.group_size;
        let loaded =
            if is_amd { loaded * self.tiling.problem.accumulator_dtype().bytes() / 4 } else { 0 };
        let fits_budget = |n: usize| n * body <= 1600 && n * loaded <= 64;
        let unrolled =
            (1..=k_extent).rev().find(|&n| k_extent % n == 0 && fits_budget(n)).unwrap_or(1);
        kernel.declare_constants([
            ("GROUP_COUNT", self.tiled_mma.count()),
            ("GROUPS_BATCH", grid[0]),
            ("GROUPS_M", grid[1]),
            ("GROUPS_N", grid[2]),
            ("SLICES", grid[3]),
            ("BATCHES", batches),
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("K_EXTENT", k_extent),
            ("UNROLLED_K", unrolled),
            ("ALLOWS_TF32", self.tiling.problem.allows_tf32().into()),
        ]);
        kernel.declare_constant_layout("thread_group", &self.build_group_layout());
        let mma_kind = self.config.mma_kind;
        mma_kind.declare_atom(kernel, atom, self.tiling.problem.input_dtype(), target);
        kernel.include_header(match mma_kind {
            MmaKind::Bf16x3 => Header::Bf16x3Mainloop { columns: 8 * columns },
            _ => Header::AtomMainloop,
        });
    }
}
