//! The devices of a group, and their communicators.

use std::fmt;
use std::time::Duration;

use einsmith_ir::{Result, fail};
use itertools::Itertools;

use super::processes::StatusExchange;
use crate::backend::{COLLECTIVE_TIMEOUT_VARIABLE, Communicator, CommunicatorId};
use crate::runtime::device::Device;

const DEFAULT_COLLECTIVE_TIMEOUT: Duration = Duration::from_secs(600);

/// Devices that contract one network together: each runs some of its slices, and their results are
/// summed by NCCL or RCCL, or else through the host.
///
/// If the group spans processes, each makes the same calls in the same order. A call that fails in
/// one of them fails in all, and so does every call once one has dropped its group.
pub struct Group {
    pub(super) devices: Vec<Device>,
    /// One for each device, or none.
    pub(super) communicators: Vec<Box<dyn Communicator>>,
    summed_by: &'static str,
    /// How many devices the processes of lower rank have, and how many there are in all.
    pub(super) first_worker_index: usize,
    pub(super) worker_count: usize,
    pub(super) status_exchange: StatusExchange,
}

impl Group {
    /// A group of this process's `devices`. Results go to the first.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Result<Self> {
        Self::create(StatusExchange::new(None), Ok(devices.into_iter().collect()))
    }

    pub(crate) fn create(
        status_exchange: StatusExchange,
        devices: Result<Vec<Device>>,
    ) -> Result<Self> {
        let inputs = devices
            .and_then(|devices| Ok((validate_devices(devices)?, read_collective_timeout()?)));
        let (devices, timeout) = status_exchange.exchange_status("forming a group", inputs)?;
        let counts = status_exchange.gather(devices.len() as u64);
        let first_worker_index = counts[..status_exchange.rank()].iter().sum::<u64>() as usize;
        let worker_count = counts.iter().sum::<u64>() as usize;
        let mut group = Self {
            devices,
            communicators: vec![],
            summed_by: "the host",
            first_worker_index,
            worker_count,
            status_exchange,
        };
        match group.connect(timeout) {
            Ok(connected) => (group.summed_by, group.communicators) = connected,
            Err(error) => tracing::info!(%error, "summing through the host"),
        }
        Ok(group)
    }

    /// Joins every device to the vendor's collectives, or none.
    fn connect(&self, timeout: Duration) -> Result<(&'static str, Vec<Box<dyn Communicator>>)> {
        let libraries: Result<Vec<_>> =
            self.devices.iter().map(|d| d.backend().collectives()).collect();
        let libraries = libraries.and_then(|all| match all.iter().map(|l| l.name()).all_equal() {
            true => Ok(all),
            false => fail!(Device, "the devices are of several vendors"),
        });
        let name = libraries.as_ref().map_or("", |all| all[0].name());
        let libraries = self.status_exchange.exchange_status(name, libraries)?;
        let id = match self.rank() {
            0 => libraries[0].new_id(),
            _ => Ok([0; size_of::<CommunicatorId>()]),
        };
        let mut id = self.status_exchange.exchange_status("naming a communicator", id)?;
        id = bytemuck::pod_read_unaligned(&self.status_exchange.broadcast(id.into()));
        let (worker_count, ranks) = (self.worker_count, (self.first_worker_index..).zip(libraries));
        let joined =
            run_on_threads(ranks, |(rank, library)| library.join(&id, rank, worker_count, timeout));
        Ok((name, self.status_exchange.exchange_status("joining a communicator", joined)?))
    }

    /// This process's devices.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// How many devices there are, in all processes.
    pub fn size(&self) -> usize {
        self.worker_count
    }

    /// The index of this process, from 0.
    pub fn rank(&self) -> usize {
        self.status_exchange.rank()
    }

    /// What sums the devices' results: `NCCL`, `RCCL` or `the host`.
    pub fn summed_by(&self) -> &'static str {
        self.summed_by
    }
}

fn read_collective_timeout() -> Result<Duration> {
    let Some(text) = std::env::var_os(COLLECTIVE_TIMEOUT_VARIABLE).filter(|text| !text.is_empty())
    else {
        return Ok(DEFAULT_COLLECTIVE_TIMEOUT);
    };
    match text.to_string_lossy().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => fail!(
            Device,
            "{COLLECTIVE_TIMEOUT_VARIABLE} must be a positive number of seconds, not {text:?}"
        ),
    }
}

fn validate_devices(devices: Vec<Device>) -> Result<Vec<Device>> {
    if devices.is_empty() {
        fail!(Device, "a group needs at least one device");
    }
    if let Some([duplicate, _]) = devices.iter().array_combinations().find(|[a, b]| a == b) {
        fail!(Device, "{duplicate:?} is in the group twice");
    }
    Ok(devices)
}

/// Runs `work` on each item concurrently, the first on this thread. Calls for one device may wait
/// for those for another, so a thread pool could deadlock.
pub(super) fn run_on_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let mut items = items.into_iter();
    std::thread::scope(|scope| {
        let first = items.next();
        let others = items.map(|item| scope.spawn(|| work(item))).collect_vec();
        let others = others
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        first.map(&work).into_iter().chain(others).collect()
    })
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, worker_count, .. } = self;
        write!(f, "{devices:?} of {worker_count} devices, summed by {}", self.summed_by())
    }
}
