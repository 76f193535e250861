//! NVIDIA's run-time compiler, which needs no device.
//!
//! cudarc would open whichever version the loader finds first, so the functions are bound here.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::nvrtcProgram;
use einsmith_core::{Error, Result};
use einsmith_gpu::Library;

use crate::toolkit::{Version, VersionRequirements};

/// An `nvrtcResult`. Newer versions add values, which a Rust enum could not hold.
type Status = u32;

type FlowCallback = extern "C" fn(*mut c_void, *mut c_void) -> c_int;

einsmith_gpu::functions! {
    struct Functions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> Status;
        fn nvrtcGetErrorString(status: Status) -> *const c_char;
        fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> Status;
        fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> Status;
        fn nvrtcCreateProgram(
            program: *mut nvrtcProgram,
            source: *const c_char,
            name: *const c_char,
            header_count: c_int,
            headers: *const *const c_char,
            header_names: *const *const c_char,
        ) -> Status;
        fn nvrtcDestroyProgram(program: *mut nvrtcProgram) -> Status;
        fn nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char) -> Status;
        fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize) -> Status;
        fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut u8) -> Status;
        fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize) -> Status;
        fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut u8) -> Status;
    }
}

einsmith_gpu::functions! {
    /// Since NVRTC 12.8.
    struct Cancellation {
        fn nvrtcSetFlowCallback(program: nvrtcProgram, callback: FlowCallback, payload: *mut c_void) -> Status;
    }
}

/// One version of NVRTC. Threads may compile with it at the same time.
pub struct Nvrtc {
    pub(crate) library: Library,
    pub(crate) version: Version,
    functions: Functions,
    cancellation: Option<Cancellation>,
}

impl Nvrtc {
    /// Loads NVRTC of one major version, such as 12, from wherever it is installed.
    pub fn of_major(major: i32) -> Result<Self> {
        // SAFETY: that is the name of NVIDIA's library.
        let found =
            unsafe { crate::toolkit::TOOLKIT.find(&[format!("libnvrtc.so.{major}")], Self::bind) };
        found.map_err(Error::Device)
    }

    pub(crate) fn find(requirements: VersionRequirements) -> Result<Self, String> {
        let names = requirements.list_library_names(|major| format!("libnvrtc.so.{major}"));
        requirements.find(&names, ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"], |library| {
            let nvrtc = Self::bind(library)?;
            match requirements.capability.filter(|&capability| !nvrtc.supports(capability)) {
                Some(capability) => Err(format!("{} cannot build sm_{capability}", nvrtc.version)),
                None => Ok(nvrtc),
            }
        })
    }

    fn bind(library: Library) -> Result<Self, String> {
        let functions = Functions::bind(&library)?;
        let mut version = Version::new(0, 0);
        // SAFETY: the call writes two integers.
        unsafe { (functions.nvrtcVersion)(&mut version.major, &mut version.minor) };
        // NVRTC asks the loader for this by name, which finds it only if it is open already.
        let builtins = format!("libnvrtc-builtins.so.{version}");
        // SAFETY: that is the name of NVIDIA's library.
        unsafe {
            Library::open(&library.path().with_file_name(&builtins))
                .or_else(|_| crate::toolkit::TOOLKIT.find(&[&builtins], Ok))?
                .leak()
        };
        Ok(Self { cancellation: Cancellation::bind(&library).ok(), library, version, functions })
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        self.library.path()
    }

    /// Whether it builds for this compute capability, times ten.
    pub fn supports(&self, capability: u32) -> bool {
        let mut count = 0;
        // SAFETY: the first call gives the length of the list that the second writes.
        unsafe {
            (self.functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut supported = vec![0; count as usize];
            (self.functions.nvrtcGetSupportedArchs)(supported.as_mut_ptr());
            supported.contains(&(capability as c_int))
        }
    }

    /// Compiles `source` to a cubin for this compute capability, times ten.
    pub fn compile(&self, source: &str, capability: u32) -> Result<Vec<u8>> {
        let text =
            |text: &str| CString::new(text).map_err(|error| Error::Device(error.to_string()));
        let source = text(source)?;
        let options: Vec<_> =
            self.options(capability).iter().map(|o| text(o)).collect::<Result<_>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (f, mut program) = (&self.functions, null_mut());
        // SAFETY: the strings outlive the calls, and the program is used only until it is
        // destroyed.
        unsafe {
            let name = c"kernel.cu".as_ptr();
            self.check((f.nvrtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                name,
                0,
                null(),
                null(),
            ))?;
            if let Some(cancellation) = self.cancellation {
                (cancellation.nvrtcSetFlowCallback)(program, cancel_at_exit, null_mut());
            }
            let status = (f.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let result = match self.check(status) {
                Ok(()) => self.read(program, f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN),
                Err(error) => {
                    let log = self.read(program, f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog);
                    let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace('\0', "");
                    Err(Error::Device(format!("{error}\n{}", log.trim_end())))
                }
            };
            (f.nvrtcDestroyProgram)(&mut program);
            result
        }
    }

    /// Has NVRTC register its last exit handlers, which it does in its first compilation.
    ///
    /// That must not happen in the background, where they would come to run before einsmith's
    /// handler.
    pub fn start(&self, capability: u32) {
        // An error here comes up again with the first real kernel.
        self.compile("extern \"C\" __global__ void start() {}", capability).ok();
    }

    /// All that a cubin depends on besides its source.
    pub(crate) fn identity(&self, capability: u32) -> String {
        // Patch releases report one version, and differ in size.
        let bytes = self.path().metadata().map_or(0, |file| file.len());
        format!("NVRTC {} ({bytes} bytes) {}", self.version, self.options(capability).join(" "))
    }

    /// The defaults are exact already: no fast mathematics, and subnormals are kept.
    fn options(&self, capability: u32) -> Vec<String> {
        let suffix = if capability == 90 { "a" } else { "" };
        let since = |major, minor| self.version >= Version::new(major, minor);
        let optional = [
            // Leaves out textures and device-side launches, which shortens each compilation.
            since(12, 4).then_some("--minimal"),
            // NVRTC's own cache would hold each kernel a second time.
            since(12, 9).then_some("--no-cache"),
        ];
        let fixed = ["--std=c++17", "--disable-warnings", "--device-as-default-execution-space"];
        let options = fixed.into_iter().chain(optional.into_iter().flatten()).map(String::from);
        options.chain([format!("--gpu-architecture=sm_{capability}{suffix}")]).collect()
    }

    /// # Safety
    /// `program` is live, and `get` writes as many bytes as `size` reports.
    unsafe fn read(
        &self,
        program: nvrtcProgram,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
        get: unsafe extern "C" fn(nvrtcProgram, *mut u8) -> Status,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the caller guarantees the validity of the program.
        self.check(unsafe { size(program, &mut length) })?;
        let mut bytes = vec![0; length];
        // SAFETY: the buffer has the length that was reported.
        self.check(unsafe { get(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC returns a static string for any value.
        let name = unsafe { CStr::from_ptr((self.functions.nvrtcGetErrorString)(status)) };
        Err(Error::Device(format!("NVRTC {} failed: {}", self.version, name.to_string_lossy())))
    }
}

extern "C" fn cancel_at_exit(_: *mut c_void, _: *mut c_void) -> c_int {
    einsmith_gpu::is_exiting().into()
}
