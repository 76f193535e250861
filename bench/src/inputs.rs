//! Random operands that are cheap to generate, and that the host can read without a copy.
//!
//! Each type has one pool of standard-normal values. The device stores a buffer that repeats the pool,
//! and each large operand is a separate segment of that buffer. The pool's second half is its first half
//! negated, so moving an operand by half a pool negates it, and the result with it.

use std::any::Any;
use std::collections::HashMap;
use std::f64::consts::{SQRT_2, TAU};
use std::sync::Arc;

use einsmith_core::{C64, DType, Device, Element, Error, Network, Result, Tensor};
use itertools::Itertools;
use ndarray::s;

/// Operands start at multiples of this many elements, as aligned as separate allocations.
const ALIGNMENT: usize = 128;
/// Its large prime factor keeps a wrong stride from reading an equal value.
const HALF_POOL_LEN: usize = ALIGNMENT * 4093;
const POOL_LEN: usize = 2 * HALF_POOL_LEN;
/// Operands up to this length are uploaded one by one, which lets them be scaled.
const MAX_UPLOADED_LEN: usize = 1 << 18;
/// The limit on halvings of one operand, which keeps most f16 elements normal.
const MAX_HALVINGS: f64 = 8.0;

/// The exact values of one row-major operand.
#[derive(Clone)]
pub struct HostOperand {
    values: Arc<[C64]>,
    start: usize,
}

impl HostOperand {
    #[inline]
    pub fn get(&self, index: usize) -> C64 {
        self.values[(self.start + index) % POOL_LEN]
    }
}

/// The operands of one case.
pub struct Operands<T: Element> {
    pub host: Vec<HostOperand>,
    pub tensors: Vec<Tensor<T>>,
    /// The same, with the first negated.
    pub negated: Vec<Tensor<T>>,
}

/// The source of operands on one device.
#[derive(Default)]
pub struct Inputs(HashMap<DType, Box<dyn Any>>);

impl Inputs {
    pub fn generate_operands<T: Element>(
        &mut self,
        device: &Device,
        network: &Network,
        offset: usize,
    ) -> Result<Operands<T>> {
        let generator =
            self.0.entry(T::DTYPE).or_insert_with(|| Box::new(InputGenerator::<T>::new()));
        generator
            .downcast_mut::<InputGenerator<T>>()
            .expect("the key is its type")
            .generate_operands(device, network, offset)
    }
}

struct InputGenerator<T: Element> {
    /// Each value is one that `T` represents exactly.
    pool: Arc<[C64]>,
    random_buffer: Option<Tensor<T>>,
}

impl<T: Element> InputGenerator<T> {
    fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let scale = if T::DTYPE.is_complex() { 1.0 } else { SQRT_2 };
        // Box and Muller's transform.
        let mut normal =
            || C64::from_polar(scale * (-(1.0 - rng.f64()).ln()).sqrt(), TAU * rng.f64());
        let half = (0..HALF_POOL_LEN).map(|_| T::from_complex(normal()).to_complex()).collect_vec();
        Self {
            pool: half.iter().copied().chain(half.iter().map(|v| -v)).collect(),
            random_buffer: None,
        }
    }

    fn generate_operands(
        &mut self,
        device: &Device,
        network: &Network,
        offset: usize,
    ) -> Result<Operands<T>> {
        let lengths = network.input_shapes().map(|shape| shape.iter().product()).collect_vec();
        // The first operand's negation starts half a pool later, so that length is reserved too.
        let (mut starts, mut end) = (Vec::new(), 0usize);
        for (index, len) in lengths.iter().enumerate() {
            starts.push(end);
            let reserved_len = usize::next_multiple_of(len + offset, ALIGNMENT)
                + usize::from(index == 0) * HALF_POOL_LEN;
            end = end.saturating_add(reserved_len);
        }
        let scales = compute_scales(network, &lengths, T::DTYPE);
        let shapes = network.input_shapes().collect_vec();
        let mut create_operand = |index: usize, start: usize| {
            let (shape, len, start) = (&shapes[index], lengths[index], start + offset);
            let segment = HostOperand { values: self.pool.clone(), start };
            if len > MAX_UPLOADED_LEN {
                let tensor = self
                    .reserve_random_buffer(device, end)?
                    .slice(s![start..start + len])?
                    .reshape(shape)?;
                return Ok((segment, tensor));
            }
            let elements = (0..len).map(|i| T::from_complex(segment.get(i) * scales[index]));
            let elements = elements.collect_vec();
            let values = elements.iter().map(|element| element.to_complex()).collect();
            let padded = [&vec![T::from_complex(C64::ZERO); offset], &elements[..]].concat();
            let tensor = device.tensor_from_slice([padded.len()], &padded)?.slice(s![offset..])?;
            Ok((HostOperand { values, start: 0 }, tensor.reshape(shape)?))
        };
        let operands =
            starts.iter().enumerate().map(|(index, &start)| create_operand(index, start));
        let (host, tensors): (_, Vec<_>) = operands.collect::<Result<_, Error>>()?;
        let mut negated = tensors.clone();
        negated[0] = create_operand(0, HALF_POOL_LEN)?.1;
        Ok(Operands { host, tensors, negated })
    }

    /// A buffer of at least `len` elements.
    fn reserve_random_buffer(&mut self, device: &Device, len: usize) -> Result<&Tensor<T>> {
        let random_buffer =
            match self.random_buffer.take().filter(|random_buffer| random_buffer.len() >= len) {
                Some(random_buffer) => random_buffer,
                None => {
                    let pool = self.pool.iter().map(|&value| T::from_complex(value)).collect_vec();
                    let pool = device.tensor_from_slice([POOL_LEN], &pool)?;
                    let rows = pool.broadcast([len.div_ceil(POOL_LEN), POOL_LEN])?.contiguous()?;
                    rows.reshape([rows.len()])?
                }
            };
        Ok(self.random_buffer.insert(random_buffer))
    }
}

/// A power of two for each operand, which keeps the result of many operands from overflowing.
///
/// A sum of n terms grows by √n, and the operands that have its label each cancel an equal fraction of that.
fn compute_scales(network: &Network, lengths: &[usize], dtype: DType) -> Vec<f64> {
    if lengths.len() <= 2 || dtype.is_integer() {
        return vec![1.0; lengths.len()];
    }
    let incidence_counts =
        network.inputs().iter().flat_map(|labels| labels.iter().unique()).counts();
    let mut remaining_exponent = 0.0;
    let scale = |(labels, &len): (&Vec<usize>, &usize)| {
        for label in labels.iter().unique().filter(|label| !network.output().contains(label)) {
            remaining_exponent += (network.sizes()[*label].max(1) as f64).log2()
                / 2.0
                / incidence_counts[label] as f64;
        }
        let may_scale = len <= MAX_UPLOADED_LEN;
        let halvings =
            if may_scale { f64::min(remaining_exponent.floor(), MAX_HALVINGS) } else { 0.0 };
        remaining_exponent -= halvings;
        (-halvings).exp2()
    };
    network.inputs().iter().zip(lengths).map(scale).collect()
}
