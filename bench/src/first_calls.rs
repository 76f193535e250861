//! The time of a case's first calls in a new process, with an empty cache and with a filled one.
//!
//! Drivers and libraries keep state for the whole process, so each figure gets a separate process.

use std::io::{self, Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use einsmith_core::{Device, with_element};
use serde_json::json;

use crate::case::{Case, List};
use crate::inputs::Inputs;
use crate::measure::BenchmarkFixture;

const CALL_COUNT: u32 = 20;

/// Writes a line for each case.
pub fn compare(device: &Device, lists: &[List], json: bool, out: &mut dyn Write) -> Result<()> {
    let cases = lists.iter().flat_map(|list| list.cases.iter().map(|case| (&list.name, case)));
    let width = cases.clone().map(|(_, case)| case.name.chars().count()).fold(16, usize::max);
    if !json {
        let title = format!("first {CALL_COUNT} calls");
        writeln!(out, "device: {device}\n\n{title:width$} type      cold ms      warm ms")?;
    }
    let mut failures = Vec::new();
    for (list, case @ Case { name, dtype, .. }) in cases {
        let cache = tempfile::tempdir().context("creating an empty cache")?;
        let time = || measure_in_new_process(case, cache.path());
        match time().and_then(|cold| Ok((cold, time()?))) {
            Ok((cold, warm)) if json => {
                let line = json!({ "name": name, "device": device.name(), "list": list,
                    "dtype": dtype, "cold_ms": cold, "warm_ms": warm });
                writeln!(out, "{line}")?;
            }
            Ok((cold, warm)) => writeln!(out, "{name:width$} {dtype:4} {cold:12.2} {warm:12.2}")?,
            Err(cause) => failures.push(format!("{name}: {cause:#}")),
        }
    }
    ensure!(failures.is_empty(), "{} cases failed\n{}", failures.len(), failures.join("\n"));
    Ok(())
}

/// Runs this program again, with the option that leads it to [`measure`].
fn measure_in_new_process(case: &Case, cache: &Path) -> Result<f64> {
    let mut input = tempfile::tempfile()?;
    input.write_all(&serde_json::to_vec(case)?)?;
    input.rewind()?;
    let mut child = Command::new(std::env::current_exe()?);
    child.args(std::env::args_os().skip(1)).arg("--first-calls-of-stdin");
    let output = child.env("EINSMITH_CACHE_DIR", cache).stdin(input).output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ({})", message.trim(), output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Writes the milliseconds that the first calls of the case on stdin take, and fills the cache.
pub fn measure(device: &Device, out: &mut dyn Write) -> Result<()> {
    let case: Case = serde_json::from_reader(io::stdin().lock())?;
    let measurement = with_element!(case.dtype()?, T => {
        BenchmarkFixture::<T>::new(device, &case, &mut Inputs::default(), Duration::ZERO)?.measure_first_calls(CALL_COUNT)?
    });
    if let Some(cause) = measurement.describe_failure() {
        bail!(cause);
    }
    device.finish_compiling();
    Ok(writeln!(out, "{}", measurement.us * f64::from(CALL_COUNT) / 1e3)?)
}
