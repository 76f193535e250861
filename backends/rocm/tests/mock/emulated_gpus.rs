//! The emulator behind the C interface of emulated_gpus.h, for the mock ROCm libraries.
//!
//! Each function takes only pointers that are valid for what the header says of them.

#![cfg(target_os = "linux")]
#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use einsmith_core::backend::Address;
use einsmith_core::{DType, Result, Scalar};
use einsmith_emulator::{Emulator, Function};
use einsmith_gpu::{Blas, DenseConvolution, Dnn, Driver, Gemm, Transform};
use einsmith_ir::convolution::Pass;
use einsmith_kernels::{Architecture, Geometry, Target};

#[repr(C)]
struct Matrix {
    address: Address,
    transposed: i32,
    conjugated: i32,
    leading: i32,
    batch_stride: i64,
}

#[repr(C)]
struct Convolution {
    pass: i32,
    rank: i32,
    groups: i32,
    addresses: [Address; 3],
    workspace: Address,
    shapes: [[i32; 5]; 3],
    strides: [[i32; 5]; 3],
    stride: [i32; 3],
    padding: [i32; 3],
    dilation: [i32; 3],
}

fn report<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| eprintln!("mock HIP: {error}")).ok()
}

#[unsafe(no_mangle)]
extern "C" fn emulator_new(
    architecture: u32,
    warp_size: usize,
    multiprocessors: usize,
    shared_bytes: usize,
) -> Box<Emulator> {
    let architecture = Architecture::Amd(architecture);
    Box::new(Emulator::new(Target {
        architecture,
        warp_size,
        multiprocessors,
        shared_bytes,
        ..Target::H100
    }))
}

#[unsafe(no_mangle)]
extern "C" fn emulator_allocate(gpu: &Emulator, bytes: usize) -> Address {
    report(gpu.allocate(bytes)).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn emulator_free_bytes(gpu: &Emulator) -> usize {
    report(gpu.free_bytes()).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_free(gpu: &Emulator, address: Address) {
    gpu.free(address);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_upload(
    gpu: &Emulator,
    to: Address,
    from: *const u8,
    n: usize,
) -> bool {
    report(gpu.upload(slice::from_raw_parts(from, n), to)).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_download(
    gpu: &Emulator,
    to: *mut u8,
    from: Address,
    n: usize,
) -> bool {
    report(gpu.download(from, std::ptr::slice_from_raw_parts_mut(to, n))).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_compile(
    source: *const c_char,
    sink: unsafe extern "C" fn(*mut c_void, *const u8, usize),
    context: *mut c_void,
) -> bool {
    // The emulator's binaries suit every target.
    let result = Emulator::new(Target::H100).compile(&CStr::from_ptr(source).to_string_lossy());
    let compiled = result.is_ok();
    let bytes = result.unwrap_or_else(|error| error.to_string().into());
    sink(context, bytes.as_ptr(), bytes.len());
    compiled
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_load(
    gpu: &Emulator,
    binary: *const u8,
    bytes: usize,
) -> Option<Box<Function>> {
    report(gpu.load(slice::from_raw_parts(binary, bytes), gpu.target().shared_bytes)).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn emulator_argument_bytes(function: &Function) -> usize {
    function.argument_bytes
}

#[unsafe(no_mangle)]
extern "C" fn emulator_unload(_: Option<Box<Function>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_launch(
    gpu: &Emulator,
    function: &Function,
    x: u32,
    y: u32,
    threads: u32,
    shared_bytes: u32,
    arguments: *const u8,
) -> bool {
    let geometry = Geometry { grid: [x, y], threads, shared_bytes };
    let arguments = slice::from_raw_parts(arguments, function.argument_bytes);
    report(gpu.launch(function, geometry, arguments)).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_gemm(
    gpu: &Emulator,
    dtype: *const c_char,
    m: i32,
    n: i32,
    k: i32,
    batch: i32,
    matrices: &[Matrix; 3],
    alpha: *const u8,
    beta: *const u8,
) -> bool {
    let dtype: DType = CStr::from_ptr(dtype).to_string_lossy().parse().expect("a type's name");
    let [alpha, beta] = [alpha, beta].map(|value| {
        let mut scalar = Scalar::ZERO;
        value.copy_to(scalar.0.as_mut_ptr(), dtype.accumulator().bytes());
        scalar
    });
    let addresses = matrices.each_ref().map(|matrix| matrix.address);
    let matrices = matrices.each_ref().map(|matrix| einsmith_gpu::Matrix {
        transform: match (matrix.transposed, matrix.conjugated) {
            (0, _) => Transform::None,
            (_, 0) => Transform::Transpose,
            _ => Transform::Adjoint,
        },
        leading: matrix.leading,
        batch_stride: matrix.batch_stride,
    });
    let gemm = Gemm { dtype, m, n, k, batch, matrices, allows_tf32: false, is_new: false };
    report(gpu.gemm(&gemm, None, addresses, alpha, beta)).is_some()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn emulator_convolve(
    gpu: &Emulator,
    dtype: *const c_char,
    call: &Convolution,
) -> bool {
    let rank = call.rank as usize;
    let with_layout = |channels_last| DenseConvolution {
        dtype: CStr::from_ptr(dtype).to_string_lossy().parse().expect("a type's name"),
        pass: [Pass::Forward, Pass::InputGradient, Pass::WeightGradient][call.pass as usize],
        channels_last,
        shapes: call.shapes.map(|shape| shape[..rank].into()),
        stride: call.stride[..rank - 2].into(),
        padding: call.padding[..rank - 2].into(),
        dilation: call.dilation[..rank - 2].into(),
        groups: call.groups,
        allows_tf32: false,
    };
    let has_layout =
        |dense: &DenseConvolution| (0..3).all(|i| dense.strides(i)[..] == call.strides[i][..rank]);
    [false, true].map(with_layout).into_iter().find(has_layout).is_some_and(|dense| {
        report(gpu.convolve(&dense, gpu.list_algorithms(&dense)[0], call.addresses, call.workspace))
            .is_some()
    })
}
