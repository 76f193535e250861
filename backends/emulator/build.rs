//! Compiles the code that is linked into every emulated kernel, once and optimised.

use std::env;
use std::process::Command;

// Only its features matter, as Cargo.toml explains.
use syn as _;

fn main() {
    println!("cargo::rerun-if-changed=src/support.cpp");
    println!("cargo::rerun-if-changed=src/prelude.h");
    println!("cargo::rerun-if-env-changed=CXX");
    let compiler = env::var("CXX").unwrap_or_else(|_| "c++".into());
    let object = format!("{}/support.o", env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new(&compiler)
        .args(["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"])
        .args(["-c", "src/support.cpp", "-o", &object])
        .status()
        .unwrap_or_else(|error| panic!("the emulator needs a C++ compiler: {compiler}: {error}"));
    assert!(status.success(), "{compiler} failed on src/support.cpp");
    println!("cargo::rustc-env=EMULATOR_CXX={compiler}");
    println!("cargo::rustc-env=EMULATOR_SUPPORT={object}");
}
