//! Items for the other crates of this workspace. They are not part of the stable API.

use einsmith_ir::{Element, Result};

pub use crate::api::arrays::Host;
pub use crate::api::group::ProcessCommunicator;
use crate::api::group::{Group, StatusExchange};
use crate::api::network::Network;
use crate::api::plan::Plan;
pub use crate::api::solver::{Factors, factorise};
use crate::backend::{Backend, Step};
use crate::runtime::device::Device;

/// The internal methods of [`Device`].
pub trait DeviceInternals {
    /// Wraps a backend.
    #[allow(clippy::new_ret_no_self, reason = "only `Device` implements this trait")]
    fn new(backend: impl Backend + 'static) -> Device;

    /// The bytes that the device can allocate now, if its backend reports them.
    fn free_bytes(&self) -> Option<usize>;
}

impl DeviceInternals for Device {
    fn new(backend: impl Backend + 'static) -> Self {
        Self::from_backend(backend)
    }

    fn free_bytes(&self) -> Option<usize> {
        self.backend().free_bytes()
    }
}

/// The internal methods of [`Plan`].
pub trait PlanInternals {
    /// The bytes that a run's steps read and write, if each accesses each element once.
    fn bytes_moved(&self) -> f64;

    /// The duration of a run that the device's cost model predicts.
    fn modelled_seconds(&self) -> f64;

    /// The steps of a run, or `None` if some are in a slice loop.
    fn list_steps(&self) -> Option<Vec<Step>>;
}

impl<T: Element> PlanInternals for Plan<T> {
    fn bytes_moved(&self) -> f64 {
        self.count_bytes_moved()
    }

    fn modelled_seconds(&self) -> f64 {
        self.estimate_seconds()
    }

    fn list_steps(&self) -> Option<Vec<Step>> {
        let steps = self.spec.compiled.program.list_steps().into_iter();
        steps.map(|(step, is_in_loop)| (!is_in_loop).then(|| step.clone())).collect()
    }
}

/// The internal methods of [`Network`].
pub trait NetworkInternals {
    /// A low-cost contraction order, in the form that [`crate::PlanOptions::path`] takes.
    fn find_path(&self) -> Vec<(usize, usize)>;
}

impl NetworkInternals for Network {
    fn find_path(&self) -> Vec<(usize, usize)> {
        self.as_einsum()
            .map_or_else(Vec::new, |network| einsmith_compiler::path::find_path(network))
    }
}

/// A group of the `devices` of every process. An error in one process's is returned in all.
pub fn create_process_group(
    communicator: impl ProcessCommunicator + 'static,
    devices: Result<Vec<Device>>,
) -> Result<Group> {
    Group::create(StatusExchange::new(Some(Box::new(communicator))), devices)
}
