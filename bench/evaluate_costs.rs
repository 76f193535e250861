//! Evaluates a cost model for recorded measurements under trial constants, for `fit_costs.py`.
//!
//! The first line of stdout is a JSON object with the model's table and the usable measurements.
//! Then each line of stdin is a trial table, and is answered by a list of estimates in microseconds.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use einsmith::Device;
use einsmith_bench::{Case, count_kernels};
use einsmith_core::backend::{Backend, Step};
use einsmith_core::internal::{DeviceInternals, PlanInternals};
use einsmith_core::with_element;
use einsmith_cpu::Cpu;
use einsmith_cpu::calibration::{self as cpu, Weights};
use einsmith_gpu::calibration as gpu;
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_kernels::{CostTables, Target};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Parser)]
struct Arguments {
    model: Model,
    /// The output of `einsmith bench --list`
    cases: PathBuf,
    /// The output of `einsmith bench --schedules --json` for those cases
    measurements: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Cpu,
    CpuHeuristic,
    GpuKernels,
    GpuHeuristic,
    GpuLibrary,
}

/// One line of `einsmith bench --json`.
#[derive(Deserialize)]
struct Record {
    name: String,
    dtype: String,
    schedule: Option<usize>,
    us: Option<f64>,
    kernels: Option<Value>,
    failure: Option<String>,
}

/// A measurement, with the steps that it timed.
#[derive(Serialize)]
struct Sample {
    name: String,
    dtype: String,
    us: f64,
    #[serde(skip)]
    steps: Vec<Step>,
}

/// Plans each measurement again on `device`. Skips one that failed, is sliced or ran other kernels.
fn load_samples(arguments: &Arguments, device: &Device) -> Result<Vec<Sample>> {
    let mut cases = HashMap::new();
    for case in Case::read_list(&arguments.cases)? {
        cases.insert((case.name.clone(), case.dtype()?.to_string()), case);
    }
    let text = fs::read_to_string(&arguments.measurements)
        .with_context(|| arguments.measurements.display().to_string())?;
    let mut samples = Vec::new();
    for (line, line_number) in text.lines().zip(1..) {
        let Record { name, dtype, schedule, us, kernels, failure } = serde_json::from_str(line)
            .with_context(|| format!("line {line_number} of the measurements"))?;
        let (Some(us), None) = (us, failure) else { continue };
        let case = cases
            .get(&(name.clone(), dtype.clone()))
            .with_context(|| format!("the case list has no {name}/{dtype}"))?;
        let (steps, planned_kernels) = with_element!(case.dtype()?, T => {
            let plan = case.plan::<T>(device, schedule)?;
            (plan.list_steps(), json!(count_kernels(&plan.kernels())))
        });
        if kernels.is_none_or(|kernels| kernels == planned_kernels) {
            samples.extend(steps.map(|steps| Sample { name, dtype, us, steps }));
        }
    }
    eprintln!(
        "{} of {} measurements match this build's plans",
        samples.len(),
        text.lines().count()
    );
    Ok(samples)
}

/// Answers the trials on stdin. `create_estimator` returns the seconds of a step under a table.
fn serve_trials<Table: Clone + Serialize + DeserializeOwned, F: Fn(&Step) -> Option<f64>>(
    table_name: &str,
    current: &Table,
    mut samples: Vec<Sample>,
    create_estimator: impl Fn(Table) -> F,
) -> Result<()> {
    let estimate_us = |estimator: &F, sample: &Sample| -> Option<f64> {
        sample.steps.iter().map(|step| Some(estimator(step)? * 1e6)).sum()
    };
    let estimator = create_estimator(current.clone());
    samples.retain(|sample| estimate_us(&estimator, sample).is_some_and(|us| us > 0.0));
    ensure!(!samples.is_empty(), "the model of {table_name} estimates none of the measurements");
    println!("{}", json!({"table": table_name, "constants": current, "samples": samples}));
    for line in io::stdin().lines() {
        let estimator = create_estimator(serde_json::from_str(&line?)?);
        let estimates = samples.iter().map(|sample| estimate_us(&estimator, sample));
        println!("{}", json!(estimates.collect_vec()));
    }
    Ok(())
}

/// Backends refer to static tables. A fit leaks a few thousand, each under a kilobyte.
fn leak_table<Table>(table: Table) -> &'static Table {
    Box::leak(Box::new(table))
}

/// Retains the fastest sample of each sequence of ops, which is what a heuristic model estimates.
fn retain_fastest(samples: Vec<Sample>) -> Vec<Sample> {
    let list_ops = |steps: &[Step]| steps.iter().map(|step| step.0.op.clone()).collect_vec();
    let samples = samples.into_iter().sorted_by(|a, b| a.us.total_cmp(&b.us));
    samples.unique_by(|sample| (sample.name.clone(), list_ops(&sample.steps))).collect()
}

/// Retains the samples for which `estimator` reproduces the estimates that selected their steps.
fn retain_reproduced(
    mut samples: Vec<Sample>,
    estimator: impl Fn(&Step) -> Option<f64>,
) -> Vec<Sample> {
    let is_reproduced = |step: &Step| {
        estimator(step)
            .is_some_and(|seconds| (seconds / step.1.estimated_seconds() - 1.0).abs() < 1e-9)
    };
    samples.retain(|sample| sample.steps.iter().all(is_reproduced));
    eprintln!("the detailed model covers {} of those", samples.len());
    samples
}

fn create_cpu_estimator(weights: &'static Weights) -> impl Fn(&Step) -> Option<f64> {
    let backend = cpu::create_backend(weights);
    move |step| cpu::reestimate_seconds(&backend, step)
}

fn create_heuristic_estimator(model: impl CostModel) -> impl Fn(&Step) -> Option<f64> {
    move |step| model.estimate_seconds(step.0.op.as_fused()?, Accuracy::Heuristic, f64::INFINITY)
}

fn create_gpu_estimator(costs: CostTables) -> impl Fn(&Step) -> Option<f64> {
    move |step| gpu::reestimate_seconds(&Target { costs, ..Target::H100 }, step)
}

/// An H100 or an H200, whose targets are equal, on a driver that compiles and launches nothing.
#[cfg(target_os = "linux")]
fn create_mock_gpu(costs: CostTables) -> impl Backend {
    use einsmith_emulator::MockDriver;
    use einsmith_gpu::{Gpu, Settings};

    let driver = MockDriver::new(1 << 36).with_target(Target { costs, ..Target::H100 });
    Gpu::with_settings(driver, Settings { cache_directory: None, pool: true })
}

#[cfg(not(target_os = "linux"))]
fn create_mock_gpu(_: CostTables) -> impl Backend {
    panic!("the GPU models need the mock driver, which builds only on Linux") as Cpu
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let ((weights_name, weights), costs) = (cpu::get_weights(), CostTables::DEFAULT);
    let device = match arguments.model {
        Model::Cpu | Model::CpuHeuristic => Device::new(Cpu::default()),
        _ => Device::new(create_mock_gpu(costs)),
    };
    let samples = load_samples(&arguments, &device)?;
    let samples = match arguments.model {
        Model::Cpu => retain_reproduced(samples, create_cpu_estimator(weights)),
        Model::GpuKernels | Model::GpuLibrary => {
            retain_reproduced(samples, create_gpu_estimator(costs))
        }
        Model::CpuHeuristic | Model::GpuHeuristic => retain_fastest(samples),
    };
    match arguments.model {
        Model::Cpu => serve_trials(weights_name, weights, samples, |weights| {
            create_cpu_estimator(leak_table(weights))
        }),
        Model::CpuHeuristic => {
            serve_trials("HEURISTIC_WEIGHTS", &weights.heuristic, samples, |heuristic| {
                let weights = leak_table(Weights { heuristic, ..weights.clone() });
                create_heuristic_estimator(cpu::create_backend(weights))
            })
        }
        Model::GpuKernels => serve_trials("KERNEL_COSTS", costs.kernel, samples, |table| {
            create_gpu_estimator(CostTables { kernel: leak_table(table), ..costs })
        }),
        Model::GpuLibrary => serve_trials("LIBRARY_COSTS", costs.library, samples, |table| {
            create_gpu_estimator(CostTables { library: leak_table(table), ..costs })
        }),
        Model::GpuHeuristic => serve_trials("HEURISTIC_COSTS", costs.heuristic, samples, |table| {
            let costs = CostTables { heuristic: leak_table(table), ..costs };
            create_heuristic_estimator(create_mock_gpu(costs))
        }),
    }
}
