//! The CPU backend after `fork` and under resource limits.
//!
//! This is a separate executable with one test, so no other thread holds a lock during a fork.

#![cfg(target_os = "linux")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use einsmith::{Device, Network, PlanOptions, matmul};
use einsmith_core::internal::DeviceInternals;

/// Only a deadlocked child runs this long.
const CHILD_TIMEOUT_SECONDS: u32 = 300;

#[track_caller]
fn run_in_child(test: impl FnOnce()) {
    let mut status = 0;
    // SAFETY: every other thread is idle, the child never returns, and `status` is writable.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(CHILD_TIMEOUT_SECONDS);
            libc::_exit(catch_unwind(AssertUnwindSafe(test)).is_err().into());
        }
        assert_eq!(libc::waitpid(pid, &raw mut status, 0), pid);
    }
    assert_eq!(status, 0);
}

/// Runs each kind of work that uses the thread pool: a product, a path search and a sliced plan.
fn check_parallel_work() {
    let device = einsmith::cpu();
    let matrix = device.full([300, 300], 1.0f32).unwrap();
    assert_eq!(matmul(&matrix, &matrix).eval().unwrap().to_vec().unwrap(), [300.0; 90_000]);

    let ring = Network::new((0..20).map(|i| [i, (i + 1) % 20]), [], [2; 20]).unwrap();
    let options = PlanOptions::default().search_time(Duration::from_millis(200)).slices([(0, 1)]);
    let plan = ring.plan::<f32>(&device, options).unwrap();
    let operands = vec![device.full([2, 2], 1.0).unwrap(); 20];
    assert_eq!(plan.run(&operands).unwrap().item().unwrap(), 2f32.powi(20));
}

fn check_resource_limit(resource: u32, status_field: &str) {
    const HEADROOM: u64 = 512 << 20;
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(status_field)).unwrap();
    let bytes = (value.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10) + HEADROOM;
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: `limit` is valid for reading.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &raw const limit) }, 0);

    // The given path has an intermediate of 1 GiB.
    let (device, extent) = (einsmith::cpu(), 1 << 14);
    let shapes = [vec![extent], vec![extent], vec![extent, extent]];
    let network = Network::parse("i,j,ij->", shapes).unwrap();
    let route =
        network.route::<f32>(&device, &PlanOptions::default().path([(0, 1), (0, 1)])).unwrap();
    assert!(route.slice_count() > 1 && route.peak_bytes() < HEADROOM as f64, "{route}");
    device.zeros::<f32>([route.peak_bytes() as usize / 4]).unwrap();
}

fn check_memory_usage() {
    let device = Device::new(einsmith_cpu::Cpu::default());
    let get_usage = || (device.memory_usage().allocated_bytes, device.memory_usage().cached_bytes);
    let live = device.full([1 << 18], 1.0f32).unwrap();
    device.zeros::<f32>([1 << 19]).unwrap();
    assert_eq!(get_usage(), (1 << 20, 2 << 20));
    device.release_cached_memory();
    assert_eq!(get_usage(), (1 << 20, 0));
    assert_eq!(live.sum(..).eval().unwrap().item().unwrap(), 2f32.powi(18));
}

#[test]
fn forked_children_compute_and_respect_resource_limits() {
    // The pool starts before einsmith's first call.
    rayon::ThreadPoolBuilder::new().num_threads(2).build_global().unwrap();
    run_in_child(check_parallel_work);
    check_parallel_work();
    run_in_child(|| {
        check_parallel_work();
        run_in_child(check_parallel_work);
    });
    rayon::scope(|_| run_in_child(check_parallel_work));
    run_in_child(|| check_resource_limit(libc::RLIMIT_AS as _, "VmSize:"));
    run_in_child(|| check_resource_limit(libc::RLIMIT_DATA as _, "VmData:"));
    check_memory_usage();
}
