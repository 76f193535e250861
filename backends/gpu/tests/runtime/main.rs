//! The GPU runtime: its calls to a mock driver, and its results on the emulator.

#![cfg(target_os = "linux")]

mod caches;
mod convolution;
mod epilogues;
mod exit;
mod fork;
mod gemm_fallback;
mod graphs;
mod memory;
mod new_shapes;
mod slices;
mod tuning;

use std::path::Path;

use einsmith_core::internal::DeviceInternals;
use einsmith_core::{Device, Element, Network, Plan, PlanOptions, Tensor};
use einsmith_emulator::{Emulator, MockDriver};
use einsmith_gpu::{Driver, Gpu, Settings};
use einsmith_kernels::Target;

fn create_device(driver: impl Driver, cache: Option<&Path>) -> Device {
    let settings = Settings { cache_directory: cache.map(Into::into), pool: true };
    Device::new(Gpu::with_settings(driver, settings))
}

/// A device with no cache on disk, and the driver that counts its requests.
fn create_mock_device() -> (Device, MockDriver) {
    let driver = MockDriver::new(1 << 36);
    (create_device(driver.clone(), None), driver)
}

fn create_emulator() -> Emulator {
    Emulator::new(Target::H100)
}

fn create_cpu_device() -> Device {
    Device::new(einsmith_cpu::Cpu::default())
}

fn plan<T: Element>(device: &Device, notation: &str, shapes: &[&[usize]]) -> Plan<T> {
    Network::parse(notation, shapes).unwrap().plan(device, PlanOptions::default()).unwrap()
}

/// A row-major tensor whose elements do not matter.
fn create_zero_tensor(device: &Device, shape: &[usize]) -> Tensor<f32> {
    device.tensor_from_slice(shape, &vec![0.0; shape.iter().product()]).unwrap()
}

/// Operands of -1, 0 and 1, whose sums are exact in any order. A seed gives the same on any device.
fn generate_operands(device: &Device, network: &Network, seed: u64) -> Vec<Tensor<f64>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let operand = |shape: Vec<usize>| {
        let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.i8(-1..=1).into()).collect();
        device.tensor_from_slice(shape, &values).unwrap()
    };
    network.input_shapes().map(operand).collect()
}

/// Checks `result` against the CPU's, on the operands of `seed`.
#[track_caller]
fn assert_matches_cpu(result: &Tensor<f64>, network: &Network, seed: u64) {
    let cpu = create_cpu_device();
    let plan = network.plan::<f64>(&cpu, PlanOptions::default()).unwrap();
    let expected = plan.run(&generate_operands(&cpu, network, seed)).unwrap().to_ndarray().unwrap();
    assert!(expected.iter().any(|&value| value != 0.0), "the check would show nothing");
    assert_eq!(result.to_ndarray().unwrap(), expected, "seed {seed}");
}
