//! A GEMM that the vendor's library rejects.

use einsmith_core::{Device, Plan};
use einsmith_emulator::MockDriver;

use crate::{device, plan};

fn plan_gemm(device: &Device) -> Plan<f64> {
    plan(device, "ij,jk->ik", &[&[4096, 4096], &[4096, 4096]])
}

fn uses_vendor_gemm(plan: &Plan<f64>) -> bool {
    plan.kernels().iter().any(|kernel| kernel.family == "vendor GEMM")
}

#[test]
fn unsupported_gemm_runs_a_generated_kernel_and_is_cached_for_that_library_version() {
    let cache = tempfile::tempdir().unwrap();
    let driver = MockDriver::new(1 << 32).with_unsupported_gemm();
    let first = create_device(driver.clone(), Some(cache.path()));
    let (plan, matrix) = (plan_gemm(&first), first.zeros([4096, 4096]).unwrap());
    assert!(uses_vendor_gemm(&plan));
    let launch_count = driver.counts().launches;
    plan.run([&matrix, &matrix]).unwrap();
    assert!(driver.counts().products == 1 && driver.counts().launches > launch_count);

    assert!(!uses_vendor_gemm(&plan_gemm(&create_device(driver.clone(), Some(cache.path())))));
    assert!(uses_vendor_gemm(&plan_gemm(&create_device(
        driver.with_blas_version("2"),
        Some(cache.path())
    ))));
}
