//! The axes of a strided copy.

use smallvec::SmallVec;

use crate::nest::Dim;

pub(crate) const SOURCE: usize = 0;
pub(crate) const TARGET: usize = 1;

/// Axes with their strides in [`SOURCE`] and [`TARGET`], in bytes.
pub(crate) type CopyAxes = SmallVec<Dim<2>, 16>;

/// An inner table of this length hides the cost of the outer loop.
pub(super) const MIN_INNER_LEN: usize = 32;
