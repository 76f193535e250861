//! Factorisations of a dense, non-empty matrix, by reduction to a real matrix with two or three
//! diagonals.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::tridiag::{tridiag_in_place, tridiag_in_place_scratch};
use faer::linalg::svd::bidiag::{bidiag_in_place, bidiag_in_place_scratch};
use faer::{Conj, Mat, MatRef, Par, c64};

use crate::householder::{Qr, allocate_factors, apply_reflections};
use crate::types::{Factors, Scalar};
use crate::{bidiagonal, tridiagonal};

/// Above this ratio of rows to columns, an SVD is faster on the R of a QR factorisation.
const MAX_DIRECT_ASPECT_RATIO: f64 = 11.0 / 6.0;

pub fn compute_qr<T: Scalar>(matrix: MatRef<'_, T>, par: Par) -> Factors<T> {
    let qr = Qr::new(matrix, par);
    let r = qr.extract_r();
    let q = qr.multiply_q(Mat::identity(r.nrows(), r.nrows()).as_ref(), par);
    Factors { left: to_row_major(q.as_ref()), values: Vec::new(), right: to_row_major(r.as_ref()) }
}

pub fn compute_svd<T: Scalar>(matrix: MatRef<'_, T>, par: Par) -> Factors<T> {
    let is_wide = matrix.nrows() < matrix.ncols();
    let tall = if is_wide { matrix.transpose() } else { matrix };
    let (u, values, v) = if tall.nrows() as f64 > MAX_DIRECT_ASPECT_RATIO * tall.ncols() as f64 {
        let qr = Qr::new(tall, par);
        let (u, values, v) = compute_tall_svd(qr.extract_r(), par);
        (qr.multiply_q(u.as_ref(), par), values, v)
    } else {
        compute_tall_svd(tall.to_owned(), par)
    };
    let vh = v.adjoint().to_owned();
    let (left, right) =
        if is_wide { (vh.transpose(), u.transpose()) } else { (u.as_ref(), vh.as_ref()) };
    Factors { left: to_row_major(left), values, right: to_row_major(right) }
}

/// U, the singular values and V of a matrix with no more columns than rows.
fn compute_tall_svd<T: Scalar>(mut matrix: Mat<T>, par: Par) -> (Mat<T>, Vec<f64>, Mat<T>) {
    let (rows, order) = matrix.shape();
    let [mut left_factors, mut right_factors] =
        [order, order - 1].map(|count| allocate_factors(matrix.as_ref(), count));
    let size = bidiag_in_place_scratch::<T>(rows, order, par, Default::default());
    bidiag_in_place(
        matrix.as_mut(),
        left_factors.as_mut(),
        right_factors.as_mut(),
        par,
        MemStack::new(&mut MemBuffer::new(size)),
        Default::default(),
    );

    // The bidiagonal is diag(left_phases) × a non-negative bidiagonal × diag(right_phases)ᴴ.
    let (mut left_phases, mut right_phases) = (Vec::new(), vec![c64::ONE]);
    let (mut diagonal, mut superdiagonal) = (Vec::new(), Vec::new());
    for index in 0..order {
        let element: c64 = matrix[(index, index)].into();
        diagonal.push(element.norm());
        left_phases.push(rotate_phase(right_phases[index], element));
        if index + 1 < order {
            let element: c64 = matrix[(index, index + 1)].into();
            superdiagonal.push(element.norm());
            right_phases.push(rotate_phase(left_phases[index], element.conj()));
        }
    }
    let (u, values, v) = bidiagonal::compute_svd(diagonal, &superdiagonal, par);
    let mut permutation: Vec<usize> = (0..order).collect();
    permutation.sort_by(|&i, &j| values[j].total_cmp(&values[i]));

    let mut u = expand_vectors(u, &left_phases, &permutation, rows);
    apply_reflections(matrix.as_ref(), left_factors.as_ref(), Conj::No, u.as_mut(), par);
    let mut v = expand_vectors(v, &right_phases, &permutation, order);
    let basis = matrix.get(..order - 1, 1..).transpose().to_owned();
    apply_reflections(basis.as_ref(), right_factors.as_ref(), Conj::Yes, v.get_mut(1.., ..), par);
    (u, permutation.iter().map(|&index| values[index]).collect(), v)
}

pub fn compute_eigh<T: Scalar>(matrix: MatRef<'_, T>, par: Par) -> Factors<T> {
    let order = matrix.nrows();
    let (mut factors, mut matrix) = (allocate_factors(matrix, order - 1), matrix.to_owned());
    let size = tridiag_in_place_scratch::<T>(order, par, Default::default());
    tridiag_in_place(
        matrix.as_mut(),
        factors.as_mut(),
        par,
        MemStack::new(&mut MemBuffer::new(size)),
        Default::default(),
    );

    // The tridiagonal is diag(phases) × a real tridiagonal × diag(phases)ᴴ.
    let get_element = |row: usize, column: usize| -> c64 { matrix[(row, column)].into() };
    let diagonal = (0..order).map(|index| get_element(index, index).re).collect();
    let (mut phases, mut subdiagonal) = (vec![c64::ONE], Vec::new());
    for index in 0..order - 1 {
        let element = get_element(index + 1, index);
        subdiagonal.push(element.norm());
        phases.push(rotate_phase(phases[index], element));
    }
    let (values, vectors) = tridiagonal::compute_eigh(diagonal, &subdiagonal, par);
    let mut permutation: Vec<usize> = (0..order).collect();
    permutation.sort_by(|&i, &j| values[i].total_cmp(&values[j]));

    let mut vectors = expand_vectors(vectors, &phases, &permutation, order);
    let basis = matrix.get(1.., ..order - 1);
    apply_reflections(basis, factors.as_ref(), Conj::No, vectors.get_mut(1.., ..), par);
    Factors {
        left: to_row_major(vectors.as_ref()),
        values: permutation.iter().map(|&index| values[index]).collect(),
        right: Vec::new(),
    }
}

/// `phase × element / |element|`, with a modulus of 1 even if `element` is subnormal or zero.
fn rotate_phase(phase: c64, element: c64) -> c64 {
    if element == c64::ZERO {
        return phase;
    }
    let product = phase * (element / element.l1_norm());
    product / product.norm()
}

/// `diag(phases) × vectors` with permuted columns, padded with zeros to `row_count` rows.
fn expand_vectors<T: Scalar>(
    vectors: Mat<f64>,
    phases: &[c64],
    permutation: &[usize],
    row_count: usize,
) -> Mat<T> {
    let mut expanded = Mat::zeros(row_count, permutation.len());
    for (column, &source) in permutation.iter().enumerate() {
        let products = phases.iter().zip(vectors.col_as_slice(source));
        for (target, (phase, value)) in expanded.col_as_slice_mut(column).iter_mut().zip(products) {
            *target = T::from_complex(phase * value);
        }
    }
    expanded
}

fn to_row_major<T: Copy>(matrix: MatRef<'_, T>) -> Vec<T> {
    let mut elements = Vec::with_capacity(matrix.nrows() * matrix.ncols());
    matrix.row_iter().for_each(|row| elements.extend(row.iter().copied()));
    elements
}
