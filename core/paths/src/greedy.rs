//! A first path for any number of operands: always contract the pair that frees the most memory.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Instant;

use itertools::{EitherOrBoth, Itertools};

use crate::deadline::has_expired;
use crate::graph::{Hypergraph, Label, MAX_WIDTH, Merge};

/// How many other tensors with the same label a tensor is paired with. A label that thousands of
/// tensors share would otherwise make the search quadratic.
const PARTNERS_PER_LABEL: usize = 8;

/// How much the memory that a pair frees counts against the size of its result. No single weight is
/// best for all networks, so each is tried.
const FREED_WEIGHTS: [f64; 4] = [1.0, 0.0, 0.5, 4.0];

/// The cheapest of the greedy paths that are complete by `deadline`. The first always completes.
pub(crate) fn search(graph: &Hypergraph, deadline: Option<Instant>) -> Vec<Merge> {
    let deadlines = std::iter::once(None).chain(std::iter::repeat(deadline));
    let searches = FREED_WEIGHTS.into_iter().zip(deadlines);
    let searches = searches.map_while(|(weight, deadline)| Search::run(graph, weight, deadline));
    let cheapest = searches.min_by(|x, y| x.multiply_adds.total_cmp(&y.multiply_adds));
    cheapest.map(|search| search.merges).unwrap_or_default()
}

struct Search<'a> {
    graph: &'a Hypergraph,
    freed_weight: f64,
    /// The sorted labels of each tensor that has not been contracted yet.
    tensors: Vec<Option<Vec<Label>>>,
    /// The live tensors that contain each label.
    incident_tensors: Vec<BTreeSet<usize>>,
    candidates: BinaryHeap<Reverse<(i64, Merge)>>,
    merges: Vec<Merge>,
    multiply_adds: f64,
}

impl<'a> Search<'a> {
    fn run(graph: &'a Hypergraph, freed_weight: f64, deadline: Option<Instant>) -> Option<Self> {
        let check_deadline = || (!has_expired(deadline)).then_some(());
        check_deadline()?;
        let mut search = Self {
            graph,
            freed_weight,
            tensors: Vec::new(),
            incident_tensors: vec![BTreeSet::new(); graph.sizes.len()],
            candidates: BinaryHeap::new(),
            merges: Vec::new(),
            multiply_adds: 0.0,
        };
        graph.tensors.iter().for_each(|labels| search.add(labels.clone()));
        for id in 0..graph.tensors.len() {
            check_deadline()?;
            search.queue_candidates(id);
        }
        while search.multiply_adds.is_finite()
            && let Some(Reverse((_, (left, right)))) = search.candidates.pop()
        {
            if search.tensors[left].is_some() && search.tensors[right].is_some() {
                check_deadline()?;
                let result = search.merge(left, right);
                search.queue_candidates(result);
            }
        }
        search.merge_disconnected();
        Some(search)
    }

    fn labels(&self, id: usize) -> impl Iterator<Item = Label> {
        self.tensors[id].iter().flatten().copied()
    }

    fn add(&mut self, labels: Vec<Label>) {
        for &label in &labels {
            self.incident_tensors[label].insert(self.tensors.len());
        }
        self.tensors.push(Some(labels));
    }

    /// The labels of a pair, each with whether its result must keep it.
    fn joined(&self, left: usize, right: usize) -> impl Iterator<Item = (Label, bool)> {
        self.labels(left).merge_join_by(self.labels(right), Label::cmp).map(|either| {
            let operand_count = if matches!(either, EitherOrBoth::Both(..)) { 2 } else { 1 };
            let label = either.into_left();
            (
                label,
                self.incident_tensors[label].len() > operand_count
                    || self.graph.output.binary_search(&label).is_ok(),
            )
        })
    }

    fn result_labels(&self, left: usize, right: usize) -> impl Iterator<Item = Label> {
        self.joined(left, right).filter_map(|(label, is_live)| is_live.then_some(label))
    }

    /// Queues the pairs of `id` with earlier tensors that share a label.
    fn queue_candidates(&mut self, id: usize) {
        let earlier =
            |label: Label| self.incident_tensors[label].range(..id).rev().take(PARTNERS_PER_LABEL);
        let partners = self.labels(id).flat_map(earlier).copied().sorted().dedup();
        let size = |id| self.graph.size(self.labels(id));
        let scored = partners.map(|other| {
            let freed = self.freed_weight * (size(id) + size(other));
            Reverse((
                to_sort_key(self.graph.size(self.result_labels(other, id)) - freed),
                (other, id),
            ))
        });
        let scored = scored.collect_vec();
        self.candidates.extend(scored);
    }

    fn merge(&mut self, left: usize, right: usize) -> usize {
        self.multiply_adds += self.graph.size(self.joined(left, right).map(|(label, _)| label));
        let mut result_labels = self.result_labels(left, right).collect_vec();
        // Such a path is infeasible, and only has to be completed.
        if result_labels.len() > MAX_WIDTH {
            (self.multiply_adds, result_labels) = (f64::INFINITY, Vec::new());
        }
        for id in [left, right] {
            for label in self.tensors[id].take().into_iter().flatten() {
                self.incident_tensors[label].remove(&id);
            }
        }
        self.add(result_labels);
        self.merges.push((left, right));
        self.tensors.len() - 1
    }

    /// Joins the tensors that no candidate connects, smallest first.
    fn merge_disconnected(&mut self) {
        let entry =
            |search: &Self, id| Reverse((to_sort_key(search.graph.size(search.labels(id))), id));
        let live = self.tensors.iter().positions(Option::is_some);
        let mut rest: BinaryHeap<_> = live.map(|id| entry(self, id)).collect();
        while let (Some(Reverse((_, left))), Some(Reverse((_, right)))) = (rest.pop(), rest.pop()) {
            let result = self.merge(left, right);
            rest.push(entry(self, result));
        }
    }
}

/// An integer that sorts as `value` does. NaN, from sizes that overflow, sorts last.
fn to_sort_key(value: f64) -> i64 {
    let magnitude = value.abs().to_bits() as i64;
    if value < 0.0 { -magnitude } else { magnitude }
}
