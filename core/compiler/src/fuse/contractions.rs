//! Which order a contraction tree takes and which of its stages become one op, by estimated time.

use std::borrow::Cow;

use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::{FusedOp, Label, Value};
use einsmith_ir::network::Pairs;
use einsmith_ir::program::{BufferSlice, Instruction, Program, ScalarOperand};
use einsmith_ir::{Result, fail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::layout::{assign_layouts, refine_layouts};
use crate::path::find_low_traffic_paths;
use crate::tree::reorder_tree;

/// More stages would take long to compile, and save little more.
const MAX_FUSED_STAGES: usize = 12;

/// A fusion may be this much slower than its stages, and still be profitable with the next stage.
const MAX_SLOWDOWN: f64 = 1.5;

/// The speedup that another path must promise, since it takes more arithmetic.
const MIN_GAIN: f64 = 1.05;

/// The contraction tree of an einsum, to be partitioned into ops.
#[derive(Hash)]
pub struct FusionProblem<'a> {
    /// Every stage of the einsum.
    pub tree: &'a FusedOp,
    /// Whether the order of contraction must stay as it is.
    pub is_path_fixed: bool,
}

/// The solution of a [`FusionProblem`]. By default, each stage is an op.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FusionPlan {
    /// The order of contraction, if it is not the tree's.
    pub(crate) pairs: Option<Pairs>,
    /// The intermediates that are computed within the op that reads them, in ascending order.
    inlined: Vec<usize>,
    /// Intermediates with a new layout, each with its labels, outermost first.
    orders: Vec<(usize, Vec<Label>)>,
}

/// The duration of an op if it is below a limit, as in [`CostModel::estimate_seconds`].
type Estimator<'a> = &'a dyn Fn(&FusedOp, f64) -> Option<f64>;

/// One way to compute a value.
#[derive(Clone)]
struct Candidate {
    /// The values that its op computes too.
    inlined: Vec<usize>,
    /// The duration of the ops before its own.
    earlier_seconds: f64,
    total_seconds: f64,
}

impl FusionProblem<'_> {
    /// Searches for the plan that `model` expects to be fastest.
    pub fn search_plan(&self, model: &dyn CostModel) -> FusionPlan {
        let estimate = |op: &FusedOp, max_seconds| {
            model.estimate_seconds(op, Accuracy::Heuristic, max_seconds)
        };
        let (inlined, mut min_seconds) = select_inlined_values(self.tree, &estimate);
        let (mut plan, mut tree) =
            (FusionPlan { inlined, ..FusionPlan::default() }, Cow::Borrowed(self.tree));
        for pairs in if self.is_path_fixed { Vec::new() } else { find_low_traffic_paths(self.tree) }
        {
            let Ok(alternative) = self.reorder(&pairs, model) else { continue };
            let (inlined, seconds) = select_inlined_values(&alternative, &estimate);
            if seconds * MIN_GAIN < min_seconds {
                (plan.pairs, plan.inlined, min_seconds, tree) =
                    (Some(pairs), inlined, seconds, Cow::Owned(alternative));
            }
        }
        let is_fused = |id| {
            plan.is_inlined(id) || tree.values[id].sources.iter().any(|&id| plan.is_inlined(id))
        };
        let orders = refine_layouts(&tree, is_fused, model);
        FusionPlan { orders, ..plan }
    }

    /// For tests: a plan that fuses something, even at a loss, if `is_supported` accepts any fusion.
    pub fn force_plan(
        &self,
        model: &dyn CostModel,
        is_supported: &dyn Fn(&FusedOp) -> bool,
    ) -> FusionPlan {
        let plan = self.search_plan(model);
        if !plan.inlined.is_empty() {
            return plan;
        }
        let count_ops =
            |op: &FusedOp, _| (op.stage_ids().len() == 1 || is_supported(op)).then_some(1.0);
        FusionPlan {
            inlined: select_inlined_values(self.tree, &count_ops).0,
            ..FusionPlan::default()
        }
    }

    fn reorder(&self, pairs: &[(usize, usize)], model: &dyn CostModel) -> Result<FusedOp> {
        let mut tree = reorder_tree(self.tree, pairs)?;
        assign_layouts(&mut tree, model);
        Ok(tree)
    }

    /// Appends the ops of `plan` to `program`, given the buffers of the tree's inputs and output.
    pub(crate) fn append_instructions(
        &self,
        plan: &FusionPlan,
        model: &dyn CostModel,
        program: &mut Program,
        (mut buffers, output): (SmallVec<BufferSlice, 8>, BufferSlice),
        factors: [ScalarOperand; 2],
    ) -> Result<()> {
        let mut tree = match &plan.pairs {
            Some(pairs) => Cow::Owned(self.reorder(pairs, model)?),
            None => Cow::Borrowed(self.tree),
        };
        for (id, order) in &plan.orders {
            let is_permutation =
                || tree.values[*id].labels().sorted().eq(order.iter().copied().sorted());
            if !(tree.is_intermediate(*id) && is_permutation()) {
                fail!(Shape, "the fusion plan is for another contraction tree");
            }
            tree.to_mut().set_order(*id, order);
        }
        // Each input is read once, so all the others pass through the cache before its next read.
        let input_bytes =
            (0..tree.input_count).map(|id| tree.byte_count(id)).fold(0, usize::saturating_add);
        let reuse_distance_bytes = if self.tree.stage_ids().len() > 1 { input_bytes } else { 0 };
        let is_inlined = |id| tree.is_intermediate(id) && plan.is_inlined(id);
        for id in tree.stage_ids() {
            let is_materialised = tree.is_intermediate(id) && !is_inlined(id);
            buffers.push(if is_materialised {
                program.add_temporary(tree.byte_count(id))
            } else {
                output
            });
            let (op, sources) = match &tree.values[id].sources {
                _ if is_inlined(id) => continue,
                sources if sources.iter().any(|&source| is_inlined(source)) => {
                    extract_subtree(&tree, id, is_inlined)
                }
                sources => (FusedOp::from(&tree.contraction(id)), sources.clone()),
            };
            let operands = sources.into_iter().chain([id]).map(|id| buffers[id]);
            program.instructions.push(Instruction {
                reuse_distance_bytes,
                ..Instruction::new(op, operands, factors)
            });
        }
        Ok(())
    }
}

impl FusionPlan {
    fn is_inlined(&self, id: usize) -> bool {
        self.inlined.binary_search(&id).is_ok()
    }
}

/// The best [`FusionPlan::inlined`], by dynamic programming, and the duration of all its ops.
fn select_inlined_values(tree: &FusedOp, estimate: Estimator<'_>) -> (Vec<usize>, f64) {
    // For each value: as an op of its own, and in its best fusion. The faster comes first.
    let mut candidates: Vec<Vec<Candidate>> = vec![Vec::new(); tree.values.len()];
    for id in tree.stage_ids() {
        let computed = tree.values[id].sources.iter().filter(|&&source| source >= tree.input_count);
        let options = computed.map(|&source| {
            let inline =
                |each: &Candidate| ([&each.inlined[..], &[source]].concat(), each.earlier_seconds);
            let materialised = (Vec::new(), candidates[source][0].total_seconds);
            [materialised].into_iter().chain(candidates[source].iter().map(inline)).collect_vec()
        });
        let mut combinations = options.multi_cartesian_product().map(|sources| {
            let earlier_seconds = sources.iter().map(|source| source.1).sum::<f64>();
            (sources.into_iter().flat_map(|source| source.0).collect_vec(), earlier_seconds)
        });
        let (inlined, earlier_seconds) = combinations.next().unwrap_or_default();
        let seconds =
            estimate(&FusedOp::from(&tree.contraction(id)), f64::INFINITY).unwrap_or(f64::INFINITY);
        let unfused =
            Candidate { inlined, earlier_seconds, total_seconds: earlier_seconds + seconds };
        // A fused kernel stores its last tile in the type of its inputs.
        let can_fuse = tree.values[id].dtype == tree.dtype();
        let combinations = combinations.filter(|each| can_fuse && each.0.len() < MAX_FUSED_STAGES);
        let fused = combinations.filter_map(|(inlined, earlier_seconds)| {
            let (subtree, _) = extract_subtree(tree, id, |value| inlined.contains(&value));
            let seconds =
                estimate(&subtree, (unfused.total_seconds - earlier_seconds) * MAX_SLOWDOWN)?;
            Some(Candidate { inlined, earlier_seconds, total_seconds: earlier_seconds + seconds })
        });
        let by_duration =
            |x: &Candidate, y: &Candidate| x.total_seconds.total_cmp(&y.total_seconds);
        let fused = fused.min_by(by_duration);
        candidates[id] = [unfused].into_iter().chain(fused).sorted_by(by_duration).collect();
    }

    let mut is_inlined = vec![false; tree.values.len()];
    for id in tree.stage_ids().rev() {
        if !is_inlined[id] {
            candidates[id][0].inlined.iter().for_each(|&value| is_inlined[value] = true);
        }
    }
    let inlined = is_inlined.into_iter().positions(|is_inlined| is_inlined);
    (inlined.collect(), candidates[tree.output_id()][0].total_seconds)
}

/// The op that computes `root` and the inlined values below it, and the value that each input is.
///
/// Inputs are in the order of their first use. Labels are numbered and merged in a normal form, so
/// that equal computations compare equal.
fn extract_subtree(
    tree: &FusedOp,
    root: usize,
    is_inlined: impl Fn(usize) -> bool,
) -> (FusedOp, SmallVec<usize, 2>) {
    let (mut stages, mut pending) = (Vec::new(), vec![root]);
    while let Some(id) = pending.pop() {
        stages.push(id);
        pending.extend(tree.values[id].sources.iter().filter(|&&source| is_inlined(source)));
    }
    stages.reverse();
    let sources = stages.iter().flat_map(|&id| tree.values[id].sources.iter().copied());
    let inputs: SmallVec<usize, 2> = sources.filter(|&id| !is_inlined(id)).collect();
    let members = [&inputs[..], &stages].concat();

    let mut labels: Vec<Label> = Vec::new();
    let mut renumber = |label| {
        labels.iter().position(|&other| other == label).unwrap_or_else(|| {
            labels.push(label);
            labels.len() - 1
        })
    };
    let values = members.iter().enumerate().map(|(index, &id)| {
        let Value { axes, load, sources, dtype, .. } = &tree.values[id];
        let axes = axes.iter().map(|&(label, stride)| (renumber(label), stride)).collect();
        if index < inputs.len() {
            return Value::new_input(*dtype, axes, *load);
        }
        let sources =
            sources.iter().filter_map(|source| members.iter().position(|id| id == source));
        Value::new_contraction(*dtype, axes, &sources.collect_vec())
    });
    let values = values.collect();
    let extents = labels.iter().map(|&label| tree.extents[label]).collect();
    let store = if root == tree.output_id() { tree.store } else { tree.store.for_temporary() };
    let mut subtree = FusedOp { extents, values, input_count: inputs.len(), store, epilogue: None };
    merge_labels(&mut subtree);
    (subtree, inputs)
}

/// Merges labels that the same values have, and that are adjacent in each input and in the output.
/// The outer one is left with an extent of 1.
fn merge_labels(tree: &mut FusedOp) {
    let inputs = tree.values[..tree.input_count].iter();
    for (outer, inner) in inputs.flat_map(|input| input.labels().tuple_windows()).collect_vec() {
        let extent = tree.extents[inner] as isize;
        let can_merge =
            |(id, value): (usize, &Value)| match (value.stride(outer), value.stride(inner)) {
                (Some(outer), Some(inner)) => {
                    tree.is_intermediate(id) || inner.checked_mul(extent) == Some(outer)
                }
                (outer, inner) => outer == inner,
            };
        if tree.values.iter().enumerate().all(can_merge) {
            tree.extents[inner] *= std::mem::replace(&mut tree.extents[outer], 1);
            tree.values.iter_mut().for_each(|value| value.axes.retain(|axis| axis.0 != outer));
        }
    }
    for id in tree.input_count..tree.output_id() {
        tree.set_order(id, &tree.values[id].labels().collect_vec());
    }
}
