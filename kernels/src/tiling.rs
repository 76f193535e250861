//! The tiling of a contraction's loops, which every template uses.

use einsmith_ir::contraction::{A, B, C, DimensionKind};

use crate::codegen::builder::KernelBuilder;
use crate::codegen::entry_point::{EntryPoint, MAX_INDEX};
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::cost::L2_CACHE_BYTES;
use crate::layout::{Layout, Mode, OperandOffsets};
use crate::problem::{PerAxis, Problem};
use crate::target::{BlockResources, Target};

/// The number of concurrent blocks that reuse a tile of one input, if neither input fits the L2
/// cache.
pub(crate) const TILE_REUSE_BLOCKS: usize = 16;

/// A tile shape. A block computes one output tile, and iterates over K tiles.
///
/// Each axis with a remainder has a bit field in `OperandOffsets::predicate`, which sums the
/// coordinate within the tile and, in the boundary tile, a bias. The field's top bit is set if and
/// only if the coordinate is out of bounds, so one addition and one mask check every axis.
pub(crate) struct Tiling<'a> {
    pub problem: &'a Problem,
    pub shape_mode: ShapeMode,
    pub tile_shape: PerAxis<usize>,
    /// The number of tiles along each axis.
    pub tile_counts: PerAxis<usize>,
    /// The lowest bit of each axis's field, or zero if it has no remainder.
    predicate_units: PerAxis<u32>,
    predicate_mask: u32,
    /// The number of tiles of the output.
    pub tiles: usize,
    /// The number of tiles along K.
    pub k_tile_count: usize,
    pub k_tiles_per_block: usize,
}

impl<'a> Tiling<'a> {
    /// Returns `None` if the predicate fields exceed 32 bits.
    pub fn new(
        problem: &'a Problem,
        tile_shape: PerAxis<usize>,
        splits: usize,
        shape_mode: ShapeMode,
    ) -> Option<Self> {
        let (mut tiles, mut k_tile_count, mut bits, mut predicate_mask) = (1usize, 1usize, 0, 0);
        let (mut tile_counts, mut predicate_units) = (PerAxis::new(), PerAxis::new());
        for (axis, &size) in problem.axes().iter().zip(&tile_shape) {
            let count = axis.extent.div_ceil(size);
            let total =
                if axis.kind() == DimensionKind::K { &mut k_tile_count } else { &mut tiles };
            *total = total.saturating_mul(count);
            tile_counts.push(count);
            if count * size == axis.extent {
                predicate_units.push(0);
            } else {
                predicate_units.push(1u32.checked_shl(bits)?);
                bits += size.next_power_of_two().ilog2() + 1;
                predicate_mask |= 1u32.checked_shl(bits - 1)?;
            }
        }
        let k_tiles_per_block = k_tile_count.div_ceil(splits);
        Some(Self {
            problem,
            shape_mode,
            tile_shape,
            tile_counts,
            predicate_units,
            predicate_mask,
            tiles,
            k_tile_count,
            k_tiles_per_block,
        })
    }

    /// The number of split-K partitions.
    pub fn splits(&self) -> usize {
        self.k_tile_count.div_ceil(self.k_tiles_per_block)
    }

    pub fn has_remainder(&self, axis: usize) -> bool {
        self.predicate_units[axis] != 0
    }

    /// The number of points of the tile in one dimension.
    pub fn size(&self, dimension: DimensionKind) -> usize {
        self.problem.axes_of(dimension).map(|axis| self.tile_shape[axis]).product()
    }

    /// The offsets of one element along `axis`, within a tile.
    pub fn get_unit_stride(&self, axis: usize) -> OperandOffsets {
        OperandOffsets {
            offsets: self.problem.axes()[axis].strides,
            predicate: self.predicate_units[axis],
        }
    }

    /// The mode that enumerates the tiles along `axis`.
    pub fn get_mode(&self, axis: usize) -> Mode {
        let (size, extent) = (self.tile_shape[axis], self.tile_counts[axis]);
        let last = self.problem.axes()[axis].extent - (extent - 1) * size;
        let boundary_predicate =
            (size.next_power_of_two() - last) as u32 * self.predicate_units[axis];
        Mode {
            extent,
            stride: OperandOffsets { predicate: 0, ..self.get_unit_stride(axis) * size },
            boundary_predicate,
        }
    }

    /// The strides between tiles in `operand`.
    pub fn list_tile_strides(&self, operand: usize) -> impl Iterator<Item = isize> {
        let tiled_axes = self.problem.orders[operand].iter().filter(|&&i| self.tile_counts[i] > 1);
        tiled_axes.map(move |&i| self.problem.stride(i, operand) * self.tile_shape[i] as isize)
    }

    /// Whether both inputs are too large to stay in the L2 cache.
    pub fn thrashes_cache(&self) -> bool {
        self.problem.bytes[A].min(self.problem.bytes[B]) > L2_CACHE_BYTES / 2.0
    }

    /// All axes, in an order in which tiles that share cache lines are visited together.
    pub fn compute_traversal_order(&self) -> PerAxis<usize> {
        let problem = self.problem;
        let largest = problem.bytes.into_iter().fold(0.0, f64::max);
        let largest_input = problem.largest_input();
        let distance = |axis: usize| {
            let large = [A, B, C].into_iter().filter(|&i| problem.bytes[i] >= largest / 4.0);
            let counted = large.filter(|&i| i == largest_input || problem.stride(axis, i) != 0);
            let strides = counted.map(|i| problem.stride(axis, i).unsigned_abs());
            strides.min().unwrap_or(usize::MAX).saturating_mul(self.tile_shape[axis])
        };
        let mut order: PerAxis<usize> = (0..self.tile_shape.len()).collect();
        order.sort_by_cached_key(|&axis| distance(axis));
        order
    }

    /// Whether an offset could overflow 32 bits, including in partial tiles.
    pub fn needs_64_bit_offsets(&self) -> bool {
        [A, B, C].into_iter().any(|operand| {
            let spans = self.problem.orders[operand].iter().map(|&axis| {
                let max_coordinate = (self.tile_counts[axis] * self.tile_shape[axis] - 1) as f64;
                max_coordinate * self.problem.stride(axis, operand).abs() as f64
            });
            let splits = (self.splits() - 1) as f64 * self.problem.split_stride as f64;
            spans.sum::<f64>() + splits >= f64::from(1 << 30)
        })
    }

    /// Starts a kernel with the types and the bounds check.
    pub fn declare_types(&self, target: &Target, has_64_bit_offsets: bool) -> KernelBuilder {
        let is_epilogue_wide =
            self.problem.epilogue.as_ref().is_some_and(|epilogue| epilogue.needs_64_bit_offsets());
        let mut kernel = KernelBuilder::new(
            target.architecture,
            has_64_bit_offsets || self.needs_64_bit_offsets() || is_epilogue_wide,
            self.shape_mode,
        );
        kernel.declare_type("Input", self.problem.input_dtype());
        kernel.declare_type("ElementAccumulator", self.problem.accumulator_dtype());
        self.declare_bounds(&mut kernel);
        kernel
    }

    /// Declares the output's type and the bounds check.
    pub fn declare_bounds(&self, kernel: &mut KernelBuilder) {
        kernel.declare_type("Output", self.problem.output);
        kernel.declare_integer("predicate_mask", self.predicate_mask as usize);
        kernel.include_header(Header::Bounds);
    }

    /// Declares the layouts of output tiles and K tiles. `get_mode` is [`Tiling::get_mode`] or a
    /// variant.
    pub fn declare_tile_layouts(
        &self,
        kernel: &mut KernelBuilder,
        get_mode: impl Fn(usize) -> Mode,
    ) {
        let (mut tile, mut k_layout) = (Layout::default(), Layout::default());
        // Threadblock swizzle: concurrent blocks should cover a square of the output. So only a few
        // tiles that reuse the largest input are innermost, and the rest are deferred.
        let mut capacity =
            if self.thrashes_cache() { TILE_REUSE_BLOCKS * 3 / 2 } else { usize::MAX };
        let mut deferred = Vec::new();
        for axis in self.compute_traversal_order() {
            let mode = get_mode(axis);
            if self.problem.axes()[axis].kind() == DimensionKind::K {
                k_layout.push_mode(mode);
            } else if self.problem.stride(axis, self.problem.largest_input()) != 0 {
                tile.push_mode(mode);
            } else if mode.extent <= capacity || (self.has_remainder(axis) && capacity > 4) {
                capacity /= mode.extent;
                tile.push_mode(mode);
            } else {
                let divides = |factor: &usize| {
                    !self.has_remainder(axis) && mode.extent.is_multiple_of(*factor)
                };
                let factor = (2..=capacity).rfind(divides).unwrap_or(1);
                capacity /= factor;
                tile.push(factor, mode.stride);
                deferred.push(Mode {
                    extent: mode.extent / factor,
                    stride: mode.stride * factor,
                    ..mode
                });
            }
        }
        deferred.into_iter().for_each(|mode| tile.push_mode(mode));
        tile.push(self.splits(), OperandOffsets::new([0, 0, self.problem.split_stride]));
        kernel.declare_layout("tile", &tile);
        kernel.declare_layout("k_tile", &k_layout);
        kernel.declare_integer("k_tile_count", self.k_tile_count);
    }

    /// Declares the tile layouts, each block's range of K tiles, and the store.
    pub fn declare_grid(&self, kernel: &mut KernelBuilder, get_mode: impl Fn(usize) -> Mode) {
        self.declare_tile_layouts(kernel, get_mode);
        let mut first_k_tile = Layout::default();
        if self.splits() > 1 {
            first_k_tile.push(self.tiles, OperandOffsets::default());
            first_k_tile
                .push(self.splits(), OperandOffsets::new([self.k_tiles_per_block as isize, 0, 0]));
        }
        kernel.declare_layout("first_k_tile", &first_k_tile);
        kernel.declare_integer("k_tiles_per_block", self.k_tiles_per_block);
        kernel.declare_integer(
            "has_short_split",
            (!self.k_tile_count.is_multiple_of(self.k_tiles_per_block)).into(),
        );
        let store = self.problem.contraction.store;
        kernel.declare_constants([
            ("SCALE", store.scale.into()),
            ("ACCUMULATE", store.accumulate.into()),
        ]);
        self.problem.epilogue.iter().for_each(|epilogue| epilogue.declare(kernel));
        kernel.include_header(Header::Store);
    }

    /// The number of blocks, if block and K tile indices are below [`MAX_INDEX`].
    pub fn count_blocks(&self) -> Option<usize> {
        let blocks = self.tiles.checked_mul(self.splits())?;
        (blocks.max(self.k_tile_count) < MAX_INDEX).then_some(blocks)
    }
}

impl EntryPoint {
    /// One block per tile and split of `tiling`, unless there are too many.
    pub fn from_tiling(
        tiling: &Tiling<'_>,
        family: &'static str,
        block: BlockResources,
    ) -> Option<Self> {
        let (blocks, buffers) = (tiling.count_blocks()?, tiling.problem.buffers.clone());
        Some(Self { family, block, blocks, buffers, conditional: false })
    }
}
