//! An elementwise op that is fused into a contraction's store.

use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::loop_nest::LoopNest;
use einsmith_ir::scalar::OUTPUT;

use super::builder::KernelBuilder;
use super::header::Header;
use super::loop_arguments::{encode_loop, list_buffers, needs_64_bit_offsets};
use super::scalar_function::{Access, ScalarFunctionCode};

/// The matched form of an op's epilogue.
#[derive(Debug)]
pub(crate) struct Epilogue {
    nest: LoopNest,
    /// The index of the op's output among its operands. The epilogue's inputs follow it.
    output_index: usize,
}

impl Epilogue {
    pub fn from_op(op: &FusedOp) -> Option<Self> {
        Some(Self { nest: op.epilogue.as_ref()?.match_loop_nest()?, output_index: op.input_count })
    }

    /// Whether an offset could overflow 32 bits.
    pub fn needs_64_bit_offsets(&self) -> bool {
        needs_64_bit_offsets(&self.nest)
    }

    /// Declares the function that [`Header::Store`] applies to each element.
    pub fn declare(&self, kernel: &mut KernelBuilder) {
        let Self { nest, output_index } = self;
        kernel.include_header(Header::ScalarFunctions);
        kernel.include_header(Header::EpilogueStart);
        kernel.append_buffers(
            "FIRST_OPERAND",
            list_buffers(nest, *output_index, output_index + 1).collect(),
        );
        kernel.declare_constants([
            ("OPERANDS", nest.operands.len()),
            ("WIDTH", 1),
            ("INNER_STRIDES", 0),
            ("COLUMN_MODES", nest.parallel.len()),
        ]);
        kernel.declare_arguments("COLUMN_LAYOUT", nest.parallel.iter().flat_map(encode_loop));
        kernel.include_header(Header::LoopNestOperands);
        let operands =
            nest.operands.iter().map(|operand| (operand.dtype, Access::Broadcast)).collect();
        kernel.declare_scalar_function(ScalarFunctionCode {
            function: nest.function.clone(),
            operands,
            retains_inputs: false,
            register_operand: Some(OUTPUT),
        });
        kernel.include_header(Header::Epilogue);
    }
}
