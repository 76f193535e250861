//! The first-fit allocator behind every workspace, whether of a program or within one op.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Result, fail};

/// The alignment of each buffer within a workspace, in bytes.
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// Small enough that offsets within nested workspaces can be added without overflow.
const MAX_WORKSPACE_BYTES: usize = isize::MAX as usize / 4;

/// Assigns offsets within a block of memory whose size is known only afterwards.
#[derive(Debug)]
pub struct WorkspaceAllocator {
    alignment: usize,
    /// The end of each maximal free range below `top`, by its start.
    free_ranges: BTreeMap<usize, usize>,
    /// The end of the last live range.
    top: usize,
    peak_bytes: usize,
}

impl Default for WorkspaceAllocator {
    fn default() -> Self {
        Self::with_alignment(WORKSPACE_ALIGNMENT)
    }
}

impl WorkspaceAllocator {
    /// An empty workspace whose ranges start and end at multiples of `alignment`.
    pub fn with_alignment(alignment: usize) -> Self {
        Self { alignment, free_ranges: BTreeMap::new(), top: 0, peak_bytes: 0 }
    }

    /// The size that the workspace needs for every allocation so far.
    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    /// Returns the lowest free range that holds `bytes`.
    pub fn allocate(&mut self, bytes: usize) -> Result<Range<usize>> {
        if bytes == 0 {
            return Ok(0..0);
        }
        let bytes = bytes.min(MAX_WORKSPACE_BYTES + 1).next_multiple_of(self.alignment);
        let first_fit = self.free_ranges.iter().find(|&(start, end)| end - start >= bytes);
        if let Some((&start, &end)) = first_fit {
            self.free_ranges.remove(&start);
            self.free_ranges.extend((start + bytes < end).then_some((start + bytes, end)));
            return Ok(start..start + bytes);
        }
        if bytes > MAX_WORKSPACE_BYTES - self.top {
            fail!(Limit, "the intermediates need more than {MAX_WORKSPACE_BYTES} bytes");
        }
        self.top += bytes;
        self.peak_bytes = self.peak_bytes.max(self.top);
        Ok(self.top - bytes..self.top)
    }

    /// Makes a range from [`Self::allocate`] available again.
    pub fn release(&mut self, Range { start, end }: Range<usize>) {
        if start == end {
            return;
        }
        let end = self.free_ranges.remove(&end).unwrap_or(end);
        let previous =
            self.free_ranges.range(..start).next_back().filter(|&(_, &end)| end == start);
        let start = previous.map_or(start, |(&start, _)| start);
        if end == self.top {
            self.free_ranges.remove(&start);
            self.top = start;
        } else {
            self.free_ranges.insert(start, end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_allocation_takes_the_lowest_free_range() {
        let (mut rng, mut allocator) =
            (fastrand::Rng::with_seed(0), WorkspaceAllocator::with_alignment(1));
        let (mut is_live, mut ranges) = ([false; 4096], Vec::<Range<usize>>::new());
        for _ in 0..2000 {
            if ranges.len() > rng.usize(..40) {
                let range = ranges.swap_remove(rng.usize(..ranges.len()));
                is_live[range.clone()].fill(false);
                allocator.release(range);
                continue;
            }
            let bytes = rng.usize(1..20);
            let expected =
                is_live.windows(bytes).position(|window| !window.contains(&true)).unwrap();
            assert_eq!(allocator.allocate(bytes), Ok(expected..expected + bytes));
            is_live[expected..][..bytes].fill(true);
            ranges.push(expected..expected + bytes);
        }
    }

    #[test]
    fn a_size_past_the_address_space_is_an_error() {
        assert!(WorkspaceAllocator::default().allocate(usize::MAX).is_err());
    }
}
