//! A path with its slices, and what they cost.

use itertools::Itertools;

use crate::graph::{Hypergraph, Label, MAX_WIDTH, Merge};

/// More slices than this could never be run.
pub const MAX_SLICES: f64 = (1u64 << 48) as f64;

/// A label that each slice takes `block` values of. Its last block may be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlicedLabel {
    /// The label.
    pub label: Label,
    /// At least 1, and below the label's extent.
    pub block: usize,
}

/// An order of contraction, which runs once for each combination of the sliced labels' blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicedPath {
    /// The ops.
    pub merges: Vec<Merge>,
    /// The sliced labels, which are distinct.
    pub slices: Vec<SlicedLabel>,
}

/// The cost of a [`SlicedPath`]. Slice-invariant ops are hoisted, and their results stay live.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// The number of slices.
    pub slice_count: f64,
    /// The multiply-adds of all slices, and of what is done once.
    pub multiply_adds: f64,
    /// The maximum total size of simultaneously live intermediates, in elements.
    pub peak: f64,
    /// The size of the largest tensor, including the inputs and the output, in elements.
    pub largest: f64,
    /// The multiply-adds that are done once.
    invariant_multiply_adds: f64,
    /// The elements of the intermediates that are written once, and by all slices.
    written: [f64; 2],
}

/// The constraints on a sliced path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// The upper bound on [`Cost::peak`].
    pub peak: f64,
    /// The upper bound on [`Cost::largest`].
    pub largest: f64,
    /// How many workers share the slices. Each needs as many as the others, or nearly.
    pub workers: usize,
}

impl Limits {
    /// No constraints.
    pub const NONE: Self = Self { peak: f64::INFINITY, largest: f64::INFINITY, workers: 1 };

    /// Whether a sliced path of this cost fits in memory.
    pub fn fits_memory(&self, cost: &Cost) -> bool {
        cost.peak <= self.peak && cost.largest <= self.largest
    }

    /// Whether it also keeps the workers busy.
    pub fn are_met(&self, cost: &Cost) -> bool {
        self.fits_memory(cost) && self.load_imbalance(cost) <= 1.07
    }

    /// The time of the busiest worker over the mean.
    fn load_imbalance(&self, cost: &Cost) -> f64 {
        let mean = cost.slice_count / self.workers as f64;
        mean.ceil() / mean
    }

    /// The time of all workers together, in multiply-adds. Each repeats what is done once.
    pub(crate) fn time(&self, cost: &Cost, per_element: f64) -> f64 {
        let sliced =
            cost.multiply_adds - cost.invariant_multiply_adds + per_element * cost.written[1];
        let invariant_multiply_adds = cost.invariant_multiply_adds + per_element * cost.written[0];
        invariant_multiply_adds * self.workers as f64 + sliced * self.load_imbalance(cost)
    }
}

impl SlicedPath {
    /// The cost of contracting `graph` along this path. Past [`MAX_WIDTH`], it is infinite.
    pub fn cost(&self, graph: &Hypergraph) -> Cost {
        let (mut blocks, mut block_counts) = (graph.sizes.clone(), vec![1.0; graph.sizes.len()]);
        for &SlicedLabel { label, block } in &self.slices {
            blocks[label] = block as f64;
            block_counts[label] = (graph.sizes[label] / blocks[label]).ceil();
        }
        let slice_count: f64 = self.slices.iter().map(|slice| block_counts[slice.label]).product();
        let labels = graph.compute_labels(&self.merges, MAX_WIDTH);
        if labels.len() < graph.tensors.len() + self.merges.len() {
            let [multiply_adds, peak, largest] = [f64::INFINITY; 3];
            return Cost { slice_count, multiply_adds, peak, largest, ..Cost::default() };
        }
        let sizes = labels.iter().map(|labels| labels.iter().map(|&label| blocks[label]).product());
        let sizes: Vec<f64> = sizes.collect();
        let is_sliced = |labels: &Vec<Label>| labels.iter().any(|&label| block_counts[label] > 1.0);
        let mut is_slice_dependent =
            labels[..graph.tensors.len()].iter().map(is_sliced).collect_vec();
        let intermediates = graph.tensors.len()..labels.len() - 1;
        let intermediate_size = |id| if intermediates.contains(&id) { sizes[id] } else { 0.0 };

        let largest = sizes.iter().copied().fold(0.0, f64::max);
        let mut cost = Cost { slice_count, largest, ..Cost::default() };
        // The live size and its peak: first for the hoisted ops, and then within a slice.
        let (mut live, mut peaks) = ([0.0; 2], [0.0f64; 2]);
        for &(left, right) in &self.merges {
            let (result, is_repeated) =
                (is_slice_dependent.len(), is_slice_dependent[left] || is_slice_dependent[right]);
            let joined = labels[left].iter().merge(&labels[right]).dedup();
            if is_repeated {
                let mean_block = |&label: &Label| graph.sizes[label] / block_counts[label];
                cost.multiply_adds += joined.map(mean_block).product::<f64>() * slice_count;
                cost.written[1] += intermediate_size(result) * slice_count;
            } else {
                cost.invariant_multiply_adds += graph.size(joined.copied());
                cost.written[0] += intermediate_size(result);
            }
            let phase = usize::from(is_repeated);
            live[phase] += intermediate_size(result);
            peaks[phase] = peaks[phase].max(live[phase]);
            let consumed =
                [left, right].into_iter().filter(|&id| is_slice_dependent[id] == is_repeated);
            live[phase] -= consumed.map(intermediate_size).sum::<f64>();
            is_slice_dependent.push(is_repeated);
        }
        cost.multiply_adds += cost.invariant_multiply_adds;
        cost.peak = peaks[0].max(live[0] + peaks[1]);
        cost
    }
}
