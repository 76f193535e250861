//! Rejecting GPU calls in a forked child, where a driver's behaviour is undefined.
//!
//! The child also lacks the parent's other threads, so a lock that one of them held stays locked.
//! Callers check before they take a lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use einsmith_core::{Error, Result};
use einsmith_threads::count_forks;

/// The fork count when a driver first started. Comparing process IDs would cost a system call.
static INITIAL_FORK_COUNT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Makes [`check_process`] fail in the children of later forks. Call it before a driver starts.
pub fn record_driver_start() {
    INITIAL_FORK_COUNT.fetch_min(count_forks(), Relaxed);
}

/// Whether this process was forked from one that had started a GPU driver.
#[inline]
pub fn is_child() -> bool {
    count_forks() > INITIAL_FORK_COUNT.load(Relaxed)
}

/// Fails if [`is_child`].
#[inline]
pub fn check_process() -> Result<()> {
    const MESSAGE: &str = "a GPU cannot be used in a process that was forked after the GPU driver \
        was initialised: fork before opening a device, or spawn a new process";
    if is_child() { Err(Error::Device(MESSAGE.into())) } else { Ok(()) }
}
