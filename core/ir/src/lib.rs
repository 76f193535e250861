//! The intermediate representation that einsmith's compiler and backends share.
//!
//! An expression becomes a [`graph::Graph`]. The compiler partitions that into
//! [`fused_op::FusedOp`]s, which are the instructions of a [`program::Program`]. Users depend on the
//! `einsmith` crate.

pub mod contraction;
pub mod convolution;
pub mod cost;
pub mod fused_op;
pub mod graph;
pub mod hazards;
pub mod layout;
pub mod liveness;
pub mod loop_nest;
pub mod network;
pub mod numerics;
pub mod program;
pub mod scalar;
pub mod workspace;

mod dtype;
mod error;
mod rounding;

pub use contraction::Precision;
pub use dtype::{C32, C64, DType, Element, Scalar};
pub use error::{Error, Result};

#[doc(hidden)]
pub use half;
