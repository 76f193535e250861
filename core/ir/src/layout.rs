//! The addresses of a tensor's elements. Every view is a pure function of a [`Layout`].

use std::iter::repeat_n;

use ndarray::SliceInfoElem;
use smallvec::SmallVec;

use crate::{Result, fail};

/// The maximum rank of a tensor.
pub const MAX_RANK: usize = 64;

/// The maximum element count of a tensor, broadcast ones included, so that its bytes fit an
/// `isize`.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// One value for each axis.
pub type PerAxis<T> = SmallVec<T, 4>;

/// Element `index` is stored at `offset + Σ index[i] × strides[i]`, counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The extent of each axis.
    pub shape: PerAxis<usize>,
    /// The stride of each axis. It may be negative or zero.
    pub strides: PerAxis<isize>,
    /// The offset of element zero in its buffer.
    pub offset: isize,
}

/// The number of elements of `shape`, if it is within the limits on rank and size.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        fail!(Limit, "a tensor may have {MAX_RANK} axes, not {}", shape.len());
    }
    // The strides of the other axes must not overflow even if one axis is empty.
    let count = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent.max(1)));
    match count {
        Some(count) if count <= MAX_ELEMENTS => Ok(if shape.contains(&0) { 0 } else { count }),
        _ => fail!(Limit, "shape {shape:?} has more than {MAX_ELEMENTS} elements"),
    }
}

impl Layout {
    /// The dense layout whose last axis is contiguous.
    pub fn row_major(shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let mut strides: PerAxis<isize> = SmallVec::from_iter(repeat_n(1, shape.len()));
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Ok(Self { shape: shape.into(), strides, offset: 0 })
    }

    fn from_axes(axes: impl IntoIterator<Item = (usize, isize)>, offset: isize) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { shape, strides, offset }
    }

    /// The extent and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements are contiguous in memory, in row-major order.
    pub fn is_row_major(&self) -> bool {
        are_contiguous(self.axes().rev())
    }

    /// Whether two indices may name one element. Some interleaved layouts are false positives.
    pub fn may_overlap(&self) -> bool {
        let mut axes: PerAxis<_> = self.axes().filter(|&(extent, _)| extent > 1).collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride.unsigned_abs());
        let mut max_offset = 0;
        axes.into_iter().any(|(extent, stride)| {
            let overlaps = stride.unsigned_abs() <= max_offset;
            max_offset += stride.unsigned_abs() * (extent - 1);
            overlaps
        })
    }

    /// Axis `i` of the result is axis `order[i]` of `self`.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let rank = self.rank();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            fail!(Shape, "{order:?} is not an order of the {rank} axes of shape {:?}", self.shape);
        }
        Ok(Self::from_axes(order.iter().map(|&i| (self.shape[i], self.strides[i])), self.offset))
    }

    /// Selects the elements that `ndarray` selects for the same `slice_spec`.
    pub fn slice(&self, slice_spec: &[SliceInfoElem]) -> Result<Self> {
        let axis_count = slice_spec.iter().filter(|axis_slice| !axis_slice.is_new_axis()).count();
        if axis_count != self.rank() {
            fail!(Shape, "the slice names {axis_count} axes, but the shape is {:?}", self.shape);
        }
        let mut sliced = Self::from_axes([], self.offset);
        let mut axes = self.axes().enumerate();
        for &axis_slice in slice_spec {
            let source = if axis_slice.is_new_axis() { None } else { axes.next() };
            let (axis, (extent, stride)) = source.unwrap_or((0, (1, 0)));
            let Some((first, count, step)) = resolve_slice(axis_slice, extent as isize) else {
                fail!(
                    Shape,
                    "{axis_slice} is out of range for axis {axis} of shape {:?}",
                    self.shape
                );
            };
            sliced.offset += first * stride;
            if !axis_slice.is_index() {
                sliced.shape.push(count);
                sliced.strides.push(stride * step);
            }
        }
        element_count(&sliced.shape)?;
        Ok(sliced)
    }

    /// Repeats axes of extent 1, and adds leading axes, as NumPy does.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let fits = |(&from, &to): (&usize, &usize)| from == to || from == 1;
        if shape.len() < self.rank() || !self.shape.iter().rev().zip(shape.iter().rev()).all(fits) {
            fail!(Shape, "shape {:?} does not broadcast to {shape:?}", self.shape);
        }
        let added = std::iter::repeat_n(0, shape.len() - self.rank());
        let strides = self.axes().map(|(extent, stride)| if extent == 1 { 0 } else { stride });
        Ok(Self::from_axes(shape.iter().copied().zip(added.chain(strides)), self.offset))
    }

    /// The same elements, with each broadcast axis reduced to an extent of at most 1.
    pub fn without_broadcast(&self) -> Self {
        let collapse = |(extent, stride): (usize, isize)| match stride {
            0 => (extent.min(1), 0),
            _ => (extent, stride),
        };
        Self::from_axes(self.axes().map(collapse), self.offset)
    }

    /// Replaces two axes by a last one that runs along their diagonal.
    pub fn diagonal(&self, first: usize, second: usize) -> Result<Self> {
        if first == second || first.max(second) >= self.rank() {
            fail!(Shape, "{first} and {second} are not two axes of shape {:?}", self.shape);
        }
        let extent = self.shape[first].min(self.shape[second]);
        let stride = if extent > 1 { self.strides[first] + self.strides[second] } else { 0 };
        let others = self.axes().enumerate().filter(|&(i, _)| i != first && i != second);
        Ok(Self::from_axes(others.map(|(_, axis)| axis).chain([(extent, stride)]), self.offset))
    }

    /// The same elements in the same row-major order, or `None` if no strides can express that.
    pub fn reshape(&self, shape: &[usize]) -> Result<Option<Self>> {
        let mut reshaped = Self { offset: self.offset, ..Self::row_major(shape)? };
        if reshaped.element_count() != self.element_count() {
            fail!(Shape, "shape {:?} cannot be reshaped to {shape:?}", self.shape);
        }
        if self.element_count() == 0 {
            return Ok(Some(reshaped));
        }
        // New axes are split, innermost first, from groups of old axes that can be coalesced.
        let mut old = self.axes().rev().filter(|&(extent, _)| extent != 1);
        let (mut group_extent, mut step) = (1, 1);
        for (&extent, stride) in shape.iter().zip(&mut reshaped.strides).rev() {
            while group_extent % extent != 0 {
                match old.next() {
                    Some(axis) if group_extent == 1 => (group_extent, step) = axis,
                    Some((outer_extent, outer_stride))
                        if outer_stride == step * group_extent as isize =>
                    {
                        group_extent *= outer_extent
                    }
                    _ => return Ok(None),
                }
            }
            *stride = step;
            (group_extent, step) = (group_extent / extent, step * extent as isize);
        }
        Ok(Some(reshaped))
    }
}

/// Whether `axes`, innermost first, cover a range of memory with no gap.
fn are_contiguous(mut axes: impl Iterator<Item = (usize, isize)>) -> bool {
    let mut expected = 1;
    axes.all(|(extent, stride)| {
        let fits = extent == 1 || stride == expected;
        expected *= extent as isize;
        fits
    })
}

/// The first index, the count and the step that `axis_slice` selects, if it is within `extent`.
fn resolve_slice(axis_slice: SliceInfoElem, extent: isize) -> Option<(isize, usize, isize)> {
    let position = |index: isize| {
        Some(if index < 0 { index + extent } else { index }).filter(|i| (0..=extent).contains(i))
    };
    match axis_slice {
        SliceInfoElem::NewAxis => Some((0, 1, 1)),
        SliceInfoElem::Index(index) => Some((position(index).filter(|&i| i < extent)?, 1, 1)),
        SliceInfoElem::Slice { step: 0, .. } => None,
        SliceInfoElem::Slice { start, end, step } => {
            let (start, end) = (position(start)?, position(end.unwrap_or(extent))?);
            let count = ((end - start).max(0) as usize).div_ceil(step.unsigned_abs());
            let first = if step > 0 { start } else { end - 1 };
            // A step that is never taken may be large enough to overflow a stride.
            Some((if count == 0 { 0 } else { first }, count, if count > 1 { step } else { 1 }))
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, Dimension, IxDyn, SliceInfo};

    use super::*;

    /// The position of each element, as an array that ndarray can take the same view of.
    fn compute_offsets(layout: &Layout) -> ArrayD<isize> {
        ArrayD::from_shape_fn(&layout.shape[..], |index: IxDyn| {
            let steps = index.slice().iter().zip(&layout.strides).map(|(&i, &s)| i as isize * s);
            layout.offset + steps.sum::<isize>()
        })
    }

    fn generate_slice_spec(rng: &mut fastrand::Rng, shape: &[usize]) -> Vec<SliceInfoElem> {
        let mut slice_spec = Vec::new();
        for &extent in shape {
            let extent = extent as isize;
            let step = [1, 1, 2, -1, -3][rng.usize(..5)];
            let (start, end) = (rng.isize(-extent..=extent), Some(rng.isize(-extent..=extent)));
            slice_spec.push(match rng.u8(..5) {
                0 if extent > 0 => SliceInfoElem::Index(rng.isize(-extent..extent)),
                1 => SliceInfoElem::Slice { start, end, step },
                _ => SliceInfoElem::Slice { start: 0, end: None, step },
            });
            slice_spec.extend((rng.u8(..8) == 0).then_some(SliceInfoElem::NewAxis));
        }
        slice_spec
    }

    fn generate_layouts() -> impl Iterator<Item = (fastrand::Rng, Layout)> {
        (0..500).map(|seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let shape: Vec<_> = (0..rng.usize(..5)).map(|_| rng.usize(1..7)).collect();
            let mut layout = Layout::row_major(&shape).unwrap();
            if rng.bool() {
                layout = layout.slice(&generate_slice_spec(&mut rng, &shape)).unwrap();
            }
            (rng, layout)
        })
    }

    #[test]
    fn slice_and_permute_agree_with_ndarray() {
        for (mut rng, layout) in generate_layouts() {
            let slice_spec = generate_slice_spec(&mut rng, &layout.shape);
            let info = SliceInfo::<_, IxDyn, IxDyn>::try_from(slice_spec.clone()).unwrap();
            assert_eq!(
                compute_offsets(&layout.slice(&slice_spec).unwrap()),
                compute_offsets(&layout).slice(info)
            );

            let mut order: Vec<_> = (0..layout.rank()).collect();
            rng.shuffle(&mut order);
            let permuted = compute_offsets(&layout.permute(&order).unwrap());
            assert_eq!(permuted, compute_offsets(&layout).permuted_axes(order));
        }
    }

    #[test]
    fn reshape_keeps_row_major_order() {
        for (mut rng, layout) in generate_layouts() {
            let (mut shape, mut remaining) = (Vec::new(), layout.element_count());
            for _ in 0..3 {
                let extent = rng.choice((1..5).filter(|d| remaining % d == 0).collect::<Vec<_>>());
                shape.extend(extent);
                remaining /= extent.unwrap();
            }
            shape.push(remaining);
            match layout.reshape(&shape).unwrap() {
                Some(reshaped) => {
                    assert!(compute_offsets(&reshaped).iter().eq(&compute_offsets(&layout)))
                }
                None => assert!(!layout.is_row_major()),
            }
        }
    }

    #[test]
    fn broadcast_agrees_with_ndarray_and_overlaps() {
        for (_, layout) in generate_layouts() {
            let broadcast_extents =
                layout.shape.iter().map(|&extent| if extent == 1 { 3 } else { extent });
            let shape: Vec<_> = [2].into_iter().chain(broadcast_extents).collect();
            let broadcast = layout.broadcast(&shape).unwrap();
            assert_eq!(
                compute_offsets(&broadcast),
                compute_offsets(&layout).broadcast(shape).unwrap()
            );
            assert!(broadcast.may_overlap() && !layout.may_overlap());
        }
    }

    #[test]
    fn diagonal_becomes_the_last_axis() {
        let diagonal = Layout::row_major(&[2, 2, 3]).unwrap().diagonal(0, 2).unwrap();
        assert_eq!(compute_offsets(&diagonal), ndarray::arr2(&[[0, 7], [3, 10]]).into_dyn());
    }

    #[test]
    fn bad_views_are_errors() {
        let layout = Layout::row_major(&[2, 3]).unwrap();
        assert!(layout.slice(ndarray::s![2, ..].as_ref()).is_err());
        assert!(layout.slice(ndarray::s![.., ..4].as_ref()).is_err());
        assert!(layout.slice(ndarray::s![..].as_ref()).is_err());
        assert!(layout.permute(&[0, 0]).is_err());
        assert!(layout.broadcast(&[2, 6]).is_err());
        assert!(layout.diagonal(1, 1).is_err());
        assert!(layout.reshape(&[5]).is_err());
        assert!(Layout::row_major(&[0, usize::MAX]).is_err());
        assert!(Layout::row_major(&[1; MAX_RANK + 1]).is_err());
    }
}
