//! An elementwise op that updates each tile of a contraction's output while the tile is in cache.

use einsmith_ir::loop_nest::{Loop, LoopNest};
use einsmith_ir::program::Address;
use einsmith_ir::scalar::OUTPUT;
use einsmith_ir::{DType, Result};
use smallvec::SmallVec;

use crate::loop_nest::{Interpreter, LoopNestBindings};
use crate::op::OutputTiles;
use crate::schedule::NOMINAL_THREADS;
use crate::simd::KernelSet;

/// With fewer contiguous elements than this in a tile, a pass over the whole output is faster.
const MIN_SEGMENT_LENGTH: usize = 64;

pub(crate) struct TileEpilogue {
    /// The op on the whole output, which is dense.
    nest: LoopNest,
    /// The op on each variant of a tile, on one thread.
    interpreters: Vec<Interpreter>,
    /// The threads that the op would use by itself.
    pub thread_count: usize,
}

impl TileEpilogue {
    /// Returns `None` unless each operand is an affine function of a tile's coordinates.
    pub fn new(nest: LoopNest, tiles: &OutputTiles, kernel_set: &KernelSet) -> Option<Self> {
        // An iota has no address that a tile's origin could be added to.
        nest.operands.iter().try_for_each(|operand| operand.dtype.map(drop))?;
        let axes = tiles.axes.iter().map(|&(extent, stride)| {
            let contains_axis = |along: &&Loop| {
                let step = along.strides[OUTPUT];
                stride % step == 0
                    && (step * along.extent as isize) % (stride * extent as isize) == 0
            };
            let along = nest.parallel.iter().find(contains_axis)?;
            Some(along.strides.iter().map(|each| each * (stride / along.strides[OUTPUT])).collect())
        });
        let strides: Vec<SmallVec<isize, 6>> = axes.collect::<Option<_>>()?;
        let create_interpreter = |nest: &LoopNest| {
            Interpreter::new(nest, kernel_set.level, kernel_set.get(DType::F32).clone())
        };
        let interpreters = tiles.variant_extents.iter().map(|extents| {
            let loops = extents.iter().zip(&strides).filter(|(extent, _)| **extent > 1);
            let mut tile = LoopNest {
                parallel: loops
                    .map(|(&extent, strides)| Loop { extent, strides: strides.clone() })
                    .collect(),
                ..nest.clone()
            };
            tile.normalise();
            create_interpreter(&tile).into_single_threaded()
        });
        Some(Self {
            interpreters: interpreters.collect(),
            thread_count: create_interpreter(&nest).thread_count(),
            nest,
        })
    }

    /// Whether the tiles have long rows, and are enough for the threads that the op would use.
    pub fn is_profitable(&self, tiles: &OutputTiles) -> bool {
        let mut axes: SmallVec<_, 8> = tiles.axes.iter().zip(&tiles.variant_extents[0]).collect();
        axes.sort_by_key(|((_, stride), _)| *stride);
        let extend_segment = |length: usize, (&(_, stride), &extent): (&(usize, isize), &usize)| {
            if stride as usize == length { length * extent } else { length }
        };
        let segment_length = axes.into_iter().fold(1, extend_segment);
        (segment_length >= MIN_SEGMENT_LENGTH || tiles.count == 1)
            && tiles.count >= self.thread_count.min(NOMINAL_THREADS as usize)
    }

    /// Updates the tile of this `variant` that starts at address `tile` of the `output`.
    ///
    /// # Safety
    /// `inputs` are valid for the whole op. The tile is initialised, and the caller has exclusive
    /// access to it.
    pub unsafe fn apply(
        &self,
        variant: usize,
        [output, tile]: [Address; 2],
        inputs: &[Address],
        scalars: &[u64],
    ) -> Result<()> {
        let get_element_bytes =
            |operand: usize| self.nest.operands[operand].dtype.map_or(1, DType::bytes);
        let offset = (tile - output) / get_element_bytes(OUTPUT);
        let mut operands: SmallVec<Address, 8> =
            [output].into_iter().chain(inputs.iter().copied()).collect();
        for along in &self.nest.parallel {
            let index = offset / along.strides[OUTPUT] as usize % along.extent;
            for (operand, (address, stride)) in operands.iter_mut().zip(&along.strides).enumerate()
            {
                *address = address
                    .wrapping_add_signed(stride * (index * get_element_bytes(operand)) as isize);
            }
        }
        // SAFETY: the addresses are those of the tile's origin, and an elementwise op needs no workspace.
        unsafe {
            self.interpreters[variant].run(&LoopNestBindings {
                operands: &operands,
                scalars,
                workspace: 0,
            })
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.interpreters.iter().map(|each| size_of::<Interpreter>() + each.heap_bytes()).sum()
    }
}
