//! The reuse of shared memory among a fused kernel's tiles.

use std::ops::Range;

use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::workspace::WorkspaceAllocator;
use itertools::Itertools;

use super::stage_cost::StageCost;

/// The byte ranges of each node's tile and reduction buffer in shared memory.
pub(super) struct SharedAllocation {
    pub tiles: Vec<Range<usize>>,
    pub reduction_buffers: Vec<Range<usize>>,
}

impl SharedAllocation {
    /// A stage computes all accumulators before it writes any, so its tile may alias its sources.
    /// If `has_k_loop`, the last tile is live throughout.
    pub fn new(op: &FusedOp, costs: &[StageCost], has_k_loop: bool) -> Self {
        let (mut tiles, mut reduction_buffers) = (vec![0..0; costs.len()], vec![0..0; costs.len()]);
        let mut allocator = WorkspaceAllocator::with_alignment(16);
        let allocate = |allocator: &mut WorkspaceAllocator, bytes| {
            allocator.allocate(bytes).expect("a tile is far smaller than the address space")
        };
        // The largest input is last, so that a slightly larger result can reuse its range.
        let inputs = (0..op.input_count).sorted_by_key(|&id| costs[id].bytes);
        if has_k_loop {
            tiles[op.output_id()] = allocate(&mut allocator, costs[op.output_id()].bytes);
        }
        for id in inputs.chain(op.stage_ids()) {
            reduction_buffers[id] = allocate(&mut allocator, costs[id].reduction_buffer_bytes);
            let sources = op.values[id].sources.iter().map(|&source| &tiles[source]);
            sources
                .chain([&reduction_buffers[id]])
                .for_each(|range| allocator.release(range.clone()));
            if tiles[id].is_empty() {
                tiles[id] = allocate(&mut allocator, costs[id].bytes);
            }
        }
        Self { tiles, reduction_buffers }
    }

    pub fn bytes(&self) -> usize {
        self.tiles.iter().chain(&self.reduction_buffers).map(|range| range.end).max().unwrap_or(0)
    }
}
