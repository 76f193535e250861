//! The algorithms with which a GPU can run an op.

use std::fmt;
use std::sync::Arc;

use einsmith_kernels::{FusedSchedule, Schedule};
use serde::{Deserialize, Serialize};

use crate::gemm_lowering::GemmLowering;
use crate::vendor_model::{DIRECT_ADVANTAGE, MIN_LIBRARY_SECONDS};

/// The heuristic estimate of a decomposition is below that of its schedules by about this factor.
const HEURISTIC_BIAS: f64 = 1.15;

/// One implementation of an op.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Algorithm {
    /// A kernel for exactly these extents and strides.
    Specialised(Schedule),
    /// A kernel that reads them at run time, and so serves many shapes.
    DynamicShape(Schedule),
    /// One kernel for several contractions.
    Fused(FusedSchedule),
    /// The one kernel for elementwise ops and reductions, which reads its shape at run time.
    LoopNest,
    Gemm(GemmLowering),
    /// The vendor's convolution, by the index of one of its algorithms.
    Dnn(usize),
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Specialised(schedule) => schedule.fmt(f),
            Self::DynamicShape(schedule) => write!(f, "{schedule}, any extents"),
            Self::Fused(schedule) => schedule.fmt(f),
            Self::LoopNest => f.write_str("loop nest"),
            Self::Gemm(lowering) => write!(f, "{lowering:?}"),
            Self::Dnn(index) => write!(f, "the library's algorithm {index}"),
        }
    }
}

/// An algorithm with its estimated duration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub algorithm: Algorithm,
    pub seconds: f64,
}

/// Candidates, best first. The first usable one is selected: the vendor's library may be absent.
pub(crate) type Ranking = Arc<[Candidate]>;

impl Candidate {
    pub fn from_dynamic_schedule(candidate: einsmith_kernels::Candidate) -> Self {
        Self { algorithm: Algorithm::DynamicShape(candidate.schedule), seconds: candidate.seconds }
    }

    pub fn from_gemm((lowering, seconds): (GemmLowering, f64)) -> Self {
        Self { algorithm: Algorithm::Gemm(lowering), seconds }
    }

    pub fn is_library_call(&self) -> bool {
        matches!(self.algorithm, Algorithm::Gemm(_) | Algorithm::Dnn(_))
    }

    /// The duration by which candidates are sorted.
    pub fn get_rank(&self) -> f64 {
        match &self.algorithm {
            Algorithm::Gemm(lowering) if lowering.is_direct() => self.seconds / DIRECT_ADVANTAGE,
            _ => self.seconds,
        }
    }

    /// Whether it should replace a decomposition that is estimated to take `max_seconds`.
    pub fn is_profitable(&self, max_seconds: f64) -> bool {
        match self.algorithm {
            Algorithm::Fused(_) => self.seconds <= max_seconds * HEURISTIC_BIAS,
            Algorithm::Dnn(_) => self.seconds < max_seconds && max_seconds > MIN_LIBRARY_SECONDS,
            _ => true,
        }
    }
}
