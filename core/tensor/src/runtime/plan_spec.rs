//! The part of a plan that does not depend on the element type.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use einsmith_compiler::path::PathOptions;
use einsmith_ir::graph::Graph;
use einsmith_ir::{Result, Scalar};

use super::cache::ExecutableCache;
use super::compile::{CompiledGraph, Compiler};
use super::device::Device;
use super::view::View;
use crate::backend::OptimizationLevel;

/// The host memory for one plan's programs, of which it has one for each combination of layouts.
const CACHE_CAPACITY_BYTES: usize = 64 << 20;

/// What a plan holds besides its program.
#[derive(Clone)]
pub(crate) struct PlanSettings {
    pub device: Device,
    /// The graph's last parameters, which the caller of a run does not give.
    pub constants: Vec<View>,
    /// The values of the graph's scalars, unless it is one product.
    pub scalars: Vec<Scalar>,
    pub level: OptimizationLevel,
    pub memory_limit: Option<usize>,
    /// The key of [`PlanSpec::compiled`] in the plan's cache.
    pub key: Vec<u64>,
}

pub(crate) struct PlanSpec {
    /// Distinguishes this plan from every other in the key of an expression that contains it.
    pub id: u64,
    pub settings: PlanSettings,
    /// The program for operands with the layouts that the plan was made for.
    pub compiled: Arc<CompiledGraph>,
    pub cache: ExecutableCache,
}

impl PlanSettings {
    pub fn create_compiler(&self) -> Compiler<'_> {
        Compiler {
            backend: self.device.backend(),
            level: self.level,
            memory_limit: self.memory_limit,
        }
    }
}

impl PlanSpec {
    pub fn new(settings: PlanSettings, graph: Graph, path_options: &PathOptions) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let compiled = Arc::new(settings.create_compiler().compile_graph(graph, path_options)?);
        let cache = ExecutableCache::new(CACHE_CAPACITY_BYTES);
        cache.insert(&settings.key, compiled.clone());
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), settings, compiled, cache })
    }

    /// The same plan, on the kernels that the device prefers now.
    pub fn recompile(&self) -> Result<Self> {
        Self::new(self.settings.clone(), self.compiled.graph.clone(), &PathOptions::default())
    }

    /// Whether the graph is one product, which can apply alpha and beta itself.
    pub fn is_product(&self) -> bool {
        self.compiled.graph.output().is_product()
    }
}
