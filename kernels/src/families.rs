//! The names of kernel families.

use einsmith_ir::DType;

use crate::atoms::mma::MmaKind;
use crate::fused::lowering::{FUSED_FAMILY, FUSED_MATRIX_FAMILY};
use crate::target::Target;
use crate::templates::direct::DIRECT_FAMILY;
use crate::templates::transpose::TRANSPOSE_FAMILY;

/// The kernel families that support `dtype`.
pub fn list_families(dtype: DType, target: &Target) -> Vec<&'static str> {
    let multipliers = [Some(MmaKind::Scalar), MmaKind::find_for_dtype(dtype, target)];
    let tiled = multipliers.into_iter().flatten().map(MmaKind::family);
    let fuses_matrices = MmaKind::find_native(dtype, target).is_some();
    let all = [DIRECT_FAMILY, TRANSPOSE_FAMILY, FUSED_FAMILY].into_iter().chain(tiled);
    all.chain(fuses_matrices.then_some(FUSED_MATRIX_FAMILY)).collect()
}
