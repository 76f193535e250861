//! einsmith's driver for AMD GPUs, on HIP 6 and 7: HIP, hiprtc, rocBLAS and MIOpen, loaded at run
//! time.

mod blas;
mod compiler;
mod dnn;
mod driver;
mod function;
mod graph;
mod policy;
mod rccl;
mod runtime;
mod sys;

use einsmith_core::Device;
use einsmith_core::Vendor;
use einsmith_core::backend::{LibraryInfo, LibraryStatus};
use einsmith_core::internal::DeviceInternals;
use einsmith_gpu::Gpu;
use itertools::Itertools;

use blas::ROCBLAS;
use compiler::HIPRTC;
pub use driver::Rocm;
pub use function::Function;
use rccl::find_rccl;
use runtime::{RUNTIME, Runtime};

/// The entry points through which AMD GPUs are detected.
pub const VENDOR: Vendor = Vendor {
    count: || Runtime::get()?.count(),
    is_integrated: |index| Ok(Runtime::get()?.query_properties(index)?.is_integrated),
    open: |index| Ok(Device::new(Gpu::new(Rocm::open(index)?))),
    libraries: list_libraries,
};

fn list_libraries() -> Vec<LibraryStatus> {
    let status = |name, outcome: Result<&LibraryInfo, &String>| LibraryStatus {
        name,
        outcome: outcome.cloned().map_err(String::clone),
    };
    let mut all = vec![
        status("HIP", RUNTIME.as_ref().map(|runtime| &runtime.library)),
        status("hiprtc", HIPRTC.as_ref().map(|(_, library)| library)),
        status("rocBLAS", ROCBLAS.as_ref().map(|rocblas| &rocblas.info)),
        LibraryStatus { name: "RCCL", outcome: find_rccl().map(|rccl| rccl.info) },
        status("MIOpen", dnn::MIOPEN.as_ref().map(|(_, library)| library)),
    ];
    if let (Ok(runtime), Ok(rocblas)) = (&*RUNTIME, &*ROCBLAS) {
        let gpus =
            (0..runtime.count().unwrap_or(0)).flat_map(|index| runtime.query_properties(index));
        all.extend(gpus.map(|gpu| gpu.architecture).unique().map(|architecture| {
            let path = rocblas.find_tensile_library(&architecture);
            let outcome = path.map(|path| LibraryInfo { path, ..rocblas.info.clone() });
            LibraryStatus { name: "Tensile", outcome }
        }));
    }
    all
}
