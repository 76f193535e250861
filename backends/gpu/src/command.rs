//! The launches and library calls of one op. They hold no address and no loaded kernel.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use einsmith_core::backend::{CompiledOp, KernelInfo};
use einsmith_ir::program::Operation;
use einsmith_kernels::{Buffer, Launch};

use crate::algorithm::{Algorithm, Candidate};
use crate::blas::Gemm;
use crate::dnn::{DenseConvolution, DnnAlgorithm};
use crate::gemm_lowering::{self, GemmCall};

/// The kernel family of a call to the vendor's convolution.
const DNN_FAMILY: &str = "vendor convolution";

/// What is enqueued.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub(crate) enum CommandKind {
    Launch(Launch, Algorithm),
    Gemm(GemmCall),
    Dnn(DnnCall),
}

/// A call of the vendor's convolution, in terms of an op's buffers.
#[derive(Clone, Debug)]
pub(crate) struct DnnCall {
    pub convolution: Arc<DenseConvolution>,
    pub algorithm: DnnAlgorithm,
    /// X, W, Y and the workspace.
    pub buffers: [Buffer; 4],
}

#[derive(Clone)]
pub(crate) struct Command {
    pub kind: CommandKind,
    /// The estimated duration of the schedule or call that it belongs to.
    pub seconds: f64,
}

impl Command {
    pub fn as_launch(&self) -> Option<&Launch> {
        match &self.kind {
            CommandKind::Launch(launch, _) => Some(launch),
            CommandKind::Gemm(_) | CommandKind::Dnn(_) => None,
        }
    }

    fn buffers_mut(&mut self) -> &mut [Buffer] {
        match &mut self.kind {
            CommandKind::Launch(launch, _) => &mut launch.buffers,
            CommandKind::Gemm(call) => &mut call.buffers,
            CommandKind::Dnn(call) => &mut call.buffers,
        }
    }
}

/// An op, lowered on one algorithm.
pub(crate) struct CommandSequence {
    pub op: Operation,
    pub candidate: Candidate,
    pub commands: Vec<Command>,
    pub workspace_bytes: usize,
    /// The copies around a library call.
    pub nested_ops: Vec<Operation>,
    /// See [`CompiledOp::is_final`].
    pub is_final: bool,
}

impl CommandSequence {
    pub fn new(
        op: &Operation,
        candidate: &Candidate,
        commands: Vec<Command>,
        workspace_bytes: usize,
    ) -> Self {
        let (op, candidate) = (op.clone(), candidate.clone());
        Self { op, candidate, commands, workspace_bytes, nested_ops: Vec::new(), is_final: true }
    }

    /// The runtime passes a backend only that backend's own ops.
    pub fn downcast(op: &dyn CompiledOp) -> &Self {
        (op as &dyn Any).downcast_ref().expect("the op was compiled by a GPU backend")
    }

    pub fn list_launches(&self) -> impl Iterator<Item = &Launch> {
        self.commands.iter().filter_map(Command::as_launch)
    }

    /// Appends `nested`, with its operands at `operands` and its workspace from `workspace_start`
    /// on.
    pub fn append_nested(&mut self, mut nested: Self, operands: &[Buffer], workspace_start: usize) {
        for buffer in nested.commands.iter_mut().flat_map(Command::buffers_mut) {
            match *buffer {
                Buffer::Operand(index) => *buffer = operands[index],
                Buffer::Workspace(offset) => *buffer = Buffer::Workspace(workspace_start + offset),
                Buffer::Scalar(_) => {}
            }
        }
        self.commands.append(&mut nested.commands);
        self.workspace_bytes = self.workspace_bytes.max(workspace_start + nested.workspace_bytes);
        self.nested_ops.push(nested.op);
    }
}

impl fmt::Display for CommandSequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.candidate.algorithm.fmt(f)
    }
}

impl CompiledOp for CommandSequence {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn estimated_seconds(&self) -> f64 {
        self.candidate.seconds
    }

    fn list_kernels(&self, step: usize) -> Vec<KernelInfo> {
        let describe = |command: &Command| {
            let (family, detail) = match &command.kind {
                CommandKind::Launch(launch, Algorithm::LoopNest) => {
                    (launch.family, self.op.to_string())
                }
                CommandKind::Launch(launch, algorithm) => (launch.family, algorithm.to_string()),
                CommandKind::Gemm(call) => {
                    let Gemm { m, n, k, batch, .. } = call.gemm;
                    let solution = call
                        .solution
                        .map(|index| format!(", solution {index}"))
                        .unwrap_or_default();
                    (gemm_lowering::FAMILY, format!("{batch} of {m} × {n} × {k}{solution}"))
                }
                CommandKind::Dnn(call) => (DNN_FAMILY, format!("algorithm {}", call.algorithm.id)),
            };
            KernelInfo {
                step,
                family,
                detail: format!("{detail}; modelled {:.1} µs", command.seconds * 1e6),
            }
        };
        self.commands.iter().map(describe).collect()
    }

    fn host_bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&self.commands[..])
            + self.list_launches().map(Launch::heap_bytes).sum::<usize>()
    }

    fn is_final(&self) -> bool {
        self.is_final
    }

    fn is_library_call(&self) -> bool {
        self.candidate.is_library_call()
    }

    fn list_nested_ops(&self) -> Vec<Operation> {
        self.nested_ops.clone()
    }
}
