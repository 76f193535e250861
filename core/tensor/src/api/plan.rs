//! Expressions that are compiled once and run many times.

use std::fmt;
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::graph::{Op, Product};
use einsmith_ir::layout::Layout;
use einsmith_ir::network::ContractionPath;
use einsmith_ir::program::Operation;
use einsmith_ir::{Element, Result, fail};
use itertools::Itertools;

use super::expr::Expr;
use super::network::{Description, Network};
use super::options::PlanOptions;
use super::route::list_slices;
use super::tensor::{AnyTensor, Tensor};
use crate::backend::{KernelInfo, OptimizationLevel};
use crate::runtime::compile::Compiler;
use crate::runtime::device::Device;
use crate::runtime::evaluate::{PlanRequest, Target};
use crate::runtime::launch::{Progress, estimate_op_seconds, measure_op};
use crate::runtime::link::LinkedProgram;
use crate::runtime::plan_spec::PlanSpec;
use crate::runtime::postfix::{Callee, Postfix};
use crate::runtime::profile::{StepProfile, list_kernels, profile_program};
use crate::runtime::tune::{Tuned, tune_programs};
use crate::runtime::view::View;

/// An expression whose paths are selected and whose kernels are compiled.
///
/// It gives the same bits on every run, and threads may share it. Operands with other strides than
/// it was made for are accepted; the first run with them compiles their kernels.
#[derive(Clone)]
pub struct Plan<T: Element> {
    pub(crate) spec: Arc<PlanSpec>,
    network: Network,
    element: PhantomData<T>,
}

impl<T: Element> Expr<'_, T> {
    /// A plan for this expression, made for operands that are laid out as these are.
    ///
    /// The plan of one contraction takes that contraction's operands, and does not keep its scale.
    /// Any other plan keeps the expression's numbers, and takes each of its tensors once, in the
    /// order of their first use.
    pub fn plan(self, options: PlanOptions) -> Result<Plan<T>> {
        Plan::compile(&self.postfix, None, 0, &options)
    }
}

impl Network {
    /// Compiles this contraction for row-major operands on `device`.
    pub fn plan<T: Element>(&self, device: &Device, options: PlanOptions) -> Result<Plan<T>> {
        self.plan_with_last_inputs(device, &[], &options)
    }

    /// A plan that holds `constants` as the last inputs.
    pub(super) fn plan_with_last_inputs<T: Element>(
        &self,
        device: &Device,
        constants: &[View],
        options: &PlanOptions,
    ) -> Result<Plan<T>> {
        let callee = match &self.0 {
            Description::Einsum(network) => Callee::Network(network),
            Description::Unlabelled {
                convolution: Some((settings, pass)), output_shape, ..
            } => Callee::Convolution(settings, *pass, output_shape),
            Description::Unlabelled { .. } => {
                fail!(Notation, "a compound expression is planned by Expr::plan")
            }
        };
        let shapes = self.input_shapes().collect_vec();
        let placeholders = shapes[..shapes.len() - constants.len()].iter();
        let placeholders = placeholders
            .map(|shape| Ok(View::without_memory(device, T::DTYPE, Layout::row_major(shape)?)));
        let placeholders = placeholders.collect::<Result<Vec<_>>>()?;
        let postfix = Postfix::from_call(callee, placeholders.iter().chain(constants), T::DTYPE);
        Plan::compile(&postfix, None, constants.len(), options)
    }
}

impl<T: Element> Plan<T> {
    pub(crate) fn compile(
        postfix: &Postfix<'_>,
        target: Option<Target<'_>>,
        constant_count: usize,
        options: &PlanOptions,
    ) -> Result<Self> {
        let PlanOptions { ref path, memory_limit, schedule, precision } = *options;
        let level = schedule.map_or(OptimizationLevel::Optimized, OptimizationLevel::Forced);
        let spec = postfix.compile_plan(
            target,
            constant_count,
            PlanRequest { path, level, memory_limit, precision },
        )?;
        Ok(Self {
            network: Network::from_graph(&spec.compiled.graph),
            spec: Arc::new(spec),
            element: PhantomData,
        })
    }

    /// Computes a new row-major tensor from `operands`.
    pub fn run<'a>(
        &'a self,
        operands: impl IntoIterator<Item = &'a Tensor<T>>,
    ) -> Result<Tensor<T>> {
        self.bind(operands).eval()
    }

    /// As [`run`](Self::run), but waits for the work and reports its progress to `observer`.
    ///
    /// That happens before the first slice and then a few times a second, or after each slice if
    /// they take longer. If `observer` breaks, the run ends in [`Error::Cancelled`](crate::Error).
    pub fn run_observed<'a>(
        &'a self,
        operands: impl IntoIterator<Item = &'a Tensor<T>>,
        mut observer: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Tensor<T>> {
        self.bind(operands)
            .postfix
            .bind_program(None)?
            .evaluate_observed(&mut observer)
            .map(Tensor::new)
    }

    /// The plan on `operands` as an expression, to scale it, accumulate it or compute more from it.
    pub fn bind<'a>(&'a self, operands: impl IntoIterator<Item = &'a Tensor<T>>) -> Expr<'a, T> {
        Expr::from_call(Callee::Plan(&self.spec), operands)
    }

    /// As [`bind`](Self::bind), for a plan whose operands do not all have the result's type.
    pub fn bind_mixed<'a>(&'a self, operands: &[&'a dyn AnyTensor]) -> Expr<'a, T> {
        let views = operands.iter().map(|operand| operand.erase_type().0);
        Expr::new(Postfix::from_call(Callee::Plan(&self.spec), views, T::DTYPE))
    }

    /// Times the best few kernels of each step on the device, and selects the fastest.
    ///
    /// Each one's result is checked, and `progress` is called for each step. The selections are
    /// stored in the cache, where later plans and `eval` find them, in other processes too. This
    /// plan's clones keep their kernels for the layouts that they have run on. On the CPU it does
    /// nothing.
    pub fn tune(&mut self, progress: impl FnMut(&Tuned)) -> Result<()> {
        Self::tune_all(std::slice::from_mut(self), progress)
    }

    /// Tunes plans of one device together, which keeps every core compiling.
    ///
    /// A step that cannot be tuned does not stop the others. The error is that of the first.
    pub fn tune_all(plans: &mut [Self], mut progress: impl FnMut(&Tuned)) -> Result<()> {
        let Some(device) = plans.first().map(|plan| plan.device().clone()) else { return Ok(()) };
        if let Some(index) = plans.iter().position(|plan| *plan.device() != device) {
            fail!(
                Device,
                "plan 0 is for {device:?}, but plan {index} is for {:?}",
                plans[index].device()
            );
        }
        let compiler = Compiler {
            backend: device.backend(),
            level: OptimizationLevel::Optimized,
            memory_limit: None,
        };
        let programs =
            plans.iter().map(|plan| Ok(compiler.lower_graph(&plan.spec.compiled.graph)?.0.program));
        let result = tune_programs(&device, &programs.collect::<Result<Vec<_>>>()?, &mut progress);
        device.cache().clear();
        for plan in plans {
            plan.spec = Arc::new(plan.spec.recompile()?);
        }
        result
    }

    /// Times each step by itself, on the data that it receives in a run on `operands`.
    ///
    /// A run may take less than the sum, since it runs independent steps concurrently. A loop over
    /// slices contributes the steps of its first slice.
    pub fn profile<'a>(
        &'a self,
        operands: impl IntoIterator<Item = &'a Tensor<T>>,
    ) -> Result<Vec<StepProfile>> {
        profile_program(&self.bind(operands).postfix.bind_program(None)?)
    }

    /// The shapes of the operands and of the result, and for one einsum its labels.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The order of contraction, in the form that [`PlanOptions::path`] takes.
    ///
    /// This and [`slices`](Self::slices) describe the last einsum, and are empty if there is none.
    pub fn path(&self) -> &[(usize, usize)] {
        let selected = self.find_last_path().map(|path| &path.pairs);
        self.spec.compiled.reordered_pairs.as_ref().or(selected).map_or(&[], Vec::as_slice)
    }

    /// Each sliced label with its block, in the form that [`PlanOptions::slices`] takes.
    pub fn slices(&self) -> Vec<(usize, usize)> {
        self.find_last_path().map_or_else(Vec::new, list_slices)
    }

    /// How many slices a run has. It is 1 if nothing is sliced.
    pub fn slice_count(&self) -> u64 {
        self.program().count_slices().max(1)
    }

    /// What a run launches, in order. A loop over slices contributes the kernels of one slice.
    pub fn kernels(&self) -> Vec<KernelInfo> {
        list_kernels(self.program())
    }

    /// The multiply-adds of a run's contractions. A complex one counts once, and so does an addition.
    pub fn multiply_adds(&self) -> f64 {
        self.program().sum_over_ops(&|op| measure_op(op, FusedOp::multiply_adds))
    }

    /// The memory that a run allocates: its result and its workspace.
    pub fn peak_bytes(&self) -> usize {
        let result_bytes = self.network.output_shape().iter().product::<usize>() * size_of::<T>();
        result_bytes.saturating_add(self.program().workspace_bytes)
    }

    /// The bytes that a run's steps read and write, if each accesses each element once.
    pub(crate) fn count_bytes_moved(&self) -> f64 {
        self.program().sum_over_ops(&|op| measure_op(op, FusedOp::bytes_moved))
    }

    /// The duration of a run that the device's cost model predicts.
    pub(crate) fn estimate_seconds(&self) -> f64 {
        self.program().sum_over_ops(&|op| estimate_op_seconds(op, self.device().backend()))
    }

    fn device(&self) -> &Device {
        &self.spec.settings.device
    }

    fn program(&self) -> &LinkedProgram {
        &self.spec.compiled.program
    }

    fn find_last_path(&self) -> Option<&ContractionPath> {
        self.spec.compiled.graph.nodes.iter().rev().find_map(|node| match &node.op {
            Op::Product { product: Product::Einsum { path, .. }, .. } => path.as_deref(),
            _ => None,
        })
    }
}

impl<T: Element> fmt::Debug for Plan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan<{}> {:?} on {:?}", T::DTYPE, self.path(), self.device())
    }
}

impl<T: Element> fmt::Display for Plan<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "result         {} {:?} on {:?}",
            T::DTYPE,
            self.network.output_shape(),
            self.device()
        )?;
        writeln!(f, "path           {:?}", self.path())?;
        if self.slice_count() > 1 {
            writeln!(f, "slices         {} by {:?}", self.slice_count(), self.slices())?;
        }
        for (index, ((instruction, op), is_in_loop)) in
            self.program().list_steps().into_iter().enumerate()
        {
            let description = match &instruction.op {
                Operation::Fused(op) => op.to_string().replace("; ", "\n  fused with   "),
                other => other.to_string(),
            };
            writeln!(
                f,
                "step {index:<9} {description}{}",
                if is_in_loop { ", in each slice" } else { "" }
            )?;
            for kernel in op.list_kernels(index) {
                writeln!(f, "               {}: {}", kernel.family, kernel.detail)?;
            }
        }
        let flops = self.multiply_adds() * if T::DTYPE.is_complex() { 8.0 } else { 2.0 };
        writeln!(f, "multiply-adds  {:.0} ({flops:.3e} flops)", self.multiply_adds())?;
        writeln!(f, "bytes moved    {:.0}", self.count_bytes_moved())?;
        writeln!(f, "peak memory    {} bytes", self.peak_bytes())?;
        write!(f, "modelled time  {:.1} µs", self.estimate_seconds() * 1e6)
    }
}
