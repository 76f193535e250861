//! Convolution and its gradients.

use std::sync::Arc;

use einsmith_ir::convolution::{ConvolutionSettings, Pass};
use einsmith_ir::{Element, Result};

use super::expr::Expr;
use super::network::{Description, Network};
use super::tensor::Tensor;
use crate::runtime::postfix::Callee;

/// The settings of a convolution in 1, 2 or 3 dimensions. As in PyTorch, the kernel is not flipped.
///
/// The input is `[batch, channels, spatial..]` and the weights are
/// `[output channels, channels / groups, kernel..]`. A setting has one value for each spatial axis,
/// or one for all of them. Any error in it is reported when an expression is evaluated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Convolution(pub(super) ConvolutionSettings);

impl Convolution {
    /// Stride 1, no padding, no dilation, one group, and channels first.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the stride between windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self(ConvolutionSettings { stride: stride.as_ref().into(), ..self.0 })
    }

    /// Sets the number of zeros on each side of the input.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self(ConvolutionSettings { padding: padding.as_ref().into(), ..self.0 })
    }

    /// Sets the spacing between the elements of a window.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self(ConvolutionSettings { dilation: dilation.as_ref().into(), ..self.0 })
    }

    /// Splits the input's and the output's channels into this many groups, which do not mix.
    pub fn groups(self, groups: usize) -> Self {
        Self(ConvolutionSettings { groups, ..self.0 })
    }

    /// Moves axis 1 of the input, the weights and the output to the end.
    pub fn channels_last(self) -> Self {
        Self(ConvolutionSettings { channels_last: true, ..self.0 })
    }

    /// The convolution of `input` with `weights`.
    pub fn forward<'a, T: Element>(
        &'a self,
        input: &'a Tensor<T>,
        weights: &'a Tensor<T>,
    ) -> Expr<'a, T> {
        Expr::from_call(Callee::Convolution(&self.0, Pass::Forward, &[]), [input, weights])
    }

    /// The gradient with respect to an input of `input_shape`, which is the transposed convolution.
    ///
    /// `gradient` is that with respect to the output. Nothing is conjugated.
    pub fn input_gradient<'a, T: Element>(
        &'a self,
        gradient: &'a Tensor<T>,
        weights: &'a Tensor<T>,
        input_shape: &'a [usize],
    ) -> Expr<'a, T> {
        Expr::from_call(
            Callee::Convolution(&self.0, Pass::InputGradient, input_shape),
            [gradient, weights],
        )
    }

    /// The gradient with respect to weights of `weight_shape`.
    ///
    /// `gradient` is that with respect to the output. Nothing is conjugated.
    pub fn weight_gradient<'a, T: Element>(
        &'a self,
        input: &'a Tensor<T>,
        gradient: &'a Tensor<T>,
        weight_shape: &'a [usize],
    ) -> Expr<'a, T> {
        Expr::from_call(
            Callee::Convolution(&self.0, Pass::WeightGradient, weight_shape),
            [input, gradient],
        )
    }

    /// The forward pass on operands of these shapes, to plan it or to learn its output's shape.
    pub fn network(&self, input: &[usize], weights: &[usize]) -> Result<Network> {
        let output_shape =
            self.0.infer_result_shape(Pass::Forward, [input, weights, &[]])?.into_vec();
        let (convolution, input_shapes) =
            (Some((Arc::new(self.0.clone()), Pass::Forward)), vec![input.into(), weights.into()]);
        Ok(Network(Description::Unlabelled { convolution, input_shapes, output_shape }))
    }
}
