//! From a postfix expression to its program: one cache lookup, and a graph only on a miss.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use einsmith_compiler::notation::{parse_einsum, parse_matmul};
use einsmith_compiler::path::PathOptions;
use einsmith_compiler::{GraphBuilder, find_first_occurrences};
use einsmith_ir::graph::{Destination, Function, Graph, Node, NodeId, Op};
use einsmith_ir::network::check_operand_count;
use einsmith_ir::{DType, Precision, Result, Scalar, fail};
use smallvec::SmallVec;

use super::compile::Compiler;
use super::device::Device;
use super::launch::BoundProgram;
use super::plan_spec::{PlanSettings, PlanSpec};
use super::postfix::{Call, Callee, Postfix, Term};
use super::view::View;
use crate::backend::OptimizationLevel;

/// An existing tensor that receives a result. The caller has exclusive access to its elements.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub view: &'a View,
    /// Whether the expression's last scalar is a factor on the previous elements, which are added.
    has_beta: bool,
}

impl<'a> Postfix<'a> {
    /// Computes a new row-major tensor.
    #[inline]
    pub fn evaluate(&self) -> Result<View> {
        let program = self.bind_program(None)?;
        let result = program.allocate_result()?;
        // SAFETY: the result is new, and has the destination's layout.
        unsafe { program.launch(&result)? };
        Ok(result)
    }

    /// Sets `view = self + beta × view`. The caller has exclusive access to the elements of `view`.
    pub fn write_to(self, view: &View, beta: Option<Scalar>) -> Result<()> {
        let (postfix, target) = self.with_target(view, beta);
        // SAFETY: the program is compiled for this view, to which the caller has exclusive access.
        unsafe { postfix.bind_program(Some(target))?.launch(view) }
    }

    /// Adds `beta`, which has the accumulator type, to the scalars or to the terms.
    pub fn with_target(mut self, view: &View, beta: Option<Scalar>) -> (Self, Target<'_>) {
        let has_beta = beta.is_some() && self.is_product();
        match beta {
            Some(beta) if has_beta => self.scalars.push(beta),
            Some(beta) => {
                let dtype = self.dtype();
                self = self
                    .push_argument(Self::from_accumulator(beta, dtype))
                    .push_map(Function::Accumulate, dtype);
            }
            None => {}
        }
        (self, Target { view, has_beta })
    }

    /// Finds the program in a cache, or compiles it.
    #[inline]
    pub fn bind_program<'s>(&'s self, target: Option<Target<'s>>) -> Result<BoundProgram<'s>> {
        let signature = Signature::new(self, target)?;
        let device = signature.check_device()?;
        let mut key = Key::default();
        let (cache, compiler) = match self.as_call() {
            Some(call @ &Call { callee: Callee::Plan(plan), .. }) => {
                key.write_call_attributes(call, call.operand_count as usize);
                (&plan.cache, plan.settings.create_compiler())
            }
            _ => {
                let level = self
                    .list_plans()
                    .map(|plan| plan.settings.level)
                    .fold(device.get_eval_level(), Ord::max);
                key.0.push(u64::from(level == OptimizationLevel::Baseline));
                signature.write_terms(&mut key);
                (device.cache(), Compiler { backend: device.backend(), level, memory_limit: None })
            }
        };
        signature.write_layouts(&mut key);
        let compile = || compiler.compile_graph(signature.build_graph()?, &PathOptions::default());
        let compiled = cache.get_or_compile(&key.0, device.shared_backend(), compile)?;
        let parameters = signature.parameters.iter().map(|view| view.address()).collect();
        Ok(BoundProgram { device, compiled, parameters, scalars: &self.scalars })
    }

    /// Compiles a plan whose operands are the distinct tensors of this expression, or a call's own.
    ///
    /// Its last `constant_count` operands are held by the plan, as are those of any plan within it.
    pub fn compile_plan(
        &self,
        target: Option<Target<'_>>,
        constant_count: usize,
        options: PlanRequest<'_>,
    ) -> Result<PlanSpec> {
        let signature = Signature::new(self, target)?;
        let device = signature.check_device()?.clone();
        let mut graph = signature.build_graph()?;
        for node in &mut graph.nodes {
            if let Op::Product { precision, .. } = &mut node.op {
                *precision = options.precision.max(*precision);
            }
        }
        let given_indices = (0..self.operands.len() - constant_count)
            .map(|position| signature.get_parameter_index(position));
        let operand_count = given_indices.max().map_or(0, |index| index + 1);
        let constants =
            signature.parameters[operand_count..].iter().map(|&view| view.clone()).collect();
        let scalars = if self.is_product() { Vec::new() } else { self.scalars.to_vec() };
        let mut key = Key::default();
        let is_scaled = self.get_scale().is_some();
        key.write_call_attributes(
            &Call { callee: Callee::Matmul, operand_count: 0, is_scaled, precision: None },
            operand_count,
        );
        signature.write_layouts(&mut key);
        let PlanRequest { level, memory_limit, path, .. } = options;
        PlanSpec::new(
            PlanSettings { device, constants, scalars, level, memory_limit, key: key.0.into_vec() },
            graph,
            path,
        )
    }

    fn list_plans(&self) -> impl Iterator<Item = &'a PlanSpec> {
        self.terms.iter().filter_map(|(term, _)| match *term {
            Term::Call(Call { callee: Callee::Plan(plan), .. }) => Some(plan),
            _ => None,
        })
    }
}

/// The settings of [`Postfix::compile_plan`].
#[derive(Clone, Copy)]
pub(crate) struct PlanRequest<'a> {
    pub path: &'a PathOptions,
    pub level: OptimizationLevel,
    pub memory_limit: Option<usize>,
    pub precision: Precision,
}

/// Words from which a [`Signature`] could be read back, so that no two share a key.
#[derive(Default)]
struct Key(SmallVec<u64, 64>);

/// `Hash` writes no value as a prefix of another of its type, so recording it identifies the value.
impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        let pack = |chunk: &[u8]| chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        self.0.extend(bytes.chunks(8).map(pack));
    }

    fn write_usize(&mut self, word: usize) {
        self.0.push(word as u64);
    }

    fn write_isize(&mut self, word: isize) {
        self.0.push(word as u64);
    }

    fn finish(&self) -> u64 {
        unreachable!("the words are the key")
    }
}

impl Key {
    #[inline]
    fn write_call_attributes(&mut self, call: &Call<'_>, operand_count: usize) {
        let precision = call.precision.map_or(0, |precision| precision as u64 + 1);
        self.0.push((operand_count as u64) << 8 | precision << 1 | u64::from(call.is_scaled));
    }

    #[inline]
    fn write_view(&mut self, view: &View, flag: bool) {
        let load = view.load();
        let header = [
            view.layout.rank() as u8,
            view.dtype as u8,
            load.alignment as u8,
            u8::from(load.conjugate) | u8::from(flag) << 1,
        ];
        self.0.push(u32::from_le_bytes(header).into());
        for (extent, stride) in view.layout.axes() {
            self.0.push(extent as u64);
            self.0.push(stride as u64);
        }
    }
}

/// Everything about an evaluation that its program depends on.
struct Signature<'s> {
    postfix: &'s Postfix<'s>,
    target: Option<Target<'s>>,
    /// The distinct operands, and then the distinct constants of each plan.
    parameters: SmallVec<&'s View, 8>,
    /// The parameter of each operand and constant, and the first scalar that equals each scalar.
    /// A lone term has no subexpressions to merge, so for one both are empty.
    parameter_indices: SmallVec<usize, 8>,
    first_equal_scalars: SmallVec<usize, 8>,
}

impl<'s> Signature<'s> {
    #[inline]
    fn new(postfix: &'s Postfix<'s>, target: Option<Target<'s>>) -> Result<Self> {
        if let Some(error) = &postfix.error {
            return Err((**error).clone());
        }
        let (parameter_indices, first_equal_scalars) = (SmallVec::new(), SmallVec::new());
        let parameters = postfix.operands[..].into();
        let mut signature =
            Self { postfix, target, parameters, parameter_indices, first_equal_scalars };
        postfix
            .list_plans()
            .for_each(|plan| signature.parameters.extend(plan.settings.constants.iter()));
        match postfix.as_call() {
            Some(_) => check_operand_count(signature.parameters.len())?,
            None => signature.merge_equal_arguments(),
        }
        Ok(signature)
    }

    fn merge_equal_arguments(&mut self) {
        self.first_equal_scalars = find_first_occurrences(&self.postfix.scalars, |&scalar| scalar);
        self.parameter_indices =
            find_first_occurrences(&self.parameters, |&view| std::ptr::from_ref(view));
        let mut distinct_count = 0;
        for position in 0..self.parameters.len() {
            let first = self.parameter_indices[position];
            if first == position {
                (self.parameters[distinct_count], self.parameter_indices[position]) =
                    (self.parameters[position], distinct_count);
                distinct_count += 1;
            } else {
                self.parameter_indices[position] = self.parameter_indices[first];
            }
        }
        self.parameters.truncate(distinct_count);
    }

    fn get_parameter_index(&self, position: usize) -> usize {
        self.parameter_indices.get(position).copied().unwrap_or(position)
    }

    /// Returns the one device that every tensor and plan is on.
    #[inline]
    fn check_device(&self) -> Result<&'s Device> {
        let Some(device) = self
            .parameters
            .first()
            .copied()
            .or(self.target.map(|target| target.view))
            .map(View::device)
        else {
            fail!(Device, "an expression of numbers alone is on no device: assign it to a tensor");
        };
        if let Some(index) = self.parameters.iter().position(|view| view.device() != device) {
            let other = self.parameters[index].device();
            fail!(Device, "operand 0 is on {device:?}, but operand {index} is on {other:?}");
        }
        if let Some(plan) = self.postfix.list_plans().find(|plan| plan.settings.device != *device) {
            fail!(
                Device,
                "the operands are on {device:?}, but the plan is for {:?}",
                plan.settings.device
            );
        }
        match self.target.map(|target| target.view.device()) {
            Some(other) if other != device => {
                fail!(Device, "the operands are on {device:?}, but the destination is on {other:?}")
            }
            _ => Ok(device),
        }
    }

    #[inline]
    fn write_terms(&self, key: &mut Key) {
        let terms = &self.postfix.terms;
        key.0[0] |= (terms.len() as u64) << 1;
        for &(term, dtype) in terms {
            let mut write_tag = |tag: u8, payload: usize| {
                key.0.push((payload as u64) << 16 | (dtype as u64) << 8 | u64::from(tag))
            };
            match term {
                Term::Tensor => write_tag(0, 0),
                Term::Iota => write_tag(1, 0),
                Term::Gather => write_tag(2, 0),
                Term::Number { is_complex } => write_tag(3, is_complex.into()),
                Term::Map(function) => {
                    write_tag(4, 0);
                    function.hash(key);
                }
                Term::Reduce { reduction, axes, keeps_axes } => {
                    write_tag(5, keeps_axes.into());
                    (reduction, axes).hash(key);
                }
                Term::Call(call) => {
                    match call.callee {
                        Callee::Einsum(notation) => {
                            write_tag(6, notation.len());
                            key.write(notation.as_bytes());
                        }
                        Callee::Matmul => write_tag(7, 0),
                        Callee::Network(network) => {
                            write_tag(8, 0);
                            network.hash(key);
                        }
                        Callee::Convolution(settings, pass, gradient_shape) => {
                            write_tag(9, pass as usize);
                            (settings, gradient_shape).hash(key);
                        }
                        Callee::Plan(plan) => write_tag(10, plan.id as usize),
                    }
                    key.write_call_attributes(&call, call.operand_count as usize);
                }
            }
        }
        for &index in self.parameter_indices.iter().chain(&self.first_equal_scalars) {
            key.0.push(index as u64);
        }
    }

    #[inline]
    fn write_layouts(&self, key: &mut Key) {
        self.parameters.iter().for_each(|view| key.write_view(view, false));
        if let Some(Target { view, has_beta }) = self.target {
            key.write_view(view, has_beta);
        }
    }

    #[inline(never)]
    fn build_graph(&self) -> Result<Graph> {
        let Postfix { terms, operands, scalars, .. } = self.postfix;
        let mut builder = GraphBuilder::with_capacity(self.parameters.len() + terms.len());
        for (index, view) in self.parameters.iter().enumerate() {
            builder.add_parameter(index, view.dtype, &view.layout, view.load());
        }
        // A parameter's node has its index.
        let mut operand_nodes =
            (0..operands.len()).map(|position| self.get_parameter_index(position));
        let mut constant_nodes =
            (operands.len()..).map(|position| self.get_parameter_index(position));
        let (mut stack, mut scalar_count) = (SmallVec::<NodeId, 8>::new(), 0);
        let mut take_scalars = |count: usize| {
            scalar_count += count;
            scalar_count - count
        };
        for &(term, dtype) in terms {
            let mut pop = |count: usize| -> SmallVec<NodeId, 3> {
                stack.drain(stack.len() - count..).collect()
            };
            let mut next_operand = || operand_nodes.next().expect("each term has its operands");
            let id = match term {
                Term::Tensor => next_operand(),
                Term::Iota => builder.add_elementwise(Op::Iota, &[next_operand()], dtype)?,
                Term::Gather => {
                    builder.add_elementwise(Op::Gather, &[next_operand(), pop(1)[0]], dtype)?
                }
                Term::Number { is_complex } => {
                    let index = take_scalars(1 + usize::from(is_complex));
                    builder.add_elementwise(Op::Scalar { index, is_complex }, &[], dtype)?
                }
                Term::Map(function) => {
                    builder.add_elementwise(Op::Map(function), &pop(function.arity()), dtype)?
                }
                Term::Reduce { reduction, axes, keeps_axes } => builder.add_reduction(
                    reduction,
                    (axes, keeps_axes),
                    &pop(reduction.arity()),
                    dtype,
                )?,
                Term::Call(call) => {
                    let mut inputs: SmallVec<NodeId, 8> =
                        operand_nodes.by_ref().take(call.operand_count as usize).collect();
                    let mut first_scalar = 0;
                    if let Callee::Plan(plan) = call.callee {
                        inputs.extend(constant_nodes.by_ref().take(plan.settings.constants.len()));
                        first_scalar = take_scalars(plan.settings.scalars.len());
                    }
                    let first_node = builder.node_count();
                    let id = add_call(&mut builder, call.callee, &inputs, first_scalar)?;
                    call.precision
                        .inspect(|&precision| builder.set_precision(first_node, precision));
                    // A lone 16-bit product may have a destination of its accumulator's type.
                    let destination =
                        self.target.filter(|_| terms.len() == 1).map(|target| target.view.dtype);
                    builder.set_product_result(
                        id,
                        call.is_scaled.then(|| take_scalars(1)),
                        destination.unwrap_or(dtype),
                    );
                    id
                }
            };
            stack.push(id);
        }
        let destination = self.target.map(|Target { view, has_beta }| Destination {
            layout: view.layout.clone(),
            alignment: view.load().alignment,
            beta: has_beta.then(|| scalars.len() - 1),
            is_allocated_by_launch: false,
        });
        builder.finish(stack[0], destination, &self.first_equal_scalars)
    }
}

fn add_call(
    builder: &mut GraphBuilder,
    callee: Callee<'_>,
    inputs: &[NodeId],
    first_scalar: usize,
) -> Result<NodeId> {
    check_operand_count(inputs.len())?;
    let get_shape = |&input: &NodeId| &builder.get_node(input).shape[..];
    let network = match callee {
        Callee::Einsum(notation) => {
            parse_einsum(notation, &inputs.iter().map(get_shape).collect::<SmallVec<_, 6>>())?
                .into()
        }
        Callee::Matmul => parse_matmul(get_shape(&inputs[0]), get_shape(&inputs[1]))?.into(),
        Callee::Network(network) => Arc::clone(network),
        Callee::Convolution(settings, pass, gradient_shape) => {
            return builder.add_convolution(
                (settings, pass),
                [inputs[0], inputs[1]],
                gradient_shape,
            );
        }
        Callee::Plan(plan) => {
            check_plan_operands(builder, plan, inputs)?;
            return Ok(builder.inline_graph(&plan.compiled.graph, inputs, first_scalar));
        }
    };
    Ok(builder.add_einsum(network, inputs))
}

fn check_plan_operands(builder: &GraphBuilder, plan: &PlanSpec, inputs: &[NodeId]) -> Result<()> {
    let parameters = plan.compiled.graph.list_parameters();
    let [expected, given] = [parameters.clone().count(), inputs.len()]
        .map(|count| count - plan.settings.constants.len());
    if expected != given {
        fail!(Shape, "the plan takes {expected} operands, not {given}");
    }
    for (index, (parameter, &input)) in parameters.zip(inputs).enumerate() {
        let [(expected, expected_dtype), (given, dtype)]: [(_, DType); 2] =
            [parameter, builder.get_node(input)].map(|Node { shape, dtype, .. }| (shape, *dtype));
        if expected != given {
            fail!(Shape, "operand {index} has shape {given:?}, but the plan takes {expected:?}");
        }
        if expected_dtype != dtype {
            fail!(Type, "operand {index} has type {dtype}, but the plan takes {expected_dtype}");
        }
    }
    Ok(())
}
