//! A handle to a backend, and the memory allocated through it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use einsmith_ir::contraction::MAX_ALIGNMENT;
use einsmith_ir::program::Address;
use einsmith_ir::{Element, Result, Scalar};

use super::cache::ExecutableCache;
use crate::backend::{Backend, MemoryUsage, OptimizationLevel};

/// The host memory for the programs that a device has compiled.
const CACHE_CAPACITY_BYTES: usize = 128 << 20;

/// A CPU or a GPU. Clones are cheap and name the same device; threads may share one.
#[derive(Clone)]
pub struct Device(Arc<DeviceState>);

struct DeviceState {
    cache: ExecutableCache,
    deterministic: AtomicBool,
    /// No [`Buffer`], which would keep its own device alive.
    zero: OnceLock<Address>,
    backend: Arc<dyn Backend>,
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        if let Some(address) = self.zero.take() {
            // SAFETY: this is the allocation made in `Device::get_zero_address`, and nothing else owns it.
            unsafe { self.backend.release(address, size_of::<Scalar>()) };
        }
    }
}

impl Device {
    pub(crate) fn from_backend(backend: impl Backend + 'static) -> Self {
        Self(Arc::new(DeviceState {
            cache: ExecutableCache::new(CACHE_CAPACITY_BYTES),
            deterministic: AtomicBool::new(false),
            zero: OnceLock::new(),
            backend: Arc::new(backend),
        }))
    }

    /// The name that selects this device, such as `cpu` or `cuda:0`.
    pub fn name(&self) -> &str {
        &self.backend().info().name
    }

    /// The hardware, as text.
    pub fn description(&self) -> &str {
        &self.backend().info().description
    }

    /// Waits for all work issued so far. Reading a tensor does so by itself.
    pub fn synchronize(&self) -> Result<()> {
        self.backend().synchronize()
    }

    /// The memory that this device's tensors and its pool hold now.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.backend().memory_usage()
    }

    /// Frees the memory that is kept for reuse, so that another library or process can allocate it.
    ///
    /// Tensors and plans stay valid. On a GPU this waits for queued work that uses the memory.
    pub fn release_cached_memory(&self) {
        self.backend().release_cached_memory();
    }

    /// Waits for the kernels that are being compiled in the background for repeated expressions.
    ///
    /// A benchmark calls this after its warm-up. Results are right without it.
    pub fn finish_compiling(&self) {
        self.backend().finish_compiling();
    }

    /// Makes [`Expr::eval`](crate::Expr::eval) give the same bits on every call.
    ///
    /// By default a GPU starts a new shape on a dynamic-shape kernel and moves it to a specialised one,
    /// which may round differently. A deterministic device waits for the specialised one.
    pub fn set_deterministic(&self, deterministic: bool) {
        self.0.deterministic.store(deterministic, Ordering::Relaxed);
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn shared_backend(&self) -> &Arc<dyn Backend> {
        &self.0.backend
    }

    pub(crate) fn cache(&self) -> &ExecutableCache {
        &self.0.cache
    }

    /// The address of a zero of any type.
    pub(crate) fn get_zero_address(&self) -> Result<Address> {
        if let Some(&address) = self.0.zero.get() {
            return Ok(address);
        }
        let mut buffer = Buffer::from_bytes(self, &Scalar::ZERO.0)?;
        Ok(*self.0.zero.get_or_init(|| {
            buffer.bytes = 0;
            buffer.address
        }))
    }

    pub(crate) fn get_eval_level(&self) -> OptimizationLevel {
        match self.0.deterministic.load(Ordering::Relaxed) {
            true => OptimizationLevel::Optimized,
            false => OptimizationLevel::Baseline,
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.description())
    }
}

/// An allocation, released when dropped.
pub(crate) struct Buffer {
    pub device: Device,
    pub address: Address,
    bytes: usize,
    /// What holds the memory, if that was adopted.
    _owner: Option<Arc<dyn Send + Sync>>,
}

impl Buffer {
    pub fn uninitialised(device: &Device, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { MAX_ALIGNMENT } else { device.backend().allocate(bytes)? };
        Ok(Self { device: device.clone(), address, bytes, _owner: None })
    }

    /// Memory that another owns, and that is not released.
    pub fn borrowed(device: &Device, address: Address) -> Self {
        Self { device: device.clone(), address, bytes: 0, _owner: None }
    }

    /// The memory of `storage` itself if the device can compute there, and otherwise a copy.
    pub fn adopt<T: Element>(
        device: &Device,
        storage: impl AsMut<[T]> + Send + Sync + 'static,
        check: impl FnOnce(usize) -> Result<()>,
    ) -> Result<Self> {
        // The elements may be stored within `storage`, which does not move once it is on the heap.
        let mut owner = Arc::new(storage);
        let elements = Arc::get_mut(&mut owner).expect("it has just been made").as_mut();
        check(elements.len())?;
        let address = elements.as_mut_ptr() as Address;
        let is_adoptable = !elements.is_empty() && address.is_multiple_of(MAX_ALIGNMENT);
        match is_adoptable && device.backend().computes_in_host_memory() {
            true => Ok(Self { device: device.clone(), address, bytes: 0, _owner: Some(owner) }),
            false => Self::from_bytes(device, bytemuck::cast_slice(elements)),
        }
    }

    pub fn from_bytes(device: &Device, contents: &[u8]) -> Result<Self> {
        let buffer = Self::uninitialised(device, contents.len())?;
        if !contents.is_empty() {
            // SAFETY: the buffer is new, and as long as `contents`.
            unsafe { device.backend().upload(contents, buffer.address)? };
        }
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: this is the allocation made in `uninitialised`, and nothing else owns it.
            unsafe { self.device.backend().release(self.address, self.bytes) };
        }
    }
}
