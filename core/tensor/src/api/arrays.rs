//! Contracting ndarray's arrays in place.

use einsmith_ir::layout::{Layout, element_count};
use einsmith_ir::network::check_operand_count;
use einsmith_ir::program::Address;
use einsmith_ir::{Element, Error, Result, Scalar};
use ndarray::{ArrayBase, ArrayD, ArrayRef, Data, Dimension, IxDyn};
use num_traits::{One, Zero};
use smallvec::SmallVec;

use crate::host_memory::reserved;
use crate::runtime::device::{Buffer, Device};
use crate::runtime::postfix::{Callee, Postfix};
use crate::runtime::view::View;

mod sealed {
    pub trait Strided<T> {
        /// The address of the first element, the shape and the strides.
        fn get_raw_parts(&self) -> (*const T, &[usize], &[isize]);
    }
}

/// An ndarray array or view, of any rank and any strides.
pub trait HostArray<T: Element>: sealed::Strided<T> {}

impl<T: Element, S: Data<Elem = T>, D: Dimension> HostArray<T> for ArrayBase<S, D> {}

impl<T: Element, S: Data<Elem = T>, D: Dimension> sealed::Strided<T> for ArrayBase<S, D> {
    fn get_raw_parts(&self) -> (*const T, &[usize], &[isize]) {
        (self.as_ptr(), self.shape(), self.strides())
    }
}

/// A device that computes in the host's memory.
pub struct Host {
    device: Device,
}

impl Host {
    /// Contracts on `device`.
    ///
    /// # Safety
    /// The device's addresses are the host's pointers, its work is done when a run returns, and
    /// it needs no more alignment than the element types have.
    pub unsafe fn new(device: Device) -> Self {
        Self { device }
    }

    /// Contracts `operands` into a new row-major array.
    pub fn einsum<T: Element>(
        &self,
        notation: &str,
        operands: &[&dyn HostArray<T>],
    ) -> Result<ArrayD<T>> {
        self.with_call(notation, operands, |call| {
            let program = call.bind_program(None)?;
            let layout = &program.compiled.graph.destination.layout;
            let mut elements = reserved::<T>(layout.element_count())?;
            let start = elements.as_mut_ptr();
            // The program assumes the alignment of a new tensor. `Host::new` guarantees that it is
            // not required.
            let view = self.view((start.cast_const(), &layout.shape, &layout.strides))?;
            // SAFETY: the view has the destination's layout, whose elements the launch all writes.
            unsafe {
                program.launch(&view)?;
                elements.set_len(layout.element_count());
            }
            ArrayD::from_shape_vec(IxDyn(&layout.shape), elements)
                .map_err(|error| Error::Shape(error.to_string()))
        })
    }

    /// Sets `output = alpha × contraction + beta × output`.
    pub fn einsum_into<T: Element, D: Dimension>(
        &self,
        notation: &str,
        operands: &[&dyn HostArray<T>],
        [alpha, beta]: [T::Accumulator; 2],
        output: &mut ArrayRef<T, D>,
    ) -> Result<()> {
        let alpha = (!alpha.is_one()).then(|| Scalar::new(alpha));
        let beta = (!beta.is_zero()).then(|| Scalar::new(beta));
        // A mutable array overlaps neither itself nor the borrowed operands.
        let start = output.as_mut_ptr().cast_const();
        let view = self.view((start, output.shape(), output.strides()))?;
        self.with_call(notation, operands, |mut call| {
            call.set_scale(alpha);
            call.write_to(&view, beta)
        })
    }

    fn with_call<T: Element, R>(
        &self,
        notation: &str,
        operands: &[&dyn HostArray<T>],
        body: impl FnOnce(Postfix<'_>) -> Result<R>,
    ) -> Result<R> {
        check_operand_count(operands.len())?;
        let mut views = SmallVec::<View, 4>::new();
        for operand in operands {
            views.push(self.view(operand.get_raw_parts())?);
        }
        body(Postfix::from_call(Callee::Einsum(notation), views.iter(), T::DTYPE))
    }

    /// A view of borrowed memory, which must not outlive the call.
    fn view<T: Element>(
        &self,
        (start, shape, strides): (*const T, &[usize], &[isize]),
    ) -> Result<View> {
        element_count(shape)?;
        let layout = Layout { shape: shape.into(), strides: strides.into(), offset: 0 };
        Ok(View::new(Buffer::borrowed(&self.device, start as Address), T::DTYPE, layout))
    }
}
