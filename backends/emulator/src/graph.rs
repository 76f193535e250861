//! Graphs, run one node at a time in any order that their edges allow.

use einsmith_core::{Error, Result};
use einsmith_gpu::{Driver, Graph, Node};

use crate::runtime::Function;

pub(crate) struct EmulatedGraph {
    nodes: Vec<Node<Function>>,
    rng: fastrand::Rng,
}

impl EmulatedGraph {
    pub fn new(nodes: Vec<Node<Function>>) -> Result<Self> {
        let is_valid = |(index, node): (usize, &Node<Function>)| {
            node.dependencies.iter().chain([&index]).is_sorted_by(|a, b| a < b)
        };
        match nodes.iter().enumerate().all(is_valid) {
            true => Ok(Self { nodes, rng: fastrand::Rng::with_seed(0) }),
            false => Err(Error::Device("a graph's edge is repeated or out of order".into())),
        }
    }
}

impl<D: Driver<Function = Function>> Graph<D> for EmulatedGraph {
    unsafe fn update(&mut self, _: &D, node: usize, arguments: &[u8]) -> Result<()> {
        self.nodes[node].arguments.copy_from_slice(arguments);
        Ok(())
    }

    unsafe fn launch(&mut self, driver: &D) -> Result<()> {
        // Visits nodes in random order, and runs each after its dependencies.
        let mut stack: Vec<_> = (0..self.nodes.len()).collect();
        self.rng.shuffle(&mut stack);
        let mut done = vec![false; self.nodes.len()];
        while let Some(&index) = stack.last() {
            let Node { function, geometry, arguments, dependencies } = &self.nodes[index];
            if let Some(&earlier) = dependencies.iter().find(|&&earlier| !done[earlier]) {
                stack.push(earlier);
                continue;
            }
            stack.pop();
            if !std::mem::replace(&mut done[index], true) {
                // SAFETY: the caller guarantees the validity of every node.
                unsafe { driver.launch(function, *geometry, arguments)? };
            }
        }
        Ok(())
    }
}
