//! Elementwise expressions and reductions, on shapes that cover each partitioning of their work.

use einsmith_core::{C64, DType, Device, Element, with_element};
use ndarray::{ArrayD, Dimension};
use rayon::prelude::*;

use crate::epilogues;
use crate::functions::TestFunction::{self, *};
use crate::layout::LayoutKind::{self, *};
use crate::layout::{TestLayout, describe_layouts};
use crate::reference::{element, exact, get_poison_value};
use crate::report::{CheckResult, Report};
use crate::selection::Selection;
use crate::tolerance::Tolerance;

/// A name, a function, the shapes of its operands, and the layouts of those and of the destination.
struct Case(&'static str, TestFunction, [&'static [usize]; 2], [LayoutKind; 3]);

#[rustfmt::skip]
const CASES: [Case; 25] = [
    Case("map_dense", Arithmetic, [&[70, 1000], &[70, 1000]], [Dense; 3]),
    Case("map_bias", Arithmetic, [&[3, 37, 48], &[48]], [Padded, Offset, Padded]),
    Case("map_transposed", Arithmetic, [&[136, 72], &[136, 72]], [Permuted, Dense, Dense]),
    Case("map_transposed_odd", Arithmetic, [&[523, 503], &[523, 503]], [Permuted, Dense, Padded]),
    Case("map_scattered", Arithmetic, [&[5, 7, 3, 11], &[7, 1, 11]], [Stepped, Reversed, Stepped]),
    Case("map_one", Arithmetic, [&[], &[]], [Offset; 3]),
    Case("map_comparisons", Comparisons, [&[9, 2504], &[9, 1]], [Dense, Dense, Padded]),
    Case("map_analytic", Analytic, [&[33, 40], &[33, 40]], [Dense; 3]),
    Case("map_real_functions", RealFunctions, [&[1031], &[1031]], [Dense, Reversed, Offset]),
    Case("map_activations", Activations, [&[64, 24], &[24]], [Dense; 3]),
    Case("sum_short_rows", Sum(&[1]), [&[1001, 3], &[3]], [Dense; 3]),
    Case("sum_rows", Sum(&[1]), [&[37, 1504], &[37, 1504]], [Padded, Dense, Stepped]),
    Case("sum_everything", Sum(&[0, 1]), [&[300, 504], &[504]], [Dense; 3]),
    Case("sum_columns", Sum(&[0]), [&[301, 1112], &[301, 1]], [Dense; 3]),
    Case("sum_few_columns", Sum(&[0]), [&[20_001, 3], &[3]], [Dense, Dense, Reversed]),
    Case("sum_scattered", Sum(&[0, 2]), [&[5, 7, 13, 9], &[13, 1]], [Stepped, Offset, Permuted]),
    Case("extremes_rows", Extremes(&[1, 2]), [&[19, 7, 12], &[]], [Offset, Dense, Dense]),
    Case("argmax_rows", ArgMax(&[1]), [&[21, 120], &[]], [Dense; 3]),
    Case("argmax_long", ArgMax(&[0]), [&[50_257], &[]], [Reversed, Dense, Dense]),
    Case("argmax_columns", ArgMax(&[0, 1]), [&[6, 15, 40], &[]], [Dense; 3]),
    Case("mean_and_norm", MeanAndNorm(&[1]), [&[13, 50, 24], &[24]], [Dense; 3]),
    Case("softmax_rows", Softmax(&[2]), [&[3, 9, 77], &[9, 77]], [Dense, Dense, Offset]),
    Case("softmax_long", Softmax(&[1]), [&[2, 70_000], &[]], [Dense; 3]),
    Case("layer_norm_rows", LayerNorm(&[1]), [&[5, 12_288], &[12_288]], [Dense; 3]),
    Case("layer_norm_columns", LayerNorm(&[0]), [&[100, 72], &[100, 1]], [Padded; 3]),
];

#[derive(Clone, Copy)]
enum Check {
    TestFunction(&'static Case),
    Epilogue(&'static epilogues::Case),
}

impl Check {
    fn all() -> impl Iterator<Item = Self> {
        CASES.iter().map(Self::TestFunction).chain(epilogues::CASES.iter().map(Self::Epilogue))
    }

    /// This check in each type that it supports, with its name.
    fn list_typed_checks(self) -> impl Iterator<Item = (String, (Self, DType))> + Clone {
        DType::ALL.into_iter().filter_map(move |dtype| {
            let name = match self {
                Self::TestFunction(case) => case.1.supports(dtype).then_some(case.0)?,
                Self::Epilogue(case) => case.0,
            };
            Some((format!("{name}/{dtype}"), (self, dtype)))
        })
    }
}

/// Runs each selected expression on `device`, in each type that it supports. Each is one check.
pub fn check_expressions(device: &Device, selection: &Selection) -> Report {
    run(device, selection, selection.select_cases(Check::all().flat_map(Check::list_typed_checks)))
}

/// Runs each expression in one type, for a slow device. Another `rotation` gives each another type.
pub fn check_sampled_expressions(device: &Device, rotation: usize) -> Report {
    let one = |(index, check): (usize, Check)| {
        check.list_typed_checks().cycle().nth(3 * index + rotation)
    };
    run(device, &Selection::default(), Check::all().enumerate().flat_map(one).collect())
}

fn run(device: &Device, selection: &Selection, selected: Vec<(String, (Check, DType))>) -> Report {
    let reports = selected.into_par_iter().with_max_len(1).map(|(name, (selected, dtype))| {
        Report::from_check(name, || with_element!(dtype, T => match selected {
            Check::TestFunction(case) => check::<T>(device, case, selection),
            Check::Epilogue(case) => epilogues::check::<T>(device, case, &mut selection.create_rng(case.0)),
        }))
    });
    reports.sum()
}

fn check<T: Element>(device: &Device, case: &Case, selection: &Selection) -> CheckResult {
    let &Case(name, function, shapes, layout_kinds) = case;
    let rng = &mut selection.create_rng(name);
    let mut generate = |shape: &[usize]| {
        let mut generate_component =
            || rng.i64(1..=function.get_max_value()) * if rng.bool() { 1 } else { -1 };
        ArrayD::from_shape_simple_fn(shape, || {
            element::<T>(exact(generate_component(), generate_component()))
        })
    };
    let values = shapes.map(&mut generate);
    let [x, y] = values.each_ref().map(|values| values.mapv(T::to_complex));
    let mut expected = function.compute_expected(&x, &y);

    // A strided destination is accumulated into. The others start as NaN, which must not be read.
    let (beta, mut old) =
        (if layout_kinds[2] == Dense { 0 } else { 2 }, generate(expected.shape()));
    expected.zip_mut_with(&old, |new, old| *new += old.to_complex() * beta as f64);
    old.mapv_inplace(|value| if beta == 0 { get_poison_value() } else { value });

    let mut operand = |i: usize| {
        TestLayout::new(shapes[i], layout_kinds[i], rng).create_operand(device, &values[i])
    };
    let operands = [operand(0)?, operand(1)?];
    let layout = TestLayout::new(expected.shape(), layout_kinds[2], rng);
    let mut destination = layout.create_destination(device, &old)?;
    let expression = function.build_expression(&operands[0], &operands[1]);
    destination.view_mut()?.accumulate(element(exact(beta, 0)), expression)?;

    let actual = destination.view()?.to_ndarray()?;
    let is_wrong = |&((_, &actual), &expected_value): &((_, &T), &C64)| {
        let error = (actual.to_complex() - expected_value).norm();
        actual != T::from_complex(expected_value)
            && (function.is_exact()
                || error.is_nan()
                || error > compute_tolerance(T::DTYPE, expected_value))
    };
    if let Some(((index, actual), expected_value)) =
        actual.indexed_iter().zip(&expected).find(is_wrong)
    {
        let (index, layouts) = (index.slice(), describe_layouts("operand", &operands));
        return Err(format!(
            "{index:?} is {actual}, not {expected_value}\n{function:?}\n{layouts}"
        )
        .into());
    }
    destination.verify(&actual, Tolerance::EXACT)
}

/// One rounding to `dtype`, and a few dozen in the type that values are computed in.
fn compute_tolerance(dtype: DType, value: C64) -> f64 {
    let epsilon = |dtype: DType| match dtype.real() {
        DType::Bf16 => 0.5f64.powi(8),
        DType::F16 => 0.5f64.powi(11),
        DType::F32 => f32::EPSILON.into(),
        // The reference adds its terms one by one.
        _ => 1000.0 * f64::EPSILON,
    };
    epsilon(dtype) * value.norm() + 16.0 * epsilon(dtype.accumulator()) * (value.norm() + 1.0)
}
