//! The interface to the vendors' GEMM libraries.

use einsmith_core::backend::Address;
use einsmith_core::{DType, Result, Scalar};

/// How one column-major matrix of a [`Gemm`] is stored in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// What is done to it before the product. The output's is always [`Transform::None`].
    pub transform: Transform,
    /// The stride between its columns as stored, in elements.
    pub leading: i32,
    /// The stride between the matrices of a batch, in elements. An input's may be zero.
    pub batch_stride: i64,
}

/// What BLAS calls `op`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transform {
    /// As stored.
    None,
    /// Transposed.
    Transpose,
    /// Transposed and conjugated.
    Adjoint,
}

/// `C = alpha × op(A) × op(B) + beta × C`, for each matrix of a strided batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// One of the six floating-point types. Accumulation uses its accumulator type.
    pub dtype: DType,
    /// The rows of C.
    pub m: i32,
    /// The columns of C.
    pub n: i32,
    /// The length of each sum.
    pub k: i32,
    /// The number of products.
    pub batch: i32,
    /// A, B and C.
    pub matrices: [Matrix; 3],
    /// Whether single-precision factors may be rounded to TF32.
    pub allows_tf32: bool,
    /// Whether this is the shape's first use, so that a kernel selected for similar shapes
    /// suffices.
    pub is_new: bool,
}

impl Gemm {
    /// A longer batch may be queued in chunks, as this is the maximum z dimension of a grid.
    pub const MAX_UNDIVIDED_BATCH: i32 = 65_535;

    /// Splits the batch into chunks of at most [`Self::MAX_UNDIVIDED_BATCH`], each with its
    /// addresses.
    pub fn split_batch(
        self,
        addresses: [Address; 3],
    ) -> impl Iterator<Item = (Self, [Address; 3])> {
        (0..self.batch).step_by(Self::MAX_UNDIVIDED_BATCH as usize).map(move |start| {
            let addresses = std::array::from_fn(|operand| {
                let offset = i64::from(start) * self.matrices[operand].batch_stride;
                addresses[operand]
                    .wrapping_add_signed(offset as isize * self.dtype.bytes() as isize)
            });
            (Self { batch: (self.batch - start).min(Self::MAX_UNDIVIDED_BATCH), ..self }, addresses)
        })
    }
}

/// One of a library's algorithms for a [`Gemm`]. It is valid for one library version and
/// architecture.
pub type Solution = i32;

/// A vendor's GEMM, on its [`Driver`](crate::Driver)'s queue. It uses no atomics, so results
/// repeat.
pub trait Blas: Send + Sync {
    /// Whether the library's results in `dtype` are accurate and repeatable on this device.
    fn supports(&self, _dtype: DType) -> bool {
        true
    }

    /// The alternatives to the library's own choice, for the tuner to time.
    fn list_solutions(&self, gemm: &Gemm) -> Vec<Solution>;

    /// Queues a product. `alpha` and `beta` are in the accumulator type; with `beta` zero, C is not
    /// read.
    ///
    /// `Error::Limit` means that the library has no kernel for `gemm` and `solution`. Unless the
    /// batch exceeds [`Gemm::MAX_UNDIVIDED_BATCH`], nothing has then been enqueued.
    ///
    /// # Safety
    /// The addresses of A, B and C are valid for every element that `gemm` reaches.
    unsafe fn gemm(
        &self,
        gemm: &Gemm,
        solution: Option<Solution>,
        addresses: [Address; 3],
        alpha: Scalar,
        beta: Scalar,
    ) -> Result<()>;
}
