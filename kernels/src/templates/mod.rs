//! Kernel templates. Each instantiates its parameters as a cost profile and a launch.

pub(crate) mod direct;
pub(crate) mod loop_nest;
pub(crate) mod loop_nest_schedule;
pub(crate) mod packing;
pub(crate) mod tiled;
pub(crate) mod transpose;
