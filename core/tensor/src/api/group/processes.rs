//! Synchronising the processes of a group, so that none waits for one that has failed.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};

use einsmith_ir::{DType, Error, Result, fail};

/// The processes of a job, as one of them sees them. All make the same calls in the same order.
///
/// If a process dies, whatever started the job must end the others, as `mpirun` does.
pub trait ProcessCommunicator {
    /// The index of this process.
    fn rank(&self) -> usize;

    /// How many of the processes are on this machine, this one included.
    fn local_process_count(&self) -> usize;

    /// Each process's `value`, by rank.
    fn gather(&self, value: u64) -> Vec<u64>;

    /// Overwrites `bytes` with rank 0's, which are as many.
    fn broadcast(&self, bytes: &mut [u8]);

    /// Replaces each element with its sum over the processes. Integers wrap.
    ///
    /// `dtype` is f32, f64, i32 or i64, and `elements` is aligned for it.
    fn sum(&self, dtype: DType, elements: &mut [u8]);
}

const DEPARTED: u64 = 0;
const FAILED: u64 = 1;
const CANCELLED: u64 = 2;

/// Every exchange of data follows a call of [`StatusExchange::exchange_status`] that succeeded, with nothing between
/// them that can fail. So a process that leaves needs only to answer the next such call.
pub(crate) struct StatusExchange {
    pub communicator: Option<Box<dyn ProcessCommunicator>>,
    /// The rank that is known to have left, after which nothing is exchanged.
    departed_rank: Cell<Option<usize>>,
}

impl StatusExchange {
    pub fn new(communicator: Option<Box<dyn ProcessCommunicator>>) -> Self {
        Self { communicator, departed_rank: Cell::new(None) }
    }

    pub fn rank(&self) -> usize {
        self.communicator.as_ref().map_or(0, |communicator| communicator.rank())
    }

    pub fn gather(&self, value: u64) -> Vec<u64> {
        self.communicator
            .as_ref()
            .map_or_else(|| vec![value], |communicator| communicator.gather(value))
    }

    pub fn reduce_min(&self, value: u64) -> u64 {
        self.gather(value).into_iter().fold(value, u64::min)
    }

    /// Rank 0's `bytes`.
    pub fn broadcast(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.resize(self.gather(bytes.len() as u64)[0] as usize, 0);
        self.communicator.iter().for_each(|communicator| communicator.broadcast(&mut bytes));
        bytes
    }

    /// `result`, if every process has reached the same `stage` and succeeded.
    pub fn exchange_status<T>(&self, stage: impl Hash, result: Result<T>) -> Result<T> {
        let local = match result {
            Ok(_) => compute_fingerprint(stage) | 1 << 63,
            Err(Error::Cancelled) => CANCELLED,
            Err(_) => FAILED,
        };
        let values =
            if self.departed_rank.get().is_none() { self.gather(local) } else { Vec::new() };
        let rank_of = |value| values.iter().position(|&other| other == value);
        self.departed_rank.set(self.departed_rank.get().or(rank_of(DEPARTED)));
        let value = result?;
        if let Some(rank) = self.departed_rank.get() {
            fail!(Device, "rank {rank} has left the group");
        }
        if let Some(rank) = rank_of(FAILED) {
            fail!(Device, "rank {rank} has failed");
        }
        if rank_of(CANCELLED).is_some() {
            return Err(Error::Cancelled);
        }
        if let Some(rank) = values.iter().position(|&other| other != local) {
            fail!(Device, "rank {rank} is making another call, or has another network or type");
        }
        Ok(value)
    }
}

impl Drop for StatusExchange {
    fn drop(&mut self) {
        if self.departed_rank.get().is_none() {
            self.gather(DEPARTED);
        }
    }
}

/// The same in every process of one program.
pub(super) fn compute_fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
