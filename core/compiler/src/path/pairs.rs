//! Paths in opt_einsum's form, and their conversion to and from merges of numbered tensors.

use std::iter::successors;

use einsmith_ir::fused_op::{FusedOp, Value};
use einsmith_ir::network::{Network, Pairs};
use einsmith_ir::{Result, fail};
use einsmith_paths::{Budget, Hypergraph, Merge, optimal};
use itertools::Itertools;

pub(super) fn build_hypergraph(network: &Network) -> Hypergraph {
    Hypergraph::new(&network.inputs, &network.output, &network.sizes)
}

/// A path in opt_einsum's form, from a search that takes time in proportion to the path's cost.
pub fn find_path(network: &Network) -> Pairs {
    match network.inputs.len() {
        operands @ ..=2 => vec![(0, 1); operands - 1],
        _ => convert_to_pairs(
            einsmith_paths::find(&build_hypergraph(network), Budget::Proportional).merges,
        ),
    }
}

/// The path that makes these merges.
pub(crate) fn convert_to_pairs(merges: Vec<Merge>) -> Pairs {
    let mut list = OperandList::new(merges.len());
    let to_positions = |(left, right): Merge| {
        let positions = (list.get_position(left.min(right)), list.get_position(left.max(right)));
        list.remove([left, right]);
        positions
    };
    merges.into_iter().map(to_positions).collect()
}

/// The tensors that a path has left, as a Fenwick tree over their numbers. A vector would take
/// time in the square of their count.
///
/// Results are appended in the order of their numbers, so those to come can be listed from the start.
pub(crate) struct OperandList(Vec<usize>);

impl OperandList {
    pub fn new(steps: usize) -> Self {
        Self((0..=2 * steps + 1).map(usize::isolate_lowest_one).collect())
    }

    fn get_position(&self, id: usize) -> usize {
        let ends = successors(Some(id), |&end| Some(end & end.checked_sub(1)?));
        ends.map(|end| self.0[end]).sum()
    }

    pub fn get_id(&self, mut position: usize) -> usize {
        let mut id = 0;
        for span in (0..=self.0.len().ilog2()).rev().map(|bit| 1 << bit) {
            if let Some(&count) = self.0.get(id + span).filter(|&&count| count <= position) {
                (id, position) = (id + span, position - count);
            }
        }
        id
    }

    pub fn remove(&mut self, ids: impl IntoIterator<Item = usize>) {
        for mut end in ids.into_iter().map(|id| id + 1) {
            while let Some(count) = self.0.get_mut(end) {
                *count -= 1;
                end += 1 << end.trailing_zeros();
            }
        }
    }
}

/// Paths for a few operands that take more multiply-adds than the fewest, to move fewer bytes.
pub(crate) fn find_low_traffic_paths(tree: &FusedOp) -> Vec<Pairs> {
    // The cost of writing and reading an element in multiply-adds, without and with tensor cores.
    const WEIGHTS: [f64; 3] = [0.0, 24.0, 256.0];
    let labels = |value: &Value| value.labels().collect_vec();
    let inputs = tree.values[..tree.input_count].iter().map(labels).collect();
    let (output, sizes) = (labels(tree.output()), tree.extents.clone());
    let graph = build_hypergraph(&Network { inputs, output, sizes });
    let paths = WEIGHTS.into_iter().filter_map(|weight| optimal(&graph, weight));
    paths.unique().skip(1).map(convert_to_pairs).collect()
}

pub(crate) fn check_path(operands: usize, path: &[(usize, usize)]) -> Result<()> {
    if path.len() + 1 != operands {
        fail!(
            Notation,
            "{operands} operands take a path of {} pairs, not {}",
            operands - 1,
            path.len()
        );
    }
    for (step, &(first, second)) in path.iter().enumerate() {
        let left = operands - step;
        if first == second || first.max(second) >= left {
            fail!(
                Notation,
                "pair {step} of the path, ({first}, {second}), is not two of the {left} tensors left"
            );
        }
    }
    Ok(())
}

/// The merges of a valid path.
pub(crate) fn convert_to_merges(path: &[(usize, usize)]) -> impl Iterator<Item = Merge> {
    let mut list = OperandList::new(path.len());
    path.iter().map(move |&(first, second)| {
        let merge = [first, second].map(|position| list.get_id(position));
        list.remove(merge);
        merge.into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use einsmith_ir::fused_op::Label;

    fn count_multiply_adds(network: &Network, path: &[(usize, usize)]) -> f64 {
        let graph = build_hypergraph(network);
        let mut tensors = graph.tensors.clone();
        let mut total = 0.0;
        for (left, right) in convert_to_merges(path) {
            let both = [left, right].map(|id| std::mem::take(&mut tensors[id])).concat();
            let both = both.into_iter().unique().collect_vec();
            total += graph.size(both.iter().copied());
            let needed = |label: &Label| {
                network.output.contains(label) || tensors.iter().any(|t| t.contains(label))
            };
            tensors.push(both.into_iter().filter(needed).collect());
        }
        total
    }

    fn generate_network(seed: u64, operands: usize, labels: usize) -> Network {
        let mut rng = fastrand::Rng::with_seed(seed);
        let inputs = (0..operands)
            .map(|_| (0..rng.usize(..4)).map(|_| rng.usize(..labels)).collect_vec())
            .collect_vec();
        let output = inputs.iter().flatten().copied().unique().filter(|_| rng.u8(..4) == 0);
        let output = output.take(4).collect_vec();
        Network { inputs, output, sizes: (0..labels).map(|_| rng.usize(1..9)).collect() }
    }

    #[test]
    fn few_operands_take_the_cheapest_of_all_paths() {
        for seed in 0..100 {
            let network = generate_network(seed, 5, 7);
            let steps = (2..=5)
                .rev()
                .map(|left| (0..left).array_combinations().map(|[i, j]| (i, j)).collect_vec());
            let costs =
                steps.multi_cartesian_product().map(|path| count_multiply_adds(&network, &path));
            assert_eq!(
                count_multiply_adds(&network, &find_path(&network)),
                costs.fold(f64::MAX, f64::min)
            );
        }
    }

    #[test]
    fn many_operands_get_a_valid_path() {
        for (seed, operands, labels) in [(0, 30, 40), (1, 300, 5), (2, 3000, 4000)] {
            let network = generate_network(seed, operands, labels);
            assert_eq!(check_path(operands, &find_path(&network)), Ok(()));
        }
    }

    #[test]
    fn a_long_chain_is_contracted_from_its_vector() {
        let mut inputs = (0..50).map(|i| vec![i, i + 1]).collect_vec();
        inputs.push(vec![50]);
        let network = Network { inputs, output: vec![0], sizes: vec![10; 51] };
        assert_eq!(count_multiply_adds(&network, &find_path(&network)), 50.0 * 100.0);
    }

    #[test]
    fn a_path_removes_its_pair_from_a_list_and_appends_the_result() {
        let mut rng = fastrand::Rng::with_seed(1);
        for operands in 1..70 {
            let (mut list, mut path, mut expected) = ((0..operands).collect_vec(), vec![], vec![]);
            for result in operands..2 * operands - 1 {
                let second = rng.usize(1..list.len());
                let first = rng.usize(..second);
                path.push((first, second));
                let right = list.remove(second);
                expected.push((list.remove(first), right));
                list.push(result);
            }
            assert_eq!(convert_to_merges(&path).collect_vec(), expected);
            assert_eq!(convert_to_pairs(expected), path);
        }
    }

    #[test]
    fn bad_paths_are_errors() {
        assert!(check_path(3, &[(0, 1)]).is_err());
        assert!(check_path(3, &[(0, 1), (0, 2)]).is_err());
        assert!(check_path(3, &[(1, 1), (0, 1)]).is_err());
    }
}
