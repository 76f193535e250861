//! How close elementwise expressions and reductions come to the speed of a copy.
//!
//! The argument is the size of each tensor in MiB, which should be far more than the caches hold.

use std::time::Instant;

use anyhow::{Result, ensure};
use einsmith::{Device, Element, Expr, Tensor, bf16, einsum, s};

const COLUMNS: usize = 4096;

/// A name, the number of full tensors that are read or written, and the expression of `x`, `y` and a row.
type Case<T> = (&'static str, f64, for<'a> fn(&'a [Tensor<T>; 3]) -> Expr<'a, T>);

fn list_cases<T: Element>() -> [Case<T>; 11] {
    [
        ("copy", 2.0, |[x, ..]| x.into()),
        ("x * y + 1", 3.0, |[x, y, _]| x * y + 1),
        ("gelu(x + row)", 2.0, |[x, _, row]| (x + row).gelu()),
        ("gelu_tanh(x)", 2.0, |[x, ..]| x.gelu_tanh()),
        ("norm of all", 1.0, |[x, ..]| x.norm(..).cast()),
        ("sum of rows", 1.0, |[x, ..]| x.sum(1)),
        ("sum of columns", 1.0, |[x, ..]| x.sum(0)),
        ("max of rows", 1.0, |[x, ..]| x.max(1)),
        ("argmax of rows", 1.0, |[x, ..]| x.argmax(1).cast()),
        ("softmax of rows", 2.0, |[x, ..]| x.softmax(1)),
        ("layer norm of rows", 2.0, |[x, _, row]| x.layer_norm(1, 1e-5) * row + row),
    ]
}

/// The minimum time of a call over several rounds.
fn measure_seconds<T: Element>(
    device: &Device,
    calls: u32,
    expression: &Expr<'_, T>,
) -> Result<f64> {
    let mut min_seconds = f64::MAX;
    for _ in 0..6 {
        device.finish_compiling();
        let start = Instant::now();
        (0..calls).try_for_each(|_| expression.clone().eval().map(drop))?;
        device.synchronize()?;
        min_seconds = min_seconds.min(start.elapsed().as_secs_f64() / f64::from(calls));
    }
    Ok(min_seconds)
}

/// Compares with the same in double precision on the CPU, where the rows repeat so that it is fast.
fn check<T: Element>(
    index: usize,
    operands: &[Tensor<T>; 3],
    block: &[Tensor<T>; 3],
) -> Result<()> {
    let on_host = |tensor: &Tensor<T>| tensor.to_device(&einsmith::cpu())?.cast::<f64>().eval();
    let (name, _, expression) = list_cases::<T>()[index];
    let actual = expression(operands).eval()?;
    let expected = list_cases::<f64>()[index].2(&[
        on_host(&block[0])?,
        on_host(&block[1])?,
        on_host(&block[2])?,
    ])
    .eval()?;
    let (rows, repeats) = (block[0].shape()[0], (operands[0].len() / block[0].len()) as f64);
    let (last, factor) = match name {
        "norm of all" => (actual, repeats.sqrt()),
        "sum of columns" => (actual, repeats),
        _ => (actual.reshape([actual.len()])?.slice(s![actual.len() - expected.len()..])?, 1.0),
    };
    let last = on_host(&last)?.reshape(expected.shape())?;
    let error = (&last / factor - &expected).norm(..) / expected.norm(..);
    let (error, tolerance) = (error.eval()?.item()?, if size_of::<T>() == 2 { 1e-2 } else { 1e-5 });
    ensure!(error < tolerance, "{name} is off by {error} in the last {rows} rows");
    Ok(())
}

fn measure<T: Element>(device: &Device, bytes: usize) -> Result<()> {
    let generate = |seed| device.normal::<T>([64, COLUMNS], seed);
    let block = [generate(1)?, generate(2)?, generate(3)?.slice(s![0, ..])?];
    let repeats = (bytes / (block[0].len() * size_of::<T>())).max(1);
    let repeat = |x: &Tensor<T>| {
        x.broadcast([repeats, 64, COLUMNS])?.contiguous()?.reshape([repeats * 64, COLUMNS])
    };
    let operands = [repeat(&block[0])?, repeat(&block[1])?, block[2].clone()];
    let mut copy = None;
    for (index, (name, passes, expression)) in list_cases::<T>().into_iter().enumerate() {
        check(index, &operands, &block)?;
        let moved = passes * (operands[0].len() * size_of::<T>()) as f64;
        let rate = moved / measure_seconds(device, 10, &expression(&operands))? / 1e9;
        println!(
            "{:4} {name:18} {rate:6.0} GB/s {:4.0}%",
            T::DTYPE,
            100.0 * rate / *copy.get_or_insert(rate)
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let bytes =
        std::env::args().nth(1).map_or(Ok(512usize), |size| size.parse())?.saturating_mul(1 << 20);
    let device = einsmith::detect()?;
    println!("on {device}");
    measure::<bf16>(&device, bytes)?;
    measure::<f32>(&device, bytes)?;
    measure::<f64>(&device, bytes)?;

    let x = &device.full([8, 8], 1.0f32)?;
    let product = einsum("ij,jk->ik", [x, x]);
    let small = [
        ("x @ x", product.clone(), 8.0),
        ("x + x", x + x, 2.0),
        ("relu(x @ x + x)", (product + x).relu(), 9.0),
    ];
    for (name, expression, value) in small {
        println!(
            "8 × 8 {name:17} {:6.2} µs a call",
            1e6 * measure_seconds(&device, 2000, &expression)?
        );
        ensure!(expression.eval()?.to_vec()? == [value; 64], "{name} is wrong");
    }
    Ok(())
}
