//! The selected schedules and the generated source for a list of cases, on a mock H100.
//!
//! A refactoring must leave the snapshot unchanged. After an intended change, increase
//! `einsmith_kernels::REVISION` and run this test with `EINSMITH_UPDATE_SNAPSHOT=1`.
//! `EINSMITH_SNAPSHOT_CASES` and `EINSMITH_SNAPSHOT_FILE` select another list and its snapshot.

#![cfg(target_os = "linux")]

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use anyhow::Result;
use einsmith::{Device, Element, KernelInfo, einsum};
use einsmith_bench::Case;
use einsmith_core::internal::DeviceInternals;
use einsmith_core::with_element;
use einsmith_emulator::MockDriver;
use einsmith_gpu::{Gpu, Settings};
use itertools::Itertools;
use parking_lot::Mutex;

/// Lists the kernels that `compile` selects on a new device, and a hash of their source.
fn describe_kernels(compile: impl FnOnce(&Device) -> Result<Vec<KernelInfo>>) -> Result<String> {
    let sources = Arc::new(Mutex::new(Vec::new()));
    let recorded_sources = sources.clone();
    let driver = MockDriver::new(1 << 40).with_compiler(move |source| {
        recorded_sources.lock().push(source.to_owned());
        Ok(Vec::new())
    });
    let settings = Settings { cache_directory: None, pool: true };
    let mut text = String::new();
    for kernel in compile(&Device::new(Gpu::with_settings(driver, settings)))? {
        writeln!(text, "    {}: {}", kernel.family, kernel.detail)?;
    }
    let mut hasher = DefaultHasher::new();
    sources.lock().iter().sorted().for_each(|source| source.hash(&mut hasher));
    Ok(format!("{text}    source {:016x}\n", hasher.finish()))
}

fn describe_case<T: Element>(case: &Case) -> Result<String> {
    let mut peak_bytes = 0;
    let planned = describe_kernels(|device| {
        let plan = case.plan::<T>(device, None)?;
        peak_bytes = plan.peak_bytes();
        Ok(plan.kernels())
    })?;
    let mut text = format!("{} {}\n  plan, {peak_bytes} bytes\n{planned}", case.name, T::DTYPE);
    if let Some(notation) = serde_json::to_value(case)?["expr"].as_str() {
        let first_eval = describe_kernels(|device| {
            let network = case.network()?;
            let operands: Vec<_> =
                network.input_shapes().map(|shape| device.zeros::<T>(shape)).try_collect()?;
            Ok(einsum(notation, &operands).kernels()?)
        })?;
        write!(text, "  first eval\n{first_eval}")?;
    }
    Ok(text)
}

#[test]
fn schedules_and_source_match_the_snapshot() -> Result<()> {
    let get_path = |variable, default| {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        env::var_os(variable).map_or_else(|| root.join(default), PathBuf::from)
    };
    let mut actual = format!("revision {}\n", einsmith_kernels::REVISION);
    for case in Case::read_list(&get_path("EINSMITH_SNAPSHOT_CASES", "bench/cases/applied.json"))? {
        actual += &with_element!(case.dtype()?, T => describe_case::<T>(&case)?);
    }
    let snapshot_path = get_path("EINSMITH_SNAPSHOT_FILE", "tests/data/applied.snapshot");
    if env::var_os("EINSMITH_UPDATE_SNAPSHOT").is_some() {
        fs::write(&snapshot_path, &actual)?;
    }
    let expected = fs::read_to_string(&snapshot_path)?;
    for (index, lines) in actual.lines().zip_longest(expected.lines()).enumerate() {
        let (actual, expected) = lines.left_and_right();
        assert_eq!(actual, expected, "line {} of {}", index + 1, snapshot_path.display());
    }
    Ok(())
}
