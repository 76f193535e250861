//! Rounding rules and numerical constants that the host and every backend share.

use half::{bf16, f16};

use crate::DType;
use crate::rounding::round_to_odd;
pub use crate::rounding::{F64_STICKY_MASK, I64_STICKY_MASK, round_f64_to_odd, round_i64_to_odd};

/// An `f64` whose rounding to `dtype` is the correctly rounded `value`, an `i64` or a `u64`.
pub fn convert_integer(value: impl Into<i128>, dtype: DType) -> f64 {
    let value: i128 = value.into();
    match (dtype.real(), i64::try_from(value)) {
        (DType::F64, _) => value as f64,
        (_, Ok(value)) => round_i64_to_odd(value) as f64,
        (_, Err(_)) => round_to_odd(value as u64, I64_STICKY_MASK) as f64,
    }
}

/// The `f32` nearest to `value` among those that round to the same `dtype` value as `value` does.
pub(crate) fn convert_constant(value: f64, dtype: DType) -> f32 {
    let round = |value: f32| match dtype {
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => bf16::from_f32(value).to_f32(),
    };
    let nearest = value as f32;
    match round(nearest).partial_cmp(&round(round_f64_to_odd(value) as f32)) {
        Some(std::cmp::Ordering::Less) => nearest.next_up(),
        Some(std::cmp::Ordering::Greater) => nearest.next_down(),
        _ => nearest,
    }
}

/// The normal distribution's tail `Φ(-a)` as `exp(-a²/2) P(a) / Q(a)`, for `a` from 0 to `limit`.
///
/// The coefficients, lowest first, are a minimax fit of the relative error. All are positive, so
/// the evaluation does not cancel.
pub struct NormalTail<T, const P: usize, const Q: usize> {
    /// Beyond this, `a Φ(-a)` rounds to zero.
    pub limit: T,
    /// The coefficients of `P`.
    pub numerator: [T; P],
    /// The coefficients of `Q`.
    pub denominator: [T; Q],
}

/// The fit has a relative error of 6.7e-9 before its coefficients are rounded.
pub const NORMAL_TAIL_F32: NormalTail<f32, 5, 6> = NormalTail {
    limit: 15.0,
    numerator: [0.5, 0.4385817, 0.18342078, 0.04068797, 0.004122086],
    denominator: [1.0, 1.6750484, 1.2033325, 0.4699536, 0.10199586, 0.010332422],
};

/// The fit has a relative error of 5.2e-17 before its coefficients are rounded.
pub const NORMAL_TAIL_F64: NormalTail<f64, 10, 11> = NormalTail {
    limit: 39.0,
    numerator: [
        0.5,
        0.7745743663055598,
        0.5936047759336432,
        0.2890123669497457,
        0.09755330868766153,
        0.0235770413338759,
        0.004079489316011128,
        0.0004889651754333675,
        3.711873704184239e-05,
        1.3794565096399554e-06,
    ],
    denominator: [
        1.0,
        2.347033293413978,
        2.5598711803728578,
        1.7129512999203909,
        0.7811289656611674,
        0.25456954750543964,
        0.06031761723504586,
        0.010318806130016421,
        0.0012291117189440943,
        9.304287578550706e-05,
        3.4577846906977827e-06,
    ],
};

/// The precision and range of a type that values are computed in.
#[derive(Clone, Copy)]
pub struct FloatFormat {
    /// The number of significant bits.
    pub digits: i32,
    /// Finite values are below 2 to this power.
    pub max_exponent: i32,
}

impl FloatFormat {
    /// The format of `f64` for [`DType::F64`], else that of `f32`.
    pub const fn of(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self { digits: 53, max_exponent: 1024 },
            _ => Self { digits: 24, max_exponent: 128 },
        }
    }

    /// The largest finite value.
    pub const fn max_finite(self) -> f64 {
        power_of_two(self.max_exponent - 1) * (2.0 - power_of_two(1 - self.digits))
    }

    /// The smallest positive normal value.
    pub const fn min_normal(self) -> f64 {
        power_of_two(2 - self.max_exponent)
    }

    /// For [`Binary::RangeScale`](crate::scalar::Binary::RangeScale): the magnitude above which the
    /// scale is 1/4, the one below which it is large, and that large scale.
    pub const fn range_limits(self) -> [f64; 3] {
        let min_magnitude = self.min_normal() * power_of_two(self.digits);
        [self.max_finite() / 4.0, min_magnitude, power_of_two(2 * self.digits)]
    }
}

/// 2 to an `exponent` from -1022 to 1023, exactly.
pub const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
