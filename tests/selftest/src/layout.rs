//! Strided views inside guarded buffers, so that an out-of-bounds read or write is detected.

use einsmith_core::{Device, Element, Result, Tensor, TensorMut};
use fastrand::Rng;
use itertools::Itertools;
use ndarray::{ArrayD, ArrayRefD, ArrayViewMutD, SliceInfoElem};

use crate::reference::{element, exact, get_poison_value};
use crate::report::CheckResult;
use crate::tolerance::{Tolerance, compare_arrays};

/// The maximum number of padded axes, which keeps the buffers of high-rank tensors small.
const MAX_PADDED_AXES: usize = 3;

/// The layout of a view in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayoutKind {
    /// Row-major, at the start of the buffer.
    Dense,
    /// Dense, with its axes in another order.
    Permuted,
    /// With gaps between rows that keep the alignment of a multiple of 8.
    Padded,
    /// With odd gaps, and its first element unaligned.
    Offset,
    /// With negative strides.
    Reversed,
    /// Permuted, and with a step of 2 or -2.
    Stepped,
}

/// A buffer's shape, and the slice and permutation that make a view of it.
#[derive(Clone, Debug)]
pub struct TestLayout {
    buffer: Vec<usize>,
    slice_spec: Vec<SliceInfoElem>,
    order: Vec<usize>,
}

impl TestLayout {
    pub fn new(shape: &[usize], layout_kind: LayoutKind, rng: &mut Rng) -> Self {
        let mut stored = (0..shape.len()).collect_vec();
        if matches!(layout_kind, LayoutKind::Permuted | LayoutKind::Stepped) {
            while shape.len() > 1 && stored.is_sorted() {
                rng.shuffle(&mut stored);
            }
        }
        // An extra outer axis puts a guard after the view, or before it: even a scalar has an offset.
        let mut buffer = vec![2];
        let mut slice_spec = vec![SliceInfoElem::Index((layout_kind == LayoutKind::Offset).into())];
        for (position, &axis) in stored.iter().enumerate() {
            let inner_axes = shape.len() - 1 - position;
            let (before, after, step) = match layout_kind {
                LayoutKind::Padded if inner_axes == 0 => (8, 8, 1),
                LayoutKind::Offset if inner_axes == 0 => (1, 2, 1),
                LayoutKind::Offset if inner_axes < MAX_PADDED_AXES => (0, 2, 1),
                LayoutKind::Reversed if position == 0 || rng.bool() => (0, 0, -1),
                LayoutKind::Stepped if inner_axes < MAX_PADDED_AXES => {
                    (1, 0, [2, -2][rng.usize(..2)])
                }
                _ => (0, 0, 1),
            };
            let end = before + shape[axis] * isize::unsigned_abs(step);
            buffer.push(end + after);
            slice_spec.push(SliceInfoElem::Slice {
                start: before as isize,
                end: Some(end as isize),
                step,
            });
        }
        let order = (0..shape.len()).sorted_by_key(|&position| stored[position]).collect();
        Self { buffer, slice_spec, order }
    }

    /// A view that holds `values`, with poison all around it.
    pub fn create_operand<T: Element>(
        &self,
        device: &Device,
        values: &ArrayRefD<T>,
    ) -> Result<Tensor<T>> {
        self.view(&device.tensor(&self.embed(values, get_poison_value()))?)
    }

    /// A view to write to that holds `values` to begin with.
    pub fn create_destination<T: Element>(
        &self,
        device: &Device,
        values: &ArrayRefD<T>,
    ) -> Result<Destination<'_, T>> {
        Ok(Destination {
            layout: self,
            buffer: device.tensor(&self.embed(values, get_guard_value()))?,
        })
    }

    fn view<T: Element>(&self, buffer: &Tensor<T>) -> Result<Tensor<T>> {
        buffer.slice(&self.slice_spec)?.permute(&self.order)
    }

    fn host_view<'a, T>(&self, buffer: &'a mut ArrayD<T>) -> ArrayViewMutD<'a, T> {
        buffer.slice_mut(&self.slice_spec[..]).permuted_axes(&self.order[..])
    }

    fn embed<T: Element>(&self, values: &ArrayRefD<T>, filler: T) -> ArrayD<T> {
        let mut buffer = ArrayD::from_elem(&self.buffer[..], filler);
        self.host_view(&mut buffer).assign(values);
        buffer
    }
}

/// The guard value around a destination. It is not the poison value, which a stray write could
/// reproduce.
fn get_guard_value<T: Element>() -> T {
    element(exact(-251, 241))
}

/// A view on a device that a result is written to.
pub struct Destination<'a, T: Element> {
    layout: &'a TestLayout,
    buffer: Tensor<T>,
}

impl<T: Element> Destination<'_, T> {
    pub fn view(&self) -> Result<Tensor<T>> {
        self.layout.view(&self.buffer)
    }

    pub fn view_mut(&mut self) -> Result<TensorMut<'_, T>> {
        self.buffer.slice_mut(&self.layout.slice_spec)?.permute(&self.layout.order)
    }

    /// Fails unless the view holds `expected` and the rest of the buffer is untouched.
    pub fn verify(&self, expected: &ArrayRefD<T>, tolerance: Tolerance) -> CheckResult {
        let mut buffer = self.buffer.to_ndarray()?;
        let mut view = self.layout.host_view(&mut buffer);
        compare_arrays(&view, expected, tolerance)?;
        view.fill(get_guard_value());
        let untouched = get_guard_value();
        match buffer.iter().filter(|&&value| value != untouched).count() {
            0 => Ok(()),
            count => Err(format!("{count} elements outside the destination were written").into()),
        }
    }
}

/// The shape and strides of each tensor, a line each, for a failure's message.
pub fn describe_layouts<T: Element>(role: &str, tensors: &[Tensor<T>]) -> String {
    let line = |t: &Tensor<T>| format!("{role} {:?}, strides {:?}", t.shape(), t.strides());
    tensors.iter().map(line).join("\n")
}
