//! The HIP runtime, its GPUs and their queues.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::LazyLock;

use einsmith_core::backend::LibraryInfo;
use einsmith_core::{Error, Result};
use einsmith_gpu::{Library, Toolkit, fork};

use crate::sys::*;

const TOOLKIT: Toolkit = Toolkit {
    root_variables: &["ROCM_PATH", "HIP_PATH"],
    default_roots: &["/opt/rocm", "/opt/rocm/core", "/opt/rocm/core-*", "/opt/rocm-*"],
    wheel_directories: &["_rocm_sdk_*/lib"],
};

/// The runtime of this process, or the reason that there is none.
pub static RUNTIME: LazyLock<Result<Runtime, String>> = LazyLock::new(Runtime::find);

/// Finds a library as [`Toolkit::find`] does, or else says `what` to install.
///
/// # Safety
/// `names` are those of AMD's libraries.
unsafe fn find<T>(
    names: &[&str],
    what: &str,
    accept: impl FnMut(Library) -> Result<T, String>,
) -> Result<T, String> {
    // SAFETY: the caller guarantees the validity of the names.
    unsafe { TOOLKIT.find(names, accept) }.map_err(|error| format!("{error}; install {what}"))
}

/// Finds the library `what`, in a file called `name`, that is built on this process's runtime.
///
/// # Safety
/// `name` gives that of one of AMD's libraries, for a major version of HIP.
pub unsafe fn find_matching_library<T>(
    what: &str,
    name: impl Fn(i32) -> String,
    mut accept: impl FnMut(Library, &Runtime) -> Result<T, String>,
) -> Result<T, String> {
    let runtime = RUNTIME.as_ref().map_err(|_| "it needs the HIP runtime")?;
    let (major, minor) = runtime.release;
    // SAFETY: the caller guarantees the validity of the name, and only the function's address is
    // used.
    unsafe {
        find(&[&name(major)], &format!("the {what} for HIP {major}.{minor}"), |library| {
            // Some keep their name across major versions. The loader looks a function up in a
            // library's dependencies too.
            match library.function::<usize>("hipRuntimeGetVersion") {
                Ok(candidate) if candidate != runtime.api.hipRuntimeGetVersion as usize => {
                    Err("it is built on another version of HIP".into())
                }
                _ => accept(library, runtime),
            }
        })
    }
}

pub struct Runtime {
    pub api: Hip,
    /// HIP's major and minor version. ROCm 10 has HIP 7.
    pub release: (i32, i32),
    pub library: LibraryInfo,
}

impl Runtime {
    pub fn get() -> Result<&'static Self> {
        fork::check_process()?;
        RUNTIME.as_ref().map_err(|error| Error::Device(error.clone()))
    }

    #[cfg(not(feature = "linked"))]
    fn find() -> Result<Self, String> {
        // SAFETY: these are AMD's libraries.
        unsafe {
            find(
                &["libamdhip64.so.7", "libamdhip64.so.6"],
                "the runtime of HIP 6 or 7, which is part of ROCm",
                |library| Self::new(Hip::bind(&library)?, library.path().into()),
            )
        }
    }

    #[cfg(feature = "linked")]
    fn find() -> Result<Self, String> {
        Self::new(Hip::linked(), "libamdhip64.so (linked)".into())
    }

    fn new(api: Hip, path: PathBuf) -> Result<Self, String> {
        fork::record_driver_start();
        let mut number = 0;
        // SAFETY: it writes one integer.
        let status = unsafe { (api.hipRuntimeGetVersion)(&mut number) };
        api.check("hipRuntimeGetVersion", status).map_err(|error| error.to_string())?;
        let (major, minor) = (number / 10_000_000, number / 100_000 % 100);
        let version = format!("{major}.{minor}.{}", number % 100_000);
        if !(6..=7).contains(&major) {
            return Err(format!("HIP is {version}, but einsmith needs HIP 6 or 7"));
        }
        Ok(Self { api, release: (major, minor), library: LibraryInfo { path, version } })
    }

    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the one pointer is to an integer.
        unsafe {
            hip!(self.api, hipInit(0))?;
            hip!(self.api, hipGetDeviceCount(&mut count))?;
        }
        Ok(count as usize)
    }

    pub fn query_properties(&self, index: usize) -> Result<DeviceProperties> {
        let index = c_int::try_from(index).unwrap_or(c_int::MAX);
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { hip!(self.api, hipDeviceGetAttribute(&mut value, attribute, index))? };
            Result::<_>::Ok(value as usize)
        };
        // SAFETY: the struct is all bytes, and has the size that this function fills.
        let properties = unsafe {
            let mut properties = std::mem::zeroed();
            hip!(self.api, hipGetDevicePropertiesR0600(&mut properties, index))?;
            properties
        };
        // Features follow the name, as in gfx90a:sramecc+:xnack-.
        let mut architecture = decode_text(&properties.gcnArchName);
        architecture.truncate(architecture.find(':').unwrap_or(architecture.len()));
        Ok(DeviceProperties {
            index,
            name: decode_text(&properties.name),
            architecture,
            is_integrated: attribute(hipDeviceAttributeIntegrated)? != 0,
            warp_size: attribute(hipDeviceAttributeWarpSize)?,
            multiprocessors: attribute(hipDeviceAttributeMultiprocessorCount)?,
            shared_bytes: attribute(hipDeviceAttributeMaxSharedMemoryPerBlock)?,
        })
    }
}

impl Hip {
    pub fn check(&self, call: &str, status: hipError_t) -> Result<()> {
        if status == hipSuccess {
            return Ok(());
        }
        // SAFETY: HIP has a static message for every code. Reading the last error clears it, which
        // keeps rocBLAS from taking it for its own.
        let message = unsafe {
            (self.hipGetLastError)();
            read_c_string((self.hipGetErrorString)(status))
        };
        Err(Error::Device(format!("{call} failed: {message}")))
    }
}

/// Calls a HIP function, and names it in the error.
macro_rules! hip {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}
pub(crate) use hip;

/// The text before the first zero.
pub fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)).into()
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn read_c_string(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return "unknown error".into();
    }
    // SAFETY: the caller guarantees the validity of it.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

/// The properties that HIP reports for one GPU.
pub struct DeviceProperties {
    pub index: c_int,
    pub name: String,
    /// Such as `gfx90a`.
    pub architecture: String,
    pub is_integrated: bool,
    pub warp_size: usize,
    pub multiprocessors: usize,
    pub shared_bytes: usize,
}

/// A stream on one GPU.
pub struct Queue {
    pub api: &'static Hip,
    pub stream: hipStream_t,
    device: c_int,
}

impl Queue {
    pub fn new(api: &'static Hip, device: c_int) -> Result<Self> {
        let mut stream = hipStream_t::default();
        let _device_guard = DeviceGuard::set(api, device)?;
        // SAFETY: it writes one handle.
        unsafe { hip!(api, hipStreamCreateWithFlags(&mut stream, hipStreamNonBlocking))? };
        Ok(Self { api, stream, device })
    }

    /// Makes this queue's GPU the thread's current one, which most calls act on.
    pub fn enter(&self) -> Result<DeviceGuard> {
        fork::check_process()?;
        DeviceGuard::set(self.api, self.device)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _device_guard = self.enter()?;
        // SAFETY: the stream is alive.
        unsafe { hip!(self.api, hipStreamSynchronize(self.stream)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        let _device_guard = self.enter()?;
        // SAFETY: the stream is alive.
        match unsafe { (self.api.hipStreamQuery)(self.stream) } {
            status if status == hipErrorNotReady => Ok(false),
            status => self.api.check("hipStreamQuery", status).map(|()| true),
        }
    }

    /// Releases something once the queued work has run. A failure can only be logged.
    pub fn release(&self, release: impl FnOnce() -> Result<()>) {
        // After a failure nothing more runs, so the release goes ahead.
        let synchronized = self.synchronize();
        if let Err(error) = synchronized.and(self.enter().and_then(|_device_guard| release())) {
            tracing::debug!(%error, "releasing a HIP resource");
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the stream is not used again.
        self.release(|| unsafe { hip!(self.api, hipStreamDestroy(self.stream)) });
    }
}

/// Restores the thread's current GPU when dropped, because the program may use HIP itself.
#[must_use]
pub struct DeviceGuard {
    api: &'static Hip,
    previous: Option<c_int>,
}

impl DeviceGuard {
    fn set(api: &'static Hip, device: c_int) -> Result<Self> {
        let mut previous = 0;
        // SAFETY: the one pointer is to an integer.
        unsafe {
            hip!(api, hipGetDevice(&mut previous))?;
            if previous != device {
                hip!(api, hipSetDevice(device))?;
            }
        }
        Ok(Self { api, previous: (previous != device).then_some(previous) })
    }
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        // SAFETY: it takes any index.
        self.previous.map(|previous| unsafe { (self.api.hipSetDevice)(previous) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_roots_match_each_release_layout() {
        for root in ["/opt/rocm", "/opt/rocm-6.4.3", "/opt/rocm/core", "/opt/rocm/core-10.0"] {
            let is_match = |pattern: &&str| glob::Pattern::new(pattern).unwrap().matches(root);
            assert!(TOOLKIT.default_roots.iter().any(is_match), "{root}");
        }
    }
}
