//! Building a graph, with shape inference and type checks.

use std::sync::Arc;

use einsmith_ir::contraction::InputAttributes;
use einsmith_ir::convolution::{ConvolutionSettings, Pass};
use einsmith_ir::graph::{
    AxisSet, Destination, Function, Graph, Node, NodeId, Op, Product, Reduction,
};
use einsmith_ir::layout::{Layout, PerAxis, element_count};
use einsmith_ir::network::Network;
use einsmith_ir::scalar::{Binary, Unary};
use einsmith_ir::{DType, Precision, Result, fail};

use crate::simplify::simplify_nodes;

/// A graph under construction. Each method that adds a node rejects invalid shapes and types.
#[derive(Default)]
pub struct GraphBuilder {
    nodes: Vec<Node>,
}

impl GraphBuilder {
    /// An empty graph with capacity for `node_count` nodes.
    pub fn with_capacity(node_count: usize) -> Self {
        Self { nodes: Vec::with_capacity(node_count) }
    }

    /// The node with this `id`.
    pub fn get_node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    fn add_node(
        &mut self,
        op: Op,
        inputs: &[NodeId],
        dtype: DType,
        shape: PerAxis<usize>,
    ) -> NodeId {
        self.nodes.push(Node { op, inputs: inputs.into(), dtype, shape });
        self.nodes.len() - 1
    }

    /// Adds the caller's tensor with this `index`.
    pub fn add_parameter(
        &mut self,
        index: usize,
        dtype: DType,
        layout: &Layout,
        load: InputAttributes,
    ) -> NodeId {
        let op = Op::Parameter { index, layout: Layout { offset: 0, ..layout.clone() }, load };
        self.add_node(op, &[], dtype, layout.shape.clone())
    }

    /// Adds a scalar, an iota, a gather or a map, whose shape is the broadcast of its inputs'.
    pub fn add_elementwise(&mut self, op: Op, inputs: &[NodeId], dtype: DType) -> Result<NodeId> {
        let shape = self.check_inputs(&op, inputs)?;
        Ok(self.add_node(op, inputs, dtype, shape))
    }

    /// Adds a reduction along `axes`, or along all. With `keeps_axes`, those remain with extent 1.
    pub fn add_reduction(
        &mut self,
        reduction: Reduction,
        (axes, keeps_axes): (Option<AxisSet>, bool),
        inputs: &[NodeId],
        dtype: DType,
    ) -> Result<NodeId> {
        let all_axes = !u64::MAX.unbounded_shl(self.nodes[inputs[0]].shape.len() as u32);
        let axes = axes.unwrap_or(AxisSet(all_axes));
        let op = Op::Reduce(reduction, axes);
        let mut shape = self.check_inputs(&op, inputs)?;
        if axes.0 & !all_axes != 0 {
            let (name, axis) = (get_method_name(&op), axes.0.ilog2());
            fail!(Shape, "{name} along axis {axis}, which shape {shape:?} does not have");
        }
        let extents = shape.iter().enumerate().map(|(axis, &extent)| (axes.contains(axis), extent));
        use Reduction::{ArgMax, ArgMin, Max, Min};
        if matches!(reduction, Max | Min | ArgMax | ArgMin)
            && extents.clone().any(|x| x == (true, 0))
        {
            fail!(
                Shape,
                "{} of no elements: an axis of shape {shape:?} is empty",
                get_method_name(&op)
            );
        }
        if !reduction.preserves_shape() {
            let reduce = |(is_reduced, extent)| {
                if is_reduced { keeps_axes.then_some(1) } else { Some(extent) }
            };
            shape = extents.filter_map(reduce).collect();
        }
        Ok(self.add_node(op, inputs, dtype, shape))
    }

    /// Adds the contraction of `inputs`, which have the shapes that `network` gives them.
    pub fn add_einsum(&mut self, network: Arc<Network>, inputs: &[NodeId]) -> NodeId {
        let shape = network.get_shape(&network.output);
        self.add_product(Product::Einsum { network, path: None }, inputs, shape)
    }

    /// Adds a pass of a convolution. A gradient needs the `gradient_shape`, which its inputs leave open.
    pub fn add_convolution(
        &mut self,
        (settings, pass): (&ConvolutionSettings, Pass),
        inputs: [NodeId; 2],
        gradient_shape: &[usize],
    ) -> Result<NodeId> {
        let [first, second] = inputs.map(|input| &self.nodes[input].shape[..]);
        let shape = settings.infer_result_shape(pass, [first, second, gradient_shape])?;
        Ok(self.add_product(Product::Convolution(Arc::new(settings.clone()), pass), &inputs, shape))
    }

    fn add_product(
        &mut self,
        product: Product,
        inputs: &[NodeId],
        shape: PerAxis<usize>,
    ) -> NodeId {
        let op = Op::Product { product, precision: Precision::Full, scale: None };
        self.add_node(op, inputs, self.nodes[inputs[0]].dtype, shape)
    }

    /// Adds the nodes of `graph`, with `arguments` as its parameters, and returns its result.
    ///
    /// Its scalars are the caller's from `first_scalar` on.
    pub fn inline_graph(
        &mut self,
        graph: &Graph,
        arguments: &[NodeId],
        first_scalar: usize,
    ) -> NodeId {
        let mut ids = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            if let Op::Parameter { index, .. } = node.op {
                ids.push(arguments[index]);
                continue;
            }
            let mut node = node.clone();
            node.inputs.iter_mut().for_each(|input| *input = ids[*input]);
            if let Op::Scalar { index, .. } | Op::Product { scale: Some(index), .. } = &mut node.op
            {
                *index += first_scalar;
            }
            ids.push(self.nodes.len());
            self.nodes.push(node);
        }
        ids[graph.output_id()]
    }

    /// Sets the precision of each product from node `first` on.
    pub fn set_precision(&mut self, first: NodeId, new_precision: Precision) {
        for node in &mut self.nodes[first..] {
            if let Op::Product { precision, .. } = &mut node.op {
                *precision = new_precision;
            }
        }
    }

    /// Sets the factor and the result type of node `id`, if it is a product.
    pub fn set_product_result(&mut self, id: NodeId, new_scale: Option<usize>, new_dtype: DType) {
        if let Node { op: Op::Product { scale, .. }, dtype, .. } = &mut self.nodes[id] {
            (*scale, *dtype) = (new_scale, new_dtype);
        }
    }

    /// The id of the next node.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Completes the graph whose result is `output`, and merges its common subexpressions.
    ///
    /// Without a `destination`, each launch allocates a row-major one. `first_equal_scalars[i]` is
    /// the first scalar that equals scalar `i` in every launch.
    pub fn finish(
        mut self,
        mut output: NodeId,
        destination: Option<Destination>,
        first_equal_scalars: &[usize],
    ) -> Result<Graph> {
        let is_parameter = |node: &Node| matches!(node.op, Op::Parameter { .. });
        let Node { dtype, shape, .. } = self.nodes[output].clone();
        let destination = match destination {
            None => Destination {
                layout: Layout::row_major(&shape)?,
                alignment: InputAttributes::ALIGNED.alignment,
                beta: None,
                is_allocated_by_launch: true,
            },
            Some(destination) if destination.layout.shape == shape => destination,
            Some(Destination { layout, .. }) if self.nodes.iter().any(is_parameter) => {
                fail!(
                    Shape,
                    "the result has shape {shape:?}, but its destination has {:?}",
                    layout.shape
                )
            }
            // An expression of numbers alone fills a destination of any shape.
            Some(destination) => destination,
        };
        // The result must be computed by an op whose domain has the destination's shape.
        if is_parameter(&self.nodes[output]) || destination.layout.shape != shape {
            output = self.add_node(
                Op::Map(Function::Identity),
                &[output],
                dtype,
                destination.layout.shape.clone(),
            );
        }
        let is_single_op =
            output + 1 == self.nodes.len() && self.nodes[..output].iter().all(is_parameter);
        let nodes = if is_single_op {
            self.nodes
        } else {
            simplify_nodes(self.nodes, output, first_equal_scalars)
        };
        Ok(Graph { nodes, destination })
    }

    /// Checks the types of `inputs`, and returns the shape that they broadcast to.
    fn check_inputs(&self, op: &Op, inputs: &[NodeId]) -> Result<PerAxis<usize>> {
        inputs.iter().try_fold(PerAxis::new(), |shape, &input| {
            check_type(op, self.nodes[input].dtype)?;
            broadcast_shapes(&shape, &self.nodes[input].shape)
        })
    }
}

fn broadcast_shapes(left: &[usize], right: &[usize]) -> Result<PerAxis<usize>> {
    let (long, short) = if left.len() < right.len() { (right, left) } else { (left, right) };
    let mut shape: PerAxis<usize> = long.into();
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *extent == 1 {
            *extent = other;
        } else if other != 1 && other != *extent {
            fail!(Shape, "shapes {left:?} and {right:?} do not broadcast together");
        }
    }
    element_count(&shape)?;
    Ok(shape)
}

fn check_type(op: &Op, argument: DType) -> Result<()> {
    use {Binary as B, Function as F, Reduction as R, Unary as U};
    let (supports_integers, supports_complex) = match op {
        Op::Map(function) => match function {
            F::Unary(U::Sqrt | U::Exp | U::Ln) | F::Binary(B::Divide) => (false, true),
            F::Unary(U::Tanh | U::Erf | U::Sin | U::Cos) | F::Binary(B::Power) => (false, false),
            F::Square | F::Cube | F::Sigmoid | F::Gelu | F::GeluTanh => (false, false),
            F::Binary(B::Maximum | B::Minimum | B::Less | B::LessOrEqual) => (true, false),
            F::Greater | F::GreaterOrEqual | F::Relu => (true, false),
            _ => (true, true),
        },
        Op::Reduce(reduction, _) => match reduction {
            R::Sum => (true, true),
            R::Mean | R::Norm => (false, true),
            R::Max | R::Min | R::ArgMax | R::ArgMin => (true, false),
            R::Softmax | R::LayerNorm => (false, false),
        },
        _ => (true, true),
    };
    if argument.is_integer() && !supports_integers {
        fail!(
            Type,
            "{} does not take {argument}: cast to a floating-point type first",
            get_method_name(op)
        );
    }
    if argument.is_complex() && !supports_complex {
        fail!(Type, "{} does not take {argument}: it needs real numbers", get_method_name(op));
    }
    Ok(())
}

/// The name of the method, for messages.
fn get_method_name(op: &Op) -> String {
    let variant = match op {
        Op::Map(Function::Unary(function)) => format!("{function:?}"),
        Op::Map(Function::Binary(Binary::Divide)) => "division".into(),
        Op::Map(Function::Binary(Binary::Power) | Function::Square | Function::Cube) => {
            "pow".into()
        }
        Op::Map(Function::Binary(Binary::LessOrEqual)) => "less_equal".into(),
        Op::Map(Function::Binary(function)) => format!("{function:?}"),
        Op::Map(Function::GreaterOrEqual) => "greater_equal".into(),
        Op::Map(Function::GeluTanh) => "gelu_tanh".into(),
        Op::Map(function) => format!("{function:?}"),
        Op::Reduce(Reduction::LayerNorm, _) => "layer_norm".into(),
        Op::Reduce(reduction, _) => format!("{reduction:?}"),
        _ => format!("{op:?}"),
    };
    variant.to_lowercase()
}
