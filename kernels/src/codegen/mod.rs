//! Kernel source: C++17 without `#include`, for both NVRTC and hiprtc.
//!
//! A kernel is a sequence of generated declarations (types, constants and layouts) and of the
//! headers in `kernels/include` that use them. Only preludes and atoms are vendor-specific.

pub(crate) mod builder;
pub(crate) mod entry_point;
pub(crate) mod epilogue;
pub(crate) mod header;
pub(crate) mod kernel;
pub(crate) mod launch;
pub(crate) mod loop_arguments;
pub(crate) mod printer;
pub(crate) mod scalar_function;
pub(crate) mod types;
