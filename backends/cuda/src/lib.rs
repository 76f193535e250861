//! einsmith on NVIDIA GPUs: a [`Driver`](einsmith_gpu::Driver) on the CUDA driver, NVRTC, cuBLAS,
//! cuDNN and cuSOLVER.
//!
//! The libraries are loaded at run time, so the build needs no toolkit, and one binary serves
//! CUDA 12 and 13.

mod api;
mod blas;
mod blas_api;
mod context;
mod dnn;
mod driver;
mod function;
mod graph;
mod nccl;
mod nvrtc;
mod solutions;
mod solver;
mod toolkit;

use std::sync::Arc;

use einsmith_core::Vendor;
use einsmith_core::backend::{LibraryInfo, LibraryStatus};
use einsmith_core::internal::DeviceInternals;
use einsmith_core::{Device, Error};
use einsmith_gpu::Gpu;

use context::Context;
pub use driver::Cuda;
use nccl::find_nccl;
pub use nvrtc::Nvrtc;
use toolkit::VersionRequirements;

/// The entry points through which CUDA devices are detected.
pub const VENDOR: Vendor = Vendor {
    count: api::device_count,
    is_integrated: |index| api::is_integrated(api::device(index)?),
    open: |index| Ok(Device::new(Gpu::new(Cuda::open(index)?))),
    libraries: list_libraries,
};

/// Looks for the libraries that the first device would use, and starts them on it.
fn list_libraries() -> Vec<LibraryStatus> {
    let (driver, device) = (api::load(), api::device(0));
    let capability = device.clone().and_then(api::capability).ok();
    let requirements =
        VersionRequirements { driver: driver.as_ref().ok().map(|api| api.version), capability };
    let context = device.and_then(Context::new).map(Arc::new).ok();
    let check_started = |info: LibraryInfo, error: Option<Error>| match error {
        Some(error) => {
            Err(format!("{}: {} does not start: {error}", info.path.display(), info.version))
        }
        None => Ok(info),
    };
    let driver = driver.map(|api| api.version.of(&api.library)).map_err(|error| error.to_string());
    let nvrtc = Nvrtc::find(requirements).map(|nvrtc| nvrtc.version.of(&nvrtc.library));
    let cublas = blas_api::Api::find(requirements).and_then(|api| {
        check_started(
            api.info.clone(),
            context.clone().and_then(|on| blas::Cublas::open(on, api).err()),
        )
    });
    let cudnn = dnn::Api::find(requirements).and_then(|api| {
        check_started(
            api.info.clone(),
            context.clone().and_then(|on| dnn::Cudnn::open(on, api).err()),
        )
    });
    let cusolver = solver::Api::find(requirements).and_then(|api| {
        check_started(
            api.info.clone(),
            context.and_then(|on| solver::Cusolver::open(on, api).err()),
        )
    });
    [
        ("CUDA driver", driver),
        ("NVRTC", nvrtc),
        ("cuBLAS", cublas),
        ("NCCL", find_nccl(requirements).map(|nccl| nccl.info)),
        ("cuDNN", cudnn),
        ("cuSOLVER", cusolver),
    ]
    .map(|(name, outcome)| LibraryStatus { name, outcome })
    .into()
}
