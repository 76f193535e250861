//! A kernel's entry point, launch bounds and grid.

use smallvec::SmallVec;

use super::builder::KernelBuilder;
use super::header::Header;
use super::launch::{Buffer, Geometry, Launch};
use crate::target::{Architecture, BlockResources, Target};

/// Indices of blocks and K tiles are below this, so that division is 32-bit.
pub(crate) const MAX_INDEX: usize = i32::MAX as usize;

/// The parameters of a kernel's entry point and grid.
pub(crate) struct EntryPoint {
    pub family: &'static str,
    pub block: BlockResources,
    pub blocks: usize,
    pub buffers: SmallVec<Buffer, 4>,
    /// Whether it runs only if the flag in its last buffer is set.
    pub conditional: bool,
}

impl EntryPoint {
    /// Completes a kernel whose headers define `run_block`.
    pub fn finish(self, mut kernel: KernelBuilder, target: &Target) -> Option<Launch> {
        let BlockResources { threads, shared_bytes, .. } = self.block;
        let resident_blocks = self.block.count_resident_blocks(target);
        // A conditional launch usually exits at once, so its grid is small. HIP counts a grid's
        // threads in 32 bits.
        let grid = match (self.conditional, target.architecture) {
            (true, _) => target.multiprocessors * resident_blocks,
            (false, Architecture::Amd(_)) => u32::MAX as usize / threads,
            (false, Architecture::Cuda(_)) => MAX_INDEX,
        };
        let grid = self.blocks.min(grid);
        // Launch bounds limit registers to the modelled occupancy, if the grid is large enough to
        // need it.
        let required_blocks =
            if kernel.is_dynamic() { 16 } else { grid.div_ceil(target.multiprocessors) };
        let min_resident_blocks = match target.architecture {
            Architecture::Cuda(_) => resident_blocks.min(required_blocks).clamp(1, 16),
            Architecture::Amd(_) => 1,
        };
        kernel.declare_integer("blocks", self.blocks);
        kernel.declare_constants([
            ("RESIDENT_BLOCKS", min_resident_blocks),
            ("CONDITION", if self.conditional { self.buffers.len() - 1 } else { 0 }),
            ("BLOCKS_LOOP", (grid < self.blocks || self.conditional).into()),
        ]);
        kernel.include_header(Header::EntryPoint);
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        let geometry = Geometry { grid: [grid as u32, 1], threads, shared_bytes };
        kernel.finish(self.family, geometry, self.buffers)
    }
}
