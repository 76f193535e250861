//! How a kernel multiplies: lane by lane, or with two `bf16` terms of a sum in each lane.

use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::avx512;
use super::vector::Real;

pub(crate) trait MmaKind<T: Real>: Send + Sync {
    /// `x × y + accumulator`.
    ///
    /// # Safety
    /// The processor has the instructions that the implementation names.
    unsafe fn add<S: Simd>(
        x: T::Vector<S>,
        y: T::Vector<S>,
        accumulator: T::Vector<S>,
    ) -> T::Vector<S>;
}

pub(crate) struct Fma;

impl<T: Real> MmaKind<T> for Fma {
    #[inline(always)]
    unsafe fn add<S: Simd>(
        x: T::Vector<S>,
        y: T::Vector<S>,
        accumulator: T::Vector<S>,
    ) -> T::Vector<S> {
        T::mul_add(x, y, accumulator)
    }
}

/// Pairs in one instruction, [`avx512::dot_pairs`], which takes subnormal numbers for zero.
pub(crate) struct Bf16x2Dot;

impl MmaKind<f32> for Bf16x2Dot {
    #[inline(always)]
    unsafe fn add<S: Simd>(x: S::f32s, y: S::f32s, accumulator: S::f32s) -> S::f32s {
        // SAFETY: the caller guarantees that the instruction exists.
        let accumulator =
            unsafe { avx512::dot_pairs::<S>(x.to_bytes(), y.to_bytes(), accumulator.to_bytes()) };
        Bytes::from_bytes(accumulator)
    }
}

/// Pairs in two multiply-adds.
pub(crate) struct Bf16x2Fma;

impl MmaKind<f32> for Bf16x2Fma {
    #[inline(always)]
    unsafe fn add<S: Simd>(x: S::f32s, y: S::f32s, accumulator: S::f32s) -> S::f32s {
        let (x, y): (S::u32s, S::u32s) = (x.bitcast(), y.bitcast());
        let high = (x & 0xffff_0000).bitcast::<S::f32s>();
        let accumulator = high.mul_add((y & 0xffff_0000).bitcast::<S::f32s>(), accumulator);
        (x << 16).bitcast::<S::f32s>().mul_add((y << 16).bitcast::<S::f32s>(), accumulator)
    }
}

/// Whether any of these `bf16` is nonzero and below 2⁻⁵⁶ in magnitude. Products of the others are
/// multiples of 2⁻¹²⁶, so no sum of them is subnormal.
#[inline(always)]
pub(super) fn may_underflow(values: &[u16]) -> bool {
    const MIN_SAFE_BITS: u16 = (127 - 56) << 7;
    let below = values.iter().map(|bits| (bits & 0x7fff).wrapping_sub(1));
    below.fold(u16::MAX, u16::min) < MIN_SAFE_BITS - 1
}
