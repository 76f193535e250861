//! Convolutions with random settings and layouts, on every algorithm of a device.

use einsmith_core::testing::{PlanOptionsTesting, PlanTesting, TensorMutTesting};
use einsmith_core::{
    Convolution, DType, Device, Element, Expr, PlanOptions, Result, Tensor, with_element,
};
use fastrand::Rng;
use itertools::Itertools;
use ndarray::{ArrayD, Dimension};
use rayon::prelude::*;

use crate::layout::{LayoutKind, TestLayout, describe_layouts};
use crate::reference::{Exact, element, exact, get_poison_value};
use crate::report::{CheckResult, Report};
use crate::selection::Selection;
use crate::tolerance::Tolerance;

const CASES: usize = 240;

/// Each pass, with its two operands and its result among the input, the weights and the output.
const PASSES: [(&str, [usize; 3]); 3] =
    [("forward", [0, 1, 2]), ("input_gradient", [2, 1, 0]), ("weight_gradient", [0, 2, 1])];

/// Runs each selected convolution on `device`: as `eval` first would, then on every schedule.
///
/// A name is like `conv7/dense/forward/f32`. A vendor's library supports the dense cases. The others
/// have strided views, factors and conjugation.
pub fn check_convolutions(device: &Device, selection: &Selection) -> Report {
    let cases = (0..CASES).map(|index| {
        let (pass, dtype) = (index % PASSES.len(), DType::ALL[index % DType::ALL.len()]);
        let is_dense = (index / (PASSES.len() * DType::ALL.len())).is_multiple_of(2);
        let kind = if is_dense { "dense" } else { "views" };
        (format!("conv{index}/{kind}/{}/{dtype}", PASSES[pass].0), (pass, dtype, is_dense))
    });
    let run = |(name, (pass, dtype, is_dense)): &(String, (usize, DType, bool))| {
        let problem =
            Problem::new(*pass, dtype.is_complex(), *is_dense, &mut selection.create_rng(name));
        with_element!(dtype, T => problem.run_all::<T>(device, name))
    };
    selection.select_cases(cases).par_iter().with_max_len(1).map(run).sum()
}

struct Problem {
    settings: Convolution,
    pass: usize,
    /// The two operands, and the initial values of the destination.
    tensors: [(TestLayout, ArrayD<Exact>); 3],
    conjugates: bool,
    alpha: Exact,
    beta: Exact,
    expected: ArrayD<Exact>,
}

impl Problem {
    fn new(pass: usize, complex: bool, is_dense: bool, rng: &mut Rng) -> Self {
        let (rank, groups) = ([1, 2, 2, 3][rng.usize(..4)], [1, 1, 2, 3][rng.usize(..4)]);
        let [inputs, outputs] = [(); 2].map(|()| [1, 3, 8, 16][rng.usize(..4)]);
        let batch = rng.usize(1..=3);
        let mut shapes =
            [[batch, groups * inputs], [groups * outputs, inputs], [batch, groups * outputs]]
                .map(Vec::from);
        let mut generate_per_axis =
            |values: &[usize]| (0..rank).map(|_| values[rng.usize(..values.len())]).collect_vec();
        let [stride, padding, dilation] =
            [&[1, 1, 2, 3][..], &[0, 0, 1, 3], &[1, 1, 2, 3]].map(&mut generate_per_axis);
        for (axis, kernel) in generate_per_axis(&[1, 2, 3, 3, 6 - rank]).into_iter().enumerate() {
            let span = dilation[axis] * (kernel - 1) + 1;
            let input =
                span.saturating_sub(2 * padding[axis]).max(1) + rng.usize(..[60, 12, 4][rank - 1]);
            let output = (input + 2 * padding[axis] - span) / stride[axis] + 1;
            shapes.iter_mut().zip([input, kernel, output]).for_each(|(shape, n)| shape.push(n));
        }

        // Sums of these are exact in f32, so a 16-bit result is the true one, rounded once.
        let number = |re, im| exact(re, if complex { im } else { 0 });
        let mut generate_component = || [-2, -1, 1, 2][rng.usize(..4)];
        let values = shapes.map(|s| {
            ArrayD::from_shape_simple_fn(s, || number(generate_component(), generate_component()))
        });
        let (roles @ [first, second, result], conjugates) =
            (PASSES[pass].1, !is_dense && rng.bool());
        let mut sums = ArrayD::from_elem(values[result].shape(), exact(0, 0));
        for_each_term(&values, [&stride, &padding, &dilation], |indices| {
            let [a, b] = [first, second].map(|role| values[role][indices[role]]);
            sums[indices[result]] += if conjugates { a.conj() } else { a } * b;
        });
        // A strided input gradient is rounded before the old value is added.
        let has_factors = !is_dense && rng.bool() && sums.iter().all(|sum| sum.re.0.abs() <= 256);
        let [alpha, beta] =
            if has_factors { [number(-2, 1), number(3, -1)] } else { [exact(1, 0), exact(0, 0)] };
        sums.zip_mut_with(&values[result], |sum, &old| *sum = alpha * *sum + beta * old);

        let settings = Convolution::new().stride(stride).padding(padding).dilation(dilation);
        let (mut settings, mut order) = (settings.groups(groups), (0..rank + 2).collect_vec());
        if rng.bool() {
            settings = settings.channels_last();
            order[1..].rotate_left(1);
        }
        let tensors = roles.map(|role| {
            let layout_kinds = [
                LayoutKind::Dense,
                LayoutKind::Permuted,
                LayoutKind::Offset,
                LayoutKind::Reversed,
                LayoutKind::Stepped,
            ];
            let layout_kind = if is_dense {
                LayoutKind::Dense
            } else {
                layout_kinds[rng.usize(..layout_kinds.len())]
            };
            let values = values[role].clone().permuted_axes(&order[..]);
            (TestLayout::new(values.shape(), layout_kind, rng), values)
        });
        let expected = sums.permuted_axes(order);
        Self { settings, pass, tensors, conjugates, alpha, beta, expected }
    }

    fn run_all<T: Element>(&self, device: &Device, name: &str) -> Report {
        let force = |schedule: Option<usize>| {
            let (mut kernels, mut count) = (Vec::new(), 0);
            let variant = schedule.map_or("without a plan".into(), |i| format!("on schedule {i}"));
            let mut report = Report::from_check(format!("{name} {variant}"), || {
                let operands = self.create_operands::<T>(device)?;
                let result = self.check(&operands, schedule, &mut kernels, &mut count);
                let (settings, layouts) = (&self.settings, describe_layouts("operand", &operands));
                result.map_err(|error| {
                    format!("{error}\n{settings:?}\n{layouts}\n{kernels:?}").into()
                })
            });
            report.families.extend(kernels.into_iter().map(|family| (T::DTYPE, family)));
            (report, count)
        };
        // Only a plan can tell how many schedules there are.
        let (unplanned, (first, count)) = (force(None).0, force(Some(0)));
        let others = (1..count).into_par_iter().with_max_len(1).map(|i| force(Some(i)).0).sum();
        [unplanned, first, others].into_iter().sum()
    }

    fn create_operands<T: Element>(&self, device: &Device) -> Result<[Tensor<T>; 2]> {
        let [first, second] = [0, 1].map(|index| {
            let (layout, values) = &self.tensors[index];
            layout.create_operand(device, &values.mapv(element::<T>))
        });
        Ok([if self.conjugates { first?.conj() } else { first? }, second?])
    }

    fn build_expression<'a, T: Element>(&'a self, [a, b]: &'a [Tensor<T>; 2]) -> Expr<'a, T> {
        match self.pass {
            0 => self.settings.forward(a, b),
            1 => self.settings.input_gradient(a, b, self.expected.shape()),
            _ => self.settings.weight_gradient(a, b, self.expected.shape()),
        }
    }

    /// Records a plan's kernel `families` and its `count` of schedules, even if its result is wrong.
    fn check<T: Element>(
        &self,
        operands: &[Tensor<T>; 2],
        schedule: Option<usize>,
        families: &mut Vec<&'static str>,
        count: &mut usize,
    ) -> CheckResult {
        let (alpha, beta, (layout, old)) =
            (element(self.alpha), element(self.beta), &self.tensors[2]);
        let old = old.mapv(|value| {
            if self.beta == exact(0, 0) { get_poison_value() } else { element::<T>(value) }
        });
        let mut destination = layout.create_destination(operands[0].device(), &old)?;
        let (mut view, value) =
            (destination.view_mut()?, self.build_expression(operands).scale(alpha));
        if let Some(schedule) = schedule {
            let plan =
                view.plan_accumulate(beta, value, PlanOptions::default().force_schedule(schedule))?;
            families.extend(plan.kernels().iter().map(|kernel| kernel.family));
            *count = plan.schedules();
            view.accumulate(beta, plan.bind(operands).scale(alpha))?;
        } else {
            view.accumulate(beta, value)?;
        }
        // Each factor and alpha are at most 2, and a sum reads each element of an operand once.
        let magnitude = 8.0 * operands[0].len().min(operands[1].len()) as f64;
        let tolerance = Tolerance::for_sums(operands[0].device(), T::DTYPE, magnitude);
        destination.verify(&self.expected.mapv(element), tolerance)
    }
}

/// Calls `term` with the input, weight and output indices of each product.
fn for_each_term(
    [x, w, y]: &[ArrayD<Exact>; 3],
    [stride, padding, dilation]: [&[usize]; 3],
    mut term: impl FnMut([&[usize]; 3]),
) {
    let (inputs, groups) = (w.shape()[1], x.shape()[1] / w.shape()[1]);
    let taps = ndarray::indices(&w.shape()[2..]).into_iter().collect_vec();
    let (mut input, mut weight) = (vec![0; x.ndim()], vec![0; x.ndim()]);
    for output in ndarray::indices(y.shape()) {
        (input[0], weight[0]) = (output[0], output[1]);
        let group = output[1] / (w.shape()[0] / groups);
        for tap in &taps {
            let is_inside = (0..tap.ndim()).all(|i| {
                weight[2 + i] = tap[i];
                input[2 + i] =
                    (output[2 + i] * stride[i] + tap[i] * dilation[i]).wrapping_sub(padding[i]);
                input[2 + i] < x.shape()[2 + i]
            });
            for channel in (0..inputs).filter(|_| is_inside) {
                (input[1], weight[1]) = (group * inputs + channel, channel);
                term([&input, &weight, output.slice()]);
            }
        }
    }
}
