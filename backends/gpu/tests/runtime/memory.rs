//! The pool, and running out of memory.

use std::assert_matches;

use einsmith_core::backend::solver::Kind;
use einsmith_core::internal::factorise;
use einsmith_core::{Device, Error, Network, PlanOptions, Tensor, einsum, matmul};
use einsmith_emulator::MockDriver;
use itertools::iproduct;

use crate::{
    assert_matches_cpu, create_device, create_emulator, create_mock_device, create_zero_tensor,
    generate_operands,
};

#[test]
fn a_loop_allocates_only_in_its_first_iteration() {
    let (device, driver) = create_mock_device();
    let matrix = create_zero_tensor(&device, &[30, 30]);
    let iteration = || {
        einsum("ij,jk,kl->il", [&matrix, &matrix, &matrix]).eval().unwrap();
        driver.counts().allocations
    };
    assert_eq!(iteration(), iteration());
}

#[test]
fn cached_memory_is_bounded_and_freed_with_the_device() {
    let driver = MockDriver::new(usize::MAX);
    let device = create_device(driver.clone(), None);
    for mebibytes in (8..400).step_by(8) {
        device.zeros::<f32>([mebibytes, 1 << 18]).unwrap();
        assert!(driver.counts().bytes <= 1 << 30);
    }
    drop(device);
    assert_eq!(driver.counts().bytes, 0);
}

#[test]
fn a_full_device_frees_cached_memory_and_recovers_from_out_of_memory() {
    let device = create_device(create_emulator().with_memory(1 << 20), None);
    // Each fits only once the one before it has left the pool.
    for kibibytes in [600, 700, 800] {
        create_zero_tensor(&device, &[kibibytes, 256]);
    }
    let vector = create_zero_tensor(&device, &[1000]);
    let error = einsum("i,j->ij", [&vector, &vector]).eval().unwrap_err();
    assert_eq!(error, Error::OutOfMemory { device: "emulator".into(), bytes: 4_000_000 });

    let network = Network::parse("ij,jk->ik", [[5, 6], [6, 7]]).unwrap();
    let plan = network.plan(&device, PlanOptions::default()).unwrap();
    assert_matches_cpu(&plan.run(&generate_operands(&device, &network, 1)).unwrap(), &network, 1);
}

#[test]
fn changing_sizes_share_a_few_blocks() {
    let (device, driver) = create_mock_device();
    let (mut rng, one) = (fastrand::Rng::with_seed(0), create_zero_tensor(&device, &[1]));
    for _ in 0..300 {
        one.broadcast([rng.usize(1 << 21..1 << 26)]).unwrap().contiguous().unwrap();
    }
    assert!(driver.counts().allocations < 20, "{}", driver.counts().allocations);
}

/// Allocates all free memory.
fn fill_device(device: &Device) -> Vec<Tensor<f32>> {
    let block = |bits: u32| device.zeros([1usize << bits]).ok();
    (8..26).rev().flat_map(|bits| std::iter::from_fn(move || block(bits))).collect()
}

#[test]
fn a_factorisation_reclaims_cached_memory_and_falls_back_to_the_host_if_unsupported() {
    let device = create_device(MockDriver::new(1 << 30).with_solver(), None);
    let shapes = |kind, shape: [usize; 2]| {
        let factors = factorise(kind, &device.zeros::<f64>(shape)?, &|_| 0.0)?;
        Ok(factors.map(|factors| [factors.left.shape(), factors.right.shape()].concat()))
    };
    for (kind, [m, n]) in iproduct!([Kind::Qr, Kind::Svd], [[125, 80], [80, 125]]) {
        assert_eq!(shapes(kind, [m, n]).unwrap().unwrap(), [m, 80, 80, n]);
    }
    assert_eq!(shapes(Kind::Svd, [1 << 15, 80]).unwrap(), None);

    // The pool keeps blocks for einsmith's buffers, so that only the library is short of memory.
    let fill_device_except_pool = || {
        let _pooled_blocks =
            [1, 400, 20_000].map(|len| [(); 5].map(|()| device.zeros::<f32>([len]).unwrap()));
        fill_device(&device)
    };
    let filler_allocation = fill_device_except_pool();
    assert_matches!(shapes(Kind::Eigh, [100, 100]), Err(Error::OutOfMemory { .. }));
    drop(filler_allocation);
    drop(fill_device_except_pool());
    assert!(shapes(Kind::Eigh, [100, 100]).unwrap().is_some());
}

#[test]
fn the_library_reclaims_cached_memory_and_is_not_loaded_on_a_full_device() {
    let driver = MockDriver::new(1 << 30);
    let device = create_device(driver.clone(), None);
    let [matrix, mut product] = [(); 2].map(|()| device.zeros::<f64>([4096, 4096]).unwrap());
    let filler_allocation = fill_device(&device);
    product.assign(matmul(&matrix, &matrix)).unwrap();
    assert_eq!(driver.counts().library_requests, 0);

    drop(filler_allocation);
    let transposed = matrix.permute([1, 0]).unwrap();
    let mut multiply = || product.assign(matmul(&matrix, &transposed));
    multiply().unwrap();
    let filler_allocation = fill_device(&device);
    assert_matches!(multiply(), Err(Error::OutOfMemory { .. }));
    drop(filler_allocation);
    multiply().unwrap();
    assert_eq!(driver.counts().products, 2);
}

#[test]
fn releasing_cached_memory_keeps_live_blocks() {
    let (device, driver) = create_mock_device();
    let _live = create_zero_tensor(&device, &[1 << 18]);
    create_zero_tensor(&device, &[1 << 19]);
    let usage = device.memory_usage();
    assert_eq!((usage.allocated_bytes, usage.cached_bytes), (1 << 20, 2 << 20));
    device.release_cached_memory();
    assert_eq!((device.memory_usage().cached_bytes, driver.counts().bytes), (0, 1 << 20));
}
