//! Sums over many devices, through a vendor's library.

use std::time::Duration;

use einsmith_ir::program::Address;
use einsmith_ir::{DType, Result};

/// The name under which devices find each other.
pub type CommunicatorId = [u8; 128];

/// The environment variable that sets how many seconds a collective may take.
pub const COLLECTIVE_TIMEOUT_VARIABLE: &str = "EINSMITH_COLLECTIVE_TIMEOUT";

/// One device's way into NCCL or RCCL.
pub trait Collectives: Send {
    /// The library's name.
    fn name(&self) -> &'static str;

    /// A new name, for one communicator.
    fn new_id(&self) -> Result<CommunicatorId>;

    /// Joins as `rank`, and returns once all `size` devices have. Each wait fails after `timeout`.
    fn join(
        self: Box<Self>,
        id: &CommunicatorId,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Box<dyn Communicator>>;
}

/// One device's membership of a set that sums together.
pub trait Communicator: Send + Sync {
    /// Queues the sum over all members of `count` numbers, in place. `dtype` is f32, f64, i32 or i64.
    ///
    /// # Safety
    /// `address` is valid and initialised for them, and the caller has exclusive access.
    unsafe fn enqueue_sum(&self, address: Address, count: usize, dtype: DType) -> Result<()>;

    /// Waits for the enqueued sum. After an error, the caller must [`abort`](Self::abort).
    fn wait_for_sum(&self) -> Result<()>;

    /// Cancels a sum, even while another thread waits for it. Later sums fail.
    fn abort(&self);
}
