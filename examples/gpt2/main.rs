//! Greedy generation with GPT-2, from a directory with Hugging Face's `openai-community/gpt2`.
//!
//! `gpt2.py` downloads that, writes what transformers computes, and times the same in PyTorch.

mod model;
mod tokens;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use einsmith::Device;
use einsmith::files::Archive;

use crate::model::Model;
use crate::tokens::Vocabulary;

#[derive(Parser)]
struct Options {
    /// The directory with config.json, model.safetensors (or its shards) and vocab.json
    directory: PathBuf,
    /// The text to continue. Without it, the model is checked against reference.npz, and timed.
    prompt: Option<String>,
    /// How many tokens to add to the prompt
    #[arg(long, default_value_t = 40)]
    tokens: usize,
}

fn main() -> Result<()> {
    let Options { directory, prompt, tokens } = Options::parse();
    let device = einsmith::detect()?;
    let mut model = Model::load(&directory, &device)?;
    if let Some(prompt) = prompt {
        let vocabulary = Vocabulary::load(&directory.join("vocab.json"))?;
        let generated = model.generate(&vocabulary.encode(&prompt)?, tokens)?;
        println!("{prompt}{}", vocabulary.decode(&generated));
        return Ok(());
    }
    println!("on {device}");
    for _ in 0..4 {
        let (error, tokens_per_second) = check(&mut model, &directory, &device)?;
        println!(
            "logits within {error:.1e}, the same tokens, {tokens_per_second:.0} tokens a second"
        );
        device.finish_compiling();
    }
    Ok(())
}

/// Compares with transformers. Returns the largest error in a logit, and the rate of generation.
fn check(model: &mut Model, directory: &Path, device: &Device) -> Result<(f32, f64)> {
    let mut reference = Archive::open(directory.join("reference.npz"))?;
    let prompt = reference.tensor::<i64>("prompt", device)?;
    let expected = reference.tensor::<i64>("generated", device)?.to_vec()?;

    let start = Instant::now();
    let generated = model.generate(&prompt.to_vec()?, expected.len())?;
    let rate = generated.len() as f64 / start.elapsed().as_secs_f64();
    ensure!(generated == expected, "generated {generated:?}, not {expected:?}");

    let logits = model.next_logits(&prompt, 0)?;
    let error = (&logits - &reference.tensor("logits", device)?).abs().max(..).eval()?.item()?;
    ensure!(error < 1e-3, "a logit is off by {error}");
    Ok((error, rate))
}

/// The model is random, with 2 layers of width 16: `gpt2.py tiny` made it.
#[test]
fn a_tiny_model_agrees_with_transformers() -> Result<()> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/gpt2/tiny");
    let device = einsmith::detect()?;
    let mut model = Model::load(&directory, &device)?;
    assert!(check(&mut model, &directory, &device)?.0 < 1e-4);
    assert!(model.generate(&[1], 1000).unwrap_err().to_string().contains("160 positions"));
    Ok(())
}
