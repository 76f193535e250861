//! Layouts: functions from a block, thread or loop index to offsets into the operands.

use std::ops::{Add, Mul};

use smallvec::SmallVec;

/// Three offsets, usually into A, B and C, and packed coordinates for bounds checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct OperandOffsets {
    pub offsets: [isize; 3],
    /// See [`Tiling`](crate::tiling::Tiling).
    pub predicate: u32,
}

impl OperandOffsets {
    pub fn new(offsets: [isize; 3]) -> Self {
        Self { offsets, predicate: 0 }
    }

    /// The encoding as dynamic arguments.
    pub fn to_arguments(self) -> [isize; 4] {
        let [a, b, c] = self.offsets;
        [a, b, c, self.predicate as isize]
    }
}

impl Add for OperandOffsets {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let offsets = std::array::from_fn(|i| self.offsets[i].wrapping_add(other.offsets[i]));
        Self { offsets, predicate: self.predicate.wrapping_add(other.predicate) }
    }
}

impl Mul<usize> for OperandOffsets {
    type Output = Self;

    fn mul(self, count: usize) -> Self {
        let offsets = self.offsets.map(|offset| offset.wrapping_mul(count as isize));
        Self { offsets, predicate: self.predicate.wrapping_mul(count as u32) }
    }
}

/// One extent and stride of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mode {
    pub extent: usize,
    pub stride: OperandOffsets,
    /// Added to the predicate at the mode's last coordinate.
    pub boundary_predicate: u32,
}

/// Decomposes an index into one coordinate per mode, innermost first, and sums coordinate × stride.
///
/// The index must be less than [`Layout::len`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    /// Each extent is at least 2.
    pub modes: SmallVec<Mode, 6>,
    /// The predicate at index zero.
    pub base_predicate: u32,
}

impl Layout {
    pub fn push(&mut self, extent: usize, stride: OperandOffsets) {
        self.push_mode(Mode { extent, stride, boundary_predicate: 0 });
    }

    pub fn push_mode(&mut self, mode: Mode) {
        match mode.extent {
            1 => self.base_predicate = self.base_predicate.wrapping_add(mode.boundary_predicate),
            _ => self.modes.push(mode),
        }
    }

    /// The number of indices, saturating.
    pub fn len(&self) -> usize {
        self.modes.iter().fold(1, |len, mode| len.saturating_mul(mode.extent))
    }

    /// The offsets of the first `limit` indices. Ignores [`Mode::boundary_predicate`].
    pub fn list_offsets(&self, limit: usize) -> SmallVec<OperandOffsets, 32> {
        let mut offsets = SmallVec::new();
        offsets
            .push(OperandOffsets { predicate: self.base_predicate, ..OperandOffsets::default() });
        for mode in &self.modes {
            let period = offsets.len();
            for index in period..(period * mode.extent).min(limit) {
                offsets.push(offsets[index - period] + mode.stride);
            }
        }
        offsets
    }
}

impl FromIterator<Mode> for Layout {
    fn from_iter<I: IntoIterator<Item = Mode>>(modes: I) -> Self {
        let mut layout = Self::default();
        modes.into_iter().for_each(|mode| layout.push_mode(mode));
        layout
    }
}

impl FromIterator<(usize, OperandOffsets)> for Layout {
    fn from_iter<I: IntoIterator<Item = (usize, OperandOffsets)>>(modes: I) -> Self {
        modes
            .into_iter()
            .map(|(extent, stride)| Mode { extent, stride, boundary_predicate: 0 })
            .collect()
    }
}

/// The factor and shift with which `mul_high(n, factor) >> shift` is `n / divisor`, for `n < 2³¹`.
///
/// After Granlund and Montgomery, "Division by invariant integers using multiplication" (1994).
pub(crate) fn compute_fast_divisor(divisor: u32) -> (u32, u32) {
    let bits = divisor.next_power_of_two().ilog2();
    ((1u64 << (31 + bits)).div_ceil(divisor.into()) as u32, bits - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fast_divisors_are_exact() {
        let largest = i32::MAX as u32;
        for divisor in (2..2000).chain([65_535, 65_537, 1 << 30, largest]) {
            let (factor, shift) = compute_fast_divisor(divisor);
            let last_multiple = largest / divisor * divisor;
            for n in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, largest] {
                let quotient = (u64::from(n) * u64::from(factor)) >> 32 >> shift;
                assert_eq!(quotient as u32, n / divisor, "{n} / {divisor}");
            }
        }
    }

    #[test]
    fn the_first_mode_varies_fastest() {
        let layout: Layout =
            [(2, OperandOffsets::new([10, 0, 0])), (3, OperandOffsets::new([1, 0, 0]))]
                .into_iter()
                .collect();
        let offsets: Vec<_> =
            layout.list_offsets(5).iter().map(|position| position.offsets[0]).collect();
        assert_eq!(offsets, [0, 10, 1, 11, 2]);
    }
}
