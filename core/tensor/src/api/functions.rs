//! The functions and reductions of tensors and expressions.

use std::ops::RangeFull;

use einsmith_ir::graph::{AxisSet, Function, Reduction};
use einsmith_ir::layout::MAX_RANK;
use einsmith_ir::scalar::{Binary, Unary};
use einsmith_ir::{Element, Error};

use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::postfix::{Postfix, Term};

/// The axes of a reduction: one such as `1`, several such as `[0, 2]`, or `..` for all.
pub trait Axes {
    /// The axes, or `None` for all.
    fn list(&self) -> Option<&[usize]>;
}

impl Axes for usize {
    fn list(&self) -> Option<&[usize]> {
        Some(std::slice::from_ref(self))
    }
}

impl<const N: usize> Axes for [usize; N] {
    fn list(&self) -> Option<&[usize]> {
        Some(self)
    }
}

impl Axes for &[usize] {
    fn list(&self) -> Option<&[usize]> {
        Some(self)
    }
}

impl Axes for RangeFull {
    fn list(&self) -> Option<&[usize]> {
        None
    }
}

/// A bit for each of `axes`, unless one is repeated or no tensor could have it.
fn build_mask(axes: &[usize]) -> Option<u64> {
    axes.iter().try_fold(0, |mask, &axis| {
        (axis < MAX_RANK && mask >> axis & 1 == 0).then(|| mask | 1 << axis)
    })
}

impl<'a, T: Element> Expr<'a, T> {
    pub(super) fn apply<U: Element>(self, function: Function) -> Expr<'a, U> {
        Expr::new(self.postfix.push_map(function, U::DTYPE))
    }

    pub(super) fn apply_with<U: Element>(self, function: Function, other: Self) -> Expr<'a, U> {
        Expr::new(self.postfix.push_argument(other.postfix).push_map(function, U::DTYPE))
    }

    fn from_reduction(postfix: Postfix<'a>, reduction: Reduction, axes: Option<&[usize]>) -> Self {
        Self::new(match axes.map(|axes| build_mask(axes).ok_or(axes)).transpose() {
            Ok(axes) => postfix.push_term(
                Term::Reduce { reduction, axes: axes.map(AxisSet), keeps_axes: false },
                T::DTYPE,
            ),
            Err(axes) => {
                postfix.with_error(Error::Shape(format!("{axes:?} are not distinct axes")))
            }
        })
    }

    /// Makes the reduction before it keep its axes, with extent 1, as NumPy's `keepdims` does.
    pub fn keep_axes(self) -> Self {
        Self::new(self.postfix.keep_axes())
    }
}

/// Defines methods of expressions, and the same for tensors.
macro_rules! methods {
    ($($(#[$doc:meta])* fn $name:ident $(<$other:ident>)? ($this:ident $(, $argument:ident: $type:ty)*)
        -> $result:ty $body:block)*) => {
        impl<'a, T: Element> Expr<'a, T> {$(
            $(#[$doc])*
            pub fn $name $(<$other: Element>)? (self $(, $argument: $type)*) -> Expr<'a, $result> {
                let $this = self;
                $body
            }
        )*}

        impl<T: Element> Tensor<T> {$(
            $(#[$doc])*
            pub fn $name<'a $(, $other: Element)?>(&'a self $(, $argument: $type)*) -> Expr<'a, $result> {
                Expr::from(self).$name($($argument),*)
            }
        )*}
    };
}

methods! {
    /// The magnitude of each element.
    fn abs(x) -> T::Real { x.apply(Function::Unary(Unary::Abs)) }
    /// The real component of each element.
    fn re(x) -> T::Real { x.apply(Function::Re) }
    /// The imaginary component of each element.
    fn im(x) -> T::Real { x.apply(Function::Im) }
    /// The square root of each element.
    fn sqrt(x) -> T { x.apply(Function::Unary(Unary::Sqrt)) }
    /// e to the power of each element.
    fn exp(x) -> T { x.apply(Function::Unary(Unary::Exp)) }
    /// The natural logarithm of each element.
    fn ln(x) -> T { x.apply(Function::Unary(Unary::Ln)) }
    /// The sine of each real element.
    fn sin(x) -> T { x.apply(Function::Unary(Unary::Sin)) }
    /// The cosine of each real element.
    fn cos(x) -> T { x.apply(Function::Unary(Unary::Cos)) }
    /// The hyperbolic tangent of each real element.
    fn tanh(x) -> T { x.apply(Function::Unary(Unary::Tanh)) }
    /// The error function of each real element.
    fn erf(x) -> T { x.apply(Function::Unary(Unary::Erf)) }
    /// `1 / (1 + exp(-x))`.
    fn sigmoid(x) -> T { x.apply(Function::Sigmoid) }
    /// The greater of each element and zero.
    fn relu(x) -> T { x.apply(Function::Relu) }
    /// The Gaussian error linear unit, `x (1 + erf(x / √2)) / 2`.
    fn gelu(x) -> T { x.apply(Function::Gelu) }
    /// The approximation of `gelu` by `tanh`, which GPT-2 uses.
    fn gelu_tanh(x) -> T { x.apply(Function::GeluTanh) }
    /// Each element converted as `as` would. A real type takes the real component.
    fn cast<U>(x) -> U {
        if U::DTYPE == T::DTYPE { Expr::new(x.postfix) } else { x.apply(Function::Cast) }
    }

    /// Each real element to the power `y`.
    fn pow(x, y: impl Into<Expr<'a, T>>) -> T { Expr::new(x.postfix.raise_to(y.into().postfix, T::DTYPE)) }
    /// The greater of each pair of elements, or NaN if either is.
    fn maximum(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::Maximum), y.into()) }
    /// The lesser of each pair of elements, or NaN if either is.
    fn minimum(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::Minimum), y.into()) }
    /// 1 where `self < y`, else 0.
    fn less(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::Less), y.into()) }
    /// 1 where `self <= y`, else 0.
    fn less_equal(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::LessOrEqual), y.into()) }
    /// 1 where `self > y`, else 0.
    fn greater(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Greater, y.into()) }
    /// 1 where `self >= y`, else 0.
    fn greater_equal(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::GreaterOrEqual, y.into()) }
    /// 1 where `self == y`, else 0.
    fn equal(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::Equal), y.into()) }
    /// 1 where `self != y`, else 0.
    fn not_equal(x, y: impl Into<Expr<'a, T>>) -> T { x.apply_with(Function::Binary(Binary::NotEqual), y.into()) }
    /// `yes` where `self` is not zero, else `no`: NumPy's `where`.
    fn select<U>(x, yes: impl Into<Expr<'a, U>>, no: impl Into<Expr<'a, U>>) -> U {
        let values = x.postfix.push_argument(yes.into().postfix).push_argument(no.into().postfix);
        Expr::new(values.push_map(Function::Select, U::DTYPE))
    }

    /// The sum over `axes`.
    fn sum(x, axes: impl Axes) -> T { Expr::from_reduction(x.postfix, Reduction::Sum, axes.list()) }
    /// The mean over `axes`.
    fn mean(x, axes: impl Axes) -> T { Expr::from_reduction(x.postfix, Reduction::Mean, axes.list()) }
    /// The maximum over `axes`, or NaN if there is one.
    fn max(x, axes: impl Axes) -> T { Expr::from_reduction(x.postfix, Reduction::Max, axes.list()) }
    /// The minimum over `axes`, or NaN if there is one.
    fn min(x, axes: impl Axes) -> T { Expr::from_reduction(x.postfix, Reduction::Min, axes.list()) }
    /// The square root of the sum of squared magnitudes over `axes`.
    fn norm(x, axes: impl Axes) -> T::Real { Expr::from_reduction(x.postfix, Reduction::Norm, axes.list()) }
    /// The index of the first `max`, in row-major order over `axes`.
    fn argmax(x, axes: impl Axes) -> i64 { Expr::from_reduction(x.postfix, Reduction::ArgMax, axes.list()) }
    /// The index of the first `min`, in row-major order over `axes`.
    fn argmin(x, axes: impl Axes) -> i64 { Expr::from_reduction(x.postfix, Reduction::ArgMin, axes.list()) }
    /// `exp(x)` over its sum along `axes`, computed without overflow.
    fn softmax(x, axes: impl Axes) -> T { Expr::from_reduction(x.postfix, Reduction::Softmax, axes.list()) }
    /// `(x - mean) / sqrt(variance + epsilon)` along `axes`. Multiply and add to scale and shift it.
    fn layer_norm(x, axes: impl Axes, epsilon: f64) -> T {
        let values = x.postfix.push_argument(Postfix::from_number(epsilon.into(), T::DTYPE));
        Expr::from_reduction(values, Reduction::LayerNorm, axes.list())
    }
}
