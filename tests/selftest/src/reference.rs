//! The naive evaluation, in integers, that devices are compared with.

use std::num::Wrapping;

use einsmith_core::{C64, DType, Element, Network, Scalar};
use ndarray::ArrayD;
use num_complex::Complex;

/// A complex integer. It wraps as `i32` and `i64` tensors do, and small ones are exact in any type.
pub type Exact = Complex<Wrapping<i64>>;

pub const fn exact(re: i64, im: i64) -> Exact {
    Complex::new(Wrapping(re), Wrapping(im))
}

/// The nearest `T`. Real types drop the imaginary component.
pub fn element<T: Element>(value: Exact) -> T {
    match T::DTYPE {
        DType::I32 => Scalar::new(value.re.0 as i32).get(),
        DType::I64 => Scalar::new(value.re.0).get(),
        _ => T::from_complex(C64::new(value.re.0 as f64, value.im.0 as f64)),
    }
}

/// A value that corrupts any sum that it enters.
pub fn get_poison_value<T: Element>() -> T {
    match T::DTYPE.is_integer() {
        true => element(exact(0x5a5a_5a5b, 0)),
        false => T::from_complex(C64::new(f64::NAN, f64::NAN)),
    }
}

/// Contracts `operands` in one nest of loops, with a loop for each label.
pub fn contract_naively(network: &Network, operands: &[ArrayD<Exact>]) -> ArrayD<Exact> {
    let mut result = ArrayD::from_elem(network.output_shape(), exact(0, 0));
    let operands: Vec<_> = operands.iter().map(|operand| operand.as_standard_layout()).collect();
    let stride = |labels: &[usize], strides: &[isize], label: usize| {
        let axes = labels.iter().zip(strides).filter(|&(&other, _)| other == label);
        axes.map(|(_, &stride)| stride as usize).sum()
    };
    let loop_over = |(label, &extent): (usize, &usize)| Loop {
        extent,
        output: stride(network.output(), result.strides(), label),
        inputs: (network.inputs().iter().zip(&operands))
            .map(|(labels, operand)| stride(labels, operand.strides(), label))
            .collect(),
    };
    let mut loops: Vec<_> = network.sizes().iter().enumerate().map(loop_over).collect();
    loops.sort_by_key(|each| each.extent);
    let inputs: Vec<_> = operands.iter().filter_map(|operand| operand.as_slice()).collect();
    if let Some(output) = result.as_slice_mut().filter(|_| !network.sizes().contains(&0)) {
        add_products(&loops, &inputs, output);
    }
    result
}

/// One label's extent, and its stride in each tensor.
struct Loop {
    extent: usize,
    inputs: Vec<usize>,
    output: usize,
}

fn add_products(loops: &[Loop], inputs: &[&[Exact]], output: &mut [Exact]) {
    match loops {
        [] => output[0] += inputs.iter().map(|input| input[0]).product::<Exact>(),
        [last] => {
            for i in 0..last.extent {
                let mut product = inputs[0][i * last.inputs[0]];
                for (input, stride) in inputs.iter().zip(&last.inputs).skip(1) {
                    product *= input[i * stride];
                }
                output[i * last.output] += product;
            }
        }
        [outer, inner @ ..] => {
            for i in 0..outer.extent {
                let moved = inputs.iter().zip(&outer.inputs).map(|(input, s)| &input[i * s..]);
                add_products(inner, &moved.collect::<Vec<_>>(), &mut output[i * outer.output..]);
            }
        }
    }
}
