//! Ending the process while a thread is inside a vendor's compiler.
//!
//! A compiler's exit handlers destroy state that a running compilation uses. Handlers run newest
//! first, so this one is registered after theirs: it asks compilations to stop, and waits until
//! they have.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use einsmith_core::{Error, Result};

/// A compiler that hangs does not delay the exit for longer than this.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Each registration takes memory permanently, and libraries register their own handlers early.
const MAX_REGISTRATIONS: usize = 64;

static EXITING: AtomicBool = AtomicBool::new(false);
static GUARD_COUNT: AtomicUsize = AtomicUsize::new(0);
static REGISTRATION_COUNT: AtomicUsize = AtomicUsize::new(0);
static PROCESS_ID: AtomicU32 = AtomicU32::new(0);

/// Whether the process has begun to exit. A compiler that can be cancelled polls this.
pub fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// Makes the exit wait for [`acquire_exit_guard`] before it runs any handler that is registered by
/// now.
pub(crate) fn register_handler() {
    if REGISTRATION_COUNT.fetch_add(1, SeqCst) < MAX_REGISTRATIONS {
        PROCESS_ID.store(std::process::id(), SeqCst);
        // SAFETY: the handler is a function that may run any number of times.
        unsafe { libc::atexit(wait_for_guards) };
    }
}

/// Delays the exit while the result lives. It fails once the exit has begun.
pub(crate) fn acquire_exit_guard() -> Result<ExitGuard> {
    GUARD_COUNT.fetch_add(1, SeqCst);
    let guard = ExitGuard(());
    if is_exiting() { Err(Error::Device("the process is exiting".into())) } else { Ok(guard) }
}

pub(crate) struct ExitGuard(());

impl Drop for ExitGuard {
    fn drop(&mut self) {
        GUARD_COUNT.fetch_sub(1, SeqCst);
    }
}

extern "C" fn wait_for_guards() {
    // A forked child has the count, but not the threads that it counts.
    if EXITING.swap(true, SeqCst) || PROCESS_ID.load(SeqCst) != std::process::id() {
        return;
    }
    // This polls, because the thread-local storage that a lock may need is gone by now.
    let start = Instant::now();
    while GUARD_COUNT.load(SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
        std::thread::sleep(Duration::from_micros(200));
    }
}
