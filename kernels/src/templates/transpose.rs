//! The template that permutes a tile through shared memory, so that loads and stores are coalesced.

use einsmith_ir::contraction::{A, B, C};
use smallvec::SmallVec;

use crate::atoms::copy::{SharedTile, TileCopy, select_store_copy};
use crate::codegen::entry_point::EntryPoint;
use crate::codegen::header::Header;
use crate::codegen::kernel::ShapeMode;
use crate::codegen::launch::Launch;
use crate::cost::{KernelProfile, ResourceUsage, Traffic};
use crate::problem::Problem;
use crate::target::{BlockResources, Target};
use crate::tiling::Tiling;

pub(crate) const TRANSPOSE_FAMILY: &str = "transpose";
/// The maximum tile volume of a dynamic-shape kernel.
pub(crate) const MAX_DYNAMIC_TILE_ELEMENTS: usize = 2048;

pub(crate) struct TransposeKernel<'a> {
    tiling: Tiling<'a>,
    load: TileCopy,
    store: TileCopy,
    block: BlockResources,
}

/// The tile in A's order, and its length. The stride of C's innermost axis is an odd multiple of
/// `unit`, which avoids bank conflicts on reads along that axis.
fn build_shared_tile(tiling: &Tiling<'_>, unit: usize) -> (SharedTile, usize) {
    let problem = tiling.problem;
    let is_in_tile = |axis: &&usize| tiling.tile_shape[**axis] > 1;
    let a_order = problem.orders[A].iter().filter(is_in_tile);
    let c_order = problem.orders[C].iter().filter(is_in_tile);
    let transposed_axis =
        c_order.clone().zip(a_order.clone()).find(|(c, a)| c != a).map(|pair| pair.0);
    let common = c_order.clone().zip(a_order.clone()).take_while(|(c, a)| c == a);
    let common: usize = common.map(|pair| tiling.tile_shape[*pair.0]).product();
    let unit = unit.max(1 << common.trailing_zeros());

    let broadcast = c_order.filter(|&&axis| problem.stride(axis, A) == 0);
    let max_elements =
        (tiling.shape_mode == ShapeMode::Dynamic).then_some(MAX_DYNAMIC_TILE_ELEMENTS);
    let mut tile =
        SharedTile { axes: SmallVec::new(), element_bytes: problem.element_bytes(A), max_elements };
    let mut stride = 1usize;
    for axis in a_order.chain(broadcast) {
        if Some(axis) == transposed_axis && stride >= 4 * unit {
            stride = (stride.div_ceil(unit) | 1) * unit;
        }
        tile.axes.push((*axis, stride));
        stride *= tiling.tile_shape[*axis];
    }
    (tile, stride)
}

impl<'a> TransposeKernel<'a> {
    /// Loads cover at most `max_width` elements.
    pub fn new(
        problem: &'a Problem,
        tile_shape: &[u16],
        threads: usize,
        max_width: usize,
        shape_mode: ShapeMode,
        target: &Target,
    ) -> Option<Self> {
        let tiling = Tiling::new(
            problem,
            tile_shape.iter().map(|&size| size.into()).collect(),
            1,
            shape_mode,
        )?;
        let (is_dynamic, bytes) = (shape_mode == ShapeMode::Dynamic, problem.element_bytes(A));
        let (tile, elements) = build_shared_tile(&tiling, max_width);

        let load = TileCopy::new(&tiling, A, &tile, threads, max_width, target);

        let store = select_store_copy(&tiling, &tile, threads, target);

        let elements =
            if is_dynamic { elements.max(MAX_DYNAMIC_TILE_ELEMENTS * 5 / 4) } else { elements };
        let registers = 32 + load.estimate_registers(bytes);
        let block = BlockResources { threads, registers, shared_bytes: elements * bytes };
        let is_small = load.count_iterations().max(store.count_iterations()) <= 64;
        (is_small && block.fits_target(target)).then_some(Self { tiling, load, store, block })
    }

    pub fn build_profile(&self, target: &Target) -> KernelProfile {
        let (tiling, block, bytes) =
            (&self.tiling, self.block, self.tiling.problem.element_bytes(A));
        let mut traffic = [A, B, C].map(|operand| Traffic::from_tiling(tiling, operand));
        if self.load.width * bytes < 16 {
            traffic[A].bytes *= target.costs.kernel.narrow_load_factor;
        }
        let count_nontrivial =
            |tile_counts: &[usize]| tile_counts.iter().filter(|&&count| count > 1).count();
        let mode_count =
            count_nontrivial(&tiling.tile_counts) + 2 * count_nontrivial(&tiling.tile_shape);
        let instructions_per_warp =
            20 + mode_count * if tiling.shape_mode == ShapeMode::Dynamic { 16 } else { 5 };
        let decoding =
            ResourceUsage::instructions((block.threads / 32 * instructions_per_warp) as f64);
        KernelProfile {
            block,
            tiles: tiling.tiles,
            k_tile_count: 1,
            per_block: self.store.estimate_usage(tiling, &traffic[C], bytes) + decoding,
            per_k_tile: self.load.estimate_usage(tiling, &traffic[A], bytes),
            k_tiles_in_flight: 1,
            stall_cycles: 0.0,
            prologue_sectors: 0.0,
            traffic,
        }
    }

    pub fn build_launch(&self, target: &Target) -> Option<Launch> {
        let (tiling, problem, block) = (&self.tiling, self.tiling.problem, self.block);
        let entry = EntryPoint::from_tiling(tiling, TRANSPOSE_FAMILY, block)?;
        let mut kernel = tiling.declare_types(target, false);
        tiling.declare_grid(&mut kernel, |axis| tiling.get_mode(axis));
        kernel.declare_type("Staged", problem.input_dtype());
        kernel.declare_constants([
            ("THREADS", block.threads),
            ("CONJUGATE", problem.is_conjugated(A).into()),
        ]);
        self.load.declare(&mut kernel);
        self.store.declare(&mut kernel);
        kernel.include_header(Header::TileCopy);
        kernel.include_header(Header::Transpose);
        entry.finish(kernel, target)
    }
}
