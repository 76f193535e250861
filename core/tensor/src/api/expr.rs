//! Expressions: built without failing, and evaluated as one program.

use std::marker::PhantomData;

use einsmith_ir::{DType, Element, Precision, Result, Scalar};
use num_traits::One;

use super::tensor::Tensor;
use crate::backend::KernelInfo;
use crate::runtime::postfix::{Callee, Postfix};
use crate::runtime::profile::list_kernels;

/// A computation that has not run yet, over borrowed tensors.
///
/// It is a contraction, or is built from those, tensors and numbers by operators and methods.
/// [`eval`](Self::eval) runs it into a new tensor; [`Tensor::assign`] and [`Tensor::accumulate`]
/// run it into an existing one. Any error in it is reported then. A subexpression that occurs
/// several times is computed once.
#[must_use = "an expression does nothing until it is evaluated"]
#[derive(Clone)]
pub struct Expr<'a, T: Element> {
    pub(crate) postfix: Postfix<'a>,
    element: PhantomData<T>,
}

/// Contracts `operands` as NumPy's `einsum` does.
///
/// The notation has a term of letters for each operand, an optional `...` in each term for
/// broadcast axes, and an optional `->` with the output's term.
pub fn einsum<'a, T: Element>(
    notation: &'a str,
    operands: impl IntoIterator<Item = &'a Tensor<T>>,
) -> Expr<'a, T> {
    Expr::from_call(Callee::Einsum(notation), operands)
}

/// Multiplies matrices as NumPy's `matmul` does: leading axes broadcast, and vectors are allowed.
pub fn matmul<'a, T: Element>(left: &'a Tensor<T>, right: &'a Tensor<T>) -> Expr<'a, T> {
    Expr::from_call(Callee::Matmul, [left, right])
}

impl<'a, T: Element> From<&'a Tensor<T>> for Expr<'a, T> {
    fn from(tensor: &'a Tensor<T>) -> Self {
        Self::new(Postfix::from_view(&tensor.view))
    }
}

impl<'a, T: Element> Expr<'a, T> {
    pub(super) fn new(postfix: Postfix<'a>) -> Self {
        Self { postfix, element: PhantomData }
    }

    pub(super) fn from_call(
        callee: Callee<'a>,
        operands: impl IntoIterator<Item = &'a Tensor<T>>,
    ) -> Self {
        Self::new(Postfix::from_call(
            callee,
            operands.into_iter().map(|tensor| &tensor.view),
            T::DTYPE,
        ))
    }

    /// Allows its contractions a lower precision than the full one, which is the default.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.postfix.set_precision(precision);
        self
    }

    /// Multiplies the result by `alpha`, at no extra pass over memory.
    pub fn scale(mut self, alpha: T::Accumulator) -> Self {
        let factor = Scalar::new(alpha);
        if !self.postfix.is_product() {
            return Self::new(self.postfix.multiply(factor));
        }
        let product: T::Accumulator = match (self.postfix.get_scale(), T::DTYPE) {
            (None, _) => alpha,
            (Some(previous), DType::I32) => {
                Scalar::new(previous.get::<i32>().wrapping_mul(factor.get())).get()
            }
            (Some(previous), DType::I64) => {
                Scalar::new(previous.get::<i64>().wrapping_mul(factor.get())).get()
            }
            (Some(previous), _) => previous.get::<T::Accumulator>() * alpha,
        };
        self.postfix.set_scale((!product.is_one()).then(|| Scalar::new(product)));
        self
    }

    /// Computes the result, as a new row-major tensor.
    pub fn eval(self) -> Result<Tensor<T>> {
        self.postfix.evaluate().map(Tensor::new)
    }

    /// What [`eval`](Self::eval) would launch now, in order. The call counts as a use of the shapes.
    pub fn kernels(&self) -> Result<Vec<KernelInfo>> {
        Ok(list_kernels(&self.postfix.bind_program(None)?.compiled.program))
    }
}
