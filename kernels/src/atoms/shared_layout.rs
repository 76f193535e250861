//! The shared-memory layouts of a tiled kernel's tiles.

use einsmith_ir::contraction::{A, B, C, DimensionKind};

use super::copy::SharedTile;
use super::mma::{MmaKind, TiledMma};
use crate::codegen::builder::KernelBuilder;
use crate::layout::Layout;
use crate::problem::PerAxis;
use crate::tiling::Tiling;

/// The dimensions that index each operand's tile. Source calls them batch, outer and inner.
pub(crate) const TILE_DIMENSIONS: [[DimensionKind; 3]; 3] = [
    [DimensionKind::Batch, DimensionKind::M, DimensionKind::K],
    [DimensionKind::Batch, DimensionKind::N, DimensionKind::K],
    [DimensionKind::Batch, DimensionKind::M, DimensionKind::N],
];

/// How the tile's axes are flattened to one index for each dimension.
pub(crate) struct ModeGrouping {
    /// The axes of each dimension that the tile spans, innermost first.
    pub orders: [PerAxis<usize>; 4],
    /// For each operand, the position in [`TILE_DIMENSIONS`] of the dimension that is contiguous.
    pub contiguous: [usize; 3],
}

impl ModeGrouping {
    /// Each dimension is ordered by the operand that gains most from being contiguous along it.
    pub fn new(tiling: &Tiling<'_>, mma_kind: MmaKind) -> Self {
        let problem = tiling.problem;
        let is_in_tile = |axis: &usize| tiling.tile_shape[*axis] > 1;
        let get_dimension = |axis: usize| problem.axes()[axis].kind();
        let contiguous = [A, B, C].map(|operand| {
            // MMA instructions load rows or columns, never across a batch.
            let allows_batch = mma_kind == MmaKind::Scalar;
            let mut dimensions =
                problem.orders[operand].iter().copied().filter(is_in_tile).map(get_dimension);
            let first =
                dimensions.find(|&dimension| allows_batch || dimension != DimensionKind::Batch);
            TILE_DIMENSIONS[operand]
                .iter()
                .position(|&dimension| Some(dimension) == first)
                .unwrap_or(2)
        });
        let weights = [A, B, C].map(|operand| {
            let elements: usize =
                problem.orders[operand].iter().map(|&i| tiling.tile_shape[i]).product();
            match operand {
                B if mma_kind == MmaKind::Bf16x3 => 0,
                C => elements,
                _ => elements.saturating_mul(tiling.k_tiles_per_block).saturating_mul(2),
            }
        });
        let orders = DimensionKind::ALL.map(|dimension| {
            let operands =
                [A, B, C].into_iter().filter(|&i| TILE_DIMENSIONS[i].contains(&dimension));
            let gain =
                |i: usize| weights[i] * usize::from(TILE_DIMENSIONS[i][contiguous[i]] == dimension);
            let dominant_operand = operands.max_by_key(|&i| (gain(i), weights[i])).unwrap_or(C);
            let mut order: PerAxis<usize> = problem.axes_of(dimension).filter(is_in_tile).collect();
            order.sort_by_key(|&axis| {
                problem.stride(axis, dominant_operand).unsigned_abs().wrapping_sub(1)
            });
            order
        });
        Self { orders, contiguous }
    }

    /// The layout of `dimension` within the tile.
    pub fn build_layout(&self, tiling: &Tiling<'_>, dimension: DimensionKind) -> Layout {
        let axes = self.orders[dimension as usize].iter();
        axes.map(|&axis| (tiling.tile_shape[axis], tiling.get_unit_stride(axis))).collect()
    }

    /// Declares the layout of `dimension` and its extent.
    pub fn declare(
        &self,
        kernel: &mut KernelBuilder,
        tiling: &Tiling<'_>,
        dimension: DimensionKind,
    ) {
        let (layout_name, extent_name) = match dimension {
            DimensionKind::Batch => ("batch_index", "batch_extent"),
            DimensionKind::M => ("row", "rows"),
            DimensionKind::N => ("column", "columns"),
            DimensionKind::K => ("k_index", "k_extent"),
        };
        kernel.declare_layout(layout_name, &self.build_layout(tiling, dimension));
        kernel.declare_integer(extent_name, tiling.size(dimension));
    }

    /// How many elements along M, N and K one access by a scalar product can cover.
    pub fn compute_max_widths(&self, element_bytes: usize) -> [usize; 3] {
        let width = |applies: bool| if applies { (16 / element_bytes).min(4) } else { 1 };
        let [a, b, _] = self.contiguous;
        [width(a == 1), width(b == 1), width(a == 2 || b == 2)]
    }
}

/// One operand's tile: linear in its three dimensions, and padded to avoid bank conflicts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedLayout {
    /// In the order of [`TILE_DIMENSIONS`].
    pub strides: [usize; 3],
    pub contiguous: usize,
    pub element_bytes: usize,
    /// The size in elements: a multiple of 16 bytes.
    pub len: usize,
}

impl SharedLayout {
    pub fn new(
        operand: usize,
        mode_grouping: &ModeGrouping,
        mma_kind: MmaKind,
        tiled_mma: &TiledMma,
        element_bytes: usize,
    ) -> Self {
        let contiguous = mode_grouping.contiguous[operand];
        let extents = TILE_DIMENSIONS[operand]
            .map(|dimension| tiled_mma.get_padded_shape()[dimension as usize]);
        let vector = 16 / element_bytes;
        // The line pitch is an odd multiple of `unit`, the elements that a warp reads from one
        // line.
        let unit = match (mma_kind, operand, contiguous) {
            (MmaKind::Scalar, ..) => 1 << (extents[contiguous] | vector).trailing_zeros(),
            (MmaKind::Float16, A | B, _) => 8,
            (MmaKind::Float64, A | B, 2) => 4,
            (MmaKind::Float64, A | B, _) => 2 * vector,
            (MmaKind::Bf16x3, _, 2) => 2 * vector,
            (MmaKind::Bf16x3, _, _) => 4,
            (MmaKind::Float64, _, 2) => 4 * vector * vector / 2,
            (_, _, 2) => 8,
            _ => vector,
        };
        let (mut strides, mut len) = ([0; 3], 1);
        for position in [[0, 1, 2], [1, 2, 0], [2, 1, 0]][contiguous] {
            if position != contiguous && extents[position] > 1 {
                len = (usize::div_ceil(len, unit) | 1) * unit;
            }
            strides[position] = len;
            len *= extents[position];
        }
        Self { strides, contiguous, element_bytes, len: len.next_multiple_of(8) }
    }

    /// The same layout, by axis.
    pub fn build_shared_tile(
        &self,
        operand: usize,
        mode_grouping: &ModeGrouping,
        tiling: &Tiling<'_>,
    ) -> SharedTile {
        let mut tile = SharedTile {
            axes: Default::default(),
            element_bytes: self.element_bytes,
            max_elements: None,
        };
        for (dimension, mut stride) in TILE_DIMENSIONS[operand].into_iter().zip(self.strides) {
            for &axis in &mode_grouping.orders[dimension as usize] {
                tile.axes.push((axis, stride));
                stride *= tiling.tile_shape[axis];
            }
        }
        tile
    }

    pub fn declare(&self, kernel: &mut KernelBuilder, operand: usize, conjugate: bool) {
        let [batch, outer, inner] = self.strides;
        let (is_contiguous, extra_constants) = (
            [1, 2].map(|dimension_index| self.contiguous == dimension_index),
            [("BATCH", batch), ("SIZE", self.len)],
        );
        declare_tile(kernel, operand, [outer, inner], is_contiguous, conjugate, extra_constants);
    }
}

/// Declares the outer and inner strides of a tile for an atom, and `extra_constants`.
pub(crate) fn declare_tile<const N: usize>(
    kernel: &mut KernelBuilder,
    operand: usize,
    strides: [usize; 2],
    is_contiguous: [bool; 2],
    conjugate: bool,
    extra_constants: [(&'static str, usize); N],
) {
    kernel.declare_struct(["TileA", "TileB", "TileC"][operand], |tile| {
        tile.declare_constants([
            ("OUTER", strides[0]),
            ("INNER", strides[1]),
            ("OUTER_CONTIGUOUS", is_contiguous[0].into()),
            ("INNER_CONTIGUOUS", is_contiguous[1].into()),
            ("CONJUGATE", conjugate.into()),
        ]);
        tile.declare_constants(extra_constants);
    });
}
