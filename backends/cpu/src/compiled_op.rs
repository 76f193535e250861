//! An op with its schedule, and with its epilogue if it has one.

use std::fmt;
use std::sync::Arc;

use einsmith_core::backend::{CompiledOp, KernelInfo, OptimizationLevel};
use einsmith_ir::contraction::Contraction;
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Address, Bindings, BufferSlice, Instruction};
use einsmith_ir::{DType, Result};
use smallvec::SmallVec;

use crate::epilogue::TileEpilogue;
use crate::fused::FusedOps;
use crate::fused::blocking::CacheBlocking;
use crate::loop_nest::{Interpreter, LoopNestBindings};
use crate::memory::{CACHE_LINE, with_workspace};
use crate::op::{ScheduledOp, TileHook};
use crate::schedule::heuristic::CYCLES_PER_SECOND;
use crate::schedule::{Schedule, ScheduleContext};
use crate::simd::KernelSet;

/// An op that needs no more memory than this borrows its thread's, so that no other waits for it.
const MAX_BORROWED_BYTES: usize = 2 << 20;

/// For each forced fusion, how many labels it partitions. The last also forces its stages.
pub(crate) const FORCED_PARTITION_COUNTS: [usize; 2] = [1, 3];

pub(crate) struct CpuOp {
    kernel: Kernel,
    epilogue: Option<TileEpilogue>,
}

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Kernel {
    Contraction(ScheduledOp),
    Fused(Arc<FusedOps>),
    LoopNest(Interpreter),
}

impl CpuOp {
    /// Schedules `op`, which `instruction` runs. A fusion may have no schedule.
    pub fn new(
        op: &FusedOp,
        instruction: &Instruction,
        level: OptimizationLevel,
        kernel_set: &KernelSet,
    ) -> Result<Option<Self>> {
        let forced_index =
            if let OptimizationLevel::Forced(index) = level { Some(index) } else { None };
        let kernel = if let Some(nest) = op.match_loop_nest() {
            Kernel::LoopNest(Interpreter::new(
                &nest,
                kernel_set.level,
                kernel_set.get(DType::F32).clone(),
            ))
        } else if let Some(contraction) = op.match_contraction() {
            let get_distance = |index: usize| match instruction.operands[index] {
                BufferSlice::Parameter(_) => instruction.reuse_distance_bytes as f64,
                _ => 0.0,
            };
            let reuse_distance_bytes = [0, op.input_count - 1, op.input_count].map(get_distance);
            let context = ScheduleContext { reuse_distance_bytes, ..ScheduleContext::STANDALONE };
            let kernels = kernel_set.get(contraction.dtype);
            let schedule = match forced_index {
                Some(index) => Schedule::forced(&contraction, context, kernels, index),
                None => Schedule::select_fastest(&contraction, context, kernels),
            };
            Kernel::Contraction(ScheduledOp::new(&contraction, schedule, kernel_set))
        } else {
            let (kernels, index) = (
                kernel_set.get(op.dtype()),
                forced_index.map(|index| index % FORCED_PARTITION_COUNTS.len()),
            );
            let blocking = match index {
                Some(index) => {
                    Some(CacheBlocking::forced(op, kernels, FORCED_PARTITION_COUNTS[index]))
                }
                None => CacheBlocking::select_fastest(op, kernels, f64::INFINITY),
            };
            let schedule_stage = |stage: &Contraction, context| match index {
                None | Some(0) => Schedule::select_fastest(stage, context, kernels),
                Some(_) => {
                    Schedule::forced(stage, context, kernels, Schedule::count(stage, kernels) - 1)
                }
            };
            let Some(blocking) = blocking else { return Ok(None) };
            Kernel::Fused(Arc::new(FusedOps::new(op, blocking, kernel_set, schedule_stage)?))
        };
        Ok(Some(Self { kernel, epilogue: None }))
    }

    /// The same schedule with the epilogue of `fused`, if that is supported and profitable.
    pub fn attach_epilogue(
        &self,
        fused: &FusedOp,
        level: OptimizationLevel,
        kernel_set: &KernelSet,
    ) -> Option<Self> {
        let nest = fused.epilogue.as_ref()?.match_loop_nest()?;
        let tiles = match &self.kernel {
            Kernel::Contraction(op) => op.describe_output_tiles(),
            Kernel::Fused(ops) => ops.output_tiles.clone(),
            Kernel::LoopNest(_) => return None,
        };
        let epilogue = TileEpilogue::new(nest, &tiles, kernel_set)?;
        if !matches!(level, OptimizationLevel::Forced(_)) && !epilogue.is_profitable(&tiles) {
            return None;
        }
        let kernel = match &self.kernel {
            Kernel::Contraction(op) => {
                // The epilogue reads each tile back, so the tile must stay in cache.
                let mut schedule = op.schedule.clone();
                schedule.parameters.non_temporal = false;
                Kernel::Contraction(ScheduledOp::new(
                    &fused.match_contraction()?,
                    schedule,
                    kernel_set,
                ))
            }
            Kernel::Fused(ops) => Kernel::Fused(ops.clone()),
            Kernel::LoopNest(_) => return None,
        };
        Some(Self { kernel, epilogue: Some(epilogue) })
    }

    /// The estimate for one core.
    pub fn cycles(&self) -> f64 {
        match &self.kernel {
            Kernel::Contraction(op) => op.schedule.parameters.cycles,
            Kernel::Fused(ops) => ops.cycles,
            Kernel::LoopNest(interpreter) => interpreter.estimate_cycles(),
        }
    }

    /// The schedule, if this op is one contraction.
    pub fn get_schedule(&self) -> Option<&Schedule> {
        if let Kernel::Contraction(op) = &self.kernel { Some(&op.schedule) } else { None }
    }

    /// # Safety
    /// As for `Executable::launch`, and this is the op of `instruction`.
    pub unsafe fn run(&self, instruction: &Instruction, bindings: &Bindings<'_>) -> Result<()> {
        let addresses: SmallVec<Address, 8> =
            instruction.operands.iter().map(|&operand| bindings.get_address(operand)).collect();
        let (operands, epilogue_inputs) = addresses.split_at(instruction.op.output_index() + 1);
        let scalars: SmallVec<u64, 8> = instruction
            .scalars
            .iter()
            .map(|&scalar| bindings.get_scalar(scalar).to_bits())
            .collect();
        let factors = instruction.factors.map(|factor| bindings.get_scalar(factor));
        let workspace =
            (bindings.workspace + instruction.workspace.start).next_multiple_of(CACHE_LINE);
        let (output, inputs) = operands.split_last().expect("each op has an output");
        let apply_epilogue = self.epilogue.as_ref().map(|epilogue| {
            // SAFETY: the op calls this once for each tile of the output, after writing it.
            |variant, tile| unsafe {
                epilogue.apply(variant, [*output, tile], epilogue_inputs, &scalars)
            }
        });
        let hook = self
            .epilogue
            .as_ref()
            .zip(apply_epilogue.as_ref())
            .map(|(epilogue, apply)| TileHook { apply, min_threads: epilogue.thread_count });
        // SAFETY: the caller's precondition is the same, and borrowed memory is this op's alone.
        unsafe {
            match &self.kernel {
                Kernel::Contraction(op) if (1..=MAX_BORROWED_BYTES).contains(&op.shared_bytes) => {
                    with_workspace(op.shared_bytes, |shared| {
                        op.run(operands, factors, shared, &[], hook)
                    })?
                }
                Kernel::Contraction(op) => op.run(operands, factors, workspace, &[], hook),
                Kernel::Fused(ops) => ops.run(operands, factors, hook),
                Kernel::LoopNest(interpreter) => {
                    let operands: SmallVec<Address, 8> =
                        [*output].into_iter().chain(inputs.iter().copied()).collect();
                    interpreter.run(&LoopNestBindings {
                        operands: &operands,
                        scalars: &scalars,
                        workspace,
                    })
                }
            }
        }
    }
}

impl fmt::Display for CpuOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kernel {
            Kernel::Contraction(op) => op.schedule.fmt(f),
            Kernel::Fused(ops) => ops.fmt(f),
            Kernel::LoopNest(interpreter) => interpreter.fmt(f),
        }
    }
}

impl CompiledOp for CpuOp {
    fn workspace_bytes(&self) -> usize {
        let bytes = match &self.kernel {
            Kernel::Contraction(op) if op.shared_bytes > MAX_BORROWED_BYTES => op.shared_bytes,
            Kernel::LoopNest(interpreter) => interpreter.workspace_bytes(),
            _ => 0,
        };
        if bytes > 0 { bytes.saturating_add(CACHE_LINE) } else { 0 }
    }

    fn estimated_seconds(&self) -> f64 {
        self.cycles() / CYCLES_PER_SECOND
    }

    fn list_kernels(&self, step: usize) -> Vec<KernelInfo> {
        let family = match &self.kernel {
            Kernel::Contraction(op) => op.schedule.plan.vector_axis.name(),
            Kernel::Fused(_) => FusedOps::FAMILY,
            Kernel::LoopNest(_) => Interpreter::FAMILY,
        };
        vec![KernelInfo { step, family, detail: self.to_string() }]
    }

    fn host_bytes(&self) -> usize {
        let kernel_bytes = match &self.kernel {
            Kernel::Contraction(op) => op.heap_bytes(),
            Kernel::Fused(ops) => ops.heap_bytes(),
            Kernel::LoopNest(interpreter) => interpreter.heap_bytes(),
        };
        size_of::<Self>()
            + kernel_bytes
            + self.epilogue.as_ref().map_or(0, TileEpilogue::heap_bytes)
    }
}
