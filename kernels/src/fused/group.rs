//! The labels and problems of the stages that are fused.

use std::sync::Arc;

use einsmith_ir::contraction::{A, Axis, B, C, Contraction, InputAttributes};
use einsmith_ir::fused_op::{FusedOp, Label};
use itertools::Itertools;
use smallvec::SmallVec;

use super::atom_mapping::{
    AtomMapping, MAX_UNTILED_EXTENT, MmaInstruction, supports_partial_tiles,
};
use crate::codegen::epilogue::Epilogue;
use crate::codegen::launch::Buffer;
use crate::problem::{PerAxis, Problem};
use crate::target::Target;

/// The stages to fuse, and the target.
pub(super) struct FusionGroup<'a> {
    pub op: &'a FusedOp,
    pub target: &'a Target,
    /// The MMA instruction, if any stage uses it, and the mapping of each stage.
    pub instructions: Option<MmaInstruction>,
    pub atom_mappings: Vec<Option<AtomMapping>>,
    /// What the tile along each label must be a multiple of.
    pub size_multiples: Vec<usize>,
    /// The labels that may be tiled or padded: the output's, then long or padded reduction labels.
    pub tiled_labels: Vec<Label>,
    /// Each input as the A of a problem whose C is the output, with the label of each axis. The
    /// tiled labels come first, so that all problems have the same predicate fields.
    pub sources: Vec<(Problem, PerAxis<Label>)>,
    /// The largest input, whose problem orders the grid and describes the store.
    pub dominant_input: usize,
    /// The same problem, with split-K.
    pub partial: Problem,
}

impl<'a> FusionGroup<'a> {
    /// Uses MMA instructions if `matrix`, and then returns `None` unless some stage can use them.
    pub fn new(op: &'a FusedOp, matrix: bool, target: &'a Target) -> Option<Self> {
        let instructions = MmaInstruction::from_op(op, target).filter(|_| matrix);
        let atom_mappings =
            op.stage_ids().map(|id| instructions?.find_mapping(op, id)).collect_vec();
        if matrix && atom_mappings.iter().all(Option::is_none) {
            return None;
        }
        let mut size_multiples = vec![1; op.extents.len()];
        for (mapping, instructions) in
            atom_mappings.iter().flatten().cartesian_product(instructions)
        {
            for (label, atom_extent) in mapping.labels.into_iter().zip(instructions.get_shape()) {
                size_multiples[label] = atom_extent.max(size_multiples[label]);
            }
        }
        let (inputs, output) = (&op.values[..op.input_count], &op.values[op.output_id()]);
        let is_tileable = |&label: &Label| {
            let extent = op.extents[label];
            (extent > MAX_UNTILED_EXTENT || !extent.is_multiple_of(size_multiples[label]))
                && !output.has_label(label)
                && supports_partial_tiles(op, label)
        };
        let tiled_labels =
            output.labels().chain((0..op.extents.len()).filter(is_tileable)).collect_vec();
        let mut buffers: SmallVec<_, _> = (0..op.input_count).map(Buffer::Operand).collect();
        buffers.insert(C, Buffer::Operand(op.input_count));
        let epilogue = Epilogue::from_op(op).map(Arc::new);
        let sources = inputs.iter().map(|input| {
            let strided = input.axes.iter().filter(|axis| axis.1 != 0).map(|axis| axis.0);
            let untiled = strided.filter(|label| !tiled_labels.contains(label));
            let labels: PerAxis<Label> = tiled_labels.iter().copied().chain(untiled).collect();
            let axes = labels.iter().map(|&label| Axis {
                extent: op.extents[label],
                strides: [input.stride(label), None, output.stride(label)].map(|s| s.unwrap_or(0)),
            });
            let (dtype, store, b) = (op.dtype(), op.store, Some(InputAttributes::ALIGNED));
            let contraction = Contraction { dtype, axes: axes.collect(), a: input.load, b, store };
            (
                Problem {
                    epilogue: epilogue.clone(),
                    ..Problem::from_parts(contraction, dtype, buffers.clone())
                },
                labels,
            )
        });
        let sources = sources.collect_vec();
        let bytes = sources.iter().map(|source| source.0.bytes[A]);
        let dominant_input = bytes.position_max_by(f64::total_cmp).unwrap_or(0);
        let partial = sources[dominant_input].0.to_split_k_partial();
        Some(Self {
            op,
            target,
            instructions,
            atom_mappings,
            size_multiples,
            tiled_labels,
            partial,
            sources,
            dominant_input,
        })
    }

    pub fn list_variants(op: &'a FusedOp, target: &'a Target) -> impl Iterator<Item = Self> {
        [false, true].into_iter().filter_map(|matrix| Self::new(op, matrix, target))
    }

    /// The MMA instruction and mapping of stage `id`, if it has them.
    pub fn get_atom_mapping(&self, id: usize) -> Option<(MmaInstruction, AtomMapping)> {
        self.instructions.zip(self.atom_mappings[id - self.op.input_count])
    }

    /// The nodes that are A and B of stage `id`.
    pub fn get_operands(&self, id: usize) -> (usize, Option<usize>) {
        match self.op.values[id].sources[..] {
            [a, b] if self.get_atom_mapping(id).is_some_and(|(_, mapping)| mapping.swapped) => {
                (b, Some(a))
            }
            ref sources => (sources[A], sources.get(B).copied()),
        }
    }

    /// The number of the output's labels.
    pub fn count_parallel_labels(&self) -> usize {
        self.op.values[self.op.output_id()].axes.len()
    }
}
