//! The map from an expression and its operands' layouts to the program that computes it.

use std::sync::Arc;

use einsmith_ir::Result;

use super::compile::CompiledGraph;
use super::sampled_lru::SampledLru;
use crate::backend::Backend;

/// Compiled programs, within a limit on the host memory that they occupy.
pub(crate) struct ExecutableCache(SampledLru<Arc<CompiledGraph>>);

impl ExecutableCache {
    pub fn new(capacity_bytes: usize) -> Self {
        Self(SampledLru::new(capacity_bytes))
    }

    pub fn clear(&self) {
        self.0.clear();
    }

    pub fn insert(&self, key: &[u64], compiled: Arc<CompiledGraph>) {
        let bytes = size_of_val(key) + compiled.host_bytes;
        self.0.insert(key, compiled, bytes);
    }

    /// Returns the cached program, or its replacement once that is compiled, or else calls `compile`.
    #[inline]
    pub fn get_or_compile(
        &self,
        key: &[u64],
        backend: &Arc<dyn Backend>,
        compile: impl FnOnce() -> Result<CompiledGraph>,
    ) -> Result<Arc<CompiledGraph>> {
        let compiled = match self.0.get(key) {
            Some(cached) => match cached.poll_recompilation(backend) {
                None => return Ok(cached),
                Some(optimized) => optimized,
            },
            None => Arc::new(compile()?),
        };
        self.insert(key, compiled.clone());
        Ok(compiled)
    }
}
