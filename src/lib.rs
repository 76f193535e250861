//! Einsum, GEMM and convolution on a CUDA GPU, a ROCm GPU or the CPU, whichever is found at run time.
//!
//! ```
//! use einsmith::{einsum, ndarray::array};
//!
//! let device = einsmith::detect()?;
//! let a = device.tensor(&array![[1.0, 2.0], [3.0, 4.0]])?;
//! let trace_of_square = einsum("ij,ji->", [&a, &a]).eval()?.item()?;
//! assert_eq!(trace_of_square, 29.0);
//! # Ok::<(), einsmith::Error>(())
//! ```
//!
//! Start with [`detect`], [`Device::tensor`] and [`einsum`]. For integer labels, or to compile a
//! contraction once, see [`Network`] and [`Plan`].

#[cfg(feature = "linalg")]
#[doc(inline)]
pub use einsmith_linalg as linalg;

mod arrays;
mod detect;
#[cfg(feature = "mpi")]
pub mod mpi;

pub use arrays::{einsum_arrays, einsum_arrays_into};
pub use detect::{DeviceStatus, cpu, detect, detect_all, device, devices};
pub use einsmith_core::backend::KernelInfo;
pub use einsmith_core::{
    AnyTensor, Axes, C32, C64, Convolution, DType, Device, Element, Error, Expr, Group, GroupPlan,
    HostArray, MAX_OPERANDS, MAX_OPERATIONS, MAX_RANK, MemoryUsage, Network, PathStep, Plan,
    PlanOptions, Pooling, Precision, Progress, Result, Route, StepProfile, Tensor, TensorMut,
    Tuned, concatenate, einsum, matmul,
};
pub use half::{bf16, f16};
pub use ndarray::s;
pub use {ndarray, num_complex};

/// Tensors in `.npy`, `.npz` and `.safetensors` files.
#[cfg(feature = "files")]
pub mod files {
    pub use einsmith_files::{Archive, load_npy, save_npy, save_npz, save_safetensors};
}

/// Device detection for the `einsmith` command and the tests. It is not part of the stable API.
#[doc(hidden)]
pub mod internal {
    pub use crate::detect::{DeviceName, libraries};
}

/// The guide's examples run as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;

/// The examples of `docs/networks.md` run as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/networks.md")]
struct Networks;

/// The examples of `docs/operations.md` run as tests.
#[cfg(all(doctest, feature = "files"))]
#[doc = include_str!("../docs/operations.md")]
struct Operations;

/// The README's example runs as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/convolution.md")]
struct ConvolutionPage;

#[cfg(all(doctest, feature = "linalg"))]
#[doc = include_str!("../docs/factorisations.md")]
struct FactorisationsPage;
