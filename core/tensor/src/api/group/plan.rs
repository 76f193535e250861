//! One route for every device of a group, and each one's partition of its slices.

use std::ops::{ControlFlow, Range};

use einsmith_ir::contraction::InputAttributes;
use einsmith_ir::network::MAX_OPERANDS;
use einsmith_ir::{Element, Result, fail};
use itertools::{Itertools, izip};

use super::devices::{Group, run_on_threads};
use super::processes::compute_fingerprint;
use crate::api::network::Network;
use crate::api::options::PlanOptions;
use crate::api::plan::Plan;
use crate::api::tensor::Tensor;
use crate::runtime::compile::query_default_memory_limit;
use crate::runtime::launch::{Progress, count_slices_per_report};

/// A [`Plan`] on each device of a [`Group`], all with the same path and slices.
#[derive(Debug)]
pub struct GroupPlan<'g, T: Element> {
    group: &'g Group,
    plans: Vec<Plan<T>>,
    /// Lets the processes check that they are running the same plan.
    fingerprint: u64,
    /// How many slices each device runs before the processes exchange their status.
    slices_per_report: u64,
}

impl Group {
    /// Compiles `network` with enough slices to keep every device busy.
    ///
    /// The memory limit is for each device. Rank 0 searches, and its options choose the route.
    pub fn plan<T: Element>(
        &self,
        network: &Network,
        options: PlanOptions,
    ) -> Result<GroupPlan<'_, T>> {
        let identity =
            (T::DTYPE, network.inputs(), network.output(), network.sizes(), network.output_shape());
        self.status_exchange.exchange_status(("planning", &identity), Ok(()))?;
        let limit = options.memory_limit.unwrap_or_else(|| self.compute_memory_limit::<T>(network));
        let limit = self.status_exchange.reduce_min(limit as u64) as usize;
        let mut options = options.memory_limit(limit);
        options.path.worker_count = self.worker_count;
        let first =
            (self.rank() == 0).then(|| network.plan::<T>(&self.devices[0], options.clone()));
        let first = self.status_exchange.exchange_status("searching", first.transpose())?;

        let pairs = first.iter().flat_map(|plan| [plan.path(), &plan.slices()].concat());
        let values = pairs.flat_map(|(a, b)| [a as u64, b as u64]).flat_map(u64::to_le_bytes);
        let route = self.status_exchange.broadcast(values.collect());
        let values = route.as_chunks().0.iter().map(|&value| u64::from_le_bytes(value) as usize);
        let pairs: Vec<(usize, usize)> = values.tuples().collect();
        let (path, slices) = pairs.split_at(network.inputs().len().saturating_sub(1));
        options.path.worker_count = 1;
        let options = options.path(path).slices(slices.to_vec());
        let others = run_on_threads(&self.devices[first.iter().len()..], |device| {
            let plan = network.plan::<T>(device, options.clone())?;
            if plan.slices() != slices {
                fail!(Limit, "{device:?} needs more than {limit} bytes for the group's slices");
            }
            Ok(plan)
        });
        let plans = first
            .into_iter()
            .chain(self.status_exchange.exchange_status("compiling", others)?)
            .collect_vec();
        let slices_per_report = self.status_exchange.reduce_min(count_slices_per_report(
            &plans[0].spec.compiled.program,
            self.devices[0].backend(),
        ));
        Ok(GroupPlan {
            group: self,
            plans,
            fingerprint: compute_fingerprint((identity, route)),
            slices_per_report,
        })
    }

    /// What each device has free once it holds the operands. Processes share their host's memory.
    fn compute_memory_limit<T: Element>(&self, network: &Network) -> usize {
        let elements = network.input_shapes().map(|shape| shape.iter().product::<usize>());
        let operands = elements.fold(0, usize::saturating_add).saturating_mul(size_of::<T>());
        let local_process_count = self
            .status_exchange
            .communicator
            .as_ref()
            .map_or(1, |communicator| communicator.local_process_count());
        let free = self.devices.iter().enumerate().filter_map(|(index, device)| {
            let free = query_default_memory_limit(device.backend())?;
            let local = if device.name() == "cpu" { free / local_process_count } else { free };
            Some(if index == 0 { local } else { local.saturating_sub(operands) })
        });
        // The partial result of a 16-bit type is an f32 tensor beside the result.
        let widened_element_bytes = if size_of::<T>() == 2 { size_of::<f32>() } else { 0 };
        let widened_bytes =
            network.output_shape().into_iter().fold(widened_element_bytes, usize::saturating_mul);
        free.min().map_or(usize::MAX, |free| free.saturating_sub(widened_bytes))
    }
}

impl<T: Element> GroupPlan<'_, T> {
    /// The plan of this process's first device. Its counts are those of the full contraction.
    pub fn plan(&self) -> &Plan<T> {
        &self.plans[0]
    }

    /// Contracts `operands`, which are copied to each device that lacks them.
    ///
    /// Every process gets the full result on its first device. It is an error if an operand's
    /// values differ between processes.
    pub fn run<'a>(&self, operands: impl IntoIterator<Item = &'a Tensor<T>>) -> Result<Tensor<T>> {
        self.run_observed(operands, |_| ControlFlow::Continue(()))
    }

    /// The same, with an observer as in [`Plan::run_observed`]. Any process's may cancel the run.
    pub fn run_observed<'a>(
        &self,
        operands: impl IntoIterator<Item = &'a Tensor<T>>,
        mut observer: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Tensor<T>> {
        let Self { group, plans, fingerprint, slices_per_report } = self;
        let (status_exchange, total) = (&group.status_exchange, self.plan().slice_count());
        let operands = operands.into_iter().take(MAX_OPERANDS + 1).collect_vec();
        let active_devices = if total == 1 { &group.devices[..1] } else { &group.devices };
        // Dense operands have the layouts that the route was agreed for.
        let copies = run_on_threads(active_devices, |device| {
            operands
                .iter()
                .map(|operand| operand.to_device(device)?.to_aligned())
                .collect::<Result<Vec<_>>>()
        });
        let copies = status_exchange.exchange_status(("copying", fingerprint), copies)?;
        group.compare_operands(&copies[0])?;
        if total == 1 {
            return status_exchange.exchange_status(
                "running unsliced",
                self.plan().run_observed(&copies[0], observer),
            );
        }

        // A sum of 16-bit slices is kept in f32, across the devices too.
        let shape = self.plan().network().output_shape();
        let sums = run_on_threads(&group.devices, |device| device.zeros::<T::Accumulator>(&shape));
        let sums = status_exchange.exchange_status("allocating", sums)?;
        let calls = izip!(plans, &copies, &sums)
            .map(|(plan, copies, sum)| plan.bind(copies).postfix.with_target(&sum.view, None));
        let calls = calls.collect_vec();
        let programs =
            run_on_threads(&calls, |(postfix, target)| postfix.bind_program(Some(*target)));
        let programs = status_exchange.exchange_status("binding programs", programs)?;
        // SAFETY: each sum is new, and its program was compiled for it.
        let runs = run_on_threads(izip!(&programs, &sums), |(program, sum)| unsafe {
            program.begin_slices(&sum.view, total)
        });
        let started =
            runs.and_then(|runs| Progress { done: 0, total }.report(&mut observer).map(|()| runs));
        let runs = status_exchange.exchange_status("beginning", started)?;

        let partitions = (0..group.worker_count)
            .map(|worker| partition_slices(total, worker, group.worker_count))
            .collect_vec();
        for start in
            (0..total.div_ceil(group.worker_count as u64)).step_by(*slices_per_report as usize)
        {
            let end_after =
                |partition: &Range<u64>, count| partition.end.min(partition.start + count);
            let local = izip!(&runs, &partitions[group.first_worker_index..], &group.devices);
            let results = run_on_threads(local, |(run, partition, device)| {
                run.launch_slices(
                    end_after(partition, start)..end_after(partition, start + slices_per_report),
                )?;
                device.synchronize()
            });
            let done = partitions
                .iter()
                .map(|partition| end_after(partition, start + slices_per_report) - partition.start)
                .sum();
            status_exchange.exchange_status(
                "running",
                results.and_then(|_| Progress { done, total }.report(&mut observer)),
            )?;
        }
        drop(runs);
        drop(programs);
        drop(calls);
        let sum = group.sum(sums)?;
        let result = match T::DTYPE == T::Accumulator::DTYPE {
            true => Ok(Tensor::new(sum.view)),
            false => sum.cast().eval(),
        };
        status_exchange.exchange_status("rounding the sum", result)
    }
}

/// The slices of one worker. The counts of any two workers differ by at most 1.
fn partition_slices(total: u64, worker: usize, worker_count: usize) -> Range<u64> {
    let start = |worker: usize| (u128::from(total) * worker as u128 / worker_count as u128) as u64;
    start(worker)..start(worker + 1)
}

impl<T: Element> Tensor<T> {
    /// The same values, laid out as a new tensor's are.
    fn to_aligned(&self) -> Result<Self> {
        match self.view.layout.is_row_major() && self.view.load() == InputAttributes::ALIGNED {
            true => Ok(self.clone()),
            false => self.copy_to_new(),
        }
    }
}
