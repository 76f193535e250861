//! Lowers a fused schedule to launches.

use einsmith_ir::contraction::C;
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::{Error, Result};

use super::group::FusionGroup;
use super::schedule::FusedSchedule;
use super::shared_allocation::SharedAllocation;
use super::stage_cost::StageCost;
use super::tiling::{FusedTiling, TileStage};
use crate::codegen::entry_point::EntryPoint;
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::{Launch, LoweredOp};
use crate::layout::{Layout, OperandOffsets};
use crate::schedule::lowering::{compute_partial_bytes, lower_split_k_reduction};
use crate::target::{BlockResources, Target};
use crate::tiling::Tiling;

pub(crate) const FUSED_FAMILY: &str = "fused";

pub(crate) const FUSED_MATRIX_FAMILY: &str = "fused-matrix";

/// Lowers a schedule that was selected for `op`. The operands are the inputs, then the output.
pub fn lower_fused(op: &FusedOp, schedule: &FusedSchedule, target: &Target) -> Result<LoweredOp> {
    let group = FusionGroup::new(op, schedule.matrix, target);
    let lowered =
        group.and_then(|group| FusedTiling::new(&group, &schedule.tile_shape)?.lower(schedule));
    lowered.ok_or_else(|| Error::Limit("the fused stages do not fit the GPU".into()))
}

impl FusedTiling<'_> {
    pub fn lower(&self, schedule: &FusedSchedule) -> Option<LoweredOp> {
        let (dominant_tiling, FusionGroup { partial, target, .. }) =
            (&self.tilings[self.group.dominant_input], self.group);
        let costs = self.estimate_node_costs(schedule)?;
        let profile = self.build_profile(schedule.threads.into(), &costs)?;
        let splits = self.splits(&profile);
        let problem = if splits > 1 { partial } else { dominant_tiling.problem };
        let grid =
            Tiling::new(problem, dominant_tiling.tile_shape.clone(), splits, ShapeMode::Constant)?;
        let launches = vec![self.build_launch(schedule, &grid, &costs, profile.block)?];
        let mut lowered = LoweredOp { launches, workspace_bytes: 0 };
        if splits > 1 {
            lowered.workspace_bytes = compute_partial_bytes(partial, splits)?;
            lowered.launches.extend(lower_split_k_reduction(
                dominant_tiling.problem,
                partial,
                splits,
                ShapeMode::Constant,
                target,
            )?);
        }
        Some(lowered)
    }

    fn build_launch(
        &self,
        schedule: &FusedSchedule,
        dominant_tiling: &Tiling<'_>,
        costs: &[StageCost],
        block: BlockResources,
    ) -> Option<Launch> {
        let FusionGroup { op, target, .. } = *self.group;
        let SharedAllocation { tiles, reduction_buffers } =
            SharedAllocation::new(op, costs, self.has_k_loop());

        let mut kernel = dominant_tiling
            .declare_types(target, self.tilings.iter().any(Tiling::needs_64_bit_offsets));
        dominant_tiling.declare_grid(&mut kernel, |axis| dominant_tiling.get_mode(axis));
        kernel.declare_type("Staged", self.get_tile_dtype(op.output_id()));
        kernel.declare_constants([
            ("THREADS", block.threads),
            ("SOURCES", op.input_count),
            ("NODES", op.values.len()),
            ("LAST_TILE", tiles[op.output_id()].start),
        ]);
        self.store(schedule, dominant_tiling).declare(&mut kernel);
        kernel.include_header(Header::TileCopy);
        if let Some(instructions) = self.group.instructions {
            instructions.declare(&mut kernel, op, target);
        }

        let tiled_labels = dominant_tiling
            .compute_traversal_order()
            .into_iter()
            .filter(|&axis| axis < self.group.tiled_labels.len());
        let (parallel, reduction_labels): (Vec<_>, Vec<_>) =
            tiled_labels.partition(|&axis| axis < self.group.count_parallel_labels());
        for (id, tiling) in self.tilings.iter().enumerate() {
            let build_layout =
                |axes: &[usize]| axes.iter().map(|&axis| tiling.get_mode(axis)).collect::<Layout>();
            let mut tile = build_layout(&parallel);
            tile.push(dominant_tiling.splits(), OperandOffsets::default());
            kernel.declare_specialization("Source", id, |source| {
                source.declare_layout("tile", &tile);
                source.declare_layout("k_tile", &build_layout(&reduction_labels));
                let buffer = id + usize::from(id >= C);
                source.declare_constants([("BUFFER", buffer), ("TILE", tiles[id].start)]);
                self.load(schedule, id).declare(source);
            });
        }

        let mut awaited_inputs = 0;
        for id in op.stage_ids() {
            let (stage, sources) = (self.build_stage(schedule, id)?, &op.values[id].sources);
            let (direct, (a, b)) =
                (self.build_direct(&stage, schedule, id)?, self.group.get_operands(id));
            awaited_inputs += sources.iter().filter(|&&source| source < op.input_count).count();
            let mut read =
                sources.iter().map(|&source| &tiles[source]).chain([&reduction_buffers[id]]);
            let overwrites =
                read.any(|read| read.start.max(tiles[id].start) < read.end.min(tiles[id].end));
            kernel.declare_specialization("Stage", id, |inner| {
                inner.declare_constants([
                    ("TILE_A", tiles[a].start),
                    ("TILE_B", tiles[b.unwrap_or(a)].start),
                    ("TILE_C", tiles[id].start),
                    ("REDUCTION_BUFFER", reduction_buffers[id].start),
                    ("PENDING_SOURCES", op.input_count - awaited_inputs),
                    ("OVERWRITES", overwrites.into()),
                    ("ACCUMULATES_K_TILES", (self.has_k_loop() && id == op.output_id()).into()),
                ]);
                direct.declare_fused_stage(inner, target);
                match &stage {
                    TileStage::Scalar(_) => [Header::DirectMainloop, Header::FusedScalarStage]
                        .into_iter()
                        .for_each(|part| inner.include_header(part)),
                    TileStage::Mma(matrix) => matrix.declare(inner),
                }
            });
        }
        kernel.include_header(Header::Fused);
        let family = if schedule.matrix { FUSED_MATRIX_FAMILY } else { FUSED_FAMILY };
        EntryPoint::from_tiling(dominant_tiling, family, block)?.finish(kernel, target)
    }
}
