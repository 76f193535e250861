//! Amplitudes of a random quantum circuit, on every GPU of the machine or on the CPU.
//!
//! With the feature `mpi`, each process that `mpirun` starts takes one device instead.

mod circuit;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use einsmith::ndarray::ArrayD;
use einsmith::{C32, Plan, PlanOptions};
use serde_json::json;

use circuit::Circuit;

/// Amplitudes of a random quantum circuit on a grid of qubits.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(2..))]
    rows: u8,
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u8).range(2..))]
    columns: u8,
    /// The layers of gates
    #[arg(long, default_value_t = 12, value_parser = value_parser!(u8).range(4..))]
    depth: u8,
    /// How many of the last qubits take every value
    #[arg(long, default_value_t = 4)]
    open: usize,
    /// The bytes that each device may use [default: what it has free]
    #[arg(long)]
    memory_limit: Option<usize>,
    /// Search for a path for this long
    #[arg(long)]
    search_seconds: Option<u64>,
    /// Contract this many times, and time each
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Compare with a state vector
    #[arg(long)]
    check: bool,
    /// Write the network, its path, its slices and the amplitudes for bench/cotengra_peer.py
    #[arg(long, value_name = "FILE.json")]
    export: Option<PathBuf>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (rows, columns) = (usize::from(options.rows), usize::from(options.columns));
    ensure!(options.open <= rows * columns, "there are only {} qubits", rows * columns);
    ensure!(!options.check || rows * columns <= 30, "a state vector takes at most 30 qubits");
    let circuit = Circuit::random(rows, columns, options.depth.into(), 0);
    let (network, arrays) = circuit.network(options.open)?;

    let group = cfg_select! {
        feature = "mpi" => einsmith::mpi::world()?,
        _ => einsmith::Group::new(einsmith::detect_all()?)?,
    };
    let print_on_root = |text: String| (group.rank() == 0).then(|| println!("{text}"));
    print_on_root(format!("{} qubits and {} gates, on {group:?}", rows * columns, arrays.len()));

    let (start, mut limits) = (Instant::now(), PlanOptions::default());
    if let Some(bytes) = options.memory_limit {
        limits = limits.memory_limit(bytes);
    }
    if let Some(seconds) = options.search_seconds {
        limits = limits.search_time(Duration::from_secs(seconds));
    }
    let shared = group.plan::<C32>(&network, limits)?;
    let plan = shared.plan();
    let (work, slices, bytes) = (plan.multiply_adds(), plan.slice_count(), plan.peak_bytes());
    print_on_root(format!("{work:.3e} multiply-adds in {slices} slices, within {bytes} bytes"));
    print_on_root(format!("planned in {:.2?}", start.elapsed()));

    let tensors = arrays.iter().map(|array| group.devices()[0].tensor(array));
    let tensors = tensors.collect::<einsmith::Result<Vec<_>>>()?;
    let mut amplitudes = Vec::new();
    for _ in 0..options.runs {
        let (start, mut shown) = (Instant::now(), Instant::now());
        let result = shared.run_observed(&tensors, |progress| {
            if shown.elapsed() > Duration::from_secs(5) {
                shown = Instant::now();
                print_on_root(format!("{} of {} slices", progress.done, progress.total));
            }
            ControlFlow::Continue(())
        })?;
        amplitudes = result.to_vec()?;
        print_on_root(format!("contracted in {:.3?}", start.elapsed()));
    }
    print_on_root(format!("the amplitude of all zeros is {:.5e}", amplitudes[0]));

    if let Some(path) = options.export.filter(|_| group.rank() == 0) {
        std::fs::write(path, export(plan, &arrays, &amplitudes))?;
    }
    if options.check {
        let state = circuit.state_vector();
        let pairs = || amplitudes.iter().zip(&state);
        let error = pairs().map(|(actual, exact)| (actual - exact).norm_sqr()).sum::<f32>();
        let error = (error / pairs().map(|(_, exact)| exact.norm_sqr()).sum::<f32>()).sqrt();
        ensure!(error < 1e-4, "the amplitudes are off by {error:.1e} from the state vector's");
        print_on_root(format!(
            "{} amplitudes match the state vector's to {error:.1e}",
            amplitudes.len()
        ));
    }
    Ok(())
}

fn export(plan: &Plan<C32>, arrays: &[ArrayD<C32>], amplitudes: &[C32]) -> String {
    let parts = |value: &C32| [value.re, value.im];
    let arrays: Vec<Vec<_>> =
        arrays.iter().map(|array| array.iter().map(parts).collect()).collect();
    let case = json!({
        "inputs": plan.network().inputs(),
        "output": plan.network().output(),
        "path": plan.path(),
        "slices": plan.slices(),
        "arrays": arrays,
        "amplitudes": amplitudes.iter().map(parts).collect::<Vec<_>>(),
    });
    case.to_string()
}
