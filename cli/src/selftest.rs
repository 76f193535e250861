//! `einsmith selftest`.

use std::fs;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use einsmith::Device;
use einsmith_selftest::{
    Report, Selection, built_in_cases, check_accuracy, check_conformance, check_convolutions,
    check_expressions, check_factorisations, check_networks, check_numerics, check_schedules,
    parse_cases,
};

#[derive(clap::Args)]
pub struct Options {
    /// Conformance cases in JSON Lines, instead of the built-in ones
    #[arg(long, value_name = "FILE.jsonl")]
    cases: Option<PathBuf>,
    /// Run one part
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    /// Run the cases whose name contains this, such as gemm_nt or /bf16
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Run one case in this many
    #[arg(long, value_name = "N", default_value = "1")]
    stride: NonZeroUsize,
    /// How many random expressions to generate
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    networks: u32,
    /// Generate other views, extents and values
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Conformance,
    Schedules,
    Networks,
    Accuracy,
    Convolutions,
    Expressions,
    Numerics,
    Factorisations,
}

pub fn execute(device: &Device, options: Options, out: &mut dyn Write) -> Result<()> {
    let cases = match &options.cases {
        Some(path) => (fs::read_to_string(path).map_err(anyhow::Error::from))
            .and_then(|text| Ok(parse_cases(&text)?))
            .with_context(|| path.display().to_string())?,
        None => built_in_cases(),
    };
    let selection = Selection::default().filter(options.filter.unwrap_or_default());
    let selection = selection.stride(options.stride.get()).seed(options.seed);
    writeln!(out, "device: {device}")?;

    let mut reports = Vec::new();
    for &part in options.only.as_ref().map_or(Part::value_variants(), std::slice::from_ref) {
        let (title, unit, report) = match part {
            Part::Conformance => {
                ("conformance", "cases", check_conformance(device, &cases, &selection))
            }
            Part::Schedules => ("schedules", "checks", check_schedules(device, &selection)),
            Part::Networks => (
                "networks",
                "checks",
                check_networks(device, options.networks as usize, &selection),
            ),
            Part::Accuracy => ("accuracy", "checks", check_accuracy(device, &selection)),
            Part::Convolutions => {
                ("convolutions", "checks", check_convolutions(device, &selection))
            }
            Part::Expressions => ("expressions", "checks", check_expressions(device, &selection)),
            Part::Numerics => ("numerics", "checks", check_numerics(device, &selection)),
            Part::Factorisations => {
                ("factorisations", "checks", check_factorisations(device, &selection))
            }
        };
        writeln!(out, "{title}: {} {unit}", report.passed + report.failures.len())?;
        reports.push(report);
    }
    let report: Report = reports.into_iter().sum();
    writeln!(out, "{report}")?;
    ensure!(report.failures.is_empty(), "{} checks failed on {device:?}", report.failures.len());
    ensure!(report.passed > 0, "no case was selected");
    Ok(())
}
