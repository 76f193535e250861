//! The all-reduce of the results of a group's devices.

use std::num::Wrapping;
use std::ops::AddAssign;
use std::sync::OnceLock;

use einsmith_ir::{DType, Element, Result};
use itertools::izip;

use super::devices::{Group, run_on_threads};
use crate::api::tensor::Tensor;
use crate::backend::Communicator;
use crate::host_memory::zeroed;

impl Group {
    /// The sum of every process's `partials`, which are dense, unshared, and one for each device.
    pub(super) fn sum<T: Element>(&self, mut partials: Vec<Tensor<T>>) -> Result<Tensor<T>> {
        let real = match T::DTYPE.accumulator() {
            DType::C64 => DType::F32,
            DType::C128 => DType::F64,
            other => other,
        };
        if self.communicators.is_empty() || T::DTYPE.accumulator() != T::DTYPE {
            return self.sum_on_host(partials, real);
        }
        let count = partials[0].len() * size_of::<T>() / real.bytes();
        // SAFETY: each tensor is unshared, and has `count` numbers on its communicator's device.
        self.run_collective("enqueueing the sum", |index, communicator| unsafe {
            communicator.enqueue_sum(partials[index].view.address(), count, real)
        })?;
        self.run_collective("summing", |_, communicator| communicator.wait_for_sum())?;
        Ok(partials.swap_remove(0))
    }

    /// Calls `call` with each communicator and its index. A failure in any process aborts them all,
    /// because the other devices would wait for the failed one until their timeout.
    fn run_collective(
        &self,
        stage: &str,
        call: impl Fn(usize, &dyn Communicator) -> Result<()> + Sync,
    ) -> Result<()> {
        let (communicators, first_error) = (&self.communicators, OnceLock::new());
        let abort_all = || communicators.iter().for_each(|communicator| communicator.abort());
        let result = run_on_threads(communicators.iter().enumerate(), |(index, communicator)| {
            // The errors that the abort causes must not hide the original one.
            call(index, &**communicator).map_err(|error| {
                let error = first_error.get_or_init(|| error).clone();
                abort_all();
                error
            })
        });
        self.status_exchange.exchange_status(stage, result).map(drop).inspect_err(|_| abort_all())
    }

    /// `real` is the type of the accumulator's components.
    fn sum_on_host<T: Element>(&self, partials: Vec<Tensor<T>>, real: DType) -> Result<Tensor<T>> {
        let shape = partials[0].shape().to_vec();
        let local = zeroed::<T::Accumulator>(partials[0].len()).and_then(|mut sums| {
            let mut widened = zeroed::<T::Accumulator>(sums.len())?;
            for partial in partials {
                izip!(&mut widened, partial.to_vec()?).for_each(|(to, from)| *to = from.widen());
                match real {
                    DType::F32 => add::<f32, _>(&mut sums, &widened),
                    DType::F64 => add::<f64, _>(&mut sums, &widened),
                    DType::I32 => add::<Wrapping<i32>, _>(&mut sums, &widened),
                    _ => add::<Wrapping<i64>, _>(&mut sums, &widened),
                }
            }
            Ok(sums)
        });
        let mut sums = self.status_exchange.exchange_status("summing on the host", local)?;
        self.status_exchange
            .communicator
            .iter()
            .for_each(|communicator| communicator.sum(real, bytemuck::cast_slice_mut(&mut sums)));
        let result = zeroed::<T>(sums.len()).and_then(|mut narrowed| {
            izip!(&mut narrowed, sums).for_each(|(to, sum)| *to = T::narrow(sum));
            self.devices[0].tensor_from_slice(shape, &narrowed)
        });
        self.status_exchange.exchange_status("storing the sum", result)
    }
}

fn add<Component: bytemuck::Pod + AddAssign, T: Element>(sums: &mut [T], terms: &[T]) {
    let terms: &[Component] = bytemuck::cast_slice(terms);
    izip!(bytemuck::cast_slice_mut::<T, Component>(sums), terms)
        .for_each(|(sum, &term)| *sum += term);
}
