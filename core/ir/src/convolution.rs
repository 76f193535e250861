//! The convolution op: its settings, and the descriptor of one pass on tensors with known layouts.

use std::fmt;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::contraction::{InputAttributes, OutputAttributes};
use crate::layout::{Layout, PerAxis, element_count};
use crate::{DType, Result, fail};

/// The maximum number of spatial axes.
pub const MAX_DIMENSIONS: usize = 3;

/// The role of the input, or of the gradient with respect to it.
pub const X: usize = 0;
/// The role of the weights, or of the gradient with respect to them.
pub const W: usize = 1;
/// The role of the output, or of the gradient with respect to it.
pub const Y: usize = 2;

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// [`Y`] from [`X`] and [`W`].
    Forward,
    /// [`X`] from [`Y`] and [`W`].
    InputGradient,
    /// [`W`] from [`X`] and [`Y`].
    WeightGradient,
}

impl Pass {
    /// The roles of the two operands and of the result.
    pub fn roles(self) -> [usize; 3] {
        match self {
            Self::Forward => [X, W, Y],
            Self::InputGradient => [Y, W, X],
            Self::WeightGradient => [X, Y, W],
        }
    }
}

/// One spatial axis: tap `r` of output `q` reads input `q × stride + r × dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dimension {
    /// The input's extent, without padding.
    pub input: usize,
    /// The number of taps.
    pub kernel: usize,
    /// The output's extent.
    pub output: usize,
    /// The step between windows.
    pub stride: usize,
    /// The zeros on each side of the input.
    pub padding: usize,
    /// The spacing between taps.
    pub dilation: usize,
}

/// The user's settings. Each list has one value for each spatial axis, or one for all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionSettings {
    /// The step between windows.
    pub stride: PerAxis<usize>,
    /// The number of zeros on each side of the input.
    pub padding: PerAxis<usize>,
    /// The step between the elements of a window.
    pub dilation: PerAxis<usize>,
    /// The number of groups of channels.
    pub groups: usize,
    /// Whether the channels are the last axis of each tensor, and not axis 1.
    pub channels_last: bool,
}

impl Default for ConvolutionSettings {
    fn default() -> Self {
        let [stride, padding, dilation] = [1, 0, 1].map(|value| PerAxis::from([value]));
        Self { stride, padding, dilation, groups: 1, channels_last: false }
    }
}

impl ConvolutionSettings {
    /// The shape of the result of `pass`, from the shapes of its two operands and of a gradient.
    pub fn infer_result_shape(
        &self,
        pass: Pass,
        given_shapes: [&[usize]; 3],
    ) -> Result<PerAxis<usize>> {
        let mut shapes = [&[][..]; 3];
        for (role, shape) in pass.roles().into_iter().zip(given_shapes) {
            element_count(shape)?;
            shapes[role] = shape;
        }
        let output = self.infer_output_shape(shapes[X], shapes[W])?;
        element_count(&output)?;
        if pass != Pass::Forward && output != shapes[Y] {
            fail!(Shape, "the gradient has shape {:?}, but the output has {output:?}", shapes[Y]);
        }
        Ok(if pass == Pass::Forward { output } else { given_shapes[2].into() })
    }

    /// One value for each axis of a tensor, with that of the channels second.
    fn move_channels_first<T: Copy>(&self, values: &[T]) -> PerAxis<T> {
        let mut values = PerAxis::from(values);
        if self.channels_last {
            values[1..].rotate_right(1);
        }
        values
    }

    /// The spatial axes of a `kernel` on an input of this shape.
    pub fn compute_dimensions(
        &self,
        input: &[usize],
        kernel: &[usize],
    ) -> Result<SmallVec<Dimension, MAX_DIMENSIONS>> {
        let count = input.len() - 2;
        // The kernel is checked first, because it is also a pooling's default stride.
        let settings = [
            ("kernel", kernel, 1),
            ("stride", &self.stride[..], 1),
            ("padding", &self.padding[..], 0),
            ("dilation", &self.dilation[..], 1),
        ];
        for (name, values, min) in settings {
            if values.len() != 1 && values.len() != count {
                fail!(Shape, "{name} {values:?} does not match the {count} spatial axes");
            }
            if values.iter().any(|&value| value < min) {
                fail!(Shape, "{name} {values:?} has a zero");
            }
        }
        let mut padded_shape = self.move_channels_first(input);
        let dimension = |(axis, padded): (usize, &mut usize)| {
            let [kernel, stride, padding, dilation] =
                settings.map(|(_, values, _)| values[axis % values.len()]);
            let input =
                std::mem::replace(padded, padding.saturating_mul(2).saturating_add(*padded));
            let span = dilation.saturating_mul(kernel - 1).saturating_add(1);
            let Some(slack) = padded.checked_sub(span) else {
                fail!(
                    Shape,
                    "a window spans {span} on spatial axis {axis}, which has {padded} with its padding"
                );
            };
            // An unused stride or dilation may be large enough to overflow an offset.
            let (stride, dilation) = (stride.min(slack + 1), dilation.min(span));
            Ok(Dimension { input, kernel, output: slack / stride + 1, stride, padding, dilation })
        };
        let dimensions = padded_shape[2..].iter_mut().enumerate().map(dimension);
        let dimensions = dimensions.collect::<Result<_>>()?;
        element_count(&padded_shape)?;
        Ok(dimensions)
    }

    /// The shape of the output, if the two shapes and the settings are consistent.
    fn infer_output_shape(&self, input: &[usize], weights: &[usize]) -> Result<PerAxis<usize>> {
        if !(3..=MAX_DIMENSIONS + 2).contains(&input.len()) || weights.len() != input.len() {
            fail!(
                Shape,
                "a convolution's input and weights both have 3, 4 or 5 axes, not {input:?} and {weights:?}"
            );
        }
        let ([x, w], groups) = ([input, weights].map(|s| self.move_channels_first(s)), self.groups);
        if groups == 0 || !w[0].is_multiple_of(groups) {
            fail!(Shape, "{} output channels cannot form {groups} groups", w[0]);
        }
        if w[1].checked_mul(groups) != Some(x[1]) {
            fail!(
                Shape,
                "the input {input:?} has {} channels, but the weights {weights:?} take {groups} × {}",
                x[1],
                w[1]
            );
        }
        let mut output = PerAxis::from([x[0]]);
        output.extend(
            self.compute_dimensions(input, &w[2..])?.iter().map(|dimension| dimension.output),
        );
        output.insert(if self.channels_last { output.len() } else { 1 }, w[0]);
        Ok(output)
    }
}

/// One pass of a convolution, on tensors with no empty axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionDescriptor {
    /// The type of every tensor.
    pub dtype: DType,
    /// What is computed.
    pub pass: Pass,
    /// The number of groups of channels.
    pub groups: usize,
    /// The spatial axes.
    pub dimensions: SmallVec<Dimension, MAX_DIMENSIONS>,
    /// The extent and the stride of each axis of [`X`], [`W`] and [`Y`], with the channels second.
    pub axes: [SmallVec<(usize, isize), 5>; 3],
    /// How the two operands are read.
    pub loads: [InputAttributes; 2],
    /// How the result is written.
    pub store: OutputAttributes,
}

impl ConvolutionDescriptor {
    /// Describes `pass`, given the layouts of its two operands and of its result.
    pub fn new(
        settings: &ConvolutionSettings,
        pass: Pass,
        dtype: DType,
        operand_layouts: [&Layout; 3],
        loads: [InputAttributes; 2],
        store: OutputAttributes,
    ) -> Result<Self> {
        let mut layouts = operand_layouts;
        for (role, layout) in pass.roles().into_iter().zip(operand_layouts) {
            layouts[role] = layout;
        }
        let kernel = settings.move_channels_first(&layouts[W].shape);
        let axes = layouts.map(|layout| {
            let axes = layout.axes().map(|(n, stride)| (n, if n == 1 { 0 } else { stride }));
            settings.move_channels_first(&axes.collect_vec()).into_iter().collect()
        });
        Ok(Self {
            dtype,
            pass,
            groups: settings.groups,
            dimensions: settings.compute_dimensions(&layouts[X].shape, &kernel[2..])?,
            axes,
            loads,
            store,
        })
    }

    /// The number of elements of [`X`], [`W`] or [`Y`].
    pub fn count_elements(&self, role: usize) -> usize {
        self.axes[role].iter().map(|axis| axis.0).product()
    }
}

impl fmt::Display for ConvolutionDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, w] = [X, W].map(|role| self.axes[role].iter().map(|axis| axis.0).format(" × "));
        let pass = ["", "input gradient of ", "weight gradient of "][self.pass as usize];
        write!(f, "{pass}convolution of {x} with {w}")
    }
}
