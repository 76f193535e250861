//! Plans that hold some of their operands, whose contractions are computed once.

use einsmith_compiler::path::{HoistedNetwork, Subnetwork, hoist_constants, resolve_steps};
use einsmith_ir::{Element, Result, fail, network as ir};

use super::network::Network;
use super::options::PlanOptions;
use super::plan::Plan;
use super::tensor::Tensor;
use crate::runtime::device::Device;

impl Network {
    /// Compiles this contraction with some operands constant, and contracts their subgraph once.
    ///
    /// `constants` gives each one's index and value. The plan's runs take the other operands, in
    /// their order. Its [`network`](Plan::network) and [`path`](Plan::path) describe what is left
    /// for a run, with the tensors that the plan holds as the last inputs.
    ///
    /// A given path is followed, and its steps that read only constants are done now. Otherwise the
    /// path is chosen for the work of a run.
    pub fn plan_with_constants<'a, T: Element>(
        &self,
        device: &Device,
        constants: impl IntoIterator<Item = (usize, &'a Tensor<T>)>,
        options: PlanOptions,
    ) -> Result<Plan<T>> {
        let Some(network) = self.as_einsum() else {
            fail!(Notation, "only an einsum's plan holds constants")
        };
        let values = index_constants(network, device, constants)?;
        let is_constant: Vec<_> = values.iter().map(Option::is_some).collect();
        let given = match (&options.path.steps, options.path.search_time) {
            (_, Some(_)) => Some(self.route::<T>(device, &options)?.0.path.pairs),
            (Some(steps), None) => Some(resolve_steps(network, steps)?),
            (None, None) => None,
        };
        let HoistedNetwork { hoisted, remainder } =
            hoist_constants(network, &is_constant, given.as_deref());

        let results = hoisted.into_iter().map(|Subnetwork { network, pairs, operands }| {
            let operands: Vec<_> = operands.iter().filter_map(|&index| values[index]).collect();
            if network.inputs.iter().eq([&network.output]) {
                return Ok(operands[0].contiguous()?.view);
            }
            // This checks that the result is within the limits of a tensor.
            network.validate()?;
            let options = PlanOptions { memory_limit: options.memory_limit, ..Default::default() };
            Ok(Self(network.into()).plan(device, options.path(pairs))?.run(operands)?.view)
        });
        let results = results.collect::<Result<Vec<_>>>()?;
        Self(remainder.network.into()).plan_with_last_inputs(
            device,
            &results,
            &options.path(remainder.pairs),
        )
    }
}

/// The constant of each input, if it has one.
fn index_constants<'a, T: Element>(
    network: &ir::Network,
    device: &Device,
    constants: impl IntoIterator<Item = (usize, &'a Tensor<T>)>,
) -> Result<Vec<Option<&'a Tensor<T>>>> {
    let mut values = vec![None; network.inputs.len()];
    for (index, tensor) in constants {
        let Some(labels) = network.inputs.get(index) else {
            fail!(Shape, "constant {index} is past the {} operands", network.inputs.len());
        };
        let (given, expected) = (tensor.shape(), network.get_shape::<Vec<_>>(labels));
        if given != expected {
            fail!(
                Shape,
                "constant {index} has shape {given:?}, but the network takes {expected:?}"
            );
        }
        if tensor.device() != device {
            let other = tensor.device();
            fail!(Device, "constant {index} is on {other:?}, but the plan is for {device:?}");
        }
        if values[index].replace(tensor).is_some() {
            fail!(Shape, "constant {index} is given twice");
        }
    }
    Ok(values)
}
