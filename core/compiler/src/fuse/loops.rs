//! Loop fusion: elementwise ops and reductions become `Map` stages.
//!
//! One op takes every reduction that runs along the same axes of the same shape. Any other
//! reduction is materialised in a temporary, and so is one that several ops read. Elementwise nodes
//! are recomputed by each reader, because a broadcast one may be far larger than any operand.

use std::collections::HashMap;
use std::iter::repeat_n;
use std::sync::Arc;

use einsmith_ir::contraction::{MAX_ALIGNMENT, OutputAttributes};
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::graph::{AxisSet, Function, Graph, Node, NodeId, Op};
use einsmith_ir::layout::{Layout, PerAxis};
use einsmith_ir::loop_nest::{Loop, LoopNest, Operand};
use einsmith_ir::program::{BufferSlice, Instruction, ScalarOperand};
use einsmith_ir::scalar::{self, Binary, Combiner, OUTPUT, ScalarFunction, ScalarOp};
use einsmith_ir::{DType, Scalar};
use smallvec::SmallVec;

use crate::arithmetic::{self, Nodes, Real, ReductionLoops, Value};
use crate::tensor_ref::TensorRef;

/// The deepest nest of reductions in one op. Each pass recomputes what the earlier ones did, so the
/// size of a kernel is quadratic in this.
const MAX_REDUCTION_DEPTH: usize = 4;

/// Axes of an [`IterationDomain`], with which a node's last axes are aligned.
type AxisMap = PerAxis<usize>;

/// The points that one op visits.
#[derive(Clone, Debug)]
pub(crate) struct IterationDomain {
    shape: PerAxis<usize>,
    reduction_axes: AxisSet,
    /// The axis of the domain that each axis of the result is.
    result_axes: AxisMap,
}

impl IterationDomain {
    fn new_elementwise(shape: &[usize]) -> Self {
        Self {
            shape: shape.into(),
            reduction_axes: AxisSet(0),
            result_axes: (0..shape.len()).collect(),
        }
    }

    /// The domain of the reduction `node` alone.
    fn new_reduction(graph: &Graph, node: &Node, reduction_axes: AxisSet) -> Self {
        let shape = graph.nodes[node.inputs[0]].shape.clone();
        let keeps_axes = node.shape.len() == shape.len();
        let result_axes =
            (0..shape.len()).filter(|&axis| keeps_axes || !reduction_axes.contains(axis));
        Self { result_axes: result_axes.collect(), shape, reduction_axes }
    }

    fn list_all_axes(&self) -> AxisMap {
        (0..self.shape.len()).collect()
    }

    /// Whether this is the domain of `reduction`, whose result a reader aligns with `axes`.
    fn can_fuse(&self, reduction: &Self, axes: &[usize]) -> bool {
        (&reduction.shape, reduction.reduction_axes) == (&self.shape, self.reduction_axes)
            && axes.ends_with(&reduction.result_axes)
    }

    fn list_reduction_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.len()).filter(|&axis| self.reduction_axes.contains(axis))
    }

    fn reduction_length(&self) -> usize {
        self.list_reduction_axes().map(|axis| self.shape[axis]).product()
    }
}

/// The partition of a graph's maps and reductions into ops.
pub(crate) struct LoopFusion {
    /// For each node that is the result of such an op, its domain.
    pub domains: Vec<Option<IterationDomain>>,
    /// For each node, the ops that read it, each as its result and the axes of the read.
    pub readers: Vec<SmallVec<(NodeId, AxisMap), 1>>,
}

impl LoopFusion {
    pub fn new(graph: &Graph) -> Self {
        let node_count = graph.nodes.len();
        let mut fusion =
            Self { domains: vec![None; node_count], readers: vec![SmallVec::new(); node_count] };
        let is_too_deep = find_deep_reductions(graph);
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            let is_output = id == graph.output_id();
            let needs_own_op = match node.op {
                Op::Parameter { .. } => continue,
                Op::Product { .. } => {
                    node.inputs
                        .iter()
                        .for_each(|&input| fusion.readers[input].push((id, AxisMap::new())));
                    continue;
                }
                Op::Reduce(_, axes) => {
                    let own = IterationDomain::new_reduction(graph, node, axes);
                    let readers = &fusion.readers[id];
                    let can_fuse = |(reader, axes): &(NodeId, AxisMap)| {
                        let domain = fusion.domains[*reader].as_ref();
                        *reader == readers[0].0
                            && domain.is_some_and(|domain| domain.can_fuse(&own, axes))
                    };
                    is_too_deep[id] || !readers.iter().all(can_fuse)
                }
                _ => fusion.readers[id].iter().any(|&(reader, _)| fusion.domains[reader].is_none()),
            };
            let mut evaluations = fusion.readers[id].clone();
            if is_output || needs_own_op {
                let domain = select_domain(graph, id, &is_too_deep);
                evaluations = [(id, domain.result_axes.clone())].into();
                fusion.domains[id] = Some(domain);
            }
            for (reader, mut axes) in evaluations {
                if let (Op::Reduce(..), Some(domain)) = (&node.op, &fusion.domains[reader]) {
                    axes = domain.list_all_axes();
                }
                for &input in &node.inputs {
                    insert_unique(&mut fusion.readers[input], (reader, axes.clone()));
                }
            }
        }
        fusion
    }
}

/// Whether each node is a reduction at [`MAX_REDUCTION_DEPTH`], above which the count restarts.
fn find_deep_reductions(graph: &Graph) -> Vec<bool> {
    let mut depths = Vec::<usize>::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let below =
            node.inputs.iter().map(|&input| depths[input] % MAX_REDUCTION_DEPTH).max().unwrap_or(0);
        depths.push(match node.op {
            Op::Product { .. } => 0,
            Op::Reduce(..) => below + 1,
            _ => below,
        });
    }
    depths.into_iter().map(|depth| depth == MAX_REDUCTION_DEPTH).collect()
}

/// The domain of the first reduction at or below `root` that `root` can share.
fn select_domain(graph: &Graph, root: NodeId, is_too_deep: &[bool]) -> IterationDomain {
    let (shape, mut pending) = (&graph.nodes[root].shape[..], vec![root]);
    while let Some(id) = pending.pop() {
        let node = &graph.nodes[id];
        match node.op {
            Op::Reduce(_, axes) if id == root || !is_too_deep[id] => {
                let own = IterationDomain::new_reduction(graph, node, axes);
                if node.shape == shape {
                    return own;
                }
                let broadcast = IterationDomain { result_axes: own.list_all_axes(), ..own.clone() };
                if own.shape == shape && broadcast.can_fuse(&own, &broadcast.result_axes) {
                    return broadcast;
                }
            }
            Op::Map(_) | Op::Gather => pending.extend(node.inputs.iter().rev()),
            _ => {}
        }
    }
    IterationDomain::new_elementwise(shape)
}

/// Returns the index of `item` in `list`, to which it is appended if it is new.
fn insert_unique<T: PartialEq, const N: usize>(list: &mut SmallVec<T, N>, item: T) -> usize {
    list.iter().position(|other| *other == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// The instruction that computes node `root` into `output`, unless `output` holds that already.
///
/// `tensors` has the location of each node that is materialised.
pub(crate) fn build_map_instruction(
    graph: &Graph,
    tensors: &[Option<TensorRef>],
    (root, domain): (NodeId, &IterationDomain),
    output: &TensorRef,
) -> Option<Instruction> {
    let nodes = Nodes::default();
    let mut builder = MapBuilder::new(&nodes, domain, output);
    let mut emitter =
        NodeEmitter { graph, tensors, builder: &mut builder, emitted: HashMap::new() };
    let value = emitter.emit_op(root, &domain.result_axes);
    builder.finish(value)
}

/// The instruction that rounds the accumulators in `source` to the 16-bit `output`, once.
pub(crate) fn build_narrowing_instruction(
    source: &TensorRef,
    output: &TensorRef,
    store: OutputAttributes,
    [alpha, beta]: [ScalarOperand; 2],
) -> Option<Instruction> {
    let (nodes, domain) =
        (Nodes::default(), IterationDomain::new_elementwise(&output.layout.shape));
    let mut builder = MapBuilder::new(&nodes, &domain, output);
    let mut value = builder.load_tensor(source, &domain.result_axes, None);
    if store.scale {
        let alpha = builder.read_scalar(alpha, source.dtype).into();
        value =
            arithmetic::apply(Function::Binary(Binary::Multiply), &[alpha, value], output.dtype);
    }
    if store.accumulate {
        let arguments =
            [value, builder.read_scalar(beta, source.dtype).into(), builder.load_output()];
        value = arithmetic::apply(Function::Accumulate, &arguments, output.dtype);
    }
    builder.finish(value)
}

/// Translates the nodes of a graph into scalar operations.
struct NodeEmitter<'a, 'n> {
    graph: &'a Graph,
    tensors: &'a [Option<TensorRef>],
    builder: &'a mut MapBuilder<'n>,
    emitted: HashMap<(NodeId, AxisMap), Value<'n>>,
}

impl<'n> NodeEmitter<'_, 'n> {
    /// The value of node `id`, whose axes are the last of the domain's `axes`.
    fn emit_value(&mut self, id: NodeId, axes: &[usize]) -> Value<'n> {
        if let Some(tensor) = &self.tensors[id] {
            return self.builder.load_tensor(tensor, axes, None);
        }
        let key = (id, AxisMap::from(axes));
        self.emitted.get(&key).copied().unwrap_or_else(|| {
            let value = self.emit_op(id, axes);
            self.emitted.insert(key, value);
            value
        })
    }

    fn emit_op(&mut self, id: NodeId, axes: &[usize]) -> Value<'n> {
        let (Node { op, inputs, dtype, .. }, tensors) = (&self.graph.nodes[id], self.tensors);
        let get_parameter = || tensors[inputs[0]].as_ref().expect("input 0 is a parameter");
        let mut emit_inputs = |axes: &[usize]| -> SmallVec<Value<'n>, 3> {
            inputs.iter().map(|&input| self.emit_value(input, axes)).collect()
        };
        match *op {
            Op::Iota => self.builder.read_offsets(&get_parameter().layout, axes).into(),
            Op::Gather => {
                let offset = self.emit_value(inputs[1], axes).re;
                self.builder.load_tensor(get_parameter(), axes, Some(offset))
            }
            Op::Scalar { index, is_complex } => {
                let mut read = |index| {
                    self.builder
                        .read_scalar(ScalarOperand::Argument(index), dtype.real().accumulator())
                };
                Value { re: read(index), im: is_complex.then(|| read(index + 1)) }
            }
            Op::Map(function) => {
                let mut arguments = emit_inputs(axes);
                arguments
                    .extend((function == Function::Accumulate).then(|| self.builder.load_output()));
                arithmetic::apply(function, &arguments, *dtype)
            }
            Op::Reduce(reduction, _) => {
                let rank = self.graph.nodes[inputs[0]].shape.len();
                let all_axes: AxisMap = (0..rank).collect();
                let arguments = inputs.iter().map(|&input| self.emit_value(input, &all_axes));
                let arguments: SmallVec<_, 2> = arguments.collect();
                arithmetic::reduce(reduction, &arguments, self.builder)
            }
            Op::Parameter { .. } | Op::Product { .. } => unreachable!("node {id} is materialised"),
        }
    }
}

/// Collects the operands, the scalars and the scalar function of one op.
struct MapBuilder<'n> {
    nodes: &'n Nodes,
    domain: &'n IterationDomain,
    output_dtype: DType,
    /// Each with its stride along each axis of the domain. The output is the first.
    operands: SmallVec<(BufferSlice, Operand, PerAxis<isize>), 4>,
    scalars: SmallVec<ScalarOperand, 4>,
}

impl<'n> MapBuilder<'n> {
    fn new(nodes: &'n Nodes, domain: &'n IterationDomain, output: &TensorRef) -> Self {
        let (operands, scalars) = (SmallVec::new(), SmallVec::new());
        let mut builder = Self { nodes, domain, output_dtype: output.dtype, operands, scalars };
        builder.add_tensor(output, &domain.result_axes);
        builder
    }

    fn add_tensor(&mut self, tensor: &TensorRef, axes: &[usize]) -> usize {
        let operand = Operand { dtype: Some(tensor.dtype), alignment: tensor.load.alignment };
        self.add_operand(tensor.buffer, operand, &tensor.layout, axes)
    }

    fn add_operand(
        &mut self,
        buffer: BufferSlice,
        operand: Operand,
        layout: &Layout,
        axes: &[usize],
    ) -> usize {
        let mut strides = PerAxis::from_iter(repeat_n(0, self.domain.shape.len()));
        for ((extent, stride), &axis) in layout.axes().rev().zip(axes.iter().rev()) {
            strides[axis] = if extent == 1 { 0 } else { stride };
        }
        insert_unique(&mut self.operands, (buffer, operand, strides))
    }

    /// The element of `tensor` at the current point, or `offset` elements after it.
    fn load_tensor(
        &mut self,
        tensor: &TensorRef,
        axes: &[usize],
        offset: Option<Real<'n>>,
    ) -> Value<'n> {
        let operand = self.add_tensor(tensor, axes);
        let Value { re, im } = self.load_operand(operand, tensor.dtype, offset);
        Value { re, im: im.map(|im| if tensor.load.conjugate { -im } else { im }) }
    }

    fn load_output(&self) -> Value<'n> {
        self.load_operand(OUTPUT, self.output_dtype, None)
    }

    fn load_operand(&self, operand: usize, dtype: DType, offset: Option<Real<'n>>) -> Value<'n> {
        let source = if offset.is_some() { ScalarOp::Gather } else { ScalarOp::Load };
        let load = |component| {
            self.nodes.add(
                dtype.real().accumulator(),
                source(operand, component),
                offset.as_slice(),
            )
        };
        Value { re: load(0), im: dtype.is_complex().then(|| load(1)) }
    }

    /// The offset of the current point in `layout`.
    fn read_offsets(&mut self, layout: &Layout, axes: &[usize]) -> Real<'n> {
        let no_memory = Operand { dtype: None, alignment: MAX_ALIGNMENT };
        let operand = self.add_operand(BufferSlice::Zero, no_memory, layout, axes);
        self.nodes.add(DType::I64, ScalarOp::Iota(operand), &[])
    }

    fn read_scalar(&mut self, scalar: ScalarOperand, dtype: DType) -> Real<'n> {
        self.nodes.add(dtype, ScalarOp::Scalar(insert_unique(&mut self.scalars, scalar)), &[])
    }

    /// The instruction that stores `value`, unless that is the output's previous value.
    fn finish(self, value: Value<'n>) -> Option<Instruction> {
        let imaginary = self.output_dtype.is_complex().then(|| value.imaginary().id);
        let results = [value.re.id].into_iter().chain(imaginary).collect();
        let mut function =
            ScalarFunction { nodes: self.nodes.0.take(), results, scalars: self.scalars.len() };
        remove_dead_nodes(&mut function);
        let mut results = function.results.iter().enumerate();
        if results
            .all(|(component, &id)| function.nodes[id].op == ScalarOp::Load(OUTPUT, component))
        {
            return None;
        }
        let has_reductions = function.count_reduction_passes() > 0;
        let operands = self.operands.iter().map(|(_, operand, _)| *operand).collect();
        let mut nest = LoopNest {
            function: Arc::new(function),
            operands,
            parallel: Vec::new(),
            reduced: Vec::new(),
        };
        for (axis, &extent) in self.domain.shape.iter().enumerate().filter(|axis| *axis.1 > 1) {
            let strides = self.operands.iter().map(|(.., strides)| strides[axis]).collect();
            let along = Loop { extent, strides };
            if has_reductions && self.domain.reduction_axes.contains(axis) {
                nest.reduced.push(along);
            } else if along.strides[OUTPUT] != 0 {
                nest.parallel.push(along);
            }
        }
        nest.normalise();
        let (output, inputs) = self.operands.split_first()?;
        let buffers = inputs.iter().chain([output]).map(|operand| operand.0);
        let instruction =
            Instruction::new(FusedOp::from(&nest), buffers, ScalarOperand::UNUSED_FACTORS);
        Some(Instruction { scalars: self.scalars.into_vec(), ..instruction })
    }
}

impl<'n> ReductionLoops<'n> for MapBuilder<'n> {
    fn reduce(&mut self, value: Real<'n>, combiner: Combiner) -> Real<'n> {
        match self.domain.reduction_length() {
            0 => value.literal(0.0),
            1 => value.map_term(combiner),
            _ => value.reduce(combiner),
        }
    }

    fn count(&mut self, dtype: DType) -> Real<'n> {
        let count = scalar::encode_constant(self.domain.reduction_length() as f64, dtype);
        self.read_scalar(ScalarOperand::Constant(Scalar::from_bits(count)), dtype)
    }

    fn position(&mut self) -> Real<'n> {
        let axes: AxisMap = self.domain.list_reduction_axes().collect();
        let shape: PerAxis<usize> = axes.iter().map(|&axis| self.domain.shape[axis]).collect();
        let row = Layout::row_major(&shape).expect("it is part of a shape that was checked");
        let fits_i32 = i32::try_from(row.element_count()).is_ok();
        self.read_offsets(&row, &axes).cast(if fits_i32 { DType::I32 } else { DType::I64 })
    }
}

/// Removes the nodes on which no result depends, such as the imaginary component under `re`.
fn remove_dead_nodes(function: &mut ScalarFunction) {
    let mut is_live = vec![false; function.nodes.len()];
    function.results.iter().for_each(|&id| is_live[id] = true);
    for (id, node) in function.nodes.iter().enumerate().rev() {
        if is_live[id] {
            node.arguments.iter().for_each(|&argument| is_live[argument] = true);
        }
    }
    let count_live = |count: &mut usize, &is_live: &bool| {
        Some(std::mem::replace(count, *count + usize::from(is_live)))
    };
    let new_ids: Vec<usize> = is_live.iter().scan(0, count_live).collect();
    let mut is_live = is_live.into_iter();
    function.nodes.retain(|_| is_live.next() == Some(true));
    let ids = function.nodes.iter_mut().flat_map(|node| &mut node.arguments);
    ids.chain(&mut function.results).for_each(|id| *id = new_ids[*id]);
}
