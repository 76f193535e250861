//! Tile copies of a dynamic-shape kernel, whose tile shape is a run-time argument.
//!
//! A block first tabulates the offsets of each M, N and K index of its maximum tile. Each thread
//! then copies fixed points of that tile, and keeps their offsets in registers.

use einsmith_ir::contraction::{C, DimensionKind};

use super::shared_layout::{ModeGrouping, TILE_DIMENSIONS};
use crate::codegen::builder::KernelBuilder;
use crate::cost::{ResourceUsage, Traffic};
use crate::memory::estimate_global_access;
use crate::target::Target;
use crate::tiling::Tiling;

/// The shared memory of the offset tables, assuming 64-bit offsets.
pub(crate) fn compute_offset_table_bytes(max_tile_shape: [usize; 4]) -> usize {
    32 * max_tile_shape[1..].iter().sum::<usize>()
}

/// Declares the layouts from which a block computes its offset tables.
pub(crate) fn declare_offset_tables(
    kernel: &mut KernelBuilder,
    tiling: &Tiling<'_>,
    mode_grouping: &ModeGrouping,
    max_tile_shape: [usize; 4],
) {
    for dimension in [DimensionKind::M, DimensionKind::N, DimensionKind::K] {
        mode_grouping.declare(kernel, tiling, dimension);
    }
    kernel.declare_constants([
        ("MAX_TILE_M", max_tile_shape[1]),
        ("MAX_TILE_N", max_tile_shape[2]),
        ("MAX_TILE_K", max_tile_shape[3]),
    ]);
}

pub(crate) struct DynamicTileCopy {
    operand: usize,
    /// The threads along the outer and inner dimension, and the points per thread along each.
    lanes: [usize; 2],
    points: [usize; 2],
    /// The dimension along which consecutive threads are mapped.
    contiguous_dimension: usize,
    asynchronous: bool,
}

impl DynamicTileCopy {
    /// `threads` and the extents of `max_tile_shape` must be powers of two.
    pub fn new(
        tiling: &Tiling<'_>,
        operand: usize,
        mode_grouping: &ModeGrouping,
        max_tile_shape: [usize; 4],
        threads: usize,
        target: &Target,
    ) -> Self {
        let dimensions = [1, 2].map(|dimension_index| {
            max_tile_shape[TILE_DIMENSIONS[operand][dimension_index] as usize]
        });
        let (contiguous_dimension, mut lanes) =
            (usize::from(mode_grouping.contiguous[operand] == 2), [0; 2]);
        lanes[contiguous_dimension] = dimensions[contiguous_dimension].min(32);
        lanes[1 - contiguous_dimension] =
            dimensions[1 - contiguous_dimension].min(threads / lanes[contiguous_dimension]);
        let points =
            [0, 1].map(|dimension_index| dimensions[dimension_index] / lanes[dimension_index]);
        let is_at_least_4_bytes = tiling.problem.element_bytes(operand) >= 4;
        let asynchronous = operand != C && is_at_least_4_bytes && target.has_asynchronous_copies();
        Self { operand, lanes, points, contiguous_dimension, asynchronous }
    }

    pub fn is_asynchronous(&self) -> bool {
        self.asynchronous
    }

    /// The registers per thread for offsets and loaded values.
    pub fn estimate_registers(&self, element_bytes: usize) -> usize {
        let [outer, inner] = self.points;
        let value_registers =
            if self.asynchronous { 0 } else { outer * inner * element_bytes.div_ceil(4) };
        outer + 2 * inner + value_registers
    }

    /// The resource usage of one tile copy.
    pub fn estimate_usage(
        &self,
        tiling: &Tiling<'_>,
        mode_grouping: &ModeGrouping,
        traffic: &Traffic,
    ) -> ResourceUsage {
        let (operand, contiguous_lanes) = (self.operand, self.lanes[self.contiguous_dimension]);
        let list_offsets = |dimension_index: usize, count| {
            mode_grouping
                .build_layout(tiling, TILE_DIMENSIONS[operand][1 + dimension_index])
                .list_offsets(count)
        };
        let (inner_offsets, outer_offsets) = (
            list_offsets(self.contiguous_dimension, contiguous_lanes),
            list_offsets(1 - self.contiguous_dimension, 32 / contiguous_lanes + 1),
        );
        let offsets = outer_offsets.iter().flat_map(|&outer_offsets| {
            inner_offsets.iter().map(move |&inner_offsets| outer_offsets + inner_offsets)
        });
        let offsets = offsets.map(|position| position.offsets[operand]);
        let strides = outer_offsets.last().map(|position| position.offsets[operand]).into_iter();
        let mut access = estimate_global_access(tiling, operand, offsets, 1, strides);
        access.wavefronts += tiling.problem.element_bytes(operand).div_ceil(4) as f64;
        access.instructions = if self.asynchronous { 4.0 } else { 7.0 };
        let elements: usize = self.lanes.iter().chain(&self.points).product();
        let read_sectors = if operand == C { 0.0 } else { traffic.sectors };
        ResourceUsage { read_sectors, ..access * elements.div_ceil(32) as f64 }
    }

    pub fn declare(&self, kernel: &mut KernelBuilder) {
        kernel.declare_struct(["CopyA", "CopyB", "CopyC"][self.operand], |copy| {
            copy.declare_constants([
                ("OUTER_LANES", self.lanes[0]),
                ("INNER_LANES", self.lanes[1]),
                ("OUTERS", self.points[0]),
                ("INNERS", self.points[1]),
                ("ASYNCHRONOUS", self.asynchronous.into()),
            ]);
        });
    }
}
