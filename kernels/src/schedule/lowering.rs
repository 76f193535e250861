//! Lowers a schedule to launches.

use std::sync::Arc;

use einsmith_ir::contraction::C;
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::workspace::WORKSPACE_ALIGNMENT;
use einsmith_ir::{Error, Result};

use super::context::ScheduleContext;
use super::heuristic::select_direct_schedule;
use super::parameters::{KernelTemplate, Schedule};
use crate::atoms::mma::MmaKind;
use crate::codegen::epilogue::Epilogue;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::{Buffer, Launch, LoweredOp};
use crate::problem::Problem;
use crate::target::Target;
use crate::templates::packing::PackedTiles;
use crate::templates::tiled::TiledConfig;
use crate::templates::transpose::TransposeKernel;

impl ScheduleContext<'_> {
    /// The launches, if `schedule` fits the device and its indices fit 32 bits.
    pub fn lower(&self, schedule: &Schedule) -> Option<LoweredOp> {
        let (partial, target) = (self.get_partial_problem(schedule), self.target);
        let problem = partial.unwrap_or(&self.problem);
        let splits = schedule.splits as usize;
        let workspace_bytes =
            partial.map_or(Some(0), |partial| compute_partial_bytes(partial, splits))?;
        let mut lowered = LoweredOp { launches: Vec::new(), workspace_bytes };
        match schedule.kind {
            KernelTemplate::Direct { dominant_operand } => {
                lowered.launches.push(
                    self.build_direct(problem, schedule, dominant_operand)?.build_launch(target)?,
                );
            }
            KernelTemplate::Transpose { threads, max_width } => {
                let (threads, max_width) = (threads.into(), max_width.into());
                let transpose = TransposeKernel::new(
                    problem,
                    &schedule.tile_shape,
                    threads,
                    max_width,
                    self.shape_mode,
                    target,
                )?;
                lowered.launches.push(transpose.build_launch(target)?);
            }
            KernelTemplate::Tiled(config) if config.mma_kind == MmaKind::Bf16x3 => {
                self.lower_bf16x3(problem.clone(), schedule, config, &mut lowered)?;
            }
            KernelTemplate::Tiled(config) => {
                lowered.launches.push(
                    self.build_tiled(problem, schedule, config)?
                        .build_launch(None, false, target)?,
                );
            }
        }
        if let Some(partial) = partial {
            lowered.launches.extend(lower_split_k_reduction(
                &self.problem,
                partial,
                splits,
                self.shape_mode,
                target,
            )?);
        }
        Some(lowered)
    }

    /// Packs B, multiplies, and recomputes with scalar arithmetic if a value was out of range.
    fn lower_bf16x3(
        &self,
        mut problem: Problem,
        schedule: &Schedule,
        config: TiledConfig,
        lowered: &mut LoweredOp,
    ) -> Option<()> {
        problem.buffers.push(Buffer::Workspace(lowered.workspace_bytes));
        lowered.workspace_bytes += WORKSPACE_ALIGNMENT;
        let emulated = self.build_tiled(&problem, schedule, config)?;
        let fallback = self.build_tiled(&problem, schedule, config.to_scalar_fallback())?;
        let packed_tiles = PackedTiles::new(
            &emulated.tiling,
            &emulated.tiled_mma,
            Buffer::Workspace(lowered.workspace_bytes),
        )?;
        lowered.workspace_bytes +=
            packed_tiles.bytes.checked_next_multiple_of(WORKSPACE_ALIGNMENT)?;
        lowered.launches.extend([
            packed_tiles.build_launch(
                &emulated.tiling,
                &emulated.mode_grouping,
                &emulated.tiled_mma,
                self.target,
            )?,
            emulated.build_launch(Some(&packed_tiles), false, self.target)?,
            fallback.build_launch(None, true, self.target)?,
        ]);
        Some(())
    }
}

/// The workspace size of `splits` partial results.
pub(crate) fn compute_partial_bytes(partial: &Problem, splits: usize) -> Option<usize> {
    (partial.bytes[C] as usize).checked_mul(splits)?.checked_next_multiple_of(WORKSPACE_ALIGNMENT)
}

/// The launches that reduce `splits` partial results into the output of `problem`.
pub(crate) fn lower_split_k_reduction(
    problem: &Problem,
    partial: &Problem,
    splits: usize,
    shape_mode: ShapeMode,
    target: &Target,
) -> Option<Vec<Launch>> {
    let context =
        ScheduleContext::new(problem.to_split_k_reduction(partial, splits), shape_mode, target);
    Some(context.lower(&select_direct_schedule(&context, false)?.schedule)?.launches)
}

/// Turns a schedule that was made for the one contraction of `op` into launches.
pub fn lower(
    op: &FusedOp,
    schedule: &Schedule,
    shape_mode: ShapeMode,
    target: &Target,
) -> Result<LoweredOp> {
    let contraction = &op.contraction(op.output_id());
    let epilogue = Epilogue::from_op(op).map(Arc::new);
    let context = ScheduleContext::new(
        Problem { epilogue, ..Problem::new(contraction, schedule.swapped) },
        shape_mode,
        target,
    );
    let factors = if matches!(schedule.kind, KernelTemplate::Direct { .. }) { 2 } else { 1 };
    let matches_rank = schedule.tile_shape.len() == factors * contraction.axes.len();
    // If the dynamic arguments exceed the parameter size, compile the shape in.
    let constant = || ScheduleContext::new(context.problem.clone(), ShapeMode::Constant, target);
    let lowered =
        matches_rank.then(|| context.lower(schedule).or_else(|| constant().lower(schedule)));
    lowered.flatten().ok_or_else(|| {
        Error::Limit(format!(
            "the contraction ({contraction}) has more than 2³¹ tiles, or does not fit the GPU"
        ))
    })
}
