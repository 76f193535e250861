//! From a graph to a program whose buffers are not yet assigned.

use einsmith_ir::contraction::{InputAttributes, MAX_ALIGNMENT, OutputAttributes};
use einsmith_ir::convolution::ConvolutionDescriptor;
use einsmith_ir::graph::{Function, Graph, Node, NodeId, Op, Product};
use einsmith_ir::network::Pairs;
use einsmith_ir::program::{BufferSlice, Instruction, Operation, Program, ScalarOperand};
use einsmith_ir::{Error, Result};
use smallvec::SmallVec;

use crate::einsum::{EinsumProblem, LoweringContext};
use crate::fuse::loops::{LoopFusion, build_map_instruction};
use crate::tensor_ref::TensorRef;

/// The result of [`lower_graph`].
pub struct LoweredGraph {
    /// The instructions, with a temporary for each intermediate.
    pub program: Program,
    /// The order in which the graph's last einsum is contracted, if fusion has changed it.
    pub reordered_pairs: Option<Pairs>,
}

/// Lowers `graph`, each of whose einsums has a path.
pub fn lower_graph(graph: &Graph, context: &LoweringContext<'_>) -> Result<LoweredGraph> {
    let (destination, output_id) = (&graph.destination, graph.output_id());
    let output = TensorRef {
        buffer: BufferSlice::Output,
        dtype: graph.output().dtype,
        layout: destination.layout.clone(),
        load: InputAttributes { alignment: destination.alignment, conjugate: false },
    };
    let accumulate =
        destination.beta.is_some() || graph.output().op == Op::Map(Function::Accumulate);
    let store = OutputAttributes {
        alignment: destination.alignment,
        accumulate,
        ..OutputAttributes::ALIGNED
    };
    let program = Program::with_output(output.dtype, output.layout.axes(), store);
    let mut lowered = LoweredGraph { program, reordered_pairs: None };
    if output.layout.element_count() == 0 {
        return Ok(lowered);
    }
    let mut tensors = graph.nodes.iter().map(locate_parameter).collect::<Vec<_>>();
    // A lone product, which is the common case, needs no loop fusion.
    if tensors[..output_id].iter().all(Option::is_some) && graph.output().is_product() {
        lowered.append_product(graph, output_id, &tensors, &output, context)?;
        return Ok(lowered);
    }

    let fusion = LoopFusion::new(graph);
    let in_place = find_in_place_product(graph, &fusion);
    let earlier = (0..output_id).filter(|&id| Some(id) != in_place);
    for id in earlier.chain(in_place).chain([output_id]) {
        let node = &graph.nodes[id];
        let is_read_by_product =
            fusion.readers[id].iter().any(|&(reader, _)| graph.nodes[reader].is_product());
        let tensor = match &fusion.domains[id] {
            _ if id == output_id || Some(id) == in_place => output.clone(),
            // Only a store or a cast rounds to 16 bits, so materialising a value must not.
            Some(_) if !is_read_by_product => {
                TensorRef::allocate(&mut lowered.program, node.dtype.accumulator(), &node.shape)?
            }
            None if !node.is_product() => continue,
            _ => TensorRef::allocate(&mut lowered.program, node.dtype, &node.shape)?,
        };
        match &fusion.domains[id] {
            _ if tensor.layout.element_count() == 0 => {}
            Some(domain) => {
                let instruction = build_map_instruction(graph, &tensors, (id, domain), &tensor);
                lowered.program.instructions.extend(instruction);
            }
            None => lowered.append_product(graph, id, &tensors, &tensor, context)?,
        }
        tensors[id] = Some(tensor);
    }
    Ok(lowered)
}

fn locate_parameter(node: &Node) -> Option<TensorRef> {
    let Op::Parameter { index, ref layout, load } = node.op else { return None };
    Some(TensorRef {
        buffer: BufferSlice::Parameter(index),
        dtype: node.dtype,
        layout: layout.clone(),
        load,
    })
}

/// A product that can be written to the destination, for the graph's last op to update in place.
///
/// That needs no temporary, and lets the last op become the product's epilogue. The destination
/// must have a new tensor's layout, so that the product has the schedule and the bits of its own.
fn find_in_place_product(graph: &Graph, fusion: &LoopFusion) -> Option<NodeId> {
    let (output, destination) = (graph.output(), &graph.destination);
    let is_in_last_op =
        |id: NodeId| fusion.readers[id].iter().any(|reader| reader.0 == graph.output_id());
    let is_fused_reduction = |id: NodeId| {
        matches!(graph.nodes[id].op, Op::Reduce(..))
            && fusion.domains[id].is_none()
            && is_in_last_op(id)
    };
    let is_applicable = matches!(output.op, Op::Map(function) if function != Function::Accumulate)
        && destination.layout.is_row_major()
        && destination.alignment >= MAX_ALIGNMENT
        && !(0..graph.output_id()).any(is_fused_reduction);
    (0..graph.output_id()).filter(|_| is_applicable).rfind(|&id| {
        let node = &graph.nodes[id];
        node.is_product()
            && (node.dtype, &node.shape) == (output.dtype, &destination.layout.shape)
            && fusion.readers[id].len() == 1
            && is_in_last_op(id)
    })
}

impl LoweredGraph {
    fn append_product(
        &mut self,
        graph: &Graph,
        id: NodeId,
        tensors: &[Option<TensorRef>],
        output: &TensorRef,
        context: &LoweringContext<'_>,
    ) -> Result<()> {
        let Node { op: Op::Product { product, precision, scale }, inputs, .. } = &graph.nodes[id]
        else {
            unreachable!("node {id} is a product")
        };
        let inputs: SmallVec<_, 4> = inputs.iter().flat_map(|&input| &tensors[input]).collect();
        let beta = graph.destination.beta.filter(|_| id == graph.output_id());
        let store = OutputAttributes {
            alignment: output.load.alignment,
            scale: scale.is_some(),
            accumulate: beta.is_some(),
            precision: *precision,
            is_widened: output.dtype != inputs[0].dtype,
        };
        let factors = [*scale, beta]
            .map(|index| index.map_or(ScalarOperand::UNUSED_FACTORS[0], ScalarOperand::Argument));
        if inputs.iter().any(|input| input.layout.element_count() == 0) {
            self.program.instructions.push(output.fill_with_zeros(store, factors));
            return Ok(());
        }
        match product {
            Product::Einsum { network, path } => {
                let path = path
                    .as_deref()
                    .ok_or_else(|| Error::Notation("an einsum has no path".into()))?;
                let problem =
                    EinsumProblem { network, path, inputs: &inputs, output, store, factors };
                self.reordered_pairs = context.append_einsum(&mut self.program, &problem)?;
            }
            Product::Convolution(settings, pass) => {
                let tensors = [inputs[0], inputs[1], output];
                let (layouts, loads) =
                    (tensors.map(|tensor| &tensor.layout), [inputs[0].load, inputs[1].load]);
                let convolution = ConvolutionDescriptor::new(
                    settings,
                    *pass,
                    inputs[0].dtype,
                    layouts,
                    loads,
                    store,
                )?;
                let (op, buffers) = (
                    Operation::Convolution(convolution.into()),
                    tensors.map(|tensor| tensor.buffer),
                );
                self.program.instructions.push(Instruction::new(op, buffers, factors));
            }
        }
        Ok(())
    }
}
