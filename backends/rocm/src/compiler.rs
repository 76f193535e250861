//! hiprtc, and the architectures that each release of it knows.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::LazyLock;

use einsmith_core::backend::LibraryInfo;
use einsmith_core::{Error, Result};
use einsmith_kernels::ENTRY_POINT;

use crate::runtime::{decode_text, find_matching_library, read_c_string};
use crate::sys::*;

/// The architectures that compile from each release on. An unknown one can crash hiprtc.
const ARCHITECTURES: [((i32, i32), &[u32]); 3] = [
    (
        (6, 0),
        &[
            0x900, 0x902, 0x904, 0x906, 0x908, 0x909, 0x90a, 0x90c, 0x942, 0x1010, 0x1011, 0x1012,
            0x1030, 0x1031, 0x1032, 0x1033, 0x1034, 0x1035, 0x1036, 0x1100, 0x1101, 0x1102, 0x1103,
        ],
    ),
    ((6, 3), &[0x1150, 0x1151, 0x1152, 0x1200, 0x1201]),
    ((7, 0), &[0x950, 0x1153]),
];

/// The hiprtc of the runtime's major version, or the reason that there is none.
pub static HIPRTC: LazyLock<Result<(Hiprtc, LibraryInfo), String>> = LazyLock::new(|| {
    let name = |major| format!("libhiprtc.so.{major}");
    // SAFETY: this is AMD's library.
    unsafe {
        find_matching_library("hiprtc", name, |library, runtime| {
            // hiprtc is released with the runtime, and reports only the version of its interface.
            let info = LibraryInfo { path: library.path().into(), ..runtime.library.clone() };
            Ok((Hiprtc::bind(&library)?, info))
        })
    }
});

/// The number of an architecture such as `gfx90a`, if this release of HIP can compile for it.
pub fn parse_architecture(name: &str, release: (i32, i32)) -> Result<u32> {
    let mut known =
        ARCHITECTURES.iter().flat_map(|&(first, all)| all.iter().map(move |&n| (first, n)));
    let error = match known.find(|(_, number)| format!("gfx{number:x}") == name) {
        Some((first, number)) if first <= release => return Ok(number),
        Some(((major, minor), _)) => {
            format!("{name} needs HIP {major}.{minor}, but this is {}.{}", release.0, release.1)
        }
        None => format!("{name} is not an architecture that hiprtc is known to compile for"),
    };
    Err(Error::Device(error))
}

/// hiprtc, set up for one architecture.
pub struct Compiler {
    api: &'static Hiprtc,
    options: [CString; 3],
    pub identity: String,
}

impl Compiler {
    pub fn new(architecture: u32) -> Result<Self> {
        let (api, library) = HIPRTC.as_ref().map_err(|error| Error::Device(error.clone()))?;
        // With no features after the name, the code runs whether or not XNACK and ECC are on.
        let options = [&format!("--offload-arch=gfx{architecture:x}"), "-O3", "-std=c++17"];
        let LibraryInfo { path, version } = library;
        let identity = format!("hiprtc {version} {} {}", path.display(), options.join(" "));
        let options = options.map(|option| CString::new(option).expect("options hold no zero"));
        let compiler = Self { api, options, identity };
        // This has hiprtc register its exit handlers, and finds a broken installation while the
        // GPU can still be skipped.
        compiler.compile(&format!(r#"extern "C" __global__ void {ENTRY_POINT}(int) {{}}"#))?;
        Ok(compiler)
    }

    pub fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let api = self.api;
        let source = CString::new(source).map_err(|error| Error::Device(error.to_string()))?;
        let mut options = self.options.each_ref().map(|option| option.as_ptr());
        let mut program = hiprtcProgram::default();
        // SAFETY: the strings outlive the calls, each size is read by the function that belongs to
        // its contents, and the program is destroyed after its last use.
        unsafe {
            let (source, name) = (source.as_ptr(), c"kernel.hip".as_ptr());
            self.check((api.hiprtcCreateProgram)(
                &mut program,
                source,
                name,
                0,
                null_mut(),
                null_mut(),
            ))?;
            let status =
                (api.hiprtcCompileProgram)(program, options.len() as _, options.as_mut_ptr());
            let result = match self.check(status) {
                Ok(()) => self.read(program, api.hiprtcGetCodeSize, api.hiprtcGetCode),
                Err(error) => {
                    let log =
                        self.read(program, api.hiprtcGetProgramLogSize, api.hiprtcGetProgramLog);
                    Err(Error::Device(format!(
                        "{error}\n{}",
                        decode_text(&log.unwrap_or_default())
                    )))
                }
            };
            (api.hiprtcDestroyProgram)(&mut program);
            result
        }
    }

    /// # Safety
    /// `program` is alive, and `size` gives the number of bytes that `contents` writes.
    unsafe fn read(
        &self,
        program: hiprtcProgram,
        size: unsafe extern "C" fn(hiprtcProgram, *mut usize) -> hiprtcResult,
        contents: unsafe extern "C" fn(hiprtcProgram, *mut c_char) -> hiprtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the caller guarantees the validity of the program and the length.
        unsafe {
            self.check(size(program, &mut length))?;
            let mut bytes = vec![0u8; length];
            self.check(contents(program, bytes.as_mut_ptr().cast()))?;
            Ok(bytes)
        }
    }

    fn check(&self, status: hiprtcResult) -> Result<()> {
        if status == HIPRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: hiprtc has a static message for every code.
        let message = unsafe { read_c_string((self.api.hiprtcGetErrorString)(status)) };
        Err(Error::Device(format!("hiprtc failed: {message}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_architecture_needs_a_release_that_knows_it() {
        let result = |name, release| parse_architecture(name, release).map_err(|e| e.to_string());
        assert_eq!(result("gfx90a", (6, 0)), Ok(0x90a));
        assert_eq!(result("gfx1153", (7, 15)), Ok(0x1153));
        assert_eq!(result("gfx950", (7, 1)), Ok(0x950));
        assert_eq!(result("gfx950", (6, 4)).unwrap_err(), "gfx950 needs HIP 7.0, but this is 6.4");
        assert!(result("gfx90a -O0", (7, 0)).unwrap_err().contains("not an architecture"));
    }
}
