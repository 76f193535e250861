//! A device's primary context and its one stream in it, usable from any thread.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUcontext, CUdevice, CUresult, CUstream, CUstream_flags, cuStreamQuery};
use einsmith_core::Result;
use einsmith_gpu::fork;

use crate::api::{call, check};

pub(crate) struct Context {
    device: CUdevice,
    context: CUcontext,
    pub stream: CUstream,
}

// SAFETY: the driver's calls are thread-safe, and each is made inside `Context::enter`.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// `device` came from [`crate::api::device`].
    pub fn new(device: CUdevice) -> Result<Self> {
        let (mut context, mut stream) = (null_mut(), null_mut());
        // SAFETY: the driver is initialised, and `Drop` releases the context.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device))? };
        let mut this = Self { device, context, stream };
        // The stream does not synchronise with the default stream.
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current.
        this.enter(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        this.stream = stream;
        Ok(this)
    }

    /// Runs `calls` with this context current, and restores the thread's previous context or its
    /// lack of one: the current context selects the device of the application's own CUDA calls.
    #[inline]
    pub fn enter<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        fork::check_process()?;
        let mut current = null_mut();
        // SAFETY: the call writes one handle.
        unsafe { call!(cuCtxGetCurrent(&mut current))? };
        if current == self.context {
            return calls();
        }
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.context))? };
        let result = calls();
        // SAFETY: this pops the context that was pushed above.
        unsafe { call!(cuCtxPopCurrent_v2(&mut current))? };
        result
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives as long as `self`.
        self.enter(|| match unsafe { cuStreamQuery(self.stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.enter(|| unsafe { call!(cuStreamSynchronize(self.stream)) })
    }

    /// Runs `release` after all queued work. A failure is logged: destructors cannot return it.
    pub fn release(&self, release: impl FnOnce() -> Result<()>) {
        if let Err(error) = self.synchronize().and_then(|()| self.enter(release)) {
            tracing::debug!(%error, "something on the device was not released");
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if fork::is_child() {
            return;
        }
        // SAFETY: whatever was made in the context holds it, so all of that is gone.
        unsafe {
            if !self.stream.is_null() {
                self.release(|| call!(cuStreamDestroy_v2(self.stream)));
            }
            call!(cuDevicePrimaryCtxRelease_v2(self.device)).ok();
        }
    }
}
