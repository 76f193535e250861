//! The merge of a divide-and-conquer algorithm: the eigendecomposition of `diag(poles) + z zᵀ`.
//!
//! The method is Gu and Eisenstat's, which LAPACK's `dstedc` and `dbdsdc` also use. It computes the
//! roots of the secular equation, and then the `z` for which they are exact. The eigenvectors for
//! that `z` are orthogonal to working precision, however close the roots are.

use faer::linalg::matmul::matmul;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatMut, MatRef, Par};

use crate::parallelism::limit_parallelism;

/// The largest perturbation that deflation makes, in a subproblem scaled by [`compute_scale`].
pub const DEFLATION_TOLERANCE: f64 = 4.0 * f64::EPSILON;
/// After these, bisection takes at most 64 more iterations.
const MAX_INTERPOLATIONS: usize = 40;

/// The largest power of two not above the largest magnitude in `values`, and at least the smallest
/// normal number.
pub fn compute_scale(values: impl IntoIterator<Item = f64>) -> f64 {
    let max = values.into_iter().map(f64::abs).fold(f64::MIN_POSITIVE, f64::max);
    f64::from_bits(max.to_bits() & f64::INFINITY.to_bits())
}

/// A Givens rotation that moves the weight of the column `source` to the column `target`.
pub struct Rotation {
    columns: [usize; 2],
    cosine: f64,
    sine: f64,
}

impl Rotation {
    /// Sets `z[source]`, which is neither zero nor subnormal, to zero.
    pub fn eliminate(z: &mut [f64], source: usize, target: usize) -> Self {
        let norm = z[source].hypot(z[target]);
        let (cosine, sine) = (z[target] / norm, z[source] / norm);
        (z[source], z[target]) = (0.0, norm);
        Self { columns: [source, target], cosine, sine }
    }

    pub fn apply(&self, vectors: MatMut<'_, f64>) {
        let Self { columns: [source, target], cosine, sine } = *self;
        let (source, target) = vectors.two_cols_mut(source, target);
        for (x, y) in source.iter_mut().zip(target.iter_mut()) {
            (*x, *y) = (cosine * *x - sine * *y, sine * *x + cosine * *y);
        }
    }
}

/// Deflates each of `columns` whose value is within the tolerance of the next larger one.
///
/// `rotate` applies a rotation to the vectors. Returns the other columns, in ascending order of value.
pub fn deflate_close_values(
    mut columns: Vec<usize>,
    values: &[f64],
    scale: f64,
    z: &mut [f64],
    mut rotate: impl FnMut(Rotation),
) -> Vec<usize> {
    columns.sort_by(|&i, &j| values[i].total_cmp(&values[j]));
    let mut remaining: Vec<usize> = Vec::with_capacity(columns.len());
    for column in columns {
        let is_close = |previous: &mut usize| {
            (values[column] - values[*previous]) / scale <= DEFLATION_TOLERANCE
        };
        if let Some(previous) = remaining.pop_if(is_close) {
            rotate(Rotation::eliminate(z, previous, column));
        }
        remaining.push(column);
    }
    remaining
}

/// An eigenvalue, as an offset from the nearest pole, so that its distance to each pole is accurate.
#[derive(Clone, Copy)]
pub struct Root {
    pub pole: usize,
    pub offset: f64,
}

/// The eigendecomposition of `diag(poles) + z zᵀ`.
pub struct Solution {
    /// The eigenvalues, ascending.
    pub roots: Vec<Root>,
    /// The `z` for which `roots` are exact.
    pub z: Vec<f64>,
    /// Column `i` is `z / (poles − roots[i])`: an eigenvector that is not normalised.
    pub vectors: Mat<f64>,
}

/// `subtract_poles(i, j)` is `poles[i] − poles[j]`, to full relative accuracy.
///
/// The poles are strictly ascending, and no element of `z` is zero.
pub fn solve(z: &[f64], subtract_poles: impl Fn(usize, usize) -> f64) -> Solution {
    let order = z.len();
    let weights: Vec<f64> = z.iter().map(|z| z * z).collect();
    let (mut roots, mut vectors) = (Vec::with_capacity(order), Mat::zeros(order, order));
    // Löwner's formula for z². Each distance to a root is divided by that to an adjacent pole, so
    // that no partial product overflows or underflows.
    let mut squares = vec![1.0; order];
    for index in 0..order {
        let distances = vectors.col_as_slice_mut(index);
        let root = find_root(index, &weights, distances, &subtract_poles);
        for (pole, (distance, square)) in distances.iter_mut().zip(&mut squares).enumerate() {
            *distance -= root.offset;
            let adjacent = if index < pole { index } else { index + 1 };
            *square *=
                *distance / if adjacent < order { subtract_poles(pole, adjacent) } else { -1.0 };
        }
        roots.push(root);
    }
    let z: Vec<f64> = squares.iter().zip(z).map(|(square, &z)| square.sqrt().copysign(z)).collect();
    for index in 0..order {
        for (element, z) in vectors.col_as_slice_mut(index).iter_mut().zip(&z) {
            *element = z / *element;
        }
    }
    Solution { roots, z, vectors }
}

/// The root of `1 + Σ weights / (poles − x)` between the poles `index` and `index + 1`.
///
/// `shifted_poles` receives the poles minus the root's pole.
fn find_root(
    index: usize,
    weights: &[f64],
    shifted_poles: &mut [f64],
    subtract_poles: impl Fn(usize, usize) -> f64,
) -> Root {
    let shift_poles = |shifted_poles: &mut [f64], origin: usize| {
        for (pole, shifted) in shifted_poles.iter_mut().enumerate() {
            *shifted = subtract_poles(pole, origin);
        }
    };
    // The sums over the poles below the root and over those above it.
    let evaluate = |shifted_poles: &[f64], x: f64| {
        [0..index + 1, index + 1..weights.len()]
            .map(|range| sum_terms(&weights[range.clone()], &shifted_poles[range], x))
    };
    shift_poles(shifted_poles, index);
    let gap = shifted_poles.get(index + 1).copied();
    let mut distance = gap.map_or_else(|| weights.iter().sum(), |gap| gap / 2.0);
    let mut sums = evaluate(shifted_poles, distance);
    let is_near_upper_pole = gap.is_some() && 1.0 + sums[0].0 + sums[1].0 < 0.0;
    let (pole, sign) = if is_near_upper_pole { (index + 1, -1.0) } else { (index, 1.0) };
    if is_near_upper_pole {
        shift_poles(shifted_poles, pole);
    }

    // The root is at `sign × distance`, where `residual` increases with `distance`. The upper bound
    // is beyond the first estimate, so that rounding cannot exclude the root.
    let (mut lower, mut upper) = (0f64, 1.5 * distance);
    for iteration in 0.. {
        let [(below, below_slope), (above, above_slope)] = sums;
        let residual = sign * (1.0 + below + above);
        if residual.abs() <= 2.0 * f64::EPSILON * (1.0 - below + above) {
            break;
        }
        *(if residual < 0.0 { &mut lower } else { &mut upper }) = distance;
        // Li's "middle way": each sum is interpolated by a constant and its pole next to the root.
        let (near_slope, far_slope) = if is_near_upper_pole {
            (above_slope, below_slope)
        } else {
            (below_slope, above_slope)
        };
        let near_weight = near_slope * distance * distance;
        let constant = residual + near_slope * distance;
        let estimate = gap.map_or(near_weight / constant, |gap| {
            let far_distance = gap - distance;
            let a = (constant - far_slope * far_distance) * gap;
            let b = a + near_weight + far_slope * far_distance * far_distance;
            let root = (b * b - 4.0 * a * near_weight).abs().sqrt();
            gap * if b > 0.0 { 2.0 * near_weight / (b + root) } else { (b - root) / (2.0 * a) }
        });
        let next = match iteration < MAX_INTERPOLATIONS && lower < estimate && estimate < upper {
            true => estimate,
            // The estimate is at a bound because the residual is only rounding error.
            false if (estimate - distance).abs() <= f64::EPSILON * distance => break,
            false => f64::from_bits(lower.to_bits().midpoint(upper.to_bits())),
        };
        if next == lower {
            break;
        }
        distance = next;
        sums = evaluate(shifted_poles, sign * distance);
    }
    Root { pole, offset: sign * distance }
}

/// `Σ weights / (poles − x)`, and its derivative.
fn sum_terms(weights: &[f64], poles: &[f64], x: f64) -> (f64, f64) {
    // Independent accumulators let the loop be vectorised.
    const LANES: usize = 4;
    let (mut sums, mut slopes) = ([0.0; LANES], [0.0; LANES]);
    let mut accumulate = |weights: &[f64], poles: &[f64]| {
        for (lane, (weight, pole)) in weights.iter().zip(poles).enumerate() {
            let reciprocal = 1.0 / (pole - x);
            sums[lane] += weight * reciprocal;
            slopes[lane] += weight * reciprocal * reciprocal;
        }
    };
    let (weights, poles) = (weights.as_chunks::<LANES>(), poles.as_chunks::<LANES>());
    weights.0.iter().zip(poles.0).for_each(|(weights, poles)| accumulate(weights, poles));
    accumulate(weights.1, poles.1);
    (sums.iter().sum(), slopes.iter().sum())
}

/// Replaces `columns` of `vectors` by their product with the normalised columns of `coefficients`.
///
/// Most columns are zero either above `split_row` or from it on, and those parts are skipped.
pub fn update_vectors(
    vectors: MatMut<'_, f64>,
    split_row: usize,
    columns: &[usize],
    coefficients: MatRef<'_, f64>,
    par: Par,
) {
    let norms: Vec<f64> = coefficients.col_iter().map(|column| column.norm_l2()).collect();
    let (top, bottom) = vectors.split_at_row_mut(split_row);
    for mut block in [top, bottom] {
        let is_nonzero = |&index: &usize| block.rb().col(columns[index]).iter().any(|&x| x != 0.0);
        let nonzero: Vec<usize> = (0..columns.len()).filter(is_nonzero).collect();
        let [m, n, k] = [block.nrows(), columns.len(), nonzero.len()];
        let left = Mat::from_fn(m, k, |row, index| block[(row, columns[nonzero[index]])]);
        let right = Mat::from_fn(k, n, |index, column| {
            coefficients[(nonzero[index], column)] / norms[column]
        });
        let mut product = Mat::zeros(m, n);
        matmul(&mut product, Accum::Replace, left, right, 1.0, limit_parallelism(par, [m, n, k]));
        for (index, &column) in columns.iter().enumerate() {
            block.rb_mut().col_mut(column).copy_from(product.col(index));
        }
    }
}
