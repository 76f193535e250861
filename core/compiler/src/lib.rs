//! The device-independent compiler of einsmith. Everything here is a pure function.
//!
//! A [`GraphBuilder`] checks an expression and makes its graph. [`path`] orders and slices each
//! einsum, and [`lower_graph`] fuses the graph's ops into the instructions of a program.
//! [`list_decompositions`] and [`fuse_epilogue`] give alternatives to those instructions, among which
//! the runtime selects. Users depend on the `einsmith` crate.

pub mod notation;
pub mod path;

mod arithmetic;
mod convolution;
mod decompose;
mod einsum;
mod fuse;
mod graph_builder;
mod layout;
mod lower;
mod simplify;
mod tensor_ref;
mod tree;

pub use convolution::list_convolution_products;
pub use decompose::{estimate_program_seconds, list_decompositions};
pub use einsum::LoweringContext;
pub use fuse::contractions::{FusionPlan, FusionProblem};
pub use fuse::epilogue::fuse_epilogue;
pub use graph_builder::GraphBuilder;
pub use lower::{LoweredGraph, lower_graph};
pub use simplify::find_first_occurrences;
