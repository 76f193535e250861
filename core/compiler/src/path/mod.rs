//! The order in which an einsum's operands are contracted, and the labels along which it is sliced.

mod hoist;
mod pairs;
mod select;
mod steps;

pub use hoist::{HoistedNetwork, Subnetwork, hoist_constants};
pub use pairs::find_path;
pub(crate) use pairs::{check_path, convert_to_merges, find_low_traffic_paths};
pub use select::{MemoryBudget, PathOptions, SelectedPath, select_path, slice_further};
pub use steps::{StepPositions, resolve_steps};
