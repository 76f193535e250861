//! The driver on real and mock ROCm libraries. `.ci/rocm` runs each module with those it needs.

#![cfg(target_os = "linux")]

mod collectives;
mod detection;
mod mocks;
mod no_device;
mod real_hiprtc;
mod real_miopen;
mod real_rocblas;
mod unwritable_cache;

use std::ffi::CStr;
use std::path::Path;

use einsmith::{Device, Result, einsum};
use einsmith_gpu::Library;
use einsmith_rocm::Rocm;

/// The index of the mock GPU with this architecture.
fn find_gpu_index(architecture: &str) -> usize {
    let gpus = std::env::var("MOCK_GPUS").expect("MOCK_GPUS is set");
    gpus.split(' ').position(|name| name == architecture).expect("the GPU is listed")
}

fn driver(architecture: &str) -> Rocm {
    Rocm::open(find_gpu_index(architecture)).unwrap()
}

fn device(architecture: &str) -> Result<Device> {
    einsmith::device(&format!("rocm:{}", find_gpu_index(architecture)))
}

/// Calls a function through which a mock library says what it has been asked.
///
/// # Safety
/// The function takes nothing, and returns a `T`.
unsafe fn query_mock<T>(library: &str, function: &str) -> T {
    // SAFETY: the library is loaded already, and the caller guarantees the validity of the type.
    unsafe {
        let library = Library::open(Path::new(library)).unwrap();
        library.function::<extern "C" fn() -> T>(function).unwrap()()
    }
}

/// The names of the real libraries' kernels that this thread has launched since it last asked.
fn take_launches() -> String {
    // SAFETY: the mock's function returns a C string.
    unsafe { CStr::from_ptr(query_mock("libamdhip64.so.6", "mock_take_launches")) }
        .to_string_lossy()
        .into()
}

/// Checks a product that is large enough for the vendor's GEMM.
fn check_product(device: &Device) -> Result<()> {
    const SIZE: usize = 384;
    let values: Vec<_> = (0..SIZE * SIZE).map(|i| (i % 7) as f32).collect();
    let product = |device: &Device| {
        let matrix = device.tensor_from_slice([SIZE, SIZE], &values)?;
        einsum("ij,jk->ik", [&matrix, &matrix]).eval()?.to_ndarray()
    };
    assert_eq!(product(device)?, product(&einsmith::cpu())?);
    Ok(())
}
