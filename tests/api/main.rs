//! Tests of the public API. Each runs on every device that the machine has, or on the one that
//! `EINSMITH_DEVICE` names.

mod arrays;
mod constants;
mod convolution;
mod expressions;
#[cfg(feature = "files")]
mod files;
mod groups;
mod harnesses;
mod linalg;
mod pipeline;
mod plans;
mod regressions;
mod slices;
mod stress;
mod tensors;

use std::path::Path;

use einsmith::internal::DeviceName;
use einsmith::{Device, DeviceStatus, Element, Result, Tensor};
use einsmith_selftest::{Selection, built_in_cases, check_conformance, check_schedules};

/// Whether the kernel driver has created a device node for this GPU.
fn has_device_node(name: DeviceName) -> bool {
    match name {
        DeviceName::Cuda(index) => {
            cfg!(feature = "cuda-any-bindings")
                && Path::new(&format!("/dev/nvidia{index}")).exists()
        }
        DeviceName::Rocm(_) => cfg!(feature = "rocm") && Path::new("/dev/kfd").exists(),
        DeviceName::Cpu => false,
    }
}

/// Opens every device. A GPU that is present but cannot be opened is a test failure.
fn open_devices() -> Vec<Device> {
    if std::env::var_os("EINSMITH_DEVICE").is_some() {
        return vec![einsmith::detect().unwrap()];
    }
    let open = |DeviceStatus { name, outcome }| match outcome {
        Err(error) if name.is_present() || has_device_node(name) => {
            panic!("{error}; set EINSMITH_DEVICE to test another device")
        }
        result => result.ok(),
    };
    einsmith::devices().filter_map(open).collect()
}

fn on_each_device(test: impl Fn(&Device) -> Result<()>) {
    for device in open_devices() {
        println!("on {device}");
        test(&device).unwrap();
    }
}

/// As [`on_each_device`], and then on an emulated GPU unless `EINSMITH_DEVICE` is set.
///
/// Each emulated kernel costs a C++ compilation, so only tests with few, small kernels use this.
fn on_each_device_and_emulator(test: impl Fn(&Device) -> Result<()>) {
    on_each_device(&test);
    #[cfg(target_os = "linux")]
    if std::env::var_os("EINSMITH_DEVICE").is_none() {
        use einsmith_core::internal::DeviceInternals;
        use einsmith_gpu::{Gpu, Settings};

        // The tests share one device, and so its compiled kernels.
        static EMULATOR: std::sync::LazyLock<Device> = std::sync::LazyLock::new(|| {
            let driver = einsmith_emulator::Emulator::new(einsmith_kernels::Target::H100);
            Device::new(Gpu::with_settings(driver, Settings { cache_directory: None, pool: false }))
        });
        println!("on {}", *EMULATOR);
        test(&EMULATOR).unwrap();
    }
}

fn create_ones_tensor<T: Element>(device: &Device, shape: &[usize]) -> Result<Tensor<T>> {
    device.full(shape, T::one())
}

/// 0, 1, 2 and so on, in row-major order.
fn create_iota_tensor<T: Element>(device: &Device, shape: &[usize]) -> Result<Tensor<T>> {
    let values = (0..shape.iter().product()).map(|i: usize| T::from_complex((i as f64).into()));
    device.tensor_from_slice(shape, &values.collect::<Vec<_>>())
}

#[track_caller]
fn assert_all<T: Element>(tensor: &Tensor<T>, shape: &[usize], value: T) {
    assert_eq!(tensor.shape(), shape);
    assert_eq!(tensor.to_vec().unwrap().into_iter().find(|&element| element != value), None);
}

#[track_caller]
fn assert_rejected<T: std::fmt::Debug>(result: Result<T>, expected_message: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected_message), "{message}");
}

#[test]
fn conformance_cases_pass() {
    on_each_device(|device| {
        check_conformance(device, &built_in_cases(), &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn f32_is_as_accurate_as_a_scalar_loop() {
    on_each_device(|device| {
        einsmith_selftest::check_accuracy(device, &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn random_expressions_pass() {
    on_each_device(|device| {
        einsmith_selftest::check_networks(device, 300, &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn every_schedule_passes() {
    on_each_device(|device| {
        check_schedules(device, &Selection::default()).assert_passed();
        Ok(())
    });
}
