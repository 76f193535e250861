//! The cache blocks of a schedule. Those that accumulate into one tile of C have consecutive
//! indices.

use einsmith_ir::contraction::DimensionKind;

use crate::operands::{C, X, Y};
use crate::schedule::Schedule;
use crate::schedule::vectorization::PerLoop;

/// The location of one cache block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    /// The byte offset of its first element in each tensor.
    pub offsets: [usize; 3],
    /// The index of its tile of each operand.
    pub tile_indices: [usize; 3],
    /// A bit for each loop that has a remainder or is odd, set if the block is the last along it.
    pub variant: usize,
}

/// A loop over cache blocks.
struct Level {
    index: usize,
    count: usize,
    strides: [isize; 3],
    tile_strides: [usize; 3],
    variant_bit: usize,
}

pub(crate) struct Grid {
    levels: Vec<Level>,
    /// The number of tiles of each operand. C's is the number of independent reductions.
    pub tile_counts: [usize; 3],
    /// The number of cache blocks that accumulate into each tile of C.
    pub reduction_blocks: usize,
    /// The number of shapes that cache blocks have.
    pub variants: usize,
}

impl Grid {
    pub fn new(schedule: &Schedule, element_bytes: [usize; 3]) -> Self {
        let mut grid =
            Self { levels: Vec::new(), tile_counts: [1; 3], reduction_blocks: 1, variants: 1 };
        for index in schedule.plan.grid.iter().map(|&index| usize::from(index)) {
            let (axis, partition) =
                (&schedule.plan.loops[index], schedule.geometry.partitions[index]);
            let has_boundary_block =
                partition.has_remainder() || schedule.plan.odd_loop == Some(index);
            if partition.count == 1 && !has_boundary_block {
                continue;
            }
            let mut tile_strides = [0; 3];
            for operand in [X, Y, C].into_iter().filter(|&operand| axis.is_in(operand)) {
                tile_strides[operand] = grid.tile_counts[operand];
                grid.tile_counts[operand] =
                    grid.tile_counts[operand].saturating_mul(partition.count);
            }
            if axis.kind == DimensionKind::K {
                grid.reduction_blocks = grid.reduction_blocks.saturating_mul(partition.count);
            }
            let strides = [X, Y, C].map(|operand| {
                axis.strides[operand] * (partition.size * element_bytes[operand]) as isize
            });
            let variant_bit = if has_boundary_block { grid.variants } else { 0 };
            grid.variants += variant_bit;
            grid.levels.push(Level {
                index,
                count: partition.count,
                strides,
                tile_strides,
                variant_bit,
            });
        }
        grid
    }

    /// The cache block with `block_index = output_tile × self.reduction_blocks + k_block`.
    pub fn locate(&self, block_index: usize) -> Position {
        Self::decode_index(self.levels.iter(), block_index)
    }

    /// The first cache block that uses this `tile` of `operand`.
    pub fn locate_operand_tile(&self, operand: usize, tile: usize) -> Position {
        Self::decode_index(
            self.levels.iter().filter(|level| level.tile_strides[operand] != 0),
            tile,
        )
    }

    /// The sizes of the cache blocks of one variant.
    pub fn get_block_sizes(&self, schedule: &Schedule, variant: usize) -> PerLoop<usize> {
        let partitions = &schedule.geometry.partitions;
        let mut sizes: PerLoop<usize> = partitions.iter().map(|partition| partition.size).collect();
        for level in self.levels.iter().filter(|level| level.variant_bit & variant != 0) {
            sizes[level.index] = partitions[level.index].last;
        }
        sizes
    }

    /// Whether `variant` is a boundary block along the loop with this `index`.
    pub fn is_boundary(&self, variant: usize, index: usize) -> bool {
        self.levels.iter().any(|level| level.index == index && level.variant_bit & variant != 0)
    }

    fn decode_index<'a>(
        levels: impl Iterator<Item = &'a Level>,
        mut block_index: usize,
    ) -> Position {
        let mut position = Position::default();
        for level in levels {
            let chunk = block_index % level.count;
            block_index /= level.count;
            for operand in [X, Y, C] {
                let offset = level.strides[operand] * chunk as isize;
                position.offsets[operand] = position.offsets[operand].wrapping_add_signed(offset);
                let tile = level.tile_strides[operand].wrapping_mul(chunk);
                position.tile_indices[operand] = position.tile_indices[operand].wrapping_add(tile);
            }
            position.variant |= if chunk + 1 == level.count { level.variant_bit } else { 0 };
        }
        position
    }
}
