//! Isolation of a case that panics.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

/// Turns a panic into an error, so that the other cases still run.
pub fn catch_panic<T>(function: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}
