//! Buffer assignment: one workspace for all intermediates, reused after the last access to each.
//!
//! An instruction that reuses memory must wait for the previous access to it. Small ops gain most
//! from running concurrently, so a small buffer reuses only memory that the producers of its own
//! instruction's operands have released.

use std::collections::BTreeSet;
use std::ops::Range;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::Result;
use crate::program::{BufferSlice, Instruction, Operation, Program};
use crate::workspace::{WORKSPACE_ALIGNMENT, WorkspaceAllocator};

/// The largest buffer that counts as small.
const MAX_SMALL_BYTES: usize = 1 << 20;

/// The total size of the small buffers. Further ones are allocated like large ones.
const MAX_SMALL_REGION_BYTES: usize = 16 << 20;

/// Released blocks of the small region, each as its size and its start.
type FreeBlocks = BTreeSet<(usize, usize)>;

#[derive(Clone)]
enum Allocation {
    Output,
    Small(Range<usize>),
    /// Within the large region, which follows the small one.
    Large(Range<usize>),
}

/// The two regions of a workspace.
struct Regions {
    small_bytes: usize,
    max_small_bytes: usize,
    large: WorkspaceAllocator,
}

impl Regions {
    fn allocate(&mut self, bytes: usize, free_blocks: &mut FreeBlocks) -> Result<Allocation> {
        if bytes == 0 {
            return Ok(Allocation::Large(0..0));
        }
        if let Some(&(size, start)) = free_blocks.range((bytes, 0)..).next() {
            free_blocks.remove(&(size, start));
            return Ok(Allocation::Small(start..start + size));
        }
        if bytes > MAX_SMALL_BYTES || self.small_bytes + bytes > self.max_small_bytes {
            return self.large.allocate(bytes).map(Allocation::Large);
        }
        let start = self.small_bytes;
        self.small_bytes += bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        Ok(Allocation::Small(start..self.small_bytes))
    }

    fn release(&mut self, allocation: Allocation, free_blocks: &mut FreeBlocks) {
        match allocation {
            Allocation::Output => {}
            Allocation::Small(range) => _ = free_blocks.insert((range.len(), range.start)),
            Allocation::Large(range) => self.large.release(range),
        }
    }

    fn get_start(&self, allocation: &Allocation) -> Option<usize> {
        match allocation {
            Allocation::Output => None,
            Allocation::Small(range) => Some(range.start),
            Allocation::Large(range) => Some(self.small_bytes + range.start),
        }
    }
}

/// Replaces each temporary of `program` by a position in its workspace or its output.
///
/// `op_workspace_bytes` gives the memory that the op of each instruction needs while it runs.
pub fn assign_buffers(
    program: &mut Program,
    op_workspace_bytes: impl Fn(usize) -> usize,
) -> Result<()> {
    let Program { instructions, temporary_bytes, aliasable_output_bytes, .. } = &*program;
    let mut live_ranges = vec![[usize::MAX, 0]; temporary_bytes.len()];
    for (position, instruction) in instructions.iter().enumerate() {
        for index in list_temporaries(instruction) {
            live_ranges[index] = [live_ranges[index][0].min(position), position];
        }
    }
    // A sliced program is short of memory, and a device group shares its output among the slices.
    let has_loop =
        instructions.iter().any(|instruction| matches!(instruction.op, Operation::Loop(_)));
    let mut allocations = vec![None; temporary_bytes.len()];
    if !has_loop && *aliasable_output_bytes > MAX_SMALL_BYTES {
        for index in find_output_aliases(program, &live_ranges) {
            allocations[index] = Some(Allocation::Output);
        }
    }

    let max_small_bytes = if has_loop { 0 } else { MAX_SMALL_REGION_BYTES };
    let mut regions = Regions { small_bytes: 0, max_small_bytes, large: Default::default() };
    // For each temporary, the small blocks that are free once it has been written.
    let mut inherited_blocks = vec![FreeBlocks::new(); temporary_bytes.len()];
    let mut op_allocations = SmallVec::<_, 4>::with_capacity(instructions.len());
    for (position, instruction) in instructions.iter().enumerate() {
        let temporaries = list_temporaries(instruction);
        let inherited =
            temporaries.iter().map(|&index| std::mem::take(&mut inherited_blocks[index]));
        let mut free_blocks = inherited.fold(FreeBlocks::new(), merge_blocks);
        for &index in &temporaries {
            if allocations[index].is_none() {
                allocations[index] =
                    Some(regions.allocate(temporary_bytes[index], &mut free_blocks)?);
            }
        }
        let op_allocation = regions.allocate(op_workspace_bytes(position), &mut free_blocks)?;
        op_allocations.push(op_allocation.clone());
        let expired = temporaries.iter().filter(|&&index| live_ranges[index][1] == position);
        for allocation in
            expired.flat_map(|&index| allocations[index].clone()).chain([op_allocation])
        {
            regions.release(allocation, &mut free_blocks);
        }
        if let BufferSlice::Temporary { index, .. } = instruction.output() {
            inherited_blocks[index] = free_blocks;
        }
    }

    for (position, instruction) in program.instructions.iter_mut().enumerate() {
        let start = regions.get_start(&op_allocations[position]).unwrap_or(0);
        instruction.workspace = start..start + op_workspace_bytes(position);
        for operand in &mut instruction.operands {
            if let BufferSlice::Temporary { index, offset } = *operand {
                let start = allocations[index].as_ref().and_then(|each| regions.get_start(each));
                *operand = start
                    .map_or(BufferSlice::Output, |start| BufferSlice::Workspace(start + offset));
            }
        }
    }
    program.workspace_bytes = regions.small_bytes + regions.large.peak_bytes();
    Ok(())
}

/// The distinct temporaries among the operands of `instruction`.
fn list_temporaries(instruction: &Instruction) -> SmallVec<usize, 4> {
    let indices = instruction.operands.iter().filter_map(|operand| match *operand {
        BufferSlice::Temporary { index, .. } => Some(index),
        _ => None,
    });
    let mut indices: SmallVec<_, _> = indices.collect();
    indices.sort_unstable();
    indices.dedup();
    indices
}

/// Large temporaries that use the output's memory, one at a time, before the output is accessed.
fn find_output_aliases(program: &Program, live_ranges: &[[usize; 2]]) -> Vec<usize> {
    let Program { instructions, temporary_bytes, aliasable_output_bytes, .. } = program;
    let mut can_alias = (temporary_bytes.iter())
        .map(|bytes| (MAX_SMALL_BYTES + 1..=*aliasable_output_bytes).contains(bytes))
        .collect_vec();
    for operand in instructions.iter().flat_map(|instruction| &instruction.operands) {
        // `BufferSlice::Output` cannot express an offset.
        if let BufferSlice::Temporary { index, offset: 1.. } = *operand {
            can_alias[index] = false;
        }
    }
    let accesses_output =
        |instruction: &Instruction| instruction.operands.contains(&BufferSlice::Output);
    let (mut position, mut aliases) =
        (instructions.iter().position(accesses_output).unwrap_or(0), Vec::new());
    while let Some(previous) = position.checked_sub(1) {
        let expiring = list_temporaries(&instructions[previous]).into_iter();
        let expiring =
            expiring.filter(|&index| can_alias[index] && live_ranges[index][1] == previous);
        let largest = expiring.max_by_key(|&index| temporary_bytes[index]);
        aliases.extend(largest);
        position = largest.map_or(previous, |index| live_ranges[index][0]);
    }
    aliases
}

/// Moves the smaller set, so that a long chain of instructions takes linear time.
fn merge_blocks(left: FreeBlocks, right: FreeBlocks) -> FreeBlocks {
    let (mut larger, smaller) =
        if left.len() < right.len() { (right, left) } else { (left, right) };
    larger.extend(smaller);
    larger
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;
    use crate::contraction::{Contraction, InputAttributes, OutputAttributes};
    use crate::program::ScalarOperand;

    /// A program in which a temporary has any number of readers and writers.
    fn generate_program(rng: &mut fastrand::Rng) -> Program {
        let product = Contraction::new(
            DType::F32,
            [],
            InputAttributes::ALIGNED,
            Some(InputAttributes::ALIGNED),
            OutputAttributes::ALIGNED,
        );
        let mut program =
            Program { aliasable_output_bytes: rng.usize(..8 << 20), ..Program::default() };
        let (mut buffers, count) = (vec![BufferSlice::Parameter(0)], rng.usize(1..60));
        for position in 0..count {
            let [a, b, c] = [(); 3]
                .map(|()| buffers[rng.usize(buffers.len().saturating_sub(5)..buffers.len())]);
            let output = match rng.u8(..5) {
                _ if position + 1 == count => BufferSlice::Output,
                0 if c != buffers[0] => c,
                _ => program.add_temporary(rng.usize(1..4) << rng.usize(..22)),
            };
            buffers.push(output);
            program.instructions.push(Instruction::new(
                &product,
                [a, b, output],
                ScalarOperand::UNUSED_FACTORS,
            ));
        }
        program
    }

    #[test]
    fn live_buffers_never_overlap() {
        const OUTPUT_START: usize = 1 << 40;
        let (mut alias_count, mut reuse_count) = (0, 0);
        for seed in 0..300 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let original = generate_program(rng);
            let op_bytes = original
                .instructions
                .iter()
                .map(|_| rng.usize(..3) << rng.usize(..22))
                .collect_vec();
            let mut assigned = original.clone();
            assign_buffers(&mut assigned, |position| op_bytes[position]).unwrap();

            // The byte range of each buffer, and the positions of its first and last access.
            let mut buffers = std::collections::HashMap::new();
            for (position, (before, after)) in
                original.instructions.iter().zip(&assigned.instructions).enumerate()
            {
                assert!(
                    after.workspace.len() == op_bytes[position]
                        && after.workspace.end <= assigned.workspace_bytes
                );
                buffers.insert(Err(position), (after.workspace.clone(), [position; 2]));
                for (&before, &after) in before.operands.iter().zip(&after.operands) {
                    let bytes = match before {
                        BufferSlice::Temporary { index, .. } => original.temporary_bytes[index],
                        BufferSlice::Output => original.aliasable_output_bytes,
                        _ => continue,
                    };
                    let (start, end) = match after {
                        BufferSlice::Workspace(start) => (start, assigned.workspace_bytes),
                        _ => (OUTPUT_START, OUTPUT_START + original.aliasable_output_bytes),
                    };
                    assert!(start + bytes <= end);
                    alias_count += usize::from(after == BufferSlice::Output && before != after);
                    let entry =
                        buffers.entry(Ok(before)).or_insert((start..start + bytes, [position; 2]));
                    assert_eq!(entry.0.start, start);
                    entry.1[1] = position;
                }
            }
            for [(x_bytes, x_live), (y_bytes, y_live)] in buffers.values().array_combinations() {
                let shares_memory = x_bytes.start.max(y_bytes.start) < x_bytes.end.min(y_bytes.end);
                assert!(
                    !shares_memory || x_live[1] < y_live[0] || y_live[1] < x_live[0],
                    "seed {seed}"
                );
                reuse_count += usize::from(shares_memory);
            }
        }
        assert!(
            alias_count > 10 && reuse_count > 1000,
            "{alias_count} aliases, {reuse_count} reuses"
        );
    }
}
