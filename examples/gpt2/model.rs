//! The transformer, with a cache of each layer's keys and values.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use einsmith::files::Archive;
use einsmith::{Device, Expr, Tensor, einsum, matmul, s};
use serde::Deserialize;

/// Attention looks at a multiple of this many positions, so that few shapes are planned.
const WINDOW_STEP: usize = 128;

#[derive(Deserialize)]
struct Config {
    n_layer: usize,
    n_head: usize,
    n_embd: usize,
    n_positions: usize,
    layer_norm_epsilon: f64,
}

struct Affine {
    weight: Tensor<f32>,
    bias: Tensor<f32>,
}

impl Affine {
    fn linear<'a>(&'a self, x: &'a Tensor<f32>) -> Expr<'a, f32> {
        matmul(x, &self.weight) + &self.bias
    }

    fn normalise(&self, x: &Tensor<f32>, config: &Config) -> einsmith::Result<Tensor<f32>> {
        (x.layer_norm(1, config.layer_norm_epsilon) * &self.weight + &self.bias).eval()
    }
}

struct Layer {
    attention_norm: Affine,
    attention_in: Affine,
    attention_out: Affine,
    mlp_norm: Affine,
    mlp_in: Affine,
    mlp_out: Affine,
    /// The query, key and value of each position so far.
    cache: Tensor<f32>,
}

pub struct Model {
    config: Config,
    embeddings: Tensor<f32>,
    position_embeddings: Tensor<f32>,
    /// 0 where the position of the row may look at that of the column, else minus infinity.
    mask: Tensor<f32>,
    layers: Vec<Layer>,
    last_norm: Affine,
}

impl Model {
    pub fn load(directory: &Path, device: &Device) -> Result<Self> {
        let path = directory.join("config.json");
        let text = std::fs::read(&path).with_context(|| path.display().to_string())?;
        let config: Config = serde_json::from_slice(&text)?;
        let index = directory.join("model.safetensors.index.json");
        let weights = directory.join("model.safetensors");
        let mut file =
            Archive::open(if !weights.exists() && index.exists() { index } else { weights })?;
        let embeddings = file.tensor("wte.weight", device)?;
        let position_embeddings = file.tensor("wpe.weight", device)?;
        let mut affine = |name: &str| -> Result<Affine> {
            let weight = file.tensor(&format!("{name}.weight"), device)?;
            Ok(Affine { weight, bias: file.tensor(&format!("{name}.bias"), device)? })
        };
        let layers = (0..config.n_layer).map(|index| {
            let mut load_affine = |name: &str| affine(&format!("h.{index}.{name}"));
            Ok(Layer {
                attention_norm: load_affine("ln_1")?,
                attention_in: load_affine("attn.c_attn")?,
                attention_out: load_affine("attn.c_proj")?,
                mlp_norm: load_affine("ln_2")?,
                mlp_in: load_affine("mlp.c_fc")?,
                mlp_out: load_affine("mlp.c_proj")?,
                cache: device.zeros([config.n_positions, 3 * config.n_embd])?,
            })
        });
        let (layers, last_norm) = (layers.collect::<Result<_>>()?, affine("ln_f")?);
        let columns = device.arange::<i32>(config.n_positions)?;
        let rows = columns.reshape([config.n_positions, 1])?;
        let mask = columns.greater(&rows).select(f32::NEG_INFINITY, 0.0).eval()?;
        Ok(Self { config, embeddings, position_embeddings, mask, layers, last_norm })
    }

    /// The logits of the token after `tokens`, which follow the `start` that are in the cache.
    pub fn next_logits(&mut self, tokens: &Tensor<i64>, start: usize) -> Result<Tensor<f32>> {
        let config @ &Config { n_head: heads, n_embd: width, n_positions, .. } = &self.config;
        let (count, end) = (tokens.len(), start + tokens.len());
        let window = end.next_multiple_of(WINDOW_STEP).min(n_positions);
        let mask = self.mask.slice(s![start..end, ..window])?;
        let positions = self.position_embeddings.slice(s![start..end, ..])?;
        let mut x = (&self.embeddings.gather(0, tokens)? + &positions).eval()?;

        for layer in &mut self.layers {
            let normalised = layer.attention_norm.normalise(&x, config)?;
            let mut new_rows = layer.cache.slice_mut(s![start..end, ..])?;
            new_rows.assign(layer.attention_in.linear(&normalised))?;
            let cache = layer.cache.reshape([n_positions, 3, heads, width / heads])?;
            let queries = cache.slice(s![start..end, 0, .., ..])?;
            let keys = cache.slice(s![..window, 1, .., ..])?;
            let values = cache.slice(s![..window, 2, .., ..])?;

            let scores =
                einsum("thd,shd->hts", [&queries, &keys]) / ((width / heads) as f64).sqrt();
            let weights = (scores + &mask).softmax(2).eval()?;
            let attended = einsum("hts,shd->thd", [&weights, &values]).eval()?;
            x = (layer.attention_out.linear(&attended.reshape([count, width])?) + &x).eval()?;

            let normalised = layer.mlp_norm.normalise(&x, config)?;
            let hidden = layer.mlp_in.linear(&normalised).gelu_tanh().eval()?;
            x = (layer.mlp_out.linear(&hidden) + &x).eval()?;
        }
        let last = self.last_norm.normalise(&x.slice(s![-1.., ..])?, config)?;
        Ok(einsum("td,vd->tv", [&last, &self.embeddings]).eval()?)
    }

    /// The `count` tokens after `prompt`, each the most likely one.
    pub fn generate(&mut self, prompt: &[i64], count: usize) -> Result<Vec<i64>> {
        let max_positions = self.config.n_positions;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            prompt.len().saturating_add(count) <= max_positions,
            "the model has {max_positions} positions"
        );
        let mut tokens = self.embeddings.device().tensor_from_slice([prompt.len()], prompt)?;
        let (mut generated, mut start) = (Vec::new(), 0);
        for _ in 0..count {
            let logits = self.next_logits(&tokens, start)?;
            start += tokens.len();
            tokens = logits.argmax(1).eval()?;
            generated.push(tokens.item()?);
        }
        Ok(generated)
    }
}
