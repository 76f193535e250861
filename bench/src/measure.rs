//! Timing one case, and checking what was timed.

use std::hint::black_box;
use std::time::{Duration, Instant};

use einsmith_core::testing::PlanTesting;
use einsmith_core::{Device, Element, Expr, Plan, Result, Tensor, einsum};
use rayon::prelude::*;

use crate::case::{Case, CaseKind};
use crate::check::Expected;
use crate::inputs::{Inputs, Operands};
use crate::measurement::{Measurement, count_kernels};

/// The calls after which a device has started to compile a kernel for the shapes.
const WARM_UP_CALLS: u32 = 4;
/// The budget is spent in about this many batches, each long enough to hide its synchronize.
const BATCHES: u32 = 10;
const MIN_BATCHES: usize = 3;

/// The computation that is timed.
enum Callable<'a, T: Element> {
    Einsum(&'a str),
    Plan(Plan<T>),
}

impl<T: Element> Callable<'_, T> {
    fn bind<'a>(&'a self, operands: &'a [Tensor<T>]) -> Expr<'a, T> {
        match self {
            Self::Einsum(notation) => einsum(notation, operands),
            Self::Plan(plan) => plan.bind(operands),
        }
    }
}

/// A case with its operands on the device and its expected result on the host.
pub struct BenchmarkFixture<'a, T: Element> {
    device: &'a Device,
    case: &'a Case,
    operands: Operands<T>,
    /// Made after the first call, which has by then rejected an invalid path.
    expected: Option<Expected>,
    budget: Duration,
}

impl<'a, T: Element> BenchmarkFixture<'a, T> {
    pub fn new(
        device: &'a Device,
        case: &'a Case,
        inputs: &mut Inputs,
        budget: Duration,
    ) -> Result<Self> {
        let operands = inputs.generate_operands(
            device,
            &case.network()?,
            case.offset.map_or(0, usize::from),
        )?;
        Ok(Self { device, case, operands, expected: None, budget })
    }

    /// Measures the case as a user would call it, or on a forced schedule.
    pub fn measure(&mut self, schedule: Option<usize>) -> anyhow::Result<Measurement> {
        if schedule.is_none() && !self.case.variants.is_empty() {
            return crate::variants::measure(self.device, self.case, &self.operands);
        }
        let (callable, first, first_call) = self.make_first_call(schedule)?;
        self.call_repeatedly(&callable, WARM_UP_CALLS - 1)?;
        let first_error = self.compute_error(first, 1.0)?;
        self.device.finish_compiling();
        // Reused memory contains the correct result already, so only another sign shows a missing write.
        let negated_error =
            self.compute_error(callable.bind(&self.operands.negated).eval()?, -1.0)?;
        let (last, seconds) = self.time_batches(&callable)?;
        let errors = [first_error, negated_error, self.compute_error(last, 1.0)?];
        // A NaN must be the maximum, which a positive one is in this order.
        let error = errors.map(f64::abs).into_iter().max_by(f64::total_cmp).unwrap_or_default();
        Ok(self.build_measurement(&callable, seconds, first_call, error)?)
    }

    /// Measures the first `calls` calls, with no warm-up. Their mean is reported.
    pub fn measure_first_calls(&mut self, calls: u32) -> Result<Measurement> {
        let (callable, _, first_call) = self.make_first_call(None)?;
        let (last, others) = self.call_repeatedly(&callable, calls - 1)?;
        let error = self.compute_error(last, 1.0)?;
        self.build_measurement(
            &callable,
            ((first_call + others) / calls).as_secs_f64(),
            first_call,
            error,
        )
    }

    /// What to call, its first result, and the time that the two took.
    fn make_first_call(
        &self,
        schedule: Option<usize>,
    ) -> Result<(Callable<'a, T>, Tensor<T>, Duration)> {
        self.device.synchronize()?;
        let start = Instant::now();
        let callable = match (&self.case.kind, schedule) {
            (CaseKind::Einsum { expr, .. }, None) if self.case.path.is_none() => {
                Callable::Einsum(expr)
            }
            _ => Callable::Plan(self.case.plan(self.device, schedule)?),
        };
        let first = self.call_repeatedly(&callable, 1)?.0;
        Ok((callable, first, start.elapsed()))
    }

    fn build_measurement(
        &mut self,
        callable: &Callable<T>,
        seconds: f64,
        first_call: Duration,
        error: f64,
    ) -> Result<Measurement> {
        Ok(Measurement {
            us: seconds * 1e6,
            first_call_ms: first_call.as_secs_f64() * 1e3,
            error,
            bound: self.get_expected()?.bound,
            kernels: count_kernels(&callable.bind(&self.operands.tensors).kernels()?),
        })
    }

    /// Makes `calls` calls back to back and waits for them. Returns the last result and the time.
    fn call_repeatedly(&self, callable: &Callable<T>, calls: u32) -> Result<(Tensor<T>, Duration)> {
        let start = Instant::now();
        for _ in 1..calls {
            black_box(callable.bind(&self.operands.tensors).eval()?);
        }
        let result = callable.bind(&self.operands.tensors).eval()?;
        self.device.synchronize()?;
        Ok((result, start.elapsed()))
    }

    /// The last result, and the median over batches of the seconds that a call takes.
    fn time_batches(&self, callable: &Callable<T>) -> Result<(Tensor<T>, f64)> {
        let (start, batch) = (Instant::now(), self.budget / BATCHES);
        let (mut calls, mut times) = (1u32, Vec::new());
        loop {
            let (result, time) = self.call_repeatedly(callable, calls)?;
            if time < batch / 2 {
                let factor = batch.div_duration_f64(time).min(100.0);
                calls = (f64::from(calls) * factor) as u32;
                continue;
            }
            times.push(time.as_secs_f64() / f64::from(calls));
            if times.len() >= MIN_BATCHES && start.elapsed() >= self.budget {
                times.sort_by(f64::total_cmp);
                return Ok((result, times[times.len() / 2]));
            }
        }
    }

    /// Takes the result, so that its memory is free for the next call.
    fn compute_error(&mut self, result: Tensor<T>, sign: f64) -> Result<f64> {
        self.get_expected()?.compute_error(&result, sign)
    }

    fn get_expected(&mut self) -> Result<&Expected> {
        let Self { device, case, operands, .. } = self;
        let expected = match (self.expected.take(), &case.kind) {
            (Some(expected), _) => expected,
            (None, CaseKind::Convolution(kind)) => {
                kind.compute_expected(T::DTYPE, &operands.host)?
            }
            (None, _) => {
                // The reference takes pairs, which is what a route has.
                let (network, options) = (
                    case.network()?,
                    einsmith_core::PlanOptions::default().memory_limit(usize::MAX),
                );
                let route = case
                    .path()
                    .map(|path| network.route::<T>(device, &options.path(path)))
                    .transpose()?;
                Expected::new(
                    &network,
                    route.as_ref().map(|route| route.path()),
                    T::DTYPE,
                    &operands.host,
                )?
            }
        };
        Ok(self.expected.insert(expected))
    }
}

/// Compiles a case's kernels into the device's caches. Returns how many schedules were forced.
pub fn precompile<T: Element>(device: &Device, case: &Case, every_schedule: bool) -> Result<usize> {
    let plan = case.plan::<T>(device, None)?;
    let count = if every_schedule { plan.schedules() } else { 0 };
    // A schedule that fails to compile is reported when it is measured.
    let compile = |schedule| drop(case.plan::<T>(device, Some(schedule)));
    (0..count).into_par_iter().with_max_len(1).for_each(compile);
    Ok(count)
}
