//! QR, truncated SVD and Hermitian eigendecomposition, in `f32`, `f64`, `C32` and `C64`.
//!
//! Each accepts any view of a matrix, and returns row-major tensors on its device. CUDA devices use
//! cuSOLVER, and the others use the host's cores.

mod host;

use einsmith_core::backend::solver::Kind;
use einsmith_core::internal::{Factors, factorise as factorise_on_device};
use einsmith_core::{Element, Error, Result, Tensor};
use ndarray::s;

/// Up to this many elements, the host is faster than the many launches of a device's library.
const MAX_HOST_ELEMENTS: usize = 64 * 64;

/// `matrix = q × r`.
#[derive(Clone, Debug)]
pub struct Qr<T: Element> {
    /// Orthonormal columns, as many as the smaller of the matrix's extents.
    pub q: Tensor<T>,
    /// An upper triangle.
    pub r: Tensor<T>,
}

/// `matrix ≈ u × diag(s) × vh`.
#[derive(Clone, Debug)]
pub struct Svd<T: Element> {
    /// Orthonormal columns.
    pub u: Tensor<T>,
    /// The singular values that were kept, descending. They are real, whatever the type.
    pub s: Tensor<T>,
    /// Orthonormal rows.
    pub vh: Tensor<T>,
    /// The fraction of the sum of the squared singular values that was dropped.
    pub discarded: f64,
}

/// `matrix = vectors × diag(values) × vectorsᴴ`.
#[derive(Clone, Debug)]
pub struct Eigh<T: Element> {
    /// The eigenvalues, ascending. They are real, whatever the type.
    pub values: Tensor<T>,
    /// An orthonormal eigenvector in each column.
    pub vectors: Tensor<T>,
}

/// How many singular values [`svd`] keeps. The default is all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Truncation {
    max_rank: Option<usize>,
    cutoff: Option<f64>,
}

impl Truncation {
    /// Keeps at most this many.
    pub fn max_rank(self, max_rank: usize) -> Self {
        Self { max_rank: Some(max_rank), ..self }
    }

    /// Drops the smallest while [`Svd::discarded`] stays within `cutoff`. The largest always stays.
    pub fn cutoff(self, cutoff: f64) -> Self {
        Self { cutoff: Some(cutoff), ..self }
    }

    /// The number of the descending `values` to keep, and [`Svd::discarded`] for the others.
    fn select_rank(self, values: &[f64]) -> (usize, f64) {
        let largest = values.first().map_or(1.0, |&largest| largest.max(f64::MIN_POSITIVE));
        let compute_weight = |value: &f64| (value / largest).powi(2);
        let total = values.iter().map(compute_weight).sum::<f64>().max(f64::MIN_POSITIVE);
        let (mut rank, mut discarded) = (values.len(), 0.0);
        while rank > 0 {
            let next_discarded = discarded + compute_weight(&values[rank - 1]) / total;
            let is_small = rank > 1 && self.cutoff.is_some_and(|cutoff| next_discarded <= cutoff);
            if !is_small && self.max_rank.is_none_or(|max_rank| rank <= max_rank) {
                break;
            }
            (rank, discarded) = (rank - 1, next_discarded);
        }
        (rank, discarded)
    }

    /// A relative error that is small compared with what this truncation drops, or may drop.
    fn compute_tolerance(self, values: &[f64]) -> f64 {
        self.select_rank(values).1.max(self.cutoff.unwrap_or(0.0)).sqrt() / 4.0
    }
}

/// The thin QR factorisation, as NumPy's `qr` returns it by default.
pub fn qr<T: Element>(matrix: &Tensor<T>) -> Result<Qr<T>> {
    let Factors { left, right, .. } = factorise(Kind::Qr, matrix, Truncation::default())?;
    Ok(Qr { q: left.contiguous()?, r: right.contiguous()? })
}

/// The thin singular value decomposition, truncated to the largest values.
pub fn svd<T: Element>(matrix: &Tensor<T>, truncation: Truncation) -> Result<Svd<T>> {
    if let Some(cutoff) = truncation.cutoff.filter(|cutoff| !(0.0..=1.0).contains(cutoff)) {
        return Err(Error::Limit(format!("the cutoff is a fraction from 0 to 1, not {cutoff}")));
    }
    let Factors { left, values, right } = factorise(Kind::Svd, matrix, truncation)?;
    let (rank, discarded) = truncation.select_rank(&values);
    Ok(Svd {
        u: left.slice(s![.., ..rank])?.contiguous()?,
        s: upload_values(matrix, &values[..rank])?,
        vh: right.slice(s![..rank, ..])?.contiguous()?,
        discarded,
    })
}

/// The eigendecomposition of the Hermitian matrix that has this lower triangle.
pub fn eigh<T: Element>(matrix: &Tensor<T>) -> Result<Eigh<T>> {
    let Factors { left, values, .. } = factorise(Kind::Eigh, matrix, Truncation::default())?;
    Ok(Eigh { values: upload_values(matrix, &values)?, vectors: left.contiguous()? })
}

fn upload_values<T: Element>(matrix: &Tensor<T>, values: &[f64]) -> Result<Tensor<T>> {
    let values: Vec<_> = values.iter().map(|&value| T::from_complex(value.into())).collect();
    matrix.device().tensor_from_slice([values.len()], &values)
}

fn factorise<T: Element>(
    kind: Kind,
    matrix: &Tensor<T>,
    truncation: Truncation,
) -> Result<Factors<T>> {
    let shape = matrix.shape();
    if T::DTYPE.is_integer() || T::DTYPE != T::DTYPE.accumulator() {
        return Err(Error::Limit(format!("{kind} takes f32, f64, c64 or c128, not {}", T::DTYPE)));
    }
    let &[rows, columns] = shape else {
        return Err(Error::Shape(format!("{kind} takes a matrix, but the shape is {shape:?}")));
    };
    if kind == Kind::Eigh && rows != columns {
        return Err(Error::Shape(format!(
            "eigh takes a square matrix, but the shape is {shape:?}"
        )));
    }
    if matrix.len() > MAX_HOST_ELEMENTS
        && let Some(factors) =
            factorise_on_device(kind, matrix, &|values| truncation.compute_tolerance(values))?
    {
        return Ok(factors);
    }

    host::factorise(kind, matrix)
}
