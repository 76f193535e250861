//! The path with the fewest multiply-adds, by dynamic programming over subsets of the operands.

use itertools::Itertools;

use crate::graph::{Hypergraph, Merge};

/// The maximum number of inputs for [`optimal`], which visits 3ⁿ pairs of subsets: half a million here.
pub const MAX_OPTIMAL_INPUTS: usize = 12;

/// The best way found to contract one subset of the operands.
#[derive(Clone, Copy)]
struct Best {
    /// Multiply-adds, then the elements of all intermediates to break ties.
    cost: (f64, f64),
    /// One of the two subsets that are contracted last.
    half: usize,
    /// The label groups that the subset's result contains, as bits.
    groups: u128,
    size: f64,
}

/// The cheapest path, if each element of an intermediate counts as `weight` multiply-adds.
///
/// Returns `None` if the network is too large to search.
pub fn optimal(graph: &Hypergraph, weight: f64) -> Option<Vec<Merge>> {
    let operands = graph.tensors.len();
    if operands > MAX_OPTIMAL_INPUTS {
        return None;
    }
    let groups = group_labels(graph);
    if groups.len() > u128::BITS as usize {
        return None;
    }
    let size_of = |mut bits: u128| {
        let mut size = 1.0;
        while bits != 0 {
            size *= groups[bits.trailing_zeros() as usize].1;
            bits &= bits - 1;
        }
        size
    };

    let mut best: Vec<Best> = Vec::with_capacity(1 << operands);
    for set in 0..1usize << operands {
        let crosses = |&(incident_inputs, _): &(usize, f64)| {
            incident_inputs & set != 0 && incident_inputs & !set != 0
        };
        let result_groups =
            groups.iter().positions(crosses).fold(0, |bits, group| bits | 1 << group);
        let size = size_of(result_groups);
        let mut candidate = Best { cost: (0.0, 0.0), half: 0, groups: result_groups, size };
        // Each split is visited once, as the half that lacks the lowest operand.
        let rest = set & set.wrapping_sub(1);
        let mut half = rest;
        while half != 0 {
            let (left, right) = (&best[half], &best[set ^ half]);
            let before = left.cost.0 + right.cost.0;
            if candidate.half == 0 || before + left.size.max(right.size) <= candidate.cost.0 {
                let multiply_adds = left.size * size_of(right.groups & !left.groups);
                let cost =
                    (before + multiply_adds + weight * size, left.cost.1 + right.cost.1 + size);
                if candidate.half == 0 || cost < candidate.cost {
                    (candidate.cost, candidate.half) = (cost, half);
                }
            }
            half = (half - 1) & rest;
        }
        best.push(candidate);
    }
    let mut merges = Vec::new();
    append_merges(&best, best.len() - 1, operands, &mut merges);
    Some(merges)
}

/// Labels with the same incident tensors act as one. Returns each group's incident tensors, as
/// bits, and its size.
fn group_labels(graph: &Hypergraph) -> Vec<(usize, f64)> {
    let mut incident_inputs = vec![0usize; graph.sizes.len()];
    for (operand, labels) in graph.tensors.iter().enumerate() {
        labels.iter().for_each(|&label| incident_inputs[label] |= 1 << operand);
    }
    let mut groups: Vec<(usize, f64)> = Vec::new();
    for (label, &inputs) in incident_inputs.iter().enumerate().filter(|&(_, &inputs)| inputs != 0) {
        let in_output = graph.degrees[label] > inputs.count_ones() as usize;
        let bits = inputs | usize::from(in_output) << graph.tensors.len();
        match groups.iter_mut().find(|group| group.0 == bits) {
            Some(group) => group.1 *= graph.sizes[label],
            None => groups.push((bits, graph.sizes[label])),
        }
    }
    groups
}

/// Appends the merges that make `set`, and returns the number of its result.
fn append_merges(best: &[Best], set: usize, operands: usize, merges: &mut Vec<Merge>) -> usize {
    if set.is_power_of_two() {
        return set.trailing_zeros() as usize;
    }
    let half = best[set].half;
    let merge = (
        append_merges(best, set ^ half, operands, merges),
        append_merges(best, half, operands, merges),
    );
    merges.push(merge);
    operands + merges.len() - 1
}
