//! The eigendecomposition of a real symmetric tridiagonal matrix, by divide and conquer.

use faer::reborrow::ReborrowMut;
use faer::{Mat, MatMut, Par};

use crate::secular::{self, DEFLATION_TOLERANCE, compute_scale, deflate_close_values};

/// The eigenvalues, in no order, and the eigenvectors. `subdiagonal` is non-negative.
pub fn compute_eigh(mut diagonal: Vec<f64>, subdiagonal: &[f64], par: Par) -> (Vec<f64>, Mat<f64>) {
    let mut vectors = Mat::identity(diagonal.len(), diagonal.len());
    solve_subproblem(&mut diagonal, subdiagonal, vectors.as_mut(), par);
    (diagonal, vectors)
}

/// Replaces the diagonal in `values` by the eigenvalues, and the identity in `vectors` by theirs.
fn solve_subproblem(
    values: &mut [f64],
    subdiagonal: &[f64],
    mut vectors: MatMut<'_, f64>,
    par: Par,
) {
    let (order, split) = (values.len(), values.len() / 2);
    if order == 1 {
        return;
    }
    // The matrix is two independent blocks plus `coupling × w wᵀ`, where w is 1 on both sides of the split.
    let coupling = subdiagonal[split - 1];
    values[split - 1] -= coupling;
    values[split] -= coupling;
    let (first, _, _, second) = vectors.rb_mut().split_at_mut(split, split);
    solve_subproblem(&mut values[..split], &subdiagonal[..split - 1], first, par);
    solve_subproblem(&mut values[split..], &subdiagonal[split..], second, par);

    let scale = compute_scale(values.iter().copied().chain([coupling]));
    let coupling = coupling / scale;
    let mut z: Vec<f64> =
        (0..order).map(|column| vectors[(split - 1, column)] + vectors[(split, column)]).collect();
    let coupled = (0..order).filter(|&column| coupling * z[column].abs() > DEFLATION_TOLERANCE);
    let columns = deflate_close_values(coupled.collect(), values, scale, &mut z, |rotation| {
        rotation.apply(vectors.rb_mut())
    });

    let poles: Vec<f64> = columns.iter().map(|&column| values[column] / scale).collect();
    let z: Vec<f64> = columns.iter().map(|&column| z[column] * coupling.sqrt()).collect();
    let solution = secular::solve(&z, |i, j| poles[i] - poles[j]);
    for (&column, root) in columns.iter().zip(&solution.roots) {
        values[column] = (poles[root.pole] + root.offset) * scale;
    }
    secular::update_vectors(vectors, split, &columns, solution.vectors.as_ref(), par);
}
