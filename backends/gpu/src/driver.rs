//! What a vendor provides: memory, compilation and launches, but no tensor operation.

use std::sync::Arc;

use einsmith_core::backend::solver::Solver;
use einsmith_core::backend::{Address, DeviceInfo};
use einsmith_core::{Error, Result};
use einsmith_kernels::{Geometry, Target};

use crate::blas::Blas;
use crate::dnn::Dnn;
use crate::nccl::{Nccl, Stream};

/// One GPU, with one queue: calls take effect in the order in which they are made, from any thread.
pub trait Driver: Sized + Send + Sync + 'static {
    /// A loaded kernel. Dropping it unloads it, once the launches that are queued have run.
    type Function: Send + Sync + 'static;

    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// What kernels are generated for.
    fn target(&self) -> &Target;

    /// Allocates `bytes > 0`, aligned to 256. Exhaustion is `Error::OutOfMemory`.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// The number of free bytes.
    fn free_bytes(&self) -> Result<usize>;

    /// Returns an allocation to the system, once the work that is queued has run.
    ///
    /// # Safety
    /// `address` came from [`Driver::allocate`] and is not used again.
    unsafe fn free(&self, address: Address);

    /// Copies from the host. `source` is not read after the call returns.
    ///
    /// # Safety
    /// `target` is valid for `source.len()` bytes.
    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()>;

    /// Copies to the host, after all earlier work.
    ///
    /// # Safety
    /// `source` is valid for `target.len()` bytes. The caller has exclusive access to `target`,
    /// which need not be initialised.
    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()>;

    /// Names the compiler, its version, its options and the architecture, for cache keys.
    fn compiler(&self) -> &str;

    /// Compiles one kernel to a binary. Threads call it at the same time.
    ///
    /// The process's exit waits for it, so it should stop early once
    /// [`is_exiting`](crate::is_exiting). A compiler that registers exit handlers on first use must
    /// have been used by then.
    fn compile(&self, source: &str) -> Result<Vec<u8>>;

    /// Loads the [`ENTRY_POINT`](einsmith_kernels::ENTRY_POINT) of a binary, and lets it use
    /// `shared_bytes` of dynamic shared memory.
    ///
    /// # Safety
    /// `binary` is what [`Driver::compile`] returned, under the same [`Driver::compiler`].
    unsafe fn load(&self, binary: &[u8], shared_bytes: usize) -> Result<Self::Function>;

    /// Queues a kernel. `arguments` holds its one parameter, a struct aligned to 16 bytes.
    ///
    /// # Safety
    /// The geometry and the arguments are those of a launch of this kernel, and each address in
    /// them is valid for what the kernel does with it.
    unsafe fn launch(
        &self,
        function: &Self::Function,
        geometry: Geometry,
        arguments: &[u8],
    ) -> Result<()>;

    /// Makes a graph of `nodes`, without running it. If this fails, they are launched one by one.
    ///
    /// # Safety
    /// Each node's geometry and arguments are those of a launch of its kernel.
    unsafe fn create_graph(
        &self,
        nodes: Vec<Node<Self::Function>>,
    ) -> Result<Box<dyn Graph<Self>>> {
        Err(Error::Device(format!("the driver cannot make a graph of {} launches", nodes.len())))
    }

    /// The free memory without which creating or updating a graph may crash the driver.
    fn graph_headroom_bytes(&self) -> usize {
        0
    }

    /// Waits for all queued work.
    fn synchronize(&self) -> Result<()>;

    /// Whether all queued work has completed. A driver that has [`Driver::nccl`] must not block.
    fn is_idle(&self) -> Result<bool> {
        self.synchronize().map(|()| true)
    }

    /// NCCL or RCCL, or the reason that it is unusable.
    fn nccl(&self) -> Result<Nccl, String> {
        Err(format!("{} has no NCCL", self.info().name))
    }

    /// Makes `calls` with this device current on the thread, and passes them its stream.
    fn with_stream(&self, calls: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        calls(std::ptr::null_mut())
    }

    /// The vendor's GEMM library, loaded on first use, if it is installed and supports this device.
    fn blas(&self) -> Option<&dyn Blas>;

    /// The version of the GEMM library and the variables that select its kernels, for cache keys.
    fn describe_blas(&self) -> String {
        String::new()
    }

    /// The vendor's convolution library, likewise.
    fn dnn(&self) -> Option<&dyn Dnn> {
        None
    }

    /// The vendor's library of factorisations, likewise.
    fn solver(&self) -> Option<&dyn Solver> {
        None
    }
}

/// One launch of a [`Graph`].
pub struct Node<F> {
    /// The kernel.
    pub function: Arc<F>,
    /// The grid and block dimensions.
    pub geometry: Geometry,
    /// Its one parameter, as [`Driver::launch`] takes it.
    pub arguments: Vec<u8>,
    /// The indices of the nodes that it waits for: ascending, and lower than its own.
    pub dependencies: Vec<usize>,
}

/// Launches that are queued with one call. It may be dropped while it is queued.
pub trait Graph<D: Driver>: Send {
    /// Replaces one node's arguments. What is queued already keeps the old ones.
    ///
    /// # Safety
    /// `driver` made this graph, and the arguments are those of a launch of that node's kernel.
    unsafe fn update(&mut self, driver: &D, node: usize, arguments: &[u8]) -> Result<()>;

    /// Queues every node, after all earlier work and before all later work.
    ///
    /// # Safety
    /// `driver` made this graph, and each address in each node is valid for what is done with it.
    unsafe fn launch(&mut self, driver: &D) -> Result<()>;
}
