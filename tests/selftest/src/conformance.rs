//! Small cases with NumPy's results, run through each kind of view.

use einsmith_core::{DType, Device, Element, Error, Network, Result, Tensor, einsum, with_element};
use fastrand::Rng;
use ndarray::{ArrayD, Axis};
use rayon::prelude::*;
use serde::Deserialize;

use crate::layout::{LayoutKind, TestLayout, describe_layouts};
use crate::reference::{Exact, contract_naively, element, exact, get_poison_value};
use crate::report::{CheckResult, Report};
use crate::selection::Selection;
use crate::tolerance::{Tolerance, bound_magnitude, compare_arrays};

/// One einsum with its expected result, or one that must be rejected.
#[derive(Clone, Debug)]
pub struct Case {
    id: String,
    expr: String,
    shapes: Vec<Vec<usize>>,
    reference: Result<ExpectedResult, String>,
}

#[derive(Clone, Debug)]
struct ExpectedResult {
    dtype: DType,
    operands: Vec<ArrayD<Exact>>,
    expected: ArrayD<Exact>,
}

/// A line of a file of cases.
#[derive(Deserialize)]
struct Record {
    id: String,
    expr: String,
    shapes: Vec<Vec<usize>>,
    error: Option<String>,
    dtype: Option<String>,
    operands: Option<Vec<Vec<Number>>>,
    shape: Option<Vec<usize>>,
    expected: Option<Vec<Number>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a value is neither an integer nor a pair of integers")]
enum Number {
    Real(i64),
    Complex(i64, i64),
}

impl Case {
    fn parse(line: &str) -> CheckResult<Self> {
        let Record { id, expr, shapes, error, dtype, operands, shape, expected } =
            serde_json::from_str(line)?;
        let reference = match (error, dtype, operands, shape, expected) {
            (Some(error), ..) => Err(error),
            (None, Some(dtype), Some(operands), Some(shape), Some(expected))
                if operands.len() == shapes.len() =>
            {
                let operands =
                    shapes.iter().zip(&operands).map(|(shape, flat)| parse_array(shape, flat));
                let operands = operands.collect::<CheckResult<_>>()?;
                Ok(ExpectedResult {
                    dtype: dtype.parse()?,
                    operands,
                    expected: parse_array(&shape, &expected)?,
                })
            }
            _ => Err("a case needs error, or dtype, shape, expected and operands for each shape")?,
        };
        Ok(Self { id, expr, shapes, reference })
    }

    fn name(&self) -> String {
        format!("{}/{}", self.id, self.reference.as_ref().map_or("error", |a| a.dtype.name()))
    }
}

fn parse_array(shape: &[usize], flat: &[Number]) -> CheckResult<ArrayD<Exact>> {
    let values = flat.iter().map(|number| match *number {
        Number::Real(re) => exact(re, 0),
        Number::Complex(re, im) => exact(re, im),
    });
    ArrayD::from_shape_vec(shape, values.collect())
        .map_err(|_| format!("{} values do not fill shape {shape:?}", flat.len()).into())
}

/// Reads cases in JSON Lines, as `cases/gen_conformance.py` writes them.
pub fn parse_cases(text: &str) -> Result<Vec<Case>> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let parse = |(number, line): (usize, &str)| {
        Case::parse(line).map_err(|error| Error::File(format!("case on line {number}: {error}")))
    };
    lines.filter(|(_, line)| !line.trim().is_empty()).map(parse).collect()
}

/// The cases of `cases/einsum.jsonl`.
pub fn built_in_cases() -> Vec<Case> {
    parse_cases(include_str!("../cases/einsum.jsonl")).expect("the built-in cases parse")
}

/// The layouts on which a case runs.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Unstrided,
    /// The operands and the destination are views of this kind, and the destination holds NaN.
    Views(LayoutKind),
    /// One axis of each operand repeats its first slice.
    Broadcast,
}

const VARIANTS: [Variant; 7] = [
    Variant::Unstrided,
    Variant::Views(LayoutKind::Dense),
    Variant::Views(LayoutKind::Permuted),
    Variant::Views(LayoutKind::Offset),
    Variant::Views(LayoutKind::Reversed),
    Variant::Views(LayoutKind::Stepped),
    Variant::Broadcast,
];

/// Runs each selected case on `device`: dense, then through each kind of view. A case is one check.
pub fn check_conformance(device: &Device, cases: &[Case], selection: &Selection) -> Report {
    let check = |case: &Case| {
        match &case.reference {
        Err(error) => check_rejection(device, case, error),
        Ok(reference) => VARIANTS.into_iter().try_for_each(|variant| {
            let rng = &mut selection.create_rng(&case.id);
            with_element!(reference.dtype, T => check_variant::<T>(device, case, reference, variant, rng))
                .map_err(|error| format!("{:?} as {variant:?}: {error}", case.expr).into())
        }),
    }
    };
    let selected = selection.select_cases(cases.iter().map(|case| (case.name(), case)));
    selected.into_par_iter().map(|(name, case)| Report::from_check(name, || check(case))).sum()
}

fn check_rejection(device: &Device, case: &Case, error: &str) -> CheckResult {
    let zero = device.tensor_from_slice([], &[0f32])?;
    let operands = case.shapes.iter().map(|shape| zero.broadcast(shape));
    match einsum(&case.expr, &operands.collect::<Result<Vec<_>>>()?).eval() {
        Err(Error::Notation(_) | Error::Shape(_)) => Ok(()),
        other => {
            Err(format!("{:?} on {:?} has {error}, but gave {other:?}", case.expr, case.shapes))?
        }
    }
}

fn check_variant<T: Element>(
    device: &Device,
    case: &Case,
    reference: &ExpectedResult,
    variant: Variant,
    rng: &mut Rng,
) -> CheckResult {
    let mut expected = reference.expected.mapv(element::<T>);
    let values = reference.operands.iter().map(|operand| operand.mapv(element::<T>));
    let operands: Vec<Tensor<T>> = match variant {
        Variant::Unstrided => values.map(|values| device.tensor(&values)).collect::<Result<_>>()?,
        Variant::Views(layout_kind) => values
            .map(|values| {
                TestLayout::new(values.shape(), layout_kind, rng).create_operand(device, &values)
            })
            .collect::<Result<_>>()?,
        Variant::Broadcast => {
            let (operands, reference) = broadcast(device, case, reference, rng)?;
            expected = reference.mapv(element);
            operands
        }
    };
    let magnitude =
        bound_magnitude(&Network::parse(&case.expr, &case.shapes)?, &reference.operands);
    let tolerance = Tolerance::for_sums(device, T::DTYPE, magnitude);
    let mut run = || match variant {
        Variant::Views(layout_kind) => {
            let layout = TestLayout::new(expected.shape(), layout_kind, rng);
            let mut destination =
                layout.create_destination(device, &expected.mapv(|_| get_poison_value()))?;
            destination.view_mut()?.assign(einsum(&case.expr, &operands))?;
            destination.verify(&expected, tolerance)
        }
        _ => compare_arrays(
            &einsum(&case.expr, &operands).eval()?.to_ndarray()?,
            &expected,
            tolerance,
        ),
    };
    run().map_err(|error| format!("{error}\n{}", describe_layouts("operand", &operands)).into())
}

/// The operands with a zero stride each, and the naive expected result for them.
fn broadcast<T: Element>(
    device: &Device,
    case: &Case,
    reference: &ExpectedResult,
    rng: &mut Rng,
) -> CheckResult<(Vec<Tensor<T>>, ArrayD<Exact>)> {
    let (mut tensors, mut operands) = (Vec::new(), reference.operands.clone());
    for (index, operand) in operands.iter_mut().enumerate() {
        // The sums of a wide case are exact only if its later operands are unchanged.
        let may_change = index == 0 || !case.id.starts_with("wide-");
        let long_axes = (0..operand.ndim()).filter(|&axis| may_change && operand.shape()[axis] > 1);
        let mut stored = operand.clone();
        if let Some(axis) = rng.choice(long_axes.collect::<Vec<_>>()) {
            stored.collapse_axis(Axis(axis), 0);
        }
        operand.assign(&stored);
        tensors.push(device.tensor(&stored.mapv(element::<T>))?.broadcast(operand.shape())?);
    }
    Ok((tensors, contract_naively(&Network::parse(&case.expr, &case.shapes)?, &operands)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_matches_numpy() {
        let cases = built_in_cases();
        let valid_cases =
            cases.iter().filter_map(|case| Some((case, case.reference.as_ref().ok()?)));
        assert!(valid_cases.clone().count() > 400);
        for (case, reference) in valid_cases {
            let network = Network::parse(&case.expr, &case.shapes).unwrap();
            let result = contract_naively(&network, &reference.operands);
            with_element!(reference.dtype, T => {
                let [result, expected] = [&result, &reference.expected].map(|a| a.mapv(element::<T>));
                assert_eq!(result, expected, "{}", case.id);
            });
        }
    }

    #[test]
    fn a_malformed_case_is_named_by_its_line() {
        let short = r#"{"id":"a","expr":"i","shapes":[[2]],"dtype":"f32","operands":[[1]],
            "shape":[2],"expected":[1,2]}"#;
        let error = parse_cases(&format!("\n{}", short.replace('\n', ""))).unwrap_err();
        assert_eq!(error.to_string(), "case on line 2: 1 values do not fill shape [2]");
    }
}
