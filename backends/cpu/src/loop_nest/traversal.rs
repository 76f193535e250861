//! The partition of a loop nest into tiles and tasks. It is independent of the thread count, and so
//! are the results.

use std::ops::Range;

use einsmith_ir::loop_nest::{Loop, LoopNest, count_points, find_varying_nodes};
use einsmith_ir::scalar::{OUTPUT, ScalarFunction, ScalarNode, ScalarOp};

use super::broadcast;
use super::tile::{IndexRange, Tile};

/// The size of an elementwise tile's intermediates. They stay in the L1 cache, and the hardware
/// prefetches the next tile before this one is complete.
const INTERMEDIATE_BYTES: usize = 8 << 10;

/// The length of a tile with no intermediates. Each new tile interrupts the memory stream.
const STREAMING_TILE_LEN: usize = 16 << 10;

/// The bytes of all nodes' values in a tile of a column reduction, of a row reduction, and of a
/// transposition. For the last two, short segments cost more than L2 cache accesses.
const COLUMN_TILE_BYTES: usize = 32 << 10;
const ROW_TILE_BYTES: usize = 128 << 10;
const TRANSPOSED_TILE_BYTES: usize = 384 << 10;

/// The L1 cache budget for the registers, if rows are read in one pass.
const ONE_PASS_BYTES: usize = 24 << 10;

/// The minimum size of the widest register, which amortises a kernel call.
const REGISTER_BYTES: usize = 4096;

/// A row with several passes is one tile if the values of all nodes fit in this many bytes.
const MAX_CACHED_ROW_BYTES: usize = 2 << 20;

/// Shorter rows are faster to transpose and reduce as columns.
const MIN_ROW_REDUCTION_LEN: usize = 32;

/// The number of columns that fills a few vectors.
const MIN_COLUMN_COUNT: usize = 64;

/// The number of rows in a transposed tile.
const TRANSPOSED_TILE_ROWS: usize = 16;

/// The preferred minimum bytes of the widest register's values in one task.
const TASK_BYTES: usize = 128 << 10;

/// The preferred minimum number of tiles in a task of a column reduction, and the maximum that any
/// task accumulates sequentially.
const MIN_TILES_PER_TASK: usize = 32;
const MAX_TILES_PER_TASK: usize = 1024;

/// Reduction loops are split until there are about this many tasks.
const TARGET_TASK_COUNT: usize = 256;

/// One axis of the tiles.
pub(super) struct TileAxis {
    loops: Vec<Loop>,
    pub points: usize,
    /// The extent of a tile along this axis.
    pub tile: usize,
}

impl TileAxis {
    fn new(loops: &[Loop], max_tile_extent: usize) -> Self {
        let points = count_points(loops);
        Self { loops: loops.into(), points, tile: points.min(max_tile_extent.max(1)) }
    }

    pub fn tile_count(&self) -> usize {
        self.points.div_ceil(self.tile)
    }

    /// The indices of the tile with this index.
    pub fn get_tile_range(&self, tile: usize) -> Range<usize> {
        tile * self.tile..self.points.min((tile + 1) * self.tile)
    }

    /// For each node, whether it varies along this axis.
    pub fn varies(&self, function: &ScalarFunction) -> Vec<bool> {
        find_varying_nodes(function, &self.loops)
    }
}

/// Whether a gather has one offset for all iterations of `loops`.
fn gathers_segments(function: &ScalarFunction, loops: &[Loop]) -> bool {
    let mut gathers = function.nodes.iter().filter(|node| matches!(node.op, ScalarOp::Gather(..)));
    gathers.any(|node| !find_varying_nodes(function, loops)[node.arguments[0]])
}

/// Whether `node` loads values that need no conversion and are contiguous in the first of `loops`.
fn is_dense_load(nest: &LoopNest, node: &ScalarNode, loops: &[Loop]) -> bool {
    let ScalarOp::Load(operand, _) = node.op else { return false };
    nest.operands[operand].dtype == Some(node.dtype)
        && loops.first().is_none_or(|each_loop| each_loop.strides[operand] == 1)
}

/// Whether node `id` is loaded as a broadcast vector, by row or by column, that is never
/// materialised.
///
/// It is not by row if some node is invariant across rows, since each tile would broadcast that
/// again.
fn is_broadcast_vector(nest: &LoopNest, id: usize, is_by_row: bool) -> bool {
    let nodes = &nest.function.nodes;
    let (ScalarOp::Load(operand, _), [first, rest @ ..]) = (nodes[id].op, &nest.parallel[..])
    else {
        return false;
    };
    let mut users = nodes.iter().filter(|node| node.arguments.contains(&id)).peekable();
    first.extent >= broadcast::get_min_row_length(is_by_row)
        && users.peek().is_some()
        && users.all(|node| broadcast::select_kernels(node, is_by_row).is_some())
        && match is_by_row {
            true => {
                first.strides[operand] == 0
                    && !find_varying_nodes(&nest.function, rest).contains(&false)
            }
            false => {
                !rest.is_empty() && rest.iter().all(|each_loop| each_loop.strides[operand] == 0)
            }
        }
}

/// The register bytes for each index, excluding the result and the operands that are read in place.
fn count_intermediate_bytes(nest: &LoopNest) -> usize {
    let is_read_in_place = |node: &ScalarNode| match node.op {
        ScalarOp::Load(operand, _) => {
            is_dense_load(nest, node, &nest.parallel)
                && nest.count_elements(operand) == nest.count_elements(OUTPUT)
        }
        _ => false,
    };
    let earlier = nest.function.nodes.iter().enumerate().rev().skip(1);
    let materialized = earlier.filter(|&(id, node)| {
        !is_read_in_place(node)
            && !is_broadcast_vector(nest, id, true)
            && !is_broadcast_vector(nest, id, false)
    });
    materialized.map(|(_, node)| node.dtype.bytes()).sum()
}

/// The register bytes for each index of a reduced row, excluding the result.
fn count_written_bytes(nest: &LoopNest) -> usize {
    let nodes = nest.function.nodes.iter().zip(find_varying_nodes(&nest.function, &nest.reduced));
    let is_written = |node: &ScalarNode| !is_dense_load(nest, node, &nest.reduced);
    let written = nodes.rev().skip(1).filter(|&(node, varies)| varies && is_written(node));
    written.map(|(node, _)| node.dtype.bytes()).sum()
}

/// A task computes one tile of the outer axis and one partition of the inner axis.
///
/// Reductions run along the inner axis. A partial tile of that axis is a prefix of a full one.
pub(super) struct TileTraversal {
    pub outer: TileAxis,
    pub inner: TileAxis,
    /// Whether the inner axis indexes a tile's columns.
    pub inner_is_columns: bool,
    /// The number of tiles in a partition of the inner axis, and the number of partitions.
    pub tiles_per_partition: usize,
    pub partition_count: usize,
}

impl TileTraversal {
    pub fn new(nest: &LoopNest) -> Self {
        let LoopNest { function, parallel, reduced, .. } = nest;
        let widest = function.nodes.iter().map(|node| node.dtype.bytes()).max().unwrap_or(4);
        let bytes_per_index = nest.sum_point_node_weights(|node| node.dtype.bytes()).max(4);
        let len = |requested: usize| {
            requested.max(REGISTER_BYTES / widest) / MIN_COLUMN_COUNT * MIN_COLUMN_COUNT
        };
        let create_axes = |len: usize,
                           columns: &[Loop],
                           max_tile_extent: usize,
                           rows: &[Loop],
                           inner_is_columns| {
            let columns = TileAxis::new(columns, max_tile_extent);
            let rows = TileAxis::new(rows, len / columns.tile);
            if inner_is_columns { (rows, columns, true) } else { (columns, rows, false) }
        };
        let extent = |loops: &[Loop]| loops.first().map_or(1, |each_loop| each_loop.extent);
        let (outer, inner, inner_is_columns) = if reduced.is_empty() {
            let (first, rest) = parallel.split_at(parallel.len().min(1));
            if let Some(transposed_loop) = nest.crossing_loop() {
                let (len, mut rest) = (len(TRANSPOSED_TILE_BYTES / bytes_per_index), rest.to_vec());
                rest[..transposed_loop].rotate_right(1);
                create_axes(len, first, len / extent(&rest).min(TRANSPOSED_TILE_ROWS), &rest, false)
            } else if gathers_segments(function, first) {
                create_axes(STREAMING_TILE_LEN, first, STREAMING_TILE_LEN, rest, true)
            } else {
                let max_len = INTERMEDIATE_BYTES.checked_div(count_intermediate_bytes(nest));
                let len = len(max_len.unwrap_or(STREAMING_TILE_LEN));
                let has_broadcast_vector =
                    (0..function.nodes.len()).any(|id| is_broadcast_vector(nest, id, true));
                create_axes(
                    len,
                    first,
                    len,
                    rest,
                    has_broadcast_vector || count_points(first) > len,
                )
            }
        } else if !nest.reduces_innermost() {
            let len = len(COLUMN_TILE_BYTES / bytes_per_index);
            create_axes(len, parallel, len, reduced, false)
        } else if extent(reduced) < MIN_ROW_REDUCTION_LEN.min(extent(parallel)) {
            let rows_per_tile = len(COLUMN_TILE_BYTES / bytes_per_index) / count_points(reduced);
            let columns = TileAxis::new(
                parallel,
                rows_per_tile.max(MIN_COLUMN_COUNT) / MIN_COLUMN_COUNT * MIN_COLUMN_COUNT,
            );
            (columns, TileAxis::new(reduced, MIN_ROW_REDUCTION_LEN), false)
        } else {
            let passes = function.count_reduction_passes() + usize::from(!nest.stores_totals());
            let fits_one_tile =
                passes > 1 && count_points(reduced) <= MAX_CACHED_ROW_BYTES / bytes_per_index;
            let max_len =
                ONE_PASS_BYTES.checked_div(count_written_bytes(nest)).filter(|_| passes == 1);
            let len = len(max_len.unwrap_or(usize::MAX).min(ROW_TILE_BYTES / bytes_per_index));
            create_axes(len, reduced, if fits_one_tile { usize::MAX } else { len }, parallel, true)
        };
        let min_tile_count = TASK_BYTES.div_ceil(outer.tile * inner.tile * widest);
        let balanced_tile_count = outer.tile_count() * inner.tile_count() / TARGET_TASK_COUNT;
        let tiles_per_partition = match (nest.reduced.is_empty(), inner_is_columns) {
            (true, _) => min_tile_count,
            (_, true) => balanced_tile_count.max(min_tile_count).min(MAX_TILES_PER_TASK),
            (_, false) => balanced_tile_count.clamp(MIN_TILES_PER_TASK, MAX_TILES_PER_TASK),
        };
        Self {
            partition_count: inner.tile_count().div_ceil(tiles_per_partition),
            tiles_per_partition,
            outer,
            inner,
            inner_is_columns,
        }
    }

    /// The rows of accumulators that a task keeps, and combines at its end. More rows fill the
    /// vectors if there are few columns, and reduce the error of long sums.
    pub fn count_accumulator_rows(&self) -> usize {
        let is_short =
            self.inner.points <= MIN_ROW_REDUCTION_LEN && self.outer.tile >= MIN_COLUMN_COUNT;
        if self.inner_is_columns || is_short { 1 } else { self.inner.tile }
    }

    /// The inner tiles of one partition.
    pub fn list_partition_tiles(&self, partition: usize) -> Range<usize> {
        partition * self.tiles_per_partition
            ..self.inner.tile_count().min((partition + 1) * self.tiles_per_partition)
    }

    pub fn create_tile(&self, outer: Range<usize>, inner: Range<usize>) -> Tile<'_> {
        let outer = IndexRange { loops: &self.outer.loops, range: outer };
        let inner = IndexRange { loops: &self.inner.loops, range: inner };
        match self.inner_is_columns {
            true => Tile { rows: outer, columns: inner },
            false => Tile { rows: inner, columns: outer },
        }
    }
}
