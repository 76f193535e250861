//! The tensor-level IR: a directed acyclic graph of ops on whole tensors.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::DType;
use crate::contraction::{InputAttributes, Precision};
use crate::convolution::{ConvolutionSettings, Pass};
use crate::layout::{Layout, PerAxis};
use crate::network::{ContractionPath, Network};
use crate::scalar::{Binary, Unary};

/// An index into [`Graph::nodes`].
pub type NodeId = usize;

/// An elementwise function of tensors, before it is expanded into real operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is the `Expr` method of that name")]
pub enum Function {
    /// The argument itself, broadcast to the node's shape.
    Identity,
    Unary(Unary),
    Binary(Binary),
    Greater,
    GreaterOrEqual,
    Square,
    Cube,
    Sigmoid,
    Relu,
    Gelu,
    GeluTanh,
    Re,
    Im,
    /// The complex number with these two components.
    Complex,
    /// Two normal numbers as a complex one, from two words of 63 random bits. `c64` needs just the first.
    Normal,
    Cast,
    Select,
    /// The first argument, plus the second times the destination's previous element.
    Accumulate,
}

impl Function {
    /// The number of arguments.
    pub fn arity(self) -> usize {
        match self {
            Self::Select => 3,
            Self::Binary(_) | Self::Greater | Self::GreaterOrEqual => 2,
            Self::Complex | Self::Normal | Self::Accumulate => 2,
            _ => 1,
        }
    }
}

/// An op that combines the elements along some axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each is the `Expr` method of that name")]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    Norm,
    ArgMax,
    ArgMin,
    Softmax,
    /// Its second argument is epsilon.
    LayerNorm,
}

impl Reduction {
    /// The number of arguments.
    pub fn arity(self) -> usize {
        1 + usize::from(self == Self::LayerNorm)
    }

    /// Whether the result has the argument's shape.
    pub fn preserves_shape(self) -> bool {
        matches!(self, Self::Softmax | Self::LayerNorm)
    }
}

/// A set of a tensor's axes, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(pub u64);

impl AxisSet {
    /// Whether `axis` is in the set.
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }
}

/// A sum of products.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Product {
    /// The contraction of a network.
    Einsum {
        /// The labels of the inputs and of the result.
        network: Arc<Network>,
        /// The order of contraction and the slices, once they are selected.
        path: Option<Arc<ContractionPath>>,
    },
    /// One pass of a convolution.
    Convolution(Arc<ConvolutionSettings>, Pass),
}

/// What a [`Node`] computes from its inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The caller's tensor.
    Parameter {
        /// Its position among the caller's tensors.
        index: usize,
        /// Its layout, relative to element zero.
        layout: Layout,
        /// How it is read.
        load: InputAttributes,
    },
    /// The caller's scalar.
    Scalar {
        /// The position of its real component among the caller's scalars.
        index: usize,
        /// Whether the next scalar is its imaginary component.
        is_complex: bool,
    },
    /// The offset of each element of its input, which is a parameter that is never read.
    Iota,
    /// The elements of its first input, which is a parameter, each displaced by the second input.
    Gather,
    /// An elementwise function of its broadcast inputs.
    Map(Function),
    /// A reduction along these axes of its first input.
    Reduce(Reduction, AxisSet),
    /// An einsum or a convolution. A 16-bit one keeps its f32 accumulator if the node's type is f32.
    Product {
        /// What is multiplied and summed.
        product: Product,
        /// The accuracy of the products.
        precision: Precision,
        /// The position among the caller's scalars of a factor on the result.
        scale: Option<usize>,
    },
}

/// One op and its result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// The earlier nodes that it reads.
    pub inputs: SmallVec<NodeId, 3>,
    /// The type of the result.
    pub dtype: DType,
    /// The shape of the result.
    pub shape: PerAxis<usize>,
}

impl Node {
    /// Whether it is an einsum or a convolution.
    pub fn is_product(&self) -> bool {
        matches!(self.op, Op::Product { .. })
    }
}

/// The tensor that receives a graph's result. It overlaps no parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    /// Its layout, relative to element zero.
    pub layout: Layout,
    /// A power of two that divides the address of element zero.
    pub alignment: usize,
    /// For a result that is a product: the position among the caller's scalars of a factor on the
    /// previous elements, which are then added.
    pub beta: Option<usize>,
    /// Whether each launch allocates it, so that it counts towards the memory limit.
    pub is_allocated_by_launch: bool,
}

/// An expression with the shapes, types and layouts of its operands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Graph {
    /// The nodes, each after its inputs. The parameters are the first, and the result is the last.
    pub nodes: Vec<Node>,
    /// Where the result is written.
    pub destination: Destination,
}

impl Graph {
    /// The node of the result.
    pub fn output_id(&self) -> NodeId {
        self.nodes.len() - 1
    }

    /// The result.
    pub fn output(&self) -> &Node {
        &self.nodes[self.output_id()]
    }

    /// The parameters, in the order of their indices.
    pub fn list_parameters(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes.iter().take_while(|node| matches!(node.op, Op::Parameter { .. }))
    }

    /// The bytes that a launch allocates for the result.
    pub fn result_bytes(&self) -> usize {
        let Destination { layout, is_allocated_by_launch, .. } = &self.destination;
        usize::from(*is_allocated_by_launch) * layout.element_count() * self.output().dtype.bytes()
    }

    /// An estimate of the host memory that this description occupies.
    pub fn host_bytes(&self) -> usize {
        // An input of an einsum also has labels and an entry in the path.
        self.nodes.len() * (size_of::<Node>() + 128)
    }
}
