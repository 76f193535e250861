//! Device memory that is kept for reuse, because a driver's allocations are slow and its frees
//! wait.
//!
//! A device has one queue, so a released block can be handed out at once: whatever is queued on it
//! next runs after whatever still uses it.

use std::collections::{BTreeMap, VecDeque};

use einsmith_core::backend::Address;
use einsmith_core::{Error, MemoryUsage, Result};
use parking_lot::Mutex;

use crate::driver::Driver;
use crate::fork;

const MIN_BLOCK_BYTES: usize = 512;

/// The most that rounding adds to a request, so that a tensor can fill nearly the whole device.
const MAX_GRANULARITY_BYTES: usize = 32 << 20;

/// A cached block serves a request of down to half its size, if that wastes no more than this.
/// Changing shapes then need a block for each doubling, and not for each size.
const MAX_UNUSED_BYTES: usize = 256 << 20;

/// Cached memory is kept up to this, or to twice the most that was ever in use if that is more.
const MIN_CACHE_LIMIT_BYTES: usize = 1 << 30;

/// What a vendor's library may take for itself, for its workspace and the kernels that it loads.
const LIBRARY_HEADROOM_BYTES: usize = 256 << 20;

pub(crate) struct Pool {
    enabled: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each block size, the cached blocks with the time of their release, oldest first.
    free_lists: BTreeMap<usize, VecDeque<(u64, Address)>>,
    /// The size of each block that is in use for a smaller request.
    oversized: BTreeMap<Address, usize>,
    cached_bytes: usize,
    used_bytes: usize,
    peak_bytes: usize,
    release_count: u64,
}

impl Pool {
    pub fn new(enabled: bool) -> Self {
        Self { enabled, state: Mutex::default() }
    }

    pub fn allocate(&self, driver: &impl Driver, bytes: usize) -> Result<Address> {
        fork::check_process()?;
        if !self.enabled {
            return driver.allocate(bytes).inspect(|_| self.state.lock().used_bytes += bytes);
        }
        let size = round_block_size(bytes);
        if let Some(address) = self.state.lock().take_cached_block(size) {
            return Ok(address);
        }
        let address =
            self.retry_allocation(driver, || driver.allocate(size)).map_err(
                |error| match error {
                    Error::OutOfMemory { device, .. } => Error::OutOfMemory { device, bytes },
                    other => other,
                },
            )?;
        let mut state = self.state.lock();
        state.used_bytes += size;
        state.peak_bytes = state.peak_bytes.max(state.used_bytes);
        Ok(address)
    }

    /// # Safety
    /// `address` came from `allocate(driver, bytes)` and is not used again.
    pub unsafe fn release(&self, driver: &impl Driver, address: Address, bytes: usize) {
        if fork::is_child() {
            return;
        }
        if !self.enabled {
            self.state.lock().used_bytes -= bytes;
            // SAFETY: without the pool, the caller's allocation is the driver's.
            return unsafe { driver.free(address) };
        }
        let mut state = self.state.lock();
        let size = state.oversized.remove(&address).unwrap_or_else(|| round_block_size(bytes));
        state.release_count += 1;
        state.used_bytes -= size;
        state.cached_bytes += size;
        let time = state.release_count;
        state.free_lists.entry(size).or_default().push_back((time, address));
        let cache_limit = state.peak_bytes.saturating_mul(2).max(MIN_CACHE_LIMIT_BYTES);
        if state.cached_bytes > cache_limit {
            drop(state);
            self.shrink_to(driver, cache_limit);
        }
    }

    pub fn measure_usage(&self) -> MemoryUsage {
        if fork::is_child() {
            return MemoryUsage { allocated_bytes: 0, cached_bytes: 0 };
        }
        let State { cached_bytes, used_bytes, .. } = *self.state.lock();
        MemoryUsage { allocated_bytes: used_bytes, cached_bytes }
    }

    pub fn cached_bytes(&self) -> usize {
        self.state.lock().cached_bytes
    }

    /// Runs `operation`, and if the device is full, releases the cached blocks and runs it again.
    fn retry_allocation<T>(
        &self,
        driver: &impl Driver,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        match operation() {
            Err(Error::OutOfMemory { .. }) => {
                self.shrink_to(driver, 0);
                operation()
            }
            result => result,
        }
    }

    /// As [`Self::retry_allocation`], for a call that allocates inside a vendor's library or
    /// driver. Those report a full device as any of several failures, so the device is asked.
    pub fn call_library<T>(
        &self,
        driver: &impl Driver,
        mut call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        fork::check_process()?;
        self.retry_allocation(driver, || {
            call().map_err(|error| match self.get_missing_headroom(driver) {
                bytes @ 1.. if !matches!(error, Error::OutOfMemory { .. }) => {
                    tracing::debug!(%error, "a library failed on a full device");
                    Error::OutOfMemory { device: driver.info().name.clone(), bytes }
                }
                _ => error,
            })
        })
    }

    /// Whether a vendor's library has enough free memory to start, after releasing the cached
    /// blocks if necessary.
    pub fn ensure_library_headroom(&self, driver: &impl Driver) -> bool {
        self.ensure_free_bytes(driver, self.get_library_headroom())
    }

    /// Whether the driver has `bytes` free, after releasing the cached blocks if that is necessary.
    pub fn ensure_free_bytes(&self, driver: &impl Driver, bytes: usize) -> bool {
        let is_sufficient = || bytes == 0 || !driver.free_bytes().is_ok_and(|free| free < bytes);
        is_sufficient() || {
            self.shrink_to(driver, 0);
            is_sufficient()
        }
    }

    /// The free bytes that a library needs. It is small if the pool has not filled the device.
    fn get_library_headroom(&self) -> usize {
        let State { cached_bytes, used_bytes, .. } = *self.state.lock();
        LIBRARY_HEADROOM_BYTES.min((cached_bytes + used_bytes) / 4)
    }

    fn get_missing_headroom(&self, driver: &impl Driver) -> usize {
        driver.free_bytes().map_or(0, |free| self.get_library_headroom().saturating_sub(free))
    }

    /// Frees the blocks that have been idle longest, until at most `cached_bytes` are left.
    pub fn shrink_to(&self, driver: &impl Driver, cached_bytes: usize) {
        if fork::is_child() {
            return;
        }
        // The lock is held so that a thread that is short of memory waits for these frees.
        let mut state = self.state.lock();
        while state.cached_bytes > cached_bytes
            && let Some(address) = state.take_oldest()
        {
            // SAFETY: a cached block is a driver's allocation with no owner.
            unsafe { driver.free(address) };
        }
    }
}

impl State {
    /// Takes the newest block, so that a loop sees the same addresses in every iteration.
    fn take_cached_block(&mut self, requested: usize) -> Option<Address> {
        let mut candidates = self
            .free_lists
            .range_mut(requested..=requested.saturating_add(requested.min(MAX_UNUSED_BYTES)));
        let (size, (_, address)) =
            candidates.find_map(|(&size, blocks)| Some((size, blocks.pop_back()?)))?;
        if size > requested {
            self.oversized.insert(address, size);
        }
        self.cached_bytes -= size;
        self.used_bytes += size;
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        Some(address)
    }

    fn take_oldest(&mut self) -> Option<Address> {
        let non_empty = self.free_lists.iter_mut().filter(|(_, blocks)| !blocks.is_empty());
        let (size, blocks) = non_empty.min_by_key(|(_, blocks)| blocks[0])?;
        self.cached_bytes -= size;
        blocks.pop_front().map(|(_, address)| address)
    }
}

/// Rounds up to one of eight sizes in each doubling, so that changing shapes reuse the same blocks.
fn round_block_size(bytes: usize) -> usize {
    let granularity =
        ((1usize << bytes.max(1).ilog2()) / 8).clamp(MIN_BLOCK_BYTES, MAX_GRANULARITY_BYTES);
    bytes.checked_next_multiple_of(granularity).unwrap_or(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_fit_and_waste_little() {
        for bytes in (0..62).flat_map(|bits| [1 << bits, (1 << bits) + 1, (3 << bits) - 1]) {
            let waste = round_block_size(bytes) - bytes;
            assert!(waste < MIN_BLOCK_BYTES.max(bytes / 8).min(MAX_GRANULARITY_BYTES), "{bytes}");
        }
        assert_eq!(round_block_size(usize::MAX), usize::MAX);
    }
}
