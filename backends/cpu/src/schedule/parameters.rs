//! The inputs and the parameters of a schedule.

use crate::simd::micro_kernel::MicroKernelShape;

/// Schedules assume this thread count, whatever the pool has, so that results are bitwise
/// reproducible.
pub(crate) const NOMINAL_THREADS: f64 = 16.0;

/// The minimum work for which another thread is profitable.
pub(crate) const CYCLES_PER_THREAD: f64 = 25_000.0;

/// How the kernel accesses an operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    #[default]
    InPlace,
    /// Through the thread's own buffer, one cache block at a time.
    Private,
    /// Through buffers in the workspace, which are all packed once before any cache block is computed.
    Shared,
}

/// The search objective. Tests request schedules that small contractions would never select.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preference {
    Fastest,
    /// Several cache blocks with remainders, and private buffers.
    Private,
    /// Several cache blocks with remainders, shared buffers and split-K.
    Shared,
}

pub(super) const PREFERENCES: [Preference; 3] =
    [Preference::Fastest, Preference::Private, Preference::Shared];

/// The context in which an op runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ScheduleContext {
    /// How many threads its schedule is made for.
    pub threads: f64,
    /// How many times its stage runs it.
    pub repeats: f64,
    /// For A, B and C, the bytes that pass through the cache between the op and the operand's
    /// other uses. Zero leaves it to the op's own sizes.
    pub reuse_distance_bytes: [f64; 3],
}

impl ScheduleContext {
    /// The context of an op that is not fused.
    pub const STANDALONE: Self =
        Self { threads: NOMINAL_THREADS, repeats: 1.0, reuse_distance_bytes: [0.0; 3] };
}

/// The parameters that follow from the size of a cache block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScheduleParameters {
    pub access: [Access; 3],
    /// Whether an operand's tile of the next cache block is prefetched.
    pub prefetch: [bool; 3],
    /// Whether C is written with non-temporal stores, so that its lines are not fetched first.
    pub non_temporal: bool,
    pub shape: MicroKernelShape,
    /// Whether consecutive tiles share their columns, or else their rows.
    pub rows_inner: bool,
    /// The split-K factor. Each partition of the reduction of each tile of C is a task.
    pub splits: usize,
    /// The estimate for one core.
    pub cycles: f64,
    /// `cycles`, raised for poor parallelism, contention or accuracy.
    pub(super) score: f64,
}

impl Default for ScheduleParameters {
    fn default() -> Self {
        Self {
            access: Default::default(),
            prefetch: [false; 3],
            non_temporal: false,
            shape: MicroKernelShape { rows: 1, columns: 1, lanewise: false, paired: false },
            rows_inner: false,
            splits: 1,
            cycles: 0.0,
            score: 0.0,
        }
    }
}
