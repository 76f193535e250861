//! Arithmetic operators, and the numbers that they take.

use std::ops::{Add, Div, Mul, Neg, Sub};

use einsmith_ir::graph::Function;
use einsmith_ir::scalar::{Binary, Unary};
use einsmith_ir::{C32, C64, Element};

use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::postfix::Postfix;

macro_rules! numbers {
    ($($number:ty: |$value:ident| $postfix:expr;)*) => {$(
        /// A number takes the type of the expression that it is in, as in Python.
        impl<T: Element> From<$number> for Expr<'_, T> {
            fn from($value: $number) -> Self {
                Self::new($postfix)
            }
        }
    )*};
}

numbers! {
    f32: |value| Postfix::from_number(f64::from(value).into(), T::DTYPE);
    f64: |value| Postfix::from_number(value.into(), T::DTYPE);
    C32: |value| Postfix::from_number(value.to_complex(), T::DTYPE);
    C64: |value| Postfix::from_number(value, T::DTYPE);
    i32: |value| Postfix::from_integer(value.into(), T::DTYPE);
    i64: |value| Postfix::from_integer(value, T::DTYPE);
}

macro_rules! operators {
    ($($operator:ident $method:ident $function:ident;)*) => {$(
        impl<'a, T: Element, R: Into<Expr<'a, T>>> $operator<R> for Expr<'a, T> {
            type Output = Self;

            fn $method(self, right: R) -> Self {
                self.apply_with(Function::Binary(Binary::$function), right.into())
            }
        }

        impl<'a, T: Element, R: Into<Expr<'a, T>>> $operator<R> for &'a Tensor<T> {
            type Output = Expr<'a, T>;

            fn $method(self, right: R) -> Expr<'a, T> {
                Expr::from(self).$method(right)
            }
        }

        // With one float and one integer type on the left, literals need no suffix.
        operators!(@left $operator $method f64 i32 C64);
    )*};
    (@left $operator:ident $method:ident $($number:ty)*) => {$(
        impl<'a, T: Element> $operator<Expr<'a, T>> for $number {
            type Output = Expr<'a, T>;

            fn $method(self, right: Expr<'a, T>) -> Expr<'a, T> {
                Expr::from(self).$method(right)
            }
        }

        impl<'a, T: Element> $operator<&'a Tensor<T>> for $number {
            type Output = Expr<'a, T>;

            fn $method(self, right: &'a Tensor<T>) -> Expr<'a, T> {
                Expr::from(self).$method(right)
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

impl<T: Element> Neg for Expr<'_, T> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Function::Unary(Unary::Negate))
    }
}

impl<'a, T: Element> Neg for &'a Tensor<T> {
    type Output = Expr<'a, T>;

    fn neg(self) -> Expr<'a, T> {
        -Expr::from(self)
    }
}
