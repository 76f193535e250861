//! From a path to its contraction tree: one `FusedOp` with a stage for each pair.

use einsmith_ir::contraction::OutputAttributes;
use einsmith_ir::fused_op::{FusedOp, Label, Value};
use einsmith_ir::layout::{Layout, element_count};
use einsmith_ir::network::Network;
use einsmith_ir::{Error, Result};
use itertools::Itertools;
use smallvec::SmallVec;

use crate::path::{check_path, convert_to_merges};
use crate::tensor_ref::TensorRef;

/// Below this many multiply-adds, a pair costs less than a stage that reduces one operand first.
const MIN_PRE_REDUCTION_VOLUME: f64 = 4096.0;

pub(crate) type Labels = SmallVec<Label, 8>;

struct TreeBuilder {
    tree: FusedOp,
    /// For each label, how many unread values have it, the output included.
    use_counts: Vec<usize>,
}

/// The tree of a valid path. No tensor is empty.
pub(crate) fn build_tree(
    network: &Network,
    pairs: &[(usize, usize)],
    inputs: &[&TensorRef],
    output: &TensorRef,
    store: OutputAttributes,
) -> Result<FusedOp> {
    let mut values = Vec::with_capacity(2 * inputs.len());
    values.extend(network.inputs.iter().zip(inputs).map(|(labels, input)| {
        Value::new_input(input.dtype, label_axes(labels, &input.layout), input.load)
    }));
    let output =
        Value::new_contraction(output.dtype, label_axes(&network.output, &output.layout), &[]);
    let (extents, input_count) = (network.sizes.clone(), inputs.len());
    add_stages(FusedOp { extents, values, input_count, store, epilogue: None }, output, pairs)
}

/// The same inputs and output as `tree` has, contracted in another order.
pub(crate) fn reorder_tree(tree: &FusedOp, pairs: &[(usize, usize)]) -> Result<FusedOp> {
    check_path(tree.input_count, pairs)?;
    let inputs = FusedOp { values: tree.values[..tree.input_count].into(), ..tree.clone() };
    add_stages(inputs, tree.output().clone(), pairs)
}

/// Completes a tree that has only its inputs.
fn add_stages(tree: FusedOp, mut output: Value, pairs: &[(usize, usize)]) -> Result<FusedOp> {
    let mut use_counts = vec![0; tree.extents.len()];
    tree.values
        .iter()
        .chain([&output])
        .flat_map(Value::labels)
        .for_each(|label| use_counts[label] += 1);
    // The number of a merge is not that of its value, because pre-reductions add values.
    let mut value_ids: SmallVec<usize, 8> = (0..tree.input_count).collect();
    let mut builder = TreeBuilder { tree, use_counts };
    output.sources = [0].into();
    for (index, (left, right)) in convert_to_merges(pairs).enumerate() {
        let sources = builder.add_pre_reductions([value_ids[left], value_ids[right]])?;
        if index + 1 < pairs.len() {
            value_ids.push(builder.add_intermediate(&sources)?);
        }
        output.sources = sources.into();
    }
    builder.tree.values.push(output);
    Ok(builder.tree)
}

impl TreeBuilder {
    /// Adds the contraction of `sources`, in the layout that a batched matrix product writes.
    fn add_intermediate(&mut self, sources: &[usize]) -> Result<usize> {
        let Self { tree, use_counts } = self;
        for &source in sources {
            tree.values[source].labels().for_each(|label| use_counts[label] -= 1);
        }
        let mut order: Labels =
            tree.union_labels(sources).filter(|&label| use_counts[label] > 0).collect();
        order.sort_by_key(|&label| !sources.iter().all(|&id| tree.values[id].has_label(label)));
        element_count(&order.iter().map(|&label| tree.extents[label]).collect_vec())
            .map_err(|cause| Error::Limit(format!("an intermediate is too large: {cause}")))?;
        order.iter().for_each(|&label| use_counts[label] += 1);
        tree.values.push(Value::new_contraction(tree.dtype(), SmallVec::new(), sources));
        tree.set_order(tree.output_id(), &order);
        Ok(tree.output_id())
    }

    /// Sums the labels that only one value has before `pair` is multiplied.
    fn add_pre_reductions(&mut self, mut pair: [usize; 2]) -> Result<[usize; 2]> {
        let volume: f64 =
            self.tree.union_labels(&pair).map(|label| self.tree.extents[label] as f64).product();
        for id in &mut pair {
            let has_unshared_label =
                self.tree.values[*id].labels().any(|label| self.use_counts[label] == 1);
            if has_unshared_label
                && volume > MIN_PRE_REDUCTION_VOLUME.max(self.tree.element_count(*id) as f64)
            {
                *id = self.add_intermediate(&[*id])?;
            }
        }
        Ok(pair)
    }
}

/// The index map of a tensor. A repeated label is a diagonal, whose stride is the sum of its axes'.
fn label_axes(labels: &[Label], layout: &Layout) -> SmallVec<(Label, isize), 8> {
    let mut axes = SmallVec::<(Label, isize), 8>::new();
    for (&label, (_, stride)) in labels.iter().zip(layout.axes()).filter(|(_, axis)| axis.0 > 1) {
        match axes.iter_mut().find(|axis| axis.0 == label) {
            Some(axis) => axis.1 += stride,
            None => axes.push((label, stride)),
        }
    }
    axes.sort_by_key(|axis| std::cmp::Reverse(axis.1.unsigned_abs()));
    axes
}
