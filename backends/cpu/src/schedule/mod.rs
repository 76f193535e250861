//! Choosing how to run one contraction: a pure function of it and of the instruction set.
//!
//! The loop nest is split into cache blocks. In each one the kernel accesses an operand in place,
//! or through a buffer that a strided copy packs or unpacks.

pub(crate) mod cost;
mod estimate;
pub(crate) mod geometry;
pub(crate) mod heuristic;
mod parameters;
mod search;
mod traffic;
pub(crate) mod vectorization;

pub(crate) use parameters::{Access, CYCLES_PER_THREAD, NOMINAL_THREADS, ScheduleContext};
pub(crate) use search::Schedule;
