//! Intel's matrix unit, on Linux. Rust's intrinsics for it are not stable.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use einsmith_core::backend::Address;

use super::matrix::{MATRIX_EXTENT, MatrixUnit};
use crate::memory::CACHE_LINE;

/// Asks the kernel to let this process use the unit, if the processor has one for `bf16`.
///
/// From then on, the kernel rejects a signal stack that could not hold the registers.
pub(super) fn request_permission() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
        // SAFETY: this request takes two numbers, and touches no memory.
        && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
}

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    /// For the eight registers, and eight that do not exist.
    row_bytes: [[u16; 8]; 2],
    rows: [[u8; 8]; 2],
}

static FULL_REGISTERS: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [[CACHE_LINE as u16; 8], [0; 8]],
    rows: [[MATRIX_EXTENT as u8; 8], [0; 8]],
};

/// The compiler never uses these registers, so they keep their values between instructions.
pub(super) struct Amx(());

impl MatrixUnit for Amx {
    #[inline(always)]
    unsafe fn acquire() -> Self {
        // SAFETY: the caller guarantees that the unit may be used, and the configuration is valid
        // on palette 1.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &FULL_REGISTERS, options(nostack, readonly, preserves_flags));
        }
        Self(())
    }

    #[inline(always)]
    fn zero<const R: usize>(&mut self) {
        // SAFETY: the registers are configured, and `self` has exclusive access to them.
        unsafe { asm!("tilezero tmm{}", const R, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn load<const R: usize>(&mut self, start: Address, stride: usize) {
        // SAFETY: as in `zero`, and the caller guarantees that the lines are valid.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const R, in(reg) start, in(reg) stride, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn multiply<const ACCUMULATOR: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: as in `zero`. The assembler rejects a register that is named twice.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const ACCUMULATOR, const LEFT, const RIGHT, options(nostack, nomem, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn store<const R: usize>(&mut self, start: Address, stride: usize) {
        // SAFETY: as in `load`.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) start, in(reg) stride, const R, options(nostack, preserves_flags));
        }
    }
}

impl Drop for Amx {
    /// Live registers slow each switch of threads, and keep the core out of its deepest sleep.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as in `zero`.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
