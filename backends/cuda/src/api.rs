//! Checked calls of the CUDA driver, through cudarc.

use std::path::Path;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUresult};
use cudarc::driver::{DriverError, result};
use einsmith_core::{Error, Result};
use einsmith_gpu::{Library, fork};

use crate::toolkit::{MAJORS, TOOLKIT, Version};

/// Every function that this crate calls. All are in CUDA 12.0. cudarc panics if one is missing.
pub(crate) const FUNCTIONS: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuDeviceTotalMem_v2",
    "cuFuncSetAttribute",
    "cuGetErrorString",
    "cuGraphAddKernelNode_v2",
    "cuGraphCreate",
    "cuGraphDestroy",
    "cuGraphExecDestroy",
    "cuGraphExecKernelNodeSetParams_v2",
    "cuGraphInstantiateWithFlags",
    "cuGraphLaunch",
    "cuInit",
    "cuLaunchKernelEx",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemGetInfo_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamQuery",
    "cuStreamSynchronize",
];

/// Calls a function of [`FUNCTIONS`], and turns its status into an error that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        debug_assert!($crate::api::FUNCTIONS.contains(&stringify!($function)));
        $crate::api::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    }};
}
pub(crate) use call;

#[inline]
pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|error| create_error(function, error))
}

#[cold]
fn create_error(function: &str, error: DriverError) -> Error {
    let text = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    Error::Device(format!("{function} failed: {text} (CUDA error {})", error.0 as u32))
}

/// The driver's library, once it is known to have every function.
pub(crate) struct LoadedDriver {
    pub library: Library,
    /// The newest CUDA that it runs.
    pub version: Version,
}

pub(crate) fn load() -> Result<&'static LoadedDriver> {
    static LOADED: LazyLock<Result<LoadedDriver, String>> = LazyLock::new(find);
    fork::check_process()?;
    LOADED.as_ref().map_err(|error| Error::Device(error.clone()))
}

/// Finds the file that cudarc will call. It asks the loader for `libcuda.so`. Only if there is none
/// does it come to the versioned name, for which it gets the file that is open by then.
fn find() -> Result<LoadedDriver, String> {
    let alias = Path::new("libcuda.so");
    let rejection = |file: &Path, error| {
        format!("the loader takes {} for the NVIDIA driver, but {error}", file.display())
    };
    if let Some(file) = einsmith_gpu::find_in_working_directory(alias) {
        return Err(rejection(&file, "LD_LIBRARY_PATH may have only absolute directories".into()));
    }
    // SAFETY: that is a name of NVIDIA's driver.
    if let Ok(library) = unsafe { Library::open(alias) } {
        return accept(library.clone()).map_err(|error| rejection(library.path(), error));
    }
    // SAFETY: and so is that.
    unsafe { TOOLKIT.find(&["libcuda.so.1"], accept) }
        .map_err(|error| format!("no NVIDIA driver: {error}"))
}

fn accept(library: Library) -> Result<LoadedDriver, String> {
    einsmith_gpu::functions! {
        struct Probe { fn cuDriverGetVersion(version: *mut i32) -> u32; }
    }
    let mut number = 0;
    // SAFETY: the call needs no initialisation, and writes one integer.
    let status = unsafe { (Probe::bind(&library)?.cuDriverGetVersion)(&mut number) };
    if status == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 {
        return Err("it is the toolkit's stub: take its directory off LD_LIBRARY_PATH".into());
    }
    let version = Version::new(number / 1000, number % 1000 / 10);
    if MAJORS.iter().all(|&major| major > version.major) {
        return Err(format!(
            "it runs CUDA {version}, and 12.0 is needed: install driver 525 or later"
        ));
    }
    for name in FUNCTIONS {
        // SAFETY: the pointer is not called.
        unsafe { library.function::<unsafe extern "C" fn()>(name)? };
    }
    Ok(LoadedDriver { library, version })
}

pub(crate) fn device_count() -> Result<usize> {
    load()?;
    fork::record_driver_start();
    let mut count = 0;
    // SAFETY: the library is loaded, and initialising it again does nothing.
    unsafe { call!(cuInit(0)).and_then(|()| call!(cuDeviceGetCount(&mut count)))? };
    Ok(count as usize)
}

pub(crate) fn device(index: usize) -> Result<CUdevice> {
    device_count()?;
    let mut device = 0;
    // SAFETY: the driver is initialised, and checks the index.
    unsafe { call!(cuDeviceGet(&mut device, index.try_into().unwrap_or(i32::MAX)))? };
    Ok(device)
}

pub(crate) fn attribute(device: CUdevice, attribute: CUdevice_attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the driver is initialised, and checks the device.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value as usize)
}

/// Whether the device shares the host's physical memory.
pub(crate) fn is_integrated(device: CUdevice) -> Result<bool> {
    Ok(attribute(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0)
}

/// The compute capability, times ten.
pub(crate) fn capability(device: CUdevice) -> Result<u32> {
    let major =
        attribute(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor =
        attribute(device, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((major * 10 + minor) as u32)
}

/// The device's name and memory size, as text.
pub(crate) fn describe(device: CUdevice) -> Result<String> {
    let name =
        result::device::get_name(device).map_err(|error| create_error("cuDeviceGetName", error))?;
    let mut bytes = 0;
    // SAFETY: the driver is initialised, and checks the device.
    unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, device))? };
    Ok(format!("{name}, {:.0} GiB", bytes as f64 / f64::from(1 << 30)))
}

/// As [`check`], for a call that takes `bytes` of the memory of `device`.
pub(crate) fn check_memory(
    function: &str,
    status: sys::CUresult,
    device: &str,
    bytes: usize,
) -> Result<()> {
    match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            Err(Error::OutOfMemory { device: device.into(), bytes })
        }
        _ => check(function, status),
    }
}
