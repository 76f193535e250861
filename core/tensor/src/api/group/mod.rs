//! Devices that partition the slices of a contraction, in one process or in many.

mod checksum;
mod devices;
mod plan;
mod processes;
mod sum;

pub use devices::Group;
pub use plan::GroupPlan;
pub use processes::ProcessCommunicator;
pub(crate) use processes::StatusExchange;
