//! The cost models under trial tables, for `bench/fit_costs.py`. It is not part of the stable API.

use einsmith_core::backend::Step;
use einsmith_ir::program::Operation;
use einsmith_kernels::{
    ShapeMode, Target, estimate_fused_schedule_seconds, estimate_schedule_seconds,
};

use crate::algorithm::Algorithm;
use crate::command::CommandSequence;
use crate::dnn::DenseConvolution;
use crate::lower::match_contraction;

/// The duration of the algorithm of `step` under the cost tables of `target`, which is otherwise
/// the target that selected it. Returns `None` for a loop nest, which has no detailed model.
pub fn reestimate_seconds(target: &Target, (instruction, compiled): &Step) -> Option<f64> {
    let op = &instruction.op;
    let estimate_schedule = |schedule, shape_mode| {
        estimate_schedule_seconds(&match_contraction(op)?, schedule, shape_mode, target)
    };
    match &CommandSequence::downcast(&**compiled).candidate.algorithm {
        Algorithm::Specialised(schedule) => estimate_schedule(schedule, ShapeMode::Constant),
        Algorithm::DynamicShape(schedule) => estimate_schedule(schedule, ShapeMode::Dynamic),
        Algorithm::Fused(schedule) => {
            estimate_fused_schedule_seconds(op.as_fused()?, schedule, target)
        }
        Algorithm::Gemm(lowering) => {
            Some(lowering.apply(&match_contraction(op)?, target)?.estimate_seconds(target))
        }
        Algorithm::Dnn(_) => {
            let Operation::Convolution(descriptor) = op else { return None };
            Some(DenseConvolution::from_descriptor(descriptor)?.estimate_seconds(target))
        }
        Algorithm::LoopNest => None,
    }
}
