//! A path as an unrooted tree, whose leaves are the inputs and the output.
//!
//! A node is an op, and an edge is a tensor: it contains the labels that occur on both of its
//! sides. No cost depends on which leaf is the output, so one kind of move serves in every
//! direction.

use itertools::Itertools;

use crate::graph::{Hypergraph, Merge};

/// The end of an edge at a leaf. The first edges are those of the inputs, and the last the
/// output's.
pub(crate) const LEAF: u32 = u32::MAX;

#[derive(Clone)]
pub(crate) struct Edge {
    /// In no order.
    pub labels: Vec<u32>,
    pub size: f64,
    pub ends: [u32; 2],
}

impl Edge {
    pub fn opposite_end(&self, node: u32) -> u32 {
        self.ends[0] ^ self.ends[1] ^ node
    }
}

#[derive(Clone, Copy)]
pub(crate) struct InternalNode {
    pub edges: [u32; 3],
    pub multiply_adds: f64,
}

impl InternalNode {
    /// The two edges besides `edge`.
    pub fn other_edges(&self, edge: u32) -> [u32; 2] {
        let [a, b, c] = self.edges;
        [if a == edge { c } else { a }, if b == edge { c } else { b }]
    }
}

#[derive(Clone)]
pub(crate) struct Tree {
    pub edges: Vec<Edge>,
    pub nodes: Vec<InternalNode>,
    /// The extent of each label, within a slice if it is sliced.
    pub sizes: Vec<f64>,
}

impl Tree {
    /// `merges` is a full path of at least one op.
    pub fn new(graph: &Hypergraph, merges: &[Merge]) -> Self {
        let edges = graph.compute_labels(merges, usize::MAX).into_iter().map(|labels| Edge {
            labels: labels.into_iter().map(|label| label as u32).collect(),
            size: 0.0,
            ends: [LEAF; 2],
        });
        let mut tree = Self { edges: edges.collect(), nodes: vec![], sizes: graph.sizes.clone() };
        for (op, &(left, right)) in merges.iter().enumerate() {
            let edges = [left, right, graph.tensors.len() + op];
            for (edge, end) in edges.into_iter().zip([1, 1, 0]) {
                tree.edges[edge].ends[end] = op as u32;
            }
            tree.nodes
                .push(InternalNode { edges: edges.map(|edge| edge as u32), multiply_adds: 0.0 });
        }
        tree.recompute_costs();
        tree
    }

    pub fn inputs(&self) -> usize {
        self.nodes.len() + 1
    }

    pub fn intermediates(&self) -> &[Edge] {
        &self.edges[self.inputs()..self.edges.len() - 1]
    }

    /// The size of the largest intermediate.
    pub fn largest(&self) -> f64 {
        self.intermediates().iter().fold(1.0, |largest, edge| edge.size.max(largest))
    }

    /// Recomputes every size and cost from the labels. Moves only scale them, so rounding errors
    /// accumulate.
    pub fn recompute_costs(&mut self) {
        for edge in &mut self.edges {
            edge.size = edge.labels.iter().map(|&label| self.sizes[label as usize]).product();
        }
        let mut seen_at = vec![LEAF; self.sizes.len()];
        for (id, node) in (0..).zip(&mut self.nodes) {
            let [first, second, _] = node.edges.map(|edge| &self.edges[edge as usize]);
            first.labels.iter().for_each(|&label| seen_at[label as usize] = id);
            let further = second.labels.iter().filter(|&&label| seen_at[label as usize] != id);
            node.multiply_adds =
                further.fold(first.size, |size, &label| size * self.sizes[label as usize]);
        }
    }

    pub fn multiply_adds(&self) -> f64 {
        self.nodes.iter().map(|node| node.multiply_adds).sum()
    }

    /// Each computed edge with the two that it is made from, every one before those.
    fn list_ops_from_output(&self) -> Vec<(usize, [usize; 2])> {
        let mut ops = Vec::with_capacity(self.nodes.len());
        let mut stack = vec![(self.edges.len() as u32 - 1, LEAF)];
        while let Some((edge, reader)) = stack.pop() {
            let writer = self.edges[edge as usize].opposite_end(reader);
            if let Some(node) = self.nodes.get(writer as usize) {
                let sources = node.other_edges(edge);
                ops.push((edge as usize, sources.map(|source| source as usize)));
                stack.extend(sources.map(|source| (source, writer)));
            }
        }
        ops
    }

    /// The ops, depth first, with the subtree first that leaves the lower peak of memory.
    pub fn merges(&self) -> Vec<Merge> {
        let inputs = self.inputs();
        // How far the peak memory of an edge's subtree exceeds the size of its result.
        let mut excess = vec![0.0; self.edges.len()];
        let mut sources = vec![[0; 2]; self.edges.len()];
        let intermediate_size =
            |edge: usize| if edge < inputs { 0.0 } else { self.edges[edge].size };
        for (edge, [a, b]) in self.list_ops_from_output().into_iter().rev() {
            let [first, second] = if excess[a] >= excess[b] { [a, b] } else { [b, a] };
            let during_second =
                intermediate_size(second) + f64::max(excess[second], intermediate_size(edge));
            excess[edge] = intermediate_size(first) + during_second.max(excess[first])
                - intermediate_size(edge);
            sources[edge] = [first, second];
        }

        let (mut order, mut stack) = (Vec::new(), vec![self.edges.len() - 1]);
        while let Some(edge) = stack.pop() {
            order.push(edge);
            stack.extend(sources[edge].into_iter().filter(|&source| source >= inputs));
        }
        let mut number = (0..self.edges.len()).collect_vec();
        let merges = (inputs..).zip(order.into_iter().rev()).map(|(result, edge)| {
            number[edge] = result;
            (number[sources[edge][0]], number[sources[edge][1]])
        });
        merges.collect()
    }
}
