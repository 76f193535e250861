//! From a type-erased expression to a launch: caching, algorithm selection, linking and tuning.

pub(crate) mod cache;
pub(crate) mod compile;
pub(crate) mod device;
pub(crate) mod evaluate;
pub(crate) mod launch;
pub(crate) mod link;
pub(crate) mod plan_spec;
pub(crate) mod postfix;
pub(crate) mod profile;
pub(crate) mod tune;
pub(crate) mod vendor;
pub(crate) mod view;

mod decisions;
mod fixture;
mod sampled_lru;
mod samples;
mod select;
mod timing;
