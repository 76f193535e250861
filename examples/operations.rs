//! Times each kind of operation on a small and a large input, compared with PyTorch.
//!
//! The argument is the file that `operations.py` printed, which also holds a checksum of each result.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use einsmith::files::{load_npy, save_npy};
use einsmith::linalg::{Truncation, eigh, qr, svd};
use einsmith::{Convolution, Device, Element, Pooling, Tensor, bf16, concatenate, matmul, s};

/// Neither is a multiple of a vector or a tile.
const EXTENTS: [usize; 2] = [15, 2001];
const ROUND_SECONDS: f64 = 0.005;
const ROUNDS: usize = 5;

/// A result that can be checked.
trait Values {
    fn values(self) -> Result<Vec<f32>>;
}

impl<T: Element> Values for Tensor<T> {
    fn values(self) -> Result<Vec<f32>> {
        Ok(self.cast::<f32>().eval()?.to_vec()?)
    }
}

impl Values for Vec<f32> {
    fn values(self) -> Result<Vec<f32>> {
        Ok(self)
    }
}

struct Timer<'a> {
    device: &'a Device,
    extent: usize,
    /// PyTorch's microseconds and checksum, by name and extent.
    baseline: &'a HashMap<String, (f64, f64)>,
}

impl Timer<'_> {
    /// Checks the first call, and prints the time of a call in the best of several rounds.
    fn time<R: Values>(
        &self,
        name: &str,
        mut call: impl FnMut() -> einsmith::Result<R>,
    ) -> Result<()> {
        let key = format!("{name} {}", self.extent);
        let &(baseline, expected) =
            self.baseline.get(&key).with_context(|| format!("no time for {key}"))?;
        let values = call()?.values()?;
        let weighted = values
            .iter()
            .zip((1..=7).cycle())
            .map(|(x, weight)| f64::from(x.abs()) * f64::from(weight));
        let error = (weighted.sum::<f64>() - expected).abs();
        // Random numbers agree only in their distribution.
        let tolerance = if name.starts_with("random") { 4.0 / self.extent as f64 } else { 1e-3 };
        ensure!(
            error <= tolerance * expected,
            "the checksum of {key} is off by {error} of {expected}"
        );

        let mut round = |calls: u32| -> Result<f64> {
            self.device.finish_compiling();
            let start = Instant::now();
            (0..calls).try_for_each(|_| call().map(drop))?;
            self.device.synchronize()?;
            Ok(start.elapsed().as_secs_f64() / f64::from(calls))
        };
        let mut min_seconds = round(3)?;
        for _ in 0..ROUNDS {
            min_seconds = min_seconds.min(round((ROUND_SECONDS / min_seconds).ceil() as u32)?);
        }
        println!(
            "{key:28} {:10.2} µs {:7.2} × PyTorch",
            min_seconds * 1e6,
            baseline / (min_seconds * 1e6)
        );
        Ok(())
    }

    /// The same values as in `operations.py`.
    fn tensor(&self, shape: &[usize], seed: usize) -> Result<Tensor<f32>> {
        let value = |i: usize| {
            ((i + seed) * (i + seed) % 1_000_003 * 7919 % 10_007) as f32 / 10_007.0 - 0.5
        };
        let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
        Ok(self.device.tensor_from_slice(shape, &values)?)
    }

    fn data(&self) -> Result<()> {
        let (device, n) = (self.device, self.extent);
        let (x, mut y) = (self.tensor(&[n, n], 1)?, self.tensor(&[n, n], 2)?);
        let (host, transposed, corner) = (x.to_vec()?, x.permute([1, 0])?, x.slice(s![0, 0])?);
        let indices =
            device.tensor_from_slice([n], &Vec::from_iter((0..n).map(|i| (i * 7 % n) as i64)))?;
        self.time("view", || x.slice(s![1.., ..;2])?.permute([1, 0]))?;
        self.time("from the host", || device.tensor_from_slice([n, n], &host))?;
        self.time("to the host", || x.to_vec())?;
        self.time("item", || Ok(vec![corner.item()?]))?;
        self.time("zeros", || device.zeros::<f32>([n, n]))?;
        self.time("full", || device.full([n, n], 2.0f32))?;
        self.time("eye", || device.eye::<f32>(n))?;
        self.time("arange", || device.arange::<i64>(n * n))?;
        self.time("random uniform", || device.uniform::<f32>([n, n], 1))?;
        self.time("random normal", || device.normal::<f32>([n, n], 1))?;
        self.time("transpose", || transposed.contiguous())?;
        self.time("concatenate", || concatenate(1, [&x, &y]))?;
        self.time("gather rows", || x.gather(0, &indices))?;
        self.time("gather columns", || x.gather(1, &indices))?;
        self.time("assign to a slice", || {
            y.slice_mut(s![1.., 1..])?.assign(&x.slice(s![1.., 1..])?)?;
            Ok(y.clone())
        })?;
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("x.npy");
        self.time("save", || save_npy(&path, &x).map(|()| x.clone()))?;
        self.time("load", || load_npy::<f32>(&path, device))
    }

    fn arithmetic(&self) -> Result<()> {
        let n = self.extent;
        let (x, y, mut z) =
            (self.tensor(&[n, n], 1)?, self.tensor(&[n, n], 2)?, self.tensor(&[n, n], 3)?);
        let (transposed, row) = (y.permute([1, 0])?, y.slice(s![0, ..])?);
        self.time("add", || (&x + &y).eval())?;
        self.time("add a transpose", || (&x + &transposed).eval())?;
        self.time("cast", || x.cast::<bf16>().eval())?;
        self.time("exp", || x.exp().eval())?;
        self.time("sin", || x.sin().eval())?;
        self.time("select", || x.less(0).select(&y, &x).eval())?;
        self.time("norm", || x.norm(..).eval())?;
        self.time("sum of rows", || x.sum(1).eval())?;
        self.time("max of columns", || x.max(0).eval())?;
        self.time("argmax", || x.argmax(1).eval())?;
        self.time("softmax", || x.softmax(1).eval())?;
        self.time("layer norm", || x.layer_norm(1, 1e-5).eval())?;
        self.time("matmul", || matmul(&x, &y).eval())?;
        self.time("matrix times vector", || matmul(&x, &row).eval())?;
        self.time("accumulate", || z.accumulate(0.5, matmul(&x, &y)).map(|()| z.clone()))
    }

    fn images(&self) -> Result<()> {
        let (batch, channels, width) =
            (1 + self.extent / 128, 4 + self.extent / 32, 15 + self.extent / 50);
        let x = self.tensor(&[batch, channels, width, width], 1)?;
        let (w, each) =
            (self.tensor(&[channels, channels, 3, 3], 2)?, self.tensor(&[channels, 1, 3, 3], 3)?);
        let (conv, depthwise) =
            (Convolution::new().padding([1]), Convolution::new().padding([1]).groups(channels));
        self.time("convolution", || conv.forward(&x, &w).eval())?;
        self.time("depthwise", || depthwise.forward(&x, &each).eval())?;
        self.time("input gradient", || conv.input_gradient(&x, &w, x.shape()).eval())?;
        self.time("weight gradient", || conv.weight_gradient(&x, &x, w.shape()).eval())?;
        self.time("max pooling", || Pooling::new([3]).stride([2]).padding([1]).max(&x))?;
        self.time("mean pooling", || Pooling::new([2]).mean(&x))
    }

    fn factorisations(&self) -> Result<()> {
        let a = self.tensor(&[12 + self.extent / 4; 2], 1)?.cast::<f64>().eval()?;
        self.time("qr", || Ok(qr(&a)?.r))?;
        self.time("svd", || Ok(svd(&a, Truncation::default())?.s))?;
        self.time("eigh", || Ok(eigh(&a)?.values))
    }
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("name the file that operations.py printed")?;
    let baseline = serde_json::from_str(&std::fs::read_to_string(&path).context(path)?)?;
    let device = einsmith::detect()?;
    println!("on {device}");
    for extent in EXTENTS {
        let timer = Timer { device: &device, extent, baseline: &baseline };
        timer.data()?;
        timer.arithmetic()?;
        timer.images()?;
        timer.factorisations()?;
    }
    Ok(())
}
