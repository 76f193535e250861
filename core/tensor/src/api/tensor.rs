//! The typed tensor and its views.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock, Weak};

use einsmith_ir::layout::Layout;
use einsmith_ir::{Element, Result, fail};
use ndarray::SliceInfoElem;

use crate::runtime::device::Device;
use crate::runtime::postfix::Postfix;
use crate::runtime::view::View;

/// An array of any rank on a [`Device`].
///
/// A tensor is a value. Clones and views share memory, but a write needs `&mut` and copies shared
/// memory first, so it never shows through another tensor.
///
/// To write through a view, take it with [`slice_mut`](Self::slice_mut) or another `_mut` method.
/// A write to any other view could not reach its source tensor, so it is an error until the source
/// is dropped or written. A clone of a view is an independent value, and can always be written.
pub struct Tensor<T: Element> {
    pub(crate) view: View,
    /// The `liveness` of the tensor that this one is a view of.
    source: Weak<()>,
    /// Exists from the first view of this tensor until the tensor is dropped or written. The
    /// buffer's reference count cannot serve, because it also counts clones.
    liveness: OnceLock<Arc<()>>,
    element: PhantomData<T>,
}

impl<T: Element> Clone for Tensor<T> {
    fn clone(&self) -> Self {
        Self::new(self.view.clone())
    }
}

impl<T: Element> Tensor<T> {
    pub(crate) fn new(view: View) -> Self {
        Self { view, source: Weak::new(), liveness: OnceLock::new(), element: PhantomData }
    }

    fn has_live_source(&self) -> bool {
        self.source.strong_count() > 0
    }

    fn observe_liveness(&self) -> Weak<()> {
        Arc::downgrade(self.liveness.get_or_init(Arc::default))
    }

    /// A view of a view inherits its source, which outlives the temporaries of a chain of calls.
    fn derive_view(&self, view: View) -> Self {
        let source =
            if self.has_live_source() { self.source.clone() } else { self.observe_liveness() };
        Self { source, ..Self::new(view) }
    }

    fn with_layout(&self, layout: Layout) -> Self {
        self.derive_view(self.view.with_layout(layout))
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &Device {
        self.view.device()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.view.layout.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.view.layout.strides
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.view.layout.rank()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.layout.element_count()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A view of the elements that ndarray's `s![..]` selects.
    ///
    /// As in ndarray, a negative step traverses the given range from its end.
    pub fn slice(&self, slice_spec: impl AsRef<[SliceInfoElem]>) -> Result<Self> {
        Ok(self.with_layout(self.view.layout.slice(slice_spec.as_ref())?))
    }

    /// A view whose axis `i` is this tensor's axis `order[i]`.
    pub fn permute(&self, order: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.with_layout(self.view.layout.permute(order.as_ref())?))
    }

    /// The same elements, in row-major order, under another shape.
    ///
    /// As in NumPy, this is a view unless no strides can express it.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        match self.view.layout.reshape(shape)? {
            Some(layout) => Ok(self.with_layout(layout)),
            None => {
                tracing::debug!(from = ?self.shape(), to = ?shape, "reshape copies a strided view");
                Ok(Self { source: self.observe_liveness(), ..self.contiguous()?.reshape(shape)? })
            }
        }
    }

    /// A view that repeats axes of extent 1, and adds leading axes, to reach `shape`.
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.with_layout(self.view.layout.broadcast(shape.as_ref())?))
    }

    /// A view without the two axes, and with their diagonal as its last axis.
    pub fn diagonal(&self, first: usize, second: usize) -> Result<Self> {
        Ok(self.with_layout(self.view.layout.diagonal(first, second)?))
    }

    /// A view of the complex conjugate.
    pub fn conj(&self) -> Self {
        let conjugate = T::DTYPE.is_complex() && !self.view.conjugate;
        self.derive_view(View { conjugate, ..self.view.clone() })
    }

    /// The same values, dense and row-major in memory. It copies only if they are not so already.
    pub fn contiguous(&self) -> Result<Self> {
        match self.view.layout.is_row_major() && !self.view.conjugate {
            true => Ok(self.clone()),
            false => self.copy_to_new(),
        }
    }

    /// A new row-major tensor with the same values.
    pub(crate) fn copy_to_new(&self) -> Result<Self> {
        Postfix::from_view(&self.view).evaluate().map(Self::new)
    }

    pub(super) fn check_is_not_view(&self) -> Result<()> {
        if self.has_live_source() {
            fail!(
                ReadOnly,
                "a write to this view of shape {:?} would not reach its source tensor: \
                 take the view with slice_mut, diagonal_mut, permute_mut or reshape_mut, \
                 or clone() it to write to a copy",
                self.shape()
            );
        }
        Ok(())
    }

    pub(super) fn make_writable(&mut self) -> Result<()> {
        if !self.view.is_writable() {
            tracing::debug!(shape = ?self.shape(), "a write copies a shared or broadcast tensor");
            *self = self.copy_to_new()?;
        }
        self.liveness.take();
        Ok(())
    }
}

impl<T: Element> fmt::Debug for Tensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor<{}> {:?} on {:?}", T::DTYPE, self.shape(), self.device())
    }
}

mod sealed {
    pub struct ErasedView<'a>(pub(crate) &'a super::View);

    pub trait Sealed {
        fn erase_type(&self) -> ErasedView<'_>;
    }
}

/// A [`Tensor`] of any element type.
pub trait AnyTensor: sealed::Sealed {}

impl<T: Element> AnyTensor for Tensor<T> {}

impl<T: Element> sealed::Sealed for Tensor<T> {
    fn erase_type(&self) -> sealed::ErasedView<'_> {
        sealed::ErasedView(&self.view)
    }
}
