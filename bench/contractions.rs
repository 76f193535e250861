//! `cargo bench`: the harness of `einsmith bench`, on the device that `detect` finds.

use clap::Parser;

/// Times contractions, and checks their results.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: einsmith_bench::Options,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let Arguments { options, bench } = Arguments::parse();
    // `cargo test --all-targets` runs this too, without the flag and without optimisation.
    if !bench {
        return Ok(());
    }
    einsmith_bench::run(&einsmith::detect()?, &options, &mut std::io::stdout())
}
