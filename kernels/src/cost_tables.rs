//! The empirical constants of the GPU cost models. `bench/fit_costs.py` refits and rewrites them.
//!
//! They are fitted to an H100, and other GPUs are assumed to have the same ratios. Costs are in
//! cycles of one multiprocessor unless a name or a comment gives another unit.

#![allow(missing_docs, reason = "one comment describes each group of related fields")]

use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

/// The tables of one [`Target`](crate::Target).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostTables {
    pub kernel: &'static KernelCosts,
    pub heuristic: &'static HeuristicCosts,
    pub library: &'static LibraryCosts,
}

impl CostTables {
    /// The tables of every real device.
    pub const DEFAULT: Self =
        Self { kernel: &KERNEL_COSTS, heuristic: &HEURISTIC_COSTS, library: &LIBRARY_COSTS };
}

/// No constant is NaN.
impl Eq for CostTables {}

/// A device hashes its target once, so that a refit invalidates the rankings in the disk cache.
impl Hash for CostTables {
    fn hash<H: Hasher>(&self, state: &mut H) {
        format!("{self:?}").hash(state);
    }
}

/// The detailed model, which ranks the schedules of generated kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelCosts {
    /// What a launch adds to a stream of launches.
    pub launch_seconds: f64,
    /// For each instruction of a warp, and each block.
    pub instruction: f64,
    pub block_start: f64,
    /// The L2 cache's cost of a sector read, a sector written and a line written.
    pub l2: [f64; 3],
    /// The DRAM cost of a byte of A, B and C, and the overhead of each contiguous segment.
    pub dram_byte: [f64; 3],
    pub segment_overhead_bytes: f64,
    /// The DRAM cost of a requested line, a written line, and a partially written sector.
    pub dram_scatter: [f64; 3],
    /// The fraction of the DRAM cost that remains if the operands fit the L2 cache.
    pub cached_fraction: f64,
    /// The latency of a block's first loads, of each later batch of loads, and of each K tile.
    pub latencies: [f64; 3],
    /// The latency that each sector of a block's first tiles adds.
    pub prologue_sector: f64,
    /// The latency of a block that runs alone: per instruction of a warp, and per cycle of a unit.
    pub serial_instruction: f64,
    pub serial_unit: f64,

    /// The energy of a sector from the L2 cache, and of bf16x3 as a multiple of its cycles.
    pub sector_energy: f64,
    pub bf16x3_energy: f64,
    /// Power throttling starts at the first duration, and applies fully from the second.
    pub throttled_seconds: [f64; 2],

    /// For each multiply-add on the tensor cores.
    pub mma_float16: f64,
    pub mma_float64: f64,
    pub mma_bf16x3: f64,
    /// The factor on `mma_bf16x3`: a constant, and terms per column of atoms and per atom along K.
    pub bf16x3_factor: [f64; 3],
    /// Further factors, if TF32 is allowed and if the pipeline has only two stages.
    pub tf32_factor: f64,
    pub two_stage_factor: f64,
    /// A tiled kernel's overhead instructions: for each block, each K tile, and each mode of a
    /// constant and of a dynamic shape.
    pub block_instructions: f64,
    pub k_tile_instructions: f64,
    pub mode_instructions: [f64; 2],
    /// The factors on the bytes of A, if it is transposed in registers and if its loads are
    /// narrower than 16 bytes.
    pub register_transpose_factor: f64,
    pub narrow_load_factor: f64,

    /// In a fused kernel: the latency of loading the inputs in a K loop, from a barrier to the
    /// first multiply-add, between dependent MMA instructions, of an unrolled group or an exchange
    /// between lanes, and of a copy iteration.
    pub fused_load: f64,
    pub barrier: f64,
    pub mma_latency: f64,
    pub unroll_group: f64,
    pub copy_iteration: f64,
    /// In a fused kernel, a warp's overhead instructions for each copy and each MMA stage.
    pub copy_instructions: f64,
    pub mma_stage_instructions: f64,
}

const KERNEL_COSTS: KernelCosts = KernelCosts {
    launch_seconds: 1.5e-6,
    instruction: 0.22,
    block_start: 230.0,
    l2: [0.5, 1.0, 1.6],
    dram_byte: [0.082, 0.082, 0.070],
    segment_overhead_bytes: 4.0,
    dram_scatter: [0.016, 0.1, 4.5],
    cached_fraction: 0.5,
    latencies: [300.0, 1100.0, 30.0],
    prologue_sector: 1.35,
    serial_instruction: 0.7,
    serial_unit: 0.75,
    sector_energy: 0.38,
    bf16x3_energy: 1.52,
    throttled_seconds: [2e-3, 5e-3],
    mma_float16: 0.0008,
    mma_float64: 0.0078125,
    mma_bf16x3: 0.0025,
    bf16x3_factor: [0.55, 4.0, 0.26],
    tf32_factor: 0.6,
    two_stage_factor: 1.3,
    block_instructions: 50.0,
    k_tile_instructions: 24.0,
    mode_instructions: [5.0, 16.0],
    register_transpose_factor: 1.1,
    narrow_load_factor: 1.04,
    fused_load: 1100.0,
    barrier: 80.0,
    mma_latency: 34.0,
    unroll_group: 30.0,
    copy_iteration: 4.0,
    copy_instructions: 16.0,
    mma_stage_instructions: 30.0,
};

/// The heuristic model, which ranks paths, layouts and fusions without a schedule search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeuristicCosts {
    /// The overhead of each contiguous segment, and its maximum as a fraction of the segment.
    pub segment_overhead_bytes: f64,
    pub max_segment_overhead: f64,
    /// The factor on the arithmetic of a specialised kernel.
    pub math_factor: f64,
    /// The fraction of the MMA rate that a dynamic-shape kernel reaches.
    pub dynamic_mma_efficiency: f64,

    /// For a copy in a fused kernel: the instructions and the latency of each access, and the bytes
    /// of a shared-memory wavefront.
    pub copy_instructions: f64,
    pub copy_latency: f64,
    pub copy_wavefront_bytes: f64,
    /// For a scalar stage: the factor on a thread's outputs for uneven partitions.
    pub imbalance_factor: f64,
    /// A warp's instructions for each access, for the stage, and for each level of a lane reduction.
    pub scalar_instructions: [f64; 3],
    /// Its wavefronts for each load and each store.
    pub scalar_wavefronts: [f64; 2],
    /// For an MMA stage: the instructions for each wavefront and each atom of C.
    pub mma_instructions: [f64; 2],
    /// The factors on its shared-memory traffic for the inputs and for the output.
    pub mma_traffic: [f64; 2],
}

const HEURISTIC_COSTS: HeuristicCosts = HeuristicCosts {
    segment_overhead_bytes: 8.0,
    max_segment_overhead: 0.5,
    math_factor: 1.15,
    dynamic_mma_efficiency: 0.35,
    copy_instructions: 3.0,
    copy_latency: 128.0,
    copy_wavefront_bytes: 100.0,
    imbalance_factor: 1.1,
    scalar_instructions: [0.6, 24.0, 4.0],
    scalar_wavefronts: [0.6, 1.2],
    mma_instructions: [0.4, 6.0],
    mma_traffic: [2.2, 1.5],
};

/// The model of cuBLAS and cuDNN, whose formulas are in `einsmith-gpu`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LibraryCosts {
    /// The device overhead of a GEMM call, and its minimum host time.
    pub call_seconds: f64,
    pub host_seconds: f64,
    /// For each type: the FLOP/s on large tiles, and a tile's prologue and epilogue as an
    /// equivalent K extent.
    pub float16: [f64; 2],
    pub float16_unaligned: [f64; 2],
    pub tf32: [f64; 2],
    pub float32: [f64; 2],
    pub complex64: [f64; 2],
    pub float64: [f64; 2],
    pub float64_unaligned: [f64; 2],
    /// The same with two f64 units in each multiprocessor, where an H100 has 64.
    pub slow_float64: [f64; 2],
    /// The fraction of that rate for each of the library's tile shapes, largest first.
    pub tile_efficiencies: [f64; 5],
    /// The DRAM bandwidth, and the fraction of it that a call reaches if its columns are aligned
    /// to sectors, if to 16 bytes, and if they are unaligned or short.
    pub bytes_per_second: f64,
    pub bandwidth_efficiencies: [f64; 3],
    /// The fraction of the lesser of the compute and memory times that the greater does not hide.
    pub unhidden: f64,
    /// The minimum host time of a convolution, and the bandwidth of its layout conversions.
    pub convolution_host_seconds: f64,
    pub transpose_bytes_per_second: f64,
}

const LIBRARY_COSTS: LibraryCosts = LibraryCosts {
    call_seconds: 4e-6,
    host_seconds: 10e-6,
    float16: [820e12, 160.0],
    float16_unaligned: [150e12, 64.0],
    tf32: [350e12, 96.0],
    float32: [52e12, 24.0],
    complex64: [52e12, 12.0],
    float64: [65e12, 40.0],
    float64_unaligned: [49e12, 24.0],
    slow_float64: [1.046875e12, 4.0],
    tile_efficiencies: [1.0, 0.92, 0.75, 0.55, 0.3],
    bytes_per_second: 3e12,
    bandwidth_efficiencies: [0.9, 0.72, 0.55],
    unhidden: 0.15,
    convolution_host_seconds: 90e-6,
    transpose_bytes_per_second: 2e12,
};
