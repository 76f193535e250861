//! The selftest, on the generated kernels of each vendor.
//!
//! Every schedule in every type takes too long, so each contraction is run in one type. To run each
//! case whose name contains a text, set `EINSMITH_TEST_FILTER`: to `gemm_nt/bf16`, or `/` for all.

#![cfg(target_os = "linux")]

use einsmith_core::internal::DeviceInternals;
use einsmith_core::{DType, Device, Result};
use einsmith_cpu::Cpu;
use einsmith_emulator::Emulator;
use einsmith_gpu::{Gpu, Settings};
use einsmith_kernels::{Architecture, Target};
use einsmith_selftest::{
    Report, Selection, built_in_cases, check_conformance, check_convolutions, check_expressions,
    check_numerics, check_sampled_expressions, check_sampled_schedules, check_schedules,
};

/// Few multiprocessors, so that small shapes take large tiles.
const HOPPER: Target = Target { multiprocessors: 4, ..Target::H100 };
const MI300: Target = Target {
    architecture: Architecture::Amd(0x942),
    warp_size: 64,
    shared_bytes: 64 << 10,
    ..HOPPER
};

/// With no pool, each buffer's bounds are exact.
fn create_device(target: Target) -> Device {
    let settings = Settings { cache_directory: None, pool: false };
    Device::new(Gpu::with_settings(Emulator::new(target), settings))
}

fn assert_selftest_passes(target: Target, dtype_lists: &[&[DType]]) {
    let device = create_device(target);
    if let Ok(filter) = std::env::var("EINSMITH_TEST_FILTER") {
        let selection = Selection::default().filter(filter);
        let reports = [check_schedules, check_expressions, check_numerics]
            .map(|run_suite| run_suite(&device, &selection));
        return reports.into_iter().sum::<Report>().assert_passed();
    }
    check_conformance(&device, &built_in_cases(), &Selection::default()).assert_passed();
    for dtypes in dtype_lists {
        check_sampled_schedules(&device, dtypes).assert_passed();
    }
}

#[test]
fn nvidia_kernels_pass_the_selftest() {
    assert_selftest_passes(HOPPER, &[&DType::ALL, &[DType::Bf16, DType::F16]]);
}

#[test]
fn amd_kernels_pass_the_selftest() {
    let mut dtypes = DType::ALL;
    // Each contraction then runs with a different type than on NVIDIA.
    dtypes.reverse();
    assert_selftest_passes(MI300, &[&dtypes]);
}

#[test]
fn convolutions_pass_on_generated_kernels_and_on_the_library() {
    // The stride is coprime to the 3 passes and 8 types, and alternates dense and strided operands.
    let report = check_convolutions(&create_device(HOPPER), &Selection::default().stride(19));
    report.assert_passed();
    for dtype in DType::ALL {
        assert!(report.families.iter().any(|entry| entry.0 == dtype), "no {dtype} case ran");
    }
    for family in ["direct", "tiled", "tiled-matrix", "vendor GEMM", "vendor convolution"] {
        assert!(report.families.iter().any(|entry| entry.1 == family), "no {family} kernel ran");
    }
}

#[test]
fn expressions_pass_the_selftest_on_both_vendors() {
    for (vendor_index, target) in [HOPPER, MI300].into_iter().enumerate() {
        check_sampled_expressions(&create_device(target), vendor_index).assert_passed();
    }
}

#[test]
fn functions_and_reductions_meet_their_error_bounds() {
    let selection = Selection::default();
    let reports = [
        check_numerics(&create_device(HOPPER), &selection.clone().stride(10)),
        check_numerics(&create_device(MI300), &selection.stride(23)),
    ];
    reports.into_iter().sum::<Report>().assert_passed();
}

#[test]
fn random_networks_are_correct_fused_and_unfused() {
    for (target, seed) in [(HOPPER, 0), (MI300, 1)] {
        let selection = Selection::default().filter("fused").seed(seed);
        let report = einsmith_selftest::check_networks(&create_device(target), 6, &selection);
        report.assert_passed();
        assert!(report.families.iter().any(|&(_, family)| family == "fused"));
    }
}

#[test]
fn f32_is_as_accurate_as_a_scalar_loop() {
    let report = einsmith_selftest::check_accuracy(
        &create_device(HOPPER),
        &Selection::default().filter("f32"),
    );
    report.assert_passed();
}

#[test]
fn random_and_gathered_tensors_match_the_cpu() -> Result<()> {
    let values = |device: &Device| {
        let x = device.normal::<f32>([5, 7, 12], 3)?;
        x.permute([1, 0, 2])?.gather(1, &device.tensor_from_slice([3], &[4, -5, 2])?)?.to_vec()
    };
    let (actual, expected) =
        (values(&create_device(HOPPER))?, values(&Device::new(Cpu::default()))?);
    assert_eq!(actual.len(), 7 * 3 * 12);
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert!((actual - expected).abs() < 2e-6, "{actual} is not {expected}");
    }
    Ok(())
}
