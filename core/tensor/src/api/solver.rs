//! Matrix factorisations by a device's vendor library. `einsmith::linalg` is the public API.

use num_traits::One;

use einsmith_ir::layout::Layout;
use einsmith_ir::{C64, DType, Element, Result};

use super::expr::{Expr, einsum};
use super::tensor::Tensor;
use crate::backend::solver::{Factorisation, Kind, Spectrum};
use crate::runtime::device::Buffer;
use crate::runtime::view::View;

/// The factors of a matrix, as views in any layout.
pub struct Factors<T: Element> {
    /// Q, U or the eigenvectors.
    pub left: Tensor<T>,
    /// The singular values or the eigenvalues.
    pub values: Vec<f64>,
    /// R or Vᴴ. An eigendecomposition repeats `left`.
    pub right: Tensor<T>,
}

/// Factorises a `rows × columns` matrix on its device, or returns `None` if the host must do it.
///
/// That is so if there is no library, if that rejects or does not converge, and if the
/// matrix's norm is not a normal number. `tolerance` returns the relative error that an SVD with
/// these values may have beyond rounding.
pub fn factorise<T: Element>(
    kind: Kind,
    matrix: &Tensor<T>,
    tolerance: &dyn Fn(&[f64]) -> f64,
) -> Result<Option<Factors<T>>> {
    let (device, &[rows, columns]) = (matrix.device(), matrix.shape()) else { return Ok(None) };
    // The exponents of a scale and of its reciprocal are both those of normal numbers.
    let (epsilon, max_exponent) = match T::DTYPE {
        DType::F32 | DType::C64 => (f32::EPSILON.into(), f64::from(f32::MAX_EXP - 2)),
        DType::F64 | DType::C128 => (f64::EPSILON, f64::from(f64::MAX_EXP - 2)),
        _ => return Ok(None),
    };
    let is_supported =
        i32::try_from(matrix.len()).is_ok() && (kind != Kind::Eigh || rows == columns);
    let Some(solver) = is_supported.then(|| device.backend().solver()).flatten() else {
        return Ok(None);
    };
    // The elements that `eigh` ignores must not affect the scale.
    let transpose = match kind {
        Kind::Eigh => extract_upper_triangle(&matrix.permute([1, 0])?, T::Accumulator::one())?,
        _ => matrix.permute([1, 0])?,
    };
    let norm = transpose.norm(..).eval()?.item()?.to_complex().re;
    if !norm.is_normal() {
        return Ok(None);
    }
    // The library's squares stay in range for a norm near 1, and a power of two adds no rounding error.
    let scale = norm.log2().round().clamp(-max_exponent, max_exponent).exp2();
    let to_factor = |value: f64| T::Accumulator::from_complex(C64::from(value));
    let is_wide_svd = kind == Kind::Svd && rows < columns;
    let (source, [tall, wide]) = match is_wide_svd {
        true => (matrix.clone(), [columns, rows]),
        false => (transpose, [rows, columns]),
    };
    let inner = rows.min(columns);
    let allocate_column_major = |rows: usize, columns: usize| {
        View::uninitialised(device, T::DTYPE, Layout::row_major(&[columns, rows])?)
            .map(Tensor::<T>::new)
    };
    let left = allocate_column_major(tall, if kind == Kind::Eigh { 0 } else { inner })?;
    let right = allocate_column_major(wide, if kind == Kind::Svd { inner } else { 0 })?;

    for polar in [true, false].into_iter().skip(usize::from(kind != Kind::Svd)) {
        let job =
            Factorisation { kind, dtype: T::DTYPE, rows: tall as i32, columns: wide as i32, polar };
        let Some(bytes) = solver.workspace_bytes(job) else { continue };
        let workspace = Buffer::uninitialised(device, bytes)?;
        let mut copy = allocate_column_major(tall, wide)?;
        let mut spectrum = None;
        // A call that fails may have overwritten the matrix, so each attempt copies it.
        device.backend().call_library(&mut || {
            copy.assign(Expr::from(&source).scale(to_factor(scale.recip())))?;
            let addresses = [&copy, &left, &right].map(|tensor| tensor.view.address());
            // SAFETY: the tensors and the workspace are exclusive, and have the sizes that `job` requires.
            spectrum = unsafe { solver.factorise(job, addresses, workspace.address)? };
            Ok(())
        })?;
        let is_accurate = |Spectrum { values, shift }: &Spectrum| {
            // The polar SVD takes its values from an eigensolver, so the smallest may be negative.
            let is_ordered = || values.is_sorted_by(|a, b| a >= b && *b >= 0.0);
            values.iter().all(|value| value.is_finite())
                && (kind != Kind::Svd || is_ordered())
                && *shift <= tolerance(values).max(inner as f64 * epsilon)
        };
        let Some(Spectrum { values, .. }) = spectrum.filter(is_accurate) else {
            tracing::debug!(?job, "a factorisation is inaccurate, so the next algorithm runs");
            continue;
        };
        let vh = if polar { right.conj() } else { right.permute([1, 0])? };
        let (left, right) = match kind {
            Kind::Qr => (
                left.permute([1, 0])?,
                extract_upper_triangle(&copy.permute([1, 0])?, to_factor(scale))?,
            ),
            Kind::Svd if is_wide_svd => (vh.permute([1, 0])?, left),
            Kind::Svd => (left.permute([1, 0])?, vh),
            Kind::Eigh => (copy.permute([1, 0])?, copy.permute([1, 0])?),
        };
        let values = values.into_iter().map(|value| value * scale).collect();
        return Ok(Some(Factors { left, values, right }));
    }
    tracing::warn!(%kind, rows, columns, "the device's library failed, so the host factorises");
    Ok(None)
}

/// `factor` times the rows of `matrix` that intersect its diagonal, with the elements below the
/// diagonal multiplied by zero.
fn extract_upper_triangle<T: Element>(
    matrix: &Tensor<T>,
    factor: T::Accumulator,
) -> Result<Tensor<T>> {
    let (rows, columns) = (matrix.shape()[0].min(matrix.shape()[1]), matrix.shape()[1]);
    // Each row of the mask starts one element earlier in a vector of zeros and then ones.
    let step_function = [vec![T::zero(); rows], vec![T::one(); columns]].concat();
    let step_function = matrix.device().tensor_from_slice([step_function.len()], &step_function)?;
    let (shape, strides) = ([rows, columns][..].into(), [-1, 1][..].into());
    let mask = Tensor::new(step_function.view.with_layout(Layout {
        shape,
        strides,
        offset: rows as isize,
    }));
    einsum("ij,ij->ij", [&matrix.slice(ndarray::s![..rows, ..])?, &mask]).scale(factor).eval()
}
