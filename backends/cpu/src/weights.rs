//! The constants of the cost model, in cycles of one core unless they say otherwise.
//!
//! They are fitted to the times of schedules for random contractions on one core of a Zen 5, so
//! each is only roughly what its name says. `bench/fit_costs.py` refits and rewrites these tables.

#![allow(missing_docs, reason = "one comment describes each group of related fields")]

use serde::{Deserialize, Serialize};

/// A cost for data in the last-level cache, and for data in main memory.
pub type ByLevel = [f64; 2];

/// The constants of the detailed model, which ranks the schedules of one contraction.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Weights {
    /// For each cache block, and each tile.
    pub per_block: f64,
    pub per_tile: f64,
    /// For each vector of a micro-tile that is stored, added to C, or reduced across its lanes.
    pub store: f64,
    pub add: f64,
    pub lane_reduction: f64,
    /// For each load in a K iteration, if loads are the bottleneck and if they are not.
    pub load: f64,
    pub hidden_load: f64,
    /// For each vector that is loaded or stored across two lines.
    pub split_load: f64,
    pub split_store: f64,
    /// On a matrix unit: to configure it for a cache block, and for each line that is loaded, each
    /// tile, and each vector that is stored. They are estimates from the instructions' latencies.
    pub per_matrix_block: f64,
    pub matrix_load: f64,
    pub per_matrix_tile: f64,
    pub matrix_store: f64,
    /// The minimum time of a K iteration, which is the latency of one multiply-add.
    pub latency: f64,
    /// The fraction of the threads' idle time that counts against a schedule.
    pub idle: f64,
    /// For each line of C that several threads write.
    pub contended_line: f64,

    /// For each line that the kernel takes from the L2 cache, and from beyond it.
    pub l2_line: f64,
    pub l3_line: f64,
    /// The factor on those for lines that do not follow each other.
    pub scattered: f64,
    /// The lines that stay in L1, and the usable fraction of L2.
    pub l1_lines: f64,
    pub l2_fraction: f64,
    /// Addresses this many bytes apart map to the same L2 set. A value of 1 disables the term.
    pub set_period: usize,
    /// For each line that is evicted from L2 between being written and being read.
    pub spill: f64,
    /// Between these megabytes, data goes from the last-level cache to main memory.
    pub last_level_megabytes: [f64; 2],
    /// Among this much data, an output is unlikely to stay in cache until it is read.
    pub non_temporal_megabytes: f64,
    /// For each line of C that is read again for another cache block, if C's tile is small and if
    /// large.
    pub revisit: ByLevel,

    /// For each line that the hardware fetches, and for the wait at the start of a segment.
    pub streamed_line: ByLevel,
    pub stream_start: ByLevel,
    /// For each cache block of dot products, until the ranges that its tiles go through are
    /// streaming.
    pub spread_start: ByLevel,
    /// For each line that the hardware fetches, the wait if it streams without a break, and if
    /// copies interrupt it.
    pub streamed_wait: [ByLevel; 2],
    /// For each line of an input that is read once, in long segments.
    pub long_stream_line: ByLevel,
    /// The number of lines in a segment that incurs half of that wait.
    pub start_lines: f64,
    /// The number of segments that the hardware follows at once.
    pub streams: f64,
    /// For each line and each segment that is prefetched, and to issue one prefetch.
    pub prefetched_line: ByLevel,
    pub prefetched_segment: ByLevel,
    pub prefetch: f64,
    /// The factor on lines that are written, if the hardware fetches them and if they are
    /// prefetched.
    pub writing: [f64; 2],
    /// For each line that uses non-temporal stores, the part of that in which the core waits, and
    /// for each segment that ends inside lines.
    pub non_temporal_line: f64,
    pub non_temporal_wait: f64,
    pub non_temporal_partial_line: f64,
    /// For each such line, if the kernel must fetch its table of columns meanwhile.
    pub non_temporal_table: f64,
    /// The fraction of the lesser of computing and fetching that the greater does not hide.
    pub unhidden: f64,
    /// For each line of a shared buffer, to write it, and to wait for it when it is read.
    pub shared_write: ByLevel,
    pub shared_read: ByLevel,

    /// For each move of a copy, if it is one instruction and if it is several.
    pub single_move: f64,
    pub long_move: f64,
    /// For each byte that is moved, and that is converted from or to 16 bits or checked as a pair.
    pub moved_byte: f64,
    pub converted_byte: f64,
    /// For each byte that is transposed, in vectors of 16 bytes and of a line.
    pub transposed_byte: [f64; 2],
    /// For each line that a shuffle writes, and each that it picks from.
    pub shuffled_line: f64,
    pub shuffle: f64,
    /// For each square of a transposition, and each row of squares.
    pub square: f64,
    pub square_row: f64,
    /// For each line of a copy that is too large for the L1 cache.
    pub copied_line: f64,

    /// The cost of a partial micro-tile, in full ones: a constant, and a factor on its fraction.
    pub boundary_tile: [f64; 2],
    /// For each tile of split-K partial sums: the overhead in lines, and a factor on `shared_write`.
    pub partial_tile_lines: f64,
    pub partial_write: f64,
    /// For each thread, at the barrier after packing a shared buffer.
    pub barrier: f64,

    pub heuristic: HeuristicWeights,
}

/// The constants of the heuristic model, which ranks paths, layouts and fusions.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct HeuristicWeights {
    /// For each op.
    pub per_op: f64,
    /// For each byte that is fetched or written back.
    pub memory_byte: ByLevel,
    /// The working set from which bytes come from main memory.
    pub last_level_bytes: f64,
    /// The fraction of the lesser of the compute and memory times that the greater does not hide.
    pub unhidden: f64,
    /// For each vector multiply-add: on a matrix unit, and with lanes along M or N, a batch or K.
    pub matrix_vector: f64,
    pub outer_vector: f64,
    pub batch_vector: f64,
    pub dot_vector: f64,
    /// For each element of C that is reduced across lanes.
    pub lane_reduction: f64,
    /// For each element that is broadcast to the lanes, and each contiguous segment of them.
    pub broadcast: [f64; 2],
    /// For each contiguous segment that is accessed in place.
    pub in_place_segment: f64,
    /// For each byte that is packed from long segments, and each segment.
    pub packed: [f64; 2],
    /// For each element that is packed from short segments, and each byte.
    pub gathered: [f64; 2],
    /// For each fused op in each cache block, and each byte of its tiles.
    pub fused_op: f64,
    pub fused_byte: f64,
}

const HEURISTIC_WEIGHTS: HeuristicWeights = HeuristicWeights {
    per_op: 300.0,
    memory_byte: [0.05, 0.2],
    last_level_bytes: 12e6,
    unhidden: 0.4,
    matrix_vector: 0.1,
    outer_vector: 0.55,
    batch_vector: 1.0,
    dot_vector: 1.2,
    lane_reduction: 10.0,
    broadcast: [0.3, 1.0],
    in_place_segment: 3.0,
    packed: [0.11, 2.0],
    gathered: [1.4, 0.04],
    fused_op: 600.0,
    fused_byte: 0.004,
};

pub(crate) const WEIGHTS: Weights = Weights {
    per_block: 230.0,
    per_tile: 7.9,
    store: 0.73,
    add: 0.54,
    lane_reduction: 15.0,
    load: 0.63,
    hidden_load: 0.026,
    split_load: 0.39,
    split_store: 0.89,
    per_matrix_block: 250.0,
    matrix_load: 1.0,
    per_matrix_tile: 70.0,
    matrix_store: 3.0,
    latency: 2.5,
    idle: 0.4,
    contended_line: 60.0,
    l2_line: 0.76,
    l3_line: 1.6,
    scattered: 1.1,
    l1_lines: 350.0,
    l2_fraction: 0.76,
    set_period: 1,
    spill: 2.1,
    last_level_megabytes: [8.8, 48.0],
    non_temporal_megabytes: 32.0,
    revisit: [1.1, 3.0],
    streamed_line: [1.8, 9.8],
    stream_start: [11.0, 69.0],
    spread_start: [800.0, 1000.0],
    streamed_wait: [[0.19, 4.8], [0.38, 10.0]],
    long_stream_line: [1.8, 8.0],
    start_lines: 25.0,
    streams: 10.0,
    prefetched_line: [2.6, 11.0],
    prefetched_segment: [2.3, 7.6],
    prefetch: 1.1,
    writing: [0.58, 0.68],
    non_temporal_line: 3.1,
    non_temporal_wait: 1.4,
    non_temporal_partial_line: 42.0,
    non_temporal_table: 1.5,
    unhidden: 0.077,
    shared_write: [3.7, 18.0],
    shared_read: [1.2, 6.3],
    single_move: 1.4,
    long_move: 1.6,
    moved_byte: 0.022,
    converted_byte: 0.058,
    transposed_byte: [0.088, 0.049],
    shuffled_line: 2.1,
    shuffle: 0.93,
    square: 2.0,
    square_row: 3.3,
    copied_line: 0.73,
    boundary_tile: [0.6, 0.4],
    partial_tile_lines: 20.0,
    partial_write: 3.0,
    barrier: 5000.0,
    heuristic: HEURISTIC_WEIGHTS,
};

/// For Intel's servers, whose last-level cache is far from each core. The costs that differ come
/// from a coarse search on 16 cores of a Sapphire Rapids.
pub(crate) const XEON_WEIGHTS: Weights = Weights {
    split_load: 1.17,
    split_store: 2.67,
    l3_line: 6.4,
    set_period: 64 << 10,
    spill: 6.3,
    last_level_megabytes: [3.3, 18.0],
    non_temporal_megabytes: 22.6,
    revisit: [2.2, 12.0],
    streamed_wait: [[0.269, 6.79], [0.537, 14.14]],
    ..WEIGHTS
};
