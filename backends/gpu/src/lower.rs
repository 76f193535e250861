//! From an op and its algorithm to a sequence of commands.

use std::sync::Arc;

use einsmith_ir::contraction::{A, B, C, Contraction};
use einsmith_ir::convolution::ConvolutionDescriptor;
use einsmith_ir::program::Operation;
use einsmith_ir::{Error, Result};
use einsmith_kernels::{Buffer, ShapeMode};

use crate::algorithm::{Algorithm, Candidate};
use crate::blas::Gemm;
use crate::command::{Command, CommandKind, CommandSequence, DnnCall};
use crate::context::GpuContext;
use crate::disk::Key;
use crate::dnn::{DenseConvolution, DnnAlgorithm};
use crate::driver::Driver;
use crate::exit;
use crate::gemm_lowering::GemmLowering;

/// Lowers a copy that a library call needs.
pub(crate) type CopyLowering<'a> = &'a dyn Fn(&Operation) -> Result<CommandSequence>;

/// The matched form of `op`, if it is one contraction.
pub(crate) fn match_contraction(op: &Operation) -> Option<Contraction> {
    op.as_fused()?.match_contraction()
}

impl<D: Driver> GpuContext<D> {
    pub fn lower_op(
        &self,
        op: &Operation,
        candidate: &Candidate,
        lower_copy: CopyLowering<'_>,
    ) -> Result<CommandSequence> {
        let (target, algorithm) = (self.driver.target(), &candidate.algorithm);
        let unsupported = || Error::Limit(format!("{algorithm} does not support {op}"));
        let lowered = match (op, algorithm) {
            (Operation::Fused(op), Algorithm::Specialised(schedule)) => {
                einsmith_kernels::lower(op, schedule, ShapeMode::Constant, target)?
            }
            (Operation::Fused(op), Algorithm::DynamicShape(schedule)) => {
                einsmith_kernels::lower(op, schedule, ShapeMode::Dynamic, target)?
            }
            (Operation::Fused(op), Algorithm::Fused(schedule)) => {
                einsmith_kernels::lower_fused(op, schedule, target)?
            }
            (Operation::Fused(op), Algorithm::LoopNest) => einsmith_kernels::lower_loop_nest(
                &op.match_loop_nest().ok_or_else(unsupported)?,
                target,
            )?,
            (Operation::Fused(fused), Algorithm::Gemm(lowering)) if fused.epilogue.is_none() => {
                return self
                    .lower_gemm(op, candidate, lowering, lower_copy)?
                    .ok_or_else(unsupported);
            }
            (Operation::Convolution(convolution), &Algorithm::Dnn(index)) => {
                let call = self.create_dnn_call(convolution, index).ok_or_else(unsupported)?;
                let workspace_bytes = call.algorithm.workspace_bytes;
                let command = Command { kind: CommandKind::Dnn(call), seconds: candidate.seconds };
                return Ok(CommandSequence::new(op, candidate, vec![command], workspace_bytes));
            }
            _ => return Err(unsupported()),
        };
        let create_command = |launch| Command {
            kind: CommandKind::Launch(launch, algorithm.clone()),
            seconds: candidate.seconds,
        };
        let commands = lowered.launches.into_iter().map(create_command).collect();
        Ok(CommandSequence::new(op, candidate, commands, lowered.workspace_bytes))
    }

    fn lower_gemm(
        &self,
        op: &Operation,
        candidate: &Candidate,
        lowering: &GemmLowering,
        lower_copy: CopyLowering<'_>,
    ) -> Result<Option<CommandSequence>> {
        let lowered_gemm = match_contraction(op)
            .and_then(|contraction| lowering.apply(&contraction, self.driver.target()));
        let Some(lowered_gemm) = lowered_gemm.filter(|each| !self.is_unsupported(&each.call.gemm))
        else {
            return Ok(None);
        };
        let (mut call, copy_bytes) = (lowered_gemm.call, lowered_gemm.workspace_bytes);
        // A stored solution may be of another version of the library.
        call.solution = call.solution.filter(|solution| {
            self.load_blas().is_some_and(|blas| blas.list_solutions(&call.gemm).contains(solution))
        });

        let mut sequence = CommandSequence::new(op, candidate, Vec::new(), copy_bytes);
        for input in [A, B] {
            if let Some((copy, packed)) = &lowered_gemm.copies[input] {
                sequence.append_nested(
                    lower_copy(&copy.into())?,
                    &[Buffer::Operand(input), *packed],
                    copy_bytes,
                );
            }
        }
        sequence
            .commands
            .push(Command { kind: CommandKind::Gemm(call), seconds: lowered_gemm.call_seconds });
        if let Some((copy, packed)) = &lowered_gemm.copies[C] {
            sequence.append_nested(
                lower_copy(&copy.into())?,
                &[*packed, Buffer::Operand(C)],
                copy_bytes,
            );
        }
        Ok(Some(sequence))
    }

    /// Whether the library has rejected `gemm`, in this process or in an earlier one.
    pub fn is_unsupported(&self, gemm: &Gemm) -> bool {
        let key = self.build_unsupported_key(gemm);
        self.unsupported_gemms.contains_key(&key) || self.disk.contains(key)
    }

    pub fn build_unsupported_key(&self, gemm: &Gemm) -> Key {
        Key::of((self.decision_scope, "unsupported", Gemm { is_new: false, ..*gemm }))
    }

    /// The algorithms of the vendor's convolution library, which this may load.
    pub fn list_dnn_algorithms(&self, convolution: &ConvolutionDescriptor) -> Vec<DnnAlgorithm> {
        let algorithms = DenseConvolution::from_descriptor(convolution).and_then(|dense| {
            let _exit_guard = exit::acquire_exit_guard().ok()?;
            Some(self.load_dnn()?.list_algorithms(&dense))
        });
        algorithms.unwrap_or_default()
    }

    fn create_dnn_call(
        &self,
        convolution: &ConvolutionDescriptor,
        index: usize,
    ) -> Option<DnnCall> {
        let algorithm = self.list_dnn_algorithms(convolution).into_iter().nth(index)?;
        let mut buffers = [Buffer::Workspace(0); 4];
        for (operand, role) in convolution.pass.roles().into_iter().enumerate() {
            buffers[role] = Buffer::Operand(operand);
        }
        Some(DnnCall {
            convolution: Arc::new(DenseConvolution::from_descriptor(convolution)?),
            algorithm,
            buffers,
        })
    }
}
