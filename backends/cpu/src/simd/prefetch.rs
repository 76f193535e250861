//! Software prefetch of the next cache block during the current one.

use einsmith_core::backend::Address;

/// The cache lines to prefetch, which are issued in batches between units of work.
#[derive(Default)]
pub(crate) struct Prefetcher<'a> {
    pub lines: &'a [Address],
    pub batch_len: usize,
}

impl Prefetcher<'_> {
    #[inline(always)]
    pub fn prefetch_batch(&mut self) {
        if !self.lines.is_empty() {
            let (batch, remaining) = self.lines.split_at(self.batch_len.min(self.lines.len()));
            batch.iter().for_each(|&line| prefetch(line));
            self.lines = remaining;
        }
    }
}

/// Starts to bring the line at `address` into the L2 cache. Any address is allowed.
#[inline(always)]
pub(crate) fn prefetch(address: Address) {
    std::cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            // SAFETY: SSE is part of the baseline, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address as *const i8) }
        }
        target_arch = "aarch64" => {
            // SAFETY: a prefetch never faults, and changes neither memory nor flags.
            unsafe {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
        }
        _ => { _ = address }
    }
}
