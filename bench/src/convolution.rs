//! Convolution cases, and their reference.

use anyhow::ensure;
use einsmith_core::{C64, Convolution, DType, Network, Result};
use fastrand::Rng;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::check::Expected;
use crate::fields::Fields;
use crate::inputs::HostOperand;

const SAMPLE_COUNT: usize = 128;

/// A forward pass, with the channels first unless it says otherwise.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct ConvolutionCase {
    op: Op,
    /// Those of the input and of the weights.
    shapes: [Vec<usize>; 2],
    pad: Vec<usize>,
    stride: Vec<usize>,
    dilation: Vec<usize>,
    groups: usize,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    channels_last: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    Conv1d = 1,
    Conv2d,
    Conv3d,
}

impl ConvolutionCase {
    /// The types in which a case that names none is timed.
    pub const DTYPES: [DType; 2] = [DType::F32, DType::Bf16];

    pub fn parse(fields: &mut Fields) -> anyhow::Result<Self> {
        let case = Self {
            op: fields.take_required("op")?,
            shapes: fields.take_required("shapes")?,
            pad: fields.take_required("pad")?,
            stride: fields.take_required("stride")?,
            dilation: fields.take_optional("dilation")?.unwrap_or_else(|| vec![1]),
            groups: fields.take_optional("groups")?.unwrap_or(1),
            channels_last: fields.take_optional("channels_last")?.unwrap_or(false),
        };
        let (spatial_rank, shapes) = (case.op as usize, &case.shapes);
        ensure!(
            shapes.iter().all(|shape| shape.len() == spatial_rank + 2),
            "field `shapes`: the `op` conv{spatial_rank}d needs {} axes, not {shapes:?}",
            spatial_rank + 2
        );
        Ok(case)
    }

    pub fn network(&self) -> Result<Network> {
        let settings = Convolution::new().stride(&self.stride).padding(&self.pad);
        let settings = settings.dilation(&self.dilation).groups(self.groups);
        let settings = if self.channels_last { settings.channels_last() } else { settings };
        settings.network(&self.shapes[0], &self.shapes[1])
    }

    /// The first output, the last, and others at random.
    pub fn compute_expected(&self, dtype: DType, operands: &[HostOperand]) -> Result<Expected> {
        let ([input, weights], output) = (&self.shapes, self.network()?.output_shape());
        let (outputs, terms) =
            (output.iter().product::<usize>(), weights[1..].iter().product::<usize>());
        let (channel, first_spatial) =
            if self.channels_last { (input.len() - 1, 1) } else { (1, 2) };
        let value = |linear_index: usize| {
            let output_index = unravel_index(linear_index, &output);
            let group = output_index[channel] / (weights[0] / self.groups);
            let term = |weight: usize| {
                let kernel_index = unravel_index(weight, weights);
                let offset = (1..input.len()).try_fold(output_index[0], |offset, axis| {
                    let setting = |values: &[usize]| values[(axis - first_spatial) % values.len()];
                    let index = match axis == channel {
                        true => group * weights[axis] + kernel_index[axis],
                        false => (output_index[axis] * setting(&self.stride)
                            + kernel_index[axis] * setting(&self.dilation))
                        .checked_sub(setting(&self.pad))?,
                    };
                    (index < input[axis]).then_some(offset * input[axis] + index)
                })?;
                Some(operands[0].get(offset) * operands[1].get(weight))
            };
            (output_index[channel] * terms..(output_index[channel] + 1) * terms)
                .filter_map(term)
                .sum::<C64>()
        };
        let mut rng = Rng::with_seed(1);
        let sample_index =
            |sample| [0, outputs - 1].get(sample).copied().unwrap_or_else(|| rng.usize(..outputs));
        let indices = (0..if outputs > 0 { SAMPLE_COUNT } else { 0 }).map(sample_index).unique();
        Ok(Expected::of_product(indices.map(|p| (p, value(p))).collect(), dtype, terms))
    }
}

/// The coordinates of a row-major linear index.
fn unravel_index(mut linear_index: usize, shape: &[usize]) -> [usize; 5] {
    let mut index = [0; 5];
    for (axis, extent) in shape.iter().enumerate().rev() {
        (linear_index, index[axis]) = (linear_index / extent, linear_index % extent);
    }
    index
}
