//! Measuring the duration of a few steps on their device, for the tuner and for profiles.

use std::time::{Duration, Instant};

use einsmith_ir::Result;
use einsmith_ir::program::Bindings;

use crate::backend::{Backend, Step};

/// A program of repeats is long enough to hide the call that launches it.
const PROGRAM_SECONDS: f64 = 200e-6;
const MAX_REPEAT_COUNT: usize = 32;

/// After this many launches, a backend no longer changes how it launches a program.
const WARM_UP_LAUNCHES: usize = 3;

/// The time is the minimum of this many samples, each long enough to hide its synchronization.
const SAMPLE_COUNT: usize = 3;
const SAMPLE_DURATION: Duration = Duration::from_millis(1);
const MAX_LAUNCHES_PER_SAMPLE: f64 = 100.0;

/// How many times to repeat steps of this estimated duration within the program that is timed.
///
/// A GPU replays such a program as a graph. Alone, a short step would show the time to launch it.
pub(super) fn count_repeats(estimated_seconds: f64) -> usize {
    ((PROGRAM_SECONDS / estimated_seconds) as usize).clamp(1, MAX_REPEAT_COUNT)
}

/// The duration of `steps`, in a program that repeats them `repeat_count` times.
///
/// # Safety
/// `bindings` are valid for any number of launches of `steps`.
pub(super) unsafe fn measure_seconds(
    backend: &dyn Backend,
    steps: &[Step],
    repeat_count: usize,
    bindings: &Bindings<'_>,
) -> Result<f64> {
    let executable = backend
        .link_program(steps.iter().cycle().take(steps.len() * repeat_count).cloned().collect())?;
    let time_launches = |count: usize| -> Result<Duration> {
        let start = Instant::now();
        // SAFETY: the caller guarantees the bindings.
        (0..count).try_for_each(|_| unsafe { executable.launch(bindings) })?;
        backend.synchronize()?;
        Ok(start.elapsed())
    };
    if repeat_count > 1 {
        time_launches(WARM_UP_LAUNCHES)?;
    }
    let count = SAMPLE_DURATION
        .div_duration_f64(time_launches(1)?)
        .ceil()
        .clamp(1.0, MAX_LAUNCHES_PER_SAMPLE) as usize;
    let min = (0..SAMPLE_COUNT)
        .try_fold(Duration::MAX, |min, _| time_launches(count).map(|time| time.min(min)))?;
    Ok(min.as_secs_f64() / (count * repeat_count) as f64)
}
