//! When kernels are compiled, and when they are not.

use std::collections::HashSet;
use std::fs;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use einsmith_core::{Device, Error, Expr, einsum};
use einsmith_emulator::MockDriver;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::{create_mock_device, create_zero_tensor, device, plan};

fn is_dynamic_shape(expression: &Expr<'_, f32>) -> bool {
    expression.kernels().unwrap()[0].detail.contains("any extents")
}

fn plan_product(device: &Device, extent: usize) {
    plan::<f32>(device, "ij,jk->ik", &[&[extent, extent], &[extent, extent]]);
}

#[test]
fn a_hot_expression_is_specialised_and_cached_for_later_processes() {
    let directory = tempfile::tempdir().unwrap();
    for is_later in [false, true] {
        let driver = MockDriver::new(1 << 30);
        let device = create_device(driver.clone(), Some(directory.path()));
        let matrix = create_zero_tensor(&device, &[40, 40]);
        let product = einsum("ij,jk->ik", [&matrix, &matrix]);
        for _ in 0..3 {
            device.finish_compiling();
            assert_eq!(is_dynamic_shape(&product), !is_later);
        }
        device.finish_compiling();
        assert!(!is_dynamic_shape(&product));
        assert_eq!(driver.counts().compilations == 0, is_later);
    }
}

#[test]
fn a_deterministic_device_specialises_on_first_use() {
    let (device, _) = create_mock_device();
    device.set_deterministic(true);
    let matrix = create_zero_tensor(&device, &[40, 40]);
    assert!(!is_dynamic_shape(&einsum("ij,jk->ik", [&matrix, &matrix])));
}

#[test]
fn small_new_shapes_share_kernels_and_do_not_load_the_library() {
    let (device, driver) = create_mock_device();
    for rows in 2..300 {
        let [left, right] = [[rows, 24], [24, 17]].map(|shape| create_zero_tensor(&device, &shape));
        einsum("ij,jk->ik", [&left, &right]).eval().unwrap();
    }
    device.finish_compiling();
    let counts = driver.counts();
    assert!(counts.compilations < 30 && counts.library_requests == 0, "{counts:?}");
}

#[test]
fn a_large_gemm_calls_the_library_without_compiling() {
    let (device, driver) = create_mock_device();
    let matrix = device.tensor_from_slice([4096, 4096], &vec![0f64; 1 << 24]).unwrap();
    einsum("ij,kj->ik", [&matrix, &matrix]).eval().unwrap();
    assert_eq!((driver.counts().products, driver.counts().compilations), (1, 0));
}

#[test]
fn concurrent_requests_compile_each_kernel_once() {
    let sources = Arc::new(Mutex::new(HashSet::new()));
    let driver = MockDriver::new(1 << 30).with_compiler(move |source| {
        std::thread::sleep(Duration::from_millis(5));
        assert!(sources.lock().insert(source.to_owned()), "a kernel is compiled twice");
        Ok(Vec::new())
    });
    let device = create_device(driver.clone(), None);
    let workers = rayon::ThreadPoolBuilder::new().num_threads(16).build().unwrap();
    let chain = |index: usize| {
        let shapes: [&[usize]; 4] = [&[3 + index % 4, 5], &[5, 6], &[6, 7], &[7, 8]];
        plan::<f32>(&device, "ab,bc,cd,de->ae", &shapes);
    };
    workers.install(|| (0..64).into_par_iter().for_each(chain));
    assert!(driver.counts().compilations >= 4);
}

#[test]
fn a_failed_compilation_is_an_error_that_is_not_cached() {
    let broken = Arc::new(Mutex::new(true));
    let is_broken = broken.clone();
    let driver = MockDriver::new(1 << 30).with_compiler(move |_| match *is_broken.lock() {
        true => Err(Error::Device("no compiler today".into())),
        false => Ok(Vec::new()),
    });
    let device = create_device(driver, None);
    let matrix = create_zero_tensor(&device, &[9, 9]);
    let square = || einsum("ij,jk->ik", [&matrix, &matrix]).eval();
    assert_eq!(square().unwrap_err().to_string(), "no compiler today");
    *broken.lock() = false;
    square().unwrap();

    // In the background it leaves the expression on its dynamic-shape kernel.
    *broken.lock() = true;
    for _ in 0..5 {
        square().unwrap();
        device.finish_compiling();
    }
    assert!(is_dynamic_shape(&einsum("ij,jk->ik", [&matrix, &matrix])));
}

#[test]
fn corrupt_entries_are_recompiled() {
    let directory = tempfile::tempdir().unwrap();
    let compilations = || {
        let driver = MockDriver::new(1 << 30);
        plan_product(&create_device(driver.clone(), Some(directory.path())), 20);
        driver.counts().compilations
    };
    let cold = compilations();
    for entry in fs::read_dir(directory.path()).unwrap() {
        fs::write(entry.unwrap().path(), "neither a kernel nor a decision").unwrap();
    }
    assert!(cold > 0);
    assert_eq!([compilations(), compilations()], [cold, 0]);
}

#[test]
fn processes_share_a_cache_although_some_are_killed_while_writing() {
    const CACHE_DIRECTORY: &str = "SHARED_CACHE_OF_TEST";
    const EXTENTS: std::ops::Range<usize> = 2..40;
    let fill = |directory: &std::path::Path| {
        let driver = MockDriver::new(1 << 30).with_compiler(|_| Ok(vec![7; 1 << 18]));
        let device = create_device(driver.clone(), Some(directory));
        EXTENTS.for_each(|extent| plan_product(&device, extent));
        driver.counts().compilations
    };
    if let Some(directory) = std::env::var_os(CACHE_DIRECTORY) {
        fill_device(directory.as_ref());
        return;
    }

    let directory = tempfile::tempdir().unwrap();
    let start = || {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("processes_share_a_cache").env(CACHE_DIRECTORY, directory.path());
        child.stdout(Stdio::null()).spawn().unwrap()
    };
    let mut survivors = [start(), start()];
    for _ in 0..4 {
        let files = || fs::read_dir(directory.path()).unwrap().count();
        let (mut killed_child, before) = (start(), files());
        while files() == before && killed_child.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        killed_child.kill().and_then(|()| killed_child.wait()).unwrap();
    }
    assert!(survivors.iter_mut().all(|child| child.wait().unwrap().success()));
    assert_eq!(fill_device(directory.path()), 0);
}
