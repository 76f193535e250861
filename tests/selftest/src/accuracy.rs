//! Products on data for which `Bf16x3` emulation or the 3M algorithm could be inaccurate.

use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
use einsmith_core::{C32, C64, DType, Device, Element, Network, Plan, PlanOptions, Precision};
use fastrand::Rng;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use crate::report::{CheckResult, Report};
use crate::selection::Selection;

const M: usize = 136;
const N: usize = 72;
const K: usize = 328;

/// The maximum ratio of a kernel's error to that of a scalar f32 loop.
const MAX_ERROR_RATIO: f64 = 1.25;

/// The relative error that [`Precision::Tf32`] may add to each product.
const TF32_ERROR: f64 = 1.0 / 512.0;

/// Generates one component of an element of A, if `is_a`, or of B, at a row and a column.
type Generator = fn(rng: &mut Rng, is_a: bool, index: (usize, usize)) -> f32;

fn generate_signed(rng: &mut Rng) -> f32 {
    2.0 * rng.f32() - 1.0
}

/// One value in a few thousand is one of `special`.
fn generate_with_special_values(rng: &mut Rng, special: &[f32]) -> f32 {
    special.get(rng.usize(..3000)).copied().unwrap_or_else(|| generate_signed(rng))
}

const KINDS: [(&str, Generator); 9] = [
    ("signed", |rng, _, _| generate_signed(rng)),
    ("positive", |rng, _, _| 1.0 + rng.f32()),
    ("wide exponents", |rng, _, _| generate_signed(rng) * 2f32.powi(rng.i32(-40..40))),
    ("subnormal left", |rng, is_a, _| generate_signed(rng) * if is_a { 1e-40 } else { 1e30 }),
    ("subnormal right", |rng, is_a, _| generate_signed(rng) * if is_a { 1e30 } else { 1e-40 }),
    ("tiny products", |rng, _, _| generate_signed(rng) * 1e-19),
    (
        "largest",
        |rng, is_a, _| {
            if is_a { f32::MAX * generate_signed(rng).signum() } else { rng.f32() / 1e4 }
        },
    ),
    ("infinite", |rng, _, _| {
        generate_with_special_values(rng, &[f32::INFINITY, f32::NEG_INFINITY, f32::NAN])
    }),
    ("identity", |rng, is_a, (row, column)| match is_a {
        true => generate_signed(rng) * 2f32.powi(rng.i32(-60..60)),
        false => f32::from(row == column),
    }),
];

/// Multiplies each kind of data in f32 and c64, on the best schedule of each kernel family.
///
/// A result must be as accurate as that of a scalar loop, exact where that is, and non-finite where
/// that is. In c64 and c128, the real and the imaginary component must each be accurate.
pub fn check_accuracy(device: &Device, selection: &Selection) -> Report {
    let cases =
        [DType::F32, DType::C64, DType::C128].map(|dtype| (format!("accuracy/{dtype}"), dtype));
    let run = |&(_, dtype): &(String, DType)| match dtype {
        DType::F32 => check::<f32>(device, selection),
        DType::C64 => check::<C32>(device, selection),
        _ => check::<C64>(device, selection),
    };
    selection.select_cases(cases.into_iter()).par_iter().map(run).sum()
}

fn check<T: Element>(device: &Device, selection: &Selection) -> Report {
    let plans = match compile_plans::<T>(device) {
        Ok(plans) => plans,
        Err(error) => return Report::from_check(format!("accuracy/{}", T::DTYPE), || Err(error)),
    };
    let run = |&(kind, generate): &(&str, Generator)| {
        let product =
            Product::<T>::new(generate, kind == "identity", &mut selection.create_rng(kind));
        let exact = plans.iter().filter(|plan| plan.0 == Precision::Full || kind == "signed");
        let reports = exact.map(|(precision, family, plan)| {
            let name = format!("{kind} data/{} on {family}, {precision:?}", T::DTYPE);
            Report::from_check(name, || {
                let a = device.tensor_from_slice([M, K], &product.a)?;
                let b = device.tensor_from_slice([K, N], &product.b)?;
                product.verify(&plan.run([&a, &b])?.to_vec()?, *precision)
            })
        });
        reports.sum::<Report>()
    };
    let kinds = if T::DTYPE == DType::C128 { &[][..] } else { &KINDS };
    let full = plans.iter().filter(|plan| T::DTYPE.is_complex() && plan.0 == Precision::Full);
    let components = full.map(|(_, family, plan)| {
        let name = format!("small imaginary components/{} on {family}", T::DTYPE);
        Report::from_check(name, || {
            check_components(device, plan, &mut selection.create_rng("components"))
        })
    });
    components.chain([kinds.par_iter().map(run).sum()]).sum()
}

/// Multiplies matrices whose imaginary components are below one ULP of the real ones.
///
/// The 3M algorithm adds the two components of each factor, and so loses the imaginary result.
fn check_components<T: Element>(device: &Device, plan: &Plan<T>, rng: &mut Rng) -> CheckResult {
    let epsilon = if T::DTYPE == DType::C64 { f32::EPSILON.into() } else { f64::EPSILON };
    let scale = epsilon / 16.0;
    // Small integers, so that the reference is exact in each component.
    let mut generate = || C64::new(rng.i8(-2..=2).into(), scale * f64::from(rng.i8(-2..=2)));
    let [a, b] = [M * K, K * N].map(|count| (0..count).map(|_| generate()).collect_vec());
    let upload = |shape: [usize; 2], values: &[C64]| {
        device.tensor_from_slice(shape, &values.iter().map(|&x| T::from_complex(x)).collect_vec())
    };
    let product = plan.run([&upload([M, K], &a)?, &upload([K, N], &b)?])?.to_vec()?;
    // One ULP of the largest possible sum.
    let tolerance = epsilon * 8.0 * K as f64;
    for ((row, column), actual) in iproduct!(0..M, 0..N).zip(product) {
        let expected: C64 = (0..K).map(|k| a[row * K + k] * b[k * N + column]).sum();
        let error = actual.to_complex() - expected;
        if !(error.re.abs() <= tolerance && error.im.abs() <= tolerance * scale) {
            let actual = actual.to_complex();
            return Err(format!("[{row}, {column}] is {actual:e}, not {expected:e}").into());
        }
    }
    Ok(())
}

/// For each precision, a plan for the first and the last schedule of each family.
fn compile_plans<T: Element>(
    device: &Device,
) -> CheckResult<Vec<(Precision, &'static str, Plan<T>)>> {
    let network = Network::parse("mk,kn->mn", [[M, K], [K, N]])?;
    let mut plans: Vec<(Precision, &'static str, Plan<T>)> = Vec::new();
    let precisions = [Precision::Full, Precision::Tf32].into_iter();
    for precision in precisions.take(if T::DTYPE == DType::C128 { 1 } else { 2 }) {
        let options = PlanOptions::default().precision(precision);
        let count = network.plan::<T>(device, options.clone())?.schedules();
        let all = (0..count).into_par_iter().map(|index| {
            let plan = network.plan::<T>(device, options.clone().force_schedule(index))?;
            Ok((precision, plan.kernels()[0].family, plan))
        });
        let all = all.collect::<CheckResult<Vec<_>>>()?;
        // A family's dynamic-shape kernels come after its specialised ones.
        let is_first_or_last = |index: usize| {
            let mut same = all.iter().positions(|plan| plan.1 == all[index].1);
            [same.next(), same.next_back()].contains(&Some(index))
        };
        let is_selected = (0..all.len()).map(is_first_or_last).collect_vec();
        plans.extend(
            all.into_iter()
                .zip(is_selected)
                .filter_map(|(plan, is_selected)| is_selected.then_some(plan)),
        );
    }
    Ok(plans)
}

struct Product<T> {
    a: Vec<T>,
    b: Vec<T>,
    /// Each output in double precision, and as a scalar f32 loop gives it.
    sums: Vec<(C64, C32)>,
}

impl<T: Element> Product<T> {
    fn new(generate: Generator, has_real_b: bool, rng: &mut Rng) -> Self {
        let mut matrix = |is_a: bool, rows, columns| {
            let element = |index| {
                let [re, im] = [(); 2].map(|()| f64::from(generate(rng, is_a, index)));
                T::from_complex(C64::new(re, if has_real_b && !is_a { 0.0 } else { im }))
            };
            iproduct!(0..rows, 0..columns).map(element).collect_vec()
        };
        let (a, b) = (matrix(true, M, K), matrix(false, K, N));
        let sum = |(row, column): (usize, usize)| {
            (0..K).fold((C64::ZERO, C32::ZERO), |(double, single), k| {
                let (x, y) = (a[row * K + k].to_complex(), b[k * N + column].to_complex());
                let term = if T::DTYPE.is_complex() { x * y } else { C64::from(x.re * y.re) };
                let add = |sum: f32, term: f64| (f64::from(sum) + term) as f32;
                (double + term, C32::new(add(single.re, term.re), add(single.im, term.im)))
            })
        };
        Self { sums: iproduct!(0..M, 0..N).map(sum).collect(), a, b }
    }

    fn verify(&self, actual: &[T], precision: Precision) -> CheckResult {
        let (mut error, mut scalar_error, mut norm) = (0.0, 0.0, 0.0);
        for (index, (actual, &(exact, scalar))) in actual.iter().zip(&self.sums).enumerate() {
            let actual = actual.to_complex();
            if exact.is_finite() && actual.is_finite() {
                error += (actual - exact).norm_sqr();
                scalar_error += (C64::new(scalar.re.into(), scalar.im.into()) - exact).norm_sqr();
                norm += exact.norm_sqr();
                continue;
            }
            // Which component of a complex infinity is NaN depends on the order of its four products.
            let agrees = match T::DTYPE.is_complex() {
                true => actual.is_finite() == exact.is_finite(),
                false => actual == exact || (actual.is_nan() && exact.is_nan()),
            };
            if !agrees {
                return Err(format!("output {index} is {actual} instead of {exact}").into());
            }
        }
        let (error, scalar_error) = ((error / norm).sqrt(), (scalar_error / norm).sqrt());
        // A complex multiply-add rounds twice in each component, where the loop above rounds once.
        let roundings = if T::DTYPE.is_complex() { 2f64.sqrt() } else { 1.0 };
        let slack = if precision == Precision::Tf32 { TF32_ERROR } else { 0.0 };
        match error <= MAX_ERROR_RATIO * roundings * scalar_error + slack {
            true => Ok(()),
            false => {
                Err(format!("the error is {error:.2e}, and a loop's {scalar_error:.2e}").into())
            }
        }
    }
}
