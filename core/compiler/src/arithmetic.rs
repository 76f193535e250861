//! Functions of real and complex values, expanded into the real scalar ops that backends implement.

use std::cell::RefCell;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, TAU};
use std::ops::{Add, Div, Mul, Neg, Sub};

use einsmith_ir::DType;
use einsmith_ir::graph::{Function, Reduction};
use einsmith_ir::numerics::{FloatFormat, power_of_two};
use einsmith_ir::scalar::{self, Binary, Combiner, ScalarNode, ScalarOp, Unary};

/// The nodes of a scalar function under construction. Equal nodes are shared.
#[derive(Default)]
pub(crate) struct Nodes(pub RefCell<Vec<ScalarNode>>);

/// A handle to one node. Its operators append nodes.
#[derive(Clone, Copy)]
pub(crate) struct Real<'n> {
    nodes: &'n Nodes,
    pub id: usize,
    dtype: DType,
}

/// A value of any type. Without an imaginary component it is real, whatever its dtype.
#[derive(Clone, Copy)]
pub(crate) struct Value<'n> {
    pub re: Real<'n>,
    pub im: Option<Real<'n>>,
}

impl Nodes {
    pub fn add(&self, dtype: DType, op: ScalarOp, arguments: &[Real<'_>]) -> Real<'_> {
        let mut nodes = self.0.borrow_mut();
        let argument_pass =
            arguments.iter().map(|argument| nodes[argument.id].pass).max().unwrap_or(0);
        let pass = argument_pass + usize::from(matches!(op, ScalarOp::Reduce(_)));
        let arguments = arguments.iter().map(|argument| argument.id).collect();
        let node = ScalarNode { dtype, op, arguments, pass };
        let id = nodes.iter().position(|existing| *existing == node).unwrap_or_else(|| {
            nodes.push(node);
            nodes.len() - 1
        });
        Real { nodes: self, id, dtype }
    }

    pub fn literal(&self, value: f64, dtype: DType) -> Real<'_> {
        self.add(dtype, ScalarOp::Literal(scalar::encode_constant(value, dtype)), &[])
    }
}

impl<'n> Real<'n> {
    pub fn literal(self, value: f64) -> Self {
        self.nodes.literal(value, self.dtype)
    }

    fn unary(self, function: Unary) -> Self {
        self.nodes.add(self.dtype, ScalarOp::Unary(function), &[self])
    }

    fn binary(self, function: Binary, other: Self) -> Self {
        self.nodes.add(self.dtype, ScalarOp::Binary(function), &[self, other])
    }

    fn is_zero(self) -> Self {
        self.is_equal(0.0)
    }

    fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    fn maximum(self, other: Self) -> Self {
        self.binary(Binary::Maximum, other)
    }

    fn minimum(self, other: Self) -> Self {
        self.binary(Binary::Minimum, other)
    }

    fn is_below(self, bound: f64) -> Self {
        self.binary(Binary::Less, self.literal(bound))
    }

    fn is_above(self, bound: f64) -> Self {
        self.literal(bound).binary(Binary::Less, self)
    }

    fn is_equal(self, value: f64) -> Self {
        self.binary(Binary::Equal, self.literal(value))
    }

    fn is_finite(self) -> Self {
        self.abs().is_below(f64::INFINITY)
    }

    /// NaN stays NaN.
    fn clamp_to_finite(self) -> Self {
        let max_finite = FloatFormat::of(self.dtype).max_finite();
        self.minimum(self.literal(max_finite)).maximum(self.literal(-max_finite))
    }

    fn reciprocal(self) -> Self {
        self.literal(1.0) / self
    }

    fn is_nonzero(self) -> Self {
        let is_flag = self.nodes.0.borrow()[self.id].is_flag();
        if is_flag { self } else { self.binary(Binary::NotEqual, self.literal(0.0)) }
    }

    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype { self } else { self.nodes.add(dtype, ScalarOp::Cast, &[self]) }
    }

    /// The nearest value of the 16-bit `dtype`, as an `f32`. Only the last step rounds to nearest.
    fn round_to_16_bits(self, dtype: DType) -> Self {
        match self.dtype {
            DType::I64 => self.unary(Unary::RoundToOdd).cast(DType::F64).round_to_16_bits(dtype),
            // An `i32` that `f32` must round overflows `f16` anyway.
            DType::I32 if dtype == DType::Bf16 => self.cast(DType::F64).round_to_16_bits(dtype),
            DType::F64 => self.unary(Unary::RoundToOdd).cast(DType::F32).round_to_16_bits(dtype),
            _ => self.cast(DType::F32).unary(Unary::Round(dtype)),
        }
    }

    /// `self` is 1 or 0.
    fn select(self, on_true: Self, on_false: Self) -> Self {
        self.nodes.add(
            on_true.dtype,
            ScalarOp::Select,
            &[self.cast(on_true.dtype), on_true, on_false],
        )
    }

    pub fn reduce(self, combiner: Combiner) -> Self {
        self.nodes.add(self.dtype, ScalarOp::Reduce(combiner), &[self])
    }

    /// The result of `combiner` over this one value.
    pub fn map_term(self, combiner: Combiner) -> Self {
        let (factor, is_squared) = combiner.term_map();
        let scaled = if factor == 1.0 { self } else { self * factor };
        if is_squared { scaled * scaled } else { scaled }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $function:ident;)*) => {$(
        impl $operator for Real<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$function, other)
            }
        }

        impl $operator<f64> for Real<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$function, self.literal(other))
            }
        }
    )*};
}

operators! {
    Add add Add;
    Sub sub Subtract;
    Mul mul Multiply;
    Div div Divide;
}

impl Neg for Real<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Negate)
    }
}

impl<'n> From<Real<'n>> for Value<'n> {
    fn from(re: Real<'n>) -> Self {
        Self { re, im: None }
    }
}

impl<'n> Value<'n> {
    fn new(re: Real<'n>, im: Real<'n>) -> Self {
        Self { re, im: Some(im) }
    }

    pub fn imaginary(self) -> Real<'n> {
        self.im.unwrap_or_else(|| self.re.literal(0.0))
    }

    fn map_components(self, function: impl Fn(Real<'n>) -> Real<'n>) -> Self {
        Self { re: function(self.re), im: self.im.map(function) }
    }

    fn zip_components(
        self,
        other: Self,
        function: impl Fn(Real<'n>, Real<'n>) -> Real<'n>,
    ) -> Self {
        let im = self.im.or(other.im).map(|_| function(self.imaginary(), other.imaginary()));
        Self { re: function(self.re, other.re), im }
    }

    fn abs(self) -> Real<'n> {
        self.im.map_or_else(|| self.re.unary(Unary::Abs), |im| self.re.binary(Binary::Hypot, im))
    }

    /// A real factor scales each component separately, so that an infinite one does not make the
    /// other NaN.
    fn multiply(self, other: Self) -> Self {
        match (self.im, other.im) {
            (_, None) => self.map_components(|component| component * other.re),
            (None, _) => other.map_components(|component| self.re * component),
            (Some(b), Some(d)) => Self::new(self.re * other.re - b * d, self.re * d + b * other.re),
        }
    }

    /// The value times its [`Binary::RangeScale`], and that scale.
    fn scale_into_range(self) -> (Self, Real<'n>) {
        let scale = self.re.binary(Binary::RangeScale, self.imaginary());
        (self.map_components(|component| component * scale), scale)
    }

    fn divide(self, other: Self) -> Self {
        if other.im.is_none() {
            return self.map_components(|component| component / other.re);
        }
        // Smith's method squares nothing, and the scales keep its sums from overflowing.
        let (x, x_scale) = self.scale_into_range();
        let (y, y_scale) = other.scale_into_range();
        let is_steep = y.re.abs().binary(Binary::Less, y.imaginary().abs());
        let swap =
            |z: Self| (is_steep.select(z.imaginary(), z.re), is_steep.select(z.re, z.imaginary()));
        let ((a, b), (large, small)) = (swap(x), swap(y));
        // A divisor with two infinite components gives zero.
        let small = small.clamp_to_finite();
        let ratio = small.is_zero().select(small, small / large);
        let (divisor, product) = (large + small * ratio, a * ratio);
        let quotient = Self::new(a + b * ratio, is_steep.select(product - b, b - product));
        quotient.map_components(|component| component / divisor * (y_scale / x_scale))
    }

    fn complex_sqrt(self) -> Self {
        let (re, im) = (self.re, self.imaginary());
        let (scaled, scale) = self.scale_into_range();
        let large = ((scaled.abs() + scaled.re.abs()) * 0.5).unary(Unary::Sqrt);
        let large = large / scale.unary(Unary::Sqrt);
        // An infinite imaginary component determines the result, even if the real one is NaN.
        let is_infinite = im.abs().is_equal(f64::INFINITY);
        let small = large.is_zero().maximum(is_infinite).select(im, im / (large * 2.0));
        let large = is_infinite.select(im.abs(), large);
        // The reciprocal distinguishes -0, which is below the branch cut, from 0.
        let is_below = (im + im.reciprocal()).is_below(0.0);
        let left = Self::new(small.abs(), is_below.select(-large, large));
        left.zip_components(Self::new(large, small), |left, right| {
            re.is_below(0.0).select(left, right)
        })
    }

    fn complex_ln(self) -> Self {
        let (re, im) = (self.re, self.imaginary());
        let (scaled, scale) = self.scale_into_range();
        // Near the unit circle, rounding the magnitude would lose the result. It is ln(1 + excess) / 2.
        let (large, small) = (re.abs().maximum(im.abs()), re.abs().minimum(im.abs()));
        let excess = (large - 1.0) * (large + 1.0) + small * small;
        let (square, is_near) = (excess + 1.0, excess.abs().is_below(0.75));
        let logarithm = is_near.select(square, scaled.abs()).unary(Unary::Ln);
        let near = (logarithm + (excess - (square - 1.0)) / square) * 0.5;
        let far = logarithm - scale.unary(Unary::Ln);
        Self::new(is_near.select(near, far), im.binary(Binary::Atan2, re))
    }

    fn complex_exp(self) -> Self {
        let (re, angle) = (self.re, self.imaginary());
        // exp(re) may overflow where a component does not, so it is then applied as two factors.
        let is_large = re.is_above(FloatFormat::of(re.dtype).max_finite().ln().floor());
        let first = is_large.select(re * 0.5, re).unary(Unary::Exp);
        let second = is_large.select(first, re.literal(1.0));
        // A magnitude of zero needs no angle, which may be infinite or NaN.
        let angle = re.is_equal(f64::NEG_INFINITY).select(re.literal(0.0), angle);
        let im = angle.is_zero().select(angle, first * angle.unary(Unary::Sin) * second);
        Self::new(first * angle.unary(Unary::Cos) * second, im)
    }
}

/// Two independent normal numbers of the type `component`, from words of 63 random bits.
fn box_muller([first, second]: [Real<'_>; 2], component: DType) -> Value<'_> {
    let angle = match component {
        DType::F64 => second.cast(component) * (TAU * 0.5f64.powi(63)),
        // The radius hardly depends on the low half of its word, which is enough for an angle.
        _ => first.cast(DType::I32).cast(component) * (TAU * 0.5f64.powi(32)),
    };
    let fraction = (first.cast(component) + 0.5) * 0.5f64.powi(63);
    let radius = (fraction.unary(Unary::Ln) * -2.0).unary(Unary::Sqrt);
    Value::new(radius * angle.unary(Unary::Cos), radius * angle.unary(Unary::Sin))
}

/// `function` of `arguments`, as a `dtype`.
pub(crate) fn apply<'n>(function: Function, arguments: &[Value<'n>], dtype: DType) -> Value<'n> {
    use {Binary as B, Function as F, Unary as U};
    let (x, y) = (arguments[0], arguments[arguments.len() - 1]);
    match function {
        F::Identity => x,
        F::Unary(U::Negate) => x.map_components(Real::neg),
        F::Unary(U::Abs) => x.abs().into(),
        F::Unary(U::Sqrt) if dtype.is_complex() => x.complex_sqrt(),
        F::Unary(U::Ln) if dtype.is_complex() => x.complex_ln(),
        F::Unary(U::Exp) if x.im.is_some() => x.complex_exp(),
        F::Unary(function) => x.re.unary(function).into(),
        F::Binary(B::Multiply) => x.multiply(y),
        F::Binary(B::Divide) => x.divide(y),
        F::Binary(function @ (B::Equal | B::NotEqual)) => {
            let Value { re, im } = x.zip_components(y, |x, y| x.binary(function, y));
            let combine = if function == B::Equal { B::Minimum } else { B::Maximum };
            im.map_or(re, |im| re.binary(combine, im)).into()
        }
        F::Binary(function) => x.zip_components(y, |x, y| x.binary(function, y)),
        F::Greater => y.re.binary(B::Less, x.re).into(),
        F::GreaterOrEqual => y.re.binary(B::LessOrEqual, x.re).into(),
        F::Square => (x.re * x.re).into(),
        F::Cube => (x.re * x.re * x.re).into(),
        F::Sigmoid => x.re.unary(U::Sigmoid).into(),
        F::Relu => x.re.binary(B::Maximum, x.re.literal(0.0)).into(),
        F::Gelu => x.re.unary(U::Gelu { is_16_bit: dtype.bytes() == 2 }).into(),
        F::GeluTanh => {
            // (1 + tanh u) / 2 is sigmoid(2u), which is faster and does not cancel.
            let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            // The result is zero below -32 in every type, and -∞ × 0 would be NaN.
            let x = x.re.maximum(x.re.literal(-32.0));
            (x * (x * (x * x * (0.044715 * slope) + slope)).unary(U::Sigmoid)).into()
        }
        F::Re => x.re.into(),
        F::Im => x.imaginary().into(),
        F::Complex => Value::new(x.re, y.re),
        F::Normal => box_muller([x.re, y.re], dtype.real()),
        F::Cast => {
            let components = Value { re: x.re, im: x.im.filter(|_| dtype.is_complex()) };
            components.map_components(|component| match dtype.bytes() {
                2 => component.round_to_16_bits(dtype),
                _ => component.cast(dtype.real()),
            })
        }
        F::Select => {
            let Value { re, im } = x.map_components(Real::is_nonzero);
            let condition = im.map_or(re, |im| re.binary(B::Maximum, im));
            arguments[1].zip_components(y, |on_true, on_false| condition.select(on_true, on_false))
        }
        F::Accumulate => x.zip_components(arguments[1].multiply(y), Real::add),
    }
}

/// The loops that a reduction runs over.
pub(crate) trait ReductionLoops<'n> {
    /// `value`, reduced over these loops.
    fn reduce(&mut self, value: Real<'n>, combiner: Combiner) -> Real<'n>;

    /// The number of iterations of these loops.
    fn count(&mut self, dtype: DType) -> Real<'n>;

    /// The index of the current point, in row-major order, in the narrowest type that holds it.
    fn position(&mut self) -> Real<'n>;
}

pub(crate) fn reduce<'n>(
    reduction: Reduction,
    arguments: &[Value<'n>],
    loops: &mut impl ReductionLoops<'n>,
) -> Value<'n> {
    let Value { re: x, im } = arguments[0];
    match reduction {
        Reduction::Sum => Value {
            re: loops.reduce(x, Combiner::Sum),
            im: im.map(|im| loops.reduce(im, Combiner::Sum)),
        },
        Reduction::Mean => {
            Value { re: reduce_mean(x, loops), im: im.map(|im| reduce_mean(im, loops)) }
        }
        Reduction::Max => loops.reduce(x, Combiner::Maximum).into(),
        Reduction::Min => loops.reduce(x, Combiner::Minimum).into(),
        Reduction::Norm => reduce_norm(arguments[0], loops).into(),
        Reduction::ArgMax | Reduction::ArgMin => {
            let combiner =
                if reduction == Reduction::ArgMax { Combiner::Maximum } else { Combiner::Minimum };
            let is_best = x.binary(Binary::Equal, loops.reduce(x, combiner));
            let (is_nan, position) = (x.binary(Binary::NotEqual, x), loops.position());
            let candidate_index =
                is_best.select(position, is_nan.select(position, position.literal(f64::INFINITY)));
            loops.reduce(candidate_index, Combiner::Minimum).cast(DType::I64).into()
        }
        Reduction::Softmax => {
            let weight = (x - loops.reduce(x, Combiner::Maximum)).unary(Unary::Exp);
            (weight * (x.literal(1.0) / loops.reduce(weight, Combiner::Sum))).into()
        }
        Reduction::LayerNorm => normalize_layer(x, arguments[1].re, loops).into(),
    }
}

/// The unscaled sum divided by the count, or a scaled sum if that overflows.
fn reduce_mean<'n>(x: Real<'n>, loops: &mut impl ReductionLoops<'n>) -> Real<'n> {
    const EXPONENT: i16 = 64;
    let sum = loops.reduce(x, Combiner::Sum);
    let scaled = loops.reduce(x, Combiner::ScaledSum { exponent: -EXPONENT });
    let count = loops.count(x.dtype);
    // Rounding must not carry the mean of finite values past the largest of them.
    let rescaled = (scaled / count * power_of_two(EXPONENT.into())).clamp_to_finite();
    sum.is_finite().select(sum / count, scaled.is_finite().select(rescaled, scaled))
}

/// Blue's algorithm (1978): one pass sums the squares at three scales, of which one is in range.
fn reduce_norm<'n>(x: Value<'n>, loops: &mut impl ReductionLoops<'n>) -> Real<'n> {
    let max_exponent = FloatFormat::of(x.re.dtype).max_exponent;
    let shift = max_exponent * 3 / 4;
    let [scaled_down, unscaled, scaled_up] = [-shift, 0, shift].map(|exponent| {
        let combiner = Combiner::SumOfSquares { exponent: exponent as i16 };
        let re = loops.reduce(x.re, combiner);
        x.im.map_or(re, |im| re + loops.reduce(im, combiner))
    });
    let overflows = unscaled.is_equal(f64::INFINITY);
    // Above this bound, the squares that underflow are negligible. Below, `scaled_up` is finite.
    let underflows = unscaled.is_below(power_of_two(-max_exponent * 5 / 8));
    let select = |down, unscaled, up| overflows.select(down, underflows.select(up, unscaled));
    let [down, one, up] = [shift, 0, -shift].map(|shift| x.re.literal(power_of_two(shift)));
    select(scaled_down, unscaled, scaled_up).unary(Unary::Sqrt) * select(down, one, up)
}

/// The corrected two-pass algorithm (Chan, Golub and LeVeque, 1983), on values that are scaled by a
/// power of two so that no difference or square leaves the range.
fn normalize_layer<'n>(
    x: Real<'n>,
    epsilon: Real<'n>,
    loops: &mut impl ReductionLoops<'n>,
) -> Real<'n> {
    const EXPONENT: i16 = 32;
    let count = loops.count(x.dtype);
    let inverse_count = count.reciprocal();
    let (min, max) = (loops.reduce(x, Combiner::Minimum), loops.reduce(x, Combiner::Maximum));
    let sum = loops.reduce(x, Combiner::ScaledSum { exponent: -EXPONENT });
    // The clamp makes the estimate exact for a constant row.
    let estimate =
        (sum * (inverse_count * power_of_two(EXPONENT.into()))).maximum(min).minimum(max);
    // The lower bound keeps the scaled epsilon finite.
    let magnitude = max.maximum(-min).maximum(epsilon.minimum(x.literal(1.0)));
    let scale = magnitude.unary(Unary::NormalizingScale);
    let pivot = estimate * scale;

    let deviation = x * scale - pivot;
    let sum = loops.reduce(deviation, Combiner::Sum);
    let squares = loops.reduce(deviation, Combiner::SumOfSquares { exponent: 0 });
    // Moving the pivot to the float nearest the mean is exact where deviations are a few ulps,
    // and the variance then does not cancel.
    let offset = (pivot + sum * inverse_count) - pivot;
    let residual = sum - offset * count;
    let squares = squares - offset * (sum + residual);
    let correction = residual * inverse_count;
    let variance = ((squares - residual * correction) * inverse_count).maximum(x.literal(0.0));
    // A positive epsilon must not underflow, or a constant row would give 0 / 0.
    let floor = epsilon.is_above(0.0) * FloatFormat::of(x.dtype).min_normal();
    let factor = (variance + (epsilon * scale * scale + floor)).unary(Unary::Sqrt).reciprocal();
    (deviation - (offset + correction)) * factor
}
