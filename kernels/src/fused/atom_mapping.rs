//! Maps a stage's labels to the dimensions of an MMA atom.

use einsmith_ir::contraction::{A, B, C};
use einsmith_ir::fused_op::{FusedOp, Label};

use crate::atoms::mma::{MmaAtom, MmaKind};
use crate::codegen::builder::KernelBuilder;
use crate::target::Target;

/// The utilisation factor of a long output label, since an atom along it makes every tile large.
const LONG_LABEL_UTILIZATION: f64 = 0.7;

/// Reduction labels up to this extent are not tiled.
pub(super) const MAX_UNTILED_EXTENT: usize = 64;

/// The atom dimensions (M, N, K) that are the outer and inner ones of A, B and C.
pub(super) const OPERAND_DIMENSIONS: [[usize; 2]; 3] = [[0, 2], [1, 2], [0, 1]];

/// The MMA instruction that a fused kernel can use for its type.
#[derive(Clone, Copy)]
pub(super) struct MmaInstruction {
    pub mma_kind: MmaKind,
    pub atom: MmaAtom,
}

/// The mapping of a stage's labels to the dimensions of the atom.
#[derive(Clone, Copy)]
pub(super) struct AtomMapping {
    /// Whether the rows are the second source's.
    pub swapped: bool,
    /// The labels along M, N and K.
    pub labels: [Label; 3],
}

impl MmaInstruction {
    pub fn from_op(op: &FusedOp, target: &Target) -> Option<Self> {
        let mma_kind = MmaKind::find_native(op.dtype(), target)?;
        Some(Self { mma_kind, atom: mma_kind.get_atom(op.dtype(), target) })
    }

    pub fn get_shape(&self) -> [usize; 3] {
        [self.atom.m, self.atom.n, self.atom.k]
    }

    /// The mapping of stage `id` with the highest utilisation, if that is profitable.
    pub fn find_mapping(&self, op: &FusedOp, id: usize) -> Option<AtomMapping> {
        let [first, second] = op.values[id].sources[..] else { return None };
        let find_mapping = |swapped: bool| {
            let nodes = if swapped { [second, first, id] } else { [first, second, id] };
            let [rows, columns, k_extent] = [0, 1, 2].map(|dimension_index| {
                let matches_dimension = |&label: &Label| {
                    let matches_operand = |i: usize| {
                        op.values[nodes[i]].has_label(label)
                            == OPERAND_DIMENSIONS[i].contains(&dimension_index)
                    };
                    [A, B, C].into_iter().all(matches_operand) && supports_partial_tiles(op, label)
                };
                let labels = op.union_labels(&op.values[id].sources).filter(matches_dimension);
                let utilizations = labels.map(|label| {
                    (compute_utilization(op, label, self.get_shape()[dimension_index]), label)
                });
                utilizations.max_by(|x, y| x.0.total_cmp(&y.0))
            });
            let dimensions = [rows?, columns?, k_extent?];
            let utilization: f64 =
                dimensions.iter().map(|dimension_index| dimension_index.0).product();
            Some((
                utilization,
                AtomMapping {
                    swapped,
                    labels: dimensions.map(|dimension_index| dimension_index.1),
                },
            ))
        };
        let min_utilization = if self.mma_kind == MmaKind::Float16 { 0.1 } else { 0.3 };
        let atom_mappings = [false, true]
            .into_iter()
            .filter_map(find_mapping)
            .filter(|results| results.0 >= min_utilization);
        atom_mappings.max_by(|x, y| x.0.total_cmp(&y.0)).map(|results| results.1)
    }

    /// Declares the atom, for all stages.
    pub fn declare(&self, kernel: &mut KernelBuilder, op: &FusedOp, target: &Target) {
        self.mma_kind.declare_atom(kernel, self.atom, op.dtype(), target);
    }
}

/// The fraction of `atom_extent` that `label` fills. Ties go to a label that is innermost in an
/// input, since vectorised copies keep it innermost.
fn compute_utilization(op: &FusedOp, label: Label, atom_extent: usize) -> f64 {
    let extent = op.extents[label];
    let is_long = extent > MAX_UNTILED_EXTENT && op.values[op.output_id()].has_label(label);
    let is_innermost =
        op.values[..op.input_count].iter().any(|input| input.stride(label) == Some(1));
    let utilization = extent as f64 / extent.next_multiple_of(atom_extent) as f64;
    utilization
        * if is_long { LONG_LABEL_UTILIZATION } else { 1.0 }
        * if is_innermost { 1.0 } else { 0.98 }
}

/// A partial tile along a reduction label relies on loads to fill it with zeros.
pub(super) fn supports_partial_tiles(op: &FusedOp, label: Label) -> bool {
    op.values[..op.input_count].iter().all(|input| input.stride(label) != Some(0))
}
