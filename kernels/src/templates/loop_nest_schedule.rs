//! The heuristic partition of a loop nest among threads. It assumes that the op is memory-bound.

use std::iter::repeat_n;

use einsmith_ir::contraction::MAX_ALIGNMENT;
use einsmith_ir::loop_nest::{Loop, LoopNest, count_points};
use einsmith_ir::scalar::{OUTPUT, ScalarOp};
use smallvec::SmallVec;

use crate::codegen::scalar_function::Access;
use crate::target::Target;

const THREADS: usize = 256;
const MAX_THREADS: usize = 1024;

/// The bytes in flight per thread, which are enough to hide DRAM latency.
const LOADED_BYTES: usize = 64;
const MAX_UNROLLED: usize = 8;

/// A row is split among blocks above the first number of iterations if the GPU is half idle, and
/// always above the second, where a serial sum would lose accuracy.
const MIN_SPLIT_ITERATIONS: usize = 8;
const MAX_ITERATIONS: usize = 512;

/// The threads along the innermost loop, if an input is transposed relative to the output.
const TRANSPOSED_LANES: usize = 8;

/// From this size, evenly divided tiles gain a transposed nest more than a second launch costs.
const MIN_TRANSPOSED_SPLIT_POINTS: usize = 1 << 18;

/// The prefix of a transposed nest's innermost loop to launch separately, if tiles do not divide
/// that loop. It is a multiple of the vector width, and leaves at least two iterations.
pub(super) fn find_aligned_prefix(nest: &LoopNest) -> Option<usize> {
    const ALIGNMENT: usize = 4 * TRANSPOSED_LANES;
    let is_large =
        nest.reduced.is_empty() && count_points(&nest.parallel) >= MIN_TRANSPOSED_SPLIT_POINTS;
    let extent = nest.crossing_loop().filter(|_| is_large).map(|_| nest.parallel[0].extent)?;
    (extent > 2 * ALIGNMENT && !extent.is_multiple_of(TRANSPOSED_LANES))
        .then(|| (extent - 2) / ALIGNMENT * ALIGNMENT)
}

/// A thread belongs to one row, and reduces some of its columns. An elementwise nest is one row.
/// Either rows or columns are vectors of `width` elements.
pub(super) struct LoopNestSchedule {
    pub rows: Vec<Loop>,
    pub columns: Vec<Loop>,
    /// Whether vectors and consecutive threads are mapped across rows.
    pub rows_are_inner: bool,
    pub width: usize,
    /// Each operand's stride within a vector, and the resulting access.
    pub inner_strides: SmallVec<isize, 6>,
    pub accesses: SmallVec<Access, 6>,
    pub threads: usize,
    /// The threads of a block that share a row: a power of two.
    pub lanes: usize,
    /// The columns per thread in one iteration.
    pub unrolled: usize,
    /// Whether there is one iteration, so that its elements stay in registers between passes.
    pub retains_inputs: bool,
    /// The number of blocks that share a row.
    pub splits: usize,
    pub columns_per_block: usize,
    pub registers: usize,
}

impl LoopNestSchedule {
    pub fn new(nest: &LoopNest, target: &Target) -> Self {
        let is_elementwise = nest.reduced.is_empty();
        let rows_are_inner = !is_elementwise && !nest.reduces_innermost();
        let (mut rows, mut columns) = match is_elementwise {
            true => (Vec::new(), nest.parallel.clone()),
            false => (nest.parallel.clone(), nest.reduced.clone()),
        };
        let inner = if rows_are_inner { &mut rows } else { &mut columns };
        let zeros = || SmallVec::from_iter(repeat_n(0, nest.operands.len()));
        let inner_strides = inner.first().map_or_else(zeros, |axis| axis.strides.clone());
        let (width, accesses) = select_vectorization(nest, inner.first());
        if width > 1 {
            inner[0] = split_loop(&inner[0], width)[1].clone();
        }
        if let Some(transposed_loop) = nest.crossing_loop().filter(|_| is_elementwise) {
            // A block then covers a tile that is compact in both operands.
            let lanes = (2..=TRANSPOSED_LANES).rfind(|&n| columns[0].extent.is_multiple_of(n));
            let [inner_loop, outer_loop] =
                split_loop(&columns[0], lanes.unwrap_or(columns[0].extent));
            let transposed_loop = columns.remove(transposed_loop);
            columns.splice(..1, [inner_loop, transposed_loop, outer_loop]);
        }
        [&mut rows, &mut columns]
            .into_iter()
            .for_each(|loops| loops.retain(|axis| axis.extent > 1));

        let loaded = count_loaded_bytes(nest, width, &accesses).max(1);
        let unrolled = 1 << (LOADED_BYTES / loaded).clamp(1, MAX_UNROLLED).ilog2();
        // 16-byte vectors of 16-bit values are twice as many values, once they are widened.
        let unrolled: usize = unrolled.min(32 / width);
        let mut schedule = Self {
            rows,
            columns,
            rows_are_inner,
            width,
            inner_strides,
            accesses,
            threads: THREADS,
            lanes: THREADS,
            unrolled,
            retains_inputs: true,
            splits: 1,
            columns_per_block: 0,
            registers: estimate_registers(nest, width, loaded * unrolled),
        };
        match is_elementwise {
            true => schedule.partition_elements(target),
            false => schedule.partition_rows(nest, target),
        }
        schedule
    }

    fn partition_elements(&mut self, target: &Target) {
        let (columns, block_columns) = (count_points(&self.columns), THREADS * self.unrolled);
        // A small op finishes sooner on more multiprocessors.
        self.columns_per_block =
            if columns < block_columns * target.multiprocessors { THREADS } else { block_columns };
        self.splits = columns.div_ceil(self.columns_per_block);
    }

    fn partition_rows(&mut self, nest: &LoopNest, target: &Target) {
        let (rows, columns) = (count_points(&self.rows), count_points(&self.columns));
        let single_iteration_lanes = columns.div_ceil(self.unrolled).next_power_of_two();
        let saturating_threads = target.multiprocessors * target.max_resident_threads() / 2;
        let saturating_lanes = saturating_threads.div_ceil(rows).min(columns).next_power_of_two();
        let passes = nest.function.count_reduction_passes() + usize::from(!nest.stores_totals());
        self.lanes = if self.rows_are_inner {
            let adjacent_rows = rows.next_power_of_two().min(32);
            let requested_count = if passes > 1 {
                single_iteration_lanes.max(saturating_lanes)
            } else {
                saturating_lanes
            };
            requested_count.min(THREADS / adjacent_rows)
        } else if passes > 1 && single_iteration_lanes <= MAX_THREADS && self.registers <= 64 {
            single_iteration_lanes.max(saturating_lanes.min(THREADS))
        } else {
            // Lanes of one warp reduce without a barrier.
            single_iteration_lanes.min(target.warp_size).max(saturating_lanes).min(THREADS)
        };
        self.threads = self.lanes.max(THREADS);
        let iteration_columns = self.lanes * self.unrolled;
        let iterations = columns.div_ceil(iteration_columns);
        let occupied = rows.div_ceil(self.threads / self.lanes) * self.threads;
        let is_idle = iterations > MIN_SPLIT_ITERATIONS && 2 * occupied <= saturating_threads;
        let splits =
            if is_idle { (4 * saturating_threads / occupied).min(iterations / 2) } else { 1 };
        self.columns_per_block =
            iterations.div_ceil(splits).min(MAX_ITERATIONS) * iteration_columns;
        self.splits = columns.div_ceil(self.columns_per_block);
        self.retains_inputs = iterations == 1 && passes > 1;
    }
}

/// Splits `axis` into an inner loop of `extent` and an outer loop.
fn split_loop(axis: &Loop, extent: usize) -> [Loop; 2] {
    let strides = axis.strides.iter().map(|stride| stride * extent as isize).collect();
    [Loop { extent, ..axis.clone() }, Loop { extent: axis.extent / extent, strides }]
}

/// The vector width along `inner`, and the access to each operand.
fn select_vectorization(nest: &LoopNest, inner: Option<&Loop>) -> (usize, SmallVec<Access, 6>) {
    let scalar = (1, SmallVec::from_iter(repeat_n(Access::Broadcast, nest.operands.len())));
    let Some(inner) = inner else { return scalar };
    let bytes = |operand: usize| nest.operands[operand].dtype.map(|dtype| dtype.bytes());
    let strided = (0..nest.operands.len()).filter(|&operand| inner.strides[operand] != 0);
    let width = MAX_ALIGNMENT / strided.filter_map(bytes).max().unwrap_or(MAX_ALIGNMENT);
    let access = |operand: usize| {
        let loops = nest.parallel.iter().chain(&nest.reduced);
        let mut others = loops.filter(|axis| *axis != inner);
        let is_aligned = others.all(|axis| axis.strides[operand] % width as isize == 0)
            && bytes(operand)
                .is_some_and(|bytes| nest.operands[operand].alignment >= bytes * width);
        match inner.strides[operand] {
            0 => Access::Broadcast,
            1 if is_aligned => Access::Vector,
            _ => Access::Strided,
        }
    };
    let accesses: SmallVec<_, _> = (0..nest.operands.len()).map(access).collect();
    let is_vectorizable = inner.extent.is_multiple_of(width)
        && accesses[nest.find_dominant_operand()] == Access::Vector;
    if is_vectorizable && width > 1 { (width, accesses) } else { scalar }
}

/// The bytes that a thread loads per column in the first pass.
fn count_loaded_bytes(nest: &LoopNest, width: usize, accesses: &[Access]) -> usize {
    let loads = nest.function.list_pass_nodes(0).into_iter().map(|id| nest.function.nodes[id].op);
    let bytes = loads.map(|source| match source {
        ScalarOp::Load(operand, _) | ScalarOp::Gather(operand, _) => {
            let is_broadcast =
                accesses[operand] == Access::Broadcast && matches!(source, ScalarOp::Load(..));
            let component_bytes =
                nest.operands[operand].dtype.map_or(0, |dtype| dtype.real().bytes());
            component_bytes * if is_broadcast { 1 } else { width }
        }
        _ => 0,
    });
    bytes.sum()
}

/// An estimate, which launch bounds enforce.
fn estimate_registers(nest: &LoopNest, width: usize, loaded_bytes: usize) -> usize {
    let is_long = nest.sum_point_node_weights(|_| 1) > 24 || nest.operands.len() > 5;
    let has_wide_output =
        nest.operands[OUTPUT].dtype.is_some_and(|dtype| dtype.bytes() * width > 16);
    (48 + loaded_bytes / 4 + 64 * usize::from(is_long || has_wide_output)).clamp(64, 255)
}

#[cfg(test)]
mod tests {
    use einsmith_ir::DType;
    use einsmith_ir::loop_nest::Operand;

    use super::*;

    #[test]
    fn aligned_rows_are_read_as_vectors() {
        let select_vectorization = |columns: usize, pitch: isize| {
            let inner = Loop { extent: columns, strides: SmallVec::from([1, 1, 0]) };
            let outer = Loop { extent: 5, strides: SmallVec::from([columns as isize, pitch, 1]) };
            let operands = vec![Operand { dtype: Some(DType::F16), alignment: 16 }; 3];
            let parallel = vec![inner.clone(), outer];
            let nest =
                LoopNest { function: Default::default(), operands, parallel, reduced: Vec::new() };
            let (width, accesses) = select_vectorization(&nest, Some(&inner));
            (width, accesses[1], accesses[2])
        };
        assert_eq!(select_vectorization(16, 24), (8, Access::Vector, Access::Broadcast));
        assert_eq!(select_vectorization(16, 17), (8, Access::Strided, Access::Broadcast));
        assert_eq!(select_vectorization(17, 24).0, 1);
    }
}
