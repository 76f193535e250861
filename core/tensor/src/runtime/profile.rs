//! Timing each step of a program by itself, on the data that it receives in a run.

use einsmith_ir::Result;
use einsmith_ir::fused_op::FusedOp;

use super::launch::{BoundProgram, estimate_op_seconds, measure_op};
use super::link::LinkedProgram;
use super::timing::{count_repeats, measure_seconds};
use crate::backend::KernelInfo;

/// One step of a plan, or several that are fused, as [`Plan::profile`](crate::Plan::profile) measured it.
#[derive(Clone, Debug, PartialEq)]
pub struct StepProfile {
    /// Its sizes, as text.
    pub description: String,
    /// What it launches, in order.
    pub kernels: Vec<KernelInfo>,
    /// Its part of [`Plan::multiply_adds`](crate::Plan::multiply_adds).
    pub multiply_adds: f64,
    /// The bytes that it reads and writes, if it accesses each element once.
    pub bytes_moved: f64,
    /// The duration that the device's cost model predicts.
    pub modelled_seconds: f64,
    /// Its duration when it is repeated back to back.
    pub measured_seconds: f64,
}

/// What `program` launches, in order, with the first slice in place of each loop.
pub(crate) fn list_kernels(program: &LinkedProgram) -> Vec<KernelInfo> {
    let steps = program.list_steps().into_iter().enumerate();
    steps.flat_map(|(index, ((_, op), _))| op.list_kernels(index)).collect()
}

pub(crate) fn profile_program(program: &BoundProgram<'_>) -> Result<Vec<StepProfile>> {
    let (backend, output) = (program.device.backend(), program.allocate_result()?);
    let (bindings, _workspace) = program.create_bindings(&output)?;
    backend.synchronize()?;
    let mut profiles = Vec::new();
    program.compiled.program.visit_steps(
        &bindings,
        &mut |step @ (instruction, op), bindings| {
            let modelled_seconds = estimate_op_seconds(&instruction.op, backend);
            let repeat_count = count_repeats(modelled_seconds);
            // SAFETY: the program was compiled for these operands, the workspace and the output are
            // new, and the earlier steps have written what this one reads.
            let measured_seconds = unsafe {
                measure_seconds(backend, std::slice::from_ref(step), repeat_count, bindings)?
            };
            profiles.push(StepProfile {
                description: instruction.op.to_string(),
                kernels: op.list_kernels(profiles.len()),
                multiply_adds: measure_op(&instruction.op, FusedOp::multiply_adds),
                bytes_moved: measure_op(&instruction.op, FusedOp::bytes_moved),
                modelled_seconds,
                measured_seconds,
            });
            Ok(())
        },
    )?;
    Ok(profiles)
}
