//! QR, SVD and eigh.

use einsmith::linalg::{Truncation, eigh, qr, svd};
use einsmith::ndarray::{Array2, Ix2};
use einsmith::{C32, C64, Device, Element, Result, Tensor, einsum, f16, s};
use einsmith_selftest::{Selection, check_factorisations};

use crate::{assert_rejected, create_ones_tensor, on_each_device};

/// The last three are large enough for a GPU's library.
const SHAPES: [[usize; 2]; 7] = [[1, 1], [5, 3], [3, 5], [0, 3], [150, 70], [70, 150], [100, 100]];

/// A conjugated and transposed view of random values.
fn generate_matrix<T: Element>(
    device: &Device,
    [rows, columns]: [usize; 2],
    scale: f64,
) -> Result<Tensor<T>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let generate_element = || T::from_complex(C64::new(rng.f64() - 0.5, rng.f64() - 0.5) * scale);
    Ok(device
        .tensor(&Array2::from_shape_simple_fn([columns, rows], generate_element))?
        .permute([1, 0])?
        .conj())
}

fn download<T: Element>(matrix: &Tensor<T>) -> Array2<C64> {
    matrix.to_ndarray().unwrap().mapv(T::to_complex).into_dimensionality::<Ix2>().unwrap()
}

fn to_adjoint(matrix: &Array2<C64>) -> Array2<C64> {
    matrix.t().mapv(|z| z.conj())
}

fn download_values<T: Element>(vector: &Tensor<T>) -> Vec<f64> {
    vector.to_vec().unwrap().into_iter().map(|value| value.to_complex().re).collect()
}

fn to_diagonal_matrix<T: Element>(vector: &Tensor<T>) -> Array2<C64> {
    Array2::from_diag(
        &download_values(vector)
            .into_iter()
            .map(C64::from)
            .collect::<einsmith::ndarray::Array1<_>>(),
    )
}

#[track_caller]
fn assert_close(actual: Array2<C64>, expected: &Array2<C64>, tolerance: f64) {
    let compute_max = |matrix: &Array2<C64>| {
        matrix.iter().map(|z| z.norm()).max_by(f64::total_cmp).unwrap_or(0.0)
    };
    assert_eq!(actual.shape(), expected.shape());
    let error = compute_max(&(actual - expected));
    assert!(
        error <= tolerance * compute_max(expected),
        "{error:e} of {:e} in {:?}",
        compute_max(expected),
        expected.shape()
    );
}

#[track_caller]
fn assert_orthonormal(columns: &Array2<C64>, tolerance: f64) {
    assert_close(to_adjoint(columns).dot(columns), &Array2::eye(columns.ncols()), tolerance);
}

fn check_factors<T: Element>(matrix: &Tensor<T>, tolerance: f64) -> Result<()> {
    let (a, inner) = (download(matrix), matrix.shape()[0].min(matrix.shape()[1]));

    let factors = qr(matrix)?;
    let (q, r) = (download(&factors.q), download(&factors.r));
    assert!(q.ncols() == inner && r.indexed_iter().all(|((i, j), &z)| i <= j || z == C64::ZERO));
    assert_orthonormal(&q, tolerance);
    assert_close(q.dot(&r), &a, tolerance);

    let factors = svd(matrix, Truncation::default())?;
    let (u, s, vh) = (download(&factors.u), download_values(&factors.s), download(&factors.vh));
    assert!(
        s.len() == inner && s.is_sorted_by(|x, y| x >= y && *y >= 0.0) && factors.discarded == 0.0
    );
    assert_orthonormal(&u, tolerance);
    assert_orthonormal(&to_adjoint(&vh), tolerance);
    assert_close(u.dot(&to_diagonal_matrix(&factors.s)).dot(&vh), &a, tolerance);

    let square = matrix.slice(s![..inner, ..inner])?;
    let (factors, lower) = (eigh(&square)?, download(&square));
    let hermitian = Array2::from_shape_fn(lower.dim(), |(i, j)| match i.cmp(&j) {
        std::cmp::Ordering::Less => lower[[j, i]].conj(),
        std::cmp::Ordering::Equal => lower[[i, i]].re.into(),
        std::cmp::Ordering::Greater => lower[[i, j]],
    });
    let vectors = download(&factors.vectors);
    assert!(download_values(&factors.values).is_sorted());
    assert_orthonormal(&vectors, tolerance);
    assert_close(
        vectors.dot(&to_diagonal_matrix(&factors.values)).dot(&to_adjoint(&vectors)),
        &hermitian,
        tolerance,
    );
    Ok(())
}

#[test]
fn factors_are_orthonormal_and_reproduce_the_matrix() {
    on_each_device(|device| {
        for shape in SHAPES {
            check_factors(&generate_matrix::<f32>(device, shape, 1.0)?, 1e-4)?;
            check_factors(&generate_matrix::<C32>(device, shape, 1e-12)?, 1e-4)?;
            check_factors(&generate_matrix::<f64>(device, shape, 1e100)?, 1e-12)?;
            check_factors(&generate_matrix::<C64>(device, shape, 1.0)?, 1e-12)?;
        }
        Ok(())
    });
}

#[test]
fn singular_and_extreme_matrices_are_factorised() {
    on_each_device(|device| {
        let thin = generate_matrix::<f64>(device, [90, 4], 1.0)?;
        check_factors(&einsum("ik,jk->ij", [&thin, &thin]).eval()?, 1e-12)?;
        let (left, right) = (
            generate_matrix::<C64>(device, [70, 4], 1.0)?,
            generate_matrix(device, [4, 110], 1.0)?,
        );
        let wide = einsum("ik,kj->ij", [&left, &right]).eval()?;
        check_factors(&wide, 1e-12)?;
        let truncated = svd(&wide, Truncation::default().cutoff(1e-15))?;
        let rebuilt = einsum("ik,k,kj->ij", [&truncated.u, &truncated.s, &truncated.vh]).eval()?;
        assert_eq!(truncated.s.len(), 4);
        assert_close(download(&rebuilt), &download(&wide), 1e-7);
        check_factors(&create_ones_tensor::<f64>(device, &[90, 80])?, 1e-12)?;
        [0.0, 1e-300, 1e300].into_iter().try_for_each(|scale| {
            check_factors(&generate_matrix::<f64>(device, [90, 80], scale)?, 1e-12)
        })
    });
}

#[test]
fn factorisations_are_backward_stable() {
    on_each_device(|device| {
        check_factorisations(device, &Selection::default().stride(5)).assert_passed();
        Ok(())
    });
}

/// Orthonormal columns, as a tensor.
fn generate_basis(device: &Device, shape: [usize; 2], seed: u64) -> Result<Tensor<f64>> {
    Ok(qr(&device.normal(shape, seed)?)?.q)
}

#[track_caller]
fn assert_svd_reproduces(matrix: &Tensor<f64>, tolerance: f64) -> Result<Vec<f64>> {
    let factors = svd(matrix, Truncation::default())?;
    let product = einsum("ik,k,kj->ij", [&factors.u, &factors.s, &factors.vh]).eval()?;
    assert_close(download(&product), &download(matrix), tolerance);
    let values = factors.s.to_vec()?;
    assert!(values.is_sorted_by(|a, b| a >= b), "{values:?}");
    Ok(values)
}

#[test]
fn repeated_singular_values_are_accurate_and_ordered() {
    on_each_device(|device| {
        let basis = generate_basis(device, [400, 200], 1)?;
        let projector = einsum("ik,jk->ij", [&basis, &basis]).eval()?;
        for (index, value) in assert_svd_reproduces(&projector, 1e-13)?.into_iter().enumerate() {
            assert!((value - f64::from(index < 200)).abs() < 1e-13, "s[{index}] is {value}");
        }
        for seed in 0..20 {
            let factors = [device.normal([128, 64], seed)?, device.normal([64, 128], !seed)?];
            let values = assert_svd_reproduces(&einsum("ik,kj->ij", &factors).eval()?, 1e-13)?;
            assert!(values[64] < 1e-13 * values[0], "s[64] is {} for seed {seed}", values[64]);
        }
        let values = assert_svd_reproduces(&create_ones_tensor(device, &[130, 130])?, 1e-12)?;
        assert!((values[0] - 130.0).abs() < 1e-12 && values[1] < 1e-12, "{values:?}");
        Ok(())
    });
}

#[test]
fn graded_matrices_are_reproduced() {
    on_each_device(|device| {
        let bidiagonal = Array2::from_shape_fn([130, 130], |(i, j)| match j.checked_sub(i) {
            Some(0) => 0.1f64.powi(9 * i as i32 % 19),
            Some(1) => 0.1f64.powi(8 * i as i32 % 17),
            _ => 0.0,
        });
        assert_svd_reproduces(&device.tensor(&bidiagonal)?, 1e-13)?;
        for [rows, columns] in [[1000, 40], [20_000, 20]] {
            let values = (0..columns).map(|i| 1e-16f64.powf(i as f64 / (columns - 1) as f64));
            let operands = [
                generate_basis(device, [rows, columns], 1)?,
                device.tensor_from_slice([columns], &values.collect::<Vec<_>>())?,
                generate_basis(device, [columns, columns], 2)?,
            ];
            let matrix = einsum("ik,k,kj->ij", &operands).eval()?;
            assert_svd_reproduces(&matrix, 2e-13)?;
            let factors = qr(&matrix)?;
            assert_close(
                download(&factors.q).dot(&download(&factors.r)),
                &download(&matrix),
                2e-13,
            );
        }
        Ok(())
    });
}

#[test]
fn the_upper_triangle_does_not_affect_eigh() {
    on_each_device(|device| {
        let get_eigenvalue = |index: usize| (index + 1) as f64 * 1e-200;
        let matrix = Array2::from_shape_fn([70, 70], |(row, column)| match row == column {
            true => get_eigenvalue(row),
            false => f64::from(row < column) * 1e200,
        });
        for (index, value) in eigh(&device.tensor(&matrix)?)?.values.to_vec()?.iter().enumerate() {
            assert!(
                (value / get_eigenvalue(index) - 1.0).abs() < 1e-12,
                "value {index} is {value}"
            );
        }
        Ok(())
    });
}

#[test]
fn truncation_drops_the_smallest_values() {
    on_each_device(|device| {
        let matrix =
            device.tensor(&Array2::from_diag(&einsmith::ndarray::arr1(&[1.0, 0.0, -8.0, 4.0])))?;
        let all = Truncation::default();
        for (truncation, expected_values, dropped_squares) in [
            (all, &[8.0, 4.0, 1.0, 0.0][..], 0.0),
            (all.cutoff(0.0), &[8.0, 4.0, 1.0], 0.0),
            (all.cutoff(0.02), &[8.0, 4.0], 1.0),
            (all.cutoff(0.02).max_rank(1), &[8.0], 17.0),
            (all.cutoff(1.0), &[8.0], 17.0),
            (all.max_rank(0), &[], 81.0),
        ] {
            let factors = svd(&matrix, truncation)?;
            assert_eq!(factors.s.to_vec()?, expected_values);
            assert_eq!(
                [factors.u.shape(), factors.vh.shape()],
                [[4, expected_values.len()], [expected_values.len(), 4]]
            );
            assert!((factors.discarded - dropped_squares / 81.0).abs() < 1e-15, "{truncation:?}");
        }
        Ok(())
    });
}

#[test]
fn bad_matrices_are_errors() {
    on_each_device(|device| {
        assert_rejected(qr(&create_ones_tensor::<f32>(device, &[2, 2, 2])?), "qr takes a matrix");
        assert_rejected(
            qr(&create_ones_tensor::<f16>(device, &[2, 2])?),
            "qr takes f32, f64, c64 or c128, not f16",
        );
        assert_rejected(eigh(&create_ones_tensor::<f32>(device, &[2, 3])?), "square");
        let huge = device.full([80, 80], f32::MAX)?;
        assert_rejected(qr(&huge), "the result of qr overflows f32");
        assert_rejected(svd(&huge, Truncation::default()), "the result of svd overflows f32");
        assert_rejected(eigh(&huge), "the result of eigh overflows f32");
        let mut matrix = create_ones_tensor::<f32>(device, &[80, 90])?;
        assert_rejected(svd(&matrix, Truncation::default().cutoff(f64::NAN)), "from 0 to 1");
        matrix.slice_mut(s![7, 3])?.assign(&device.full([], f32::NAN)?)?;
        assert_rejected(
            svd(&matrix, Truncation::default()),
            "svd needs finite elements, but [7, 3] is NaN",
        );
        Ok(())
    });
}
