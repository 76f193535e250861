//! An expression as a flat postfix list with inline storage, and with its element types erased.
//!
//! Building one allocates nothing in the common case. Its graph is made only on a cache miss.

use std::sync::Arc;

use einsmith_ir::convolution::{ConvolutionSettings, Pass};
use einsmith_ir::graph::{AxisSet, Function, Reduction};
use einsmith_ir::network::{MAX_OPERANDS, Network};
use einsmith_ir::numerics;
use einsmith_ir::scalar::{self, Binary};
use einsmith_ir::{C64, DType, Element, Error, Precision, Scalar, with_element};
use smallvec::SmallVec;

use super::plan_spec::PlanSpec;
use super::view::View;

/// The maximum number of operations in one expression. Each use of a tensor or a number is one.
pub const MAX_OPERATIONS: usize = 256;

/// The notation of a copy.
const IDENTITY: &str = "...";

/// What a [`Call`] applies to its operands.
#[derive(Clone, Copy)]
pub(crate) enum Callee<'a> {
    Einsum(&'a str),
    Matmul,
    /// It is only planned, and never looked up in a cache.
    Network(&'a Arc<Network>),
    /// The last field is the shape of a gradient, which its operands leave open.
    Convolution(&'a ConvolutionSettings, Pass, &'a [usize]),
    Plan(&'a PlanSpec),
}

/// A function of whole tensors.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub callee: Callee<'a>,
    /// How many of the next operands it consumes.
    pub operand_count: u32,
    /// Whether it consumes the next scalar as its factor.
    pub is_scaled: bool,
    /// `None` stands for a plan's own precision, or else for the full one.
    pub precision: Option<Precision>,
}

/// One operation. It pops its arguments, and consumes operands and scalars in their order.
#[derive(Clone, Copy)]
pub(crate) enum Term<'a> {
    /// The elements of the next operand.
    Tensor,
    /// The offsets of the next operand's elements, which are never read.
    Iota,
    /// The next operand's elements, each displaced by the offset that the argument gives.
    Gather,
    /// The next scalar, or the next two if it has an imaginary component.
    Number {
        is_complex: bool,
    },
    Map(Function),
    /// `None` stands for all axes.
    Reduce {
        reduction: Reduction,
        axes: Option<AxisSet>,
        keeps_axes: bool,
    },
    Call(Call<'a>),
}

#[derive(Clone)]
pub(crate) struct Postfix<'a> {
    /// Each with the type of its result.
    pub(super) terms: SmallVec<(Term<'a>, DType), 3>,
    pub(super) operands: SmallVec<&'a View, 6>,
    pub(super) scalars: SmallVec<Scalar, 2>,
    /// The first error that was found while it was built.
    pub(super) error: Option<Box<Error>>,
}

impl<'a> Postfix<'a> {
    #[inline]
    fn from_term(term: Term<'a>, dtype: DType) -> Self {
        Self {
            terms: [(term, dtype)].into(),
            operands: SmallVec::new(),
            scalars: SmallVec::new(),
            error: None,
        }
    }

    #[inline]
    pub fn from_call(
        callee: Callee<'a>,
        operands: impl IntoIterator<Item = &'a View>,
        dtype: DType,
    ) -> Self {
        let operands: SmallVec<_, _> = operands.into_iter().take(MAX_OPERANDS + 1).collect();
        let call = Call {
            callee,
            operand_count: operands.len() as u32,
            is_scaled: false,
            precision: None,
        };
        let mut postfix = Self { operands, ..Self::from_term(Term::Call(call), dtype) };
        if let Callee::Plan(plan) = callee {
            postfix.scalars.extend(&plan.settings.scalars);
        }
        postfix
    }

    /// A copy of `view`. Alone it is a contraction, whose kernels are specialised to its strides.
    #[inline]
    pub fn from_view(view: &'a View) -> Self {
        Self::from_call(Callee::Einsum(IDENTITY), [view], view.dtype)
    }

    /// The offset of each of `view`'s elements from its element zero.
    pub fn from_offsets(view: &'a View) -> Self {
        Self { operands: [view].into(), ..Self::from_term(Term::Iota, DType::I64) }
    }

    /// `value` as a `dtype`. It is an error if that drops a fraction or an imaginary component.
    pub fn from_number(value: C64, dtype: DType) -> Self {
        if dtype.is_integer() && value == C64::from(value.re as i64 as f64) {
            return Self::from_integer(value.re as i64, dtype);
        }
        let is_complex = value.im != 0.0 || (dtype.is_complex() && value.im.is_sign_negative());
        let encode =
            |component| Scalar::from_bits(scalar::encode_constant(component, dtype.real()));
        let mut postfix = Self::from_term(Term::Number { is_complex }, dtype);
        postfix.scalars.push(encode(value.re));
        postfix.scalars.extend(is_complex.then(|| encode(value.im)));
        match (is_complex, dtype.is_complex(), dtype.is_integer()) {
            (true, false, _) => postfix.with_error(describe_invalid_number(value, dtype)),
            (.., true) => postfix.with_error(describe_invalid_number(value.re, dtype)),
            _ => postfix,
        }
    }

    pub fn from_integer(value: i64, dtype: DType) -> Self {
        let from_scalar = |scalar| Self {
            scalars: [scalar].into(),
            ..Self::from_term(Term::Number { is_complex: false }, dtype)
        };
        match (dtype, i32::try_from(value)) {
            (DType::I64, _) => from_scalar(Scalar::new(value)),
            (DType::I32, Ok(value)) => from_scalar(Scalar::new(value)),
            (DType::I32, Err(_)) => {
                from_scalar(Scalar::ZERO).with_error(describe_invalid_number(value, dtype))
            }
            _ => Self::from_number(C64::from(numerics::convert_integer(value, dtype)), dtype),
        }
    }

    /// The type of the result.
    pub fn dtype(&self) -> DType {
        self.terms[self.terms.len() - 1].1
    }

    /// The call, if the expression is nothing else.
    #[inline]
    pub fn as_call(&self) -> Option<&Call<'a>> {
        match &self.terms[..] {
            [(Term::Call(call), _)] => Some(call),
            _ => None,
        }
    }

    /// Whether the expression is one product, which applies alpha and beta at its own store.
    pub fn is_product(&self) -> bool {
        self.as_call().is_some_and(|call| match call.callee {
            Callee::Plan(plan) => plan.is_product(),
            _ => true,
        })
    }

    /// The factor of an expression that [is a product](Self::is_product), unless that is one.
    pub fn get_scale(&self) -> Option<Scalar> {
        self.as_call().filter(|call| call.is_scaled).map(|_| self.scalars[0])
    }

    /// Replaces that factor.
    pub fn set_scale(&mut self, scale: Option<Scalar>) {
        if let [(Term::Call(call), _)] = &mut self.terms[..] {
            call.is_scaled = scale.is_some();
            self.scalars = scale.into_iter().collect();
        }
    }

    pub fn set_precision(&mut self, precision: Precision) {
        for (term, _) in &mut self.terms {
            if let Term::Call(call) = term {
                call.precision = Some(precision);
            }
        }
    }

    /// The same value as an argument of other operations, to which a copy is just its tensor.
    #[inline]
    pub fn into_argument(mut self) -> Self {
        let Some(&Call { callee: Callee::Einsum(IDENTITY), operand_count: 1, .. }) = self.as_call()
        else {
            return self;
        };
        let scale = self.get_scale();
        self.terms[0].0 = Term::Tensor;
        self.scalars.clear();
        match scale {
            Some(scale) => self.multiply(scale),
            None => self,
        }
    }

    /// Multiplies by `factor`, which has the accumulator type.
    pub fn multiply(self, factor: Scalar) -> Self {
        let dtype = self.dtype();
        self.push_argument(Self::from_accumulator(factor, dtype))
            .push_map(Function::Binary(Binary::Multiply), dtype)
    }

    /// `value`, which has the accumulator type of `dtype`, as a number of an expression.
    pub(super) fn from_accumulator(value: Scalar, dtype: DType) -> Self {
        match dtype {
            DType::I64 => Self::from_integer(value.get(), dtype),
            _ => Self::from_number(
                with_element!(dtype.accumulator(), T => value.get::<T>().to_complex()),
                dtype,
            ),
        }
    }

    /// `table`'s elements, each displaced by one of these offsets, which the caller has checked.
    pub fn gather_from(self, table: &'a View) -> Self {
        let mut postfix = self.push_term(Term::Gather, table.dtype);
        postfix.operands.push(table);
        postfix
    }

    /// These values to the power of `exponent`. The commonest powers are products, which are faster.
    pub fn raise_to(self, exponent: Self, dtype: DType) -> Self {
        let is_number = |number| {
            exponent.error.is_none()
                && matches!(exponent.terms[..], [(Term::Number { is_complex: false }, _)])
                && exponent.scalars[0].to_bits() == scalar::encode_constant(number, dtype.real())
        };
        match [(2.0, Function::Square), (3.0, Function::Cube)]
            .into_iter()
            .find(|&(number, _)| is_number(number))
        {
            Some((_, function)) => self.push_map(function, dtype),
            None => self.push_argument(exponent).push_map(Function::Binary(Binary::Power), dtype),
        }
    }

    pub fn with_error(mut self, error: Error) -> Self {
        self.error.get_or_insert_with(|| error.into());
        self
    }

    /// Applies `function` to the last values.
    pub fn push_map(self, function: Function, dtype: DType) -> Self {
        self.push_term(Term::Map(function), dtype)
    }

    /// Applies `term` to the last values.
    pub fn push_term(self, term: Term<'a>, dtype: DType) -> Self {
        let mut postfix = self.into_argument();
        if postfix.terms.len() >= MAX_OPERATIONS {
            let message = format!(
                "an expression may have {MAX_OPERATIONS} operations: evaluate a part of it first"
            );
            return postfix.with_error(Error::Limit(message));
        }
        postfix.terms.push((term, dtype));
        postfix
    }

    /// Adds another value after this one's.
    pub fn push_argument(self, other: Self) -> Self {
        let (mut postfix, other) = (self.into_argument(), other.into_argument());
        postfix.error = postfix.error.or(other.error);
        if postfix.error.is_none() {
            // This capacity holds a typical expression, so that it is allocated only once.
            postfix.terms.reserve(if postfix.terms.len() > 1 {
                16usize.saturating_sub(postfix.terms.len())
            } else {
                0
            });
            postfix.terms.extend(&other.terms);
            postfix.operands.extend(&other.operands);
            postfix.scalars.extend(&other.scalars);
        }
        postfix
    }

    /// Makes the last operation, which must be a reduction, keep its axes.
    pub fn keep_axes(mut self) -> Self {
        match self.terms.last_mut() {
            Some((Term::Reduce { keeps_axes, .. }, _)) => *keeps_axes = true,
            _ => return self.with_error(Error::Shape("keep_axes must follow a reduction".into())),
        }
        self
    }
}

fn describe_invalid_number(number: impl std::fmt::Display, dtype: DType) -> Error {
    Error::Type(format!("the number {number} is not a value of {dtype}"))
}
