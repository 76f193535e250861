//! A compiled program with the addresses and the workspace of one launch.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use einsmith_compiler::list_convolution_products;
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Address, Bindings, Operation};
use einsmith_ir::{Error, Result, Scalar, fail};
use smallvec::SmallVec;

use super::compile::CompiledGraph;
use super::device::{Buffer, Device};
use super::link::{LinkedLoop, LinkedProgram};
use super::view::View;

/// Slices are enqueued for about this long between two reports of progress.
const REPORT_INTERVAL_SECONDS: f64 = 0.2;

/// How far a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// The slices that are finished.
    pub done: u64,
    /// The slices in all. A contraction that is not sliced has one.
    pub total: u64,
}

impl Progress {
    /// Calls `observer`, which may cancel the run.
    pub(crate) fn report(self, observer: &mut dyn FnMut(Self) -> ControlFlow<()>) -> Result<()> {
        observer(self).continue_value().ok_or(Error::Cancelled)
    }
}

/// A program and its arguments, which have the layouts and the types that it was compiled for.
pub(crate) struct BoundProgram<'a> {
    pub device: &'a Device,
    pub compiled: Arc<CompiledGraph>,
    pub(super) parameters: SmallVec<Address, 8>,
    pub(super) scalars: &'a [Scalar],
}

impl BoundProgram<'_> {
    /// Allocates a tensor for the result.
    #[inline]
    pub fn allocate_result(&self) -> Result<View> {
        let graph = &self.compiled.graph;
        View::uninitialised(self.device, graph.output().dtype, graph.destination.layout.clone())
    }

    /// Allocates the workspace of a launch. The bindings are valid while the buffer lives.
    #[inline]
    pub fn create_bindings(&self, output: &View) -> Result<(Bindings<'_>, Option<Buffer>)> {
        let LinkedProgram { workspace_bytes, reads_zero, .. } = self.compiled.program;
        let workspace = (workspace_bytes > 0)
            .then(|| Buffer::uninitialised(self.device, workspace_bytes))
            .transpose()?;
        let bindings = Bindings {
            parameters: &self.parameters,
            scalars: self.scalars,
            output: output.address(),
            workspace: workspace.as_ref().map_or(0, |workspace| workspace.address),
            zero: if reads_zero { self.device.get_zero_address()? } else { 0 },
        };
        Ok((bindings, workspace))
    }

    /// Enqueues the program.
    ///
    /// # Safety
    /// `output` has the layout of the graph's destination, and the caller has exclusive access to
    /// its elements.
    #[inline]
    pub unsafe fn launch(&self, output: &View) -> Result<()> {
        let (bindings, _workspace) = self.create_bindings(output)?;
        // SAFETY: the program was compiled for these layouts and alignments on this device, each
        // view is within its buffer, a gather's offsets have been checked, and the workspace is new.
        unsafe { self.compiled.program.launch(&bindings, &mut || Ok(())) }
    }

    /// Enqueues what precedes the loop of a sliced einsum, so that the caller can select its slices.
    ///
    /// # Safety
    /// As for [`Self::launch`], for as long as the result lives.
    pub unsafe fn begin_slices(&self, output: &View, slice_count: u64) -> Result<SlicedRun<'_>> {
        let (bindings, _workspace) = self.create_bindings(output)?;
        // SAFETY: as in `launch`.
        match unsafe { self.compiled.program.launch_prologue(&bindings)? } {
            Some(slice_loop) if slice_loop.slice_count() == slice_count => {
                Ok(SlicedRun { slice_loop, bindings, _workspace })
            }
            _ => {
                fail!(Limit, "{:?} has too little memory to run {slice_count} slices", self.device)
            }
        }
    }

    /// Computes a new tensor, waits for it, and reports the progress of its slices to `observer`.
    pub fn evaluate_observed(
        &self,
        observer: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<View> {
        let program = &self.compiled.program;
        let (total, interval) = (
            program.count_slices().max(1),
            count_slices_per_report(program, self.device.backend()),
        );
        Progress { done: 0, total }.report(observer)?;
        let mut report = |done| {
            self.device.synchronize().and_then(|()| Progress { done, total }.report(observer))
        };
        let (result, mut done) = (self.allocate_result()?, 0);
        let (bindings, _workspace) = self.create_bindings(&result)?;
        let mut observe_slice = || {
            done += 1;
            if done % interval == 0 && done < total { report(done) } else { Ok(()) }
        };
        // SAFETY: as in `launch`, with a new result.
        unsafe { program.launch(&bindings, &mut observe_slice)? };
        report(total).map(|()| result)
    }
}

/// A launch of which only the slices remain.
pub(crate) struct SlicedRun<'a> {
    slice_loop: &'a LinkedLoop,
    bindings: Bindings<'a>,
    _workspace: Option<Buffer>,
}

impl SlicedRun<'_> {
    /// Enqueues these slices. Each adds to its block of the output, or else writes it.
    pub fn launch_slices(&self, slices: Range<u64>) -> Result<()> {
        assert!(slices.end <= self.slice_loop.slice_count());
        // SAFETY: `begin_slices` has enqueued the prologue on these bindings.
        unsafe { self.slice_loop.launch_slices(slices, &self.bindings, &mut || Ok(())) }
    }
}

/// How many slices to enqueue between two reports of progress.
pub(crate) fn count_slices_per_report(program: &LinkedProgram, model: &dyn CostModel) -> u64 {
    let steps = program.list_steps().into_iter().filter(|&(_, is_in_loop)| is_in_loop);
    let seconds: f64 =
        steps.map(|((instruction, _), _)| estimate_op_seconds(&instruction.op, model)).sum();
    ((REPORT_INTERVAL_SECONDS / seconds.max(1e-5)) as u64).max(1)
}

/// The sum of `measure` over `op`, or over the products of a convolution.
pub(crate) fn measure_op(op: &Operation, measure: impl Fn(&FusedOp) -> f64) -> f64 {
    match op {
        Operation::Fused(op) => measure(op),
        Operation::Convolution(convolution) => list_convolution_products(convolution)
            .iter()
            .map(|product| measure(&product.into()))
            .sum(),
        Operation::Loop(_) => 0.0,
    }
}

/// The heuristic duration of `op`. A fusion that was forced may have only that of its stages.
pub(crate) fn estimate_op_seconds(op: &Operation, model: &dyn CostModel) -> f64 {
    let estimate = |op: &FusedOp| model.estimate_seconds(op, Accuracy::Heuristic, f64::INFINITY);
    measure_op(op, |op| {
        estimate(op).unwrap_or_else(|| {
            op.list_contractions().filter_map(|stage| estimate(&(&stage).into())).sum()
        })
    })
}
