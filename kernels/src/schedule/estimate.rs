//! The heuristic level of the cost model.

use einsmith_ir::contraction::{A, B, C, Contraction, DimensionKind};

use crate::atoms::mma::estimate_mma_cycles;
use crate::cost::{
    compute_soft_maximum, convert_cycles_to_seconds, estimate_multiply_add,
    estimate_streaming_seconds,
};
use crate::target::Target;

/// A heuristic estimate of the best schedule's time, without a search.
pub fn estimate_contraction_seconds(contraction: &Contraction, target: &Target) -> f64 {
    let (dtype, costs) = (contraction.dtype, target.costs.heuristic);
    // An operand with a short innermost axis costs more, since its tiles have short segments.
    let scattered = |operand: usize| {
        let innermost = contraction.axes.iter().filter(|axis| axis.strides[operand] != 0);
        let innermost = innermost.min_by_key(|axis| axis.strides[operand].unsigned_abs());
        let segment_bytes = innermost.map_or(1.0, |axis| axis.extent as f64) * dtype.bytes() as f64;
        contraction.count_distinct_elements(operand) as f64
            * dtype.bytes() as f64
            * (costs.segment_overhead_bytes / segment_bytes).min(costs.max_segment_overhead)
    };
    let bytes = contraction.bytes_moved() + [A, B, C].map(scattered).iter().sum::<f64>();
    let has_matrix_shape = [DimensionKind::M, DimensionKind::N, DimensionKind::K]
        .iter()
        .all(|&c| contraction.size(c) >= 8);
    let cycles_per_multiply_add = match estimate_mma_cycles(dtype, target) {
        Some(cycles) if has_matrix_shape => cycles,
        _ => estimate_multiply_add(dtype.accumulator(), target).math_cycles / 32.0,
    };
    let cycles = costs.math_factor * cycles_per_multiply_add * contraction.volume();
    compute_soft_maximum([
        estimate_streaming_seconds(bytes, target),
        convert_cycles_to_seconds(cycles, target),
    ])
}
