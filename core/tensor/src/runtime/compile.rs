//! The pipeline from a graph to a linked program, and recompilation of a hot baseline program.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use einsmith_compiler::path::{MemoryBudget, PathOptions, select_path, slice_further};
use einsmith_compiler::{FusionPlan, FusionProblem, LoweredGraph, LoweringContext, lower_graph};
use einsmith_ir::graph::{Graph, Node, Op, Product};
use einsmith_ir::network::{ContractionPath, Network, Pairs};
use einsmith_ir::program::{Instruction, Operation, Program};
use einsmith_ir::{DType, Error, Result, fail};
use itertools::Itertools;

use super::decisions::DecisionKey;
use super::link::LinkedProgram;
use super::select::{SelectedProgram, Selector, count_forced_selections};
use crate::backend::{Backend, OptimizationLevel};

/// How often each einsum is sliced further because its kernels need more workspace than was modelled.
const MAX_SLICING_RETRIES: usize = 8;

/// From this use on, a baseline program is recompiled.
const HOT_USE_COUNT: usize = 3;

/// A graph, and the program that computes it.
pub(crate) struct CompiledGraph {
    /// Each of its einsums has a path.
    pub graph: Graph,
    pub program: LinkedProgram,
    /// See [`LoweredGraph::reordered_pairs`].
    pub reordered_pairs: Option<Pairs>,
    /// An estimate of the host memory that it occupies, without the kernels that programs share.
    pub host_bytes: usize,
    /// There is none if the program is final.
    recompilation: Option<Recompilation>,
}

#[derive(Default)]
struct Recompilation {
    cache_hit_count: AtomicUsize,
    is_queued: AtomicBool,
    result: OnceLock<Arc<CompiledGraph>>,
}

/// The settings of one compilation.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'a> {
    pub backend: &'a dyn Backend,
    pub level: OptimizationLevel,
    /// `None` stands for most of what the device has free.
    pub memory_limit: Option<usize>,
}

/// Most of what is free, in coarse steps so that a path seldom depends on the moment.
pub(crate) fn query_default_memory_limit(backend: &dyn Backend) -> Option<usize> {
    let usable = backend.free_bytes()? / 20 * 19;
    Some(usable - usable % (1 << (usable.max(16).ilog2() - 4)))
}

/// The element type of the inputs, the network and the path of each einsum in `graph`.
fn list_einsums(
    graph: &mut Graph,
) -> impl Iterator<Item = (DType, &Network, &mut Option<Arc<ContractionPath>>)> {
    graph.nodes.iter_mut().filter_map(|Node { op, dtype, .. }| match op {
        Op::Product { product: Product::Einsum { network, path }, .. } => {
            Some((*dtype, &**network, path))
        }
        _ => None,
    })
}

impl Compiler<'_> {
    /// Compiles `graph`. `path_options` apply to each einsum that has no path, or if they constrain one.
    pub fn compile_graph(self, graph: Graph, path_options: &PathOptions) -> Result<CompiledGraph> {
        let result_bytes = graph.result_bytes();
        self.compile_within_limit(graph, path_options).map_err(|error| match error {
            // Kernels are made before their result, which may exceed the memory as well as a grid.
            Error::Limit(_)
                if self.memory_limit.is_none()
                    && self.backend.free_bytes().is_some_and(|free| result_bytes > free) =>
            {
                Error::OutOfMemory { device: self.backend.info().name.clone(), bytes: result_bytes }
            }
            other => other,
        })
    }

    fn compile_within_limit(
        self,
        mut graph: Graph,
        path_options: &PathOptions,
    ) -> Result<CompiledGraph> {
        let memory = MemoryBudget {
            limit: self.memory_limit,
            query_default_limit: &|| query_default_memory_limit(self.backend),
            result_bytes: graph.result_bytes() as f64,
        };
        select_paths(&mut graph, path_options, memory)?;
        let (mut selected, mut reordered_pairs) = self.select_program(&graph)?;
        let workspace_bytes = selected.program.workspace_bytes as f64;
        let limit_bytes = memory.get_workspace_limit(workspace_bytes);
        if workspace_bytes > limit_bytes {
            let mut sliced = graph.clone();
            match self.slice_to_fit(&mut sliced, workspace_bytes, limit_bytes)? {
                Ok(smaller) => (graph, selected, reordered_pairs) = (sliced, smaller, None),
                Err(min_bytes) => memory.report_excess(min_bytes)?,
            }
        }
        let recompilation = (!selected.is_final).then(Recompilation::default);
        let program = LinkedProgram::new(self.backend, selected)?;
        let host_bytes = size_of::<CompiledGraph>() + graph.host_bytes() + program.host_bytes();
        Ok(CompiledGraph { graph, program, reordered_pairs, host_bytes, recompilation })
    }

    /// Slices the einsums of `graph` until the workspace fits. If it never does, returns its minimum.
    fn slice_to_fit(
        self,
        graph: &mut Graph,
        mut bytes: f64,
        limit_bytes: f64,
    ) -> Result<Result<SelectedProgram, f64>> {
        let mut min_bytes = bytes;
        for _ in (0..MAX_SLICING_RETRIES * list_einsums(graph).count())
            .take_while(|_| limit_bytes >= 0.0)
        {
            let candidates = list_einsums(graph).filter_map(|(dtype, network, path)| {
                Some((slice_further(network, path.as_deref()?, dtype, [bytes, limit_bytes])?, path))
            });
            let Some(((sliced, _), path)) = candidates.max_by(|x, y| x.0.1.total_cmp(&y.0.1))
            else {
                break;
            };
            *path = Some(Arc::new(sliced));
            let (selected, _) = self.select_program(graph)?;
            bytes = selected.program.workspace_bytes as f64;
            if bytes <= limit_bytes {
                return Ok(Ok(selected));
            }
            min_bytes = min_bytes.min(bytes);
        }
        Ok(Err(min_bytes))
    }

    fn select_program(mut self, graph: &Graph) -> Result<(SelectedProgram, Option<Pairs>)> {
        let is_sliced = |node: &Node| matches!(&node.op, Op::Product { product: Product::Einsum { path: Some(path), .. }, .. } if !path.slices.is_empty());
        // Each kernel of a slice runs many times, so none starts as a dynamic-shape kernel.
        if self.backend.jit().is_none() || graph.nodes.iter().any(is_sliced) {
            self.level = self.level.max(OptimizationLevel::Optimized);
        }
        let (lowered, is_final) = match self.level {
            OptimizationLevel::Forced(index) => {
                let [(unfused, unfused_count), (fused, fused_count)] =
                    self.lower_forced_variants(graph)?;
                let index = index % (unfused_count + fused_count);
                self.level =
                    OptimizationLevel::Forced(index.checked_sub(unfused_count).unwrap_or(index));
                (if index < unfused_count { unfused } else { fused }, true)
            }
            _ => self.lower_graph(graph)?,
        };
        let mut selected = Selector { backend: self.backend, level: self.level }
            .compile_program(lowered.program)?;
        selected.is_final &= is_final;
        Ok((selected, lowered.reordered_pairs))
    }

    /// Also returns whether each einsum has its best fusion, for which the baseline does not search.
    pub fn lower_graph(self, graph: &Graph) -> Result<(LoweredGraph, bool)> {
        let is_final = Cell::new(true);
        let plan_fusion = |problem: &FusionProblem<'_>| {
            if !self.backend.can_gain_from_fusion(problem.tree) {
                return FusionPlan::default();
            }
            let key = self.backend.jit().map(|jit| DecisionKey::new(jit, ("fusion", problem)));
            key.and_then(|key| key.read_decision(self.level)).unwrap_or_else(|| {
                if self.level == OptimizationLevel::Baseline {
                    is_final.set(false);
                    return FusionPlan::default();
                }
                let plan = problem.search_plan(self.backend);
                key.inspect(|key| key.write_decision(&plan));
                plan
            })
        };
        let lowered = lower_graph(
            graph,
            &LoweringContext { model: self.backend, plan_fusion: &plan_fusion },
        )?;
        Ok((lowered, is_final.get()))
    }

    /// For tests: the programs with no fusion and with some, each with its number of forced indices.
    pub fn lower_forced_variants(self, graph: &Graph) -> Result<[(LoweredGraph, usize); 2]> {
        let backend = self.backend;
        let force_plan = |problem: &FusionProblem<'_>| {
            problem.force_plan(backend, &|op| backend.supports_fusion(op))
        };
        let unfused = lower_graph(
            graph,
            &LoweringContext { model: backend, plan_fusion: &|_| FusionPlan::default() },
        )?;
        let fused =
            lower_graph(graph, &LoweringContext { model: backend, plan_fusion: &force_plan })?;
        let count_indices = |program: &Program, min_stage_count: usize| {
            let ops = list_instructions(program).into_iter().map(|instruction| &instruction.op);
            let ops = ops
                .filter(|op| op.as_fused().map_or(1, |op| op.stage_ids().len()) >= min_stage_count);
            ops.unique().map(|op| count_forced_selections(backend, op)).max().unwrap_or(0)
        };
        let counts = [count_indices(&unfused.program, 1).max(1), count_indices(&fused.program, 2)];
        Ok([(unfused, counts[0]), (fused, counts[1])])
    }
}

/// The instructions of `program`, with those of a full slice in place of each loop.
pub(crate) fn list_instructions(program: &Program) -> Vec<&Instruction> {
    let expand = |instruction| match instruction {
        &Instruction { op: Operation::Loop(ref slice_loop), .. } => {
            list_instructions(&slice_loop.bodies[0])
        }
        other => vec![other],
    };
    program.instructions.iter().flat_map(expand).collect()
}

fn select_paths(graph: &mut Graph, options: &PathOptions, memory: MemoryBudget<'_>) -> Result<()> {
    let einsum_count = list_einsums(graph).count();
    let names_labels = options.steps.is_some() || !options.slices.is_empty();
    if names_labels && einsum_count > 1 {
        fail!(
            Notation,
            "a path or slices apply to one einsum, but the expression has {einsum_count}"
        );
    }
    let is_constrained = names_labels || options.search_time.is_some() || options.worker_count > 1;
    let search_time = options.search_time.map(|time| time / einsum_count.max(1) as u32);
    for (dtype, network, path) in
        list_einsums(graph).filter(|einsum| is_constrained || einsum.2.is_none())
    {
        *path = Some(Arc::new(match network.inputs.len() {
            count @ ..=2 if !is_constrained => {
                ContractionPath { pairs: vec![(0, 1); count - 1], ..Default::default() }
            }
            _ => {
                select_path(
                    network,
                    dtype,
                    &PathOptions { search_time, ..options.clone() },
                    memory,
                )?
                .path
            }
        }));
    }
    Ok(())
}

impl CompiledGraph {
    /// Records a cache hit, and returns the optimized program once it is compiled.
    #[inline]
    pub fn poll_recompilation(self: &Arc<Self>, backend: &Arc<dyn Backend>) -> Option<Arc<Self>> {
        let recompilation = self.recompilation.as_ref()?;
        // The first use compiled the program, and was no hit.
        if recompilation.cache_hit_count.fetch_add(1, Ordering::Relaxed) + 2 >= HOT_USE_COUNT
            && !recompilation.is_queued.swap(true, Ordering::Relaxed)
        {
            recompilation.is_queued.store(self.submit_recompilation(backend), Ordering::Relaxed);
        }
        recompilation.result.get().cloned()
    }

    #[cold]
    fn submit_recompilation(self: &Arc<Self>, backend: &Arc<dyn Backend>) -> bool {
        // The job is skipped if the cache has evicted the program by the time that it starts.
        let (baseline, weak_backend) = (Arc::downgrade(self), Arc::downgrade(backend));
        let job = move || {
            let Some((baseline, backend)) = baseline.upgrade().zip(weak_backend.upgrade()) else {
                return;
            };
            let compiler = Compiler {
                backend: &*backend,
                level: OptimizationLevel::Optimized,
                memory_limit: None,
            };
            match (
                compiler.compile_graph(baseline.graph.clone(), &PathOptions::default()),
                &baseline.recompilation,
            ) {
                (Ok(optimized), Some(recompilation)) => {
                    _ = recompilation.result.set(Arc::new(optimized))
                }
                (Ok(_), None) => {}
                (Err(error), _) => {
                    tracing::warn!(%error, "an expression stays on its baseline kernels")
                }
            }
        };
        backend.jit().is_some_and(|jit| jit.submit_job(Box::new(job)))
    }
}
