//! Layout assignment: the order of each intermediate's axes, for the stages that write and read it.

use std::collections::HashMap;

use einsmith_ir::contraction::Contraction;
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::{FusedOp, Label, Value};
use itertools::Itertools;

use crate::tree::Labels;

/// Smaller intermediates stay in cache, where no order is much better than another.
const MIN_ELEMENTS: usize = 1 << 14;

/// The speedup that a change must promise, so that noise in the model keeps the first order.
const MIN_GAIN: f64 = 1.02;

/// How many intermediates get detailed estimates, and the minimum duration of their two stages.
const MAX_DETAILED_COUNT: usize = 6;
const MIN_DETAILED_SECONDS: f64 = 30e-6;

/// An intermediate and the value that reads it.
type Edge = (usize, usize);

/// The duration of one contraction as a kernel of its own.
pub(crate) fn estimate_contraction(
    model: &dyn CostModel,
    contraction: &Contraction,
    accuracy: Accuracy,
) -> f64 {
    model.estimate_seconds(&contraction.into(), accuracy, f64::INFINITY).unwrap_or(f64::INFINITY)
}

/// Lays out each large intermediate by heuristic estimates.
pub(crate) fn assign_layouts(tree: &mut FusedOp, model: &dyn CostModel) {
    let edges = list_large_edges(tree).collect_vec();
    optimize_orders(tree, &edges, |stage| estimate_contraction(model, &stage, Accuracy::Heuristic));
}

/// Better orders, by detailed estimates, for the costliest intermediates between unfused stages.
pub(crate) fn refine_layouts(
    tree: &FusedOp,
    is_fused: impl Fn(usize) -> bool,
    model: &dyn CostModel,
) -> Vec<(usize, Vec<Label>)> {
    let estimate = |id| estimate_contraction(model, &tree.contraction(id), Accuracy::Heuristic);
    let edges = list_large_edges(tree).filter(|&(id, reader)| !is_fused(id) && !is_fused(reader));
    let edges = edges.map(|edge| (estimate(edge.0) + estimate(edge.1), edge));
    let edges = edges.filter(|&(seconds, _)| seconds > MIN_DETAILED_SECONDS);
    let edges = edges.k_largest_by(MAX_DETAILED_COUNT, |x, y| x.0.total_cmp(&y.0));
    let edges = edges.map(|(_, edge)| edge).sorted().collect_vec();

    let (mut refined, mut estimates) = (tree.clone(), HashMap::new());
    optimize_orders(&mut refined, &edges, |stage| {
        *estimates
            .entry(stage)
            .or_insert_with_key(|stage| estimate_contraction(model, stage, Accuracy::Detailed))
    });
    let changed = tree.stage_ids().filter(|&id| refined.values[id] != tree.values[id]);
    changed.map(|id| (id, refined.values[id].labels().collect())).collect()
}

fn list_large_edges(tree: &FusedOp) -> impl Iterator<Item = Edge> {
    let list_edges =
        |reader: usize| tree.values[reader].sources.iter().map(move |&id| (id, reader));
    let edges = tree.stage_ids().flat_map(list_edges);
    edges.filter(|&(id, _)| tree.is_intermediate(id) && tree.element_count(id) >= MIN_ELEMENTS)
}

/// Coordinate descent over `edges`, from the inputs to the output and back again.
fn optimize_orders(
    tree: &mut FusedOp,
    edges: &[Edge],
    mut estimate: impl FnMut(Contraction) -> f64,
) {
    for &(id, reader) in edges.iter().chain(edges.iter().rev().skip(1)) {
        let mut best = (f64::INFINITY, Labels::new());
        for order in list_orders(tree, id, reader) {
            tree.set_order(id, &order);
            let seconds = estimate(tree.contraction(id)) + estimate(tree.contraction(reader));
            if best.1.is_empty() || seconds * MIN_GAIN < best.0 {
                best = (seconds, order);
            }
        }
        tree.set_order(id, &best.1);
    }
}

/// Distinct orders for value `id`, starting with its current one.
fn list_orders(tree: &FusedOp, id: usize, reader: usize) -> Vec<Labels> {
    let (value, result) = (&tree.values[id], &tree.values[reader]);
    let partner = result
        .sources
        .iter()
        .find(|&&other| other != id)
        .map_or(value, |&other| &tree.values[other]);
    let first = &tree.values[value.sources[0]];
    let second = value.sources.get(1).map_or(first, |&source| &tree.values[source]);

    // The value's labels by `get_group`, and within a group as they first appear in `references`.
    let sort_labels = |references: [&Value; 3], get_group: &dyn Fn(Label) -> u8| {
        let mut order: Labels = value.labels().collect();
        let find = |label| {
            references.iter().flat_map(|each| each.labels()).position(|other| other == label)
        };
        order.sort_by_cached_key(|&label| (get_group(label), find(label)));
        order
    };
    let mut orders = vec![value.labels().collect()];
    for (outer, inner) in [(first, second), (second, first)] {
        // As a matrix product writes it: batch, then one source's labels, then the other's.
        let get_group =
            |label| u8::from(!inner.has_label(label)) + 2 * u8::from(!outer.has_label(label));
        orders.push(sort_labels([outer, inner, value], &get_group));
    }
    for (parallel, reduction) in [(1, 2), (2, 1)] {
        // As a matrix product reads it: batch, then the parallel and the reduction labels.
        let get_group = |label| match (result.has_label(label), partner.has_label(label)) {
            (true, true) => 0,
            (true, false) => parallel,
            (false, _) => reduction,
        };
        orders.push(sort_labels([result, partner, value], &get_group));
        orders.push(sort_labels([partner, value, value], &get_group));
    }
    orders.into_iter().unique().collect()
}
