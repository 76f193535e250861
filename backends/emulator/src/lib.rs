//! A [`Driver`](einsmith_gpu::Driver) that runs GPU kernels on the CPU, so that tests need no GPU.
//! It runs on Linux.
//!
//! It compiles a kernel's source with the host's C++ compiler (`CXX`, else `c++`), and is stricter
//! than a GPU:
//!
//! - An access that is misaligned, or outside its buffer or shared memory, fails the launch. So
//!   does a deadlock.
//! - Uninitialised memory reads as NaN.
//! - An asynchronous copy clobbers its destination immediately, and completes only at its wait.
//! - Each thread runs until it blocks, in a varying order, which exposes a missing barrier.
//! - A graph's nodes run in a varying order too, which exposes a missing edge.

#![cfg(target_os = "linux")]

mod blas;
mod compiler;
mod dnn;
mod driver;
mod graph;
mod memory;
mod mock_driver;
mod runtime;
mod samples;
mod scheduler;

pub use driver::Emulator;
pub use mock_driver::{Counts, MockDriver};
pub use runtime::Function;
pub use samples::{Sample, generate_samples};
