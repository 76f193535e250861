//! Elementwise expressions and reductions, each with its reference on the host.

use einsmith_core::{C64, DType, Element, Expr, Tensor};
use ndarray::{ArrayD, ArrayView1, Zip};

/// A function of two operands, the second of which broadcasts to the first.
#[derive(Clone, Copy, Debug)]
pub enum TestFunction {
    Arithmetic,
    Comparisons,
    /// The functions that also support complex numbers.
    Analytic,
    RealFunctions,
    Activations,
    Sum(&'static [usize]),
    Extremes(&'static [usize]),
    ArgMax(&'static [usize]),
    /// Two reductions in one pass, and an operand that is read after it.
    MeanAndNorm(&'static [usize]),
    Softmax(&'static [usize]),
    LayerNorm(&'static [usize]),
}

/// Applies `function` to each row of `x` along `axes`. It returns one value, or one for each input.
fn map_rows(
    x: &ArrayD<C64>,
    axes: &[usize],
    function: impl Fn(ArrayView1<'_, C64>) -> Vec<C64>,
) -> ArrayD<C64> {
    let mut order: Vec<_> = (0..x.ndim()).collect();
    order.sort_by_key(|axis| axes.contains(axis));
    let moved = x.view().permuted_axes(order.clone());
    let length = axes.iter().map(|&axis| x.shape()[axis]).product();
    let elements: Vec<_> = moved.iter().copied().collect();
    let results: Vec<_> = elements.chunks(length).flat_map(|row| function(row.into())).collect();
    let mut shape = moved.shape().to_vec();
    if results.len() < x.len() {
        shape[x.ndim() - axes.len()..].fill(1);
    }
    let inverse_order: Vec<_> =
        (0..x.ndim()).flat_map(|i| order.iter().position(|&index| index == i)).collect();
    ArrayD::from_shape_vec(shape, results)
        .expect("rows have one length")
        .permuted_axes(inverse_order)
}

fn compute_max(row: ArrayView1<'_, C64>) -> f64 {
    row.fold(f64::MIN, |max, value| max.max(value.re))
}

impl TestFunction {
    pub fn supports(self, dtype: DType) -> bool {
        match self {
            Self::Arithmetic | Self::Sum(_) => true,
            Self::Comparisons | Self::Extremes(_) | Self::ArgMax(_) => !dtype.is_complex(),
            Self::Analytic | Self::MeanAndNorm(_) => !dtype.is_integer(),
            _ => !dtype.is_complex() && !dtype.is_integer(),
        }
    }

    /// Whether integer inputs give a result that is only rounded to the output's type.
    pub fn is_exact(self) -> bool {
        self.supports(DType::I32)
    }

    /// The largest value to generate. A maximum or minimum is a useful test only if it is rare.
    pub fn get_max_value(self) -> i64 {
        if matches!(self, Self::Extremes(_) | Self::ArgMax(_)) { 250 } else { 4 }
    }

    pub fn build_expression<'a, T: Element>(
        self,
        x: &'a Tensor<T>,
        y: &'a Tensor<T>,
    ) -> Expr<'a, T> {
        match self {
            Self::Arithmetic => (x - 2) * y - -x * 3 + x.equal(y) + x.im().cast() - y.re().cast(),
            Self::Comparisons => {
                x.less(y).select(x.maximum(1), y.abs().cast()) + x.greater_equal(y) * x.minimum(y)
                    - x.less_equal(0) * 5
                    + x.greater(y).not_equal(y.relu()) * 7
                    + (x.cast::<f64>() * 0.7).cast::<i32>().cast()
            }
            Self::Analytic => (x * 0.25).exp() / y + (x * x).sqrt() - (x * x).ln() + y.abs().cast(),
            Self::RealFunctions => {
                (x / y).erf() + x.sin() * y.cos() + (x * 0.3).tanh() + (x * x).pow(y * 0.125)
            }
            Self::Activations => (x / y).gelu() - (y / x).gelu_tanh() * 2.0 + (x * y).sigmoid(),
            Self::Sum(axes) => (x * y).sum(axes).keep_axes(),
            Self::Extremes(axes) => x.max(axes).keep_axes() - x.min(axes).keep_axes(),
            Self::ArgMax(axes) => x.argmax(axes).keep_axes().cast(),
            Self::MeanAndNorm(axes) => {
                x.mean(axes).keep_axes() * y + x.norm(axes).keep_axes().cast()
            }
            Self::Softmax(axes) => (x + y + 200).softmax(axes) * 1000,
            Self::LayerNorm(axes) => x.layer_norm(axes, 0.5) * y + 1,
        }
    }

    pub fn compute_expected(self, x: &ArrayD<C64>, y: &ArrayD<C64>) -> ArrayD<C64> {
        let map_complex = |function: fn(C64, C64) -> C64| {
            Zip::from(x).and_broadcast(y).map_collect(|&x, &y| function(x, y))
        };
        let map_real = |function: fn(f64, f64) -> f64| {
            Zip::from(x).and_broadcast(y).map_collect(|x, y| C64::from(function(x.re, y.re)))
        };
        let mean = |row: ArrayView1<'_, C64>| row.sum() / row.len() as f64;
        let norm = |row: ArrayView1<'_, C64>| row.map(C64::norm_sqr).sum().sqrt();
        match self {
            Self::Arithmetic => {
                map_complex(|x, y| (x - 2.0) * y + x * 3.0 + f64::from(x == y) + x.im - y.re)
            }
            Self::Comparisons => map_real(|x, y| {
                (if x < y { x.max(1.0) } else { y.abs() }) + f64::from(x >= y) * x.min(y)
                    - f64::from(x <= 0.0) * 5.0
                    + f64::from(f64::from(x > y) != y.max(0.0)) * 7.0
                    + (x * 0.7).trunc()
            }),
            Self::Analytic => {
                map_complex(|x, y| (x * 0.25).exp() / y + (x * x).sqrt() - (x * x).ln() + y.norm())
            }
            Self::RealFunctions => map_real(|x, y| {
                libm::erf(x / y) + x.sin() * y.cos() + (x * 0.3).tanh() + (x * x).powf(y * 0.125)
            }),
            Self::Activations => map_real(|x, y| {
                let (u, v, slope) = (x / y, y / x, (2.0 / std::f64::consts::PI).sqrt());
                u / 2.0 * (1.0 + libm::erf(u / 2f64.sqrt()))
                    - v * (1.0 + (slope * (v + 0.044715 * v.powi(3))).tanh())
                    + 1.0 / (1.0 + (-x * y).exp())
            }),
            Self::Sum(axes) => map_rows(&(x * y), axes, |row| vec![row.sum()]),
            Self::Extremes(axes) => map_rows(x, axes, |row| {
                vec![(compute_max(row) + compute_max((-&row).view())).into()]
            }),
            Self::ArgMax(axes) => map_rows(x, axes, |row| {
                let max = compute_max(row);
                vec![(row.iter().take_while(|value| value.re < max).count() as f64).into()]
            }),
            Self::MeanAndNorm(axes) => {
                map_rows(x, axes, |row| vec![mean(row)]) * y
                    + map_rows(x, axes, |row| vec![norm(row).into()])
            }
            Self::Softmax(axes) => map_rows(&(x + y), axes, |row| {
                let weights = row.mapv(C64::exp);
                (&weights * (1000.0 / weights.sum())).to_vec()
            }),
            Self::LayerNorm(axes) => {
                let normalised = map_rows(x, axes, |row| {
                    let centred = &row - mean(row);
                    let variance = norm(centred.view()).powi(2) / row.len() as f64;
                    (centred / (variance + 0.5).sqrt()).to_vec()
                });
                normalised * y + 1.0
            }
        }
    }
}
