//! One command of an executable, with its kernel loaded and its buffers named by its instruction.

use std::sync::Arc;

use einsmith_core::backend::Step;
use einsmith_ir::program::{Address, Bindings, Instruction};
use einsmith_ir::{Error, Result, Scalar};
use einsmith_kernels::{Buffer, Launch, MAX_ARGUMENT_BYTES};

use crate::command::{Command, CommandKind, CommandSequence, DnnCall};
use crate::context::GpuContext;
use crate::driver::Driver;

pub(crate) struct LinkedCommand<D: Driver> {
    steps: Arc<[Step]>,
    /// The index of its step.
    pub step: usize,
    sequence: Arc<CommandSequence>,
    /// Its index in the sequence.
    index: usize,
    /// The kernel, if it is a launch.
    pub function: Option<Arc<D::Function>>,
}

impl<D: Driver> LinkedCommand<D> {
    /// The commands of `steps` in order. The kernels that are missing are compiled concurrently.
    pub fn link_steps(context: &GpuContext<D>, steps: &Arc<[Step]>) -> Result<Vec<Self>> {
        let launches =
            steps.iter().flat_map(|step| CommandSequence::downcast(&*step.1).list_launches());
        let mut functions = context.load_kernels(&launches.collect::<Vec<_>>())?.into_iter();
        let mut commands = Vec::with_capacity(steps.len());
        for (step, (_, op)) in steps.iter().enumerate() {
            let op: Arc<dyn std::any::Any + Send + Sync> = op.clone();
            let sequence = op.downcast::<CommandSequence>().expect("its launches have been listed");
            for (index, command) in sequence.commands.iter().enumerate() {
                let function = command.as_launch().and_then(|_| functions.next());
                commands.push(Self {
                    steps: steps.clone(),
                    step,
                    sequence: sequence.clone(),
                    index,
                    function,
                });
            }
        }
        Ok(commands)
    }

    #[inline]
    pub fn instruction(&self) -> &Instruction {
        &self.steps[self.step].0
    }

    #[inline]
    pub fn command(&self) -> &Command {
        &self.sequence.commands[self.index]
    }

    /// The address of `buffer`, or the bits of a scalar.
    #[inline]
    pub fn resolve_buffer(&self, buffer: Buffer, bindings: &Bindings<'_>) -> Address {
        let instruction = self.instruction();
        match buffer {
            Buffer::Operand(index) => bindings.get_address(instruction.operands[index]),
            Buffer::Workspace(offset) => bindings.workspace + instruction.workspace.start + offset,
            Buffer::Scalar(index) => {
                bindings.get_scalar(instruction.scalars[index]).to_bits() as Address
            }
        }
    }

    /// Alpha and beta.
    #[inline]
    pub fn resolve_factors(&self, bindings: &Bindings<'_>) -> [Scalar; 2] {
        self.instruction().factors.map(|factor| bindings.get_scalar(factor))
    }

    /// Writes the parameter of this command's `launch` to `bytes`, and returns it.
    pub fn write_arguments<'a>(
        &self,
        launch: &Launch,
        bindings: &Bindings<'_>,
        bytes: &'a mut [u8; MAX_ARGUMENT_BYTES],
    ) -> &'a [u8] {
        let [alpha, beta] = self.resolve_factors(bindings);
        let size = launch.write_arguments(
            |buffer| self.resolve_buffer(buffer, bindings),
            alpha,
            beta,
            bytes,
        );
        &bytes[..size]
    }

    /// # Safety
    /// As for [`Executable::launch`](einsmith_core::backend::Executable::launch).
    pub unsafe fn enqueue(&self, context: &GpuContext<D>, bindings: &Bindings<'_>) -> Result<()> {
        let GpuContext { driver, pool, .. } = context;
        let resolve = |buffer| self.resolve_buffer(buffer, bindings);
        match &self.command().kind {
            CommandKind::Launch(launch, _) => {
                let function = self.function.as_ref().expect("each launch has a function");
                let mut bytes = [0; MAX_ARGUMENT_BYTES];
                let arguments = self.write_arguments(launch, bindings, &mut bytes);
                // SAFETY: the function is this launch's, which was lowered for the op that the
                // caller's addresses are valid for.
                unsafe { driver.launch(function, launch.geometry, arguments) }
            }
            CommandKind::Gemm(call) => {
                let [alpha, beta] = self.resolve_factors(bindings);
                let alpha =
                    if call.scale { alpha } else { Scalar::one(call.gemm.dtype.accumulator()) };
                let beta = if call.accumulate { beta } else { Scalar::ZERO };
                // SAFETY: the call accesses the elements that the op does, or their copies.
                unsafe { context.enqueue_gemm(call, call.buffers.map(resolve), [alpha, beta]) }
            }
            CommandKind::Dnn(DnnCall { convolution, algorithm, buffers }) => {
                let missing =
                    || Error::Device("the vendor's convolution library is not loaded".into());
                let (dnn, [x, w, y, workspace]) =
                    (driver.dnn().ok_or_else(missing)?, buffers.map(resolve));
                // SAFETY: the call accesses the op's operands and its workspace.
                pool.call_library(driver, || unsafe {
                    dnn.convolve(convolution, *algorithm, [x, w, y], workspace)
                })
            }
        }
    }
}
