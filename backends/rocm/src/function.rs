//! A kernel, and the module that it was loaded from.

use std::sync::Arc;

use crate::runtime::{Queue, hip};
use crate::sys::*;

/// A kernel that a [`Rocm`](crate::Rocm) has loaded.
pub struct Function {
    pub(crate) function: hipFunction_t,
    pub(crate) module: hipModule_t,
    /// HIP does not copy a module's image, and keeps pointers into it.
    pub(crate) _image: Box<[u8]>,
    pub(crate) queue: Arc<Queue>,
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is not used again.
        self.queue.release(|| unsafe { hip!(self.queue.api, hipModuleUnload(self.module)) });
    }
}
