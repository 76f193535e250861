//! Elementary functions without branches or tables, so that loops over them vectorise.
//!
//! Their last bits depend on whether the instruction set has a fused multiply-add.

use std::f64::consts::{FRAC_2_PI, LOG2_E, SQRT_2};

use einsmith_core::DType;
use einsmith_ir::numerics::{FloatFormat, NORMAL_TAIL_F32, NORMAL_TAIL_F64};
use fearless_simd::{Simd, SimdBase};

/// `a × b + c`, in one rounding if `S` has that: on x86, all with vectors of over 16 bytes do.
macro_rules! mul_add {
    ($a:expr, $b:expr, $c:expr) => {
        match const { S::u8s::LEN > 16 || cfg!(target_arch = "aarch64") } {
            true => ($a).mul_add($b, $c),
            false => $a * $b + $c,
        }
    };
}

/// The polynomial with these coefficients, lowest first.
macro_rules! polynomial {
    ($x:expr, $coefficients:expr) => {{
        let (x, coefficients) = ($x, const { $coefficients });
        let mut index = coefficients.len() - 1;
        let mut sum = coefficients[index];
        while index > 0 {
            index -= 1;
            sum = mul_add!(sum, x, coefficients[index]);
        }
        sum
    }};
}

macro_rules! elementary {
    ($name:ident, $dtype:ident, $tail:ident, $float:ty, $bits:ty, $signed:ty, $exp_terms:literal, $ln_terms:literal, $sin_terms:literal, $half_pi_terms:expr, $max_angle:literal) => {
        pub(super) mod $name {
            use super::*;

            const FRACTION: u32 = <$float>::MANTISSA_DIGITS - 1;
            const BIAS: $signed = <$float>::MAX_EXP as $signed - 1;
            /// ln 2 in two parts, of which the first is short enough to be multiplied exactly.
            const LN_2_HIGH: $float = 355.0 / 512.0;
            const LN_2_LOW: $float = -2.121_944_400_546_905_8e-4_f64 as $float;
            /// Adding this rounds to an integer, which is then in the low bits.
            const ROUNDER: $float = (3u64 << (FRACTION - 1)) as $float;

            /// `1/2!`, `1/3!` and so on.
            const fn compute_inverse_factorials() -> [$float; $exp_terms] {
                let (mut terms, mut term, mut index) = ([0.0; $exp_terms], 1.0f64, 0);
                while index < $exp_terms {
                    term /= (index + 2) as f64;
                    terms[index] = term as $float;
                    index += 1;
                }
                terms
            }

            /// `2/3`, `2/5` and so on.
            const fn compute_odd_fractions() -> [$float; $ln_terms] {
                let (mut terms, mut index) = ([0.0; $ln_terms], 0);
                while index < $ln_terms {
                    terms[index] = 2.0 / (2 * index + 3) as $float;
                    index += 1;
                }
                terms
            }

            /// `-1/first!`, `1/(first + 2)!` and so on.
            const fn compute_alternating_factorials(first: usize) -> [$float; $sin_terms] {
                let (mut terms, mut term, mut index) = ([0.0; $sin_terms], 1.0f64, 0);
                while index < $sin_terms {
                    let n = first + 2 * index;
                    term /= -((n * (n - 1)) as f64);
                    terms[index] = term as $float;
                    index += 1;
                }
                terms
            }

            /// The sine of `x + quadrant_offset × π/2`, or NaN if `x` is too large for the range
            /// reduction.
            #[inline(always)]
            fn shifted_sin<S: Simd>(_: S, x: $float, quadrant_offset: $bits) -> $float {
                /// π/2 in parts, all but the last of which are short enough to be multiplied exactly.
                const HALF_PI_TERMS: [$float; 4] = $half_pi_terms;
                let rounded = mul_add!(x, FRAC_2_PI as $float, ROUNDER);
                let (n, quadrant_offset) =
                    (rounded - ROUNDER, rounded.to_bits().wrapping_add(quadrant_offset));
                let mut remainder = x;
                for part in HALF_PI_TERMS {
                    remainder = mul_add!(n, -part, remainder);
                }
                let square = remainder * remainder;
                let sin = polynomial!(square, compute_alternating_factorials(3));
                let cos = polynomial!(square, compute_alternating_factorials(2));
                let (sin, cos) =
                    (mul_add!(remainder * square, sin, remainder), mul_add!(square, cos, 1.0));
                let magnitude = if quadrant_offset & 1 == 0 { sin } else { cos };
                let value = if quadrant_offset & 2 == 0 { magnitude } else { -magnitude };
                if x.abs() < $max_angle { value } else { <$float>::NAN }
            }

            #[inline(always)]
            pub fn sin<S: Simd>(simd: S, x: $float) -> $float {
                // The sum in the polynomial would lose the sign of zero.
                let value = shifted_sin(simd, x, 0);
                if x == 0.0 { x } else { value }
            }

            #[inline(always)]
            pub fn cos<S: Simd>(simd: S, x: $float) -> $float {
                shifted_sin(simd, x, 1)
            }

            /// NaN where the squares overflow or lose bits.
            #[inline(always)]
            pub fn hypot<S: Simd>(_: S, x: $float, y: $float) -> $float {
                let square = mul_add!(x, x, y * y);
                let is_large = square >= <$float>::MIN_POSITIVE / <$float>::EPSILON;
                let is_in_range =
                    (is_large & (square < <$float>::INFINITY)) | ((x == 0.0) & (y == 0.0));
                (if is_in_range { square } else { <$float>::NAN }).sqrt()
            }

            #[inline(always)]
            fn power_of_two(power: $signed) -> $float {
                <$float>::from_bits((power.wrapping_add(BIAS) as $bits) << FRACTION)
            }

            /// The `n` and `f` for which `exp(x)` is `2ⁿ (1 + f)`.
            #[inline(always)]
            fn split_exp<S: Simd>(_: S, x: $float) -> ($signed, $float) {
                let rounded = mul_add!(x, LOG2_E as $float, ROUNDER);
                let n = rounded - ROUNDER;
                let remainder = mul_add!(n, -LN_2_LOW, mul_add!(n, -LN_2_HIGH, x));
                let power = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as $signed;
                (
                    power,
                    mul_add!(
                        remainder * remainder,
                        polynomial!(remainder, compute_inverse_factorials()),
                        remainder
                    ),
                )
            }

            #[inline(always)]
            pub fn exp<S: Simd>(simd: S, x: $float) -> $float {
                const LIMIT: $float = BIAS as $float;
                let (power, fraction) = split_exp(simd, x.clamp(-LIMIT, LIMIT));
                // Two factors allow the result to overflow or to be subnormal.
                (1.0 + fraction) * power_of_two(power >> 1) * power_of_two(power - (power >> 1))
            }

            /// `exp(x) - 1`, where `exp(x)` is a normal number.
            #[inline(always)]
            pub fn exp_m1<S: Simd>(simd: S, x: $float) -> $float {
                let (power, fraction) = split_exp(simd, x);
                mul_add!(power_of_two(power), fraction, power_of_two(power) - 1.0)
            }

            #[inline(always)]
            pub fn tanh<S: Simd>(simd: S, x: $float) -> $float {
                let growth = exp_m1(simd, (2.0 * x.abs()).clamp(0.0, 40.0));
                (growth / (growth + 2.0)).copysign(x)
            }

            #[inline(always)]
            pub fn sigmoid<S: Simd>(simd: S, x: $float) -> $float {
                let decay = exp(simd, -x.abs());
                (if x < 0.0 { decay } else { 1.0 }) / (1.0 + decay)
            }

            /// `max(x, 0) - |x| Φ(-|x|)`.
            #[inline(always)]
            pub fn gelu<S: Simd>(simd: S, x: $float) -> $float {
                let a = x.abs().clamp(0.0, $tail.limit);
                // exp would amplify the rounding error of the square, which Dekker's split recovers.
                let high = <$float>::from_bits(a.to_bits() & (!0 << (FRACTION / 2 + 1)));
                let square = a * a;
                let error = mul_add!(a - high, a + high, mul_add!(high, high, -square));
                let ratio = polynomial!(a, $tail.numerator) / polynomial!(a, $tail.denominator);
                let weight = mul_add!(a * -0.5, error, a) * ratio;
                mul_add!(-weight, exp(simd, square * -0.5), if x < 0.0 { -0.0 } else { x })
            }

            #[inline(always)]
            pub fn normalizing_scale<S: Simd>(_: S, x: $float) -> $float {
                let exponent = (x.abs().to_bits() >> FRACTION) as $signed - BIAS;
                power_of_two(-exponent.min(BIAS - 1))
            }

            #[inline(always)]
            pub fn range_scale(x: $float, y: $float) -> $float {
                let [max, min, scale] = const { FloatFormat::of(DType::$dtype).range_limits() };
                let (x, y, max, min) = (x.abs(), y.abs(), max as $float, min as $float);
                let scale = if (x < min) & (y < min) { scale as $float } else { 1.0 };
                if (x > max) | (y > max) { 0.25 } else { scale }
            }

            #[inline(always)]
            pub fn ln<S: Simd>(_: S, x: $float) -> $float {
                let raised = if x < <$float>::MIN_POSITIVE { FRACTION as $signed } else { 0 };
                let bits = (x * power_of_two(raised)).to_bits() as $signed;
                let power =
                    bits.wrapping_sub(((SQRT_2 / 2.0) as $float).to_bits() as $signed) >> FRACTION;
                // x is 2ⁿ (1 + f), and ln(1 + f) is 2 atanh(s).
                let f = <$float>::from_bits(bits.wrapping_sub(power << FRACTION) as $bits) - 1.0;
                let (n, s) = ((power - raised) as i32 as $float, f / (2.0 + f));
                let tail = s * s * polynomial!(s * s, compute_odd_fractions());
                let regular = n * LN_2_HIGH + (f - (s * (f - tail) - n * LN_2_LOW));
                let special = if x < 0.0 { <$float>::NAN } else { x };
                let special = if x == 0.0 { <$float>::NEG_INFINITY } else { special };
                if (x > 0.0) & (x < <$float>::INFINITY) { regular } else { special }
            }
        }
    };
}

elementary!(
    float32,
    F32,
    NORMAL_TAIL_F32,
    f32,
    u32,
    i32,
    6,
    4,
    5,
    [1.5708008, -4.4535846e-6, -8.706138e-10, 6.223372e-14],
    6400.0
);
elementary!(
    float64,
    F64,
    NORMAL_TAIL_F64,
    f64,
    u64,
    i64,
    12,
    10,
    8,
    [1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32],
    1.6e6
);

/// Returns NaN if `x` is negative, or if `y × ln(x)` is a product of zero and infinity.
#[inline(always)]
pub(super) fn pow<S: Simd>(simd: S, x: f32, y: f32) -> f32 {
    let power = float64::exp(simd, float64::ln(simd, x.into()) * f64::from(y)) as f32;
    if x.is_sign_positive() { power } else { f32::NAN }
}

/// The polynomial is a minimax fit of `1 + ln erfc(x) / x`, weighted by its effect on the result.
#[inline(always)]
pub(super) fn erf<S: Simd>(simd: S, x: f32) -> f32 {
    const FIT: [f32; 8] = [
        -0.12837921,
        -0.63661623,
        -0.102817394,
        0.019333594,
        -2.2716813e-4,
        -1.2327153e-3,
        3.7295753e-4,
        -3.94206e-5,
    ];
    let magnitude = x.abs().clamp(0.0, 4.0);
    float32::exp_m1(simd, mul_add!(magnitude, polynomial!(magnitude, FIT), -magnitude)).copysign(x)
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    /// Special values, and seeded random values of every magnitude and sign.
    fn generate_inputs() -> impl Iterator<Item = f64> + Clone {
        let mut rng = fastrand::Rng::with_seed(1);
        let special = [0.0, 1.0, f64::INFINITY, f64::NAN, 1e-42, 1e-310, 88.7, 103.0, 709.7, 744.0];
        let random =
            (0..60_000).map(move |i| 2f64.powf((rng.f64() - 0.5) * [8.0, 24.0, 2000.0][i % 3]));
        special.into_iter().chain(random).flat_map(|x| [x, -x])
    }

    fn assert_close(
        name: &str,
        x: f64,
        actual: f64,
        expected: f64,
        [epsilon, min_subnormal]: [f64; 2],
    ) {
        let is_close = (actual - expected).abs()
            <= 3.0 * epsilon * expected.abs().min(f64::MAX) + min_subnormal;
        let is_same = actual == expected || (actual.is_nan() && expected.is_nan());
        assert!(is_close || is_same, "{name}({x:e}) is {actual:e}, not {expected:e}");
    }

    fn check_functions<S: Simd>(simd: S) {
        let double = [f64::EPSILON, f64::from_bits(1)];
        let single = [f32::EPSILON, f32::from_bits(1)].map(f64::from);
        // The range reduction has its largest error near the multiples of π/2.
        let boundaries = (1..4000).chain(1_000_000..1_004_000).map(|n| f64::from(n) / FRAC_2_PI);
        for (x, other) in generate_inputs().chain(boundaries).zip(generate_inputs().skip(7).cycle())
        {
            assert_close("exp", x, float64::exp(simd, x), x.exp(), double);
            assert_close("ln", x, float64::ln(simd, x), x.ln(), double);
            assert_close("tanh", x, float64::tanh(simd, x), x.tanh(), double);
            // These may give NaN instead of a value, though not for ordinary arguments.
            let is_ordinary = |x: f64| (1e-3..1e3).contains(&x.abs());
            let may_fall_back =
                |actual: f64| actual.is_nan() && !(is_ordinary(x) && is_ordinary(other));
            for (name, actual, expected) in [
                ("sin", float64::sin(simd, x), x.sin()),
                ("cos", float64::cos(simd, x), x.cos()),
                ("hypot", float64::hypot(simd, x, other), x.hypot(other)),
            ] {
                assert_close(
                    name,
                    x,
                    if may_fall_back(actual) { expected } else { actual },
                    expected,
                    double,
                );
            }

            let (y, z) = (x as f32, other as f32);
            let check = |name, actual: f32, expected: &dyn Fn(f64) -> f64| {
                assert_close(
                    name,
                    y.into(),
                    actual.into(),
                    (expected(y.into()) as f32).into(),
                    single,
                );
            };
            check("expf", float32::exp(simd, y), &f64::exp);
            check("lnf", float32::ln(simd, y), &f64::ln);
            check("tanhf", float32::tanh(simd, y), &f64::tanh);
            check("erff", erf(simd, y), &libm::erf);
            let check_unless_fallback = |name, actual: f32, expected: &dyn Fn(f64) -> f64| {
                if !may_fall_back(actual.into()) {
                    check(name, actual, expected);
                }
            };
            check_unless_fallback("sinf", float32::sin(simd, y), &f64::sin);
            check_unless_fallback("cosf", float32::cos(simd, y), &f64::cos);
            check_unless_fallback("hypotf", float32::hypot(simd, y, z), &|y| y.hypot(z.into()));
            check_unless_fallback("powf", pow(simd, y.abs(), z), &|y| y.abs().powf(z.into()));
        }
    }

    #[test]
    fn functions_are_within_three_epsilons() {
        for level in [Level::new(), Level::baseline()] {
            dispatch!(level, simd => check_functions(simd));
        }
    }
}
