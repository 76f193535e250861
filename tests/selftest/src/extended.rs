//! Reference arithmetic with about 100 significant bits and no overflow or underflow.

use std::f64::consts::{FRAC_PI_2, LN_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

/// The finite value `(high + low) × 2^exponent`, with `|high|` in [0.5, 1) or zero.
#[derive(Clone, Copy, Debug)]
pub struct Extended {
    high: f64,
    low: f64,
    exponent: i32,
}

/// The rounded sum and its rounding error.
fn add_exactly(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let rounded_b = sum - a;
    (sum, (a - (sum - rounded_b)) + (b - rounded_b))
}

impl From<f64> for Extended {
    fn from(value: f64) -> Self {
        Self::new(value, 0.0, 0)
    }
}

impl<R: Into<Self>> Add<R> for Extended {
    type Output = Self;

    fn add(self, other: R) -> Self {
        let other = other.into();
        let exponent = self.exponent.max(other.exponent);
        let align = |x: Self| [x.high, x.low].map(|word| libm::scalbn(word, x.exponent - exponent));
        let (a, b) = (align(self), align(other));
        let (sum, error) = add_exactly(a[0], b[0]);
        Self::new(sum, error + (a[1] + b[1]), exponent)
    }
}

impl<R: Into<Self>> Sub<R> for Extended {
    type Output = Self;

    fn sub(self, other: R) -> Self {
        Self::add(self, -other.into())
    }
}

impl<R: Into<Self>> Mul<R> for Extended {
    type Output = Self;

    fn mul(self, other: R) -> Self {
        let other = other.into();
        let product = self.high * other.high;
        let cross = self.high * other.low + self.low * other.high;
        let error = self.high.mul_add(other.high, -product) + cross;
        Self::new(product, error, self.exponent + other.exponent)
    }
}

impl<R: Into<Self>> Div<R> for Extended {
    type Output = Self;

    fn div(self, other: R) -> Self {
        let other = other.into();
        let estimate = |x: Self| Self::new(x.high / other.high, 0.0, x.exponent - other.exponent);
        estimate(self) + estimate(self - estimate(self) * other)
    }
}

impl Neg for Extended {
    type Output = Self;

    fn neg(self) -> Self {
        Self { high: -self.high, low: -self.low, ..self }
    }
}

impl Extended {
    fn new(high: f64, low: f64, exponent: i32) -> Self {
        let (high, low) = add_exactly(high, low);
        let (high, shift) = libm::frexp(high);
        // Zero has the lowest exponent, so that a sum aligns to the other term.
        let exponent = if high == 0.0 { -(1 << 20) } else { exponent + shift };
        Self { high, low: libm::scalbn(low, -shift), exponent }
    }

    pub fn half_pi() -> Self {
        Self::new(FRAC_PI_2, 6.123233995736766e-17, 0)
    }

    fn ln_2() -> Self {
        Self::new(LN_2, 2.3190468138462996e-17, 0)
    }

    pub fn to_f64(self) -> f64 {
        libm::scalbn(self.high, self.exponent)
    }

    pub fn abs(self) -> Self {
        if self.high < 0.0 { -self } else { self }
    }

    pub fn sqrt(self) -> Self {
        let root = (self.high * f64::from(1 + (self.exponent & 1))).sqrt();
        let root = Self::new(root, 0.0, self.exponent >> 1);
        if self.high == 0.0 { self } else { (root + self / root) * 0.5 }
    }

    /// The sum of `count` terms from `self`, each the previous one times `ratio(index)`.
    fn sum_series(self, count: u8, ratio: impl Fn(f64) -> Self) -> Self {
        (1..count).rfold(self, |sum, index| self + sum * ratio(index.into()))
    }

    /// It saturates far outside the range of `f64`.
    pub fn exp(self) -> Self {
        if self.to_f64().abs() > 5000.0 {
            return Self::from(5000f64.copysign(self.high)).exp();
        }
        let power = (self.to_f64() / LN_2).round();
        let rest = self - Self::ln_2() * power;
        let sum = Self::from(1.0).sum_series(22, |index| rest / index);
        Self { exponent: sum.exponent + power as i32, ..sum }
    }

    pub fn ln(self) -> Self {
        let offset = (self - 1.0).to_f64();
        let far = self.high.ln() + f64::from(self.exponent) * LN_2;
        let estimate = Self::from(if offset.abs() < 0.5 { offset.ln_1p() } else { far });
        estimate + (self / estimate.exp() - 1.0)
    }

    pub fn tanh(self) -> Self {
        let x = self * 2.0;
        let is_small = x.to_f64().abs() < 0.3;
        let growth =
            if is_small { x.sum_series(22, |index| x / (index + 1.0)) } else { x.exp() - 1.0 };
        growth / (growth + 2.0)
    }

    /// The sine and the cosine. Angles over 2²⁴ take `libm`'s, which are within one ulp of `f64`.
    pub fn sin_cos(angle: f64) -> [Self; 2] {
        if angle.abs() > f64::from(1 << 24) {
            return [libm::sin(angle), libm::cos(angle)].map(Self::from);
        }
        let quadrant = (angle / FRAC_PI_2).round();
        let x = Self::from(angle) - Self::half_pi() * quadrant;
        let sin = x.sum_series(15, |index| -x * x / (2.0 * index * (2.0 * index + 1.0)));
        let cos = (-sin * sin + 1.0).sqrt();
        [[sin, cos], [cos, -sin], [-sin, -cos], [-cos, sin]][quadrant.rem_euclid(4.0) as usize]
    }

    pub fn atan2(y: f64, x: f64) -> Self {
        let estimate = y.atan2(x);
        let [sin, cos] = Self::sin_cos(estimate);
        (cos * y - sin * x) / (cos * x + sin * y) + estimate
    }

    /// `erf` and `erfc` of the magnitude, by a power series and a continued fraction.
    pub fn erf_and_erfc(self) -> [Self; 2] {
        let x = self.abs();
        let density = (-x * x).exp() / (Self::half_pi() * 2.0).sqrt();
        if x.to_f64() < 3.0 {
            let erf = density * 2.0 * x.sum_series(70, |index| x * x / (index + 0.5));
            return [erf, -erf + 1.0];
        }
        let erfc = density / (1..80).rfold(x, |tail, n| x + Self::from(f64::from(n) / 2.0) / tail);
        [-erfc + 1.0, erfc]
    }
}
