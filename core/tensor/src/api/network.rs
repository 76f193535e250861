//! A contraction that is described by its labels and extents, before there are tensors.

use std::sync::Arc;

use einsmith_compiler::notation::parse_einsum;
use einsmith_compiler::path::{MemoryBudget, SelectedPath, select_path};
use einsmith_ir::convolution::{ConvolutionSettings, Pass};
use einsmith_ir::graph::{Graph, Op, Product};
use einsmith_ir::network::{self as ir, ContractionPath, MAX_OPERANDS};
use einsmith_ir::{Element, Result};

use super::options::PlanOptions;
use super::route::Route;
use crate::runtime::compile::query_default_memory_limit;
use crate::runtime::device::Device;

/// The labels of each tensor's axes, and the extent of each label.
///
/// A label that is not in the output is reduced. A label may occur in any number of tensors, and one
/// that is repeated within a tensor takes its diagonal.
///
/// The network of a convolution, or of the plan of a compound expression, has shapes but no labels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network(pub(super) Description);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Description {
    Einsum(Arc<ir::Network>),
    Unlabelled {
        convolution: Option<(Arc<ConvolutionSettings>, Pass)>,
        input_shapes: Vec<Vec<usize>>,
        output_shape: Vec<usize>,
    },
}

impl From<ir::Network> for Description {
    fn from(network: ir::Network) -> Self {
        Self::Einsum(Arc::new(network))
    }
}

impl Network {
    /// A network from the labels of each input, those of the output, and `sizes[label]`.
    ///
    /// ```
    /// # use einsmith_core::Network;
    /// let chain = Network::new([[0, 1], [1, 2], [2, 3]], [0, 3], [8, 100, 100, 4])?;
    /// assert_eq!(chain.output_shape(), [8, 4]);
    /// # Ok::<(), einsmith_core::Error>(())
    /// ```
    pub fn new(
        inputs: impl IntoIterator<Item = impl AsRef<[usize]>>,
        output: impl AsRef<[usize]>,
        sizes: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let inputs = inputs.into_iter().take(MAX_OPERANDS + 1);
        let network = ir::Network {
            inputs: inputs.map(|labels| labels.as_ref().to_vec()).collect(),
            output: output.as_ref().to_vec(),
            sizes: sizes.as_ref().to_vec(),
        };
        network.validate()?;
        Ok(Self(network.into()))
    }

    /// The network that an einsum string describes for operands of these shapes.
    ///
    /// Labels are numbered as they first appear. An axis of extent 1 that is broadcast gets a label
    /// of its own.
    pub fn parse(
        notation: &str,
        shapes: impl IntoIterator<Item = impl AsRef<[usize]>>,
    ) -> Result<Self> {
        let shapes: Vec<_> = shapes.into_iter().take(MAX_OPERANDS + 1).collect();
        let shapes: Vec<_> = shapes.iter().map(AsRef::as_ref).collect();
        Ok(Self(parse_einsum(notation, &shapes)?.into()))
    }

    pub(super) fn from_graph(graph: &Graph) -> Self {
        let convolution = match &graph.output().op {
            Op::Product { product: Product::Einsum { network, .. }, .. } => {
                return Self(Description::Einsum(network.clone()));
            }
            Op::Product { product: Product::Convolution(settings, pass), .. } => {
                Some((settings.clone(), *pass))
            }
            _ => None,
        };
        let input_shapes = graph.list_parameters().map(|node| node.shape.to_vec()).collect();
        Self(Description::Unlabelled {
            convolution,
            input_shapes,
            output_shape: graph.output().shape.to_vec(),
        })
    }

    pub(crate) fn as_einsum(&self) -> Option<&Arc<ir::Network>> {
        match &self.0 {
            Description::Einsum(network) => Some(network),
            Description::Unlabelled { .. } => None,
        }
    }

    /// The labels of each input.
    pub fn inputs(&self) -> &[Vec<usize>] {
        self.as_einsum().map_or(&[], |network| &network.inputs)
    }

    /// The labels of the output.
    pub fn output(&self) -> &[usize] {
        self.as_einsum().map_or(&[], |network| &network.output)
    }

    /// The extent of each label.
    pub fn sizes(&self) -> &[usize] {
        self.as_einsum().map_or(&[], |network| &network.sizes)
    }

    /// The shape of each input.
    pub fn input_shapes(&self) -> impl Iterator<Item = Vec<usize>> {
        (0..).map_while(|index: usize| match &self.0 {
            Description::Einsum(network) => Some(network.get_shape(network.inputs.get(index)?)),
            Description::Unlabelled { input_shapes, .. } => input_shapes.get(index).cloned(),
        })
    }

    /// The shape of the result.
    pub fn output_shape(&self) -> Vec<usize> {
        match &self.0 {
            Description::Einsum(network) => network.get_shape(&network.output),
            Description::Unlabelled { output_shape, .. } => output_shape.clone(),
        }
    }

    /// Searches for the path and the slices that [`plan`](Self::plan) would take, and compiles nothing.
    ///
    /// It works for costs far past any machine. [`PlanOptions::route`] makes a plan of the result.
    pub fn route<T: Element>(&self, device: &Device, options: &PlanOptions) -> Result<Route> {
        let result_bytes = self.output_shape().iter().map(|&extent| extent as f64).product::<f64>()
            * size_of::<T>() as f64;
        let Some(network) = self.as_einsum() else {
            let path = ContractionPath::default();
            return Ok(Route(SelectedPath {
                path,
                slice_count: 1.0,
                multiply_adds: 0.0,
                peak_bytes: result_bytes,
            }));
        };
        let query_default_limit = &|| query_default_memory_limit(device.backend());
        let memory =
            MemoryBudget { limit: options.memory_limit, query_default_limit, result_bytes };
        select_path(network, T::DTYPE, &options.path, memory).map(Route)
    }
}
