//! Schedules and kernel source for NVIDIA and AMD GPUs. Everything here is a pure function.
//!
//! A [`Schedule`] tiles a contraction's loops. [`select_dynamic_schedule`] selects one by
//! heuristic, and [`search_candidates`] searches with a cost model. [`lower`] turns it into
//! [`Launch`]es of [`Kernel`]s, with the shape either compiled in or passed at run time. A
//! [`FusedSchedule`] does the same for several contractions in one kernel.
//!
//! Each module imports only those before it: `cost_tables`, `target`, `layout`, `codegen`, `cost`,
//! `problem`, `tiling`, `memory`, `atoms`, `templates`, `schedule`, `fused`, `families`.

mod atoms;
mod codegen;
mod cost;
mod cost_tables;
mod families;
mod fused;
mod layout;
mod memory;
mod problem;
mod schedule;
mod target;
mod templates;
mod tiling;

pub use codegen::kernel::{ENTRY_POINT, Kernel, ShapeMode};
pub use codegen::launch::{Buffer, Geometry, Launch, LoweredOp, MAX_ARGUMENT_BYTES};
pub use cost::estimate_streaming_seconds;
pub use cost_tables::{CostTables, HeuristicCosts, KernelCosts, LibraryCosts};
pub use families::list_families;
pub use fused::lowering::lower_fused;
pub use fused::schedule::FusedSchedule;
pub use fused::search::{
    estimate_fused_schedule_seconds, estimate_fused_seconds, search_fused_candidates,
};
pub use schedule::context::estimate_schedule_seconds;
pub use schedule::estimate::estimate_contraction_seconds;
pub use schedule::heuristic::{
    estimate_dynamic_seconds, list_dynamic_candidates, select_default_schedule,
    select_dynamic_schedule,
};
pub use schedule::lowering::lower;
pub use schedule::parameters::{Candidate, Schedule};
pub use schedule::search::{estimate_searched_seconds, search_candidates};
pub use target::{Architecture, Target};
pub use templates::loop_nest::lower_loop_nest;

/// Changes with the meaning, ranking or serialised form of schedules, which invalidates cached
/// ones.
pub const REVISION: &str = concat!(env!("CARGO_PKG_VERSION"), "-6");
