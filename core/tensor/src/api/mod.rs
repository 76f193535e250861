//! The typed public API.

pub(crate) mod arrays;
pub(crate) mod assign;
pub(crate) mod convolution;
pub(crate) mod expr;
pub(crate) mod functions;
pub(crate) mod group;
pub(crate) mod indexing;
pub(crate) mod network;
pub(crate) mod options;
pub(crate) mod plan;
pub(crate) mod pooling;
pub(crate) mod route;
pub(crate) mod solver;
pub(crate) mod tensor;

mod constants;
mod constructors;
mod display;
mod operators;
mod transfer;
