//! einsmith's backend for any GPU. A vendor supplies a [`Driver`], and [`Gpu`] does the rest.
//!
//! Each op gets an algorithm: a generated kernel, or a library call with copies around it. That is
//! lowered to a sequence of commands, and the sequences, with their kernels loaded, are an
//! executable.

mod algorithm;
mod background;
mod blas;
#[doc(hidden)]
pub mod calibration;
mod command;
mod communicator;
mod context;
mod disk;
mod dnn;
mod driver;
mod edges;
mod executable;
mod exit;
pub mod fork;
mod gemm_fallback;
mod gemm_lowering;
mod gpu;
mod kernel_cache;
mod library;
mod linked_command;
mod lower;
mod nccl;
mod parallel;
mod pool;
mod replay;
mod select;
mod settings;
mod vendor_model;

pub use blas::{Blas, Gemm, Matrix, Solution, Transform};
pub use dnn::{DenseConvolution, Dnn, DnnAlgorithm};
pub use driver::{Driver, Graph, Node};
pub use exit::is_exiting;
pub use gpu::Gpu;
pub use library::{LIBRARY_VARIABLE, Library, Optional, Toolkit, find_in_working_directory};
pub use nccl::{Nccl, Stream};
pub use settings::Settings;
