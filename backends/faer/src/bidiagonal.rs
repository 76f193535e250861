//! The SVD of a real upper bidiagonal matrix, by divide and conquer.

use faer::reborrow::ReborrowMut;
use faer::{Mat, MatMut, Par};

use crate::secular::{self, DEFLATION_TOLERANCE, Rotation, compute_scale, deflate_close_values};

/// U, the singular values in no order, and V.
pub fn compute_svd(
    mut diagonal: Vec<f64>,
    superdiagonal: &[f64],
    par: Par,
) -> (Mat<f64>, Vec<f64>, Mat<f64>) {
    let [mut u, mut v] = [diagonal.len(); 2].map(|order| Mat::identity(order, order));
    solve_subproblem(&mut diagonal, superdiagonal, u.as_mut(), v.as_mut(), par);
    (u, diagonal, v)
}

/// Replaces the diagonal in `values` by the singular values, and the identities `u` and `v` by the
/// singular vectors.
///
/// The matrix may have one more column than rows. The last column of `v` is then a null vector.
fn solve_subproblem(
    values: &mut [f64],
    superdiagonal: &[f64],
    mut u: MatMut<'_, f64>,
    mut v: MatMut<'_, f64>,
    par: Par,
) {
    let (order, split) = (values.len(), values.len() / 2);
    if order == 0 {
        return;
    }
    // Without row `split` the matrix is two independent blocks, of which the first is not square.
    let next = split + 1;
    let (first_u, first_v) =
        (u.rb_mut().get_mut(..split, ..split), v.rb_mut().get_mut(..next, ..next));
    solve_subproblem(&mut values[..split], &superdiagonal[..split], first_u, first_v, par);
    let (second_u, second_v) =
        (u.rb_mut().get_mut(next.., next..), v.rb_mut().get_mut(next.., next..));
    let second_superdiagonal = superdiagonal.get(next..).unwrap_or_default();
    solve_subproblem(&mut values[next..], second_superdiagonal, second_u, second_v, par);

    // In the bases `u` and `v`, row `split` is `z` and each other row has only its singular value.
    let scale = compute_scale(values.iter().chain(superdiagonal.get(split)).copied());
    let project_row = |column: usize| match column < next {
        true => values[split] / scale * v[(split, column)],
        false => superdiagonal[split] / scale * v[(next, column)],
    };
    let mut z: Vec<f64> = (0..v.ncols()).map(project_row).collect();
    if z.get(order).is_some_and(|z| z.abs() > DEFLATION_TOLERANCE.powi(2)) {
        Rotation::eliminate(&mut z, order, split).apply(v.rb_mut());
    }
    let mut coupled = Vec::new();
    for column in (0..order).filter(|&column| column != split) {
        if z[column].abs() <= DEFLATION_TOLERANCE {
            continue;
        }
        if values[column] / scale > DEFLATION_TOLERANCE {
            coupled.push(column);
        } else {
            Rotation::eliminate(&mut z, column, split).apply(v.rb_mut());
            values[column] = 0.0;
        }
    }
    let mut columns = deflate_close_values(coupled, values, scale, &mut z, |rotation| {
        rotation.apply(u.rb_mut());
        rotation.apply(v.rb_mut());
    });

    // The right vectors are the eigenvectors of diag(values²) + z zᵀ. Column `split` has the pole 0,
    // and is deflated too if its weight is negligible.
    values[split] = 0.0;
    columns.insert(0, split);
    let deflated_count = usize::from(z[split].abs() <= DEFLATION_TOLERANCE);
    let right_columns = &columns[deflated_count..];
    let poles: Vec<f64> = right_columns.iter().map(|&column| values[column] / scale).collect();
    let weights: Vec<f64> = right_columns.iter().map(|&column| z[column]).collect();
    let solution = secular::solve(&weights, |i, j| (poles[i] - poles[j]) * (poles[i] + poles[j]));
    for (&column, root) in right_columns.iter().zip(&solution.roots) {
        values[column] = (poles[root.pole].powi(2) + root.offset).sqrt() * scale;
    }
    secular::update_vectors(v, next, right_columns, solution.vectors.as_ref(), par);

    // A left vector is the matrix times its right vector. That of a deflated column `split` is the
    // one that is orthogonal to all others.
    let sign = z[split].signum();
    let left = Mat::from_fn(columns.len(), columns.len(), |row, column| {
        let pole = row.saturating_sub(deflated_count);
        match (row, column.checked_sub(deflated_count)) {
            (0, Some(_)) => -1.0,
            (_, Some(root)) => poles[pole] * solution.vectors[(pole, root)],
            (0, None) => sign,
            (_, None) => -sign * solution.z[pole] / poles[pole],
        }
    });
    if deflated_count == 1 {
        values[split] = z[split].abs() / left.col(0).norm_l2() * scale;
    }
    secular::update_vectors(u, next, &columns, left.as_ref(), par);
}
