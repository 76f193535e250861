//! The tensor API of einsmith, its runtime, and the [`backend`] traits.
//!
//! An expression becomes a graph, which the compiler lowers to a program of fused ops. The runtime
//! selects an algorithm for each op, assigns the buffers, and has the backend link an executable.
//! Users depend on the `einsmith` crate.

pub mod backend;
pub mod host_memory;
#[doc(hidden)]
pub mod internal;
#[doc(hidden)]
pub mod testing;

mod api;
mod runtime;

pub use api::arrays::HostArray;
pub use api::assign::TensorMut;
pub use api::convolution::Convolution;
pub use api::expr::{Expr, einsum, matmul};
pub use api::functions::Axes;
pub use api::group::{Group, GroupPlan};
pub use api::indexing::concatenate;
pub use api::network::Network;
pub use api::options::{PathStep, PlanOptions};
pub use api::plan::Plan;
pub use api::pooling::Pooling;
pub use api::route::Route;
pub use api::tensor::{AnyTensor, Tensor};
pub use backend::MemoryUsage;
pub use einsmith_ir::layout::MAX_RANK;
pub use einsmith_ir::network::MAX_OPERANDS;
pub use einsmith_ir::{C32, C64, DType, Element, Error, Precision, Result, Scalar, with_element};
pub use runtime::device::Device;
pub use runtime::launch::Progress;
pub use runtime::postfix::MAX_OPERATIONS;
pub use runtime::profile::StepProfile;
pub use runtime::tune::Tuned;
pub use runtime::vendor::Vendor;
