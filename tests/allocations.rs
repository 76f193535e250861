//! Heap allocations of cached calls and of compilation. They are counted for the whole process.

use einsmith::{Device, Expr, Result, einsum, matmul};
use einsmith_core::internal::DeviceInternals;
use einsmith_emulator::MockDriver;
use einsmith_gpu::{Gpu, Settings};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, Stats, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

fn measure_allocations(run: impl FnOnce() -> Result<()>) -> Result<Stats> {
    let region = Region::new(HEAP);
    run().map(|()| region.change())
}

/// The allocations of a call of `run` whose program is cached and optimized.
fn count_cache_hit_allocations(
    device: &Device,
    mut run: impl FnMut() -> Result<()>,
) -> Result<usize> {
    for _ in 0..12 {
        run()?;
        device.finish_compiling();
    }
    measure_allocations(run).map(|stats| stats.allocations + stats.reallocations)
}

fn check_cache_hits(device: &Device) -> Result<()> {
    let [a, b, mut c] = [(); 3].map(|()| device.zeros::<f32>([8, 8]).unwrap());
    let plan = matmul(&a, &b).plan(Default::default())?;
    let counts = [
        count_cache_hit_allocations(device, || c.assign(einsum("ij,jk", [&a, &b])))?,
        count_cache_hit_allocations(device, || einsum("ij,jk", [&a, &b]).eval().map(drop))?,
        count_cache_hit_allocations(device, || plan.run([&a, &b]).map(drop))?,
        count_cache_hit_allocations(device, || einsum("ij,jk,kl", [&a, &b, &c]).eval().map(drop))?,
        count_cache_hit_allocations(device, || (&a * &b).exp().eval().map(drop))?,
        count_cache_hit_allocations(device, || (matmul(&a, &b) + &c).relu().eval().map(drop))?,
    ];
    assert_eq!(counts, [0, 1, 1, 1, 1, 1], "on {device}");
    Ok(())
}

fn check_nested_softmax_scales_linearly(device: &Device) -> Result<()> {
    let input = device.zeros::<f32>([4, 64])?;
    let measure_bytes = |depth: usize| {
        let expression = (0..depth).fold(Expr::from(&input), |expression, _| expression.softmax(1));
        measure_allocations(|| expression.eval().map(drop)).map(|stats| stats.bytes_allocated)
    };
    // The first evaluation also builds the kernels that the others share.
    let [_, shallow, deep] = [measure_bytes(60)?, measure_bytes(50)?, measure_bytes(250)?];
    assert!(deep < 7 * shallow && deep < 32 << 20, "{shallow} and {deep} bytes on {device}");
    Ok(())
}

#[test]
fn allocations_are_bounded() -> Result<()> {
    let settings = Settings { cache_directory: None, pool: true };
    for device in
        [einsmith::cpu(), Device::new(Gpu::with_settings(MockDriver::new(1 << 30), settings))]
    {
        check_nested_softmax_scales_linearly(&device)?;
        check_cache_hits(&device)?;
    }
    Ok(())
}
