//! Moving elements between the host and a device.

use std::ptr::slice_from_raw_parts_mut;

use einsmith_ir::layout::{Layout, element_count};
use einsmith_ir::{Element, Error, Result, fail};
use ndarray::{ArrayD, ArrayRef, ArrayViewD, Axis, Dimension};

use super::expr::Expr;
use super::tensor::Tensor;
use crate::host_memory::reserved;
use crate::runtime::device::{Buffer, Device};
use crate::runtime::view::View;

impl Device {
    /// Copies an ndarray array or view, of any strides, to this device.
    pub fn tensor<T: Element, D: Dimension>(&self, array: &ArrayRef<T, D>) -> Result<Tensor<T>> {
        self.upload_array(array.view().into_dyn())
    }

    /// Copies `elements`, in row-major order, to this device.
    pub fn tensor_from_slice<T: Element>(
        &self,
        shape: impl AsRef<[usize]>,
        elements: &[T],
    ) -> Result<Tensor<T>> {
        let layout = Layout::row_major(shape.as_ref())?;
        check_count(&layout, elements.len())?;
        self.upload(elements, layout)
    }

    /// Moves `elements`, such as a `Vec` in row-major order, to this device.
    ///
    /// The CPU computes on them where they are, if they start at a multiple of 16 bytes.
    pub fn tensor_from_owned<T: Element>(
        &self,
        shape: impl AsRef<[usize]>,
        elements: impl AsMut<[T]> + Send + Sync + 'static,
    ) -> Result<Tensor<T>> {
        let layout = Layout::row_major(shape.as_ref())?;
        let buffer = Buffer::adopt(self, elements, |count| check_count(&layout, count))?;
        Ok(Tensor::new(View::new(buffer, T::DTYPE, layout)))
    }

    /// A row-major tensor with `value` in every element.
    pub fn full<T: Element>(&self, shape: impl AsRef<[usize]>, value: T) -> Result<Tensor<T>> {
        // A scalar is a launch argument, whereas an upload would wait for the device.
        let number = match bytemuck::try_cast::<T, i64>(value) {
            Ok(integer) if T::DTYPE.is_integer() => Expr::from(integer),
            _ => Expr::from(value.to_complex()),
        };
        let layout = Layout::row_major(shape.as_ref())?;
        let mut full = Tensor::new(View::uninitialised(self, T::DTYPE, layout)?);
        full.assign(number)?;
        Ok(full)
    }

    /// A row-major tensor of zeros.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor<T>> {
        self.full(shape, T::zero())
    }

    fn upload<T: Element>(&self, elements: &[T], layout: Layout) -> Result<Tensor<T>> {
        let buffer = Buffer::from_bytes(self, bytemuck::cast_slice(elements))?;
        Ok(Tensor::new(View::new(buffer, T::DTYPE, layout)))
    }

    fn upload_array<T: Element>(&self, mut array: ArrayViewD<'_, T>) -> Result<Tensor<T>> {
        let shape = array.shape().to_vec();
        if element_count(&shape)? == 0 {
            return self.tensor_from_slice(shape, &[]);
        }
        // A broadcast axis is uploaded once.
        for axis in (0..shape.len()).map(Axis) {
            if array.stride_of(axis) == 0 {
                array.collapse_axis(axis, 0);
            }
        }
        let stored = match array.as_slice_memory_order() {
            Some(elements) => {
                let mut layout = Layout::row_major(array.shape())?;
                layout.strides.copy_from_slice(array.strides());
                layout.offset = layout.axes().map(|(n, s)| (1 - n as isize) * s.min(0)).sum();
                self.upload(elements, layout)?
            }
            None => {
                let mut elements = reserved(array.len())?;
                array.iter().for_each(|&element| elements.push(element));
                self.tensor_from_slice(array.shape(), &elements)?
            }
        };
        if stored.shape() == shape { Ok(stored) } else { stored.broadcast(shape) }
    }
}

fn check_count(layout: &Layout, count: usize) -> Result<()> {
    if layout.element_count() != count {
        fail!(
            Shape,
            "shape {:?} has {} elements, not {count}",
            &layout.shape[..],
            layout.element_count()
        );
    }
    Ok(())
}

impl<T: Element> Tensor<T> {
    /// Copies the elements to the host, in row-major order.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = reserved::<T>(self.len())?;
        if !self.is_empty() {
            let dense = self.contiguous()?;
            let bytes = self.len() * size_of::<T>();
            let target = slice_from_raw_parts_mut(elements.as_mut_ptr().cast(), bytes);
            // SAFETY: a dense tensor's `len` elements start at its address, and are initialised.
            // The vector has the capacity for them, and the copy writes them all.
            unsafe {
                self.device().backend().download(dense.view.address(), target)?;
                elements.set_len(self.len());
            }
        }
        Ok(elements)
    }

    /// Copies the elements to the host, as a row-major array.
    pub fn to_ndarray(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape(), self.to_vec()?)
            .map_err(|error| Error::Shape(error.to_string()))
    }

    /// The value of a tensor that has exactly one element.
    pub fn item(&self) -> Result<T> {
        if self.len() != 1 {
            fail!(Shape, "item needs exactly one element, but the shape is {:?}", self.shape());
        }
        Ok(self.to_vec()?[0])
    }

    /// The same values on `device`, copied through the host unless they are there already.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        match self.device() == device {
            true => Ok(self.clone()),
            false => device.tensor_from_slice(self.shape(), &self.to_vec()?),
        }
    }
}
