//! AVX-512 instructions that `fearless_simd` does not offer. Each function has a fallback on other
//! instruction sets, so that generic code can call it.

#[cfg(target_arch = "x86_64")]
use std::arch::{asm, x86_64::__m512i};

use einsmith_core::backend::Address;
use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::vector::write;
use crate::memory::CACHE_LINE;

/// Whether `S` is AVX-512, the one instruction set whose vectors fill a cache line.
pub(super) const fn is_present<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && size_of::<S::u8s>() == CACHE_LINE
}

/// Whether the processor is AMD's. Any other with AVX-512 is taken for one of Intel's servers.
pub(super) fn is_amd() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => { std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" }
        _ => { false }
    }
}

/// Whether [`dot_pairs`] exists and is known to beat two multiply-adds, as on AMD's processors.
pub(super) fn has_fast_bf16_dot() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => { is_amd() && is_x86_feature_detected!("avx512bf16") }
        _ => { false }
    }
}

/// Defines functions that can name 512-bit registers. They are inlined into the kernels.
macro_rules! with_registers {
    ($($function:item)*) => {$(
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx512f")]
        #[inline]
        $function
    )*};
}

with_registers! {
    fn tie_registers(vector: __m512i, mut address: Address) -> Address {
        // SAFETY: it is only a comment.
        unsafe {
            asm!("/* {} {} */", in(zmm_reg) vector, inout(reg) address, options(pure, nomem, nostack, preserves_flags));
        }
        address
    }

    unsafe fn vmovntdq(address: Address, vector: __m512i) {
        // SAFETY: the caller guarantees that the line is valid.
        unsafe {
            asm!("vmovntdq [{}], {}", in(reg) address, in(zmm_reg) vector, options(nostack, preserves_flags));
        }
    }

    unsafe fn vdpbf16ps(x: __m512i, y: __m512i, mut accumulator: __m512i) -> __m512i {
        // SAFETY: the caller knows that the instruction exists.
        unsafe {
            asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) accumulator, in(zmm_reg) x, in(zmm_reg) y, options(pure, nomem, nostack, preserves_flags));
        }
        accumulator
    }
}

/// `address`, which the compiler takes to depend on `vector`. It costs no instruction.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn add_dependency<S: Simd>(vector: S::u8s, address: Address) -> Address {
    #[cfg(target_arch = "x86_64")]
    if const { is_present::<S>() } {
        // SAFETY: a vector of `S` proves that the processor has it, and is 64 bytes.
        return unsafe { tie_registers(std::mem::transmute_copy(&vector), address) };
    }
    address
}

/// Stores a vector. If `non_temporal` and it is one full line, that goes straight to memory, and is
/// not fetched first.
///
/// # Safety
/// The bytes can be written. If `non_temporal`, the thread calls [`store_fence`] before any are
/// read.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) unsafe fn store_vector<S: Simd, V: SimdBase<S>>(
    address: Address,
    vector: V,
    non_temporal: bool,
) {
    #[cfg(target_arch = "x86_64")]
    if const { is_present::<S>() && size_of::<V>() == CACHE_LINE }
        && non_temporal
        && address.is_multiple_of(CACHE_LINE)
    {
        // SAFETY: as in `add_dependency`, and the address is aligned.
        return unsafe { vmovntdq(address, std::mem::transmute_copy(&vector)) };
    }
    // SAFETY: the caller guarantees that the bytes are valid.
    unsafe { write(address, vector.to_array()) }
}

/// Orders this thread's non-temporal stores before its later stores.
pub(crate) fn store_fence() {
    // SAFETY: SSE is part of the baseline.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Adds to each `f32` of `accumulator` the products of two pairs of `bf16`. Subnormal numbers
/// become zero.
///
/// # Safety
/// `S` [`is_present`], and the processor [`has_fast_bf16_dot`].
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) unsafe fn dot_pairs<S: Simd>(x: S::u8s, y: S::u8s, accumulator: S::u8s) -> S::u8s {
    #[cfg(target_arch = "x86_64")]
    if const { is_present::<S>() } {
        use std::mem::transmute_copy as cast;
        // SAFETY: the caller guarantees that the instruction exists, and each vector is 64 bytes.
        return unsafe { cast(&vdpbf16ps(cast(&x), cast(&y), cast(&accumulator))) };
    }
    unreachable!("kernels for pairs are made for AVX-512 alone")
}

/// Converts the full vectors among `len` values from `f16` to `f32`, or back if it `NARROWS`, and
/// says how many values those were. Other instruction sets convert none.
///
/// # Safety
/// The values can be read at `source` and written at `target`.
#[inline(always)]
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_variables, clippy::extra_unused_type_parameters)
)]
pub(super) unsafe fn convert_f16<S: Simd, const NARROWS: bool>(
    source: Address,
    target: Address,
    len: usize,
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if const { is_present::<S>() } {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm512_cvtph_ps, _mm512_cvtps_ph};

        use super::vector::read;
        for index in (0..len / 16).map(|vector| 16 * vector) {
            // SAFETY: `S` has the instructions, and the caller guarantees that the values are
            // valid.
            unsafe {
                match NARROWS {
                    true => write(
                        target + 2 * index,
                        _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(read(source + 4 * index)),
                    ),
                    false => write(target + 4 * index, _mm512_cvtph_ps(read(source + 2 * index))),
                }
            }
        }
        return len - len % 16;
    }
    0
}
