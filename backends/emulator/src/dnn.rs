//! A reference convolution library, which checks its buffers.

use einsmith_core::backend::Address;
use einsmith_core::{Element, Error, Result, with_element};
use einsmith_gpu::{DenseConvolution, Dnn, DnnAlgorithm};
use einsmith_ir::convolution::{W, X, Y};

use crate::driver::Emulator;
use crate::memory::pointer;

/// Both compute the same thing.
const ALGORITHMS: [DnnAlgorithm; 2] =
    [DnnAlgorithm { id: 3, workspace_bytes: 1000 }, DnnAlgorithm { id: 5, workspace_bytes: 0 }];

impl Dnn for Emulator {
    /// It rejects three groups, to model a library that does not support every configuration.
    fn list_algorithms(&self, convolution: &DenseConvolution) -> Vec<DnnAlgorithm> {
        if convolution.groups == 3 { Vec::new() } else { ALGORITHMS.into() }
    }

    unsafe fn convolve(
        &self,
        convolution: &DenseConvolution,
        algorithm: DnnAlgorithm,
        addresses: [Address; 3],
        workspace: Address,
    ) -> Result<()> {
        let create_error =
            |error| Error::Device(format!("the emulator rejects {convolution:?}: {error}"));
        if !self.list_algorithms(convolution).contains(&algorithm) {
            return Err(create_error("there is no such algorithm".into()));
        }
        let sizes =
            [X, W, Y].map(|role| count_elements(convolution, role) * convolution.dtype.bytes());
        let buffers =
            addresses.into_iter().zip(sizes).chain([(workspace, algorithm.workspace_bytes)]);
        for (address, bytes) in buffers.filter(|&(_, bytes)| bytes > 0) {
            self.memory
                .check(address, bytes)
                .map_err(|access| create_error(format!("it accesses {access}")))?;
            if !address.is_multiple_of(16) {
                return Err(create_error("a buffer is misaligned".into()));
            }
        }
        // SAFETY: each tensor has been checked to be aligned and within an allocation.
        with_element!(convolution.dtype, T => unsafe { convolve::<T>(convolution, addresses) });
        Ok(())
    }
}

fn count_elements(convolution: &DenseConvolution, role: usize) -> usize {
    convolution.shapes[role].iter().product::<i32>() as usize
}

/// # Safety
/// The addresses are aligned, and valid for their shapes.
unsafe fn convolve<T: Element>(convolution: &DenseConvolution, addresses: [Address; 3]) {
    let DenseConvolution { shapes, stride, padding, dilation, groups, pass, .. } = convolution;
    let (strides, [first, second, result]) =
        ([X, W, Y].map(|i| convolution.strides(i)), pass.roles());
    let index =
        |role: usize, offset: i32, axis: usize| offset / strides[role][axis] % shapes[role][axis];
    let get_pointer = |role: usize, offset: i32| {
        pointer(addresses[role]).cast::<T>().wrapping_add(offset as usize)
    };
    let mut accumulators = vec![0.0; count_elements(convolution, result)];
    // The weights of one output channel are contiguous.
    let filter = count_elements(convolution, W) as i32 / shapes[W][0];
    for y in 0..count_elements(convolution, Y) as i32 {
        let output_channel = index(Y, y, 1);
        for w in output_channel * filter..(output_channel + 1) * filter {
            let channel = output_channel / (shapes[W][0] / groups) * shapes[W][1] + index(W, w, 1);
            let origin = index(Y, y, 0) * strides[X][0] + channel * strides[X][1];
            let x = (0..stride.len()).try_fold(origin, |x, i| {
                let position =
                    index(Y, y, 2 + i) * stride[i] + index(W, w, 2 + i) * dilation[i] - padding[i];
                (0..shapes[X][2 + i])
                    .contains(&position)
                    .then_some(x + position * strides[X][2 + i])
            });
            let Some(offsets) = x.map(|x| [x, w, y]) else { continue };
            // SAFETY: the caller guarantees the validity of every element.
            let [a, b] = [first, second]
                .map(|role| unsafe { *get_pointer(role, offsets[role]) }.to_complex().re);
            accumulators[offsets[result] as usize] += a * b;
        }
    }
    for (offset, sum) in (0..).zip(accumulators) {
        // SAFETY: as above.
        unsafe { *get_pointer(result, offset) = T::from_complex(sum.into()) };
    }
}
