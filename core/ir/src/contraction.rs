//! The matched form of one `Contract` stage, on which the backends' schedules are defined.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use crate::DType;

/// The index of the first input in [`Axis::strides`].
pub const A: usize = 0;
/// The index of the second input in [`Axis::strides`].
pub const B: usize = 1;
/// The index of the output in [`Axis::strides`].
pub const C: usize = 2;

/// The widest alignment that is tracked, in bytes.
pub const MAX_ALIGNMENT: usize = 16;

/// The role of an axis in `C[batch, m, n] = Σₖ A[batch, m, k] × B[batch, k, n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DimensionKind {
    /// Indexes both inputs and the output.
    Batch,
    /// Indexes the output but not B. Its stride in A may be zero too.
    M,
    /// Indexes only B and the output.
    N,
    /// Is reduced. Its stride in either input may be zero.
    K,
}

impl DimensionKind {
    /// Every kind, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::Batch, Self::M, Self::N, Self::K];
}

/// One loop of a contraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// The number of iterations.
    pub extent: usize,
    /// The stride in [`A`], [`B`] and [`C`], in elements. It may be negative or zero.
    pub strides: [isize; 3],
}

impl Axis {
    /// The axis's kind, which follows from its strides.
    pub fn kind(&self) -> DimensionKind {
        match self.strides {
            [_, _, 0] => DimensionKind::K,
            [_, 0, _] => DimensionKind::M,
            [0, _, _] => DimensionKind::N,
            _ => DimensionKind::Batch,
        }
    }
}

/// How an input is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputAttributes {
    /// A power of two, at most [`MAX_ALIGNMENT`], that divides the address of element zero.
    pub alignment: usize,
    /// Whether each element is conjugated. Never set for real types.
    pub conjugate: bool,
}

impl InputAttributes {
    /// An unconjugated read of an aligned buffer.
    pub const ALIGNED: Self = Self { alignment: MAX_ALIGNMENT, conjugate: false };
}

/// The precision of products of f32 or c64. Other types have only the full precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Precision {
    /// The precision of IEEE single-precision arithmetic.
    #[default]
    Full,
    /// Factors may be rounded to as few as 11 significant bits, where that is faster.
    Tf32,
}

/// How an accumulator is stored: `C = alpha × accumulator + beta × C`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OutputAttributes {
    /// A power of two, at most [`MAX_ALIGNMENT`], that divides the address of element zero.
    pub alignment: usize,
    /// Whether alpha applies. If not, the accumulator is stored unscaled.
    pub scale: bool,
    /// Whether beta applies. If not, the output is never read.
    pub accumulate: bool,
    /// The precision of the products.
    pub precision: Precision,
    /// Whether the output has the accumulator's type. It is only set for 16-bit inputs.
    pub is_widened: bool,
}

impl OutputAttributes {
    /// An unscaled write to an aligned buffer.
    pub const ALIGNED: Self = Self {
        alignment: MAX_ALIGNMENT,
        scale: false,
        accumulate: false,
        precision: Precision::Full,
        is_widened: false,
    };

    /// An unscaled write to an aligned buffer, with the same precision.
    pub fn for_temporary(self) -> Self {
        Self { precision: self.precision, ..Self::ALIGNED }
    }

    /// Whether an output of `len` elements that spans `range` can hold other data until it is written.
    pub fn can_alias(self, len: usize, range: Range<isize>) -> bool {
        range == (0..len as isize) && !self.accumulate && self.alignment >= MAX_ALIGNMENT
    }
}

/// A nest of loops that sums products of two strided inputs, or the elements of one.
///
/// With one input it is a copy, a permutation or a reduction. The output overlaps neither itself
/// nor an input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Contraction {
    /// The type of the inputs. See [`Self::output_dtype`].
    pub dtype: DType,
    /// The loops, by kind and then innermost first. Each extent is at least 2, no two can be
    /// merged, and there are none if the contraction is of scalars.
    pub axes: SmallVec<Axis, 6>,
    /// The first input.
    pub a: InputAttributes,
    /// The second input. Without one, its strides are zero.
    pub b: Option<InputAttributes>,
    /// The output.
    pub store: OutputAttributes,
}

impl Contraction {
    /// Normalises `axes`, whose extents are all positive.
    pub fn new(
        dtype: DType,
        axes: impl IntoIterator<Item = Axis>,
        a: InputAttributes,
        b: Option<InputAttributes>,
        store: OutputAttributes,
    ) -> Self {
        let mut axes: SmallVec<Axis, 6> = axes.into_iter().filter(|x| x.extent != 1).collect();
        axes.sort_unstable_by_key(|axis| {
            (axis.kind(), [C, A, B].map(|operand| axis.strides[operand].unsigned_abs()))
        });
        axes.dedup_by(|outer, inner| {
            let is_contiguous = |i: usize| {
                inner.strides[i].checked_mul(inner.extent as isize) == Some(outer.strides[i])
            };
            let merged = (inner.extent as isize).checked_mul(outer.extent as isize);
            let merged = merged.filter(|_| [A, B, C].into_iter().all(is_contiguous));
            inner.extent = merged.map_or(inner.extent, |extent| extent as usize);
            merged.is_some()
        });
        Self { dtype, axes, a, b, store }
    }

    /// The same computation with the inputs swapped, and so M and N too.
    pub fn swapped(&self) -> Option<Self> {
        let axes = self
            .axes
            .iter()
            .map(|&Axis { extent, strides: [a, b, c] }| Axis { extent, strides: [b, a, c] });
        Some(Self::new(self.dtype, axes, self.b?, Some(self.a), self.store))
    }

    /// The type of the output.
    pub fn output_dtype(&self) -> DType {
        if self.store.is_widened { self.dtype.accumulator() } else { self.dtype }
    }

    /// The axes of one kind, innermost first.
    pub fn axes_of(&self, kind: DimensionKind) -> impl Iterator<Item = &Axis> + Clone {
        self.axes.iter().filter(move |axis| axis.kind() == kind)
    }

    /// The product of the extents of one kind, saturating.
    pub fn size(&self, kind: DimensionKind) -> usize {
        self.axes_of(kind).fold(1, |size, axis| size.saturating_mul(axis.extent))
    }

    /// The number of points in the loop nest.
    pub fn volume(&self) -> f64 {
        self.axes.iter().map(|axis| axis.extent as f64).product()
    }

    /// The number of multiply-adds. A complex one counts once, as does an addition of a reduction.
    pub fn multiply_adds(&self) -> f64 {
        if self.b.is_some() || self.size(DimensionKind::K) > 1 { self.volume() } else { 0.0 }
    }

    /// The number of elements of [`A`], [`B`] or [`C`] that the loops touch.
    pub fn count_elements(&self, operand: usize) -> usize {
        let strided_axes = self.axes.iter().filter(|axis| axis.strides[operand] != 0);
        strided_axes.fold(1, |count, axis| count.saturating_mul(axis.extent))
    }

    /// An upper bound on the number of distinct elements, which overlapping windows share.
    pub fn count_distinct_elements(&self, operand: usize) -> usize {
        self.count_elements(operand).min(self.compute_offset_range(operand).len())
    }

    /// Whether a dense copy of an input would repeat its elements, as im2col does.
    pub fn overlaps(&self, operand: usize) -> bool {
        self.count_distinct_elements(operand) < self.count_elements(operand)
    }

    /// The range of offsets that the loops address in [`A`], [`B`] or [`C`], in elements.
    pub fn compute_offset_range(&self, operand: usize) -> Range<isize> {
        compute_offset_range(self.axes.iter().map(|axis| (axis.extent, axis.strides[operand])))
    }

    /// The minimum memory traffic, in bytes: each input is read and the output written once.
    pub fn bytes_moved(&self) -> f64 {
        let output_passes =
            (1 + u8::from(self.store.accumulate)) << u8::from(self.store.is_widened);
        let passes = [1, self.b.is_some().into(), output_passes];
        let elements =
            [A, B, C].map(|i| self.count_distinct_elements(i) as f64 * f64::from(passes[i]));
        elements.iter().sum::<f64>() * self.dtype.bytes() as f64
    }

    /// The alignment of [`A`], [`B`] or [`C`], in bytes.
    pub fn alignment(&self, operand: usize) -> usize {
        [self.a.alignment, self.b.map_or(MAX_ALIGNMENT, |b| b.alignment), self.store.alignment]
            [operand]
    }
}

/// The offsets that axes of these extents and strides span.
pub fn compute_offset_range(axes: impl Iterator<Item = (usize, isize)>) -> Range<isize> {
    let ends = axes.map(|(extent, stride)| stride * (extent as isize - 1));
    ends.fold(0..1, |range, end| range.start + end.min(0)..range.end + end.max(0))
}

impl fmt::Display for Contraction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, m, n, k] = DimensionKind::ALL.map(|kind| self.size(kind));
        match self.b {
            Some(_) => write!(f, "batch {batch}, M {m}, N {n}, K {k}"),
            None if k > 1 => write!(f, "{m} sums of {k}"),
            None => write!(f, "copy of {m}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalise(axes: &[(usize, [isize; 3])]) -> Vec<(usize, [isize; 3])> {
        let axes = axes.iter().map(|&(extent, strides)| Axis { extent, strides });
        let input = InputAttributes::ALIGNED;
        let contraction =
            Contraction::new(DType::F32, axes, input, Some(input), OutputAttributes::ALIGNED);
        contraction.axes.iter().map(|axis| (axis.extent, axis.strides)).collect()
    }

    #[test]
    fn axes_adjacent_in_every_operand_merge() {
        // abk,kn->abn, with an axis of extent 1 between a and b.
        let axes =
            [(2, [12, 0, 15]), (1, [9, 9, 9]), (3, [4, 0, 5]), (4, [1, 5, 0]), (5, [0, 1, 1])];
        assert_eq!(normalise(&axes), [(6, [4, 0, 5]), (5, [0, 1, 1]), (4, [1, 5, 0])]);
    }

    #[test]
    fn axes_adjacent_in_one_operand_do_not_merge() {
        assert_eq!(normalise(&[(2, [3, 0, 1]), (3, [1, 0, 2])]).len(), 2);
        assert_eq!(normalise(&[(2, [-3, 0, 3]), (3, [1, 0, 1])]).len(), 2);
    }
}
