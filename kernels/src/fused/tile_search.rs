//! The search for a fused kernel's tile shape, with a cost model that assumes good layouts.

use einsmith_ir::fused_op::Label;
use itertools::Itertools;

use super::atom_mapping::MAX_UNTILED_EXTENT;
use super::group::FusionGroup;
use super::stage_cost::StageCost;
use super::tiling::FusedTiling;
use crate::atoms::mma::MmaKind;
use crate::cost::{ResourceUsage, convert_cycles_to_seconds, estimate_multiply_add};
use crate::schedule::search::{compute_volume_level, list_larger_sizes};
use crate::templates::direct::STAGE_BASE_REGISTERS;

const THREADS: [usize; 3] = [128, 256, 512];

/// The maximum number of accumulator registers per thread.
const MAX_ACCUMULATOR_REGISTERS: f64 = 96.0;

/// The search ends after this many consecutive iterations without improvement.
const MAX_STALLED_ITERATIONS: usize = 2;

#[derive(Clone)]
pub(super) struct TileCandidate {
    pub tile_shape: Vec<u16>,
    pub threads: usize,
    pub seconds: f64,
}

/// The time of the multiply-adds alone.
pub(super) fn estimate_math_seconds(group: &FusionGroup<'_>) -> f64 {
    let FusionGroup { op, target, .. } = *group;
    let cycles = op.stage_ids().map(|id| {
        let labels = op.union_labels(&op.values[id].sources);
        let mma_kind =
            group.get_atom_mapping(id).map_or(MmaKind::Scalar, |mapped| mapped.0.mma_kind);
        labels.map(|label| op.extents[label] as f64).product::<f64>()
            * mma_kind.estimate_cycles(op.dtype(), target)
    });
    convert_cycles_to_seconds(cycles.sum(), target)
}

/// Candidate tile shapes, best first. Each iteration tries `choices` extents along each label.
pub(super) fn rank_tile_shapes(group: &FusionGroup<'_>, choices: usize) -> Vec<TileCandidate> {
    let (parallel, reduction_labels) = group.tiled_labels.split_at(group.count_parallel_labels());
    let long =
        reduction_labels.iter().filter(|&&label| group.op.extents[label] > MAX_UNTILED_EXTENT);
    let all = parallel.iter().chain(long).copied().collect_vec();
    let label_sets = [parallel, &all].into_iter().dedup();
    let results =
        label_sets.flat_map(|tiled_labels| grow_tile_shapes(group, tiled_labels, choices));
    let results = results.sorted_by(|x, y| x.seconds.total_cmp(&y.seconds));
    // Tiles of equal volume perform similarly, and the tuner should receive different ones.
    results
        .unique_by(|results| (compute_volume_level(&results.tile_shape), results.threads))
        .collect()
}

/// The tile shapes that a greedy search visits along `tiled_labels`. Other labels are not tiled.
fn grow_tile_shapes(
    group: &FusionGroup<'_>,
    tiled_labels: &[Label],
    choices: usize,
) -> Vec<TileCandidate> {
    let (op, mut results) = (group.op, Vec::new());
    let smallest = op.extents.iter().enumerate().map(|(label, &extent)| {
        let min_value = if tiled_labels.contains(&label) { 1 } else { extent };
        u16::try_from(min_value.next_multiple_of(group.size_multiples[label])).ok()
    });
    let mut trials = Vec::from_iter(smallest.collect::<Option<Vec<u16>>>());
    let (mut min_value, mut stalled_iterations) = (f64::INFINITY, 0);
    while stalled_iterations < MAX_STALLED_ITERATIONS {
        let candidates = trials
            .iter()
            .flat_map(|tile_shape| evaluate_tile_shape(group, tile_shape))
            .collect_vec();
        let Some(best) = candidates.iter().min_by(|x, y| x.seconds.total_cmp(&y.seconds)) else {
            break;
        };
        stalled_iterations = if best.seconds < min_value { 0 } else { stalled_iterations + 1 };
        min_value = min_value.min(best.seconds);
        let larger = tiled_labels.iter().flat_map(|&label| {
            let size_multiple = group.size_multiples[label];
            let full = op.extents[label].div_ceil(size_multiple);
            let tile_shape =
                list_larger_sizes(usize::from(best.tile_shape[label]) / size_multiple, full);
            tile_shape.into_iter().take(choices).map(move |size| {
                let mut tile_shape = best.tile_shape.clone();
                tile_shape[label] =
                    u16::try_from(size.min(full) * size_multiple).unwrap_or(tile_shape[label]);
                tile_shape
            })
        });
        trials = larger.collect();
        results.extend(candidates);
    }
    results
}

/// One candidate for each thread count with which `tile_shape` fits the device.
fn evaluate_tile_shape(group: &FusionGroup<'_>, tile_shape: &[u16]) -> Vec<TileCandidate> {
    let Some(tiles) = FusedTiling::new(group, tile_shape) else { return Vec::new() };
    let op = group.op;
    let elements =
        |id| tiles.list_tile_labels(id).map(|label| tiles.size(label) as f64).product::<f64>();
    let elements = (0..op.values.len()).map(elements).collect_vec();
    let bytes = |id: usize| elements[id] * tiles.get_tile_dtype(id).bytes() as f64;
    if (0..op.values.len()).any(|id| bytes(id) > group.target.shared_bytes as f64) {
        return Vec::new();
    }
    let volumes = op.stage_ids().map(|id| tiles.labels(id).map(|l| tiles.size(l) as f64).product());
    let volumes: Vec<f64> = volumes.collect();

    let with_threads = |threads: usize| {
        let loads =
            (0..op.input_count).map(|id| Some(estimate_copy_cost(&tiles, id, bytes(id), threads)));
        let stages = op.stage_ids().zip(&volumes).map(|(id, &volume)| {
            let sources = &op.values[id].sources;
            let read = [sources.first(), sources.get(1)].map(|id| id.map(|&id| elements[id]));
            // A source is read again for each point of the loops that do not index it.
            let reuse = read.map(|elements| elements.map_or(1.0, |elements| volume / elements));
            let (accumulators, k_extent) = (elements[id], volume / elements[id]);
            let cost = match group.get_atom_mapping(id) {
                Some((instructions, _)) => {
                    instructions.estimate_heuristic_cost(group, accumulators, k_extent, threads)
                }
                None => estimate_stage_cost(group, accumulators, k_extent, reuse, threads)?,
            };
            Some(StageCost { bytes: bytes(id) as usize, ..cost })
        });
        let store = estimate_copy_cost(&tiles, op.input_count, bytes(op.output_id()), threads);
        let costs: Vec<_> = loads.chain(stages).chain([Some(store)]).collect::<Option<_>>()?;
        let seconds = tiles.estimate_seconds(threads, &costs)?;
        Some(TileCandidate { tile_shape: tile_shape.into(), threads, seconds })
    };
    THREADS.into_iter().filter_map(with_threads).collect()
}

/// A copy of a tile of `bytes`, from the input `operand` or to the output.
fn estimate_copy_cost(
    tiles: &FusedTiling<'_>,
    operand: usize,
    bytes: f64,
    threads: usize,
) -> StageCost {
    let (traffic, costs) = (&tiles.traffic[operand], tiles.group.target.costs.heuristic);
    let (lines, sectors) = (bytes / traffic.segment_bytes.min(128.0), traffic.sectors);
    let accesses = bytes / (32.0 * traffic.segment_bytes.min(12.0));
    let mut usage =
        ResourceUsage::instructions(costs.copy_instructions * accesses + threads as f64 / 2.0);
    usage.wavefronts = lines + bytes / costs.copy_wavefront_bytes;
    if operand < tiles.group.op.input_count {
        (usage.requested_lines, usage.read_sectors) = (lines, sectors);
    } else {
        (usage.written_lines, usage.written_sectors) = (lines, sectors);
        usage.partial_sectors = (2.0 * (sectors - bytes / 32.0)).clamp(0.0, sectors);
    }
    let stall_cycles = costs.copy_latency * accesses / threads as f64;
    StageCost { usage, stall_cycles, bytes: bytes as usize, ..StageCost::default() }
}

/// A stage with `accumulators` outputs of `k_extent` terms, which uses each source element `reuse`
/// times.
fn estimate_stage_cost(
    group: &FusionGroup<'_>,
    accumulators: f64,
    k_extent: f64,
    reuse: [f64; 2],
    threads: usize,
) -> Option<StageCost> {
    let accumulator = group.op.dtype().accumulator();
    let registers_per_value = (accumulator.bytes() / 4) as f64;
    let costs = group.target.costs.heuristic;
    let values_per_thread = (costs.imbalance_factor * accumulators / threads as f64).max(1.0);
    let narrow = reuse[0].min(reuse[1]).min(values_per_thread.sqrt());
    let loads = values_per_thread / narrow
        + values_per_thread / reuse[0].max(reuse[1]).min(values_per_thread / narrow);
    // If there are more threads than outputs, they split a long K.
    let slices = (threads as f64 / accumulators).min(k_extent / 8.0).clamp(1.0, 32.0);
    let (terms, warps) =
        (k_extent / slices, (accumulators * slices / values_per_thread / 32.0).ceil());

    let mut warp_usage =
        estimate_multiply_add(accumulator, group.target) * (values_per_thread * terms);
    let [per_access, per_stage, per_level] = costs.scalar_instructions;
    warp_usage.instructions +=
        per_access * (loads * terms + values_per_thread) + per_stage + per_level * slices.log2();
    let [per_load, per_store] = costs.scalar_wavefronts;
    warp_usage.wavefronts =
        registers_per_value * (per_load * loads * terms + per_store * values_per_thread);
    let stall_cycles =
        group.target.costs.kernel.barrier + (2.0 * warp_usage.instructions).max(8.0 * terms);
    let registers =
        STAGE_BASE_REGISTERS + (registers_per_value * (values_per_thread + loads)) as usize;
    let cost =
        StageCost { usage: warp_usage * warps, stall_cycles, registers, ..StageCost::default() };
    (registers_per_value * values_per_thread <= MAX_ACCUMULATOR_REGISTERS).then_some(cost)
}
