//! The estimate of a device's speed that the compiler's searches minimise.

use crate::fused_op::FusedOp;

/// How much host time an estimate may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accuracy {
    /// Microseconds. Searches request many of these.
    Heuristic,
    /// Up to milliseconds, for a few large ops.
    Detailed,
}

/// A pure function from an op to its duration on one device.
pub trait CostModel: Sync {
    /// The duration of `op` as one kernel, or `None` if the device has no such kernel.
    ///
    /// An op with one stage always has an estimate. One with several may be skipped as soon as it
    /// is known to exceed `max_seconds`.
    fn estimate_seconds(&self, op: &FusedOp, accuracy: Accuracy, max_seconds: f64) -> Option<f64>;

    /// Whether fusing some stages of `op` could save time. If not, the compiler skips its search.
    fn can_gain_from_fusion(&self, _op: &FusedOp) -> bool {
        true
    }
}
