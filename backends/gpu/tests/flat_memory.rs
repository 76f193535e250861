//! New shapes must not make memory grow. This measures the heap, so it runs in its own process.

#![cfg(target_os = "linux")]

use einsmith_core::internal::DeviceInternals;
use einsmith_core::{Device, einsum};
use einsmith_emulator::MockDriver;
use einsmith_gpu::{Gpu, Settings};
use einsmith_ir::half::f16;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_hundred_thousand_shapes_leave_host_and_device_memory_flat() {
    let driver = MockDriver::new(1 << 36);
    let settings = Settings { cache_directory: None, pool: true };
    let device = Device::new(Gpu::with_settings(driver.clone(), settings));
    let matrix = device.zeros::<f16>([200, 200]).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut memory_after = |calls: usize| {
        for _ in 0..calls {
            let [m, n, k] = [(); 3].map(|()| rng.usize(1..=200));
            let [left, right] = [m, n].map(|rows| matrix.slice(ndarray::s![..rows, ..k]).unwrap());
            einsum("mk,nk->mn", [&left, &right]).eval().unwrap();
        }
        let heap = HEAP.stats();
        [heap.bytes_allocated - heap.bytes_deallocated, driver.counts().bytes]
    };
    let ([early_heap, _], [heap, pool]) = (memory_after(50_000), memory_after(50_000));
    assert!(heap < early_heap / 10 * 11, "the heap grew from {early_heap} to {heap} bytes");
    assert!(heap < 150 << 20, "the heap has {heap} bytes, although the cache's limit is 128 MiB");
    println!("{early_heap} {heap}");
    // The results come to 2 GB in all. The pool holds a block or two of each size.
    assert!(pool < 16 << 20, "the pool holds {pool} bytes");
}
