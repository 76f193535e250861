//! Hoisting: the parts of a network that read only constant operands, and what remains for each run.

use std::collections::BTreeSet;

use einsmith_ir::fused_op::Label;
use einsmith_ir::network::{Network, Pairs};
use einsmith_paths::{Hypergraph, Merge};
use itertools::Itertools;

use super::pairs::{build_hypergraph, convert_to_merges, convert_to_pairs, find_path};

/// How many of the tensors that have a label are considered as partners, which bounds the time of the search.
const MAX_PARTNERS: usize = 32;

/// A part of a network, and a path for it.
pub struct Subnetwork {
    /// Its tensors.
    pub network: Network,
    /// Its order of contraction.
    pub pairs: Pairs,
    /// The operands of the full network that are its first inputs.
    pub operands: Vec<usize>,
}

/// The result of [`hoist_constants`].
pub struct HoistedNetwork {
    /// The parts whose operands are all constant.
    pub hoisted: Vec<Subnetwork>,
    /// Its inputs are the other operands in their order, and then the result of each hoisted part.
    pub remainder: Subnetwork,
}

/// Partitions `network` along `given`, a valid path, or else along one that minimises the remainder.
pub fn hoist_constants(
    network: &Network,
    is_constant: &[bool],
    given: Option<&[(usize, usize)]>,
) -> HoistedNetwork {
    let graph = build_hypergraph(network);
    let mut baseline = Forest::new(&graph, is_constant);
    let path = given.map_or_else(|| find_path(network), <[_]>::to_vec);
    convert_to_merges(&path).for_each(|merge| baseline.merge(merge));
    if given.is_some() {
        return baseline.partition(network);
    }
    // The path with the minimum total work may never bring two constants together.
    let mut constants_first = Forest::new(&graph, is_constant);
    constants_first.merge_constants();
    constants_first.merge_remainder(network);
    if constants_first.multiply_adds_per_run < baseline.multiply_adds_per_run {
        constants_first
    } else {
        baseline
    }
    .partition(network)
}

/// A path under construction. Inputs are numbered first, then each result as it is made.
struct Forest<'a> {
    graph: &'a Hypergraph,
    labels: Vec<Vec<Label>>,
    is_constant: Vec<bool>,
    /// The tensors that no merge has read yet, in all and for each label.
    live: BTreeSet<usize>,
    incident_tensors: Vec<BTreeSet<usize>>,
    is_output: Vec<bool>,
    merges: Vec<Merge>,
    multiply_adds_per_run: f64,
}

impl<'a> Forest<'a> {
    fn new(graph: &'a Hypergraph, is_constant: &[bool]) -> Self {
        let mut incident_tensors = vec![BTreeSet::new(); graph.sizes.len()];
        for (id, labels) in graph.tensors.iter().enumerate() {
            labels.iter().for_each(|&label| _ = incident_tensors[label].insert(id));
        }
        let counts = incident_tensors.iter().zip(&graph.degrees);
        Self {
            graph,
            labels: graph.tensors.clone(),
            is_constant: is_constant.into(),
            live: (0..is_constant.len()).collect(),
            is_output: counts.map(|(inputs, &all)| all > inputs.len()).collect(),
            incident_tensors,
            merges: Vec::new(),
            multiply_adds_per_run: 0.0,
        }
    }

    fn union_labels(&self, (left, right): Merge) -> impl Iterator<Item = Label> {
        self.labels[left].iter().merge(&self.labels[right]).dedup().copied()
    }

    fn list_result_labels(&self, merge @ (left, right): Merge) -> impl Iterator<Item = Label> {
        let is_needed = move |&label: &Label| {
            self.is_output[label]
                || self.incident_tensors[label].iter().any(|&id| id != left && id != right)
        };
        self.union_labels(merge).filter(is_needed)
    }

    fn merge(&mut self, merge @ (left, right): Merge) {
        let (id, result) = (self.labels.len(), self.list_result_labels(merge).collect_vec());
        let is_constant = self.is_constant[left] && self.is_constant[right];
        if !is_constant {
            self.multiply_adds_per_run += self.graph.size(self.union_labels(merge));
        }
        for source in [left, right] {
            self.live.remove(&source);
            self.labels[source]
                .iter()
                .for_each(|&label| _ = self.incident_tensors[label].remove(&source));
        }
        result.iter().for_each(|&label| _ = self.incident_tensors[label].insert(id));
        self.live.insert(id);
        self.labels.push(result);
        self.is_constant.push(is_constant);
        self.merges.push(merge);
    }

    /// Merges neighbouring constants wherever their result is no larger than the two of them.
    fn merge_constants(&mut self) {
        let mut next = 0;
        while let Some(&id) = self.live.range(next..).next() {
            next = id + 1;
            let size = |id: usize| self.graph.size(self.labels[id].iter().copied());
            let neighbours = self.labels[id]
                .iter()
                .flat_map(|&l| self.incident_tensors[l].iter().take(MAX_PARTNERS));
            let growths = neighbours
                .filter(|&&other| other != id && self.is_constant[id] && self.is_constant[other])
                .map(|&other| (id, other))
                .map(|pair| {
                    (self.graph.size(self.list_result_labels(pair)) - size(id) - size(pair.1), pair)
                });
            let best = growths.min_by(|a, b| a.0.total_cmp(&b.0));
            if let Some((_, pair)) = best.filter(|&(growth, _)| growth <= 0.0) {
                self.merge(pair);
            }
        }
    }

    fn merge_remainder(&mut self, network: &Network) {
        let mut ids = self.live.iter().copied().collect_vec();
        let inputs = ids.iter().map(|&id| self.labels[id].clone()).collect();
        let output =
            network.output.iter().copied().filter(|&l| !self.incident_tensors[l].is_empty());
        let remainder = Network { inputs, output: output.collect(), sizes: network.sizes.clone() };
        for (left, right) in convert_to_merges(&find_path(&remainder)) {
            ids.push(self.labels.len());
            self.merge((ids[left], ids[right]));
        }
    }

    /// Partitions the finished path at each merge of a constant with a variable.
    fn partition(self, network: &Network) -> HoistedNetwork {
        let operands = network.inputs.len();
        // An empty sum is zero whatever the operands hold, which a folded zero would not ensure.
        let is_hoisted = |id: usize| self.is_constant[id] && !network.has_empty_input();
        let mut root_of = (0..self.labels.len()).collect_vec();
        for (step, &(left, right)) in self.merges.iter().enumerate().rev() {
            if is_hoisted(operands + step) {
                (root_of[left], root_of[right]) =
                    (root_of[operands + step], root_of[operands + step]);
            }
        }
        let members = (0..root_of.len()).filter(|&id| self.is_constant[id]);
        let groups = members.filter(|&id| id < operands || is_hoisted(id));
        let groups = groups.into_group_map_by(|&id| root_of[id]).into_iter().sorted();

        let mut leaves = (0..operands).filter(|&id| !self.is_constant[id]).collect_vec();
        let mut inputs = leaves.iter().map(|&id| network.inputs[id].clone()).collect_vec();
        let (mut hoisted, variable_operands) = (Vec::new(), leaves.clone());
        for (root, members) in groups {
            let (operand_ids, results) =
                members.split_at(members.partition_point(|&id| id < operands));
            let part_inputs =
                operand_ids.iter().map(|&id| network.inputs[id].clone()).collect_vec();
            let is_output = |label: &Label| {
                self.labels[root].binary_search(label).is_ok()
                    || network.sizes[*label] == 0
                    || network.output.contains(label)
            };
            let output_labels =
                part_inputs.iter().flatten().copied().unique().filter(is_output).collect_vec();
            let part = Network {
                inputs: part_inputs,
                output: output_labels.clone(),
                sizes: network.sizes.clone(),
            };
            hoisted.push(Subnetwork {
                network: part,
                pairs: self.build_pairs(operand_ids, results),
                operands: operand_ids.into(),
            });
            leaves.push(root);
            inputs.push(output_labels);
        }
        let results = (operands..root_of.len()).filter(|&id| !is_hoisted(id)).collect_vec();
        let remainder =
            Network { inputs, output: network.output.clone(), sizes: network.sizes.clone() };
        let pairs = self.build_pairs(&leaves, &results);
        HoistedNetwork {
            hoisted,
            remainder: Subnetwork { network: remainder, pairs, operands: variable_operands },
        }
    }

    /// The path that makes `results` from `leaves`.
    fn build_pairs(&self, leaves: &[usize], results: &[usize]) -> Pairs {
        let number: std::collections::HashMap<_, _> =
            leaves.iter().chain(results).zip(0..).collect();
        let merges = results.iter().map(|id| self.merges[id - self.graph.tensors.len()]);
        convert_to_pairs(merges.map(|(left, right)| (number[&left], number[&right])).collect())
    }
}
