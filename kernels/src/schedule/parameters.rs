//! The parameters that determine a contraction's kernels.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::atoms::mma::MmaKind;
use crate::problem::PerAxis;
use crate::templates::direct::DIRECT_FAMILY;
use crate::templates::tiled::TiledConfig;
use crate::templates::transpose::TRANSPOSE_FAMILY;

/// The choices that determine a contraction's kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Schedule {
    pub(crate) kind: KernelTemplate,
    /// Whether A and B are exchanged.
    pub(crate) swapped: bool,
    /// The tile extent along each axis. A direct schedule stores the lanes, then the values per
    /// thread.
    pub(crate) tile_shape: PerAxis<u16>,
    /// The maximum number of split-K partitions.
    pub(crate) splits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum KernelTemplate {
    /// Threads are ordered by the strides of `dominant_operand`.
    Direct {
        dominant_operand: u8,
    },
    /// Loads cover at most `max_width` elements.
    Transpose {
        threads: u16,
        max_width: u8,
    },
    Tiled(TiledConfig),
}

/// A schedule and its modelled time.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// The schedule.
    pub schedule: Schedule,
    /// The time of all of its launches.
    pub seconds: f64,
}

impl Schedule {
    /// Whether it emulates f32 with three bf16 components on the tensor cores.
    pub fn is_bf16x3(&self) -> bool {
        matches!(self.kind, KernelTemplate::Tiled(TiledConfig { mma_kind: MmaKind::Bf16x3, .. }))
    }
}

impl KernelTemplate {
    pub fn family(self) -> &'static str {
        match self {
            Self::Direct { .. } => DIRECT_FAMILY,
            Self::Transpose { .. } => TRANSPOSE_FAMILY,
            Self::Tiled(config) => config.mma_kind.family(),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_shape = |tile_shape: &[u16]| tile_shape.iter().join("×");
        match self.kind {
            KernelTemplate::Direct { dominant_operand } => {
                let (lanes, values_per_thread) =
                    self.tile_shape.split_at(self.tile_shape.len() / 2);
                let dominant_operand = ["A", "B", "C"][usize::from(dominant_operand)];
                write!(
                    f,
                    "lanes {} along {dominant_operand}, values per thread {}",
                    format_shape(lanes),
                    format_shape(values_per_thread)
                )?;
            }
            KernelTemplate::Transpose { threads, max_width } => {
                write!(
                    f,
                    "tile {}, {threads} threads, loads of up to {max_width}",
                    format_shape(&self.tile_shape)
                )?;
            }
            KernelTemplate::Tiled(config) => {
                write!(f, "tile {}, {} threads", format_shape(&self.tile_shape), config.threads)?
            }
        }
        if self.swapped {
            write!(f, ", inputs swapped")?;
        }
        if self.splits > 1 {
            write!(f, ", split-K {}", self.splits)?;
        }
        Ok(())
    }
}
