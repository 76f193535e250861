//! The real hiprtc on the mock HIP.

use einsmith::DType;
use einsmith_emulator::{Sample, generate_samples};
use einsmith_gpu::Driver;
use einsmith_kernels::Target;
use rayon::prelude::*;

use crate::driver;

/// Whether a code object's kernel keeps registers or arrays in scratch memory.
///
/// Its metadata is MessagePack, where a key's value follows it and zero is the byte 0.
fn uses_scratch(code: &[u8]) -> bool {
    let key = b".private_segment_fixed_size";
    let matched = code.windows(key.len() + 1).find(|window| window.starts_with(key));
    matched.expect("a code object has metadata")[key.len()] != 0
}

/// Schedules are chosen for as many multiprocessors as a real GPU has.
fn check(architecture: &str, multiprocessors: usize, dtypes: &[DType]) {
    let gpu = driver(architecture);
    let target = Target { multiprocessors, ..gpu.target().clone() };
    let samples: Vec<_> =
        dtypes.par_iter().flat_map(|&dtype| generate_samples(dtype, &target)).collect();
    let find_error = |Sample { name, source, is_default }: &Sample| match gpu.compile(source) {
        Ok(code) => (*is_default && uses_scratch(&code)).then(|| format!("{name} spills")),
        Err(error) => Some(format!("{name}: {error}")),
    };
    let errors: Vec<_> = samples.par_iter().filter_map(find_error).collect();
    assert!(errors.is_empty(), "{}", errors.join("\n"));
    println!("{} kernels compile for {architecture}", samples.len());
}

#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn kernels_compile_for_gfx90a() {
    check("gfx90a", 104, &DType::ALL);
}

#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn kernels_compile_for_gfx942() {
    // The other types have no MMA atom, so gfx90a and gfx1100 cover their source.
    check("gfx942", 304, &[DType::F16, DType::Bf16, DType::F64, DType::C128]);
}

#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn kernels_compile_for_gfx1100() {
    check("gfx1100", 48, &[DType::F16, DType::Bf16, DType::F32, DType::C64, DType::I32]);
}

/// Whether a gfx90a code object has the VOP3P instruction with this `opcode`.
fn has_instruction(code: &[u8], opcode: u16) -> bool {
    code.as_chunks::<4>().0.iter().any(|word| word[2..] == (0xd380 | opcode).to_le_bytes())
}

#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn gfx90a_kernels_avoid_the_instructions_that_flush_subnormals() {
    const DOT2_F16: u16 = 0x23;
    const MFMA_F32: u16 = 0x45;
    const MFMA_F16: u16 = 0x4d;
    const MFMA_BF16: u16 = 0x67;
    let gpu = driver("gfx90a");
    for dtype in [DType::F16, DType::Bf16] {
        let mut samples = generate_samples(dtype, gpu.target());
        samples.retain(|sample| sample.is_default);
        let binaries: Vec<_> =
            samples.par_iter().map(|s| gpu.compile(&s.source).unwrap()).collect();
        let is_used = |opcode| binaries.iter().any(|code| has_instruction(code, opcode));
        assert_eq!(
            [MFMA_F32, MFMA_F16, MFMA_BF16, DOT2_F16].map(is_used),
            [true, false, false, false]
        );
    }
}

/// It lacks the matrix instructions of gfx11, which would crash the compiler.
#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn kernels_compile_for_gfx1201() {
    check("gfx1201", 32, &[DType::Bf16]);
}

#[test]
#[ignore = "needs the real hiprtc and the mock HIP"]
fn scratch_is_seen_and_an_error_comes_with_the_log() {
    let gpu = driver("gfx90a");
    let source = r#"extern "C" __global__ void contract(int* p) {
        volatile int local[99];
        local[p[0]] = 1, p[1] = local[p[2]];
    }"#;
    assert!(uses_scratch(&gpu.compile(source).unwrap()));
    assert!(gpu.compile("int x = unheard_of;").unwrap_err().to_string().contains("unheard_of"));
}
