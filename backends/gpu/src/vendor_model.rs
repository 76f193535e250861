//! The cost model of a vendor library's GEMM. Its constants are in `LibraryCosts`.

use einsmith_core::DType;
use einsmith_kernels::{Architecture, Target};

use crate::blas::{Gemm, Matrix};

/// Loading the library is not profitable for ops that generated kernels run in less time than this.
pub(crate) const MIN_LIBRARY_SECONDS: f64 = 12e-6;

/// The host time to prepare a call for a new shape, and again for each copy.
pub(crate) const NEW_SHAPE_SECONDS: f64 = 15e-6;

/// For a new shape, the default algorithm of its type is preferred within this factor.
pub(crate) const NEW_SHAPE_MARGIN: f64 = 1.3;

/// A hundredth of the time in which the library loads its kernels for one type.
pub(crate) const RARE_CALL_GAIN_SECONDS: f64 = 1e-3;

/// A call without copies is preferred within this factor: the vendor has tuned it for the device.
pub(crate) const DIRECT_ADVANTAGE: f64 = 1.05;

/// The library's tile shapes for 32-bit accumulators.
const TILES: [(f64, f64); 5] = [(256., 128.), (128., 128.), (128., 64.), (64., 64.), (64., 32.)];

/// The split-K factors that the library may use without a batch.
const SPLITS: [f64; 5] = [1., 2., 4., 16., 128.];

/// `aligned` says that every column of every matrix starts and ends on a multiple of 16 bytes.
pub(crate) fn estimate_seconds(gemm: &Gemm, aligned: bool, target: &Target) -> f64 {
    let [m, n, k, batch] = [gemm.m, gemm.n, gemm.k, gemm.batch].map(f64::from);
    let has_tf32 = matches!(target.architecture, Architecture::Cuda(80..));
    let costs = target.costs.library;
    // Each tile extent in `TILES` is divided by `tile_divisor`.
    let ([peak, overhead_k], tile_divisor) = match gemm.dtype {
        DType::F16 | DType::Bf16 if aligned => (costs.float16, 1.),
        DType::F16 | DType::Bf16 => (costs.float16_unaligned, 1.),
        _ if gemm.allows_tf32 && has_tf32 && aligned => (costs.tf32, 1.),
        DType::F32 => (costs.float32, 1.),
        DType::C64 => (costs.complex64, 2.),
        _ if !target.has_fast_f64() => (costs.slow_float64, 2.),
        _ if aligned => (costs.float64, 2.),
        _ => (costs.float64_unaligned, 2.),
    };
    let flops = if gemm.dtype.is_complex() { 8. } else { 2. };
    let unit_rate = peak / flops / Target::H100.multiprocessors as f64;
    let splits = if gemm.batch == 1 { &SPLITS[..] } else { &SPLITS[..1] };

    let mut arithmetic = f64::INFINITY;
    for ((long, short), efficiency) in TILES.into_iter().zip(costs.tile_efficiencies) {
        let (long, short) = (long / tile_divisor, short / tile_divisor);
        let count =
            |rows: f64, columns: f64| divide_ceiling(m, rows) * divide_ceiling(n, columns) * batch;
        let tiles = count(long, short).min(count(short, long));
        for &split in splits {
            let waves = divide_ceiling(tiles * split, target.multiprocessors as f64);
            let tile = long * short * (k / split + overhead_k) / (unit_rate * efficiency);
            let second_pass = if split > 1. { costs.call_seconds } else { 0. };
            arithmetic = arithmetic.min(waves * tile + second_pass);
        }
    }

    let sizes = [m * k, k * n, m * n].into_iter().zip(gemm.matrices);
    let elements = sizes.map(|(size, x)| if x.batch_stride == 0 { size } else { size * batch });
    let splits_sectors = |x: &Matrix| !(x.leading as usize * gemm.dtype.bytes()).is_multiple_of(32);
    let streaming = match aligned && (m.min(n).min(k) >= 32. || gemm.dtype.bytes() == 2) {
        true if gemm.matrices.iter().any(splits_sectors) => costs.bandwidth_efficiencies[1],
        true => costs.bandwidth_efficiencies[0],
        false => costs.bandwidth_efficiencies[2],
    };
    let bytes = elements.sum::<f64>() * gemm.dtype.bytes() as f64;
    let memory = bytes / (costs.bytes_per_second * streaming);

    costs
        .host_seconds
        .max(costs.call_seconds + arithmetic.max(memory) + costs.unhidden * arithmetic.min(memory))
}

/// Ceiling division of integer values. On baseline x86-64, `ceil` is a function call.
fn divide_ceiling(len: f64, size: f64) -> f64 {
    (len as u64).div_ceil(size as u64) as f64
}

#[cfg(test)]
mod tests {
    use einsmith_ir::contraction::{Axis, Contraction, InputAttributes, OutputAttributes};

    use super::*;

    #[test]
    fn f64_estimates_are_comparable_with_generated_kernels_on_sm_89() {
        let architecture = Architecture::Cuda(89);
        let target = Target { architecture, shared_bytes: 99 << 10, ..Target::H100 };
        for dtype in [DType::F64, DType::C128] {
            let axes = [[1, 0, 1], [0, 2048, 2048], [2048, 1, 0]];
            let axes = axes.map(|strides| Axis { extent: 2048, strides });
            let gemm = Contraction::new(
                dtype,
                axes,
                InputAttributes::ALIGNED,
                Some(InputAttributes::ALIGNED),
                OutputAttributes::ALIGNED,
            );
            let vendor_seconds = crate::gemm_lowering::list_lowerings(&gemm, &target)[0].1;
            let ratio =
                vendor_seconds / einsmith_kernels::estimate_searched_seconds(&gemm, &target);
            assert!((0.5..2.0).contains(&ratio), "{dtype}: {ratio}");
        }
    }
}
