//! A kernel, and the module that it was loaded from.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction, CUmodule};

use crate::api::call;
use crate::context::Context;

/// A loaded kernel.
pub struct Function {
    pub(crate) module: CUmodule,
    pub(crate) function: CUfunction,
    pub(crate) context: Arc<Context>,
}

// SAFETY: the handles are immutable, and valid on any thread that enters their context.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is exclusively owned, and its launches have run.
        self.context.release(|| unsafe { call!(cuModuleUnload(self.module)) });
    }
}
