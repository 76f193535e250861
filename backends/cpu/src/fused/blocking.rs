//! Choosing the cache block of fused ops, and what they cost in it.

use std::cmp::Reverse;

use einsmith_ir::fused_op::{FusedOp, Label};

use crate::memory::CACHE_LINE;
use crate::schedule::heuristic;
use crate::schedule::{CYCLES_PER_THREAD, NOMINAL_THREADS};
use crate::simd::Kernels;

/// Each label whose last chunk is short doubles the number of cache block shapes.
const MAX_REMAINDER_LABELS: usize = 2;

/// The fraction of the L2 cache for one op's tiles. The rest holds prefetched tiles.
const CACHE_FRACTION: f64 = 0.5;

/// Fusion must save this fraction of the traffic, or else enough bytes to have reached main memory.
const MIN_SAVED_FRACTION: f64 = 1.0 / 3.0;
const SUFFICIENT_SAVED_BYTES: f64 = 16e6;

/// Whether node `id` is too large to stay in cache between its ops.
pub(crate) fn exceeds_cache(tree: &FusedOp, id: usize, kernels: &Kernels) -> bool {
    compute_tile_bytes(tree, id, &tree.extents) > get_cache_capacity(kernels)
}

/// Whether the traffic that fusion saves outweighs the shorter loops of the ops.
pub(crate) fn saves_traffic(tree: &FusedOp, kernels: &Kernels) -> bool {
    let (mut intermediates, full_bytes) =
        (tree.input_count..tree.output_id(), |id| compute_tile_bytes(tree, id, &tree.extents));
    let saved = 2.0 * intermediates.clone().map(full_bytes).sum::<f64>();
    let remaining: f64 = (0..tree.input_count).chain([tree.output_id()]).map(full_bytes).sum();
    saved >= (MIN_SAVED_FRACTION * (saved + remaining)).min(SUFFICIENT_SAVED_BYTES)
        && intermediates.all(|id| exceeds_cache(tree, id, kernels))
}

/// The size of a cache block along each label of a tree. Only the output's labels are split.
pub(crate) struct CacheBlocking {
    pub sizes: Vec<usize>,
    /// A rough estimate for all cache blocks, on one core.
    pub cycles: f64,
}

impl CacheBlocking {
    /// Repeatedly splits the cheapest label, until each op's tiles fit in cache together and there
    /// are blocks for every thread. Returns `None` if that takes `limit` cycles or more.
    pub fn select_fastest(tree: &FusedOp, kernels: &Kernels, limit: f64) -> Option<Self> {
        let mut blocking = Self::new(tree, tree.extents.clone(), kernels);
        let threads = (blocking.cycles / CYCLES_PER_THREAD).min(NOMINAL_THREADS);
        loop {
            let cache_pressure =
                compute_working_set(tree, &blocking.sizes) / get_cache_capacity(kernels);
            let excess = cache_pressure.max(2.0 * threads / count_blocks(tree, &blocking.sizes));
            if excess <= 1.0 {
                return Some(blocking).filter(|blocking| blocking.cycles < limit);
            }
            let smaller =
                list_split_candidates(tree, &blocking.sizes).into_iter().filter_map(|label| {
                    let sizes = split_label(
                        tree,
                        &blocking.sizes,
                        label,
                        excess.clamp(1.3, 8.0),
                        kernels.lanes,
                    )?;
                    let shrinking = compute_working_set(tree, &blocking.sizes)
                        / compute_working_set(tree, &sizes);
                    let smaller = Self::new(tree, sizes, kernels);
                    let loss = (smaller.cycles / blocking.cycles).ln().max(0.0) + 0.01;
                    Some((loss / (shrinking.ln() + 0.01), smaller))
                });
            blocking = smaller.min_by(|a, b| a.0.total_cmp(&b.0))?.1;
            if blocking.cycles > 1.5 * limit {
                return None;
            }
        }
    }

    /// For tests: splits the output's `labels` longest labels into uneven chunks.
    pub fn forced(tree: &FusedOp, kernels: &Kernels, labels: usize) -> Self {
        let mut longest: Vec<_> = tree.values[tree.output_id()].labels().collect();
        longest.sort_by_key(|&label| Reverse(tree.extents[label]));
        let mut sizes = tree.extents.clone();
        for label in longest.into_iter().take(labels) {
            sizes[label] = (2 * sizes[label]).div_ceil(5);
        }
        Self::new(tree, sizes, kernels)
    }

    fn new(tree: &FusedOp, sizes: Vec<usize>, kernels: &Kernels) -> Self {
        let tile = tree.create_tile(&sizes);
        let in_cache = tile.stage_ids().map(|id| {
            let op = tile.contraction(id);
            heuristic::estimate_compute_cycles(&op, kernels)
                + kernels.weights.heuristic.fused_byte * op.bytes_moved()
                + kernels.weights.heuristic.fused_op
        });
        let work = tree
            .extents
            .iter()
            .zip(&sizes)
            .map(|(&full_extent, &size)| full_extent as f64 / size as f64);
        let work: f64 = work.product();

        // An input that lacks a label is fetched again for each chunk of it, unless it stays in
        // cache.
        let external_nodes = (0..tree.input_count).chain([tree.output_id()]);
        let all_bytes =
            external_nodes.clone().map(|id| compute_tile_bytes(tree, id, &tree.extents)).sum();
        let memory_cycles =
            external_nodes.filter(|&id| exceeds_cache(tree, id, kernels)).map(|id| {
                let (segment_bytes, full_bytes) =
                    (compute_segment_bytes(&tile, id), compute_tile_bytes(tree, id, &tree.extents));
                let fetched = work
                    * compute_tile_bytes(tree, id, &sizes)
                    * (1.0 + 2.0 * CACHE_LINE as f64 / segment_bytes);
                full_bytes * heuristic::cycles_per_byte(all_bytes, kernels)
                    + (fetched - full_bytes) * heuristic::cycles_per_byte(full_bytes, kernels)
            });
        Self {
            cycles: heuristic::overlap_cycles(
                work * in_cache.sum::<f64>(),
                memory_cycles.sum(),
                kernels,
            ),
            sizes,
        }
    }
}

fn get_cache_capacity(kernels: &Kernels) -> f64 {
    CACHE_FRACTION * kernels.cache_bytes as f64
}

fn count_blocks(tree: &FusedOp, sizes: &[usize]) -> f64 {
    tree.extents.iter().zip(sizes).map(|(extent, &size)| extent.div_ceil(size) as f64).product()
}

/// The size of one tile of node `id`.
fn compute_tile_bytes(tree: &FusedOp, id: usize, sizes: &[usize]) -> f64 {
    let len: f64 = tree.values[id].labels().map(|label| sizes[label] as f64).product();
    len * tree.dtype().bytes() as f64
}

/// The maximum total size of one op's tiles.
fn compute_working_set(tree: &FusedOp, sizes: &[usize]) -> f64 {
    let of_step = |id: usize| {
        tree.values[id]
            .sources
            .iter()
            .chain([&id])
            .map(|&id| compute_tile_bytes(tree, id, sizes))
            .sum::<f64>()
    };
    tree.stage_ids().map(of_step).fold(0.0, f64::max)
}

/// The length of the contiguous segments of node `id`.
fn compute_segment_bytes(tile: &FusedOp, id: usize) -> f64 {
    let mut len = 1;
    for &(label, stride) in tile.values[id].axes.iter().rev() {
        len *= if stride.unsigned_abs() == len { tile.extents[label] } else { 1 };
    }
    (len * tile.dtype().bytes()) as f64
}

/// The candidate labels to split. Among those in the most intermediates, which minimises
/// recomputation, they are the outermost in each input and in the output.
fn list_split_candidates(tree: &FusedOp, sizes: &[usize]) -> Vec<Label> {
    let count_incident_ops =
        |label| tree.stage_ids().filter(|&id| tree.values[id].has_label(label)).count();
    let mut splittable: Vec<_> =
        tree.values[tree.output_id()].labels().filter(|&l| sizes[l] > 1).collect();
    let max_value = splittable.iter().map(|&label| count_incident_ops(label)).max();
    splittable.retain(|&label| Some(count_incident_ops(label)) == max_value);
    let inputs = tree.values[..tree.input_count].iter();
    let outermost =
        inputs.filter_map(|node| node.labels().find(|label| splittable.contains(label)));
    let mut frontier = Vec::new();
    for label in splittable.iter().copied().take(2).chain(outermost) {
        frontier.extend((!frontier.contains(&label)).then_some(label));
    }
    frontier
}

/// `sizes` with one smaller by at least `factor`, in even chunks of full vectors where it can be.
fn split_label(
    tree: &FusedOp,
    sizes: &[usize],
    label: Label,
    factor: f64,
    lanes: usize,
) -> Option<Vec<usize>> {
    let (extent, max_value) =
        (tree.extents[label], ((sizes[label] as f64 / factor) as usize).max(1));
    let even = extent.div_ceil(extent.div_ceil(max_value));
    let granularity = [4 * lanes, lanes]
        .into_iter()
        .find(|granularity| max_value >= 2 * granularity || max_value % granularity == 0);
    let size = granularity.map_or(even, |granularity| {
        even.next_multiple_of(granularity).min(max_value / granularity * granularity)
    });
    let mut sizes = sizes.to_vec();
    sizes[label] = size;
    let with_remainder =
        tree.extents.iter().zip(&sizes).filter(|&(full_extent, &size)| full_extent % size != 0);
    (with_remainder.count() <= MAX_REMAINDER_LABELS).then_some(sizes)
}
