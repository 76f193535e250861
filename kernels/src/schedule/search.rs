//! Beam search for static-shape schedules: tiles grow one axis at a time, guided by the cost model.

use std::collections::{BTreeMap, HashSet};

use einsmith_ir::contraction::{B, C, Contraction, DimensionKind};
use itertools::Itertools;
use smallvec::SmallVec;

use super::context::ScheduleContext;
use super::estimate::estimate_contraction_seconds;
use super::heuristic::{create_unit_shape, create_unsplit_schedule, select_dynamic_schedule};
use super::parameters::{Candidate, KernelTemplate};
use crate::atoms::mma::MmaKind;
use crate::codegen::kernel::ShapeMode;
use crate::problem::{PerAxis, Problem};
use crate::target::Target;
use crate::templates::tiled::TiledConfig;

const MAX_CANDIDATES: usize = 12;
const MAX_TILE_EXTENT: usize = 4096;

/// Good schedules for [`ShapeMode::Constant`], best first: at least one of each family that
/// applies.
pub fn search_candidates(contraction: &Contraction, target: &Target) -> Vec<Candidate> {
    // A wide beam gains nothing where launch overhead dominates.
    let beam_width = if estimate_contraction_seconds(contraction, target)
        < 1.5 * target.costs.kernel.launch_seconds
    {
        1
    } else {
        4
    };
    run_beam_search(contraction, beam_width, target)
}

/// The time of the best schedule at beam width 1. The search takes a few milliseconds.
pub fn estimate_searched_seconds(contraction: &Contraction, target: &Target) -> f64 {
    run_beam_search(contraction, 1, target)[0].seconds
}

fn run_beam_search(
    contraction: &Contraction,
    beam_width: usize,
    target: &Target,
) -> Vec<Candidate> {
    let mut lists = Vec::new();
    for swapped in [false, true].into_iter().take(1 + usize::from(contraction.b.is_some())) {
        let context =
            ScheduleContext::new(Problem::new(contraction, swapped), ShapeMode::Constant, target);
        for kind in list_templates(&context, swapped) {
            // One per volume, since the model's error correlates with volume more than with shape.
            let results = search_tile_shapes(&context, kind, beam_width)
                .into_iter()
                .unique_by(|x| compute_volume_level(&x.schedule.tile_shape));
            let mut list = results
                .filter(|x| context.lower(&x.schedule).is_some())
                .take(beam_width)
                .collect_vec();
            list.iter_mut().for_each(|candidate| candidate.schedule.swapped = swapped);
            lists.push(list);
        }
    }

    // Later entries of a list are penalised, so that the tuner receives different templates.
    let ranked = lists.into_iter().flat_map(|list| {
        list.into_iter().zip(0..).map(|(entry, rank)| (entry.seconds * 1.03f64.powi(rank), entry))
    });
    let mut families = HashSet::new();
    let ranked = ranked.sorted_by(|x, y| x.0.total_cmp(&y.0)).map(|(_, candidate)| candidate);
    let selected = ranked.enumerate().filter(|(rank, candidate)| {
        families.insert(candidate.schedule.kind.family()) || *rank < MAX_CANDIDATES - 2
    });
    let mut selected: Vec<_> = selected.map(|(_, candidate)| candidate).collect();
    if selected.is_empty() {
        selected.push(select_dynamic_schedule(contraction, target));
    }
    selected
}

/// The templates that are applicable to the problem.
fn list_templates(context: &ScheduleContext<'_>, swapped: bool) -> Vec<KernelTemplate> {
    let (problem, contraction) = (&context.problem, &context.problem.contraction);
    let mut kinds = Vec::new();
    if !swapped {
        let input = problem.largest_input();
        let dominant_operands = [input, C]
            .into_iter()
            .filter(|&dominant_operand| !problem.orders[dominant_operand].is_empty());
        kinds.extend(dominant_operands.pad_using(1, |_| C).map(|dominant_operand| {
            KernelTemplate::Direct { dominant_operand: dominant_operand as u8 }
        }));
    }
    if problem.is_copy() {
        let widths = [1, 16 / problem.input_dtype().bytes() as u8].into_iter().dedup();
        let configs = widths.cartesian_product([128, 256]);
        kinds.extend(
            configs.map(|(max_width, threads)| KernelTemplate::Transpose { threads, max_width }),
        );
    }
    if problem.is_binary() {
        let [m, n, k] = [DimensionKind::M, DimensionKind::N, DimensionKind::K]
            .map(|dimension| contraction.size(dimension));
        let scalar = (!swapped).then_some(MmaKind::Scalar);
        let matrix =
            MmaKind::find_for_dtype(problem.input_dtype(), context.target).filter(|&matrix| {
                match matrix {
                    MmaKind::Bf16x3 => {
                        m >= 32 && n >= 8 && k >= 4 && m >= n / 4 && !contraction.overlaps(B)
                    }
                    _ => m >= 4 && n >= 2 && k >= 2,
                }
            });
        let configs = scalar.into_iter().chain(matrix).cartesian_product([128, 256]);
        kinds.extend(configs.map(|(mma_kind, threads)| {
            KernelTemplate::Tiled(TiledConfig { mma_kind, threads, max_tile_shape: None })
        }));
    }
    kinds
}

/// Whether `size` is a candidate tile extent for an axis of `extent`.
fn is_candidate_size(size: usize, extent: usize) -> bool {
    let tile_count = extent.div_ceil(size);
    let is_balanced = |unit: usize| extent.div_ceil(tile_count).next_multiple_of(unit) == size;
    size.is_power_of_two()
        || extent.is_multiple_of(size)
        || (tile_count <= 4 && (is_balanced(1) || is_balanced(8)))
        || (size.is_multiple_of(48) && (size / 3).is_power_of_two())
}

/// Up to four candidate extents from `size` to about twice that, preferring multiples of powers of
/// two.
pub(crate) fn list_larger_sizes(size: usize, extent: usize) -> SmallVec<usize, 8> {
    let last = (2 * size + 1).min(MAX_TILE_EXTENT).min(extent.next_multiple_of(8));
    let candidates = (size + 1..=last).filter(|_| size < extent);
    let mut tile_shape: SmallVec<usize, 8> =
        candidates.filter(|&s| is_candidate_size(s, extent)).collect();
    tile_shape.sort_by_key(|&s| {
        (s != extent, std::cmp::Reverse(s.trailing_zeros().min(5)), !extent.is_multiple_of(s))
    });
    tile_shape.truncate(4);
    tile_shape
}

/// The axes that a tile already spans and, for each operand and dimension, the innermost other one.
fn list_growable_axes(
    problem: &Problem,
    covered: impl Fn(usize) -> usize,
) -> impl Iterator<Item = usize> {
    let mut is_growable: PerAxis<bool> =
        (0..problem.axes().len()).map(|axis| covered(axis) > 1).collect();
    let all = (0..problem.axes().len()).collect();
    for order in problem.orders.iter().chain([&all]) {
        let mut results = [false; 4];
        for &axis in order.iter().filter(|&&axis| covered(axis) == 1) {
            let dimension = problem.axes()[axis].kind() as usize;
            is_growable[axis] |= !std::mem::replace(&mut results[dimension], true);
        }
    }
    is_growable.into_iter().positions(|is_growable| is_growable)
}

/// The tile shapes that are larger than `tile_shape` along one axis.
fn list_successors(problem: &Problem, tile_shape: &[u16]) -> Vec<PerAxis<u16>> {
    let rank = problem.axes().len();
    let covered = |axis: usize| {
        tile_shape[axis..].iter().step_by(rank).map(|&s| usize::from(s)).product::<usize>()
    };
    let mut larger = Vec::new();
    for axis in list_growable_axes(problem, covered) {
        for slot in (axis..tile_shape.len()).step_by(rank) {
            let size = usize::from(tile_shape[slot]);
            let extent = problem.axes()[axis].extent.div_ceil(covered(axis) / size);
            larger.extend(list_larger_sizes(size, extent).into_iter().map(|size| {
                let mut tile_shape = PerAxis::from(tile_shape);
                tile_shape[slot] = size as u16;
                tile_shape
            }));
        }
    }
    larger
}

/// The volume of a tile, on a scale of one and a half for each doubling.
pub(crate) fn compute_volume_level(tile_shape: &[u16]) -> u32 {
    (1.5 * tile_shape.iter().map(|&size| f64::from(size)).product::<f64>().log2()) as u32
}

/// Schedules of one kind, best first.
///
/// Tiles are visited in order of volume, and the best `beam_width` of each volume are expanded.
/// Local search then refines the best one by shrinking one axis and growing another.
fn search_tile_shapes(
    context: &ScheduleContext<'_>,
    kind: KernelTemplate,
    beam_width: usize,
) -> Vec<Candidate> {
    let problem = &context.problem;
    let factors = if matches!(kind, KernelTemplate::Direct { .. }) { 2 } else { 1 };
    let by_time = |x: &Candidate, y: &Candidate| x.seconds.total_cmp(&y.seconds);
    let mut seen = HashSet::new();
    let mut estimate_cost = |tile_shape: PerAxis<u16>| {
        seen.insert(tile_shape.clone())
            .then(|| context.estimate_cost(create_unsplit_schedule(kind, tile_shape), true))
            .flatten()
    };

    let mut results = Vec::new();
    let mut queue = BTreeMap::from([(
        0,
        Vec::from_iter(estimate_cost(create_unit_shape(factors * problem.axes().len()))),
    )]);
    while let Some((current, mut beam_entries)) = queue.pop_first() {
        beam_entries.sort_by(by_time);
        beam_entries.truncate(beam_width);
        for tile_shape in beam_entries
            .iter()
            .flat_map(|entry| list_successors(problem, &entry.schedule.tile_shape))
        {
            let next = compute_volume_level(&tile_shape).max(current + 1);
            queue.entry(next).or_default().extend(estimate_cost(tile_shape));
        }
        results.extend(beam_entries);
    }

    for _ in 1..2 * beam_width {
        let Some(best) = results.iter().min_by(|x, y| by_time(x, y)).cloned() else { break };
        for (slot, &size) in
            best.schedule.tile_shape.iter().enumerate().filter(|(_, size)| **size > 1)
        {
            let mut smaller = best.schedule.tile_shape.clone();
            smaller[slot] = size.next_power_of_two() / 2;
            let neighbours = list_successors(problem, &smaller).into_iter().chain([smaller]);
            results.extend(
                neighbours
                    .filter_map(&mut estimate_cost)
                    .filter(|entry| entry.seconds < best.seconds),
            );
        }
        let larger = list_successors(problem, &best.schedule.tile_shape).into_iter();
        results.extend(
            larger.filter_map(&mut estimate_cost).filter(|entry| entry.seconds < best.seconds),
        );
    }

    results.sort_by(by_time);
    results
}
