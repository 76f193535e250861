//! The heuristic estimate that the planner requests many times per op. It ignores cache blocking.

use einsmith_ir::contraction::{A, B, C, Contraction, DimensionKind};

use crate::simd::Kernels;
use crate::simd::matrix::MATRIX_EXTENT;

pub(crate) const CYCLES_PER_SECOND: f64 = 3e9;

/// The time of one core.
pub(crate) fn estimate_cycles(contraction: &Contraction, kernels: &Kernels) -> f64 {
    let moved = contraction.bytes_moved();
    kernels.weights.heuristic.per_op
        + overlap_cycles(
            estimate_compute_cycles(contraction, kernels),
            moved * cycles_per_byte(moved, kernels),
            kernels,
        )
}

/// The cost of fetching or writing back a byte, in a working set of `bytes`.
pub(crate) fn cycles_per_byte(bytes: f64, kernels: &Kernels) -> f64 {
    let weights = &kernels.weights.heuristic;
    weights.memory_byte[usize::from(bytes >= weights.last_level_bytes)]
}

/// The time of computing and of moving data, which partly hide each other.
pub(crate) fn overlap_cycles(compute_cycles: f64, memory_cycles: f64, kernels: &Kernels) -> f64 {
    compute_cycles.max(memory_cycles)
        + kernels.weights.heuristic.unhidden * compute_cycles.min(memory_cycles)
}

/// The time of one core, if the operands are in its cache.
pub(crate) fn estimate_compute_cycles(contraction: &Contraction, kernels: &Kernels) -> f64 {
    let weights = &kernels.weights.heuristic;
    let lanes = kernels.lanes as f64;
    let bytes = contraction.dtype.bytes() as f64;
    let elements = [A, B, C].map(|operand| contraction.count_elements(operand) as f64);
    let segments = [A, B, C].map(|operand| find_inner_segment(contraction, operand));
    let components = if contraction.dtype.is_complex() { 2.0 } else { 1.0 };

    let extents =
        [DimensionKind::M, DimensionKind::N, DimensionKind::K].map(|kind| contraction.size(kind));
    let outer = if kernels.has_matrix_unit && extents.iter().all(|&extent| extent >= MATRIX_EXTENT)
    {
        weights.matrix_vector
    } else {
        weights.outer_vector
    };

    // For each class that could be vectorised, the operands that are not contiguous along it are
    // packed.
    let by_kind = DimensionKind::ALL.map(|kind| {
        let (per_vector, without_lanes) = match kind {
            DimensionKind::M => (outer, Some(B)),
            DimensionKind::N => (outer, Some(A)),
            DimensionKind::Batch => (weights.batch_vector, None),
            DimensionKind::K => (weights.dot_vector, Some(C)),
        };
        let size = contraction.size(kind) as f64;
        let vectors = contraction.volume() / size * (size / lanes).ceil();
        let access_cycles = [A, B, C].map(|operand| {
            let (along, len) = segments[operand];
            elements[operand]
                * match len {
                    _ if without_lanes == Some(operand) && operand == C => weights.lane_reduction,
                    _ if without_lanes == Some(operand) => {
                        weights.broadcast[0] + weights.broadcast[1] / len
                    }
                    _ if along == kind && len >= lanes => weights.in_place_segment / len,
                    4.0.. => weights.packed[0] * bytes + weights.packed[1] / len,
                    _ => weights.gathered[0] + weights.gathered[1] * bytes,
                }
        });
        vectors * per_vector * components + access_cycles.iter().sum::<f64>()
    });
    by_kind.into_iter().fold(f64::INFINITY, f64::min)
}

/// The class of an operand's contiguous axis, and how far axes of that class continue it.
fn find_inner_segment(contraction: &Contraction, operand: usize) -> (DimensionKind, f64) {
    let next =
        |len: usize| contraction.axes.iter().find(|axis| axis.strides[operand] == len as isize);
    let kind = next(1).map_or(DimensionKind::Batch, |axis| axis.kind());
    let mut len = 1;
    while let Some(axis) = next(len).filter(|axis| axis.kind() == kind) {
        len *= axis.extent;
    }
    (kind, len as f64)
}
