//! The schedules of one contraction: their selection, cost and lowering.

pub(crate) mod context;
pub(crate) mod estimate;
pub(crate) mod heuristic;
pub(crate) mod lowering;
pub(crate) mod parameters;
pub(crate) mod search;
