//! Backward stability of QR, SVD and `eigh`, on generated matrices as in LAPACK's test suite.

use einsmith_core::backend::solver::Kind;
use einsmith_core::{C64, DType, Device, Element, Tensor, with_element};
use einsmith_linalg::{Truncation, eigh, qr, svd};
use fastrand::Rng;
use itertools::iproduct;
use ndarray::{Array1, Array2, ArrayViewMut2};
use rayon::prelude::*;

use crate::report::{CheckResult, Report};
use crate::selection::Selection;

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::C64, DType::C128];

/// Shapes on both sides of each threshold: the block sizes of the reflections (16², 32² and 128²
/// elements), the device's library (64² elements) and QR before an SVD (a ratio of 11 to 6).
#[rustfmt::skip]
const SHAPES: [[usize; 2]; 19] = [
    [1, 1], [2, 2], [3, 3], [1, 7], [7, 1], [16, 16], [17, 17], [32, 32], [33, 33], [64, 64],
    [65, 65], [88, 48], [89, 48], [48, 88], [48, 89], [128, 128], [130, 130], [1000, 40], [9, 3000],
];
/// Shapes on both sides of the threshold for several threads, and with a larger block size.
const LARGE_SHAPES: [[usize; 2]; 3] = [[383, 383], [384, 384], [513, 513]];
/// How many of [`MATRICES`] are also checked in [`LARGE_SHAPES`].
const LARGE_MATRIX_COUNT: usize = 2;
/// The number of random reflections that mix each side of a diagonal matrix.
const REFLECTION_COUNT: usize = 20;

/// The position of a value in a spectrum, from 0 to 1, and the type's machine epsilon.
type SpectrumFunction = fn(rng: &mut Rng, position: f64, epsilon: f64) -> f64;

#[derive(Clone, Copy)]
enum Generator {
    /// A dense matrix with these singular values, or eigenvalues up to their signs.
    Spectrum(SpectrumFunction),
    /// A graded spectrum whose largest value is near the type's maximum.
    NearOverflow,
    /// A graded spectrum whose largest value is near the type's smallest normal number.
    NearUnderflow,
    /// Real elements, by row and column. `eigh` mirrors the upper triangle.
    Elements(fn(rng: &mut Rng, row: usize, column: usize) -> f64),
}

const GRADED: SpectrumFunction = |_, position, epsilon| epsilon.powf(position);

const MATRICES: [(&str, Generator); 15] = {
    use Generator::{Elements, NearOverflow, NearUnderflow, Spectrum};
    [
        ("graded", Spectrum(GRADED)),
        ("half_rank", Spectrum(|_, position, _| f64::from(position < 0.5))),
        ("uniform", Spectrum(|rng, _, _| rng.f64())),
        ("unitary", Spectrum(|_, _, _| 1.0)),
        ("one_large", Spectrum(|_, position, epsilon| if position == 0.0 { 1.0 } else { epsilon })),
        ("tight_cluster", Spectrum(|rng, _, epsilon| 1.0 + 200.0 * epsilon * rng.f64())),
        (
            "clusters",
            Spectrum(|rng, _, epsilon| f64::from(rng.u8(..4)) + epsilon.powf(0.5 + rng.f64())),
        ),
        ("near_overflow", NearOverflow),
        ("near_underflow", NearUnderflow),
        ("zeros", Elements(|_, _, _| 0.0)),
        ("ones", Elements(|_, _, _| 1.0)),
        (
            "graded_bidiagonal",
            Elements(|rng, row, column| {
                f64::from(column == row || column == row + 1) * 10f64.powi(-rng.i32(0..19))
            }),
        ),
        // Copies of Wilkinson's W₂₁⁺, whose eigenvalues are in close pairs, with a weak coupling.
        (
            "glued_wilkinson",
            Elements(|_, row, column| match column.checked_sub(row) {
                Some(0) => (row % 21).abs_diff(10) as f64,
                Some(1) if column % 21 == 0 => 1e-8,
                Some(1) => 1.0,
                _ => 0.0,
            }),
        ),
        (
            "graded_elements",
            Elements(|rng, row, column| (rng.f64() - 0.5) * 0.1f64.powi(2 * (row + column) as i32)),
        ),
        ("sparse", Elements(|rng, _, _| f64::from(rng.u8(..40) == 0))),
    ]
};

/// Factorises each kind of matrix in each shape and type, and checks the residual, the orthogonality
/// of the vectors and the order of the values.
///
/// Both errors must be within `(30 + 4 n + m / 4) × ε`, relative, in the Frobenius norm, where n
/// is the smaller extent and m the larger.
pub fn check_factorisations(device: &Device, selection: &Selection) -> Report {
    let shaped = iproduct!(&MATRICES, SHAPES)
        .chain(iproduct!(&MATRICES[..LARGE_MATRIX_COUNT], LARGE_SHAPES));
    let cases = iproduct!([Kind::Qr, Kind::Svd, Kind::Eigh], shaped, DTYPES)
        .filter(|&(kind, (_, [rows, columns]), _)| kind != Kind::Eigh || rows == columns)
        .map(|(kind, (&(matrix, generator), shape @ [rows, columns]), dtype)| {
            let name = format!("{kind}_{matrix}_{rows}x{columns}/{dtype}");
            (name, Case { kind, generator, shape, dtype })
        });
    let run_case = |(name, case): &(String, Case)| {
        let rng = &mut selection.create_rng(name);
        Report::from_check(
            name.clone(),
            || with_element!(case.dtype, T => case.check::<T>(device, rng)),
        )
    };
    selection.select_cases(cases).par_iter().with_max_len(1).map(run_case).sum()
}

struct Case {
    kind: Kind,
    generator: Generator,
    shape: [usize; 2],
    dtype: DType,
}

impl Case {
    /// The machine epsilon, and the exponent of the largest power of two.
    fn get_type_limits(&self) -> (f64, i32) {
        match self.dtype.real() {
            DType::F32 => (f32::EPSILON.into(), f32::MAX_EXP - 1),
            _ => (f64::EPSILON, f64::MAX_EXP - 1),
        }
    }

    fn check<T: Element>(&self, device: &Device, rng: &mut Rng) -> CheckResult {
        let ([rows, columns], (epsilon, max_exponent)) = (self.shape, self.get_type_limits());
        let scale = match self.generator {
            Generator::NearOverflow => 2f64.powi(max_exponent - 3),
            Generator::NearUnderflow => 2f64.powi(8 - max_exponent),
            _ => 1.0,
        };
        let elements = self.generate_matrix(rng).mapv(|z| T::from_complex(z * scale));
        let (matrix, inner) = (device.tensor(&elements)?, rows.min(columns));
        let download = |tensor: &Tensor<T>, scale: f64| -> CheckResult<Array2<C64>> {
            Ok(tensor.to_ndarray()?.mapv(|x| x.to_complex() / scale).into_dimensionality()?)
        };
        let download_values = |tensor: &Tensor<T>| -> CheckResult<Vec<f64>> {
            Ok(tensor.to_vec()?.iter().map(|x| x.to_complex().re / scale).collect())
        };
        let scale_columns = |matrix: &Array2<C64>, values: Vec<f64>| {
            matrix * &values.into_iter().map(C64::from).collect::<Array1<_>>()
        };

        let (product, bases) = match self.kind {
            Kind::Qr => {
                let factors = qr(&matrix)?;
                let (q, r) = (download(&factors.q, 1.0)?, download(&factors.r, scale)?);
                if r.indexed_iter().any(|((row, column), &z)| row > column && z != C64::ZERO) {
                    return Err("r is not upper triangular".into());
                }
                (q.dot(&r), vec![("q", q)])
            }
            Kind::Svd => {
                let factors = svd(&matrix, Truncation::default())?;
                let (u, vh) = (download(&factors.u, 1.0)?, download(&factors.vh, 1.0)?);
                let values = download_values(&factors.s)?;
                if !values.is_sorted_by(|a, b| a >= b) || values.iter().any(|&value| value < 0.0) {
                    return Err(format!("s is not descending and non-negative: {values:?}").into());
                }
                (scale_columns(&u, values).dot(&vh), vec![("u", u), ("vh", to_adjoint(&vh))])
            }
            Kind::Eigh => {
                let factors = eigh(&matrix)?;
                let (vectors, values) =
                    (download(&factors.vectors, 1.0)?, download_values(&factors.values)?);
                if !values.is_sorted() {
                    return Err(format!("the values are not ascending: {values:?}").into());
                }
                let product = scale_columns(&vectors, values).dot(&to_adjoint(&vectors));
                (product, vec![("vectors", vectors)])
            }
        };
        let tolerance = (30 + 4 * inner + rows.max(columns) / 4) as f64 * epsilon;
        let expected = elements.mapv(|x| x.to_complex() / scale);
        check_error("the residual", product, &expected, tolerance)?;
        bases.iter().try_for_each(|(name, basis)| {
            let (label, gram) =
                (format!("the orthogonality error of {name}"), to_adjoint(basis).dot(basis));
            check_error(&label, gram, &Array2::eye(inner), tolerance)
        })
    }

    /// A matrix with a norm near 1, which is Hermitian for `eigh`.
    fn generate_matrix(&self, rng: &mut Rng) -> Array2<C64> {
        let mut matrix = match self.generator {
            Generator::Spectrum(spectrum) => self.generate_from_spectrum(spectrum, rng),
            Generator::NearOverflow | Generator::NearUnderflow => {
                self.generate_from_spectrum(GRADED, rng)
            }
            Generator::Elements(generate) => {
                Array2::from_shape_fn(self.shape, |(row, column)| generate(rng, row, column).into())
            }
        };
        if self.kind == Kind::Eigh {
            for row in 0..matrix.nrows() {
                matrix[[row, row]].im = 0.0;
                (0..row).for_each(|column| matrix[[row, column]] = matrix[[column, row]].conj());
            }
        }
        matrix
    }

    fn generate_from_spectrum(&self, spectrum: SpectrumFunction, rng: &mut Rng) -> Array2<C64> {
        let ([rows, columns], (epsilon, _)) = (self.shape, self.get_type_limits());
        let (mut matrix, inner) = (Array2::zeros(self.shape), rows.min(columns));
        for (index, element) in matrix.diag_mut().iter_mut().enumerate() {
            let position = index as f64 / (inner - 1).max(1) as f64;
            *element = C64::from(spectrum(rng, position, epsilon).copysign(rng.f64() - 0.25));
        }
        let imaginary_scale = f64::from(self.dtype.is_complex());
        let mut generate_vector = |len: usize| -> Vec<C64> {
            (0..len)
                .map(|_| C64::new(rng.f64() - 0.5, (rng.f64() - 0.5) * imaginary_scale))
                .collect()
        };
        for _ in 0..REFLECTION_COUNT {
            let left = generate_vector(rows);
            let right = match self.kind {
                Kind::Eigh => left.iter().map(C64::conj).collect(),
                _ => generate_vector(columns),
            };
            reflect_columns(matrix.view_mut(), &left);
            reflect_columns(matrix.view_mut().reversed_axes(), &right);
        }
        matrix
    }
}

/// Multiplies `matrix` on the left by the Householder reflection along `normal`.
fn reflect_columns(mut matrix: ArrayViewMut2<'_, C64>, normal: &[C64]) {
    let factor = 2.0 / normal.iter().map(C64::norm_sqr).sum::<f64>();
    for mut column in matrix.columns_mut() {
        let projection = factor * column.iter().zip(normal).map(|(x, v)| v.conj() * x).sum::<C64>();
        column.iter_mut().zip(normal).for_each(|(x, v)| *x -= v * projection);
    }
}

fn to_adjoint(matrix: &Array2<C64>) -> Array2<C64> {
    matrix.t().mapv(|z| z.conj())
}

fn check_error(
    label: &str,
    actual: Array2<C64>,
    expected: &Array2<C64>,
    tolerance: f64,
) -> CheckResult {
    let compute_norm = |matrix: &Array2<C64>| matrix.iter().map(C64::norm_sqr).sum::<f64>().sqrt();
    let (error, norm) = (compute_norm(&(actual - expected)), compute_norm(expected));
    match error <= tolerance * norm {
        true => Ok(()),
        false => Err(format!("{label} is {:.1e}, above {tolerance:.1e}", error / norm).into()),
    }
}
