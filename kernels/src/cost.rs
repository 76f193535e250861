//! The cost model: the resource usage of a block, and the run time of a grid.
//!
//! Its empirical constants are in [`KernelCosts`](crate::KernelCosts).

use derive_more::{Add, AddAssign, Mul};
use einsmith_ir::DType;
use einsmith_ir::contraction::{A, B, C};

use crate::target::{BlockResources, Target};

const CYCLES_PER_SECOND: f64 = 1.75e9;
/// Operands that together are smaller than this stay in the L2 cache.
pub(crate) const L2_CACHE_BYTES: f64 = 24e6;

/// A block's usage of each unit of a multiprocessor.
#[derive(Clone, Copy, Debug, Default, Add, AddAssign, Mul)]
pub(crate) struct ResourceUsage {
    /// Instructions issued, counting one for a warp.
    pub instructions: f64,
    /// Cycles of the L1 cache and shared memory.
    pub wavefronts: f64,
    /// Cycles of the arithmetic units.
    pub math_cycles: f64,
    /// The lines and sectors of each load, of which the L1 cache may serve repeats.
    pub requested_lines: f64,
    pub requested_sectors: f64,
    /// The sectors that must come from the L2 cache.
    pub read_sectors: f64,
    /// The lines and sectors of each store, and the sectors that it only partly covers.
    pub written_lines: f64,
    pub written_sectors: f64,
    pub partial_sectors: f64,
    /// Its energy, as cycles at the power limit. Zero where it is not modelled.
    pub energy: f64,
}

impl ResourceUsage {
    pub fn instructions(instructions: f64) -> Self {
        Self { instructions, ..Self::default() }
    }
}

/// The memory traffic of one operand under a tiling.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traffic {
    /// The bytes that the whole grid moves to or from memory.
    pub bytes: f64,
    /// The length of a tile's contiguous segments.
    pub segment_bytes: f64,
    /// The 32-byte sectors that an average tile touches.
    pub sectors: f64,
}

impl Traffic {
    pub const NONE: Self = Self { bytes: 0.0, segment_bytes: 1.0, sectors: 0.0 };
}

/// The properties of a kernel that the cost model reads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KernelProfile {
    pub block: BlockResources,
    pub tiles: usize,
    pub k_tile_count: usize,
    pub per_block: ResourceUsage,
    pub per_k_tile: ResourceUsage,
    /// The number of K tiles whose loads overlap.
    pub k_tiles_in_flight: usize,
    /// Cycles per K tile in which a block stalls on its own dependencies.
    pub stall_cycles: f64,
    /// The sectors that must be loaded before the first multiplication.
    pub prologue_sectors: f64,
    pub traffic: [Traffic; 3],
}

/// A maximum that is larger where its terms are similar, since units never overlap perfectly.
pub(crate) fn compute_soft_maximum<const N: usize>(terms: [f64; N]) -> f64 {
    terms.into_iter().map(|term| term.powi(3)).sum::<f64>().cbrt()
}

fn compute_dot_product(weights: [f64; 3], tile_counts: [f64; 3]) -> f64 {
    weights.into_iter().zip(tile_counts).map(|(weight, count)| weight * count).sum()
}

impl KernelProfile {
    /// The time with K split among `splits` blocks, excluding the split-K reduction.
    pub fn estimate_seconds(&self, splits: usize, target: &Target) -> f64 {
        let costs = target.costs.kernel;
        let (k_tile_count, multiprocessors) =
            (self.k_tile_count.div_ceil(splits) as f64, target.multiprocessors as f64);
        let blocks = self.tiles as f64 * splits as f64 / multiprocessors;
        let usage = self.per_block + self.per_k_tile * k_tile_count;

        // A block's throughput cost, and its latency when it runs alone.
        let cache = compute_dot_product(
            costs.l2,
            [usage.read_sectors, usage.written_sectors, usage.written_lines],
        );
        let issue = usage.instructions * costs.instruction;
        let throughput_cycles = compute_soft_maximum([
            issue,
            usage.wavefronts,
            usage.math_cycles,
            cache,
            costs.block_start,
        ]);
        let serial_cycles = costs.serial_instruction * usage.instructions
            / self.block.threads.div_ceil(32) as f64
            + costs.serial_unit * (usage.math_cycles + cache + usage.wavefronts / 2.0)
            + (costs.latencies[2] + self.stall_cycles) * k_tile_count;
        let load_batches = (k_tile_count / self.k_tiles_in_flight as f64).ceil();
        let block_latency = costs.latencies[0]
            + costs.prologue_sector * self.prologue_sectors
            + compute_soft_maximum([costs.latencies[1] * (load_batches - 1.0), serial_cycles]);
        let waves = (blocks.ceil() / self.block.count_resident_blocks(target) as f64).max(1.0);

        let bytes = self.traffic.map(|traffic| traffic.bytes / multiprocessors);
        let padded = [A, B, C].map(|i| {
            bytes[i] * (1.0 + costs.segment_overhead_bytes / self.traffic[i].segment_bytes)
        });
        let fetched = (blocks * usage.partial_sectors / 2.0).min(bytes[C] / 32.0);
        let scattered = [blocks * usage.requested_lines, blocks * usage.written_lines, fetched];
        let memory = compute_dot_product(costs.dram_byte, padded)
            + compute_dot_product(costs.dram_scatter, scattered);
        let memory =
            memory * get_memory_cost_fraction(bytes.iter().sum::<f64>() * multiprocessors, target);

        let latency = (waves + waves.ceil()) / 2.0 * block_latency;
        let unthrottled =
            compute_soft_maximum([blocks.ceil() * throughput_cycles, latency, memory])
                / CYCLES_PER_SECOND;
        let (limited, [start, end]) =
            (blocks * usage.energy / CYCLES_PER_SECOND, costs.throttled_seconds);
        let throttled = ((limited - start) / (end - start)).clamp(0.0, 1.0);
        costs.launch_seconds + unthrottled + throttled * (limited - unthrottled).max(0.0)
    }
}

fn get_memory_cost_fraction(bytes: f64, target: &Target) -> f64 {
    if bytes < L2_CACHE_BYTES { target.costs.kernel.cached_fraction } else { 1.0 }
}

/// The time of a kernel that streams this many bytes.
pub fn estimate_streaming_seconds(bytes: f64, target: &Target) -> f64 {
    let costs = target.costs.kernel;
    let transfer_cycles = bytes * costs.dram_byte[A] * get_memory_cost_fraction(bytes, target)
        / target.multiprocessors as f64;
    costs.launch_seconds
        + (costs.latencies[0] + costs.block_start + transfer_cycles) / CYCLES_PER_SECOND
}

/// The time of `cycles` multiprocessor cycles, divided evenly among all multiprocessors.
pub(crate) fn convert_cycles_to_seconds(cycles: f64, target: &Target) -> f64 {
    cycles / target.multiprocessors as f64 / CYCLES_PER_SECOND
}

/// One scalar multiply-add by each thread of a warp.
pub(crate) fn estimate_multiply_add(accumulator: DType, target: &Target) -> ResourceUsage {
    let f64_cycles = if target.has_fast_f64() { 0.5 } else { 16.0 };
    let (instructions, math_cycles) = match accumulator {
        DType::F16 | DType::Bf16 | DType::F32 => (1.0, 0.25),
        DType::C64 => (4.0, 1.0),
        DType::F64 => (1.0, f64_cycles),
        DType::C128 => (4.0, 4.0 * f64_cycles),
        DType::I32 => (1.0, 0.5),
        DType::I64 => (4.0, 2.0),
    };
    ResourceUsage { instructions, math_cycles, ..ResourceUsage::default() }
}
