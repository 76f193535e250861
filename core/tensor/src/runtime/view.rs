//! A tensor with its element type erased, so that the code below the API is compiled once.

use std::sync::Arc;

use einsmith_ir::contraction::{InputAttributes, MAX_ALIGNMENT};
use einsmith_ir::layout::Layout;
use einsmith_ir::program::Address;
use einsmith_ir::{DType, Result};

use super::device::{Buffer, Device};

/// Every element that `layout` addresses is within `buffer`.
#[derive(Clone)]
pub(crate) struct View {
    pub buffer: Arc<Buffer>,
    pub dtype: DType,
    pub layout: Layout,
    /// Whether elements are conjugated as they are read. Never set for real types.
    pub conjugate: bool,
}

impl View {
    /// A view of all of `buffer`, which `layout` covers densely.
    pub fn new(buffer: Buffer, dtype: DType, layout: Layout) -> Self {
        Self { buffer: Arc::new(buffer), dtype, layout, conjugate: false }
    }

    /// New memory for a dense `layout`. It must be written before a user can read it.
    pub fn uninitialised(device: &Device, dtype: DType, layout: Layout) -> Result<Self> {
        Ok(Self::new(
            Buffer::uninitialised(device, layout.element_count() * dtype.bytes())?,
            dtype,
            layout,
        ))
    }

    /// A layout whose elements are never accessed. It is the one exception to the type's invariant.
    pub fn without_memory(device: &Device, dtype: DType, layout: Layout) -> Self {
        Self::new(Buffer::borrowed(device, MAX_ALIGNMENT), dtype, layout)
    }

    /// Another view of the same memory. `layout` reaches no element that this view does not.
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer.clone(), dtype: self.dtype, layout, conjugate: self.conjugate }
    }

    pub fn device(&self) -> &Device {
        &self.buffer.device
    }

    /// The address of element zero.
    pub fn address(&self) -> Address {
        self.buffer.address.wrapping_add_signed(self.layout.offset * self.dtype.bytes() as isize)
    }

    pub fn load(&self) -> InputAttributes {
        let alignment = 1 << (self.address() | MAX_ALIGNMENT).trailing_zeros();
        InputAttributes { alignment, conjugate: self.conjugate }
    }

    /// Whether a write to each element would change that element alone, and in this view alone.
    pub fn is_writable(&mut self) -> bool {
        Arc::get_mut(&mut self.buffer).is_some() && !self.conjugate && !self.layout.may_overlap()
    }
}
