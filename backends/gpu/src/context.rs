//! The state of one GPU, which its backend, its executables and its communicators share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use einsmith_core::backend::solver::Solver;
use einsmith_ir::program::Operation;
use einsmith_kernels::Kernel;
use quick_cache::sync::Cache;

use crate::algorithm::Ranking;
use crate::background::Background;
use crate::blas::Blas;
use crate::disk::{DiskCache, Key};
use crate::dnn::Dnn;
use crate::driver::Driver;
use crate::pool::Pool;
use crate::settings::Settings;
use crate::{exit, fork};

/// The number of entries in the memory caches. An executable keeps its own kernels loaded.
const KERNEL_CACHE_CAPACITY: usize = 4096;
const DECISION_CACHE_CAPACITY: usize = 8192;
const ALTERNATIVE_CACHE_CAPACITY: usize = 512;

pub(crate) struct GpuContext<D: Driver> {
    pub pool: Pool,
    pub disk: DiskCache,
    pub kernels: Cache<Kernel, Arc<D::Function>>,
    /// The algorithms that a search or the tuner has selected.
    pub rankings: Cache<Operation, Ranking>,
    /// Every algorithm that can be forced.
    pub alternatives: Cache<Operation, Ranking>,
    /// The runtime's own decisions.
    pub decisions: Cache<Key, Arc<[u8]>>,
    pub unsupported_gemms: Cache<Key, ()>,
    /// Everything that a ranking or a decision depends on besides its op.
    pub decision_scope: Key,
    pub background: Arc<Background>,
    requested: RequestedLibraries,
    /// Declared last, so that it outlives the functions.
    pub driver: D,
}

/// The libraries that have been requested from the driver.
#[derive(Default)]
struct RequestedLibraries {
    blas: AtomicBool,
    dnn: AtomicBool,
    solver: AtomicBool,
}

impl<D: Driver> GpuContext<D> {
    pub fn new(driver: D, settings: Settings) -> Self {
        let generator = (env!("CARGO_PKG_VERSION"), einsmith_kernels::REVISION);
        let scope = (generator, driver.target(), driver.compiler(), driver.describe_blas());
        fork::record_driver_start();
        Self {
            pool: Pool::new(settings.pool),
            disk: DiskCache::open(settings.cache_directory),
            kernels: Cache::new(KERNEL_CACHE_CAPACITY),
            rankings: Cache::new(DECISION_CACHE_CAPACITY),
            alternatives: Cache::new(ALTERNATIVE_CACHE_CAPACITY),
            decisions: Cache::new(DECISION_CACHE_CAPACITY),
            unsupported_gemms: Cache::new(DECISION_CACHE_CAPACITY),
            decision_scope: Key::of(("decision", scope)),
            background: Arc::default(),
            requested: RequestedLibraries::default(),
            driver,
        }
    }

    /// The vendor's GEMM, which this may load.
    pub fn load_blas(&self) -> Option<&dyn Blas> {
        self.load_library(&self.requested.blas, D::blas)
    }

    /// The vendor's convolutions, which this may load.
    pub fn load_dnn(&self) -> Option<&dyn Dnn> {
        self.load_library(&self.requested.dnn, D::dnn)
    }

    /// The vendor's factorisations, which this may load.
    pub fn load_solver(&self) -> Option<&dyn Solver> {
        self.load_library(&self.requested.solver, D::solver)
    }

    /// A driver tries to start a library only once, so none is requested while the device is full.
    fn load_library<'a, T>(
        &'a self,
        was_requested: &AtomicBool,
        request: impl FnOnce(&'a D) -> Option<T>,
    ) -> Option<T> {
        fork::check_process().ok()?;
        let _exit_guard = exit::acquire_exit_guard().ok()?;
        (was_requested.load(Relaxed) || self.pool.ensure_library_headroom(&self.driver))
            .then_some(())?;
        was_requested.store(true, Relaxed);
        request(&self.driver)
    }
}

impl<D: Driver> Drop for GpuContext<D> {
    fn drop(&mut self) {
        self.pool.shrink_to(&self.driver, 0);
    }
}
