//! Choosing the labels to slice: those that the large tensors contain, and most of the work as
//! well.

use fastrand::Rng;
use itertools::Itertools;

use crate::anneal::Penalty;
use crate::graph::{Hypergraph, Label, Merge};
use crate::sliced_path::{Limits, MAX_SLICES, SlicedLabel, SlicedPath};
use crate::tree::Tree;

/// The maximum number of sliced labels with a remainder. Each doubles the programs to compile.
pub const MAX_REMAINDER_LABELS: usize = 3;

/// Even a slice that repeats no work makes ops less efficient. This is the penalty for halving
/// them.
const INEFFICIENCY: f64 = 0.01;

/// A tree whose sliced labels have the extent of a block.
#[derive(Clone)]
pub(crate) struct SlicedTree<'a> {
    graph: &'a Hypergraph,
    pub tree: Tree,
}

/// A smaller block for one label, and how many times as many slices it makes.
struct SliceRefinement {
    label: Label,
    block: f64,
    factor: f64,
}

impl<'a> SlicedTree<'a> {
    pub fn new(graph: &'a Hypergraph, path: &SlicedPath) -> Self {
        let mut tree = Tree::new(graph, &path.merges);
        path.slices.iter().for_each(|slice| tree.sizes[slice.label] = slice.block as f64);
        tree.recompute_costs();
        Self { graph, tree }
    }

    /// These slices, on an order of this tree's ops.
    pub fn to_path(&self, merges: Vec<Merge>) -> SlicedPath {
        let slice = |label| SlicedLabel { label, block: self.tree.sizes[label] as usize };
        SlicedPath { merges, slices: self.sliced_labels().map(slice).collect() }
    }

    /// Whether one intermediate alone exceeds `limits`. This is much cheaper than
    /// [`SlicedPath::cost`].
    pub fn exceeds_peak(&self, limits: &Limits) -> bool {
        self.tree.intermediates().iter().any(|edge| edge.size > limits.peak)
    }

    fn sliced_labels(&self) -> impl Iterator<Item = Label> {
        self.tree.sizes.iter().zip(&self.graph.sizes).positions(|(block, extent)| block < extent)
    }

    fn block_count(&self, label: Label) -> f64 {
        (self.graph.sizes[label] / self.tree.sizes[label]).ceil()
    }

    fn slice_count(&self) -> f64 {
        self.sliced_labels().map(|label| self.block_count(label)).product()
    }

    fn set_block(&mut self, label: Label, block: f64) {
        self.tree.sizes[label] = block;
        self.tree.recompute_costs();
    }

    /// The next slice of each label that has some `weight`.
    fn list_refinements(&self, weights: &[f64]) -> impl Iterator<Item = SliceRefinement> {
        let (extents, blocks, slice_count) =
            (&self.graph.sizes, &self.tree.sizes, self.slice_count());
        let with_remainder =
            self.sliced_labels().filter(|&l| extents[l] % blocks[l] != 0.0).collect_vec();
        let labels = (0..blocks.len()).filter(|&l| weights[l] > 0.0 && blocks[l] > 1.0);
        let refinements = labels.map(move |label| {
            let allows_remainder =
                with_remainder.len() < MAX_REMAINDER_LABELS || with_remainder.contains(&label);
            let block = select_smaller_block(
                extents[label] as usize,
                blocks[label] as usize,
                allows_remainder,
            ) as f64;
            SliceRefinement {
                label,
                block,
                factor: (extents[label] / block).ceil() / self.block_count(label),
            }
        });
        refinements.filter(move |slice| slice_count * slice.factor <= MAX_SLICES)
    }

    /// For each label, the multiply-adds of the ops that contain it.
    fn compute_work_by_label(&self) -> Vec<f64> {
        let mut work = vec![0.0; self.tree.sizes.len()];
        let mut seen_at = vec![usize::MAX; work.len()];
        for (id, node) in self.tree.nodes.iter().enumerate() {
            // A label of an op is in two of its edges or in three.
            for &label in node.edges[..2].iter().flat_map(|&e| &self.tree.edges[e as usize].labels)
            {
                if std::mem::replace(&mut seen_at[label as usize], id) != id {
                    work[label as usize] += node.multiply_adds;
                }
            }
        }
        work
    }

    /// Makes the slice that frees the most memory for the work that it repeats, if there is one. It
    /// aims at the intermediates if they are `too_large`, and otherwise at the inputs and output
    /// too.
    pub fn add_slice(&mut self, too_large: bool) -> bool {
        let tree = &self.tree;
        let target_edges = if too_large { tree.intermediates() } else { &tree.edges };
        let largest = target_edges.iter().fold(1.0, |largest, edge| edge.size.max(largest));
        let mut memory = vec![0.0; tree.sizes.len()];
        for edge in target_edges {
            edge.labels.iter().for_each(|&l| memory[l as usize] += (edge.size / largest).powi(2));
        }
        let (work, all_work) = (self.compute_work_by_label(), tree.multiply_adds());
        let scored =
            self.list_refinements(&memory).map(|SliceRefinement { label, block, factor }| {
                let overhead = factor - (factor - 1.0) * work[label] / all_work;
                let freed = memory[label] * (1.0 - block / tree.sizes[label]);
                ((overhead.log2() + INEFFICIENCY * factor.log2()) / freed, label, block)
            });
        let best = scored.min_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, label, block)| self.set_block(label, block)).is_some()
    }

    /// Widens a random slice, makes the best new one, or both. That is undone if all the slices
    /// then cost more than `tolerance` times as much.
    pub fn perturb_slices(&mut self, penalty: &Penalty, tolerance: f64, rng: &mut Rng) {
        let total = |this: &Self| {
            penalty.compute_total(&this.tree) * this.slice_count().powf(1.0 + INEFFICIENCY)
        };
        let (before, blocks) = (total(self), self.tree.sizes.clone());
        let widened =
            rng.choose_multiple(self.sliced_labels(), 1).pop().filter(|_| rng.u8(..4) > 0);
        if let Some(label) = widened {
            let extent = self.graph.sizes[label];
            let doubled = 2.0 * blocks[label];
            self.set_block(label, if extent % doubled == 0.0 { doubled } else { extent });
        }

        let (tree, mut work) = (&self.tree, self.compute_work_by_label());
        // For each label: the excess of the tensors that contain it, and what halving them removes.
        let (mut excess, mut excess_reduction) = (vec![0.0; work.len()], vec![0.0; work.len()]);
        for edge in tree.intermediates() {
            let (full, half) = (penalty.excess(edge.size), penalty.excess(edge.size / 2.0));
            for &label in &edge.labels {
                work[label as usize] += penalty.per_element * edge.size;
                excess[label as usize] += full;
                excess_reduction[label as usize] += full - half;
            }
        }
        widened.inspect(|&label| excess[label] = 0.0);
        let slice_cost = penalty.compute_total(tree);
        let scored =
            self.list_refinements(&excess).map(|SliceRefinement { label, block, factor }| {
                let retained_fraction = 2.0 * block / tree.sizes[label];
                let excess_left = (excess[label] - excess_reduction[label]) * retained_fraction;
                let remaining =
                    slice_cost - work[label] * (1.0 - retained_fraction / 2.0) - excess[label]
                        + excess_left;
                (remaining * factor / slice_cost, label, block)
            });
        if let Some((..1.0, label, block)) = scored.min_by(|a, b| a.0.total_cmp(&b.0)) {
            self.set_block(label, block);
        }
        if total(self) > before * tolerance {
            self.tree.sizes = blocks;
            self.tree.recompute_costs();
        }
    }
}

/// A block of at most about half of `block`, which divides `extent` if a near one does.
fn select_smaller_block(extent: usize, block: usize, allows_remainder: bool) -> usize {
    const MAX_ATTEMPTS: usize = 4096;
    let block_count = 2 * extent.div_ceil(block);
    let by_parts = (block_count..=extent)
        .take(MAX_ATTEMPTS)
        .find(|&block_count| extent.is_multiple_of(block_count));
    let by_block = || (1..=block / 2).rev().take(MAX_ATTEMPTS).find(|&b| extent.is_multiple_of(b));
    let even = by_parts.map(|block_count| extent / block_count).or_else(by_block).unwrap_or(1);
    if even * 8 < block && allows_remainder { extent.div_ceil(block_count) } else { even }
}
