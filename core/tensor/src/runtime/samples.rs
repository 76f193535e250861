//! Synthetic operands, and the elements of the output by which the tuner checks a candidate.

use einsmith_ir::contraction::{A, Axis, B, C, Contraction, DimensionKind};
use einsmith_ir::program::OperandInfo;
use einsmith_ir::{C64, DType, Element, Precision, Scalar, with_element};

/// An operand repeats after this many elements. It is prime, so that it divides no stride.
pub(super) const PERIOD: usize = 1_048_573;

/// How many elements of the output are checked, unless their sums have more terms than this in all.
const MAX_SAMPLE_COUNT: usize = 32;
const MAX_SAMPLED_TERMS: usize = 1 << 22;

pub(super) const ALPHA: f64 = 2.0;
pub(super) const BETA: f64 = -1.0;

pub(super) struct Sample {
    /// Its offset in the output.
    pub offset: isize,
    pub previous: C64,
    pub expected: C64,
    pub tolerance: f64,
}

/// One period of an operand's elements.
pub(super) struct Pattern {
    dtype: DType,
    /// The offset of the first.
    start: isize,
    pub bytes: Vec<u8>,
}

impl Pattern {
    pub fn new(info: &OperandInfo, seed: u64) -> Self {
        let (dtype, range) = (info.dtype, info.offset_range());
        let mut rng = fastrand::Rng::with_seed(seed);
        // Full mantissas cause the power draw, and so the clock rate, of real data.
        let scale = if dtype.is_integer() { 4.0 } else { 1.0 };
        let mut generate_component = || (rng.f64() * 2.0 - 1.0) * scale;
        let mut bytes = Vec::new();
        for _ in 0..range.len().min(PERIOD) {
            bytes.extend(
                &encode(C64::new(generate_component(), generate_component()), dtype).0
                    [..dtype.bytes()],
            );
        }
        Self { dtype, start: range.start, bytes }
    }

    fn get_element(&self, offset: isize) -> C64 {
        let (size, mut scalar) = (self.dtype.bytes(), Scalar::ZERO);
        let index = offset.abs_diff(self.start) % PERIOD;
        scalar.0[..size].copy_from_slice(&self.bytes[index * size..][..size]);
        decode(scalar, self.dtype)
    }
}

/// The first sample is the last element, which is in a partial tile if any is.
fn select_coordinate(sample: usize, extent: usize, rng: &mut fastrand::Rng) -> usize {
    if sample == 0 { extent - 1 } else { rng.usize(..extent) }
}

/// Samples of an output with these axes, which expect nothing until [`set_expected_values`] is called.
pub(super) fn select_samples(axes: &[(usize, isize)], output: &Pattern) -> Vec<Sample> {
    let mut rng = fastrand::Rng::with_seed(0);
    let sample = |number| {
        let offsets = axes
            .iter()
            .map(|&(extent, stride)| stride * select_coordinate(number, extent, &mut rng) as isize);
        let offset = offsets.sum();
        Sample { offset, previous: output.get_element(offset), expected: C64::ZERO, tolerance: 0.0 }
    };
    (0..MAX_SAMPLE_COUNT).map(sample).collect()
}

/// Makes `samples` expect what another order of the same sums gave, to half of the type's digits.
pub(super) fn set_expected_values(
    samples: &mut [Sample],
    values: &[C64],
    dtype: DType,
    precision: Precision,
) {
    let dtype = if precision == Precision::Tf32 { DType::Bf16 } else { dtype };
    let largest = values.iter().map(|value| value.norm()).fold(0.0, f64::max);
    for (sample, &value) in samples.iter_mut().zip(values) {
        (sample.expected, sample.tolerance) = (value, largest * get_epsilon(dtype).sqrt());
    }
}

/// Samples of one contraction, summed on the host.
pub(super) fn evaluate_samples(contraction: &Contraction, patterns: &[Pattern]) -> Vec<Sample> {
    let (reduction_axes, parallel_axes): (Vec<Axis>, Vec<Axis>) =
        contraction.axes.iter().partition(|axis| axis.kind() == DimensionKind::K);
    let step = |offsets: [isize; 3], axis: &Axis, index: usize| {
        [A, B, C].map(|operand| offsets[operand] + axis.strides[operand] * index as isize)
    };
    let terms = contraction.size(DimensionKind::K);
    let mut rng = fastrand::Rng::with_seed(0);
    let sample = |number: usize| {
        let origin = parallel_axes.iter().fold([0; 3], |offsets, axis| {
            step(offsets, axis, select_coordinate(number, axis.extent, &mut rng))
        });
        let (mut sum, mut magnitude) = (C64::ZERO, 0.0);
        for term in 0..terms {
            let (offsets, _) =
                reduction_axes.iter().fold((origin, term), |(offsets, rest), axis| {
                    (step(offsets, axis, rest % axis.extent), rest / axis.extent)
                });
            let inputs = [(A, Some(contraction.a)), (B, contraction.b)];
            let factors = inputs.into_iter().filter_map(|(input, load)| {
                let load = load?;
                let value = patterns[input].get_element(offsets[input]);
                Some(if load.conjugate { value.conj() } else { value })
            });
            let product: C64 = factors.product();
            (sum, magnitude) = (sum + product, magnitude + product.l1_norm());
        }
        let (store, previous) =
            (contraction.store, patterns[patterns.len() - 1].get_element(origin[C]));
        let alpha = if store.scale { ALPHA } else { 1.0 };
        let beta = if store.accumulate { BETA } else { 0.0 };
        let magnitude = alpha * magnitude + (beta * previous).l1_norm();
        let (dtype, expected) = (contraction.output_dtype(), alpha * sum + beta * previous);
        // Rounding errors are proportional to the sum of the terms' magnitudes.
        let rounded =
            if store.precision == Precision::Tf32 { get_epsilon(DType::F16) } else { 0.0 };
        let tolerance = rounded * magnitude
            + 4.0 * get_epsilon(dtype) * expected.norm()
            + 16.0 * get_epsilon(dtype.accumulator()) * magnitude;
        Sample { offset: origin[C], previous, expected, tolerance }
    };
    (0..(MAX_SAMPLED_TERMS / terms).clamp(1, MAX_SAMPLE_COUNT)).map(sample).collect()
}

fn get_epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 2f64.powi(-10),
        DType::Bf16 => 2f64.powi(-7),
        DType::F32 | DType::C64 => f32::EPSILON.into(),
        DType::F64 | DType::C128 => f64::EPSILON,
        DType::I32 | DType::I64 => 0.0,
    }
}

pub(super) fn encode(value: C64, dtype: DType) -> Scalar {
    with_element!(dtype, T => Scalar::new(T::from_complex(value)))
}

pub(super) fn decode(value: Scalar, dtype: DType) -> C64 {
    with_element!(dtype, T => value.get::<T>().to_complex())
}
