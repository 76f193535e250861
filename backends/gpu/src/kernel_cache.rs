//! Loaded kernels: from memory, else from disk, else from the compiler.

use std::sync::Arc;

use einsmith_core::Result;
use einsmith_kernels::Launch;
use itertools::Itertools;

use crate::command::CommandSequence;
use crate::context::GpuContext;
use crate::disk::Key;
use crate::driver::Driver;
use crate::{exit, parallel};

impl<D: Driver> GpuContext<D> {
    /// The function of each launch. Those that are missing are compiled concurrently.
    pub fn load_kernels(&self, launches: &[&Launch]) -> Result<Vec<Arc<D::Function>>> {
        let loaded = launches.iter().map(|launch| self.kernels.get(&launch.kernel));
        if let Some(functions) = loaded.collect() {
            return Ok(functions);
        }
        let distinct = launches.iter().copied().unique_by(|launch| &launch.kernel).collect_vec();
        let functions = parallel::map(&distinct, |launch| self.load_kernel(launch))?;
        let by_kernel: std::collections::HashMap<_, _> =
            distinct.iter().map(|launch| &launch.kernel).zip(functions).collect();
        Ok(launches.iter().map(|launch| by_kernel[&launch.kernel].clone()).collect())
    }

    /// Whether each kernel of `sequence` can be loaded without compiling.
    pub fn is_compiled(&self, sequence: &CommandSequence) -> bool {
        sequence.list_launches().all(|Launch { kernel, .. }| {
            self.kernels.contains_key(kernel)
                || self.disk.contains(self.build_binary_key(&kernel.source()))
        })
    }

    /// Threads that request one kernel at the same time wait for the first.
    fn load_kernel(&self, launch: &Launch) -> Result<Arc<D::Function>> {
        self.kernels.get_or_insert_with(&launch.kernel, || {
            let source = launch.kernel.source();
            let key = self.build_binary_key(&source);
            let load = |binary: &[u8]| {
                let shared_bytes = launch.geometry.shared_bytes as usize;
                // SAFETY: the binary is new from this compiler, or is stored under a key that
                // names the compiler, and has passed its checksum.
                let load = || unsafe { self.driver.load(binary, shared_bytes) };
                self.pool.call_library(&self.driver, load).map(Arc::new)
            };
            let _exit_guard = exit::acquire_exit_guard()?;
            if let Some(Ok(function)) = self.disk.read(key).map(|binary| load(&binary)) {
                return Ok(function);
            }
            tracing::debug!(family = launch.family, "compiling a kernel");
            let binary = self.driver.compile(&source)?;
            self.disk.write(key, &binary);
            load(&binary)
        })
    }

    fn build_binary_key(&self, source: &str) -> Key {
        Key::of(("binary", self.driver.compiler(), source))
    }
}
