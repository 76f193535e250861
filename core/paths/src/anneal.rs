//! Simulated annealing by subtree pruning and regrafting.
//!
//! A rotation moves a subtree past one node. Longer moves escape the local minima of rotations, and
//! are cheap to evaluate, since only the moving subtree's labels change in the visited nodes.

use std::time::Instant;

use fastrand::Rng;

use crate::deadline::has_expired;
use crate::graph::Hypergraph;
use crate::tree::{LEAF, Tree};

/// Annealing ends at this fraction of its initial temperature, before the greedy iterations.
const FINAL_TEMPERATURE_RATIO: f64 = 0.04;

/// Some of the moving subtree's labels, by their positions in it.
type Mask = u64;

/// The cost that is added to a path for its intermediates, in multiply-adds.
#[derive(Clone, Copy)]
pub(crate) struct Penalty {
    pub per_element: f64,
    /// Each element beyond this many costs `per_excess` more.
    pub max_size: f64,
    pub per_excess: f64,
}

impl Penalty {
    pub const NONE: Self = Self { per_element: 0.0, max_size: f64::MAX, per_excess: 0.0 };

    pub fn excess(&self, size: f64) -> f64 {
        self.per_excess * (size - self.max_size).max(0.0)
    }

    fn for_size(&self, size: f64) -> f64 {
        self.per_element * size + self.excess(size)
    }

    pub fn compute_total(&self, tree: &Tree) -> f64 {
        tree.intermediates().iter().fold(tree.multiply_adds(), |sum, e| sum + self.for_size(e.size))
    }
}

/// A node that the moving subtree has passed.
#[derive(Clone, Copy)]
struct VisitedNode {
    node: u32,
    /// The edge by which the subtree left it.
    exit: u32,
    /// The subtree's labels that occur behind the exit, and beyond it.
    behind: Mask,
    ahead: Mask,
    /// What these become if the subtree is regrafted on the exit or further on.
    multiply_adds: f64,
    exit_size: f64,
    /// The cost of joining the subtree on the exit.
    join_cost: f64,
}

pub(crate) struct Annealer {
    pub rng: Rng,
    pub penalty: Penalty,
    /// The work done so far, in units of a nanosecond or two.
    pub work: u64,
    deadline: Option<Instant>,
    /// Whether more than two leaves contain each label.
    is_hyperedge: Vec<bool>,
    /// For each label, its bit if the moving subtree contains it, and zero otherwise.
    bits: Vec<Mask>,
    /// The moving subtree's labels, and their extents.
    labels: Vec<u32>,
    extents: [f64; Mask::BITS as usize],
    visited_nodes: Vec<VisitedNode>,
}

impl Annealer {
    pub fn new(graph: &Hypergraph, seed: u64, deadline: Option<Instant>) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            penalty: Penalty::NONE,
            work: 0,
            deadline,
            is_hyperedge: graph.degrees.iter().map(|&count| count > 2).collect(),
            bits: vec![0; graph.sizes.len()],
            labels: Vec::new(),
            extents: [0.0; _],
            visited_nodes: Vec::new(),
        }
    }

    /// Spends about `work` on `tree`, at descending temperatures.
    pub fn anneal_tree(&mut self, tree: &mut Tree, temperature: f64, work: u64) {
        let start = self.work;
        while let Some(progress) = self.measure_progress(start, work) {
            let fraction =
                if progress < 0.95 { FINAL_TEMPERATURE_RATIO.powf(progress) } else { 0.0 };
            self.run_iteration(tree, temperature * fraction);
        }
        tree.recompute_costs();
    }

    /// The fraction of `work` that was done since `start`, unless the work or the time is up.
    pub fn measure_progress(&self, start: u64, work: u64) -> Option<f64> {
        let has_time = !has_expired(self.deadline);
        (self.work - start < work && has_time).then(|| (self.work - start) as f64 / work as f64)
    }

    /// Samples the factor by which a move may raise the cost.
    pub fn sample_tolerance(&mut self, temperature: f64) -> f64 {
        f64::from((1.0 - self.rng.f32()).powf(-temperature as f32))
    }

    /// Proposes one move at each node. It is compared with the cost of the ops that it changes, not
    /// of the full path, so that cheap subtrees stay optimised and do not constrain the costly
    /// ones.
    pub fn run_iteration(&mut self, tree: &mut Tree, temperature: f64) {
        for node in 0..tree.nodes.len() as u32 {
            let random = self.rng.u64(..);
            let mut edges = tree.nodes[node as usize].edges;
            let length = |edge: u32| tree.edges[edge as usize].labels.len();
            edges.rotate_left((random as u16 % 3) as usize);
            // A subtree with few labels is cheaper to move, and more often fits elsewhere.
            if length(edges[1]) < length(edges[0]) {
                edges.swap(0, 1);
            }
            let is_leaf = |edge: u32| tree.edges[edge as usize].opposite_end(node) == LEAF;
            if is_leaf(edges[2]) || (random >> 16 & 1 == 1 && !is_leaf(edges[1])) {
                edges.swap(1, 2);
            }
            self.work += 30;
            if !is_leaf(edges[2]) && length(edges[0]) <= Mask::BITS as usize {
                let tolerance = self.sample_tolerance(temperature);
                self.regraft_subtree(tree, node, edges, tolerance);
            }
        }
    }

    fn compute_mask(&mut self, labels: &[u32]) -> Mask {
        self.work += labels.len() as u64 / 2;
        labels.iter().fold(0, |mask, &label| mask | self.bits[label as usize])
    }

    fn size(&self, mask: Mask) -> f64 {
        positions(mask).map(|position| self.extents[position]).product()
    }

    /// How the labels of `mask` are partitioned between two edges. Only a hyperedge can be in both.
    fn partition_mask(
        &mut self,
        tree: &Tree,
        mask: Mask,
        shared: Mask,
        edges: [u32; 2],
    ) -> [Mask; 2] {
        let [a, b] = edges.map(|edge| &tree.edges[edge as usize].labels);
        let (short, long) = if a.len() <= b.len() { (a, b) } else { (b, a) };
        let in_short = self.compute_mask(short);
        let in_long =
            if in_short & shared == 0 { mask & !in_short } else { self.compute_mask(long) };
        if a.len() <= b.len() { [in_short, in_long] } else { [in_long, in_short] }
    }

    /// Moves `subtree` from `node` along `entry`, towards a leaf with which it shares a label. It
    /// is regrafted at the last edge where the changed ops cost at most `tolerance` times as much.
    fn regraft_subtree(
        &mut self,
        tree: &mut Tree,
        node: u32,
        [subtree, back, entry]: [u32; 3],
        tolerance: f64,
    ) {
        self.labels.drain(..).for_each(|label| self.bits[label as usize] = 0);
        self.labels.extend_from_slice(&tree.edges[subtree as usize].labels);
        let (mut all, mut shared) = (0, 0);
        for (position, &label) in self.labels.iter().enumerate() {
            self.bits[label as usize] = 1 << position;
            self.extents[position] = tree.sizes[label as usize];
            all |= 1 << position;
            shared |= Mask::from(self.is_hyperedge[label as usize]) << position;
        }
        self.work += self.labels.len() as u64;
        let [mut behind, mut ahead] = self.partition_mask(tree, all, shared, [back, entry]);
        // A random label that occurs ahead, or zero if none does.
        let rotation = self.rng.u32(..self.labels.len().max(1) as u32);
        let rotated = ahead.rotate_right(rotation);
        let target = rotated.isolate_lowest_one().rotate_left(rotation);

        let subtree_size = tree.edges[subtree as usize].size;
        let (mut behind_size, mut ahead_size) = (self.size(behind), self.size(ahead));
        let (mut old, mut new) = (tree.nodes[node as usize].multiply_adds, 0.0);
        let (mut current, mut edge) = (node, entry);
        let mut stop = 0;
        self.visited_nodes.clear();
        loop {
            current = tree.edges[edge as usize].opposite_end(current);
            let Some(next) = tree.nodes.get(current as usize) else { break };
            let exits = next.other_edges(edge);
            let masks = self.partition_mask(tree, ahead, shared, exits);
            let exit_index = match masks.map(|mask| mask & target != 0) {
                [first, second] if first == second => usize::from(self.rng.bool()),
                [_, second] => usize::from(second),
            };
            let (exit, side_mask) = (exits[exit_index], masks[1 - exit_index]);
            let without_subtree = next.multiply_adds / ahead_size;
            if side_mask != 0 {
                behind_size *= self.size(side_mask & !behind);
                ahead_size /= self.size(ahead & !masks[exit_index]);
                (behind, ahead) = (behind | side_mask, masks[exit_index]);
            }
            let base_exit_size = tree.edges[exit as usize].size / ahead_size;
            let (multiply_adds, exit_size) =
                (without_subtree * behind_size, base_exit_size * behind_size);
            let join_cost = base_exit_size * subtree_size;
            self.visited_nodes.push(VisitedNode {
                node: current,
                exit,
                behind,
                ahead,
                multiply_adds,
                exit_size,
                join_cost,
            });
            old += next.multiply_adds + self.penalty.for_size(tree.edges[edge as usize].size);
            new += multiply_adds + self.penalty.for_size(exit_size);
            if new + join_cost <= old * tolerance {
                stop = self.visited_nodes.len();
            }
            // Once most of its labels occur behind, the subtree makes each further op more
            // expensive.
            if target == 0 || (behind_size >= ahead_size && new > old * tolerance) {
                break;
            }
            edge = exit;
        }
        self.work += 15 * self.visited_nodes.len() as u64;
        if stop > 0 {
            self.apply_move(tree, node, [back, entry], stop);
        }
    }

    /// Moves `node` onto the exit of the first `stop` visited nodes. Its edge `entry` moves with
    /// it.
    fn apply_move(&mut self, tree: &mut Tree, node: u32, [back, entry]: [u32; 2], stop: usize) {
        let (first, last) = (self.visited_nodes[0].node, self.visited_nodes[stop - 1]);
        let mut labels = std::mem::take(&mut tree.edges[entry as usize].labels);
        labels.clone_from(&tree.edges[last.exit as usize].labels);
        tree.edges[entry as usize].labels = labels;
        for visited in &self.visited_nodes[..stop] {
            let edge = if visited.node == last.node { entry } else { visited.exit };
            let edge = &mut tree.edges[edge as usize];
            let (lost, gained) = (visited.ahead & !visited.behind, visited.behind & !visited.ahead);
            let mut retained_count = 0;
            for index in 0..edge.labels.len() {
                let label = edge.labels[index];
                edge.labels[retained_count] = label;
                retained_count += usize::from(self.bits[label as usize] & lost == 0);
            }
            edge.labels.truncate(retained_count);
            edge.labels.extend(positions(gained).map(|position| self.labels[position]));
            edge.size = visited.exit_size;
            tree.nodes[visited.node as usize].multiply_adds = visited.multiply_adds;
            self.work += 15 + retained_count as u64;
        }
        tree.nodes[node as usize].multiply_adds = last.join_cost;
        replace(&mut tree.nodes[first as usize].edges, entry, back);
        replace(&mut tree.edges[back as usize].ends, node, first);
        replace(&mut tree.nodes[last.node as usize].edges, last.exit, entry);
        replace(&mut tree.nodes[node as usize].edges, back, last.exit);
        replace(&mut tree.edges[last.exit as usize].ends, last.node, node);
        tree.edges[entry as usize].ends = [node, last.node];
    }
}

fn replace<const N: usize>(ids: &mut [u32; N], old: u32, new: u32) {
    *ids = ids.map(|id| if id == old { new } else { id });
}

fn positions(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then_some(mask.trailing_zeros() as usize % Mask::BITS as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::greedy;
    use crate::tests::generate_graph;

    #[test]
    fn regrafting_preserves_labels_and_costs() {
        for seed in 0..50 {
            let graph = generate_graph(seed, 25, 30);
            let mut tree = Tree::new(&graph, &greedy::search(&graph, None));
            let mut annealer = Annealer::new(&graph, seed, None);
            (0..20).for_each(|_| annealer.run_iteration(&mut tree, 2.0));
            let fresh = Tree::new(&graph, &tree.merges());
            let penalty = Penalty { per_element: 100.0, ..Penalty::NONE };
            assert!(
                (penalty.compute_total(&tree) / penalty.compute_total(&fresh) - 1.0).abs() < 1e-9,
                "{seed}"
            );
        }
    }
}
