//! One loop for each operation and type, which the compiler vectorises for each instruction set.

use std::ops::{Add, Mul, Neg, Sub};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use einsmith_core::DType;
use einsmith_core::backend::Address;
use einsmith_ir::numerics::{round_f64_to_odd, round_i64_to_odd};
use einsmith_ir::scalar::{Binary, Unary, mix_bits};
use fearless_simd::{Level, dispatch};

use super::math::{self, float32, float64};

/// Computes `len` values at the target address from `len` values at each source address.
///
/// # Safety
/// The sources are initialised, and the caller has exclusive access to the target, which overlaps
/// none of them.
pub(super) type Kernel = unsafe fn(Level, Address, [Address; 3], usize);

/// The compiler can assume that slice parameters do not alias.
#[inline(always)]
fn map_elements<F: Copy, T>(
    to: &mut [T],
    a: &[F],
    b: &[F],
    c: &[F],
    function: impl Fn(F, F, F) -> T,
) {
    for (((to, &a), &b), &c) in to.iter_mut().zip(a).zip(b).zip(c) {
        *to = function(a, b, c);
    }
}

/// A [`Kernel`]. Each unused source address must repeat a used one.
macro_rules! kernel {
    (with $simd:pat, $from:ty => $to:ty, |$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {
        |level, target, sources: [Address; 3], len| {
            // SAFETY: the caller guarantees that the addresses are valid.
            let (to, [a, b, c]) = unsafe {
                let read = |address| from_raw_parts(address as *const $from, len);
                (from_raw_parts_mut(target as *mut $to, len), sources.map(read))
            };
            dispatch!(level, $simd => map_elements(to, a, b, c, #[inline(always)] |$a, $b, $c| $body))
        }
    };
    ($from:ty => $to:ty, $($closure:tt)*) => { kernel!(with _, $from => $to, $($closure)*) };
    ($type:ty, |$a:ident, $b:ident| $body:expr) => { kernel!($type => $type, |$a, $b, _| $body) };
    ($type:ty, |$a:ident| $body:expr) => { kernel!($type => $type, |$a, _, _| $body) };
}

/// Evaluates `body` with `T` as the type of a node.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!(@arms $dtype, $T, $body, F64 f64, I32 i32, I64 i64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($tag:ident $type:ty),*) => {
        match $dtype {
            $(DType::$tag => {
                type $T = $type;
                $body
            })*
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

/// The operations whose names differ between floats and wrapping integers.
pub(super) trait Number: Copy + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn negated(self) -> Self;
    fn magnitude(self) -> Self;
    fn is_unordered(self) -> bool;

    #[inline(always)]
    fn maximum_with_nan(self, other: Self) -> Self {
        if (self > other) | self.is_unordered() { self } else { other }
    }

    #[inline(always)]
    fn minimum_with_nan(self, other: Self) -> Self {
        if (self < other) | self.is_unordered() { self } else { other }
    }
}

macro_rules! number {
    ($($type:ty),*: $plus:ident $minus:ident $times:ident $negated:ident $magnitude:ident $unordered:expr) => {$(
        impl Number for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.$plus(other) }
            #[inline(always)]
            fn minus(self, other: Self) -> Self { self.$minus(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.$times(other) }
            #[inline(always)]
            fn negated(self) -> Self { self.$negated() }
            #[inline(always)]
            fn magnitude(self) -> Self { self.$magnitude() }
            #[inline(always)]
            fn is_unordered(self) -> bool { $unordered(self) }
        }
    )*};
}

number!(f32, f64: add sub mul neg abs Self::is_nan);
number!(i32, i64: wrapping_add wrapping_sub wrapping_mul wrapping_neg wrapping_abs |_| false);

/// The kernel of a closure that is valid for both `f32` and `f64`.
macro_rules! float_kernel {
    ($dtype:expr, |$($x:ident),*| $body:expr) => {
        match $dtype {
            DType::F64 => kernel!(f64, |$($x),*| $body),
            _ => kernel!(f32, |$($x),*| $body),
        }
    };
}

/// The kernel of a function in [`math`].
macro_rules! math_kernel {
    ($dtype:ident, $name:ident) => {
        match $dtype {
            DType::F64 => math_kernel!(f64, float64::$name, x),
            _ => math_kernel!(f32, float32::$name, x),
        }
    };
    ($type:ty, $function:path, $x:ident) => {
        kernel!(with simd, $type => $type, |$x, _, _| $function(simd, $x))
    };
    ($type:ty, $function:path, $x:ident, $y:ident) => {
        kernel!(with simd, $type => $type, |$x, $y, _| $function(simd, $x, $y))
    };
}

/// The kernel of a function in [`math`] that returns NaN to request the standard library's result.
macro_rules! kernel_with_fallback {
    ($type:ty, $vectorized:path, $fallback:ident($($x:ident),*)) => {
        |level, target, sources: [Address; 3], len| {
            let vectorized: Kernel = math_kernel!($type, $vectorized, $($x),*);
            // SAFETY: the caller guarantees valid addresses, and `vectorized` initialises the target.
            let (to, [$($x,)* ..]) = unsafe {
                vectorized(level, target, sources, len);
                let read = |address| from_raw_parts(address as *const $type, len);
                (from_raw_parts_mut(target as *mut $type, len), sources.map(read))
            };
            if dispatch!(level, _ => has_nan(to)) {
                for (i, to) in to.iter_mut().enumerate().filter(|(_, to)| to.is_nan()) {
                    *to = <$type>::$fallback($($x[i]),*);
                }
            }
        }
    };
    ($dtype:expr, $name:ident($($x:ident),*)) => {
        match $dtype {
            DType::F64 => kernel_with_fallback!(f64, float64::$name, $name($($x),*)),
            _ => kernel_with_fallback!(f32, float32::$name, $name($($x),*)),
        }
    };
}

#[inline(always)]
fn has_nan<T: Number>(values: &[T]) -> bool {
    let mut has_nan = false;
    for value in values {
        has_nan |= value.is_unordered();
    }
    has_nan
}

/// Returns `None` for rounding, which is two conversions.
pub(super) fn select_unary(function: Unary, dtype: DType) -> Option<Kernel> {
    Some(match function {
        Unary::Negate => with_number!(dtype, T => kernel!(T, |x| x.negated())),
        Unary::Abs => with_number!(dtype, T => kernel!(T, |x| x.magnitude())),
        Unary::Sqrt => float_kernel!(dtype, |x| x.sqrt()),
        Unary::Exp => math_kernel!(dtype, exp),
        Unary::Ln => math_kernel!(dtype, ln),
        Unary::Tanh => math_kernel!(dtype, tanh),
        Unary::Erf => match dtype {
            DType::F64 => kernel!(f64, |x| libm::erf(x)),
            _ => math_kernel!(f32, math::erf, x),
        },
        Unary::Sin => kernel_with_fallback!(dtype, sin(x)),
        Unary::Cos => kernel_with_fallback!(dtype, cos(x)),
        Unary::Sigmoid => math_kernel!(dtype, sigmoid),
        Unary::Gelu { .. } => math_kernel!(dtype, gelu),
        Unary::NormalizingScale => math_kernel!(dtype, normalizing_scale),
        Unary::RoundToOdd => match dtype {
            DType::I64 => kernel!(i64, |x| round_i64_to_odd(x)),
            _ => kernel!(f64, |x| round_f64_to_odd(x)),
        },
        Unary::Round(_) => return None,
    })
}

pub(super) fn select_binary(function: Binary, dtype: DType) -> Kernel {
    macro_rules! comparison {
        ($operator:tt) => {
            with_number!(dtype, T => kernel!(T, |x, y| T::from(x $operator y)))
        };
    }
    match function {
        Binary::Add => with_number!(dtype, T => kernel!(T, |x, y| x.plus(y))),
        Binary::Subtract => with_number!(dtype, T => kernel!(T, |x, y| x.minus(y))),
        Binary::Multiply => with_number!(dtype, T => kernel!(T, |x, y| x.times(y))),
        Binary::Maximum => with_number!(dtype, T => kernel!(T, |x, y| x.maximum_with_nan(y))),
        Binary::Minimum => with_number!(dtype, T => kernel!(T, |x, y| x.minimum_with_nan(y))),
        Binary::Less => comparison!(<),
        Binary::LessOrEqual => comparison!(<=),
        Binary::Equal => comparison!(==),
        Binary::NotEqual => comparison!(!=),
        Binary::Divide => float_kernel!(dtype, |x, y| x / y),
        Binary::Power => match dtype {
            DType::F64 => kernel!(f64, |x, y| x.powf(y)),
            _ => kernel_with_fallback!(f32, math::pow, powf(x, y)),
        },
        Binary::Hypot => kernel_with_fallback!(dtype, hypot(x, y)),
        Binary::Atan2 => float_kernel!(dtype, |x, y| x.atan2(y)),
        Binary::RangeScale => match dtype {
            DType::F64 => kernel!(f64, |x, y| float64::range_scale(x, y)),
            _ => kernel!(f32, |x, y| float32::range_scale(x, y)),
        },
        Binary::RandomBits => {
            kernel!(u64, |state, bits| mix_bits(state) >> (bits.wrapping_neg() & 63))
        }
    }
}

/// The condition is 1 or 0, of any type that has as many `bytes` as the values.
pub(super) fn select_conditional(bytes: usize) -> Kernel {
    match bytes {
        4 => {
            kernel!(u32 => u32, |condition, on_true, on_false| if condition != 0 { on_true } else { on_false })
        }
        _ => {
            kernel!(u64 => u64, |condition, on_true, on_false| if condition != 0 { on_true } else { on_false })
        }
    }
}

#[allow(clippy::unnecessary_cast, reason = "the table has every pair of types")]
pub(super) fn select_cast(from: DType, to: DType) -> Kernel {
    // The compiler does not vectorise `as` from floats to integers.
    macro_rules! saturating {
        ($from:ty => $to:ty) => {
            kernel!($from => $to, |x, _, _| {
                const LIMIT: $from = -(<$to>::MIN as $from);
                // SAFETY: a magnitude below `LIMIT` is in the range of the integer type.
                let integer = unsafe { (if x.abs() < LIMIT { x } else { 0.0 }).to_int_unchecked() };
                let integer = if x >= LIMIT { <$to>::MAX } else { integer };
                if x <= -LIMIT { <$to>::MIN } else { integer }
            })
        };
    }
    match (from, to) {
        (DType::F32, DType::I32) => saturating!(f32 => i32),
        (DType::F32, DType::I64) => saturating!(f32 => i64),
        (DType::F64, DType::I32) => saturating!(f64 => i32),
        (DType::F64, DType::I64) => saturating!(f64 => i64),
        _ => with_number!(from, F => with_number!(to, T => kernel!(F => T, |x, _, _| x as T))),
    }
}
