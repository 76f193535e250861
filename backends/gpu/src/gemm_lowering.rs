//! Lowers a contraction to one call of the vendor's GEMM, with copies of unsupported operands.

use einsmith_core::{DType, Precision};
use einsmith_ir::contraction::{
    A, Axis, B, C, Contraction, DimensionKind, InputAttributes, MAX_ALIGNMENT, OutputAttributes,
};
use einsmith_ir::workspace::WorkspaceAllocator;
use einsmith_kernels::{Buffer, Target};
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::blas::{Gemm, Matrix, Solution, Transform};
use crate::vendor_model;

/// The kernel family of a call to the vendor's GEMM.
pub(crate) const FAMILY: &str = "vendor GEMM";

/// The maximum number of candidate lowerings with copies.
const MAX_COPYING_LOWERINGS: usize = 2;

/// The minimum speedup over a generated kernel, if all three operands are copied to the workspace.
const MIN_FULL_COPY_SPEEDUP: f64 = 1.4;

/// The dimensions along the rows and the columns of A, B and C.
const MATRIX_DIMENSIONS: [[DimensionKind; 2]; 3] = [
    [DimensionKind::M, DimensionKind::K],
    [DimensionKind::K, DimensionKind::N],
    [DimensionKind::M, DimensionKind::N],
];

/// One mapping of a contraction to a GEMM call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GemmLowering {
    /// Which of A, B and C pass through a dense copy.
    pub copied: [bool; 3],
    /// The index of an M or N axis that serves as the batch, along which one input has stride zero.
    pub batch_axis: Option<usize>,
    pub solution: Option<Solution>,
}

/// A call of the library, in terms of a contraction's buffers.
#[derive(Clone, Debug)]
pub(crate) struct GemmCall {
    pub gemm: Gemm,
    pub solution: Option<Solution>,
    pub buffers: [Buffer; 3],
    /// Whether the run's alpha applies, and not one.
    pub scale: bool,
    /// Whether the run's beta applies, and not zero.
    pub accumulate: bool,
}

/// A lowering, applied to one contraction.
pub(crate) struct LoweredGemm {
    pub call: GemmCall,
    /// For each copied operand, the copy and its buffer.
    pub copies: [Option<(Contraction, Buffer)>; 3],
    pub workspace_bytes: usize,
    /// The modelled time of the call alone.
    pub call_seconds: f64,
}

impl LoweredGemm {
    /// The modelled time of the call and its copies.
    pub fn estimate_seconds(&self, target: &Target) -> f64 {
        let copies = self
            .copies
            .iter()
            .flatten()
            .map(|(copy, _)| einsmith_kernels::estimate_contraction_seconds(copy, target));
        self.call_seconds + copies.sum::<f64>()
    }
}

/// Axes that the library sees as one, innermost first.
type AxisGroup = SmallVec<Axis, 4>;

/// The extent of an axis group, and its stride in one operand.
type MatrixDimension = (usize, isize);

/// The best lowering without copies and the best few with them, each with its modelled time.
pub(crate) fn list_lowerings(
    contraction: &Contraction,
    target: &Target,
) -> Vec<(GemmLowering, f64)> {
    let is_profitable = |(_, lowered_gemm): &(GemmLowering, LoweredGemm)| {
        let is_in_workspace =
            |copy: &Option<(Contraction, Buffer)>| matches!(copy, Some((_, Buffer::Workspace(_))));
        !lowered_gemm.copies.iter().all(is_in_workspace)
            || MIN_FULL_COPY_SPEEDUP * lowered_gemm.estimate_seconds(target)
                < einsmith_kernels::estimate_searched_seconds(contraction, target)
    };
    let direct = select_lowering(contraction, [false; 3], target);
    rank_lowerings(target, direct, |copied| {
        select_lowering(contraction, copied, target).filter(is_profitable)
    })
}

/// The same for a new shape, with at most `max_copies` and without trying batch axes for them.
pub(crate) fn list_baseline_lowerings(
    contraction: &Contraction,
    max_copies: usize,
    target: &Target,
) -> Vec<(GemmLowering, f64)> {
    let direct = select_lowering(contraction, [false; 3], target);
    // A copy takes the host longer than it could save a short call.
    let is_short = direct.as_ref().is_some_and(|(_, lowered_gemm)| {
        lowered_gemm.call_seconds < 4.0 * vendor_model::NEW_SHAPE_SECONDS
    });
    rank_lowerings(target, direct, |copied| {
        let lowering = GemmLowering { copied, batch_axis: None, solution: None };
        if is_short || lowering.count_copies() > max_copies {
            return None;
        }
        Some((lowering, lowering.apply(contraction, target)?))
    })
}

fn rank_lowerings(
    target: &Target,
    direct: Option<(GemmLowering, LoweredGemm)>,
    copying: impl Fn([bool; 3]) -> Option<(GemmLowering, LoweredGemm)>,
) -> Vec<(GemmLowering, f64)> {
    let mut useful: Vec<(GemmLowering, f64, f64)> = Vec::new();
    let sets = (1..8).map(|mask| [A, B, C].map(|operand| mask >> operand & 1 == 1));
    for (lowering, lowered_gemm) in direct.into_iter().chain(sets.filter_map(copying)) {
        // An additional copy must make the call faster.
        let is_dominated = useful.iter().any(|(earlier, call_seconds, _)| {
            [A, B, C].iter().all(|&operand| lowering.copied[operand] || !earlier.copied[operand])
                && *call_seconds <= lowered_gemm.call_seconds * 1.1
        });
        if !is_dominated {
            useful.push((
                lowering,
                lowered_gemm.call_seconds,
                lowered_gemm.estimate_seconds(target),
            ));
        }
    }
    let lowerings = useful.into_iter().map(|(lowering, _, seconds)| (lowering, seconds));
    let (mut direct, copying): (Vec<_>, Vec<_>) =
        lowerings.partition(|(lowering, _)| lowering.is_direct());
    direct.extend(
        copying.into_iter().sorted_by(|a, b| a.1.total_cmp(&b.1)).take(MAX_COPYING_LOWERINGS),
    );
    direct
}

/// The fastest lowering that copies these operands.
pub(crate) fn select_lowering(
    contraction: &Contraction,
    copied: [bool; 3],
    target: &Target,
) -> Option<(GemmLowering, LoweredGemm)> {
    let spare_axes = contraction.axes.iter().positions(|axis| {
        matches!(axis.kind(), DimensionKind::M | DimensionKind::N)
            && contraction.axes_of(axis.kind()).count() > 1
    });
    let lowerings = [None].into_iter().chain(spare_axes.map(Some));
    let lowerings = lowerings.map(|batch_axis| GemmLowering { copied, batch_axis, solution: None });
    let arranged =
        lowerings.filter_map(|lowering| Some((lowering, lowering.apply(contraction, target)?)));
    arranged.min_by(|a, b| a.1.call_seconds.total_cmp(&b.1.call_seconds))
}

impl GemmLowering {
    pub fn count_copies(&self) -> usize {
        self.copied.iter().filter(|&&copied| copied).count()
    }

    pub fn is_direct(&self) -> bool {
        self.count_copies() == 0
    }

    /// The call and the copies, if the library can compute `contraction` this way.
    pub fn apply(&self, contraction: &Contraction, target: &Target) -> Option<LoweredGemm> {
        let Contraction { dtype, store, .. } = *contraction;
        let loads = [contraction.a, contraction.b?, InputAttributes::ALIGNED];
        // The copy would round the sum to 16 bits before the old output is added.
        let rounds_twice = self.copied[C] && store.accumulate && dtype != dtype.accumulator();
        let unfolds = [A, B].into_iter().any(|i| self.copied[i] && contraction.overlaps(i));
        if dtype.is_integer() || store.is_widened || rounds_twice || unfolds {
            return None;
        }
        let mut groups = self.group_axes(contraction)?;
        let is_matrix =
            |operand| groups.iter().all(|group| find_merged_stride(group, operand).is_some());
        if [A, B, C].into_iter().any(|operand| !self.copied[operand] && !is_matrix(operand)) {
            return None;
        }

        let extents = self.compute_extents(&groups, MAX_ALIGNMENT / dtype.bytes())?;
        let mut buffers = [A, B, C].map(Buffer::Operand);
        let (mut copies, mut workspace) = ([None, None, None], WorkspaceAllocator::default());
        let mut aliasable_bytes =
            if self.copied[C] { count_aliasable_bytes(contraction) } else { 0 };
        let inputs = if contraction.count_elements(B) > contraction.count_elements(A) {
            [B, A]
        } else {
            [A, B]
        };
        for operand in inputs.into_iter().chain([C]).filter(|&operand| self.copied[operand]) {
            let (copy, bytes) =
                build_packing_copy(contraction, &mut groups, extents, operand, loads[operand])?;
            if operand != C && bytes <= aliasable_bytes {
                (buffers[operand], aliasable_bytes) = (Buffer::Operand(C), 0);
                copies[operand] = Some((copy, buffers[operand]));
                continue;
            }
            buffers[operand] = Buffer::Workspace(workspace.allocate(bytes).ok()?.start);
            copies[operand] = Some((copy, buffers[operand]));
        }

        let describe = |operand: usize, transposed: bool| {
            let describe_dimension = |dimension: DimensionKind| {
                Some((
                    extents[dimension as usize],
                    find_merged_stride(&groups[dimension as usize], operand)?,
                ))
            };
            let [rows, columns] = MATRIX_DIMENSIONS[operand].map(describe_dimension);
            let (rows, columns) = if transposed { (columns?, rows?) } else { (rows?, columns?) };
            let (_, batch_stride) = describe_dimension(DimensionKind::Batch)?;
            describe_matrix(
                rows,
                columns,
                batch_stride,
                loads[operand].conjugate && !self.copied[operand],
            )
        };
        // The library's C is column-major. If C is row-major, it computes Cᵀ = Bᵀ × Aᵀ.
        let (order, matrices) = [[A, B, C], [B, A, C]].into_iter().find_map(|order| {
            let [a, b, c] = order.map(|operand| describe(operand, order[0] == B));
            Some((order, [a?, b?, c.filter(|c| c.transform == Transform::None)?]))
        })?;
        let [batch, m, n, k] = extents.map(|length| i32::try_from(length).ok());
        let (m, n) = if order[0] == A { (m?, n?) } else { (n?, m?) };
        let allows_tf32 =
            store.precision == Precision::Tf32 && matches!(dtype, DType::F32 | DType::C64);
        let gemm = Gemm { dtype, m, n, k: k?, batch: batch?, matrices, allows_tf32, is_new: false };

        let dimensions = [[m, gemm.k], [gemm.k, n], [m, n]];
        let aligned = izip!(order, matrices, dimensions).all(|(operand, matrix, dimensions)| {
            let height = dimensions[usize::from(matrix.transform != Transform::None)];
            let strides = [height as usize, matrix.leading as usize, matrix.batch_stride as usize];
            (self.copied[operand] || contraction.alignment(operand) == MAX_ALIGNMENT)
                && strides
                    .iter()
                    .all(|inner_stride| inner_stride.is_multiple_of(MAX_ALIGNMENT / dtype.bytes()))
        });
        let call = GemmCall {
            gemm,
            solution: self.solution,
            buffers: order.map(|operand| buffers[operand]),
            scale: store.scale,
            accumulate: store.accumulate && !self.copied[C],
        };
        let call_seconds = vendor_model::estimate_seconds(&gemm, aligned, target);
        Some(LoweredGemm { call, copies, workspace_bytes: workspace.peak_bytes(), call_seconds })
    }

    /// The extent of each group in the call. The library's fast kernels need multiples of `unit`,
    /// and padding rows or columns of C is harmless where only copies contain them.
    fn compute_extents(&self, groups: &[AxisGroup; 4], unit: usize) -> Option<[usize; 4]> {
        let mut extents = [0; 4];
        for (length, group) in extents.iter_mut().zip(groups) {
            *length =
                group.iter().try_fold(1usize, |product, axis| product.checked_mul(axis.extent))?;
        }
        for (dimension, input) in [(DimensionKind::M, A), (DimensionKind::N, B)] {
            let length = &mut extents[dimension as usize];
            if self.copied[input] && self.copied[C] && *length > unit {
                *length = length.checked_next_multiple_of(unit)?;
            }
        }
        Some(extents)
    }

    /// The axes of each dimension, in the order of an operand that stays in place, else of the
    /// largest.
    fn group_axes(&self, contraction: &Contraction) -> Option<[AxisGroup; 4]> {
        let mut groups: [AxisGroup; 4] = Default::default();
        for (index, axis) in contraction.axes.iter().enumerate() {
            let mut operands =
                [A, B, C].into_iter().filter(|&i| MATRIX_DIMENSIONS[i].contains(&axis.kind()));
            // A GEMM can neither repeat its result nor sum one input alone.
            if operands.any(|operand| axis.strides[operand] == 0) {
                return None;
            }
            let dimension =
                if self.batch_axis == Some(index) { DimensionKind::Batch } else { axis.kind() };
            groups[dimension as usize].push(*axis);
        }
        if self.batch_axis.is_some() && groups[DimensionKind::Batch as usize].len() != 1 {
            return None;
        }
        for group in groups.iter_mut().filter(|group| group.len() > 1) {
            let operands = [A, B, C].into_iter().filter(|&operand| group[0].strides[operand] != 0);
            let dominant_operand =
                operands.max_by_key(|&i| (!self.copied[i], contraction.count_elements(i)))?;
            group.sort_by_key(|axis| axis.strides[dominant_operand].unsigned_abs());
        }
        Some(groups)
    }
}

/// The bytes of the output that a copy of an input can alias until the result is written.
fn count_aliasable_bytes(contraction: &Contraction) -> usize {
    let elements = contraction.count_elements(C);
    let can_alias = contraction.store.can_alias(elements, contraction.compute_offset_range(C));
    if can_alias { elements * contraction.dtype.bytes() } else { 0 }
}

/// Gives `operand` dense strides in `groups`. Returns the copy between the two, and its size.
fn build_packing_copy(
    contraction: &Contraction,
    groups: &mut [AxisGroup; 4],
    extents: [usize; 4],
    operand: usize,
    load: InputAttributes,
) -> Option<(Contraction, usize)> {
    let Contraction { dtype, store, .. } = *contraction;
    let unit = MAX_ALIGNMENT / dtype.bytes();
    // Keeping the innermost dimension, where alignment allows, often avoids a transposing copy.
    let mut dimensions = MATRIX_DIMENSIONS[operand];
    dimensions.sort_by_key(|&dimension| {
        let strides =
            groups[dimension as usize].iter().map(|axis| axis.strides[operand].unsigned_abs());
        (!extents[dimension as usize].is_multiple_of(unit), strides.min().unwrap_or(usize::MAX))
    });
    let (mut axes, mut length) = (AxisGroup::new(), 1usize);
    for dimension in [dimensions[0], dimensions[1], DimensionKind::Batch] {
        let mut dense = isize::try_from(length).ok()?;
        for axis in groups[dimension as usize].iter_mut().filter(|axis| axis.strides[operand] != 0)
        {
            let original = std::mem::replace(&mut axis.strides[operand], dense);
            let strides = if operand == C { [dense, 0, original] } else { [original, 0, dense] };
            axes.push(Axis { extent: axis.extent, strides });
            dense = dense.checked_mul(isize::try_from(axis.extent).ok()?)?;
        }
        length = match dimension {
            DimensionKind::Batch => dense as usize,
            _ => length.checked_mul(extents[dimension as usize])?,
        };
        // The library's fast kernels need each column aligned, and run best on whole cache lines.
        length =
            length.checked_next_multiple_of(if length > 64 * unit { 8 * unit } else { unit })?;
    }
    let store = if operand == C {
        OutputAttributes { scale: false, ..store }
    } else {
        OutputAttributes::ALIGNED
    };
    Some((Contraction::new(dtype, axes, load, None, store), length.checked_mul(dtype.bytes())?))
}

/// The stride of `group` as one axis of `operand`, if its axes are contiguous there.
fn find_merged_stride(group: &[Axis], operand: usize) -> Option<isize> {
    let is_contiguous = group.iter().tuple_windows().all(|(inner, outer)| {
        inner.strides[operand].checked_mul(inner.extent as isize) == Some(outer.strides[operand])
    });
    let stride = group.first().map_or(0, |axis| axis.strides[operand]);
    is_contiguous.then_some(stride)
}

/// The BLAS description of a matrix, if there is one. BLAS conjugates only when it transposes.
fn describe_matrix(
    rows: MatrixDimension,
    columns: MatrixDimension,
    batch_stride: isize,
    conjugate: bool,
) -> Option<Matrix> {
    // The stride of a dimension of extent 1 is irrelevant, and columns must not overlap.
    let leading = |(height, inner_stride): MatrixDimension, (width, stride): MatrixDimension| {
        let leading = if width == 1 { height } else { usize::try_from(stride).ok()? };
        i32::try_from(leading)
            .ok()
            .filter(|_| (height == 1 || inner_stride == 1) && leading >= height)
    };
    let (transform, leading) = match (conjugate, leading(rows, columns)) {
        (false, Some(leading)) => (Transform::None, leading),
        (false, None) => (Transform::Transpose, leading(columns, rows)?),
        (true, _) => (Transform::Adjoint, leading(columns, rows)?),
    };
    (batch_stride >= 0).then_some(Matrix { transform, leading, batch_stride: batch_stride as i64 })
}

#[cfg(test)]
mod tests;
