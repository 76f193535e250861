//! Expansion of path steps with any number of operands into pairwise contractions.

use std::collections::HashMap;

use itertools::Itertools;

use crate::graph::{Hypergraph, MAX_WIDTH, Merge};
use crate::search::{Budget, find};

/// The merges that contract each of `groups` sequentially, in a cheap order within the group.
///
/// Inputs are numbered first, then the result of each group. Groups are not empty, and every tensor
/// but the last is in exactly one.
pub fn expand_groups(graph: &Hypergraph, groups: &[Vec<usize>], budget: Budget) -> Vec<Merge> {
    let input_count = graph.tensors.len();
    // Each tensor's ID among the merges, and its labels.
    let mut tensors = graph.tensors.iter().cloned().enumerate().collect_vec();
    let (mut degrees, mut merges) = (graph.degrees.clone(), Vec::new());
    for group in groups {
        let operands = group.iter().map(|&tensor| std::mem::take(&mut tensors[tensor]));
        let (mut ids, inputs): (Vec<_>, Vec<_>) = operands.unzip();
        let mut output = Vec::new();
        for (count, &label) in inputs.iter().flatten().sorted().dedup_with_count() {
            degrees[label] -= count - 1;
            output.extend((degrees[label] > 1).then_some(label));
        }
        // Renumbering makes the cost of the search independent of the whole network's size.
        let labels = inputs.iter().flatten().copied().unique().collect_vec();
        let local: HashMap<_, _> = labels.iter().copied().zip(0..).collect();
        let renumber = |labels: &Vec<_>| labels.iter().map(|label| local[label]).collect_vec();
        let sizes = labels.iter().map(|&label| graph.sizes[label] as usize).collect_vec();
        let inputs = inputs.iter().map(renumber).collect_vec();
        for (left, right) in
            find(&Hypergraph::new(&inputs, &renumber(&output), &sizes), budget).merges
        {
            ids.push(input_count + merges.len());
            merges.push((ids[left], ids[right]));
        }
        // A path with a wider intermediate is rejected by its cost, so its order is irrelevant.
        output.truncate(MAX_WIDTH);
        tensors.push((ids[ids.len() - 1], output));
    }
    merges
}
