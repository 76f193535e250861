//! The state that the compute and the traffic terms of the cost model share.

use super::geometry::Geometry;
use super::parameters::{Preference, ScheduleParameters};
use super::vectorization::VectorizationPlan;
use crate::simd::Kernels;
use crate::weights::Weights;

/// The kernel's loop extents in one cache block.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    pub batches: usize,
    pub rows: usize,
    pub columns: usize,
    pub k_iterations: usize,
}

pub(super) struct Estimate<'a> {
    pub plan: &'a VectorizationPlan,
    pub kernels: &'a Kernels,
    pub geometry: &'a Geometry,
    pub sizes: &'a [usize],
    pub preference: Preference,
    /// The number of cache blocks, with short ones counted by their volume.
    pub work: f64,
    pub parallel_blocks: f64,
    pub reduction_blocks: f64,
    pub cache: f64,
    pub weights: &'a Weights,
    /// The parameters whose cost is estimated, in place of the best ones.
    pub fixed: Option<&'a ScheduleParameters>,
}
