//! Reductions of a tile along its rows or its columns.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use einsmith_core::DType;
use einsmith_core::backend::Address;
use einsmith_ir::scalar::Combiner;
use fearless_simd::prelude::*;
use fearless_simd::{Level, Simd, dispatch, f32x16, f64x8, i32x16, i64x8};

use super::kernels::Number;

/// Reduces `[rows, columns]` values at the second address into the accumulators at the first. The
/// last argument is the factor of [`Combiner::term_map`].
///
/// # Safety
/// Both are initialised, and the caller has exclusive access to the first, which does not overlap the second.
pub(super) type ReduceKernel = unsafe fn(Level, Address, Address, [usize; 2], f64);

/// The number of independent accumulators that hides the latency of the combiner.
const ACCUMULATOR_COUNT: usize = 4;

#[inline(always)]
fn combine<T: Number>(combiner: Combiner, a: T, b: T) -> T {
    match combiner {
        Combiner::Maximum => a.maximum_with_nan(b),
        Combiner::Minimum => a.minimum_with_nan(b),
        _ => a.plus(b),
    }
}

/// A maximum or a minimum may drop a NaN.
#[inline(always)]
fn combine_vectors<S: Simd, V: SimdBase<S>>(combiner: Combiner, a: V, b: V) -> V {
    match combiner {
        Combiner::Maximum => a.max(b),
        Combiner::Minimum => a.min(b),
        _ => a + b,
    }
}

/// [`Combiner::term_map`], on a number or a vector.
#[inline(always)]
fn map_term<T: Copy>(combiner: Combiner, value: T, factor: T, multiply: impl Fn(T, T) -> T) -> T {
    match combiner {
        Combiner::ScaledSum { .. } => multiply(value, factor),
        Combiner::SumOfSquares { exponent } => {
            let scaled = if exponent == 0 { value } else { multiply(value, factor) };
            multiply(scaled, scaled)
        }
        _ => value,
    }
}

#[inline(always)]
fn reduce_columns<T: Number>(combiner: Combiner, factor: T, accumulators: &mut [T], values: &[T]) {
    for row in values.chunks(accumulators.len()) {
        for (accumulator, &value) in accumulators.iter_mut().zip(row) {
            *accumulator =
                combine(combiner, *accumulator, map_term(combiner, value, factor, T::times));
        }
    }
}

/// `V` has the same length with every instruction set, and so sums have the same bits.
#[inline(always)]
fn reduce_rows<S: Simd, V: SimdBase<S, Element = T>, T: Number + From<i8>>(
    simd: S,
    combiner: Combiner,
    factor: T,
    accumulators: &mut [T],
    values: &[T],
) {
    let columns = values.len() / accumulators.len();
    for (accumulator, row) in accumulators.iter_mut().zip(values.chunks_exact(columns)) {
        *accumulator = match reduce_row::<S, V, T>(simd, combiner, factor, row) {
            Some(result) => combine(combiner, *accumulator, result),
            None => row.iter().fold(*accumulator, |accumulator, &value| {
                combine(combiner, accumulator, map_term(combiner, value, factor, T::times))
            }),
        };
    }
}

#[inline(always)]
fn load_terms<S: Simd, V: SimdBase<S>>(
    simd: S,
    combiner: Combiner,
    factor: V,
    values: &[V::Element],
) -> V {
    map_term(
        combiner,
        V::from_slice(simd, values),
        factor,
        #[inline(always)]
        |a, b| a * b,
    )
}

/// Returns `None` if `row` is shorter than a vector, or if a maximum or minimum reads a NaN.
#[inline(always)]
fn reduce_row<S: Simd, V: SimdBase<S, Element = T>, T: Copy + From<i8>>(
    simd: S,
    combiner: Combiner,
    factor: T,
    row: &[T],
) -> Option<T> {
    let factor = V::splat(simd, factor);
    let last = load_terms(simd, combiner, factor, &row[row.len().checked_sub(V::LEN)?..]);
    let mut accumulators = [last; ACCUMULATOR_COUNT];
    if !matches!(combiner, Combiner::Maximum | Combiner::Minimum) {
        // A maximum or minimum may read a value twice, but a sum must start from the remainder
        // only.
        let (lanes, zero) =
            (V::from_fn(simd, |lane| T::from(lane as i8)), V::splat(simd, T::from(0)));
        let is_counted = lanes.simd_lt(T::from((V::LEN - row.len() % V::LEN) as i8));
        accumulators = [is_counted.select(zero, last), zero, zero, zero];
    }
    let mut is_ordered = last.simd_eq(last);
    let groups = row.chunks_exact(ACCUMULATOR_COUNT * V::LEN);
    let remainder = groups.remainder().chunks_exact(V::LEN);
    for group in groups {
        for (index, accumulator) in accumulators.iter_mut().enumerate() {
            let vector = load_terms(simd, combiner, factor, &group[index * V::LEN..][..V::LEN]);
            (*accumulator, is_ordered) = (
                combine_vectors(combiner, *accumulator, vector),
                is_ordered & vector.simd_eq(vector),
            );
        }
    }
    let [a, b, c, d] = accumulators;
    let mut accumulator =
        combine_vectors(combiner, combine_vectors(combiner, a, b), combine_vectors(combiner, c, d));
    for vector in remainder {
        let vector = load_terms(simd, combiner, factor, vector);
        (accumulator, is_ordered) =
            (combine_vectors(combiner, accumulator, vector), is_ordered & vector.simd_eq(vector));
    }
    match combiner {
        Combiner::Maximum | Combiner::Minimum if !is_ordered.all_true() => None,
        Combiner::Maximum => Some(accumulator.reduce_max()),
        Combiner::Minimum => Some(accumulator.reduce_min()),
        _ => Some(accumulator.reduce_sum()),
    }
}

/// Returns the kernel with an accumulator for each row, and the one with one for each column.
pub(super) fn select_reduce_kernels(combiner: Combiner, dtype: DType) -> [ReduceKernel; 2] {
    macro_rules! reduce_kernel {
        ($type:ty, $axis:literal, |$simd:pat, $factor:ident, $accumulators:ident, $values:ident| $body:expr) => {
            |level, target, source, shape: [usize; 2], factor: f64| {
                let $factor = factor as $type;
                // SAFETY: the caller guarantees that the addresses are valid.
                let ($accumulators, $values) = unsafe {
                    let values = from_raw_parts(source as *const $type, shape[0] * shape[1]);
                    (from_raw_parts_mut(target as *mut $type, shape[$axis]), values)
                };
                dispatch!(level, $simd => $body)
            }
        };
    }
    macro_rules! reduce_kernels {
        ($combiner:expr, $type:ty, $vector:ident) => {
            [
                reduce_kernel!($type, 0, |simd, factor, to, from| reduce_rows::<_, $vector<_>, _>(
                    simd, $combiner, factor, to, from
                )),
                reduce_kernel!($type, 1, |_, factor, to, from| reduce_columns($combiner, factor, to, from)),
            ]
        };
        (float $combiner:expr) => {
            match dtype {
                DType::F64 => reduce_kernels!($combiner, f64, f64x8),
                _ => reduce_kernels!($combiner, f32, f32x16),
            }
        };
        ($combiner:expr) => {
            match dtype {
                DType::I32 => reduce_kernels!($combiner, i32, i32x16),
                DType::I64 => reduce_kernels!($combiner, i64, i64x8),
                _ => reduce_kernels!(float $combiner),
            }
        };
    }
    match combiner {
        Combiner::Sum => reduce_kernels!(Combiner::Sum),
        // The factor is an argument, so one loop serves every exponent but zero.
        Combiner::ScaledSum { .. } => reduce_kernels!(float Combiner::ScaledSum { exponent: 1 }),
        Combiner::SumOfSquares { exponent: 0 } => {
            reduce_kernels!(float Combiner::SumOfSquares { exponent: 0 })
        }
        Combiner::SumOfSquares { .. } => {
            reduce_kernels!(float Combiner::SumOfSquares { exponent: 1 })
        }
        Combiner::Maximum => reduce_kernels!(Combiner::Maximum),
        Combiner::Minimum => reduce_kernels!(Combiner::Minimum),
    }
}
