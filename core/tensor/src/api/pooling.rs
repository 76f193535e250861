//! Pooling: a reduction over a view of overlapping windows.

use einsmith_ir::convolution::{Dimension, MAX_DIMENSIONS};
use einsmith_ir::layout::{Layout, PerAxis, element_count};
use einsmith_ir::{Element, Result, fail};

use super::convolution::Convolution;
use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::view::View;

/// The settings of pooling in 1, 2 or 3 dimensions, over `[batch, channels, spatial..]`.
///
/// As in a [`Convolution`], a setting has one value for each spatial axis, or one for all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pooling {
    kernel: PerAxis<usize>,
    settings: Convolution,
}

impl Pooling {
    /// Adjacent windows of this size, with no padding and with the channels first.
    pub fn new(kernel: impl AsRef<[usize]>) -> Self {
        Self { kernel: kernel.as_ref().into(), settings: Convolution::new().stride(kernel) }
    }

    /// Sets the stride between windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { settings: self.settings.stride(stride), ..self }
    }

    /// Sets the number of elements that are added on each side of the input.
    ///
    /// Every window must still contain an element of the input.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { settings: self.settings.padding(padding), ..self }
    }

    /// Sets the spacing between the elements of a window.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self { settings: self.settings.dilation(dilation), ..self }
    }

    /// Moves axis 1 of the input and the output to the end.
    pub fn channels_last(self) -> Self {
        Self { settings: self.settings.channels_last(), ..self }
    }

    /// The largest element of each window. The padding is the type's lowest value.
    pub fn max<T: Element>(&self, input: &Tensor<T>) -> Result<Tensor<T>> {
        let lowest = || match T::DTYPE.is_integer() {
            true => Expr::from(i64::MIN >> (64 - 8 * size_of::<T>())),
            false => Expr::from(f64::NEG_INFINITY),
        };
        let (windows, taps) = self.create_window_view(input, lowest)?;
        windows.max(&taps[..]).eval()
    }

    /// The mean of each window. The padding is zeros, and counts.
    pub fn mean<T: Element>(&self, input: &Tensor<T>) -> Result<Tensor<T>> {
        let (windows, taps) = self.create_window_view(input, || Expr::from(0i64))?;
        windows.mean(&taps[..]).eval()
    }

    /// A view with the output's axes and then the kernel's, and the indices of the latter.
    fn create_window_view<T: Element>(
        &self,
        input: &Tensor<T>,
        padding: impl Fn() -> Expr<'static, T>,
    ) -> Result<(Tensor<T>, Vec<usize>)> {
        let rank = input.rank();
        if !(3..=MAX_DIMENSIONS + 2).contains(&rank) {
            fail!(Shape, "pooling takes 3, 4 or 5 axes, but the shape is {:?}", input.shape());
        }
        let dimensions = self.settings.0.compute_dimensions(input.shape(), &self.kernel)?;
        if let Some(axis) = dimensions.iter().position(has_empty_window) {
            let Dimension { input, kernel, padding, dilation, .. } = dimensions[axis];
            fail!(
                Shape,
                "a pooling window contains only padding on spatial axis {axis}: \
                 extent {input}, kernel {kernel}, padding {padding}, dilation {dilation}"
            );
        }
        let first = if self.settings.0.channels_last { 1 } else { 2 };
        let spatial: Vec<_> = (first..).zip(dimensions).collect();
        let mut shape = input.view.layout.shape.clone();
        for &(axis, Dimension { output, kernel, .. }) in &spatial {
            shape[axis] = output;
            shape.push(kernel);
        }
        element_count(&shape)?;
        let view = match spatial.iter().any(|(_, d)| d.padding > 0) {
            true => pad_input(input, &spatial, padding)?.view,
            false => input.view.clone(),
        };
        let mut layout = Layout { shape, ..view.layout.clone() };
        for &(axis, Dimension { stride, dilation, .. }) in &spatial {
            layout.strides.push(layout.strides[axis] * dilation as isize);
            layout.strides[axis] *= stride as isize;
        }
        Ok((Tensor::new(view.with_layout(layout)), (rank..rank + spatial.len()).collect()))
    }
}

/// Whether some window along this axis contains no element of the input.
fn has_empty_window(dimension: &Dimension) -> bool {
    let &Dimension { input, kernel, output, stride, padding, dilation } = dimension;
    if (kernel - 1) * dilation < padding || (output - 1) * stride >= padding + input {
        return true;
    }
    // A window that starts at `start < 0` skips the input if `start mod dilation >= input`. Adding
    // `gap` carries into the quotient for exactly those, and there may be too many to enumerate.
    let gap = dilation.saturating_sub(input);
    let (count, residue) =
        (output.min(padding.div_ceil(stride)), padding.next_multiple_of(dilation) - padding);
    let sum_from =
        |offset: usize| sum_quotients([count, stride, offset, dilation].map(|n| n as u128));
    gap > 0 && sum_from(residue + gap) > sum_from(residue)
}

/// The sum of `(offset + i × slope) / divisor` over `i < count`, by Euclid's algorithm.
fn sum_quotients([count, slope, offset, divisor]: [u128; 4]) -> u128 {
    if count == 0 {
        return 0;
    }
    let integral = count * (count - 1) / 2 * (slope / divisor) + count * (offset / divisor);
    let end = slope % divisor * count + offset % divisor;
    integral + sum_quotients([end / divisor, divisor, end % divisor, slope % divisor])
}

/// A copy of `input`, padded with `value`.
fn pad_input<T: Element>(
    input: &Tensor<T>,
    spatial: &[(usize, Dimension)],
    value: impl Fn() -> Expr<'static, T>,
) -> Result<Tensor<T>> {
    let mut shape = input.shape().to_vec();
    spatial.iter().for_each(|(axis, d)| shape[*axis] += 2 * d.padding);
    let padded_buffer = View::uninitialised(input.device(), T::DTYPE, Layout::row_major(&shape)?)?;
    let mut interior = padded_buffer.layout.clone();
    for &(axis, Dimension { input, padding, .. }) in spatial.iter().filter(|(_, d)| d.padding > 0) {
        // One launch fills both borders, as the two indices of an additional axis.
        let (mut borders, stride) = (interior.clone(), interior.strides[axis]);
        borders.shape[axis] = padding;
        borders.shape.push(2);
        borders.strides.push((padding + input) as isize * stride);
        value().postfix.into_argument().write_to(&padded_buffer.with_layout(borders), None)?;
        interior.shape[axis] = input;
        interior.offset += padding as isize * stride;
    }
    Expr::from(input)
        .postfix
        .into_argument()
        .write_to(&padded_buffer.with_layout(interior), None)?;
    Ok(Tensor::new(padded_buffer))
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;

    #[test]
    fn empty_window_detection_matches_enumeration() {
        for (input, kernel, stride, padding, dilation) in iproduct!(0..6, 1..5, 1..8, 0..14, 1..9) {
            let settings =
                Convolution::new().stride([stride]).padding([padding]).dilation([dilation]);
            let Ok(dimensions) = settings.0.compute_dimensions(&[1, 1, input], &[kernel]) else {
                continue;
            };
            let is_input = |position: usize| (padding..padding + input).contains(&position);
            let expected = (0..dimensions[0].output)
                .any(|window| !(0..kernel).any(|tap| is_input(window * stride + tap * dilation)));
            assert_eq!(has_empty_window(&dimensions[0]), expected, "{:?}", dimensions[0]);
        }
    }
}
