//! How far a sum of small integers may be from its exact value on a device.

use einsmith_core::{DType, Device, Element, Network};
use ndarray::{ArrayD, ArrayRefD, Dimension};

use crate::reference::Exact;
use crate::report::CheckResult;

/// The error of gfx11's WMMA as a fraction of the sum of the absolute products, with a margin.
const WMMA_RELATIVE_ERROR: f64 = 1.0 / 65536.0;

/// A missing or wrong term changes a sum by at least 1, which must still be detected.
const MAX_ABSOLUTE_ERROR: f64 = 0.25;

/// A bound on the error of each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    pub absolute: f64,
    /// A fraction of the expected value.
    pub relative: f64,
}

impl Tolerance {
    pub const EXACT: Self = Self { absolute: 0.0, relative: 0.0 };

    /// For sums whose absolute products add up to at most `magnitude`.
    ///
    /// They are exact, except for f16 and bf16 on gfx11. An error there can also change the final
    /// rounding, so one ULP is allowed.
    pub fn for_sums(device: &Device, dtype: DType, magnitude: f64) -> Self {
        Self::for_hardware(device.description(), dtype, magnitude)
    }

    fn for_hardware(description: &str, dtype: DType, magnitude: f64) -> Self {
        let relative = match dtype {
            _ if !description.contains(", gfx11") => return Self::EXACT,
            DType::F16 => 0.5f64.powi(10),
            DType::Bf16 => 0.5f64.powi(7),
            _ => return Self::EXACT,
        };
        Self { absolute: (magnitude * WMMA_RELATIVE_ERROR).min(MAX_ABSOLUTE_ERROR), relative }
    }

    pub fn accepts<T: Element>(self, actual: T, expected: T) -> bool {
        let error = (actual.to_complex() - expected.to_complex()).norm();
        let bound = self.absolute + self.relative * expected.to_complex().norm();
        actual == expected || error < bound
    }
}

/// An upper bound on the sum of the absolute products of one real output of `network`.
pub fn bound_magnitude(network: &Network, operands: &[ArrayD<Exact>]) -> f64 {
    let labels = network.sizes().iter().enumerate();
    let reduced = labels.filter(|(label, _)| !network.output().contains(label));
    let maxima =
        operands.iter().map(|x| x.fold(0, |max, value| value.re.0.unsigned_abs().max(max)));
    reduced.map(|(_, &extent)| extent as f64).chain(maxima.map(|max| max as f64)).product()
}

/// Fails, naming the first wrong element, unless the arrays are equal within `tolerance`.
pub fn compare_arrays<T: Element>(
    actual: &ArrayRefD<T>,
    expected: &ArrayRefD<T>,
    tolerance: Tolerance,
) -> CheckResult {
    if actual.shape() != expected.shape() {
        return Err(format!("the shape is {:?}, not {:?}", actual.shape(), expected.shape()).into());
    }
    if actual == expected {
        return Ok(());
    }
    let mut mismatches =
        actual.indexed_iter().zip(expected).filter(|&((_, &a), &e)| !tolerance.accepts(a, e));
    let Some(((index, actual), expected_value)) = mismatches.next() else { return Ok(()) };
    let (count, total, index) = (mismatches.count() + 1, expected.len(), index.slice());
    Err(format!(
        "{count} of {total} elements are wrong; {index:?} is {actual}, not {expected_value}"
    )
    .into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tolerance_accepts_rounding_errors_but_no_wrong_term() {
        for (description, dtype) in [("Mock, gfx942", DType::Bf16), ("Mock, gfx1151", DType::F32)] {
            assert_eq!(Tolerance::for_hardware(description, dtype, 1e6), Tolerance::EXACT);
        }
        let wmma = Tolerance::for_hardware("Mock, gfx1151", DType::Bf16, 1e6);
        assert!(wmma.accepts(1e-6f32, 0.0) && wmma.accepts(258f32, 256.0));
        assert!(!wmma.accepts(1f32, 0.0) && !wmma.accepts(f32::NAN, 0.0));
        assert!(
            !Tolerance::EXACT.accepts(1e-6f32, 0.0)
                && !Tolerance::EXACT.accepts(i64::MAX, i64::MAX - 1)
        );
    }
}
