//! The rayon pool that einsmith's work runs in.
//!
//! That is the caller's pool, except after `fork`: the child inherits each pool without its
//! threads, so waiting for one would never return. The child gets a replacement pool.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

static FORK_COUNT: AtomicUsize = AtomicUsize::new(0);

/// This process's replacement pool. It is null until first used, and is never freed.
static REPLACEMENT: AtomicPtr<OnceLock<ThreadPool>> = AtomicPtr::new(std::ptr::null_mut());

// Whether this thread called `fork`, so that any pool it belongs to is the parent's.
thread_local!(static IS_INHERITED: Cell<bool> = const { Cell::new(false) });

/// Runs at load time, because a program may start rayon's pool and fork before it calls einsmith.
#[cfg(unix)]
#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing of Rust's runtime.
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static REGISTER_FORK_HANDLER: extern "C" fn() = {
    extern "C" fn record_fork() {
        FORK_COUNT.fetch_add(1, Relaxed);
        REPLACEMENT.store(std::ptr::null_mut(), Relaxed);
        IS_INHERITED.set(true);
    }
    extern "C" fn register_handler() {
        // SAFETY: the handler only stores to statics, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(record_fork)) };
    }
    register_handler
};

/// The number of forks since the program was loaded. State that refers to threads is stale once
/// this changes.
#[inline]
pub fn count_forks() -> usize {
    FORK_COUNT.load(Relaxed)
}

/// The pool to use instead of the caller's, if that one's threads may be the parent process's.
fn select_replacement() -> Option<&'static ThreadPool> {
    if count_forks() == 0 || (rayon::current_thread_index().is_some() && !IS_INHERITED.get()) {
        return None;
    }
    if REPLACEMENT.load(Acquire).is_null() {
        // A lock could be inherited in its locked state. Losing this race leaks an empty cell.
        let cell = Box::into_raw(Box::default());
        _ = REPLACEMENT.compare_exchange(std::ptr::null_mut(), cell, AcqRel, Acquire);
    }
    // SAFETY: the pointer is a leaked box, and is reset only in a child, before `fork` returns.
    let cell = unsafe { &*REPLACEMENT.load(Acquire) };
    Some(cell.get_or_init(|| ThreadPoolBuilder::new().build().expect("cannot start rayon threads")))
}

/// The number of threads in the pool. This starts the pool.
pub fn count_threads() -> usize {
    select_replacement().map_or_else(rayon::current_num_threads, ThreadPool::current_num_threads)
}

/// Queues `task` in the pool, and does not wait for it.
pub fn spawn_task(task: impl FnOnce() + Send + 'static) {
    match select_replacement() {
        Some(pool) => pool.spawn(task),
        None => rayon::spawn(task),
    }
}

/// Applies `function` to `items` in the pool, and returns the results in order.
pub fn map_parallel<I: IntoParallelIterator + Send, R: Send>(
    items: I,
    function: impl Fn(I::Item) -> R + Send + Sync,
) -> Vec<R> {
    run_in_pool(|| items.into_par_iter().map(function).collect())
}

/// Calls `function` so that its own parallel work runs in the pool.
pub fn run_in_pool<R: Send>(function: impl FnOnce() -> R + Send) -> R {
    match select_replacement() {
        Some(pool) => pool.install(function),
        None => function(),
    }
}
