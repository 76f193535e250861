//! The buffers and dynamic arguments of a loop nest.

use einsmith_ir::loop_nest::{Loop, LoopNest, count_points};

use super::entry_point::MAX_INDEX;
use super::launch::Buffer;
use crate::layout::compute_fast_divisor;

/// The output, inputs and scalars of `nest`. `output` and `first_input` index the op's operands.
pub(crate) fn list_buffers(
    nest: &LoopNest,
    output: usize,
    first_input: usize,
) -> impl Iterator<Item = Buffer> {
    let operands = [output].into_iter().chain((first_input..).take(nest.operands.len() - 1));
    operands.map(Buffer::Operand).chain((0..nest.function.scalars).map(Buffer::Scalar))
}

/// Encodes a loop as dynamic arguments: its extent, fast divisor and strides.
pub(crate) fn encode_loop(axis: &Loop) -> impl Iterator<Item = isize> {
    let (factor, shift) = compute_fast_divisor(axis.extent.min(MAX_INDEX) as u32);
    let division = [axis.extent as isize, factor as isize, shift as isize];
    division.into_iter().chain(axis.strides.iter().copied())
}

/// Whether an index or an offset could overflow 32 bits, including in a partial tile.
pub(crate) fn needs_64_bit_offsets(nest: &LoopNest) -> bool {
    let offset_range = |operand: usize| {
        let spans = nest.parallel.iter().chain(&nest.reduced);
        spans.map(|axis| axis.extent as f64 * axis.strides[operand].abs() as f64).sum::<f64>()
    };
    let longest = count_points(&nest.parallel).max(count_points(&nest.reduced)) as f64;
    (0..nest.operands.len()).map(offset_range).fold(longest, f64::max)
        >= (MAX_INDEX - (1 << 24)) as f64
}
