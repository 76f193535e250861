//! A network reduced to what decides the cost of a path.

use itertools::Itertools;

/// An index into [`Hypergraph::sizes`].
pub type Label = usize;

/// Two tensors to contract. Inputs are numbered first, then each result as it is made.
pub type Merge = (usize, usize);

/// No search and no slicing could make up for an intermediate with more labels than this. Following
/// a path past one would take time and memory in the square of the network's size.
pub const MAX_WIDTH: usize = 256;

/// Which tensors contain which labels.
#[derive(Clone, Debug)]
pub struct Hypergraph {
    /// The sorted labels of each input, without those that cost no pair anything: labels of extent
    /// 1, and labels that one input sums alone.
    pub tensors: Vec<Vec<Label>>,
    /// The same for the output.
    pub output: Vec<Label>,
    /// How many inputs contain each label, plus one if the output does.
    pub degrees: Vec<usize>,
    /// The extent of each label.
    pub sizes: Vec<f64>,
}

impl Hypergraph {
    /// Each label indexes `sizes`, and those of `output` are distinct and in some input.
    pub fn new(inputs: &[Vec<Label>], output: &[Label], sizes: &[usize]) -> Self {
        let distinct = |labels: &[Label]| labels.iter().copied().sorted().dedup().collect_vec();
        let mut tensors = inputs.iter().map(|labels| distinct(labels)).collect_vec();
        let mut output = distinct(output);
        let mut degrees = vec![0; sizes.len()];
        for &label in tensors.iter().flatten().chain(&output) {
            degrees[label] += 1;
        }
        for labels in tensors.iter_mut().chain([&mut output]) {
            labels.retain(|&label| degrees[label] > 1 && sizes[label] > 1);
        }
        Self { tensors, output, degrees, sizes: sizes.iter().map(|&size| size as f64).collect() }
    }

    /// The number of elements in a tensor with these labels.
    pub fn size(&self, labels: impl IntoIterator<Item = Label>) -> f64 {
        labels.into_iter().map(|label| self.sizes[label]).product()
    }

    /// The sorted labels of each input, and then of each result of `merges`, until one has more
    /// than `max_width`.
    pub fn compute_labels(&self, merges: &[Merge], max_width: usize) -> Vec<Vec<Label>> {
        let (mut tensors, mut degrees) = (self.tensors.clone(), self.degrees.clone());
        for &(left, right) in merges {
            let both = tensors[left].iter().merge(&tensors[right]).dedup_with_count();
            let result_labels = both.filter_map(|(count, &label)| {
                degrees[label] -= count - 1;
                (degrees[label] > 1).then_some(label)
            });
            match result_labels.collect_vec() {
                result_labels if result_labels.len() > max_width => break,
                result_labels => tensors.push(result_labels),
            }
        }
        tensors
    }
}
