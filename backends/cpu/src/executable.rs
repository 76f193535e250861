//! Linked ops, and the order in which they may run.

use std::sync::Arc;

use einsmith_core::backend::{Executable, Step};
use einsmith_ir::Result;
use einsmith_ir::hazards::find_dependencies;
use einsmith_ir::program::Bindings;

use crate::compiled_op::CpuOp;
use crate::task_graph::TaskGraph;
use crate::team::Worker;

pub(crate) struct CpuExecutable {
    steps: Arc<[Step]>,
    /// The op of each step.
    ops: Vec<Arc<CpuOp>>,
    task_graph: Option<TaskGraph>,
}

impl CpuExecutable {
    pub fn new(steps: Arc<[Step]>) -> Self {
        let downcast = |(_, op): &Step| {
            let op: Arc<dyn std::any::Any + Send + Sync> = op.clone();
            op.downcast::<CpuOp>().expect("the op was compiled by the CPU backend")
        };
        let ops: Vec<_> = steps.iter().map(downcast).collect();
        let build_task_graph = || {
            let cycles: Vec<_> = ops.iter().map(|op| op.cycles()).collect();
            TaskGraph::new(&cycles, &find_dependencies(steps.iter().map(|step| &step.0)))
        };
        // Of two steps, the second always waits for the first.
        let task_graph = (steps.len() > 2).then(build_task_graph).flatten();
        Self { steps, ops, task_graph }
    }
}

impl Executable for CpuExecutable {
    unsafe fn launch(&self, bindings: &Bindings<'_>) -> Result<()> {
        // SAFETY: the caller guarantees the bindings, and steps that access the same memory wait
        // for each other.
        let run_step =
            |index: usize| unsafe { self.ops[index].run(&self.steps[index].0, bindings) };
        match self.task_graph.as_ref().map(|graph| (graph, Worker::current())) {
            Some((graph, caller)) if caller.team_size() > 1 => graph.run(&caller, &run_step),
            _ => (0..self.ops.len()).try_for_each(run_step),
        }
    }
}
