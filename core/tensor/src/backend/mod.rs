//! What a device must provide.

pub mod solver;

mod collectives;

use std::any::Any;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use einsmith_ir::cost::CostModel;
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Bindings, Instruction, Operation};
use einsmith_ir::{DType, Error, Result};

pub use collectives::{COLLECTIVE_TIMEOUT_VARIABLE, Collectives, Communicator, CommunicatorId};
pub use einsmith_ir::program::Address;

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The name that selects it, such as `cpu` or `cuda:0`.
    pub name: String,
    /// The hardware, in words.
    pub description: String,
}

/// A vendor library that was looked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LibraryStatus {
    /// The vendor's name for it, such as `cuBLAS`.
    pub name: &'static str,
    /// What was found, or why nothing usable was.
    pub outcome: Result<LibraryInfo, String>,
}

/// A vendor library that can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LibraryInfo {
    /// The file that was loaded.
    pub path: PathBuf,
    /// The version that it reports.
    pub version: String,
}

/// The memory that einsmith holds on a device, from `Device::memory_usage`.
///
/// It excludes compiled kernels, the vendor libraries' own allocations, each CPU thread's packing
/// buffers, and host memory that `tensor_from_owned` has adopted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    /// The bytes of live tensors and workspaces, as rounded up by the pool.
    pub allocated_bytes: usize,
    /// The bytes that are kept for reuse, which `release_cached_memory` frees.
    pub cached_bytes: usize,
}

/// How much time compilation may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OptimizationLevel {
    /// No search, and no kernel for one shape alone, unless it is cached.
    Baseline,
    /// The best that the cost model or the tuner has found.
    Optimized,
    /// For tests: each op's algorithm with this index, modulo their number.
    Forced(usize),
}

/// One launch or library call of an executable.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelInfo {
    /// The index of the step that it belongs to. Steps that are fused count as one.
    pub step: usize,
    /// One of [`Backend::list_kernel_families`].
    pub family: &'static str,
    /// Its tile sizes and the like, in words.
    pub detail: String,
}

/// A device: its memory, and a compiler of programs for it.
///
/// Calls take effect in the order in which they are made, from whatever thread, though they may
/// return first. So memory may be released as soon as the last work on it has been issued.
pub trait Backend: CostModel + Send + Sync {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `bytes > 0` of uninitialised memory, aligned to at least 16 bytes.
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// Whether any of the host's memory can stand in for an allocation, and work on it is done when
    /// a call returns.
    fn computes_in_host_memory(&self) -> bool {
        false
    }

    /// About how many bytes can be allocated now, if that can be told.
    fn free_bytes(&self) -> Option<usize> {
        None
    }

    /// The bytes that are allocated, and those that are cached for reuse.
    fn memory_usage(&self) -> MemoryUsage;

    /// Frees the memory that is cached for reuse.
    fn release_cached_memory(&self);

    /// Gives an allocation back.
    ///
    /// # Safety
    /// `address` came from `allocate(bytes)` on this backend and is not used again.
    unsafe fn release(&self, address: Address, bytes: usize);

    /// Copies from the host. `source` is not read after the call returns.
    ///
    /// # Safety
    /// `target` is valid for `source.len()` bytes, to which the caller has exclusive access.
    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()>;

    /// Copies to the host, after all earlier work.
    ///
    /// # Safety
    /// `source` is valid and initialised for `target.len()` bytes. The caller has exclusive access to
    /// `target`, which need not be initialised.
    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()>;

    /// Selects the best algorithm for the op of `instruction`, and lowers it. No kernel is loaded yet.
    ///
    /// Returns `None` if no algorithm is estimated to take less than `max_seconds`, which is the
    /// duration of the op's best decomposition. An op with one stage always has an algorithm.
    fn compile_op(
        &self,
        instruction: &Instruction,
        level: OptimizationLevel,
        max_seconds: f64,
    ) -> Result<Option<Arc<dyn CompiledOp>>>;

    /// Lowers `fused` on the algorithm of `producer`, which is the same op without its epilogue.
    ///
    /// Returns `None` if that algorithm supports no epilogue, or is faster without it.
    fn attach_epilogue(
        &self,
        producer: &dyn CompiledOp,
        fused: &Instruction,
        level: OptimizationLevel,
    ) -> Option<Arc<dyn CompiledOp>>;

    /// Loads the kernels of `steps`, whose buffers are assigned and whose ops are this backend's.
    fn link_program(&self, steps: Arc<[Step]>) -> Result<Box<dyn Executable>>;

    /// The services of a backend that compiles kernels at run time.
    fn jit(&self) -> Option<&dyn Jit> {
        None
    }

    /// Waits for every job that [`Jit::submit_job`] has queued.
    fn finish_compiling(&self) {}

    /// For tests: the number of algorithms that [`OptimizationLevel::Forced`] can name for `op`.
    fn count_algorithms(&self, op: &Operation) -> usize;

    /// For tests: whether an op with several stages can be forced to run as one kernel.
    fn supports_fusion(&self, op: &FusedOp) -> bool;

    /// For tests: the kernel families that support `dtype`.
    fn list_kernel_families(&self, dtype: DType) -> Vec<&'static str>;

    /// The device's own factorisations, which this may load.
    fn solver(&self) -> Option<&dyn solver::Solver> {
        None
    }

    /// Makes a `call` of one of the vendor's libraries. If that fails on a full device, idle memory
    /// goes back and it is made once more.
    fn call_library(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        call()
    }

    /// Waits for all work issued so far.
    fn synchronize(&self) -> Result<()>;

    /// The vendor's library for sums over many devices, or why there is none.
    fn collectives(&self) -> Result<Box<dyn Collectives>> {
        Err(Error::Device(format!("{} has no collectives", self.info().name)))
    }
}

/// An op with its algorithm, lowered to launches. It displays as the algorithm.
pub trait CompiledOp: Any + fmt::Display + Send + Sync {
    /// The memory that it needs while it runs.
    fn workspace_bytes(&self) -> usize;

    /// The duration that the cost model predicts.
    fn estimated_seconds(&self) -> f64;

    /// What it launches, in order, if it is the step with this index.
    fn list_kernels(&self, step: usize) -> Vec<KernelInfo>;

    /// An estimate of the host memory that it occupies once it has run, without shared kernels.
    fn host_bytes(&self) -> usize;

    /// Whether [`OptimizationLevel::Optimized`] would select the same algorithm.
    fn is_final(&self) -> bool {
        true
    }

    /// Whether it calls a vendor's library.
    fn is_library_call(&self) -> bool {
        false
    }

    /// The ops within it that have algorithms of their own, such as copies around a library call.
    fn list_nested_ops(&self) -> Vec<Operation> {
        Vec::new()
    }
}

/// An instruction that is no loop, with its compiled op.
pub type Step = (Instruction, Arc<dyn CompiledOp>);

/// Linked steps. It holds no buffer, so threads may launch it concurrently.
pub trait Executable: Send + Sync {
    /// Enqueues the steps.
    ///
    /// # Safety
    /// Each address is on this executable's device, has the alignment that its op states, and is
    /// valid for every element that the ops access. What the ops read is initialised. The caller
    /// has exclusive access to the output and the workspace.
    unsafe fn launch(&self, bindings: &Bindings<'_>) -> Result<()>;
}

/// What the runtime needs for tiered compilation and for tuning.
pub trait Jit: Sync {
    /// Calls `job` for each index below `count` on compiler threads, and stops at the first error.
    fn run_concurrently(
        &self,
        count: usize,
        job: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()>;

    /// Queues `job` in the background, or returns false if the queue is full.
    fn submit_job(&self, job: Box<dyn FnOnce() + Send>) -> bool;

    /// The contents that were stored under `key`, by this process or by another.
    ///
    /// At the baseline level a miss costs no system call, and another process's recent write may be missed.
    fn read_decision(&self, key: u128, level: OptimizationLevel) -> Option<Arc<[u8]>>;

    /// Stores `contents` under `key`.
    fn write_decision(&self, key: u128, contents: &[u8]);

    /// The algorithms for `op` other than `current` that are estimated to take less than `max_seconds`.
    fn list_alternatives(
        &self,
        op: &Operation,
        current: Option<&dyn CompiledOp>,
        max_seconds: f64,
    ) -> Vec<Arc<dyn CompiledOp>>;

    /// The library's other implementations of the library call `compiled`.
    fn list_library_variants(
        &self,
        op: &Operation,
        compiled: &dyn CompiledOp,
    ) -> Vec<Arc<dyn CompiledOp>>;

    /// Makes later compilations of `op` select the first of `ranking` that they can use.
    fn store_ranking(&self, op: &Operation, ranking: &[&dyn CompiledOp]);
}
