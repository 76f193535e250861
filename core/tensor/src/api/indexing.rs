//! New tensors from the elements of others.

use std::iter::repeat_n;

use einsmith_ir::layout::{Layout, element_count};
use einsmith_ir::{Element, Result, fail};

use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::view::View;

/// Above this result size, converting indices to offsets in a separate pass is profitable.
const MIN_ELEMENTS_FOR_OFFSET_PASS: usize = 1 << 20;

/// Fewer indices than this are faster to check on the host.
const MIN_INDICES_FOR_DEVICE_CHECK: usize = 4096;

/// Concatenates `parts` along `axis`. Their other extents must be equal.
pub fn concatenate<'a, T: Element>(
    axis: usize,
    parts: impl IntoIterator<Item = &'a Tensor<T>>,
) -> Result<Tensor<T>> {
    let parts: Vec<_> = parts.into_iter().collect();
    let Some(first) = parts.first() else { fail!(Shape, "concatenate needs at least one tensor") };
    first.check_axis("concatenate", axis)?;
    let mut shape = first.view.layout.shape.clone();
    for (index, part) in parts.iter().enumerate().skip(1) {
        let (expected, actual) = (first.shape(), part.shape());
        if actual.len() != expected.len()
            || (0..actual.len()).any(|i| i != axis && actual[i] != expected[i])
        {
            fail!(
                Shape,
                "concatenate along axis {axis}: part 0 is {expected:?}, but part {index} is {actual:?}"
            );
        }
        if part.device() != first.device() {
            let (expected, actual) = (first.device(), part.device());
            fail!(
                Device,
                "concatenate: part 0 is on {expected:?}, but part {index} is on {actual:?}"
            );
        }
        shape[axis] = shape[axis].saturating_add(actual[axis]);
    }
    let result = View::uninitialised(first.device(), T::DTYPE, Layout::row_major(&shape)?)?;
    let mut region = result.layout.clone();
    for part in parts {
        region.shape[axis] = part.shape()[axis];
        // As an elementwise op, the copy uses one kernel for inputs of any extents.
        Expr::from(part)
            .postfix
            .into_argument()
            .write_to(&result.with_layout(region.clone()), None)?;
        region.offset += region.strides[axis] * region.shape[axis] as isize;
    }
    Ok(Tensor::new(result))
}

impl<T: Element> Tensor<T> {
    /// The entries along `axis` that `indices` name, as NumPy's `take` gives them.
    ///
    /// The axes of `indices` replace `axis`, and negative indices count from its end.
    /// The indices are checked first, which waits for the device.
    pub fn gather(&self, axis: usize, indices: &Tensor<i64>) -> Result<Self> {
        self.check_axis("gather", axis)?;
        let Layout { shape, strides, .. } = &self.view.layout;
        let extent = shape[axis] as i64;
        // Entry zero, repeated along the axes of the indices.
        let mut first = self.view.layout.clone();
        first.shape.remove(axis);
        first.shape.insert_from_slice_copy(axis, indices.shape());
        first.strides.remove(axis);
        first.strides.splice(axis..axis, repeat_n(0, indices.rank()));
        let result_len = element_count(&first.shape)?;
        // An index that is broadcast is checked, and turned into an offset, only once.
        let mut index_layout = indices.view.layout.without_broadcast();
        let indices = &Tensor::<i64>::new(indices.view.with_layout(index_layout.clone()));
        let may_be_outside = indices.len() < MIN_INDICES_FOR_DEVICE_CHECK
            || indices.maximum(-1 - indices).max(..).eval()?.item()? >= extent;
        if may_be_outside
            && let Some(index) = indices.to_vec()?.iter().find(|i| !(-extent..extent).contains(i))
        {
            fail!(Shape, "index {index} is out of range for axis {axis} of shape {shape:?}");
        }
        let is_large = result_len > MIN_ELEMENTS_FOR_OFFSET_PASS.max(indices.len());
        index_layout.shape.extend(repeat_n(1, shape.len() - axis - 1));
        index_layout.strides.resize(index_layout.shape.len(), 0);
        let indices = &Tensor::<i64>::new(indices.view.with_layout(index_layout));
        let starts = || (indices + indices.less(0) * extent) * strides[axis] as i64;
        let stored = is_large.then(|| starts().eval()).transpose()?;
        let offsets = stored.as_ref().map_or_else(starts, Expr::from);
        offsets.postfix.gather_from(&self.view.with_layout(first)).evaluate().map(Self::new)
    }

    fn check_axis(&self, operation: &str, axis: usize) -> Result<()> {
        if axis >= self.rank() {
            let shape = self.shape();
            fail!(Shape, "{operation} along axis {axis}, which shape {shape:?} does not have");
        }
        Ok(())
    }
}
