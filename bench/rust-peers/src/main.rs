//! Times a Rust baseline on a list's f32 and f64 pairs, and prints what `einsmith bench --against` reads.
//!
//! `tcontract` computes each contraction. `faer` and `gemm` cannot, so they get the batch of
//! row-major matrix products that is left once every transposition is done, which is not timed.
//! No baseline's time includes planning or allocating the result.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;
use strided_view::{StridedView, StridedViewMut};
use tcontract::api::{CSpec, DType, Labels, LayoutSpec, OperandSpec, Problem, Scalar};
use tcontract::{Plan, PlanConfig};
use tcontract_exec::{Exec, Pool};

const BUDGET_SECONDS: f64 = 0.05;
const MIN_CALLS: usize = 3;
const CHECKED_OUTPUTS: usize = 8;
const MAX_CHECKED_TERMS: usize = 1 << 22;

#[derive(serde::Deserialize)]
struct Case {
    name: String,
    dtype: String,
    expr: String,
    shapes: Vec<Vec<usize>>,
}

trait Real: Scalar + faer::traits::RealField + From<i8> + Into<f64> {}
impl Real for f32 {}
impl Real for f64 {}

/// A contraction of two row-major tensors into a third.
struct Pair {
    terms: [Vec<char>; 3],
    sizes: BTreeMap<char, usize>,
}

impl Pair {
    fn parse(case: &Case) -> Option<Self> {
        let terms = case.expr.replace("->", ",");
        let terms: Vec<Vec<char>> = terms.split(',').map(|term| term.chars().collect()).collect();
        let sizes = terms.iter().flatten().copied().zip(case.shapes.concat()).collect();
        Some(Self { terms: terms.try_into().ok()?, sizes })
    }

    fn as_matrices(&self) -> Self {
        let mut sizes = BTreeMap::from(['b', 'm', 'n', 'k'].map(|kind| (kind, 1)));
        for (label, extent) in &self.sizes {
            let kind = match self.terms.each_ref().map(|term| term.contains(label)) {
                [_, _, false] => 'k',
                [_, false, _] => 'm',
                [false, _, _] => 'n',
                _ => 'b',
            };
            sizes.entry(kind).and_modify(|size| *size *= extent);
        }
        Self { terms: ["bmk", "bkn", "bmn"].map(|term| term.chars().collect()), sizes }
    }

    fn shape(&self, tensor: usize) -> Vec<usize> {
        self.terms[tensor].iter().map(|label| self.sizes[label]).collect()
    }

    fn strides(&self, tensor: usize) -> Vec<isize> {
        let shape = self.shape(tensor);
        (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect()
    }

    /// The offsets in both inputs of the point with this row-major index along `labels`.
    fn offsets(&self, labels: &[char]) -> impl Fn(usize) -> [usize; 2] + use<> {
        let stride = |tensor: usize, label: &char| {
            let axes = self.terms[tensor].iter().zip(self.strides(tensor));
            axes.filter(|axis| axis.0 == label).map(|axis| axis.1 as usize).sum::<usize>()
        };
        let axes = labels.iter().rev().map(|l| (self.sizes[l], [0, 1].map(|t| stride(t, l))));
        let axes: Vec<_> = axes.collect();
        move |mut linear_index| {
            axes.iter().fold([0; 2], |offsets, &(extent, strides)| {
                let index = linear_index % extent;
                linear_index /= extent;
                [0, 1].map(|tensor| offsets[tensor] + index * strides[tensor])
            })
        }
    }

    /// Compares a few outputs. The inputs are small integers, so their sums are exact.
    fn check<T: Real>(&self, a: &[T], b: &[T], c: &[T]) -> Result<()> {
        let reduction = self.sizes.keys().filter(|label| !self.terms[2].contains(label));
        let reduction: Vec<char> = reduction.copied().collect();
        let terms: usize = reduction.iter().map(|label| self.sizes[label]).product();
        let (parallel, reduction) = (self.offsets(&self.terms[2]), self.offsets(&reduction));
        for _ in 0..(MAX_CHECKED_TERMS / terms).clamp(1, CHECKED_OUTPUTS) {
            let output = fastrand::usize(..c.len());
            let [a0, b0] = parallel(output);
            let products =
                (0..terms).map(&reduction).map(|[i, j]| a[a0 + i].into() * b[b0 + j].into());
            ensure!(products.sum::<f64>() == c[output].into(), "output {output} is wrong");
        }
        Ok(())
    }
}

/// The median time of a call, in microseconds, after one that warms up.
fn time_calls(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    call()?;
    let mut times = Vec::new();
    while times.len() < MIN_CALLS || times.iter().sum::<f64>() < BUDGET_SECONDS {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(1e6 * times[times.len() / 2])
}

fn time_tcontract<T: Real>(pair: &Pair, dtype: DType, [a, b, c]: &mut [Vec<T>; 3]) -> Result<f64> {
    let (shapes, strides) = ([0, 1, 2].map(|t| pair.shape(t)), [0, 1, 2].map(|t| pair.strides(t)));
    let spec = |t: usize| LayoutSpec::new(&shapes[t], &strides[t], 0).map(OperandSpec::new);
    let labels: [Vec<_>; 3] = pair.terms.each_ref().map(|t| t.iter().map(|&l| l as i64).collect());
    let labels = Labels::new(&labels[0], &labels[1], &labels[2]);
    let problem =
        Problem::from_labels(dtype, spec(0)?, spec(1)?, CSpec::Absent, spec(2)?, &labels)?;
    let plan = Plan::<T>::new(&problem, &PlanConfig::default())?;

    let threads = rayon::current_num_threads();
    let pool = Pool::owned(threadteam::Pool::builder().threads(threads).build()?);
    let mut exec = Exec::new(&pool, threads)?;
    let a = StridedView::new(a, &shapes[0], &strides[0], 0)?;
    let b = StridedView::new(b, &shapes[1], &strides[1], 0)?;
    let mut c = StridedViewMut::new(c, &shapes[2], &strides[2], 0)?;
    time_calls(|| Ok(plan.execute_into(&mut exec, T::from(1), &a, &b, &mut c)?))
}

fn time_products<T: Real>(pair: &Pair, baseline: &str, [a, b, c]: &mut [Vec<T>; 3]) -> Result<f64> {
    let [batches, m, n, k] = ['b', 'm', 'n', 'k'].map(|kind| pair.sizes[&kind]);
    let threads = if batches > 1 { 1 } else { rayon::current_num_threads() };
    let product = |((a, b), c): ((&[T], &[T]), &mut [T])| {
        if baseline == "faer" {
            let (a, b) =
                (MatRef::from_row_major_slice(a, m, k), MatRef::from_row_major_slice(b, k, n));
            let c = MatMut::from_row_major_slice_mut(c, m, n);
            let par = if threads > 1 { Par::rayon(threads) } else { Par::Seq };
            return faer::linalg::matmul::matmul(c, Accum::Replace, a, b, T::from(1), par);
        }
        let par =
            if threads > 1 { gemm::Parallelism::Rayon(threads) } else { gemm::Parallelism::None };
        let (a, b, c, [zero, one]) = (a.as_ptr(), b.as_ptr(), c.as_mut_ptr(), [0, 1].map(T::from));
        let (kk, nn, no) = (k as isize, n as isize, false);
        // SAFETY: the slices are row-major matrices of these sizes.
        unsafe { gemm::gemm(m, n, k, c, 1, nn, no, a, 1, kk, b, 1, nn, zero, one, no, no, no, par) }
    };
    time_calls(|| {
        a.par_chunks(m * k).zip(b.par_chunks(k * n)).zip(c.par_chunks_mut(m * n)).for_each(product);
        Ok(())
    })
}

fn measure<T: Real>(pair: Pair, baseline: &str, dtype: DType) -> Result<f64> {
    let pair = if baseline == "tcontract" { pair } else { pair.as_matrices() };
    let mut rng = fastrand::Rng::with_seed(0);
    let mut data = [0, 1, 2].map(|tensor| {
        let len: usize = pair.shape(tensor).iter().product();
        (0..len).map(|_| T::from(rng.i8(-2..=2))).collect::<Vec<_>>()
    });
    let microseconds = match baseline {
        "tcontract" => time_tcontract(&pair, dtype, &mut data)?,
        _ => time_products(&pair, baseline, &mut data)?,
    };
    pair.check(&data[0], &data[1], &data[2]).map(|()| microseconds)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (baseline, path) = match &arguments[..] {
        [baseline, path] if ["tcontract", "faer", "gemm"].contains(&&baseline[..]) => (baseline, path),
        _ => bail!("usage: rust-peers tcontract|faer|gemm CASES.json"),
    };
    let text = std::fs::read_to_string(path).with_context(|| path.clone())?;
    let mut records = Vec::new();
    for case in serde_json::from_str::<Vec<Case>>(&text).with_context(|| path.clone())? {
        let measured = match (Pair::parse(&case), &case.dtype[..]) {
            (Some(pair), "f32") => measure::<f32>(pair, baseline, DType::F32),
            (Some(pair), "f64") => measure::<f64>(pair, baseline, DType::F64),
            _ => continue,
        };
        let Case { name, dtype, .. } = case;
        match measured {
            Ok(us) => {
                records.push(serde_json::json!({"name": name, "dtype": dtype, "best_us": us}))
            }
            Err(error) => eprintln!("{name}: no time for {baseline}: {error}"),
        }
    }
    println!("{}", serde_json::to_string_pretty(&records)?);
    Ok(())
}
