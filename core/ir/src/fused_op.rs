//! The loop IR: an iteration domain, the tensors that it reads, and the stages computed from them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::DType;
use crate::contraction::{
    A, Axis, B, C, Contraction, InputAttributes, OutputAttributes, compute_offset_range,
};
use crate::loop_nest::{Loop, LoopNest, Operand};
use crate::scalar::{OUTPUT, ScalarFunction};

/// An axis of the iteration domain: an index into [`FusedOp::extents`].
pub type Label = usize;

/// How a [`Value`] is produced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// It is read from memory.
    Input,
    /// It is the offset that its strides give. Its operand has no memory.
    Iota,
    /// The product of its one or two sources, summed over the labels that it does not have.
    Contract,
    /// A scalar function whose operand `i + 1` is source `i`, and whose operand 0 is the value itself.
    Map {
        /// What is computed at each point.
        function: Arc<ScalarFunction>,
        /// The labels over which the function's reductions run.
        reduction_labels: Range<Label>,
    },
}

/// An input, an intermediate or the output of a [`FusedOp`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    /// How it is produced.
    pub stage: Stage,
    /// The earlier values that its stage reads.
    pub sources: SmallVec<usize, 2>,
    /// The type that it is stored in, and thus rounded to.
    pub dtype: DType,
    /// Its index map: distinct labels of extent above 1, each with its stride, outermost first.
    pub axes: SmallVec<(Label, isize), 8>,
    /// How it is read.
    pub load: InputAttributes,
}

impl Value {
    /// A tensor in memory.
    pub fn new_input(
        dtype: DType,
        axes: SmallVec<(Label, isize), 8>,
        load: InputAttributes,
    ) -> Self {
        Self { stage: Stage::Input, sources: SmallVec::new(), dtype, axes, load }
    }

    /// The contraction of `sources`.
    pub fn new_contraction(
        dtype: DType,
        axes: SmallVec<(Label, isize), 8>,
        sources: &[usize],
    ) -> Self {
        Self {
            stage: Stage::Contract,
            sources: sources.into(),
            dtype,
            axes,
            load: InputAttributes::ALIGNED,
        }
    }

    /// Its labels, outermost first.
    pub fn labels(&self) -> impl DoubleEndedIterator<Item = Label> + Clone {
        self.axes.iter().map(|&(label, _)| label)
    }

    /// Its stride along `label`, if it has that label.
    pub fn stride(&self, label: Label) -> Option<isize> {
        self.axes.iter().find(|axis| axis.0 == label).map(|axis| axis.1)
    }

    /// Whether it has an axis for `label`.
    pub fn has_label(&self, label: Label) -> bool {
        self.stride(label).is_some()
    }
}

/// A computation that a backend may run as one kernel.
///
/// Its operands are the inputs, the output, and then the inputs of the epilogue. Intermediates are
/// never stored to an operand. Either every stage is a [`Stage::Contract`] whose result has one
/// reader, or there is one [`Stage::Map`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FusedOp {
    /// The iteration domain: the extent of each label.
    pub extents: Vec<usize>,
    /// The inputs, and then the result of each stage. The last is the output.
    pub values: Vec<Value>,
    /// How many of the values are inputs.
    pub input_count: usize,
    /// How the output is written.
    pub store: OutputAttributes,
    /// An elementwise op that updates each element of the dense output as it is stored.
    pub epilogue: Option<Arc<FusedOp>>,
}

impl FusedOp {
    /// The type of the first input, which is that of every input of a contraction.
    pub fn dtype(&self) -> DType {
        self.values[0].dtype
    }

    /// The values that a stage computes, in order.
    pub fn stage_ids(&self) -> Range<usize> {
        self.input_count..self.values.len()
    }

    /// The index of the output among the values.
    pub fn output_id(&self) -> usize {
        self.values.len() - 1
    }

    /// The output.
    pub fn output(&self) -> &Value {
        &self.values[self.output_id()]
    }

    /// Whether value `id` is neither an input nor the output.
    pub fn is_intermediate(&self, id: usize) -> bool {
        (self.input_count..self.output_id()).contains(&id)
    }

    /// Whether its stages are contractions.
    pub fn is_contraction(&self) -> bool {
        self.output().stage == Stage::Contract
    }

    /// The number of elements of value `id`.
    pub fn element_count(&self, id: usize) -> usize {
        self.values[id].labels().map(|label| self.extents[label]).product()
    }

    /// The size of value `id` when it is stored densely.
    pub fn byte_count(&self, id: usize) -> usize {
        self.element_count(id) * self.values[id].dtype.bytes()
    }

    /// The extent and the stride of each axis of value `id`.
    pub fn list_axes(&self, id: usize) -> impl Iterator<Item = (usize, isize)> + Clone {
        self.values[id].axes.iter().map(|&(label, stride)| (self.extents[label], stride))
    }

    /// The offsets that value `id` spans, in elements from its element zero.
    pub fn offset_range(&self, id: usize) -> Range<isize> {
        compute_offset_range(self.list_axes(id))
    }

    /// The distinct labels of one or two values.
    pub fn union_labels(&self, sources: &[usize]) -> impl Iterator<Item = Label> {
        let first = &self.values[sources[0]];
        let second = sources.get(1).into_iter().flat_map(|&id| self.values[id].labels());
        first.labels().chain(second.filter(|&label| !first.has_label(label)))
    }

    /// Gives value `id` a dense layout, with `order` outermost first.
    pub fn set_order(&mut self, id: usize, order: &[Label]) {
        let mut stride = 1;
        let axes = order.iter().rev().map(|&label| {
            let axis = (label, stride);
            stride *= self.extents[label] as isize;
            axis
        });
        self.values[id].axes = axes.collect();
        self.values[id].axes.reverse();
    }

    /// The same stages on any one tile with these `extents`, with intermediates of only that size.
    pub fn create_tile(&self, extents: &[usize]) -> Self {
        let alignment = self.dtype().bytes();
        let store = OutputAttributes { alignment, ..self.store };
        let mut tile = Self { extents: extents.into(), store, ..self.without_epilogue() };
        tile.values.iter_mut().for_each(|value| value.axes.retain(|axis| extents[axis.0] > 1));
        tile.values[..self.input_count]
            .iter_mut()
            .for_each(|input| input.load.alignment = alignment);
        for id in self.input_count..self.output_id() {
            tile.set_order(id, &tile.values[id].labels().collect::<SmallVec<Label, 32>>());
        }
        tile
    }

    /// The same stages with no epilogue.
    pub fn without_epilogue(&self) -> Self {
        Self { epilogue: None, ..self.clone() }
    }

    /// The matched form of the [`Stage::Contract`] that computes value `id`.
    pub fn contraction(&self, id: usize) -> Contraction {
        let result = &self.values[id];
        let a = &self.values[result.sources[0]];
        let b = result.sources.get(1).map(|&b| &self.values[b]);
        let axes = self.union_labels(&result.sources).map(|label| Axis {
            extent: self.extents[label],
            strides: [Some(a), b, Some(result)]
                .map(|v| v.and_then(|v| v.stride(label)).unwrap_or(0)),
        });
        let store = if self.is_intermediate(id) { self.store.for_temporary() } else { self.store };
        Contraction::new(a.dtype, axes, a.load, b.map(|b| b.load), store)
    }

    /// The matched form of each [`Stage::Contract`], in order.
    pub fn list_contractions(&self) -> impl Iterator<Item = Contraction> {
        self.stage_ids().filter(|_| self.is_contraction()).map(|id| self.contraction(id))
    }

    /// The matched form, if the only stage is a [`Stage::Contract`].
    pub fn match_contraction(&self) -> Option<Contraction> {
        let is_single = self.stage_ids().len() == 1 && self.is_contraction();
        is_single.then(|| self.contraction(self.output_id()))
    }

    /// The matched form, if the only stage is a [`Stage::Map`].
    pub fn match_loop_nest(&self) -> Option<LoopNest> {
        let output = self.output();
        let Stage::Map { function, reduction_labels } = &output.stage else { return None };
        let operands = || [output].into_iter().chain(&self.values[..self.input_count]);
        let create_loop = |label: Label| Loop {
            extent: self.extents[label],
            strides: operands().map(|value| value.stride(label).unwrap_or(0)).collect(),
        };
        let describe_operand = |value: &Value| Operand {
            dtype: (value.stage != Stage::Iota).then_some(value.dtype),
            alignment: value.load.alignment,
        };
        Some(LoopNest {
            function: function.clone(),
            operands: operands().map(describe_operand).collect(),
            parallel: (0..reduction_labels.start).map(create_loop).collect(),
            reduced: reduction_labels.clone().map(create_loop).collect(),
        })
    }

    /// The number of multiply-adds. A complex one counts once, and so does the addition of a sum.
    pub fn multiply_adds(&self) -> f64 {
        self.list_contractions().fold(0.0, |sum, contraction| sum + contraction.multiply_adds())
    }

    /// The minimum traffic to memory, in bytes. Intermediates do not contribute.
    pub fn bytes_moved(&self) -> f64 {
        let count_bytes = |op: &Self, id: usize| match op.values[id].stage {
            Stage::Iota => 0.0,
            _ => op.byte_count(id) as f64,
        };
        let count_input_bytes =
            |op: &Self| (0..op.input_count).map(|id| count_bytes(op, id)).sum::<f64>();
        if !self.is_contraction() {
            let output_passes = 1.0 + f64::from(self.store.accumulate);
            return count_input_bytes(self) + output_passes * count_bytes(self, self.output_id());
        }
        let intermediates = self.input_count..self.output_id();
        self.list_contractions().map(|contraction| contraction.bytes_moved()).sum::<f64>()
            - 2.0 * intermediates.map(|id| count_bytes(self, id)).sum::<f64>()
            + self.epilogue.as_deref().map_or(0.0, count_input_bytes)
    }

    /// An estimate of the host memory that this description occupies.
    pub fn host_bytes(&self) -> usize {
        let function_bytes = match &self.output().stage {
            Stage::Map { function, .. } => size_of_val(&function.nodes[..]),
            _ => 0,
        };
        size_of::<Self>()
            + size_of_val(&self.values[..])
            + size_of_val(&self.extents[..])
            + function_bytes
    }
}

/// Each axis of the normal form becomes a label, so equal contractions give equal ops.
impl From<&Contraction> for FusedOp {
    fn from(contraction: &Contraction) -> Self {
        let Contraction { dtype, ref axes, a, b, store } = *contraction;
        let collect_axes = |operand: usize| {
            // An axis that neither input strides along still needs a source that has its label.
            let has_axis = |(_, axis): &(Label, &Axis)| {
                axis.strides[operand] != 0 || (operand == A && axis.strides[B] == 0)
            };
            let labelled = axes.iter().enumerate().rev().filter(has_axis);
            labelled.map(|(label, axis)| (label, axis.strides[operand])).collect()
        };
        let mut values = Vec::with_capacity(3);
        values.push(Value::new_input(dtype, collect_axes(A), a));
        values.extend(b.map(|b| Value::new_input(dtype, collect_axes(B), b)));
        let (input_count, output_dtype) = (values.len(), contraction.output_dtype());
        values.push(Value::new_contraction(output_dtype, collect_axes(C), &[A, B][..input_count]));
        let extents = axes.iter().map(|axis| axis.extent).collect();
        Self { extents, values, input_count, store, epilogue: None }
    }
}

/// Each loop becomes a label, with the reduction loops last.
impl From<&LoopNest> for FusedOp {
    fn from(nest: &LoopNest) -> Self {
        let loops = || nest.parallel.iter().chain(&nest.reduced);
        let create_value = |operand: usize| {
            let Operand { dtype, alignment } = nest.operands[operand];
            let strides = loops().map(|along| along.strides[operand]).enumerate();
            let mut axes: SmallVec<_, _> = strides.filter(|axis| axis.1 != 0).collect();
            axes.reverse();
            let load = InputAttributes { alignment, conjugate: false };
            let stage = if dtype.is_some() { Stage::Input } else { Stage::Iota };
            Value { stage, ..Value::new_input(dtype.unwrap_or(DType::I64), axes, load) }
        };
        let extents = loops().map(|along| along.extent).collect_vec();
        let input_count = nest.operands.len() - 1;
        let reduction_labels = nest.parallel.len()..extents.len();
        let stage = Stage::Map { function: nest.function.clone(), reduction_labels };
        let output = Value { stage, sources: (0..input_count).collect(), ..create_value(OUTPUT) };
        let alignment = output.load.alignment;
        let store = OutputAttributes {
            alignment,
            accumulate: nest.function.reads_output(),
            ..OutputAttributes::ALIGNED
        };
        let values = (1..=input_count).map(create_value).chain([output]).collect();
        Self { extents, values, input_count, store, epilogue: None }
    }
}

impl fmt::Display for FusedOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.match_loop_nest() {
            Some(nest) => nest.fmt(f)?,
            None => self.list_contractions().format("; ").fmt(f)?,
        }
        self.epilogue.iter().try_for_each(|_| f.write_str(", with an epilogue"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matching_the_op_of_a_contraction_returns_that_contraction() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let b = rng.bool().then_some(InputAttributes::ALIGNED);
            let axes = (0..rng.usize(..6)).map(|index| {
                let mut strides = [A, B, C].map(|_| rng.isize(-1..=1) * 7isize.pow(index as u32));
                strides[B] *= isize::from(b.is_some());
                Axis { extent: rng.usize(2..6), strides }
            });
            let axes = axes.collect_vec().into_iter().unique_by(|axis| axis.strides);
            let expected = Contraction::new(
                DType::F32,
                axes,
                InputAttributes::ALIGNED,
                b,
                OutputAttributes::ALIGNED,
            );
            assert_eq!(FusedOp::from(&expected).match_contraction(), Some(expected));
        }
    }
}
