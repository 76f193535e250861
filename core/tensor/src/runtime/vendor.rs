//! How a GPU vendor's devices are detected.

use einsmith_ir::Result;

use super::device::Device;
use crate::backend::LibraryStatus;

/// One GPU vendor's entry points, through which devices are detected.
#[derive(Clone, Copy)]
pub struct Vendor {
    /// The number of devices, or why there can be none. It never panics.
    pub count: fn() -> Result<usize>,
    /// Whether the device with this index shares the host's memory. It does not open the device.
    pub is_integrated: fn(usize) -> Result<bool>,
    /// Opens the device with this index, or says why it cannot be used. It never panics.
    pub open: fn(usize) -> Result<Device>,
    /// Looks for each of the vendor's libraries.
    pub libraries: fn() -> Vec<LibraryStatus>,
}
