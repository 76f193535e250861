//! The algorithm that a shape gets on its first use.

use einsmith_core::{Device, Element, einsum};
use einsmith_emulator::MockDriver;

use crate::{create_mock_device, device};

/// Whether the first call on operands of these shapes goes to the vendor's GEMM.
fn calls_library<T: Element>(device: &Device, notation: &str, shapes: [&[usize]; 2]) -> bool {
    let operands = shapes.map(|shape| device.zeros::<T>(shape).unwrap());
    let kernels = einsum(notation, &operands).kernels().unwrap();
    kernels.iter().any(|kernel| kernel.family == "vendor GEMM")
}

#[test]
fn a_large_gemm_starts_on_the_library_if_there_is_one() {
    let (with, without) =
        (create_mock_device().0, create_device(MockDriver::new(1 << 36).without_blas(), None));
    let large: [&[usize]; 2] = [&[901, 777], &[777, 1003]];
    assert!(calls_library::<f64>(&with, "ik,kj->ij", large));
    assert!(!calls_library::<f64>(&without, "ik,kj->ij", large));
    assert!(!calls_library::<f64>(&with, "ik,kj->ij", [&[91, 77], &[77, 103]]));
}

#[test]
fn random_f32_shapes_use_bf16x3_without_the_library() {
    let (device, mut rng) = (create_mock_device().0, fastrand::Rng::with_seed(0));
    for _ in 0..1000 {
        let [a, b, c, d, e, f] = [(); 6].map(|()| rng.usize(24..=48));
        let shapes: [&[usize]; 2] = [&[a, e, b, f], &[d, f, c, e]];
        assert!(!calls_library::<f32>(&device, "aebf,dfce->abcd", shapes), "{shapes:?}");
    }
}
