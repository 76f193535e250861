//! The interface to the vendors' convolution libraries, and their cost model.

use einsmith_core::backend::Address;
use einsmith_core::{DType, Precision, Result};
use einsmith_ir::contraction::MAX_ALIGNMENT;
use einsmith_ir::convolution::{ConvolutionDescriptor, Dimension, Pass, W, X, Y};
use einsmith_kernels::Target;
use smallvec::SmallVec;

use crate::blas::{Gemm, Matrix, Transform};
use crate::vendor_model;

/// One value for each axis of a tensor, with that of the channels second, or for each spatial axis.
pub type Extents = SmallVec<i32, 5>;

/// One pass of a cross-correlation in 2 or 3 dimensions, on dense tensors that are aligned to 16
/// bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DenseConvolution {
    /// A real floating-point type. Accumulation uses its accumulator type.
    pub dtype: DType,
    /// Which tensor is written.
    pub pass: Pass,
    /// Whether the channels of all three are innermost in memory.
    pub channels_last: bool,
    /// The shapes of [`X`], [`W`] and [`Y`]. Each has fewer than 2³¹ elements.
    pub shapes: [Extents; 3],
    /// The stride between windows.
    pub stride: Extents,
    /// The zeros on each side of the input.
    pub padding: Extents,
    /// The stride between filter taps.
    pub dilation: Extents,
    /// The number of groups of channels.
    pub groups: i32,
    /// Whether single-precision factors may be rounded to TF32.
    pub allows_tf32: bool,
}

/// One of a library's algorithms for a [`DenseConvolution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DnnAlgorithm {
    /// The library's number for it.
    pub id: u64,
    /// The workspace that it needs.
    pub workspace_bytes: usize,
}

/// A vendor's convolutions, on its [`Driver`](crate::Driver)'s queue.
pub trait Dnn: Send + Sync {
    /// The library's algorithms for `convolution`, best first. Empty if it is unsupported.
    ///
    /// Each sums products directly, in a fixed order: none uses Winograd, an FFT or atomics.
    fn list_algorithms(&self, convolution: &DenseConvolution) -> Vec<DnnAlgorithm>;

    /// Queues a pass. The tensor that it writes is not read.
    ///
    /// # Safety
    /// `algorithm` was listed for `convolution`. The addresses of [`X`], [`W`] and [`Y`] are valid
    /// for their shapes, and `workspace` for the algorithm's bytes.
    unsafe fn convolve(
        &self,
        convolution: &DenseConvolution,
        algorithm: DnnAlgorithm,
        addresses: [Address; 3],
        workspace: Address,
    ) -> Result<()>;
}

impl DenseConvolution {
    /// The library's form of `descriptor`, if it supports its layout without copies.
    pub(crate) fn from_descriptor(descriptor: &ConvolutionDescriptor) -> Option<Self> {
        let ConvolutionDescriptor { dtype, pass, loads, store, .. } = *descriptor;
        let is_supported =
            !(dtype.is_complex() || dtype.is_integer() || store.scale || store.accumulate);
        let alignments = [loads[0].alignment, loads[1].alignment, store.alignment];
        let fits = |role| i32::try_from(descriptor.count_elements(role)).is_ok();
        if !is_supported || alignments != [MAX_ALIGNMENT; 3] || ![X, W, Y].into_iter().all(fits) {
            return None;
        }
        // The libraries take one dimension as the second of two.
        let (mut axes, mut dimensions) = (descriptor.axes.clone(), descriptor.dimensions.clone());
        if let [_] = dimensions[..] {
            axes.iter_mut().for_each(|axes| axes.insert(2, (1, 0)));
            let flat =
                Dimension { input: 1, kernel: 1, output: 1, stride: 1, padding: 0, dilation: 1 };
            dimensions.insert(0, flat);
        }
        dimensions
            .iter()
            .try_for_each(|d| i32::try_from(d.input + 2 * d.padding).ok().map(drop))?;
        let collect_values =
            |value: fn(&Dimension) -> usize| dimensions.iter().map(|d| value(d) as i32).collect();
        let in_order = |channels_last| Self {
            dtype,
            pass,
            channels_last,
            shapes: axes.each_ref().map(|axes| axes.iter().map(|axis| axis.0 as i32).collect()),
            stride: collect_values(|d| d.stride),
            padding: collect_values(|d| d.padding),
            dilation: collect_values(|d| d.dilation),
            groups: descriptor.groups as i32,
            allows_tf32: dtype == DType::F32 && store.precision == Precision::Tf32,
        };
        [false, true].into_iter().map(in_order).find(|dense| {
            let mut pairs =
                [X, W, Y].into_iter().flat_map(|i| axes[i].iter().zip(dense.strides(i)));
            pairs.all(|(&(extent, stride), expected)| extent == 1 || stride == expected as isize)
        })
    }

    /// The strides of [`X`], [`W`] or [`Y`], in the order of its shape.
    pub fn strides(&self, role: usize) -> Extents {
        let shape = &self.shapes[role];
        let mut order: SmallVec<usize, 5> = (0..shape.len()).collect();
        if self.channels_last {
            order[1..].rotate_left(1);
        }
        let (mut strides, mut stride) = (shape.clone(), 1);
        for axis in order.into_iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis];
        }
        strides
    }

    /// The time of cuDNN on an H100, which runs a pass as a GEMM with implicit operands.
    pub(crate) fn estimate_seconds(&self, target: &Target) -> f64 {
        let elements = self.shapes.each_ref().map(|shape| shape.iter().product::<i32>());
        let [inputs, outputs] = [self.shapes[W][1], self.shapes[W][0] / self.groups];
        let (positions, taps) =
            (elements[Y] / self.shapes[Y][1], elements[W] / self.shapes[W][0] / inputs);
        let [m, n, k] = match self.pass {
            Pass::Forward => [positions, outputs, inputs * taps],
            Pass::InputGradient => [positions, inputs, outputs * taps],
            Pass::WeightGradient => [inputs * taps, outputs, positions],
        };
        let matrices = [Matrix { transform: Transform::None, leading: 32, batch_stride: 1 }; 3];
        let gemm = Gemm {
            dtype: self.dtype,
            m,
            n,
            k,
            batch: self.groups,
            matrices,
            allows_tf32: self.allows_tf32,
            is_new: false,
        };
        let is_16_bit = self.dtype.bytes() == 2;
        let product = vendor_model::estimate_seconds(&gemm, !is_16_bit || inputs % 8 == 0, target);
        // Its tensor-core kernels need channels last, so it transposes all three tensors.
        let transposed_elements = if (is_16_bit || self.allows_tf32) && !self.channels_last {
            elements.map(f64::from)
        } else {
            [0.0; 3]
        };
        let transpose_seconds =
            transposed_elements.iter().sum::<f64>() * 2.0 * self.dtype.bytes() as f64
                / target.costs.library.transpose_bytes_per_second;
        target.costs.library.convolution_host_seconds.max(product + transpose_seconds)
    }
}
