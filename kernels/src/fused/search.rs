//! The estimate and the schedule search of a fused op.

use einsmith_ir::fused_op::FusedOp;
use itertools::Itertools;

use super::anneal::anneal_schedule;
use super::group::FusionGroup;
use super::schedule::FusedSchedule;
use super::tile_search::{estimate_math_seconds, rank_tile_shapes};
use super::tiling::FusedTiling;
use crate::target::Target;

/// The number of schedules that are annealed for the cost model, and for the tuner. A kernel that
/// takes less than `SHORT_SECONDS` gets a third as many.
const MODEL_CANDIDATE_COUNT: usize = 2;

const TUNER_CANDIDATE_COUNT: usize = 6;

const SHORT_SECONDS: f64 = 8e-6;

/// A heuristic estimate for `op` as one kernel, if it fits the device and may take under
/// `max_seconds`.
pub fn estimate_fused_seconds(op: &FusedOp, max_seconds: f64, target: &Target) -> Option<f64> {
    let groups = FusionGroup::list_variants(op, target)
        .filter(|group| estimate_math_seconds(group) <= max_seconds);
    let estimates = groups.filter_map(|group| Some(rank_tile_shapes(&group, 1).first()?.seconds));
    estimates.min_by(f64::total_cmp)
}

/// Schedules for `op` as one kernel, with their modelled times, best first. If `is_for_tuner`,
/// there are more, both with and without MMA instructions.
///
/// Annealing takes up to 0.1 s per schedule.
pub fn search_fused_candidates(
    op: &FusedOp,
    is_for_tuner: bool,
    target: &Target,
) -> Vec<(FusedSchedule, f64)> {
    let groups = FusionGroup::list_variants(op, target).collect_vec();
    let tile_shapes = groups.iter().flat_map(|group| {
        let results = rank_tile_shapes(group, 3).into_iter().enumerate();
        results.map(move |(rank, results)| (is_for_tuner && rank == 0, results, group))
    });
    let tile_shapes = tile_shapes
        .sorted_by(|x, y| y.0.cmp(&x.0).then(x.1.seconds.total_cmp(&y.1.seconds)))
        .collect_vec();
    let count = if is_for_tuner { TUNER_CANDIDATE_COUNT } else { MODEL_CANDIDATE_COUNT };
    let is_short = tile_shapes.first().is_some_and(|best| best.1.seconds < SHORT_SECONDS);
    let requested_count = if is_short { count.div_ceil(3).min(groups.len()) } else { count };
    let candidates = tile_shapes.iter().take(3 * count).filter_map(|(_, results, group)| {
        let tiles = FusedTiling::new(group, &results.tile_shape)?;
        anneal_schedule(&tiles, results.threads).filter(|best| tiles.lower(&best.0).is_some())
    });
    candidates.take(requested_count).sorted_by(|x, y| x.1.total_cmp(&y.1)).collect()
}

/// The modelled time of `schedule`, which was made for `op`, if it fits the device.
pub fn estimate_fused_schedule_seconds(
    op: &FusedOp,
    schedule: &FusedSchedule,
    target: &Target,
) -> Option<f64> {
    let group = FusionGroup::new(op, schedule.matrix, target)?;
    let tiling = FusedTiling::new(&group, &schedule.tile_shape)?;
    tiling.estimate_seconds(schedule.threads.into(), &tiling.estimate_node_costs(schedule)?)
}
