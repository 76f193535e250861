//! The command on mocks for NVIDIA's libraries, which have only their versioned names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::{
    BINARY, CommandOutput, TestDirectory, get_data_directory, parse_json_lines, run_command,
};

const CUDNN_PARTS: [&str; 7] = [
    "",
    "_graph",
    "_ops",
    "_cnn",
    "_heuristic",
    "_engines_precompiled",
    "_engines_runtime_compiled",
];

/// What a directory of mocks reports.
#[derive(Clone, Copy)]
struct Release {
    cuda: (u32, u32),
    cudnn_minor: u32,
    capability: u32,
    status: u32,
}

const CUDA_12: Release = Release { cuda: (12, 4), cudnn_minor: 1, capability: 90, status: 0 };
const CUDA_13: Release = Release { cuda: (13, 0), cudnn_minor: 13, ..CUDA_12 };

/// C that defines every word of the CUDA backend that could name a vendor's function.
fn generate_stub_functions() -> String {
    let backends = Path::new(env!("CARGO_MANIFEST_DIR")).join("../backends");
    let files = fs::read_dir(backends.join("cuda/src")).unwrap().map(|file| file.unwrap().path());
    let files = files.chain([backends.join("gpu/src/nccl.rs")]);
    let source: String = files.map(|file| fs::read_to_string(file).unwrap()).collect();
    let words = source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let words = words.filter(|word| ["cu", "nvrtc", "nccl"].iter().any(|p| word.starts_with(p)));
    let mut names: Vec<_> =
        words.flat_map(|word| [word.into(), format!("{word}_bufferSize")]).collect();
    for pass in ["Forward", "BackwardData", "BackwardFilter"] {
        names.push(format!("cudnnConvolution{pass}"));
        names.push(format!("cudnnGetConvolution{pass}WorkspaceSize"));
    }
    names.sort();
    names.dedup();
    let aliases = names
        .iter()
        .map(|name| format!("int {name}(void) __attribute__((weak, alias(\"stub\")));\n"));
    format!("static int stub(void) {{ return 0; }}\n{}", aliases.collect::<String>())
}

impl Release {
    /// Builds the mock, and installs it in a new directory under each of `names`.
    fn install(self, names: &[String]) -> TestDirectory {
        let Self { cuda: (major, minor), cudnn_minor, capability, status } = self;
        let directory = TestDirectory::new();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o", &directory.path("built")]);
        let definitions = format!(
            "-DMAJOR={major} -DMINOR={minor} -DCUDNN_MINOR={cudnn_minor} \
             -DCAPABILITY={capability} -DSTATUS={status}"
        );
        compiler
            .args(definitions.split(' '))
            .arg(directory.write("stub.c", generate_stub_functions()));
        run_command(compiler.arg(directory.write("own.c", include_str!("mock.c"))))
            .assert_success();
        names
            .iter()
            .for_each(|name| _ = fs::copy(directory.path("built"), directory.path(name)).unwrap());
        directory
    }

    fn driver(self) -> TestDirectory {
        self.install(&["libcuda.so.1".into(), "libcuda.so".into()])
    }

    fn toolkit(self) -> TestDirectory {
        let (major, minor) = self.cuda;
        let mut names =
            ["nvrtc", "cublas", "cublasLt"].map(|lib| format!("lib{lib}.so.{major}")).to_vec();
        names.extend(CUDNN_PARTS.map(|part| format!("libcudnn{part}.so.9")));
        names.push(format!("libnvrtc-builtins.so.{major}.{minor}"));
        names.extend([format!("libcusolver.so.{}", major - 1), "libnccl.so.2".into()]);
        self.install(&names)
    }
}

/// The command, in the directory of `driver` and with no other environment.
fn create_command(
    driver: &TestDirectory,
    loader_path: &str,
    toolkits: &[&TestDirectory],
) -> Command {
    let toolkits =
        std::env::join_paths(toolkits.iter().map(|directory| directory.0.path())).unwrap();
    let mut command = Command::new(BINARY);
    command.current_dir(driver.0.path()).env_clear().env("EINSMITH_CACHE_DIR", "cache");
    command.env("EINSMITH_LIBRARY_PATH", toolkits).env("LD_LIBRARY_PATH", loader_path);
    command
}

fn run_doctor(driver: &TestDirectory, loader_path: &str, toolkits: &[&TestDirectory]) -> Value {
    let mut command = create_command(driver, loader_path, toolkits);
    parse_json_lines(&run_command(command.args(["doctor", "--json"])).assert_success()).remove(0)
}

fn run_doctor_with_release(driver: Release, toolkits: &[&TestDirectory]) -> Value {
    let driver = driver.driver();
    run_doctor(&driver, &driver.path(""), toolkits)
}

fn find_library<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["libraries"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

fn get_directory(report: &Value, name: &str) -> Option<PathBuf> {
    Some(Path::new(find_library(report, name)["path"].as_str()?).parent()?.into())
}

/// Checks the reason, unless this machine has a real library that was selected instead.
#[track_caller]
fn assert_skipped(report: &Value, name: &str, words: &[&str]) {
    match get_directory(report, name) {
        Some(directory) => assert!(!directory.join("own.c").exists(), "{report}"),
        None => {
            let reason = find_library(report, name)["reason"].as_str().unwrap();
            assert!(words.iter().all(|word| reason.contains(word)), "{reason}");
        }
    }
}

#[test]
fn the_driver_decides_between_two_toolkits() {
    let (newer, older) = (CUDA_13.toolkit(), CUDA_12.toolkit());
    for (driver, expected) in [(CUDA_13, &newer), (CUDA_12, &older)] {
        let report = run_doctor_with_release(driver, &[&newer, &older]);
        assert_eq!(report["selected"], "cuda:0");
        for name in ["NVRTC", "cuBLAS", "NCCL", "cuDNN", "cuSOLVER"] {
            assert_eq!(
                get_directory(&report, name).as_deref(),
                Some(expected.0.path()),
                "{report}"
            );
        }
    }
    let report = run_doctor_with_release(CUDA_12, &[&newer]);
    assert_skipped(&report, "NVRTC", &["runs CUDA up to 12.4", "nvidia-cuda-nvrtc-cu12"]);
    assert_skipped(&report, "cuDNN", &["built for CUDA 13", "12.4", "nvidia-cudnn-cu12"]);
    assert_skipped(&report, "NCCL", &["built for CUDA 13", "12.4", "nvidia-nccl-cu12"]);
}

#[test]
fn an_optional_library_that_does_not_support_the_gpu_or_start_is_skipped() {
    let blackwell = Release { capability: 120, ..CUDA_12 };
    let report = run_doctor_with_release(blackwell, &[&blackwell.toolkit()]);
    assert_eq!(report["selected"], "cuda:0");
    assert_skipped(&report, "cuBLAS", &["12.4 has no kernels for sm_120"]);
    assert_skipped(&report, "NCCL", &["its CUDA 12.4 has no kernels for sm_120"]);
    assert_skipped(&report, "cuDNN", &["9.1 has no kernels for sm_120"]);
    assert_skipped(&report, "cuSOLVER", &["11.7.1 has no kernels for sm_120"]);

    let first = Release { cuda: (12, 8), cudnn_minor: 7, ..blackwell };
    let toolkit = first.toolkit();
    let report = run_doctor_with_release(first, &[&toolkit]);
    for name in ["cuBLAS", "NCCL", "cuDNN", "cuSOLVER"] {
        assert_eq!(get_directory(&report, name).as_deref(), Some(toolkit.0.path()), "{report}");
    }
    toolkit.write("libcudnn_engines_tensor_ir.so.9", "cut short");
    assert_skipped(&run_doctor_with_release(first, &[&toolkit]), "cuDNN", &["engines_tensor_ir"]);

    let volta = Release { capability: 70, cudnn_minor: 11, ..CUDA_12 };
    let report = run_doctor_with_release(volta, &[&Release { status: 1, ..volta }.toolkit()]);
    assert_eq!(report["selected"], "cuda:0");
    assert_skipped(&report, "cuDNN", &["9.11 has no kernels for sm_70", "cu12<9.11"]);
    assert_skipped(&report, "cuBLAS", &["does not start", "mock failure"]);
}

#[test]
fn a_driver_that_cannot_be_used_leaves_the_cpu_and_says_why() {
    let (old, stub) = (Release { cuda: (11, 8), ..CUDA_12 }, Release { status: 34, ..CUDA_12 });
    for (report, reason) in [
        (run_doctor_with_release(old, &[]), "it runs CUDA 11.8, and 12.0 is needed"),
        (run_doctor_with_release(stub, &[]), "it is the toolkit's stub"),
        (run_doctor(&CUDA_13.driver(), ":/absent", &[]), "only absolute directories"),
    ] {
        assert_eq!(report["selected"], "cpu");
        assert!(report["devices"][0]["reason"].as_str().unwrap().contains(reason), "{report}");
    }
}

#[test]
fn work_continues_after_a_library_has_failed_to_start_or_to_release() {
    let driver = CUDA_13.driver();
    for status in [0, 1] {
        let toolkit = Release { status, ..CUDA_13 }.toolkit();
        let on_gpu = |arguments: &str| {
            let mut command = create_command(&driver, &driver.path(""), &[&toolkit]);
            command.env("EINSMITH_DEVICE", "cuda").env("EINSMITH_POOL", "0");
            command.args(arguments.split(' '));
            command
        };
        let plan =
            run_command(&mut on_gpu("plan ij,jk 8192x8192 8192x8192 --dtype f64")).assert_success();
        assert_eq!(plan.contains("vendor GEMM"), status == 0, "{plan}");
        // The operand is released before the result is read.
        run_command(on_gpu("run ij->i").arg(get_data_directory().join("c_order_f32.npy")))
            .assert_success();
    }
}

/// Runs the command on mock GPUs, of which `devices` has an `i` or a `d` for each.
fn run_on_mock(devices: &str, arguments: &str) -> CommandOutput {
    let (driver, toolkit) = (CUDA_13.driver(), CUDA_13.toolkit());
    let header = "{'descr': '<c16', 'fortran_order': False, 'shape': (1024, 1024), }";
    let npy = [
        &b"\x93NUMPY\x01\x00\x76\x00"[..],
        format!("{header:117}\n").as_bytes(),
        &vec![0; 16 << 20],
    ]
    .concat();
    driver.write("c128.npy", npy);
    let mut command = create_command(&driver, &driver.path(""), &[&toolkit]);
    run_command(
        command.env("MOCK_DEVICES", devices).env("MOCK_TRACE", "1").args(arguments.split(' ')),
    )
}

#[test]
fn complex_gemm_excludes_the_3m_algorithm() {
    const COMPUTE_64F_PEDANTIC: u32 = 71;
    let CommandOutput { stderr, .. } = run_on_mock("d", "run ij,jk->ik c128.npy c128.npy");
    let expected = format!("3M allowed: 0\ncompute type {COMPUTE_64F_PEDANTIC}\n");
    assert!(stderr.contains(&expected), "{stderr}");
}

#[test]
fn discrete_gpu_is_preferred_and_its_context_does_not_stay_current() {
    let CommandOutput { stderr, .. } = run_on_mock("id", "run ij->i c128.npy");
    assert!(
        stderr.contains("launch in context 2") && stderr.contains("exit in context 0"),
        "{stderr}"
    );
    assert!(!stderr.contains("context 1") && !stderr.contains("exit in context 2"), "{stderr}");
}

#[test]
fn integrated_gpu_counts_the_page_cache_as_free_memory() {
    let plan = run_on_mock("i", "plan ij,jk,kl->il 512x512 512x512 512x512").assert_success();
    // The steps are not sliced, although the driver reports less than one matrix as free.
    assert_eq!(plan.matches("M 512, N 512, K 512").count(), 2, "{plan}");
    assert!(plan.contains("on cuda:0"), "{plan}");
}
