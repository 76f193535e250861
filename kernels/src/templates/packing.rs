//! The kernel that packs tiles of B as bf16 components, for bf16x3 emulation.

use einsmith_ir::contraction::{B, C, DimensionKind};

use crate::atoms::mma::{MmaKind, TiledMma};
use crate::atoms::shared_layout::ModeGrouping;
use crate::codegen::entry_point::{EntryPoint, MAX_INDEX};
use crate::codegen::header::Header;
use crate::codegen::launch::{Buffer, Launch};
use crate::layout::{Layout, Mode};
use crate::problem::PerAxis;
use crate::target::{BlockResources, Target};
use crate::tiling::Tiling;

const THREADS: usize = 256;

/// One packed tile for each tile of B, padded with zeros, in the order in which a block reads them.
pub(crate) struct PackedTiles {
    pub buffer: Buffer,
    pub bytes: usize,
    /// The stride between packed tiles along each axis, in elements.
    strides: PerAxis<isize>,
    /// The axes that index the packed tiles, innermost first.
    axes: PerAxis<usize>,
}

impl PackedTiles {
    /// Each atom has three components of 8 × 16 (N × K) bf16 values.
    pub fn compute_tile_bytes(tiled_mma: &TiledMma) -> usize {
        3 * 8 * 16 * 2 * tiled_mma.repeats[2] * tiled_mma.repeats[3]
    }

    pub fn new(tiling: &Tiling<'_>, tiled_mma: &TiledMma, buffer: Buffer) -> Option<Self> {
        let problem = tiling.problem;
        let dimensions = [DimensionKind::K, DimensionKind::N, DimensionKind::Batch];
        let axes: PerAxis<usize> =
            dimensions.iter().flat_map(|&dimension| problem.axes_of(dimension)).collect();
        let mut strides: PerAxis<isize> = problem.axes().iter().map(|_| 0).collect();
        let mut bytes = Self::compute_tile_bytes(tiled_mma);
        for &axis in &axes {
            strides[axis] = (bytes / problem.input_dtype().bytes()) as isize;
            bytes = bytes.checked_mul(tiling.tile_counts[axis])?;
        }
        Some(Self { buffer, bytes, strides, axes })
    }

    pub fn needs_64_bit_offsets(&self) -> bool {
        self.bytes >= 1 << 32
    }

    /// The mode of the tiles along `axis`, with the packed stride in place of that of `operand`.
    pub fn get_packed_mode(&self, tiling: &Tiling<'_>, axis: usize, operand: usize) -> Mode {
        let mut mode = tiling.get_mode(axis);
        mode.stride.offsets[operand] = self.strides[axis];
        mode
    }

    /// The launch that packs B, and clears the fallback flag in the problem's last buffer.
    pub fn build_launch(
        &self,
        tiling: &Tiling<'_>,
        mode_grouping: &ModeGrouping,
        tiled_mma: &TiledMma,
        target: &Target,
    ) -> Option<Launch> {
        let mut problem = tiling.problem.clone();
        problem.buffers[C] = self.buffer;
        let tile_layout: Layout =
            self.axes.iter().map(|&axis| self.get_packed_mode(tiling, axis, C)).collect();
        let blocks = Some(tile_layout.len()).filter(|&blocks| blocks < MAX_INDEX)?;

        let mut kernel = tiling.declare_types(target, self.needs_64_bit_offsets());
        kernel.declare_layout("tile", &tile_layout);
        for dimension in [DimensionKind::N, DimensionKind::K] {
            mode_grouping.declare(&mut kernel, tiling, dimension);
        }
        kernel.declare_constants([
            ("THREADS", THREADS),
            ("COLUMNS", tiled_mma.get_padded_shape()[DimensionKind::N as usize]),
            ("CHUNKS", 2 * tiled_mma.repeats[DimensionKind::K as usize]),
            ("CONJUGATE", problem.is_conjugated(B).into()),
        ]);
        kernel.include_header(Header::Bf16x3);
        kernel.include_header(Header::Bf16x3Pack);
        let block = BlockResources { threads: THREADS, registers: 48, shared_bytes: 0 };
        let family = MmaKind::Bf16x3.family();
        EntryPoint { family, block, blocks, buffers: problem.buffers, conditional: false }
            .finish(kernel, target)
    }
}
