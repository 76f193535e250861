//! All-reduce across GPUs, on an NCCL or RCCL communicator.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use einsmith_core::backend::{
    Address, COLLECTIVE_TIMEOUT_VARIABLE, Collectives, Communicator, CommunicatorId,
};
use einsmith_core::{DType, Error, Result};
use parking_lot::Mutex;

use crate::context::GpuContext;
use crate::driver::Driver;
use crate::fork;
use crate::nccl::{
    NON_BLOCKING, Nccl, Stream, ncclComm_t, ncclFloat32, ncclFloat64, ncclResult_t, ncclSuccess,
    ncclSum, ncclUint32, ncclUint64, ncclUniqueId,
};

/// The free memory that a collective may need: it connects the ranks for its algorithm on first
/// use.
const CONNECTION_BYTES: usize = 2 << 30;

/// Polling yields for this long, and then sleeps for [`POLL_INTERVAL`] between attempts.
const SPIN_TIMEOUT: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// One GPU's handle to the library, and its communicator once it has joined one.
pub(crate) struct NcclCommunicator<D: Driver> {
    nccl: Nccl,
    /// The address of an `ncclComm`. The lock is held for one call at a time, so an abort can
    /// interrupt polling.
    communicator: Mutex<Option<usize>>,
    timeout: Duration,
    context: Arc<GpuContext<D>>,
}

impl<D: Driver> NcclCommunicator<D> {
    pub fn new(context: &Arc<GpuContext<D>>) -> Result<Self> {
        let nccl = context.driver.nccl().map_err(Error::Device)?;
        Ok(Self {
            nccl,
            communicator: Mutex::new(None),
            timeout: Duration::MAX,
            context: context.clone(),
        })
    }

    /// Calls `call` with the device current, unless the communicator has been aborted.
    fn call_library(
        &self,
        name: &str,
        call: impl FnOnce(ncclComm_t, Stream) -> ncclResult_t,
    ) -> Result<()> {
        self.context.driver.with_stream(|stream| match *self.communicator.lock() {
            Some(communicator) => self.nccl.check(name, call(communicator as _, stream)),
            None => Err(Error::Device(format!("{} was aborted after a failure", self.nccl.name))),
        })
    }

    /// Polls until the call `name` is no longer in progress and `is_complete` returns true.
    ///
    /// After a network error a collective never completes, and only this query reports the error.
    fn wait_until(&self, name: &str, is_complete: impl Fn() -> Result<bool>) -> Result<()> {
        let (start, Self { nccl, timeout, .. }) = (Instant::now(), self);
        loop {
            let mut status = ncclSuccess;
            // SAFETY: the communicator is live, and the call writes one status.
            self.call_library("ncclCommGetAsyncError", |communicator, _| unsafe {
                (nccl.api.ncclCommGetAsyncError)(communicator, &mut status)
            })?;
            nccl.check(name, status)?;
            if status == ncclSuccess && is_complete()? {
                return Ok(());
            }
            match start.elapsed() {
                elapsed if elapsed > *timeout => {
                    return Err(Error::Device(format!(
                        "{}'s {name} timed out after {timeout:?} (see {COLLECTIVE_TIMEOUT_VARIABLE})",
                        nccl.name
                    )));
                }
                elapsed if elapsed < SPIN_TIMEOUT => std::thread::yield_now(),
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
    }
}

impl<D: Driver> Collectives for NcclCommunicator<D> {
    fn name(&self) -> &'static str {
        self.nccl.name
    }

    fn new_id(&self) -> Result<CommunicatorId> {
        let mut id = ncclUniqueId([0; _]);
        let create = |_| {
            // SAFETY: the call writes one id.
            self.nccl.check("ncclGetUniqueId", unsafe { (self.nccl.api.ncclGetUniqueId)(&mut id) })
        };
        self.context.driver.with_stream(create).map(|()| id.0)
    }

    fn join(
        mut self: Box<Self>,
        id: &CommunicatorId,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Box<dyn Communicator>> {
        self.timeout = timeout;
        let GpuContext { pool, driver, .. } = &*self.context;
        // The library allocates for itself, and one rank cannot retry alone.
        pool.shrink_to(driver, 0);
        let (mut communicator, mut config) = (std::ptr::null_mut(), NON_BLOCKING);
        driver.with_stream(|_| {
            let (init, id) = (self.nccl.api.ncclCommInitRankConfig, ncclUniqueId(*id));
            // SAFETY: the device is current, and the call copies `config` and writes one handle.
            let status = unsafe { init(&mut communicator, size as _, id, rank as _, &mut config) };
            // A non-blocking communicator that failed must still be aborted.
            *self.communicator.lock() = (!communicator.is_null()).then_some(communicator as usize);
            self.nccl.check("ncclCommInitRankConfig", status)
        })?;
        self.wait_until("ncclCommInitRankConfig", || Ok(true))?;

        // The ranks connect in the first collective. A failure here still lets the host sum.
        let zero = 0f32.to_ne_bytes();
        let address = pool.allocate(driver, zero.len())?;
        // SAFETY: the block holds one f32, and is released after the sum has ended.
        unsafe {
            let result = (driver.upload(&zero, address))
                .and_then(|()| self.enqueue_sum(address, 1, DType::F32))
                .and_then(|()| self.wait_for_sum())
                .inspect_err(|_| self.abort());
            pool.release(driver, address, zero.len());
            result?;
        }
        Ok(self)
    }
}

impl<D: Driver> Communicator for NcclCommunicator<D> {
    unsafe fn enqueue_sum(&self, address: Address, count: usize, dtype: DType) -> Result<()> {
        // Unsigned sums wrap, and have the same bits.
        let dtype = match dtype {
            DType::F32 => ncclFloat32,
            DType::F64 => ncclFloat64,
            DType::I32 => ncclUint32,
            _ => ncclUint64,
        };
        self.context.pool.ensure_free_bytes(&self.context.driver, CONNECTION_BYTES);
        let (data, reduce) = (address as *mut c_void, self.nccl.api.ncclAllReduce);
        // SAFETY: the communicator is live, and the caller guarantees that `address` is valid.
        self.call_library("ncclAllReduce", |communicator, stream| unsafe {
            reduce(data, data, count, dtype, ncclSum, communicator, stream)
        })?;
        self.wait_until("ncclAllReduce", || Ok(true))
    }

    fn wait_for_sum(&self) -> Result<()> {
        self.wait_until("ncclAllReduce", || self.context.driver.is_idle())
    }

    fn abort(&self) {
        if fork::is_child() {
            return;
        }
        let Some(communicator) = self.communicator.lock().take() else { return };
        let abort = |_| {
            // SAFETY: the communicator is live, and is not used again.
            let result = unsafe { (self.nccl.api.ncclCommAbort)(communicator as _) };
            self.nccl.check("ncclCommAbort", result)
        };
        if let Err(error) = self.context.driver.with_stream(abort) {
            tracing::debug!(%error, "a communicator was not released");
        }
    }
}

/// Each sum has been waited for, and `ncclCommDestroy` could wait for ranks that have failed.
impl<D: Driver> Drop for NcclCommunicator<D> {
    fn drop(&mut self) {
        self.abort();
    }
}
