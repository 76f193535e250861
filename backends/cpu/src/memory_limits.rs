//! How much more memory the operating system will give this process.

/// The bytes that are available without swapping, and within a container's limit.
pub fn query_physical_bytes() -> Option<usize> {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let available = Some(system.available_memory()).filter(|&bytes| bytes > 0)?;
    let allowed =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    available.min(allowed.unwrap_or(u64::MAX)).try_into().ok()
}

/// The bytes that can still be mapped under `ulimit -v` and `ulimit -d`, if either is set.
#[cfg(target_os = "linux")]
pub(crate) fn query_mappable_bytes() -> Option<usize> {
    /// What a thread maps when it first runs a task: its stack and its packing buffers.
    const THREAD_BYTES: usize = 8 << 20;
    /// The address space that glibc reserves for each thread's heap.
    const THREAD_HEAP_BYTES: usize = 64 << 20;

    let resources = [
        (libc::RLIMIT_AS, "VmSize:", THREAD_BYTES + THREAD_HEAP_BYTES),
        (libc::RLIMIT_DATA, "VmData:", THREAD_BYTES),
    ];
    let remaining = resources.into_iter().filter_map(|(resource, field, bytes_per_thread)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is valid for writing. A failed call leaves it unlimited.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        if limit.rlim_cur == libc::RLIM_INFINITY {
            return None;
        }
        let thread_count = einsmith_threads::count_threads();
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        let used_kibibytes: usize = value.split_whitespace().next()?.parse().ok()?;
        let bytes = usize::try_from(limit.rlim_cur).ok()?.saturating_sub(used_kibibytes << 10);
        Some(bytes - (thread_count * bytes_per_thread).min(bytes / 2))
    });
    remaining.min()
}

/// Other systems do not enforce these limits on mappings.
#[cfg(not(target_os = "linux"))]
pub(crate) fn query_mappable_bytes() -> Option<usize> {
    None
}
