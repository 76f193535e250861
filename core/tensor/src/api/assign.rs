//! Writing to a tensor, or to a view of one.

use einsmith_ir::layout::Layout;
use einsmith_ir::{Element, Result, Scalar, fail};
use ndarray::SliceInfoElem;
use num_traits::Zero;

use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::view::View;

impl<T: Element> Expr<'_, T> {
    /// Sets `view = beta × view + self`. The caller has exclusive access to the elements of `view`.
    fn write_to(self, view: &View, beta: T::Accumulator) -> Result<()> {
        self.postfix.write_to(view, (!beta.is_zero()).then(|| Scalar::new(beta)))
    }
}

impl<T: Element> Tensor<T> {
    /// Sets `self = value`, without reading the old elements.
    pub fn assign<'a>(&mut self, value: impl Into<Expr<'a, T>>) -> Result<()> {
        self.accumulate(T::Accumulator::zero(), value)
    }

    /// Sets `self = beta × self + value`, with no temporary for `value`.
    ///
    /// If `beta` is zero the old elements are not read, so a NaN among them does not spread.
    pub fn accumulate<'a>(
        &mut self,
        beta: T::Accumulator,
        value: impl Into<Expr<'a, T>>,
    ) -> Result<()> {
        self.check_is_not_view()?;
        let value = value.into();
        if beta.is_zero() && !self.view.is_writable() {
            // The old elements are not needed, but `self` must be unchanged if the evaluation
            // fails.
            let layout = Layout::row_major(self.shape())?;
            let replacement = View::uninitialised(self.device(), T::DTYPE, layout)?;
            value.write_to(&replacement, beta)?;
            *self = Self::new(replacement);
            return Ok(());
        }
        self.make_writable()?;
        value.write_to(&self.view, beta)
    }

    /// Borrows the elements that ndarray's `s![..]` selects, to write to them.
    pub fn slice_mut(
        &mut self,
        slice_spec: impl AsRef<[SliceInfoElem]>,
    ) -> Result<TensorMut<'_, T>> {
        self.borrow_view(|layout| layout.slice(slice_spec.as_ref()))
    }

    /// Borrows the view that [`permute`](Self::permute) gives, to write to it.
    pub fn permute_mut(&mut self, order: impl AsRef<[usize]>) -> Result<TensorMut<'_, T>> {
        self.borrow_view(|layout| layout.permute(order.as_ref()))
    }

    /// Borrows the view that [`diagonal`](Self::diagonal) gives, to write to it.
    pub fn diagonal_mut(&mut self, first: usize, second: usize) -> Result<TensorMut<'_, T>> {
        self.borrow_view(|layout| layout.diagonal(first, second))
    }

    /// Borrows the elements, in row-major order, under another shape, to write to them.
    ///
    /// If no strides can express `shape`, this tensor is made contiguous first.
    pub fn reshape_mut(&mut self, shape: impl AsRef<[usize]>) -> Result<TensorMut<'_, T>> {
        self.check_is_not_view()?;
        if self.view.layout.reshape(shape.as_ref())?.is_none() {
            *self = self.contiguous()?;
        }
        self.borrow_view(|layout| reshape_in_place(layout, shape.as_ref()))
    }

    fn borrow_view(
        &mut self,
        transform: impl Fn(&Layout) -> Result<Layout>,
    ) -> Result<TensorMut<'_, T>> {
        self.check_is_not_view()?;
        // Invalid arguments are rejected before the copy, which may change the layout.
        transform(&self.view.layout)?;
        self.make_writable()?;
        Ok(TensorMut { layout: transform(&self.view.layout)?, tensor: self })
    }
}

fn reshape_in_place(layout: &Layout, shape: &[usize]) -> Result<Layout> {
    let Some(reshaped) = layout.reshape(shape)? else {
        fail!(
            Shape,
            "a mutable view of shape {:?} and strides {:?} cannot be reshaped to {shape:?} \
             without a copy: reshape the assigned value instead",
            layout.shape,
            layout.strides
        );
    };
    Ok(reshaped)
}

/// A view through which a tensor is written, from [`Tensor::slice_mut`] or another `_mut` method.
///
/// Its own `_mut` methods borrow it, so it can be used again. Those without the suffix consume it,
/// so their result can be stored or returned.
#[derive(Debug)]
pub struct TensorMut<'t, T: Element> {
    tensor: &'t mut Tensor<T>,
    layout: Layout,
}

impl<T: Element> TensorMut<'_, T> {
    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The elements that ndarray's `s![..]` selects.
    pub fn slice(self, slice_spec: impl AsRef<[SliceInfoElem]>) -> Result<Self> {
        Ok(Self { layout: self.layout.slice(slice_spec.as_ref())?, ..self })
    }

    /// The same elements, with axis `order[i]` as axis `i`.
    pub fn permute(self, order: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self { layout: self.layout.permute(order.as_ref())?, ..self })
    }

    /// The view without the two axes, and with their diagonal as its last axis.
    pub fn diagonal(self, first: usize, second: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.diagonal(first, second)?, ..self })
    }

    /// The same elements under another shape. It is an error if no strides can express that.
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(Self { layout: reshape_in_place(&self.layout, shape.as_ref())?, ..self })
    }

    /// The borrowing form of [`slice`](Self::slice).
    pub fn slice_mut(
        &mut self,
        slice_spec: impl AsRef<[SliceInfoElem]>,
    ) -> Result<TensorMut<'_, T>> {
        self.reborrow().slice(slice_spec)
    }

    /// The borrowing form of [`permute`](Self::permute).
    pub fn permute_mut(&mut self, order: impl AsRef<[usize]>) -> Result<TensorMut<'_, T>> {
        self.reborrow().permute(order)
    }

    /// The borrowing form of [`diagonal`](Self::diagonal).
    pub fn diagonal_mut(&mut self, first: usize, second: usize) -> Result<TensorMut<'_, T>> {
        self.reborrow().diagonal(first, second)
    }

    /// The borrowing form of [`reshape`](Self::reshape).
    pub fn reshape_mut(&mut self, shape: impl AsRef<[usize]>) -> Result<TensorMut<'_, T>> {
        self.reborrow().reshape(shape)
    }

    fn reborrow(&mut self) -> TensorMut<'_, T> {
        TensorMut { tensor: self.tensor, layout: self.layout.clone() }
    }

    /// Sets these elements to `value`, as [`Tensor::assign`] does.
    pub fn assign<'a>(&mut self, value: impl Into<Expr<'a, T>>) -> Result<()> {
        self.accumulate(T::Accumulator::zero(), value)
    }

    /// Scales these elements by `beta` and adds `value`, as [`Tensor::accumulate`] does.
    pub fn accumulate<'a>(
        &mut self,
        beta: T::Accumulator,
        value: impl Into<Expr<'a, T>>,
    ) -> Result<()> {
        value.into().write_to(&self.view(), beta)
    }

    pub(crate) fn view(&self) -> View {
        self.tensor.view.with_layout(self.layout.clone())
    }
}
