//! The sequence IR: ops in execution order, and the buffers that they read and write.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::contraction::{Contraction, OutputAttributes, compute_offset_range};
use crate::convolution::ConvolutionDescriptor;
use crate::fused_op::{FusedOp, Stage};
use crate::{DType, Scalar};

/// An address in a device's memory. On the CPU it is a pointer whose provenance is exposed.
pub type Address = usize;

/// The location of an operand's element zero. A program holds no address, so threads can share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferSlice {
    /// The caller's tensor with this index.
    Parameter(usize),
    /// The caller's output, which may hold an intermediate until the result is written.
    Output,
    /// A zero of any type, for an operand that is broadcast or has no memory.
    Zero,
    /// A position within an intermediate. Buffer assignment replaces each of these.
    Temporary {
        /// An index into [`Program::temporary_bytes`].
        index: usize,
        /// The offset in bytes.
        offset: usize,
    },
    /// The position this many bytes into the workspace.
    Workspace(usize),
}

/// A number that an instruction receives at each launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarOperand {
    /// The caller's scalar with this index.
    Argument(usize),
    /// A value that is known at compile time, but that kernel source must not depend on.
    Constant(Scalar),
}

impl ScalarOperand {
    /// The alpha and beta of an instruction that applies neither.
    pub const UNUSED_FACTORS: [Self; 2] = [Self::Constant(Scalar::ZERO); 2];

    /// The alpha and beta of the instruction that a program replaces. See [`Program::inline`].
    pub const INHERITED_FACTORS: [Self; 2] = [Self::Argument(0), Self::Argument(1)];
}

/// What an [`Instruction`] computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// A kernel that einsmith generates, or a library GEMM.
    Fused(Arc<FusedOp>),
    /// A library call. A backend without one receives its decomposition into fused ops.
    Convolution(Arc<ConvolutionDescriptor>),
    /// A loop over slices. The runtime executes it, so no backend receives one.
    Loop(Arc<SliceLoop>),
}

/// The elements that an op accesses in one operand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OperandInfo {
    /// The element type.
    pub dtype: DType,
    /// The extent and the stride of each axis.
    pub axes: SmallVec<(usize, isize), 8>,
    /// A power of two that divides the address of element zero.
    pub alignment: usize,
}

impl OperandInfo {
    /// The offsets that it spans, in elements from element zero.
    pub fn offset_range(&self) -> Range<isize> {
        compute_offset_range(self.axes.iter().copied())
    }

    /// The number of elements, counting each repetition of a broadcast one.
    pub fn element_count(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }
}

impl Operation {
    /// The index of the output among the operands.
    pub fn output_index(&self) -> usize {
        match self {
            Self::Fused(op) => op.input_count,
            Self::Convolution(_) => 2,
            Self::Loop(slice_loop) => slice_loop.input_count,
        }
    }

    /// How the output is written. The bodies of a loop have their own attributes.
    pub fn store(&self) -> Option<OutputAttributes> {
        match self {
            Self::Fused(op) => Some(op.store),
            Self::Convolution(convolution) => Some(convolution.store),
            Self::Loop(_) => None,
        }
    }

    /// The fused op, if this is one.
    pub fn as_fused(&self) -> Option<&Arc<FusedOp>> {
        match self {
            Self::Fused(op) => Some(op),
            _ => None,
        }
    }

    /// Describes the operand with this `index`, unless it has no memory or this is a loop.
    pub fn describe_operand(&self, index: usize) -> Option<OperandInfo> {
        let (op, id, alignment) = match self {
            Self::Loop(_) => return None,
            Self::Convolution(convolution) => {
                let [first, second] = convolution.loads.map(|load| load.alignment);
                return Some(OperandInfo {
                    dtype: convolution.dtype,
                    axes: convolution.axes[convolution.pass.roles()[index]][..].into(),
                    alignment: [first, second, convolution.store.alignment][index],
                });
            }
            Self::Fused(op) if index == op.input_count => (op, op.output_id(), op.store.alignment),
            Self::Fused(op) => {
                let (op, id) = match index.checked_sub(op.input_count + 1) {
                    Some(id) => (op.epilogue.as_ref()?, id),
                    None => (op, index),
                };
                (op, id, op.values[id].load.alignment)
            }
        };
        let value = &op.values[id];
        let info = OperandInfo { dtype: value.dtype, axes: op.list_axes(id).collect(), alignment };
        (value.stage != Stage::Iota).then_some(info)
    }
}

impl From<FusedOp> for Operation {
    fn from(op: FusedOp) -> Self {
        Self::Fused(Arc::new(op))
    }
}

impl From<&Contraction> for Operation {
    fn from(contraction: &Contraction) -> Self {
        FusedOp::from(contraction).into()
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fused(op) => op.fmt(f),
            Self::Convolution(convolution) => convolution.fmt(f),
            Self::Loop(slice_loop) => write!(f, "{} slices", slice_loop.slice_count()),
        }
    }
}

/// An operation with its operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What is computed.
    pub op: Operation,
    /// The buffer of each operand.
    pub operands: SmallVec<BufferSlice, 3>,
    /// Alpha and beta, in the accumulator type. The op's [`OutputAttributes`] says whether each applies.
    pub factors: [ScalarOperand; 2],
    /// The scalars of its scalar function, or of its epilogue's.
    pub scalars: Vec<ScalarOperand>,
    /// The bytes that pass through the cache between two reads of a parameter, or 0 if unknown.
    pub reuse_distance_bytes: usize,
    /// The op's own part of the workspace. Buffer assignment sets it.
    pub workspace: Range<usize>,
}

impl Instruction {
    /// An instruction with no scalar function.
    pub fn new(
        op: impl Into<Operation>,
        operands: impl IntoIterator<Item = BufferSlice>,
        factors: [ScalarOperand; 2],
    ) -> Self {
        let (op, operands) = (op.into(), operands.into_iter().collect());
        Self {
            op,
            operands,
            factors,
            scalars: Vec::new(),
            reuse_distance_bytes: 0,
            workspace: 0..0,
        }
    }

    /// The buffer that it writes.
    pub fn output(&self) -> BufferSlice {
        self.operands[self.op.output_index()]
    }
}

/// Instructions that run in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// The instructions. There are none if the output is empty.
    pub instructions: Vec<Instruction>,
    /// The size of each [`BufferSlice::Temporary`].
    pub temporary_bytes: Vec<usize>,
    /// How many bytes of the output may hold intermediates before the result is written.
    pub aliasable_output_bytes: usize,
    /// The size of the workspace that a launch needs. Buffer assignment sets it.
    pub workspace_bytes: usize,
}

impl Program {
    /// An empty program whose output has these axes and is written with `store`.
    pub fn with_output(
        dtype: DType,
        axes: impl Iterator<Item = (usize, isize)> + Clone,
        store: OutputAttributes,
    ) -> Self {
        let element_count: usize = axes.clone().map(|axis| axis.0).product();
        let can_alias = store.can_alias(element_count, compute_offset_range(axes));
        let aliasable_output_bytes = if can_alias { element_count * dtype.bytes() } else { 0 };
        Self { aliasable_output_bytes, ..Self::default() }
    }

    /// The program with one instruction for each stage of `op`, which has no epilogue.
    pub fn from_stages(op: &FusedOp) -> Self {
        let (output_axes, output_dtype) = (op.list_axes(op.output_id()), op.output().dtype);
        let mut program = Self::with_output(output_dtype, output_axes, op.store);
        let mut buffers: Vec<_> = (0..op.input_count).map(BufferSlice::Parameter).collect();
        for id in op.stage_ids() {
            buffers.push(match op.is_intermediate(id) {
                true => program.add_temporary(op.byte_count(id)),
                false => BufferSlice::Output,
            });
            let operands = op.values[id].sources.iter().chain([&id]).map(|&id| buffers[id]);
            let factors = ScalarOperand::INHERITED_FACTORS;
            program.instructions.push(Instruction::new(&op.contraction(id), operands, factors));
        }
        program
    }

    /// Declares an intermediate of this size.
    pub fn add_temporary(&mut self, bytes: usize) -> BufferSlice {
        self.temporary_bytes.push(bytes);
        BufferSlice::Temporary { index: self.temporary_bytes.len() - 1, offset: 0 }
    }

    /// Appends `callee` in place of `call`.
    ///
    /// The callee's parameters and output are the operands of `call`, and its two scalar arguments
    /// are the factors of `call`.
    pub fn inline(&mut self, callee: &Self, call: &Instruction) {
        let first_temporary = self.temporary_bytes.len();
        self.temporary_bytes.extend(&callee.temporary_bytes);
        self.instructions.extend(callee.instructions.iter().cloned().map(|mut instruction| {
            for operand in &mut instruction.operands {
                match operand {
                    BufferSlice::Parameter(index) => *operand = call.operands[*index],
                    BufferSlice::Output => *operand = call.output(),
                    BufferSlice::Temporary { index, .. } => *index += first_temporary,
                    BufferSlice::Zero | BufferSlice::Workspace(_) => {}
                }
            }
            for scalar in instruction.factors.iter_mut().chain(&mut instruction.scalars) {
                if let ScalarOperand::Argument(index) = *scalar {
                    *scalar = call.factors[index];
                }
            }
            Instruction { reuse_distance_bytes: call.reuse_distance_bytes, ..instruction }
        }));
    }
}

/// A loop whose iterations run a program on one block of each operand.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SliceLoop {
    /// The number of operands before the output. They are the parameters of each body.
    pub input_count: usize,
    /// The loop nest, innermost first.
    pub dimensions: Vec<SliceDimension>,
    /// Indexed by the [`SliceDimension::remainder_bit`]s of the dimensions in their last block.
    pub bodies: Vec<Program>,
}

/// One loop over the blocks of a label.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SliceDimension {
    /// The number of blocks.
    pub block_count: u64,
    /// Its bit in the index of a body if the last block is shorter, and otherwise zero.
    pub remainder_bit: usize,
    /// The bytes from one block to the next, in each operand.
    pub byte_strides: Vec<isize>,
}

impl SliceDimension {
    /// Advances `addresses` from the first slice to this one, and returns the index of its body.
    pub fn locate_slice(dimensions: &[Self], mut slice: u64, addresses: &mut [Address]) -> usize {
        let mut body = 0;
        for dimension in dimensions {
            let block = slice % dimension.block_count;
            slice /= dimension.block_count;
            for (address, stride) in addresses.iter_mut().zip(&dimension.byte_strides) {
                *address = address.wrapping_add_signed(stride * block as isize);
            }
            body |= if block + 1 == dimension.block_count { dimension.remainder_bit } else { 0 };
        }
        body
    }

    /// The number of slices that run the body with this index.
    pub fn count_slices(dimensions: &[Self], body: usize) -> u64 {
        let count_blocks = |dimension: &Self| match dimension.remainder_bit {
            bit if bit & body != 0 => 1,
            bit => dimension.block_count - u64::from(bit != 0),
        };
        dimensions.iter().map(count_blocks).product()
    }
}

impl SliceLoop {
    /// The number of iterations.
    pub fn slice_count(&self) -> u64 {
        self.dimensions.iter().map(|dimension| dimension.block_count).product()
    }
}

/// The buffers and scalars of one launch.
#[derive(Clone, Copy, Debug)]
pub struct Bindings<'a> {
    /// The address of element zero of each parameter.
    pub parameters: &'a [Address],
    /// The value of each [`ScalarOperand::Argument`].
    pub scalars: &'a [Scalar],
    /// The address of element zero of the output.
    pub output: Address,
    /// The address of [`Program::workspace_bytes`] bytes.
    pub workspace: Address,
    /// The address of [`BufferSlice::Zero`], if the program reads it.
    pub zero: Address,
}

impl Bindings<'_> {
    /// The address of `buffer`, which buffer assignment has resolved.
    #[inline]
    pub fn get_address(&self, buffer: BufferSlice) -> Address {
        match buffer {
            BufferSlice::Parameter(index) => self.parameters[index],
            BufferSlice::Output => self.output,
            BufferSlice::Zero => self.zero,
            BufferSlice::Workspace(offset) => self.workspace + offset,
            BufferSlice::Temporary { .. } => unreachable!("buffers are assigned before a launch"),
        }
    }

    /// The value of `operand`.
    #[inline]
    pub fn get_scalar(&self, operand: ScalarOperand) -> Scalar {
        match operand {
            ScalarOperand::Argument(index) => self.scalars[index],
            ScalarOperand::Constant(value) => value,
        }
    }
}
