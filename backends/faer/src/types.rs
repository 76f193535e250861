//! The element types and the result of a factorisation.

use faer::c64;
use faer::traits::ComplexField;

/// The thin factors of a matrix of `rows × columns`, whose inner extent is the smaller of the two.
pub struct Factors<T> {
    /// Q, U or the eigenvectors, row-major.
    pub left: Vec<T>,
    /// Singular values, descending, or eigenvalues, ascending. QR has none.
    pub values: Vec<f64>,
    /// R or Vᴴ, row-major. An eigendecomposition has none.
    pub right: Vec<T>,
}

/// `f64` or `c64`.
pub(crate) trait Scalar: ComplexField<Real = f64> + Copy + Into<c64> {
    /// A real type drops the imaginary component.
    fn from_complex(value: c64) -> Self;
}

impl Scalar for f64 {
    fn from_complex(value: c64) -> Self {
        value.re
    }
}

impl Scalar for c64 {
    fn from_complex(value: c64) -> Self {
        value
    }
}
