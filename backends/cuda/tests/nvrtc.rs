//! The real NVRTC, which needs no device. Name the directories of versions 12 and 13 in
//! `EINSMITH_LIBRARY_PATH` and pass `--ignored`, as `.ci/run nvrtc` does.

#![cfg(target_os = "linux")]

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use einsmith_core::internal::DeviceInternals;
use einsmith_core::{DType, Device, einsum};
use einsmith_cuda::Nvrtc;
use einsmith_emulator::{MockDriver, Sample, generate_samples};
use einsmith_gpu::{Gpu, Settings};
use einsmith_kernels::{Architecture, Target};
use rayon::prelude::*;

#[test]
#[ignore = "NOT RUN: it needs NVRTC 12 and 13, which `.ci/run nvrtc` installs"]
fn kernels_of_every_family_and_type_compile() {
    let older = [DType::F16, DType::F64];
    let builds: [(_, _, &[DType]); 5] = [
        (13, 90, &DType::ALL),
        (12, 90, &DType::ALL),
        (12, 70, &older),
        (12, 80, &older),
        (13, 120, &older),
    ];
    for (major, capability, dtypes) in builds {
        let nvrtc = Nvrtc::of_major(major).unwrap();
        let shared_bytes = if capability == 90 { Target::H100.shared_bytes } else { 96 << 10 };
        let architecture = Architecture::Cuda(capability);
        let target = Target { architecture, shared_bytes, ..Target::H100 };
        dtypes.par_iter().for_each(|&dtype| {
            generate_samples(dtype, &target).par_iter().for_each(
                |Sample { name, source, .. }| {
                    let cubin = nvrtc.compile(source, capability);
                    let cubin =
                        cubin.unwrap_or_else(|error| panic!("{name} sm_{capability}: {error}"));
                    assert!(cubin.starts_with(b"\x7fELF"));
                },
            );
        });
    }
}

#[test]
#[ignore = "NOT RUN: it needs NVRTC 12 and 13, which `.ci/run nvrtc` installs"]
fn a_fault_in_the_source_is_an_error_with_the_log() {
    let nvrtc = Nvrtc::of_major(13).unwrap();
    assert!(nvrtc.supports(90) && !nvrtc.supports(70));
    let message = nvrtc.compile("int x = unheard_of;", 90).unwrap_err().to_string();
    assert!(message.contains("unheard_of"), "{message}");
}

/// Starts the process's first real compilation in the background, and exits in the middle of it.
fn exit_while_compiling(major: i32, delay: Duration) -> ! {
    let nvrtc = Nvrtc::of_major(major).unwrap();
    nvrtc.start(90);
    let (started, start) = std::sync::mpsc::channel();
    static IS_HOT: AtomicBool = AtomicBool::new(false);
    let driver = MockDriver::new(1 << 30).with_compiler(move |source| {
        // It compiles over and over, so that it is at work whatever the machine's speed.
        while IS_HOT.load(SeqCst) {
            started.send(()).ok();
            nvrtc.compile(source, 90)?;
        }
        Ok(Vec::new())
    });
    let device =
        Device::new(Gpu::with_settings(driver, Settings { cache_directory: None, pool: true }));
    let matrix = device.zeros::<f32>([200, 200]).unwrap();
    for _ in 0..3 {
        einsum("ij,jk->ik", [&matrix, &matrix]).eval().unwrap();
        IS_HOT.store(true, SeqCst);
    }
    start.recv().unwrap();
    std::thread::sleep(delay);
    std::process::exit(42)
}

#[test]
#[ignore = "NOT RUN: it needs NVRTC 12 and 13, which `.ci/run nvrtc` installs"]
fn the_process_exits_cleanly_in_the_middle_of_a_compilation() {
    const TURN: &str = "TURN_OF_EXIT_TEST";
    if let Ok(turn) = std::env::var(TURN) {
        let turn: u64 = turn.parse().unwrap();
        exit_while_compiling(12 + turn as i32 % 2, Duration::from_micros(turn * turn * 500));
    }
    (0..24).into_par_iter().for_each(|turn| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--ignored", "the_process_exits_cleanly"]).env(TURN, turn.to_string());
        let output = child.output().unwrap();
        assert!(output.status.code() == Some(42) && output.stderr.is_empty(), "{turn}: {output:?}");
    });
}
