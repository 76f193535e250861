//! Kernel source to a shared library, with the host's C++ compiler.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;
use std::sync::LazyLock;

use einsmith_core::{Error, Result};
use einsmith_kernels::ENTRY_POINT;

const PRELUDE: &str = concat!(include_str!("prelude.h"), include_str!("instructions.h"));

/// `-O1` minimises compile time plus run time. The sanitizers' hooks are in support.cpp.
const OPTIONS: &str = "-std=c++17 -O1 -w -pipe -shared -fPIC -nostdlib -fvisibility=hidden \
    -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fno-stack-protector \
    -fno-strict-aliasing -fwrapv -ffp-contract=off -fsanitize=thread,alignment -Wl,-z,now";

/// A hash of everything besides the source that a binary depends on.
pub(crate) static IDENTITY: LazyLock<String> = LazyLock::new(|| {
    let inputs = (env!("EMULATOR_CXX"), OPTIONS, PRELUDE, include_str!("support.cpp"));
    format!("emulator {:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs))
});

pub(crate) fn create_build_error(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("the emulator cannot build a kernel: {error}"))
}

pub(crate) fn compile(source: &str) -> Result<Vec<u8>> {
    let directory = tempfile::tempdir().map_err(create_build_error)?;
    let (input, output) = (directory.path().join("kernel.cpp"), directory.path().join("kernel.so"));
    let unit = format!(
        r#"{PRELUDE}
#line 1 "kernel"
{source}
#pragma GCC visibility push(default)
extern "C" void emulated_entry(const void* bytes) {{ emulator::call({ENTRY_POINT}, bytes); }}
extern "C" const emulator::Size emulated_argument_bytes = emulator::argument_bytes({ENTRY_POINT});
"#
    );
    fs::write(&input, unit).map_err(create_build_error)?;
    let compilation = Command::new(env!("EMULATOR_CXX"))
        .args(OPTIONS.split_whitespace())
        .arg(input)
        .args([env!("EMULATOR_SUPPORT"), "-lm", "-o"])
        .arg(&output)
        .output()
        .map_err(create_build_error)?;
    if !compilation.status.success() {
        return Err(create_build_error(String::from_utf8_lossy(&compilation.stderr)));
    }
    fs::read(output).map_err(create_build_error)
}
