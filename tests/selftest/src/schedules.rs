//! Every schedule of a device, forced on contractions that span several tiles.

use std::sync::OnceLock;

use einsmith_core::testing::{DeviceTesting, PlanOptionsTesting, PlanTesting, TensorMutTesting};
use einsmith_core::{
    DType, Device, Element, Expr, Network, Plan, PlanOptions, Result, Tensor, einsum, with_element,
};
use itertools::{Itertools, iproduct};
use ndarray::ArrayD;
use rayon::prelude::*;

use crate::contractions::{TEMPLATES, Template};
use crate::layout::{Destination, TestLayout, describe_layouts};
use crate::reference::{Exact, contract_naively, element, exact, get_poison_value};
use crate::report::{CheckResult, Report};
use crate::selection::Selection;
use crate::tolerance::{Tolerance, bound_magnitude};

/// Runs each selected contraction on `device`: as `eval` first would, then on every schedule.
///
/// Each run is one check. Where all of a type's contractions are selected, it is a further check
/// that each of [`DeviceTesting::kernel_families`] ran.
pub fn check_schedules(device: &Device, selection: &Selection) -> Report {
    // The real types share one set of values and its expected result, and the complex types another.
    let problems = TEMPLATES.map(|_| [OnceLock::new(), OnceLock::new()]);
    let cases = iproduct!(TEMPLATES.iter().zip(&problems), DType::ALL);
    let selected = selection.select_cases(cases.map(|((template, problems), dtype)| {
        (format!("{}/{dtype}", template.name), (template, problems, dtype))
    }));
    let run = |(name, (template, problems, dtype)): &(
        String,
        (&Template<'static>, &[OnceLock<_>; 2], DType),
    )| {
        let complex = dtype.is_complex();
        let problem = problems[usize::from(complex)]
            .get_or_init(|| Problem::new(template, complex, selection));
        with_element!(dtype, T => match TestFixture::<T>::new(device, problem) {
            Ok(fixture) => fixture.run_all(name),
            Err(error) => Report::from_check(name.clone(), || Err(error.into())),
        })
    };
    let report: Report = selected.par_iter().with_max_len(1).map(run).sum();

    let counts = selected.iter().counts_by(|(_, (_, _, dtype))| *dtype);
    let complete = DType::ALL.into_iter().filter(|t| counts.get(t) == Some(&TEMPLATES.len()));
    add_coverage_checks(report, device, complete)
}

/// Adds a check for each kernel family in each of `dtypes`: that a schedule in `report` ran it.
pub(crate) fn add_coverage_checks(
    report: Report,
    device: &Device,
    dtypes: impl Iterator<Item = DType>,
) -> Report {
    let families = dtypes.flat_map(|dtype| iproduct!([dtype], device.kernel_families(dtype)));
    let coverage = families.map(|(dtype, family)| {
        Report::from_check(format!("family {family}/{dtype}"), || {
            match report.families.contains(&(dtype, family)) {
                true => Ok(()),
                false => Err("no schedule ran a kernel of this family".into()),
            }
        })
    });
    let coverage = coverage.sum();
    [report, coverage].into_iter().sum()
}

/// A template with its extents, values and expected result.
pub(crate) struct Problem<'a> {
    template: Template<'a>,
    operands: Vec<(TestLayout, ArrayD<Exact>)>,
    destination: TestLayout,
    alpha: Exact,
    beta: Exact,
    /// The initial values of the destination, if there is a beta.
    old: ArrayD<Exact>,
    expected: ArrayD<Exact>,
    /// A bound on the sum of the absolute products of each output.
    magnitude: f64,
}

impl<'a> Problem<'a> {
    pub fn new(template: &Template<'a>, complex: bool, selection: &Selection) -> Self {
        Self::from_values(template, complex, selection, &[-2, -1, 1, 2])
    }

    /// A problem in which each component of each element is one of `values`.
    pub fn from_values(
        template: &Template<'a>,
        complex: bool,
        selection: &Selection,
        values: &[i64],
    ) -> Self {
        let rng = &mut selection.create_rng(template.name);
        let shapes = template.generate_shapes(rng);
        let network = Network::parse(template.expr, &shapes).expect("templates are well formed");
        let layouts = shapes.iter().map(|shape| TestLayout::new(shape, template.operands, rng));
        let layouts = layouts.collect_vec();
        let destination = TestLayout::new(&network.output_shape(), template.destination, rng);

        // Sums of these are exact in f32, so a 16-bit result is the true one, rounded once.
        let number = |re, im| exact(re, if complex { im } else { 0 });
        let mut generate_component = || values[rng.usize(..values.len())];
        let mut generate = |shape| {
            ArrayD::from_shape_simple_fn(shape, || {
                number(generate_component(), generate_component())
            })
        };
        let values = shapes.into_iter().map(&mut generate).collect_vec();
        let old = generate(network.output_shape());

        let mut factors = values.clone();
        for &operand in template.conjugated {
            factors[operand].mapv_inplace(|value| value.conj());
        }
        let alpha = if template.has_alpha { number(-2, 1) } else { exact(1, 0) };
        let beta = if template.has_beta { number(3, -1) } else { exact(0, 0) };
        let mut expected = contract_naively(&network, &factors);
        expected.zip_mut_with(&old, |sum, &old| *sum = alpha * *sum + beta * old);
        let magnitude = alpha.re.0.abs() as f64 * bound_magnitude(&network, &values);
        let operands = layouts.into_iter().zip(values).collect();
        Self { template: *template, operands, destination, alpha, beta, old, expected, magnitude }
    }
}

/// A problem in one type, with its operands on a device.
pub(crate) struct TestFixture<'a, T: Element> {
    device: &'a Device,
    problem: &'a Problem<'a>,
    operands: Vec<Tensor<T>>,
    old: ArrayD<T>,
    expected: ArrayD<T>,
}

impl<'a, T: Element> TestFixture<'a, T> {
    pub fn new(device: &'a Device, problem: &'a Problem<'a>) -> Result<Self> {
        let Template { conjugated, has_beta, .. } = problem.template;
        let operands = problem.operands.iter().enumerate().map(|(index, (layout, values))| {
            let operand = layout.create_operand(device, &values.mapv(element::<T>))?;
            Ok(if conjugated.contains(&index) { operand.conj() } else { operand })
        });
        let operands = operands.collect::<Result<_>>()?;
        let old =
            problem.old.mapv(|value| if has_beta { element(value) } else { get_poison_value() });
        Ok(Self { device, problem, operands, old, expected: problem.expected.mapv(element) })
    }

    /// Checks what `eval` first runs.
    pub fn check_without_plan(&self, name: &str) -> Report {
        Report::from_check(format!("{name} without a plan"), || {
            self.check(self.build_expression())
                .map_err(|error| format!("{error}\n{}", self.describe_problem()).into())
        })
    }

    fn run_all(&self, name: &str) -> Report {
        let unplanned = self.check_without_plan(name);
        // Only a plan can tell how many schedules there are.
        let (first, count) = self.check_schedule(name, 0);
        let others = (1..count).into_par_iter().with_max_len(1);
        let others = others.map(|schedule| self.check_schedule(name, schedule).0).sum();
        [unplanned, first, others].into_iter().sum()
    }

    /// Checks one schedule, and returns the number of schedules too.
    pub fn check_schedule(&self, name: &str, schedule: usize) -> (Report, usize) {
        let (mut kernels, mut count) = (Vec::new(), 0);
        let mut report = Report::from_check(format!("{name} on schedule {schedule}"), || {
            let result = self.plan(schedule).map_err(Into::into).and_then(|plan| {
                (kernels, count) = (plan.kernels(), plan.schedules());
                self.check(plan.bind(&self.operands))
            });
            let lines = kernels.iter().map(|k| format!("\nkernel {}: {}", k.family, k.detail));
            let lines: String = lines.collect();
            result.map_err(|error| format!("{error}\n{}{lines}", self.describe_problem()).into())
        });
        report.families.extend(kernels.iter().map(|kernel| (T::DTYPE, kernel.family)));
        (report, count)
    }

    fn build_expression(&self) -> Expr<'_, T> {
        einsum(self.problem.template.expr, &self.operands)
    }

    fn create_destination(&self) -> Result<Destination<'a, T>> {
        self.problem.destination.create_destination(self.device, &self.old)
    }

    pub fn plan(&self, schedule: usize) -> Result<Plan<T>> {
        let value = self.build_expression().scale(element(self.problem.alpha));
        let options = PlanOptions::default().force_schedule(schedule);
        self.create_destination()?.view_mut()?.plan_accumulate(
            element(self.problem.beta),
            value,
            options,
        )
    }

    fn check(&self, value: Expr<'_, T>) -> CheckResult {
        let mut destination = self.create_destination()?;
        let value = value.scale(element(self.problem.alpha));
        destination.view_mut()?.accumulate(element(self.problem.beta), value)?;
        let tolerance = Tolerance::for_sums(self.device, T::DTYPE, self.problem.magnitude);
        destination.verify(&self.expected, tolerance)
    }

    /// The expression and the layouts of its tensors, for a failure's message.
    fn describe_problem(&self) -> String {
        let Problem { template, alpha, beta, .. } = self.problem;
        let Template { expr, operands, destination, conjugated, .. } = template;
        let (alpha, beta) = (element::<T>(*alpha), element::<T>(*beta));
        let result = self.create_destination().and_then(|destination| destination.view());
        format!(
            "{expr}, alpha {alpha}, beta {beta}, conjugated {conjugated:?}\n{}\n{}",
            describe_layouts(&format!("{operands:?} operand"), &self.operands),
            describe_layouts(&format!("{destination:?} destination"), result.ok().as_slice()),
        )
    }
}
