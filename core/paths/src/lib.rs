//! In which order to contract a network, and along which labels to slice it. It knows no tensor.
//!
//! [`find`] gives a [`SlicedPath`] without slices, and [`improve`] makes one cheaper within
//! [`Limits`].

mod anneal;
mod deadline;
mod graph;
mod greedy;
mod groups;
mod optimal;
mod search;
mod sliced_path;
mod slicing;
#[cfg(test)]
mod tests;
mod tree;

pub use graph::{Hypergraph, Label, MAX_WIDTH, Merge};
pub use groups::expand_groups;
pub use optimal::{MAX_OPTIMAL_INPUTS, optimal};
pub use search::{Budget, add_slices, find, improve};
pub use sliced_path::{Cost, Limits, MAX_SLICES, SlicedLabel, SlicedPath};
pub use slicing::MAX_REMAINDER_LABELS;
