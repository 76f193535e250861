//! Which outputs are compared with the reference, and their error bound.

use einsmith_core::internal::NetworkInternals;
use einsmith_core::{C64, DType, Element, Network, Result, Tensor};
use fastrand::Rng;
use itertools::Itertools;
use ndarray::s;

use crate::inputs::HostOperand;
use crate::reference::{Cost, StridedRange, contract};

/// The multiply-adds that a reference may take, unless the fewest samples need more.
const MAX_MULTIPLY_ADDS: f64 = 4e7;
/// A result of up to this many elements is downloaded in full, and checked in full if that is within `MAX_MULTIPLY_ADDS`.
const MAX_DOWNLOADED_ELEMENTS: usize = 1 << 17;
/// Samples are taken in tiles, which share the early ops of a path. These sizes are tried in order.
const TILE_SIZES: [usize; 3] = [64, 32, 16];
const MAX_TILES: usize = 4;

/// Some of a case's outputs, in double precision.
pub struct Expected {
    /// Each output's index in row-major order, and its value.
    samples: Vec<(usize, C64)>,
    /// The largest error that a correct result may have.
    pub bound: f64,
}

impl Expected {
    /// `path`, if there is one, is valid.
    pub fn new(
        network: &Network,
        path: Option<&[(usize, usize)]>,
        dtype: DType,
        operands: &[HostOperand],
    ) -> Result<Self> {
        let outputs: usize = network.output_shape().iter().product();
        if network.inputs().iter().flatten().any(|&label| network.sizes()[label] == 0) {
            let zeros = (0..outputs.min(MAX_DOWNLOADED_ELEMENTS)).map(|index| (index, C64::ZERO));
            return Ok(Self { samples: zeros.collect(), bound: 0.0 });
        }
        let path_for = |network: &Network| path.map_or_else(|| network.find_path(), <[_]>::to_vec);
        let mut path = path_for(network);
        let full = Cost::of(network, &path);
        let (mut counts, mut tile_count) = (network.sizes().to_vec(), 1);
        if outputs > MAX_DOWNLOADED_ELEMENTS
            || (full.multiply_adds > MAX_MULTIPLY_ADDS && outputs > TILE_SIZES[2])
        {
            for size in TILE_SIZES {
                shrink_counts(&mut counts, network.output(), size);
                let tile_network = Network::new(network.inputs(), network.output(), &counts)?;
                path = path_for(&tile_network);
                let max_tile_count =
                    MAX_MULTIPLY_ADDS / Cost::of(&tile_network, &path).multiply_adds;
                tile_count = (max_tile_count as usize).clamp(1, MAX_TILES);
                if max_tile_count >= 1.0 {
                    break;
                }
            }
        }
        let contract = if dtype.is_complex() { contract::<C64> } else { contract::<f64> };
        let mut rng = Rng::with_seed(1);
        let mut samples = Vec::new();
        for index in 0..tile_count {
            let sample_range =
                |(&count, &extent)| sample_strided_range(count, extent, index, &mut rng);
            let ranges = counts.iter().zip(network.sizes()).map(sample_range).collect_vec();
            let values = contract(network, &path, operands, &ranges);
            samples.extend(compute_output_indices(network, &ranges).into_iter().zip(values));
        }
        let bound = compute_error_bound(dtype, operands.len(), full.longest_sum, samples.len());
        Ok(Self { samples, bound })
    }

    /// `samples` of a product of two operands, whose sums have `terms` terms.
    pub fn of_product(samples: Vec<(usize, C64)>, dtype: DType, terms: usize) -> Self {
        Self { bound: compute_error_bound(dtype, 2, terms as f64, samples.len()), samples }
    }

    /// The relative error of the row-major `sign × result`, in the 2-norm over the samples.
    pub fn compute_error<T: Element>(&self, result: &Tensor<T>, sign: f64) -> Result<f64> {
        // Single elements of a flat view are copied without a kernel.
        let flat = result.reshape([result.len()])?;
        let full = (flat.len() <= MAX_DOWNLOADED_ELEMENTS).then(|| flat.to_vec()).transpose()?;
        let fetch = |index: usize| match &full {
            Some(full) => Ok(full[index]),
            None => flat.slice(s![index])?.item(),
        };
        // Dividing by the largest value keeps the squares in range.
        let max = self.samples.iter().map(|(_, value)| value.l1_norm());
        let max = max.fold(f64::MIN_POSITIVE, f64::max);
        let (mut difference, mut norm) = (0.0, 0.0);
        for &(index, expected) in &self.samples {
            difference += ((fetch(index)?.to_complex() * sign - expected) / max).norm_sqr();
            norm += (expected / max).norm_sqr();
        }
        Ok(if difference == 0.0 { 0.0 } else { f64::sqrt(difference / norm) })
    }
}

/// Halves the largest count among `labels` until their product is at most `size`.
fn shrink_counts(counts: &mut [usize], labels: &[usize], size: usize) {
    while labels.iter().map(|&label| counts[label]).product::<usize>() > size {
        let max = labels.iter().rev().max_by_key(|&&label| counts[label]);
        max.into_iter().for_each(|&label| counts[label] = counts[label].div_ceil(2));
    }
}

/// `count` indices below `extent`. The first tile ends at the last index, and the second starts at 0.
fn sample_strided_range(
    count: usize,
    extent: usize,
    tile_index: usize,
    rng: &mut Rng,
) -> StridedRange {
    let stride = if count > 1 { rng.usize(1..=(extent - 1) / (count - 1)) } else { 1 };
    let last_start = extent - 1 - (count - 1) * stride;
    let start =
        [last_start, 0].get(tile_index).copied().unwrap_or_else(|| rng.usize(..=last_start));
    StridedRange { start, stride, count }
}

/// The indices of the sampled outputs in the result, in the reference's order.
fn compute_output_indices(network: &Network, ranges: &[StridedRange]) -> Vec<usize> {
    network.output().iter().fold(vec![0], |outer, &label| {
        let (StridedRange { start, stride, count }, extent) =
            (ranges[label], network.sizes()[label]);
        let inner = |index: usize| (0..count).map(move |i| index * extent + start + i * stride);
        outer.into_iter().flat_map(inner).collect()
    })
}

/// The error allowed on normal data, which `docs/command.md` states.
///
/// Each op rounds its result once, and the roundings within a sum of K terms add up as √K. Later
/// ops can amplify them, so the ops' errors are added in full. The norm of very few samples may
/// be small by chance, so they get a larger bound.
fn compute_error_bound(dtype: DType, operands: usize, longest_sum: f64, samples: usize) -> f64 {
    if operands == 1 && longest_sum == 1.0 {
        return 0.0;
    }
    let op_error = get_unit_roundoff(dtype)
        + 2.0 * longest_sum.sqrt() * get_unit_roundoff(dtype.accumulator());
    let op_count = (operands - 1).max(1) as f64;
    f64::min(2.0 * op_count * op_error * (1.0 + 32.0 / (samples as f64).powi(2)), 0.5)
}

fn get_unit_roundoff(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        DType::F32 | DType::C64 => 2f64.powi(-24),
        DType::F64 | DType::C128 => 2f64.powi(-53),
        DType::I32 | DType::I64 => 0.0,
    }
}
