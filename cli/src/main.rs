//! The `einsmith` command.

mod doctor;
mod limits;
mod plan;
mod run;
mod selftest;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use einsmith::internal::DeviceName;

/// Einsum on a CUDA GPU, a ROCm GPU or the CPU.
#[derive(Parser)]
#[command(name = "einsmith", version)]
struct Arguments {
    /// cpu, cuda[:N] or rocm[:N] [default: EINSMITH_DEVICE, else the first usable GPU, else cpu]
    #[arg(long, global = true)]
    device: Option<DeviceName>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Contract tensors from .npy, .npz and .safetensors files
    Run(run::Options),
    /// Show the path, kernels, flops and peak memory of a contraction
    Plan(plan::Options),
    /// Time contractions, and check their results
    Bench(einsmith_bench::Options),
    /// List each device and vendor library, or why it cannot be used
    Doctor(doctor::Options),
    /// Check the notation and every kernel schedule on the device
    Selftest(selftest::Options),
}

fn execute(Arguments { device, command }: Arguments) -> Result<()> {
    let open = || device.map_or_else(einsmith::detect, DeviceName::open);
    let out = &mut io::stdout();
    match command {
        Command::Run(options) => run::execute(&open()?, options, out),
        Command::Plan(options) => plan::execute(&open()?, options, out),
        Command::Bench(options) => einsmith_bench::run(&open()?, &options, out),
        Command::Doctor(options) => doctor::execute(open(), options, out),
        Command::Selftest(options) => selftest::execute(&open()?, options, out),
    }
}

fn main() -> ExitCode {
    let Err(error) = execute(Arguments::parse()) else { return ExitCode::SUCCESS };
    // A reader such as `head` has closed the pipe, which needs no message.
    if error.downcast_ref().is_none_or(|io: &io::Error| io.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
