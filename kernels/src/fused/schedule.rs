//! The parameters that determine a fused kernel.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::problem::PerAxis;

/// The choices that determine a fused kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FusedSchedule {
    /// The tile along each label.
    pub(super) tile_shape: Vec<u16>,
    pub(super) threads: u16,
    /// Whether eligible stages use MMA instructions.
    pub(super) matrix: bool,
    /// For each node.
    pub(super) layouts: Vec<PaddedLayout>,
    /// For each stage.
    pub(super) thread_layouts: Vec<ThreadLayout>,
}

/// A tile's labels in shared memory, innermost first, each with the padding that follows it.
pub(super) type PaddedLayout = SmallVec<(u16, u8), 12>;

/// The partition of one stage among threads, along the axes of `FusedTiling::labels`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct ThreadLayout {
    pub lanes: PerAxis<u16>,
    pub values_per_thread: PerAxis<u16>,
    /// The operand whose strides order the threads.
    pub dominant_operand: u8,
}

impl fmt::Display for FusedSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stage_count, tile_shape) =
            (self.thread_layouts.len(), self.tile_shape.iter().format("×"));
        write!(f, "{stage_count} stages, tile {tile_shape}, {} threads", self.threads)
    }
}
