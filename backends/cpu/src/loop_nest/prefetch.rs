//! Software prefetch of the next tile, interleaved with the instructions on the current one.
//!
//! If rows stay in cache for several passes, only the first and the last instruction access memory,
//! and the hardware prefetcher would be idle in between.

use std::ops::Range;

use einsmith_core::backend::Address;
use einsmith_ir::loop_nest::LoopNest;
use smallvec::SmallVec;

use super::code::Code;
use super::traversal::TileTraversal;
use crate::memory::CACHE_LINE;
use crate::simd::prefetch::prefetch;

/// The number of values that an instruction computes between two prefetch batches.
pub(super) const VALUES_PER_PREFETCH: usize = 384;

/// Smaller operands are likely to be in the last-level cache, where prefetches are unprofitable.
const UNCACHED_BYTES: usize = 24 << 20;

/// The address range of one operand that is not yet prefetched.
struct PrefetchRange {
    operand: usize,
    remaining: Range<Address>,
    batch_bytes: usize,
}

/// The prefetch state of one thread.
pub(super) struct Prefetcher {
    /// The number of instructions per tile. Zero disables prefetching.
    instruction_count: usize,
    ranges: SmallVec<PrefetchRange, 4>,
}

impl Prefetcher {
    pub fn new(instruction_count: usize) -> Self {
        Self { instruction_count, ranges: SmallVec::new() }
    }

    /// The `instruction_count` for `nest`.
    pub fn count_instructions(nest: &LoopNest, traversal: &TileTraversal, code: &Code) -> usize {
        let bytes = nest.operands.iter().enumerate().map(|(index, operand)| {
            operand
                .dtype
                .map_or(0.0, |dtype| nest.count_elements(index) as f64 * dtype.bytes() as f64)
        });
        let passes = || code.passes.iter().filter(|pass| !pass.per_tile.is_empty());
        let rows_stay_in_cache =
            traversal.inner_is_columns && traversal.inner.tile_count() == 1 && passes().count() > 1;
        if !rows_stay_in_cache || bytes.sum::<f64>() < UNCACHED_BYTES as f64 {
            return 0;
        }
        let instructions = passes().flat_map(|pass| &pass.per_tile);
        instructions.filter(|(_, instruction)| !instruction.arguments().is_empty()).count()
    }

    pub fn is_idle(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Records that the current tile of `operand` is `len` values of `bytes` each, at `start`. The
    /// next tile is assumed to follow it.
    #[inline]
    pub fn record_tile(&mut self, operand: usize, start: Address, len: usize, bytes: usize) {
        if self.instruction_count > 0 {
            let batch_bytes = (VALUES_PER_PREFETCH * bytes)
                .div_ceil(self.instruction_count)
                .next_multiple_of(CACHE_LINE);
            let remaining = start + len * bytes..start + 2 * len * bytes;
            self.ranges.retain(|range| range.operand != operand);
            self.ranges.push(PrefetchRange { operand, remaining, batch_bytes });
        }
    }

    /// Prefetches one batch of each operand.
    #[inline]
    pub fn prefetch_batch(&mut self) {
        for PrefetchRange { remaining, batch_bytes, .. } in &mut self.ranges {
            let end = remaining.end.min(remaining.start + *batch_bytes);
            (remaining.start..end).step_by(CACHE_LINE).for_each(prefetch);
            remaining.start = end;
        }
    }
}
