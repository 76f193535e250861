//! `einsmith run`.

use std::fmt;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use einsmith::ndarray::ArrayD;
use einsmith::{C32, C64, DType, Device, Element, Network, Progress, Tensor, einsum};
use einsmith_core::with_element;
use einsmith_files::{Array, common_dtype, load_all, save_npy};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::limits::Limits;

#[derive(clap::Args)]
pub struct Options {
    /// NumPy's einsum notation, such as 'ij,jk->ik'
    expr: String,
    /// One for each operand: A.npy, B.npz:NAME, C.safetensors:NAME or D.safetensors.index.json:NAME
    #[arg(required = true, value_name = "FILE[:NAME]")]
    operands: Vec<PathBuf>,
    /// Write the result to this file instead of printing it
    #[arg(short, long, value_name = "OUT.npy")]
    output: Option<PathBuf>,
    #[command(flatten)]
    limits: Limits,
}

pub fn execute(device: &Device, options: Options, out: &mut dyn Write) -> Result<()> {
    if let Some(path) = &options.output {
        let is_archive = path.extension().is_some_and(|e| e == "npz" || e == "safetensors");
        ensure!(!is_archive, "{}: results are written as .npy", path.display());
    }
    let arrays = load_all(options.operands.iter().map(|operand| split_name(operand)))?;
    // An error in the notation is reported before anything is copied to the device.
    let network = Network::parse(&options.expr, arrays.iter().map(Array::shape))?;
    with_element!(common_dtype(&arrays), T => contract::<T>(device, &options, &network, arrays, out))
}

/// Paths and names may both contain colons, so the path is the longest prefix that exists.
fn split_name(operand: &Path) -> (&Path, Option<&str>) {
    let text = operand.to_str().filter(|_| !operand.exists()).unwrap_or_default();
    let mut splits =
        text.rmatch_indices(':').map(|(index, _)| (&text[..index], &text[index + 1..]));
    let split = splits.find(|(path, _)| Path::new(path).exists());
    split.map_or((operand, None), |(path, name)| (Path::new(path), Some(name)))
}

fn contract<T: Element>(
    device: &Device,
    options: &Options,
    network: &Network,
    arrays: Vec<Array>,
    out: &mut dyn Write,
) -> Result<()> {
    let upload = |(array, operand): (Array, &PathBuf)| {
        array.into_tensor(device).with_context(|| operand.display().to_string())
    };
    let operands = arrays.into_iter().zip(&options.operands).map(upload);
    let operands = operands.collect::<Result<Vec<Tensor<T>>>>()?;
    let (expr, limits) = (einsum(&options.expr, &operands), options.limits.to_plan_options());
    let route = network.route::<T>(device, &limits)?;
    // Only a plan takes limits and reports progress, but `eval` starts sooner.
    let result = match route.slice_count() > 1 || options.limits.are_given() {
        true => expr.plan(limits.route(&route))?.run_observed(&operands, create_progress_bar())?,
        false => expr.eval()?,
    };
    drop(operands);
    let Some(path) = &options.output else { return print_result(&result, out) };
    save_npy(path, &result)?;
    if T::DTYPE == DType::Bf16 {
        eprintln!("note: .npy has no bf16, so the result was widened to f32");
    }
    Ok(())
}

/// Draws the slices' progress on stderr, if that is a terminal.
fn create_progress_bar() -> impl FnMut(Progress) -> ControlFlow<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} slices, {eta} left");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(style.expect("the template is valid"));
    move |Progress { done, total }| {
        bar.set_length(total);
        bar.set_position(done);
        ControlFlow::Continue(())
    }
}

/// A terminal gets the corners of a large result; a pipe or a file gets all of it.
fn print_result<T: Element>(result: &Tensor<T>, out: &mut dyn Write) -> Result<()> {
    // This reuses the vector, where a second one might not fit.
    let elements = result.to_vec()?.into_iter().map(FormattedElement).collect();
    let array = ArrayD::from_shape_vec(result.shape(), elements)?;
    let mut out = BufWriter::new(out);
    match io::stdout().is_terminal() {
        true => writeln!(out, "{array}")?,
        false => writeln!(out, "{array:#}")?,
    }
    Ok(out.flush()?)
}

/// A number with the fewest digits that identify it, and an exponent where that is shorter.
#[derive(Clone)]
struct FormattedElement<T>(T);

impl<T: Element> fmt::Display for FormattedElement<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let C64 { re, im } = self.0.to_complex();
        let single = C32::new(re as f32, im as f32);
        match T::DTYPE {
            DType::C64 => write!(f, "{:?}{:+?}j", single.re, single.im),
            DType::C128 => write!(f, "{re:?}{im:+?}j"),
            _ => write!(f, "{:?}", self.0),
        }
    }
}
