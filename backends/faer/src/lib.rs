//! Backward stable QR, SVD and Hermitian eigendecomposition on the host, in double precision.
//!
//! faer supplies matrix products, Householder reflections and the reductions to bidiagonal and
//! tridiagonal form. Its drivers are not used. In faer 0.24, QR discards the remainder of a column
//! below 16 × rows × ε of its norm, and the divide-and-conquer SVD fails on repeated singular values.
//! Its eigensolver shares that SVD's root finder, which does not test the residual before it stops.
//!
//! faer's generic code is slow to compile. It is instantiated here, for two types only, in a crate
//! that does not depend on the tensor core and so is rarely rebuilt.

mod bidiagonal;
mod dense;
mod householder;
mod parallelism;
mod secular;
mod tridiagonal;
mod types;

use einsmith_threads::{count_threads, run_in_pool};
use faer::{MatRef, Par, c64};

pub use crate::types::Factors;
use crate::types::Scalar;

/// Below this value of `rows × columns × min(rows, columns)`, several threads are not profitable.
const MIN_PARALLEL_WORK: usize = 384 * 384 * 384;
/// A thread gets at least this many matrix elements, so that each reflection amortises its barrier.
const MIN_ELEMENTS_PER_THREAD: usize = 1 << 16;

/// An element type.
///
/// Each function takes a row-major matrix of finite elements. The caller scales it so that the
/// largest is near 1, because intermediate values are not protected from overflow and underflow.
pub trait Field: Sized {
    /// `matrix = Q R`.
    fn qr(matrix: &[Self], shape: [usize; 2]) -> Factors<Self>;

    /// `matrix = U diag(values) Vᴴ`.
    fn svd(matrix: &[Self], shape: [usize; 2]) -> Factors<Self>;

    /// `matrix = V diag(values) Vᴴ`, from its lower triangle.
    fn eigh(matrix: &[Self], shape: [usize; 2]) -> Factors<Self>;
}

macro_rules! impl_field {
    ($type:ty) => {
        impl Field for $type {
            #[inline(never)]
            fn qr(matrix: &[Self], shape: [usize; 2]) -> Factors<Self> {
                factorise(matrix, shape, dense::compute_qr)
            }

            #[inline(never)]
            fn svd(matrix: &[Self], shape: [usize; 2]) -> Factors<Self> {
                factorise(matrix, shape, dense::compute_svd)
            }

            #[inline(never)]
            fn eigh(matrix: &[Self], shape: [usize; 2]) -> Factors<Self> {
                factorise(matrix, shape, dense::compute_eigh)
            }
        }
    };
}

impl_field!(f64);
impl_field!(c64);

/// Runs `algorithm` on as many threads as are profitable for `shape`.
fn factorise<T: Scalar>(
    elements: &[T],
    [rows, columns]: [usize; 2],
    algorithm: fn(MatRef<'_, T>, Par) -> Factors<T>,
) -> Factors<T> {
    if elements.is_empty() {
        return Factors { left: Vec::new(), values: Vec::new(), right: Vec::new() };
    }
    let matrix = MatRef::from_row_major_slice(elements, rows, columns);
    if elements.len().saturating_mul(rows.min(columns)) < MIN_PARALLEL_WORK {
        return algorithm(matrix, Par::Seq);
    }
    match count_threads().min(elements.len() / MIN_ELEMENTS_PER_THREAD) {
        ..=1 => algorithm(matrix, Par::Seq),
        thread_count => run_in_pool(|| algorithm(matrix, Par::rayon(thread_count))),
    }
}
