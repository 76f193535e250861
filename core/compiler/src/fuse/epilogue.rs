//! Fusing an elementwise op into the store of the contraction before it.

use einsmith_ir::fused_op::{FusedOp, Stage};
use einsmith_ir::program::Instruction;

/// One instruction that is equivalent to `producer` followed by `consumer`, if there is one.
///
/// The consumer must update, in place, exactly the dense tensor that the producer writes.
pub fn fuse_epilogue(producer: &Instruction, consumer: &Instruction) -> Option<Instruction> {
    let (contraction, epilogue) = (producer.op.as_fused()?, consumer.op.as_fused()?);
    let is_elementwise = matches!(&epilogue.output().stage, Stage::Map { reduction_labels, .. } if reduction_labels.is_empty());
    let is_in_place = epilogue.store.accumulate && producer.output() == consumer.output();
    if !(is_elementwise && is_in_place && contraction.is_contraction())
        || contraction.store.accumulate
    {
        return None;
    }
    let element_count = contraction.element_count(contraction.output_id());
    let covers_output = |op: &FusedOp| {
        op.element_count(op.output_id()) == element_count
            && op.offset_range(op.output_id()) == (0..element_count as isize)
            && op.output().dtype == contraction.output().dtype
    };
    if !covers_output(contraction) || !covers_output(epilogue) || contraction.epilogue.is_some() {
        return None;
    }
    let mut operands = producer.operands.clone();
    operands.extend(&consumer.operands[..epilogue.input_count]);
    let op = FusedOp { epilogue: Some(epilogue.clone()), ..contraction.without_epilogue() }.into();
    Some(Instruction { op, operands, scalars: consumer.scalars.clone(), ..producer.clone() })
}
