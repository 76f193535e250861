//! The error bounds of `docs/precision.md`, over the whole range of each type.

use std::f64::consts::FRAC_PI_2;

use einsmith_core::{C64, DType, Device, Element, Expr, with_element};
use einsmith_ir::numerics::power_of_two;
use fastrand::Rng;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use self::Operation::*;
use crate::extended::Extended;
use crate::report::{CheckResult, Report};
use crate::selection::Selection;

#[derive(Clone, Copy, Debug, PartialEq)]
#[rustfmt::skip]
enum Operation {
    Abs, Sqrt, Exp, Ln, Multiply, Divide, Pow, Sin, Cos, Tanh, Erf, Sigmoid, Gelu, GeluTanh,
    Sum, Mean, Norm, Softmax, LayerNorm, Cast,
}

#[rustfmt::skip]
const OPERATIONS: [Operation; 20] = [
    Abs, Sqrt, Exp, Ln, Multiply, Divide, Pow, Sin, Cos, Tanh, Erf, Sigmoid, Gelu, GeluTanh,
    Sum, Mean, Norm, Softmax, LayerNorm, Cast,
];

const SPECIAL_VALUES: [f64; 9] =
    [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];

/// Checks each selected function, reduction and cast against its error bound, in each type.
pub fn check_numerics(device: &Device, selection: &Selection) -> Report {
    let cases = iproduct!(OPERATIONS, DType::ALL)
        .filter(|&(operation, dtype)| operation.supports(dtype))
        .map(|case @ (operation, dtype)| (format!("{operation:?}/{dtype}").to_lowercase(), case));
    let cases = selection.select_cases(cases).into_par_iter().with_max_len(1);
    let reports = cases.map(|(name, (operation, dtype))| {
        let mut check = Check { device, operation, dtype, rng: selection.create_rng(&name) };
        Report::from_check(name, || match operation {
            Cast => check.check_casts(),
            Sum | Mean | Norm | Softmax | LayerNorm => check.check_reduction(),
            _ => check.check_function(),
        })
    });
    reports.sum()
}

impl Operation {
    fn supports(self, dtype: DType) -> bool {
        match self {
            Cast => !dtype.is_complex(),
            Abs | Sqrt | Exp | Ln | Multiply | Divide | Sum | Mean | Norm => !dtype.is_integer(),
            _ => !dtype.is_integer() && !dtype.is_complex(),
        }
    }

    /// The result in `f64`, where an argument is special or outside the domain.
    fn compute_special(self, x: f64, y: f64) -> f64 {
        match self {
            Abs => x.abs(),
            Sqrt => x.sqrt(),
            Exp => x.exp(),
            Ln => x.ln(),
            Multiply => x * y,
            Divide => x / y,
            Pow => x.powf(y),
            Sin => x.sin(),
            Cos => x.cos(),
            Tanh => x.tanh(),
            Erf => libm::erf(x),
            Sigmoid => 1.0 / (1.0 + (-x).exp()),
            _ if x < 0.0 => -0.0,
            _ => x,
        }
    }

    /// The result and its bound in epsilons.
    fn compute_real(self, x: f64, y: f64) -> (Extended, f64) {
        let wide = Extended::from(x);
        let sigmoid = |x: Extended| Extended::from(1.0) / ((-x).exp() + 1.0);
        match self {
            Abs => (wide.abs(), 0.0),
            Sqrt => (wide.sqrt(), 0.5),
            Multiply => (wide * y, 0.5),
            Divide => (wide / y, 0.5),
            Exp => (wide.exp(), 4.0),
            Ln => (wide.ln(), 4.0),
            Pow => ((wide.ln() * y).exp(), 4.0),
            Sin | Cos => (Extended::sin_cos(x)[usize::from(self == Cos)], 4.0),
            Tanh => (wide.tanh(), 4.0),
            Erf => (wide.erf_and_erfc()[0] * x.signum(), 4.0),
            Sigmoid => (sigmoid(wide), 4.0),
            Gelu => {
                let tail = (wide / Extended::from(2.0).sqrt()).erf_and_erfc()[1] * 0.5;
                (wide * if x < 0.0 { tail } else { -tail + 1.0 }, 8.0)
            }
            _ => {
                let cubic = wide + wide * wide * wide * 44715.0 / 1e6;
                let exponent = cubic * 2.0 / Extended::half_pi().sqrt();
                let estimate = 2.0 * (x + 0.044715 * x.powi(3)) / FRAC_PI_2.sqrt();
                (wide * sigmoid(exponent), 5.0 + 3.0 * (-estimate).clamp(0.0, 800.0))
            }
        }
    }

    /// The components of the result, and its bound in epsilons.
    fn compute_complex(self, x: C64, y: C64) -> ([Extended; 2], f64) {
        let [a, b, c, d] = [x.re, x.im, y.re, y.im].map(Extended::from);
        let magnitude = (a * a + b * b).sqrt();
        match self {
            Abs => ([magnitude, 0.0.into()], 4.0),
            Multiply => ([a * c - b * d, a * d + b * c], 2.0),
            Divide => ([a * c + b * d, b * c - a * d].map(|sum| sum / (c * c + d * d)), 4.0),
            Sqrt => {
                let large = ((magnitude + a.abs()) * 0.5).sqrt();
                let small = b.abs() / (large * 2.0);
                let [re, im] = if x.re < 0.0 { [small, large] } else { [large, small] };
                ([re, im * x.im.signum()], 4.0)
            }
            Exp => {
                let [sin, cos] = Extended::sin_cos(x.im);
                ([a.exp() * cos, a.exp() * sin], 8.0)
            }
            _ => ([(a * a + b * b).ln() * 0.5, Extended::atan2(x.im, x.re)], 8.0),
        }
    }
}

/// The significant bits, and the exponents of the smallest positive value and the largest power of two.
fn get_format(dtype: DType) -> (i32, i32, i32) {
    match dtype.real() {
        DType::F16 => (11, -24, 15),
        DType::Bf16 => (8, -133, 127),
        DType::F32 => (24, -149, 127),
        _ => (53, -1074, 1023),
    }
}

struct Check<'a> {
    device: &'a Device,
    operation: Operation,
    dtype: DType,
    rng: Rng,
}

impl Check<'_> {
    fn get_max_finite(&self) -> f64 {
        let (digits, _, max_exponent) = get_format(self.dtype);
        power_of_two(max_exponent) * (2.0 - power_of_two(1 - digits))
    }

    /// The nearest finite value of the type.
    fn round(&self, re: f64, im: f64) -> C64 {
        let max = self.get_max_finite();
        let value = C64::new(re.clamp(-max, max), im.clamp(-max, max));
        with_element!(self.dtype, T => T::from_complex(value).to_complex())
    }

    /// Exponents that are ordinary, at either end of the range, or anywhere in it.
    fn generate_exponent(&mut self, kind: usize) -> i32 {
        let (digits, min, max) = get_format(self.dtype);
        let ranges = [-3..=5, max - 1..=max, min..=min + 2 * digits, min..=max, -12..=10];
        self.rng.i32(ranges[kind % ranges.len()].clone())
    }

    fn generate_value(&mut self) -> C64 {
        let kinds = [0; 2].map(|_| self.rng.usize(..5));
        let first = self.generate_exponent(kinds[0]);
        let second = if self.rng.bool() { first } else { self.generate_exponent(kinds[1]) };
        let [re, im] = [first, second].map(|exponent| {
            libm::scalbn(1.0 + self.rng.f64(), exponent) * if self.rng.bool() { 1.0 } else { -1.0 }
        });
        // Logarithms cancel near 1, and exponentials leave the range near the logarithm of its end.
        match self.rng.u8(..10) {
            0 => self.round(1.0 + re.sin() * 1e-3, im.sin() * 1e-3),
            1 => self.round((self.get_max_finite().ln() + re.sin()).copysign(im), im),
            _ => self.round(re, im),
        }
    }

    fn evaluate(
        &self,
        shape: [usize; 2],
        values: [&[C64]; 2],
        axis: usize,
        epsilon: f64,
    ) -> CheckResult<Vec<C64>> {
        with_element!(self.dtype, T => {
            let upload = |values: &[C64]| {
                self.device.tensor_from_slice(shape, &values.iter().map(|&z| T::from_complex(z)).collect_vec())
            };
            let (x, y) = (&upload(values[0])?, &upload(values[1])?);
            let expression: Expr<'_, T> = match self.operation {
                Abs => x.abs().cast(),
                Sqrt => x.sqrt(),
                Exp => x.exp(),
                Ln => x.ln(),
                Multiply => x * y,
                Divide => x / y,
                Pow => x.pow(y),
                Sin => x.sin(),
                Cos => x.cos(),
                Tanh => x.tanh(),
                Erf => x.erf(),
                Sigmoid => x.sigmoid(),
                Gelu => x.gelu(),
                GeluTanh => x.gelu_tanh(),
                Sum => x.sum(axis),
                Mean => x.mean(axis),
                Norm => x.norm(axis).cast(),
                Softmax => x.softmax(axis),
                LayerNorm => x.layer_norm(axis, epsilon),
                Cast => x.cast(),
            };
            Ok(expression.eval()?.to_vec()?.into_iter().map(T::to_complex).collect())
        })
    }

    /// The error over what is allowed: `bound` epsilons of `scale`, in the type that values are
    /// computed in, and the rounding of a 16-bit store.
    fn measure_error(
        &self,
        actual: C64,
        expected: [Extended; 2],
        scale: Extended,
        bound: f64,
    ) -> f64 {
        let get_unit = |dtype, scale: Extended| {
            let (digits, min, _) = get_format(dtype);
            let (unit, floor) =
                (scale * power_of_two(1 - digits), Extended::from(libm::scalbn(1.0, min)));
            if (unit / floor).to_f64() < 1.0 { floor } else { unit }
        };
        let store = if self.dtype.bytes() == 2 { 0.504 } else { 0.0 };
        let store = get_unit(self.dtype, expected[0].abs()) * store;
        let widening = if self.dtype.bytes() == 2 && self.operation == Gelu { 256.0 } else { 0.0 };
        let allowed = get_unit(self.dtype.accumulator(), scale) * (bound + widening + 1e-6) + store;
        let errors = [actual.re, actual.im].into_iter().zip(expected).map(|(actual, expected)| {
            let max = self.get_max_finite();
            let error = ((expected - actual.clamp(-max, max)) / allowed).to_f64();
            // An infinity stands for every value beyond the largest finite one.
            let error = if actual.is_infinite() { -error * actual.signum() } else { error.abs() };
            if error.is_nan() { f64::INFINITY } else { error }
        });
        errors.fold(0.0, f64::max)
    }

    fn check_function(&mut self) -> CheckResult {
        let (operation, is_complex) = (self.operation, self.dtype.is_complex());
        let mut pairs =
            (0..2000).map(|_| (self.generate_value(), self.generate_value())).collect_vec();
        match is_complex {
            true => pairs.retain(|(x, y)| *x != C64::ZERO && *y != C64::ZERO),
            false => pairs
                .extend(iproduct!(SPECIAL_VALUES.map(C64::from), SPECIAL_VALUES.map(C64::from))),
        }
        let (x, y): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let results = self.evaluate([1, x.len()], [&x, &y], 0, 0.0)?;
        let measure = |(index, &actual): (usize, &C64)| {
            let (x, y) = (x[index], y[index]);
            let is_special = |value: f64| value == 0.0 || !value.is_finite();
            let is_special = is_special(x.re)
                || (matches!(operation, Multiply | Divide | Pow) && is_special(y.re))
                || (matches!(operation, Sqrt | Ln | Pow) && x.re < 0.0);
            let (expected, bound) = if is_complex {
                operation.compute_complex(x, y)
            } else if is_special {
                let expected = operation.compute_special(x.re, y.re);
                if expected == 0.0 || !expected.is_finite() {
                    let is_same = actual.re.to_bits() == expected.to_bits()
                        || (actual.re.is_nan() && expected.is_nan());
                    return (if is_same { 0.0 } else { f64::INFINITY }, index, expected.into());
                }
                ([expected.into(), 0.0.into()], 4.0)
            } else {
                let (expected, bound) = operation.compute_real(x.re, y.re);
                ([expected, 0.0.into()], bound)
            };
            let [re, im] = expected;
            let magnitude = (re * re + im * im).sqrt();
            // No component has a bound where the magnitude is far out of range.
            let limit = if operation == Multiply { 1.0 } else { 2.0 };
            let has_bound = !is_complex || (magnitude / self.get_max_finite()).to_f64() < limit;
            let error = if has_bound {
                self.measure_error(actual, expected, magnitude, bound)
            } else {
                0.0
            };
            (error, index, C64::new(re.to_f64(), im.to_f64()))
        };
        match results.iter().enumerate().map(measure).max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((error, index, expected)) if error > 1.0 => {
                let (x, y, actual) = (x[index], y[index], results[index]);
                Err(format!("x = {x:e}, y = {y:e} gives {actual:e}, expected {expected:e}: {error:.2} times the bound").into())
            }
            _ => Ok(()),
        }
    }

    /// A row that is signed, positive, far from zero, constant, or constant but for one ulp.
    fn generate_row(&mut self, index: usize, length: usize) -> Vec<C64> {
        let (exponent, base) = (self.generate_exponent(index / 5), 1.0 + self.rng.f64());
        let ulp = power_of_two(1 - get_format(self.dtype).0);
        let generate = |position| {
            let [re, im] = [self.rng.f64(), self.rng.f64()].map(|uniform| {
                let outlier = if position == length / 2 { ulp } else { 0.0 };
                let values = [
                    4.0 * uniform - 2.0,
                    2.0 * uniform,
                    base + uniform * 100.0 * ulp,
                    base,
                    base + outlier,
                ];
                libm::scalbn(values[index % 5], exponent)
            });
            self.round(re, im)
        };
        (0..length).map(generate).collect()
    }

    /// For each result of `row`: its components, the scale of its error, and its bound in epsilons.
    fn compute_row(&self, row: &[C64], epsilon: f64) -> Vec<([Extended; 2], Extended, f64)> {
        let (zero, count) = (Extended::from(0.0), row.len() as f64);
        let sum = |term: &dyn Fn(C64) -> Extended| row.iter().fold(zero, |sum, &z| sum + term(z));
        let square = |value: Extended| value * value;
        let bound = 4.0 + count.sqrt() * 2.0;
        match self.operation {
            Sum | Mean => {
                let divisor = if self.operation == Mean { count } else { 1.0 };
                let scale = sum(&|z| Extended::from(z.re.abs()) + z.im.abs());
                let sums = [sum(&|z| z.re.into()), sum(&|z| z.im.into())];
                let overflows =
                    self.operation == Sum && (scale / self.get_max_finite()).to_f64() > 0.99;
                Vec::from_iter(
                    (!overflows).then(|| (sums.map(|sum| sum / divisor), scale / divisor, bound)),
                )
            }
            Norm => {
                let norm = sum(&|z| square(z.re.into()) + square(z.im.into())).sqrt();
                vec![([norm, zero], norm, bound)]
            }
            Softmax => {
                let max = row.iter().fold(f64::MIN, |max, z| max.max(z.re));
                let weights = row.iter().map(|z| (Extended::from(z.re) - max).exp()).collect_vec();
                let total = weights.iter().fold(zero, |sum, &weight| sum + weight);
                let results = row.iter().zip(weights).map(|(z, weight)| {
                    ([weight / total, zero], weight / total, bound + (max - z.re).min(800.0))
                });
                results.collect()
            }
            _ => {
                let mean = sum(&|z| Extended::from(z.re) - row[0].re) / count;
                let center = |z: C64| Extended::from(z.re) - row[0].re - mean;
                let variance = sum(&|z| square(center(z))) / count;
                let deviation = (variance + epsilon).sqrt();
                // 0 / 0 has no reference.
                let results =
                    row.iter().filter(|_| (deviation * f64::MAX).to_f64() > 0.0).map(|&z| {
                        (
                            [center(z) / deviation, zero],
                            (center(z).abs() + variance.sqrt()) / deviation,
                            bound,
                        )
                    });
                results.collect()
            }
        }
    }

    fn check_reduction(&mut self) -> CheckResult {
        // Rows of one element, within a wave, across waves, and across blocks; and columns.
        let shapes = [(25, 1, 1), (25, 3, 1), (25, 768, 1), (10, 20_000, 1), (40, 300, 0)];
        for (shape_index, (row_count, length, axis)) in shapes.into_iter().enumerate() {
            // Each reference `exp` is slow.
            let row_count = if self.operation == Softmax && length > 1000 { 1 } else { row_count };
            let epsilon = [1e-5, 0.0, 1e-5, 1e-12, 1e-30][shape_index];
            let rows = (0..row_count).map(|index| self.generate_row(index, length)).collect_vec();
            let (shape, values) = match axis {
                1 => ([row_count, length], rows.concat()),
                _ => (
                    [length, row_count],
                    iproduct!(0..length, &rows).map(|(i, row)| row[i]).collect(),
                ),
            };
            let results = self.evaluate(shape, [&values; 2], axis, epsilon)?;
            for (index, row) in rows.iter().enumerate() {
                for (position, (expected, scale, bound)) in
                    self.compute_row(row, epsilon).into_iter().enumerate()
                {
                    let row_major = index * (results.len() / row_count) + position;
                    let actual =
                        results[if axis == 1 { row_major } else { position * row_count + index }];
                    let error = self.measure_error(actual, expected, scale, bound);
                    if error > 1.0 {
                        let (x, expected) = (row[position], expected[0].to_f64());
                        return Err(format!("shape {shape:?}, axis {axis}, row {index}, element {position} ({x:e}) gives {actual:e}, expected {expected:e}: {error:.2} times the bound").into());
                    }
                }
            }
        }
        Ok(())
    }

    /// Casts to each float, of values at and beside the midpoints between its neighbouring values.
    fn check_casts(&mut self) -> CheckResult {
        let source = self.dtype;
        for target in [DType::F16, DType::Bf16, DType::F32, DType::F64] {
            let (digits, min, max) = get_format(target);
            let mut generate = |_| {
                let bits = if source == DType::I32 { 31 } else { 63 };
                let midpoint = (self.rng.u64(..) | 1 << 63) >> (63 - digits) << (62 - digits);
                let step = (1i64 << self.rng.u32(..(62 - digits) as u32)) * self.rng.i64(-1..=1);
                let integer =
                    (midpoint as i64).saturating_add(step) * if self.rng.bool() { 1 } else { -1 };
                match source.is_integer() {
                    true => (integer >> self.rng.u32(63 - bits..50), 0),
                    false => {
                        let exponent = self.rng.i32(min - 2..=max + 1) - 62;
                        let value = self.round(libm::scalbn(integer as f64, exponent), 0.0).re;
                        let (fraction, exponent) = libm::frexp(value);
                        (libm::scalbn(fraction, 53) as i64, exponent - 53)
                    }
                }
            };
            let values = (0..2000).map(&mut generate).collect_vec();
            let results =
                with_element!(source, S => cast_values::<S>(self.device, &values, target)?);
            for (&(integer, exponent), actual) in values.iter().zip(results) {
                // Round to nearest, ties to even, in integers.
                let length = 64 - integer.unsigned_abs().leading_zeros() as i32;
                let shift = (length - digits).max(min - exponent).clamp(0, 100);
                let doubled = i128::from(integer.unsigned_abs()) * 2;
                let rounded =
                    (doubled + (1 << shift) - 1 + (doubled >> (shift + 1) & 1)) >> (shift + 1);
                let magnitude = libm::scalbn(rounded as f64, exponent + shift);
                let magnitude =
                    if magnitude >= libm::scalbn(2.0, max) { f64::INFINITY } else { magnitude };
                let expected = magnitude.copysign(integer as f64);
                if actual != expected {
                    return Err(format!(
                        "{integer} × 2^{exponent} as {target} is {actual:e}, expected {expected:e}"
                    )
                    .into());
                }
            }
        }
        Ok(())
    }
}

/// Casts each `integer × 2^exponent`, which is a value of `S`, to `target` on `device`.
fn cast_values<S: Element>(
    device: &Device,
    values: &[(i64, i32)],
    target: DType,
) -> CheckResult<Vec<f64>> {
    let convert = |&(integer, exponent): &(i64, i32)| match S::DTYPE {
        DType::I64 => einsmith_core::Scalar::new(integer).get(),
        _ => S::from_complex(libm::scalbn(integer as f64, exponent).into()),
    };
    let x = device.tensor_from_slice([values.len()], &values.iter().map(convert).collect_vec())?;
    let widened: Expr<'_, f64> = with_element!(target, T => x.cast::<T>().cast());
    Ok(widened.eval()?.to_vec()?)
}
