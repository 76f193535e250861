//! The programs that can replace an op, for a backend that has no kernel for it or a slower one.

use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::program::{Operation, Program};

use crate::convolution::decompose_convolution;

/// The programs that compute `op` from ops with one stage each, for [`Program::inline`].
///
/// An op with one stage has none. The list depends only on `op` and `model`.
pub fn list_decompositions(op: &Operation, model: &dyn CostModel) -> Vec<Program> {
    match op {
        Operation::Fused(op) if op.stage_ids().len() > 1 => vec![Program::from_stages(op)],
        Operation::Convolution(convolution) => decompose_convolution(convolution, model),
        Operation::Fused(_) | Operation::Loop(_) => Vec::new(),
    }
}

/// The heuristic duration of a decomposition.
pub fn estimate_program_seconds(program: &Program, model: &dyn CostModel) -> f64 {
    let ops = program.instructions.iter().filter_map(|instruction| instruction.op.as_fused());
    ops.filter_map(|op| model.estimate_seconds(op, Accuracy::Heuristic, f64::INFINITY)).sum()
}
