//! The dependencies between instructions that access the same memory.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;

use crate::program::{BufferSlice, Instruction};

/// Represents the output, past the end of any workspace.
const OUTPUT_RANGE: Range<usize> = usize::MAX - 1..usize::MAX;

/// For each instruction, the earlier ones that it must wait for, in ascending order.
///
/// The buffers of `instructions` are assigned. Parameters are only read, so they cause no wait.
pub fn find_dependencies<'a>(
    instructions: impl IntoIterator<Item = &'a Instruction>,
) -> Vec<Vec<usize>> {
    let mut history = AccessHistory::default();
    let find = |(position, instruction): (usize, &Instruction)| {
        let operands = instruction.operands.iter().enumerate().filter_map(|(index, operand)| {
            let range = match *operand {
                BufferSlice::Output => OUTPUT_RANGE,
                BufferSlice::Workspace(start) => {
                    let info = instruction.op.describe_operand(index)?;
                    let to_bytes =
                        |offset| start.wrapping_add_signed(offset * info.dtype.bytes() as isize);
                    to_bytes(info.offset_range().start)..to_bytes(info.offset_range().end)
                }
                _ => return None,
            };
            Some((range, index == instruction.op.output_index()))
        });
        let accesses = operands.chain([(instruction.workspace.clone(), true)]);
        let accesses = accesses.filter(|(range, _)| !range.is_empty());
        let earlier =
            accesses.flat_map(|(range, is_write)| history.record(position, range, is_write));
        earlier.filter(|&other| other != position).sorted().dedup().collect()
    };
    instructions.into_iter().enumerate().map(find).collect()
}

/// The accesses to a range of bytes that a later access may conflict with.
#[derive(Clone)]
struct Segment {
    end: usize,
    last_writer: Option<usize>,
    /// The readers since the last write.
    readers: Vec<usize>,
}

/// Segments that cover the address space, by their starts.
struct AccessHistory(BTreeMap<usize, Segment>);

impl Default for AccessHistory {
    fn default() -> Self {
        Self([(0, Segment { end: usize::MAX, last_writer: None, readers: Vec::new() })].into())
    }
}

impl AccessHistory {
    /// Records an access by the instruction at `position`, and returns those that it conflicts with.
    fn record(&mut self, position: usize, range: Range<usize>, is_write: bool) -> Vec<usize> {
        self.split_at(range.start);
        self.split_at(range.end);
        let mut conflicts = Vec::new();
        if !is_write {
            for (_, segment) in self.0.range_mut(range) {
                conflicts.extend(segment.last_writer);
                segment.readers.push(position);
            }
            return conflicts;
        }
        for (_, segment) in self.0.extract_if(range.clone(), |_, _| true) {
            // Each reader has waited for the last writer.
            conflicts.extend(segment.last_writer.filter(|_| segment.readers.is_empty()));
            conflicts.extend(segment.readers);
        }
        self.0.insert(
            range.start,
            Segment { end: range.end, last_writer: Some(position), readers: Vec::new() },
        );
        conflicts
    }

    fn split_at(&mut self, address: usize) {
        if let Some((_, segment)) = self.0.range_mut(..address).next_back()
            && segment.end > address
        {
            let tail = segment.clone();
            segment.end = address;
            self.0.insert(address, tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::contraction::{Axis, Contraction, InputAttributes, OutputAttributes};
    use crate::program::BufferSlice::{Output, Parameter, Workspace};
    use crate::program::ScalarOperand;

    fn create_copy(stride: isize, source: BufferSlice, destination: BufferSlice) -> Instruction {
        let axes = [Axis { extent: 8, strides: [stride, 0, 1] }];
        let copy = Contraction::new(
            DType::F32,
            axes,
            InputAttributes::ALIGNED,
            None,
            OutputAttributes::ALIGNED,
        );
        Instruction::new(&copy, [source, destination], ScalarOperand::UNUSED_FACTORS)
    }

    #[test]
    fn a_negative_stride_reads_memory_before_element_zero() {
        let instructions = [
            create_copy(1, Parameter(0), Workspace(0)),
            create_copy(1, Parameter(1), Workspace(32)),
            create_copy(-1, Workspace(44), Output),
        ];
        assert_eq!(find_dependencies(&instructions), [vec![], vec![], vec![0, 1]]);
    }

    #[test]
    fn readers_are_independent_and_the_next_writer_waits_for_all() {
        let instructions = [
            create_copy(1, Parameter(0), Workspace(0)),
            create_copy(1, Workspace(0), Workspace(32)),
            create_copy(1, Workspace(0), Workspace(64)),
            create_copy(1, Parameter(0), Workspace(0)),
        ];
        assert_eq!(find_dependencies(&instructions), [vec![], vec![0], vec![0], vec![1, 2]]);
    }

    #[test]
    fn the_history_agrees_with_a_record_of_each_byte() {
        let (mut rng, mut history) = (fastrand::Rng::with_seed(1), AccessHistory::default());
        let mut bytes = vec![(None, Vec::new()); 64];
        for position in 0..2000 {
            let (start, is_write) = (rng.usize(..64), rng.bool());
            let range = start..rng.usize(start + 1..=(start + 12).min(64));
            let mut expected = Vec::new();
            for (writer, readers) in &mut bytes[range.clone()] {
                expected.extend(writer.filter(|_| !is_write || readers.is_empty()));
                if is_write {
                    expected.append(readers);
                    *writer = Some(position);
                } else {
                    readers.push(position);
                }
            }
            let actual = history.record(position, range, is_write);
            itertools::assert_equal(
                actual.into_iter().sorted().dedup(),
                expected.into_iter().sorted().dedup(),
            );
        }
    }
}
