//! `einsmith plan`.

use std::io::Write;
use std::num::ParseIntError;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use einsmith::{DType, Device, Element, Plan};
use einsmith_bench::{Case, Profiler};
use einsmith_core::internal::{DeviceInternals, PlanInternals};
use einsmith_core::with_element;
use serde_json::{Value, json};

use crate::limits::Limits;

#[derive(clap::Args)]
pub struct Options {
    /// NumPy's einsum notation, such as 'ij,jk->ik'
    #[arg(required_unless_present = "cases", requires = "shapes")]
    expr: Option<String>,
    /// One for each operand, such as 64x32, or `scalar`
    #[arg(value_name = "SHAPE", value_parser = parse_shape)]
    shapes: Vec<Shape>,
    /// f16, bf16, f32, f64, c64, c128, i32 or i64
    #[arg(long, value_name = "T", default_value = "f32")]
    dtype: DType,
    /// Plan each case of a JSON list
    #[arg(long, value_name = "FILE", conflicts_with_all = ["expr", "dtype"])]
    cases: Option<PathBuf>,
    /// Print a line of JSON for each case
    #[arg(long)]
    json: bool,
    /// Also run each step on random operands, and show its time beside its model and its floor
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    limits: Limits,
}

/// An alias, so that clap parses a shape as one value.
type Shape = Vec<usize>;

fn parse_shape(text: &str) -> Result<Shape, String> {
    if matches!(text, "" | "()" | "scalar") {
        return Ok(Vec::new());
    }
    let extents = text.split(['x', ',']).map(str::parse).collect::<Result<_, ParseIntError>>();
    extents.map_err(|cause| format!("expected extents such as 64x32 ({cause})"))
}

pub fn execute(device: &Device, options: Options, out: &mut dyn Write) -> Result<()> {
    let Options { expr, shapes, dtype, cases, json, profile, limits } = options;
    let mut profiler = profile.then(Profiler::default);
    let mut describe_plan = |case: &Case| -> einsmith::Result<String> {
        with_element!(case.dtype()?, T => describe_plan::<T>(device, case, &limits, json, profiler.as_mut()))
    };
    let Some(path) = cases else {
        let case = Case::einsum(expr.unwrap_or_default(), shapes, dtype);
        return Ok(writeln!(out, "{}", describe_plan(&case)?)?);
    };
    let mut failures = Vec::new();
    for case in Case::read_list(&path)? {
        match describe_plan(&case) {
            Ok(text) if json => writeln!(out, "{text}")?,
            Ok(text) => writeln!(out, "case           {}\n{text}\n", case.name)?,
            Err(cause) => failures.push(format!("{}: {cause}", case.name)),
        }
    }
    if !failures.is_empty() {
        bail!("{} cases cannot be planned\n{}", failures.len(), failures.join("\n"));
    }
    Ok(())
}

fn describe_plan<T: Element>(
    device: &Device,
    case: &Case,
    limits: &Limits,
    json: bool,
    profiler: Option<&mut Profiler>,
) -> einsmith::Result<String> {
    let (start, network, mut options) = (Instant::now(), case.network()?, limits.to_plan_options());
    if let Some(path) = case.path().filter(|_| limits.search_seconds.is_none()) {
        options = options.path(path);
    }
    let route = network.route::<T>(device, &options)?;
    let search_seconds = start.elapsed().as_secs_f64();
    // Kernels for tensors that exceed the device's memory would be meaningless.
    let exceeds_memory = network.inputs().len() > 2
        && device.free_bytes().is_some_and(|free| route.peak_bytes() > free as f64);
    let plan = match exceeds_memory && profiler.is_none() {
        true => None,
        false => Some(network.plan::<T>(device, options.route(&route))?),
    };
    let seconds = start.elapsed().as_secs_f64();
    let profile =
        profiler.zip(plan.as_ref()).map(|(profiler, plan)| profiler.profile(device, plan));
    let profile = profile.transpose()?;
    if !json {
        let unplanned = || format!("{route}\nno kernels     it would not fit on {device:?}");
        let plan = plan.map_or_else(unplanned, |plan| plan.to_string());
        let profile = profile.map(|profile| format!("\n{profile}")).unwrap_or_default();
        return Ok(format!("{plan}\nplanning took  {seconds:.3} s{profile}"));
    }
    let plan = plan.as_ref();
    let mut line = json!({
        "name": case.name,
        "path": plan.map_or(route.path(), Plan::path),
        "slices": plan.map_or(route.slices(), Plan::slices),
        "slice_count": plan.map_or(route.slice_count(), Plan::slice_count),
        "multiply_adds": convert_count_to_json(plan.map_or(route.multiply_adds(), Plan::multiply_adds)),
        "peak_bytes": plan.map_or(convert_count_to_json(route.peak_bytes()), |plan| json!(plan.peak_bytes())),
        "search_seconds": search_seconds,
        "seconds": seconds,
        "modelled_us": plan.map(|plan| plan.modelled_seconds() * 1e6),
    });
    if let Some(profile) = profile {
        line["profile"] = json!(profile);
    }
    Ok(line.to_string())
}

/// A count is written as an integer wherever one can represent it.
fn convert_count_to_json(value: f64) -> Value {
    if value < u64::MAX as f64 { json!(value as u64) } else { json!(value) }
}
