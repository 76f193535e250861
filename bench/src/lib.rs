//! The harness behind `einsmith bench` and `cargo bench`.
//!
//! Each case is timed on random operands that are already on the device. Its results are compared
//! with an evaluation in double precision on the host, and a wrong one fails the run.

mod built_in;
mod case;
mod check;
mod convolution;
mod fields;
mod first_calls;
mod inputs;
mod measure;
mod measurement;
mod parse;
mod profile;
mod reference;
mod table;
mod tuning;
mod unwind;
mod variants;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use einsmith_core::{Device, Element, with_element};
use itertools::Itertools;
use rayon::prelude::*;

use crate::built_in::Limits;
pub use crate::case::Case;
use crate::case::{Baselines, List, read_json};
use crate::inputs::Inputs;
use crate::measure::BenchmarkFixture;
use crate::measurement::Measurement;
pub use crate::measurement::{Kernel, count_kernels};
pub use crate::profile::{Profile, Profiler};
use crate::table::{Row, Table};
use crate::unwind::catch_panic;

/// What to time, and how to report it.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// A JSON list of cases; may be repeated [default: the built-in lists]
    #[arg(long, value_name = "FILE")]
    cases: Vec<PathBuf>,
    /// Run the cases whose LIST/NAME/TYPE contains this; may be repeated
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Other libraries' times, as bench/peers.py writes them; may be repeated
    #[arg(long, value_name = "TIMES.json")]
    against: Vec<PathBuf>,
    /// Print a line of JSON for each case
    #[arg(long)]
    json: bool,
    /// Compile every case's kernels in parallel before any is timed
    #[arg(long)]
    precompile: bool,
    /// Also time and check every schedule of each case; implies --precompile
    #[arg(long)]
    schedules: bool,
    /// Tune every case's kernels by measurement before any is timed, and store the fastest
    #[arg(long)]
    tune: bool,
    /// Time each case's first 20 calls in new processes, with a cold and with a warm cache
    #[arg(long, conflicts_with_all = ["against", "precompile", "schedules", "tune", "vary"])]
    first_calls: bool,
    /// The argument that `--first-calls` adds for each process that it starts
    #[arg(long, hide = true)]
    first_calls_of_stdin: bool,
    /// Time N contractions of each case's expression, each with new extents
    #[arg(long, value_name = "N", conflicts_with_all = ["precompile", "schedules", "tune"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    vary: Option<u32>,
    /// How long to time each case
    #[arg(long, value_name = "N", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    /// Print the selected cases as a JSON list, and time nothing
    #[arg(long)]
    list: bool,
}

impl Options {
    fn select_lists(&self, device: &Device) -> Result<Vec<List>> {
        let mut lists = match &self.cases[..] {
            [] if device.name() == "cpu" => built_in::generate_lists(Limits::CPU)?,
            [] => built_in::generate_lists(Limits::GPU)?,
            paths => paths.iter().map(|path| List::read(path)).try_collect()?,
        };
        for List { name, cases } in lists.iter_mut().filter(|_| !self.filter.is_empty()) {
            cases.retain(|case| {
                let full_name = format!("{name}/{}/{}", case.name, case.dtype);
                self.filter.iter().any(|text| full_name.contains(text))
            });
        }
        if let Some(count) = self.vary {
            let vary = |case: &Case| {
                let varied = variants::generate_variants(case, count as usize);
                varied.inspect_err(|cause| eprintln!("skipping {}: {cause}", case.name)).ok()
            };
            for List { cases, .. } in &mut lists {
                *cases = cases.iter().filter_map(vary).collect();
            }
        }
        lists.retain(|list| !list.cases.is_empty());
        ensure!(!lists.is_empty(), "no case was selected");
        Ok(lists)
    }

    fn load_baselines(&self, device: &Device) -> Result<Baselines> {
        let mut baselines = Baselines::default();
        let is_built_in = self.cases.is_empty() && self.against.is_empty();
        if is_built_in && device.description().contains(built_in::TIMED_DEVICE) {
            baselines.add(built_in::parse_h100_times()?)?;
        }
        for path in &self.against {
            baselines.add(read_json(path)?).with_context(|| path.display().to_string())?;
        }
        Ok(baselines)
    }
}

/// Times each selected case on `device`, and writes the results to `out` as they are measured.
///
/// A case that fails does not stop the others; the error names all that did. For `--first-calls`,
/// the program is started again with one more argument, so `options` must come from its command line.
pub fn run(device: &Device, options: &Options, out: &mut dyn Write) -> Result<()> {
    if options.first_calls_of_stdin {
        return first_calls::measure(device, out);
    }
    let (lists, baselines) = (options.select_lists(device)?, options.load_baselines(device)?);
    let cases = lists.iter().flat_map(|list| &list.cases).collect_vec();
    if options.list {
        let lines: Vec<_> = cases.iter().map(serde_json::to_string).try_collect()?;
        return Ok(writeln!(out, "[\n{}\n]", lines.join(",\n"))?);
    }
    if options.first_calls {
        return first_calls::compare(device, &lists, options.json, out);
    }
    let table = (!options.json).then(|| Table {
        name_width: cases.iter().map(|case| case.name.chars().count() + 4).fold(16, usize::max),
        has_baselines: cases.iter().any(|case| baselines.get_times(case).best_us.is_some()),
    });
    if table.is_some() {
        writeln!(out, "device: {device}")?;
    }

    let tuned = if options.tune { tuning::tune_cases(device, &cases) } else { Ok(()) };
    let mut forced_schedules = precompile(device, &cases, options).into_iter();
    let (mut inputs, mut rows) = (Inputs::default(), Vec::new());
    for list in &lists {
        table.iter().try_for_each(|table| table.write_list_header(out, &list.name))?;
        for case in &list.cases {
            let forced = (0..forced_schedules.next().unwrap_or(0)).map(Some);
            let schedules = [None].into_iter().chain(forced).collect_vec();
            let budget = Duration::from_millis(options.milliseconds);
            let results = catch_panic(|| {
                with_element!(case.dtype()?, T => {
                    Ok(measure_each(BenchmarkFixture::<T>::new(device, case, &mut inputs, budget)?, &schedules))
                })
            });
            let results = results.unwrap_or_else(|cause| vec![Err(cause)]);
            for (schedule, result) in schedules.into_iter().zip(results) {
                let row = Row {
                    name: &case.name,
                    device: device.name(),
                    list: &list.name,
                    dtype: &case.dtype,
                    schedule,
                    baselines: baselines.get_times(case),
                    failure: describe_failure(&result),
                    measurement: result.ok(),
                };
                match &table {
                    Some(table) => table.write_row(out, &row)?,
                    None => writeln!(out, "{}", serde_json::to_string(&row)?)?,
                }
                rows.push(row);
            }
        }
    }
    table.iter().try_for_each(|table| table.write_summary(out, &rows))?;
    let failed =
        rows.iter().filter_map(|r| Some(format!("{}: {}", r.format_label(), r.failure.as_ref()?)));
    let failed = failed.collect_vec();
    ensure!(failed.is_empty(), "{} of {} failed\n{}", failed.len(), rows.len(), failed.join("\n"));
    tuned
}

/// Compiles ahead if that was requested. Returns how many schedules to force for each case.
fn precompile(device: &Device, cases: &[&Case], options: &Options) -> Vec<usize> {
    if !options.precompile && !options.schedules {
        return Vec::new();
    }
    let compile = |case: &Case| with_element!(case.dtype()?, T => Ok(measure::precompile::<T>(device, case, options.schedules)?));
    // A case that cannot be planned fails again, and is reported, when it is measured.
    cases
        .par_iter()
        .with_max_len(1)
        .map(|case| catch_panic(|| compile(case)).unwrap_or(0))
        .collect()
}

fn measure_each<T: Element>(
    mut fixture: BenchmarkFixture<T>,
    schedules: &[Option<usize>],
) -> Vec<Result<Measurement>> {
    schedules.iter().map(|&schedule| catch_panic(|| fixture.measure(schedule))).collect()
}

fn describe_failure(result: &Result<Measurement>) -> Option<String> {
    match result {
        Ok(measurement) => measurement.describe_failure(),
        Err(cause) => Some(format!("{cause:#}")),
    }
}
