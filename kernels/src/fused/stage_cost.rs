//! The cost of one node of a fused kernel.

use crate::cost::ResourceUsage;

/// The cost of loading or computing one node's tile, or of storing the last.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StageCost {
    pub usage: ResourceUsage,
    /// The latency of the slowest thread in cycles, without contention.
    pub stall_cycles: f64,
    pub registers: usize,
    /// The shared memory of the tile, and of its reduction buffer.
    pub bytes: usize,
    pub reduction_buffer_bytes: usize,
}
