//! ResNet-18 inference, checked against another implementation's logits and then timed.
//!
//!     python examples/resnet.py resnet18.safetensors
//!     cargo run --release --example resnet -- resnet18.safetensors
//!
//! The script writes the weights, some images and their logits, and times PyTorch.

use std::time::Instant;

use anyhow::{Context, ensure};
use einsmith::files::Archive;
use einsmith::{Convolution, Device, Element, Expr, Pooling, Result, Tensor, bf16, einsum, s};

/// Reads a tensor by the name that timm and torchvision give it.
type Load<'a> = &'a dyn Fn(&str) -> Result<Tensor<f32>>;

/// A convolution with its batch normalisation folded in, and with the channels last.
struct Layer<T: Element> {
    settings: Convolution,
    weights: Tensor<T>,
    bias: Tensor<T>,
}

impl<T: Element> Layer<T> {
    fn new(load: Load, convolution: &str, norm: &str, stride: usize) -> Result<Self> {
        let weights = load(&format!("{convolution}.weight"))?.permute([0, 2, 3, 1])?;
        let load_parameter = |name| load(&format!("{norm}.{name}"));
        let scale = (&load_parameter("weight")? / (&load_parameter("running_var")? + 1e-5).sqrt())
            .eval()?;
        Ok(Self {
            settings: Convolution::new()
                .stride([stride])
                .padding([weights.shape()[1] / 2])
                .channels_last(),
            weights: (&weights * &scale.reshape([scale.len(), 1, 1, 1])?).cast().eval()?,
            bias: (&load_parameter("bias")? - &load_parameter("running_mean")? * &scale)
                .cast()
                .eval()?,
        })
    }

    fn apply<'a>(&'a self, x: &'a Tensor<T>) -> Expr<'a, T> {
        self.settings.forward(x, &self.weights) + &self.bias
    }
}

struct Block<T: Element> {
    layers: [Layer<T>; 2],
    shortcut: Option<Layer<T>>,
}

struct ResNet<T: Element> {
    stem: Layer<T>,
    blocks: Vec<Block<T>>,
    classes: [Tensor<T>; 2],
}

impl<T: Element> ResNet<T> {
    fn new(load: Load) -> Result<Self> {
        let block = |index: usize| {
            let name = format!("layer{}.{}", index / 2 + 1, index % 2);
            let layer = |convolution, norm, stride| {
                Layer::new(
                    load,
                    &format!("{name}.{convolution}"),
                    &format!("{name}.{norm}"),
                    stride,
                )
            };
            let downsamples = index > 0 && index.is_multiple_of(2);
            Ok(Block {
                layers: [
                    layer("conv1", "bn1", if downsamples { 2 } else { 1 })?,
                    layer("conv2", "bn2", 1)?,
                ],
                shortcut: downsamples
                    .then(|| layer("downsample.0", "downsample.1", 2))
                    .transpose()?,
            })
        };
        Ok(Self {
            stem: Layer::new(load, "conv1", "bn1", 2)?,
            blocks: (0..8).map(block).collect::<Result<_>>()?,
            classes: [load("fc.weight")?.cast().eval()?, load("fc.bias")?.cast().eval()?],
        })
    }

    /// The logits of `[batch, height, width, 3]` images.
    fn logits(&self, images: &Tensor<T>) -> Result<Tensor<T>> {
        // The bias and the ReLU keep the order of a window, so they can wait for the smaller tensor.
        let stem = self.stem.settings.forward(images, &self.stem.weights).eval()?;
        let pooled = Pooling::new([3]).stride([2]).padding([1]).channels_last().max(&stem)?;
        let mut x = (&pooled + &self.stem.bias).relu().eval()?;
        for Block { layers: [first, second], shortcut } in &self.blocks {
            let inner = first.apply(&x).relu().eval()?;
            let skip = shortcut.as_ref().map_or(Expr::from(&x), |layer| layer.apply(&x));
            x = (second.apply(&inner) + skip).relu().eval()?;
        }
        let [weights, bias] = &self.classes;
        (einsum("nc,kc->nk", [&x.mean([1, 2]).eval()?, weights]) + bias).eval()
    }
}

/// Checks and times the network in `T`, on the file's images repeated to fill each batch.
fn run<T: Element>(device: &Device, load: Load, tolerance: f32) -> anyhow::Result<()> {
    let (network, images, expected) = (ResNet::<T>::new(load)?, load("images")?, load("logits")?);
    for batch in [1, 64] {
        let indices: Vec<_> = (0..batch).map(|i| (i % images.shape()[0]) as i64).collect();
        let indices = device.tensor_from_slice([batch], &indices)?;
        let images = images.gather(0, &indices)?.permute([0, 2, 3, 1])?.cast::<T>().eval()?;
        let time = |calls: u32| {
            let start = Instant::now();
            (0..calls).try_for_each(|_| network.logits(&images).map(drop))?;
            device.synchronize().map(|()| start.elapsed().as_secs_f64() / f64::from(calls))
        };
        time(3)?;
        device.finish_compiling();
        time(3)?;
        let seconds = time((0.3 / time(1)?).clamp(1.0, 200.0) as u32)?;

        let (actual, expected) = (network.logits(&images)?, expected.gather(0, &indices)?);
        let error =
            ((actual.cast::<f32>() - &expected).norm(..) / expected.norm(..)).eval()?.item()?;
        let class = actual.slice(s![0, ..])?.argmax(0).eval()?.item()?;
        println!(
            "{}, batch {batch}: {:.3} ms, error {error:.1e}, class {class}",
            T::DTYPE,
            seconds * 1e3
        );
        ensure!(error <= tolerance, "the logits are wrong");
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).context("name the file that examples/resnet.py wrote")?;
    let device = einsmith::detect()?;
    println!("on {device}");
    let load = |name: &str| Archive::open(&path)?.tensor(name, &device);
    run::<f32>(&device, &load, 1e-5)?;
    run::<bf16>(&device, &load, 5e-2)
}
