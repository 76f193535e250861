//! The emulator runs correct kernels, and detects each kind of incorrect one.

#![cfg(target_os = "linux")]

use einsmith_core::{DType, Result, Scalar};
use einsmith_emulator::Emulator;
use einsmith_gpu::{Blas, Driver, Gemm, Matrix, Transform};
use einsmith_kernels::{Geometry, Target};

const THREADS: usize = 128;

/// Runs `body` on two blocks, with `x[i] = i` and 512 bytes of shared memory `s`. Returns `y`.
fn run_kernel(warp_size: usize, body: &str) -> Result<Vec<f32>> {
    let gpu = Emulator::new(Target { warp_size, ..Target::H100 });
    let source = format!(
        r#"struct alignas(16) Four {{ float v[4]; }};
        struct alignas(16) Arguments {{ const float* x; float* y; }};
        extern "C" __global__ void __launch_bounds__(128, 1) contract(const Arguments p) {{
            const int t = threadIdx.x;
            const float* x = p.x + blockIdx.x * 128;
            float *y = p.y + blockIdx.x * 128, *s = (float*)shared_memory();
            {body}
        }}"#
    );
    let mut values: Vec<f32> = (0..2 * THREADS).map(|i| i as f32).collect();
    let buffers = [gpu.allocate(8 * THREADS)?, gpu.allocate(8 * THREADS)?];
    let geometry = Geometry { grid: [2, 1], threads: THREADS as u32, shared_bytes: 512 };
    // SAFETY: the emulator checks every access.
    unsafe {
        let function = gpu.load(&gpu.compile(&source)?, 512)?;
        gpu.upload(bytemuck::cast_slice(&values), buffers[0])?;
        gpu.launch(&function, geometry, bytemuck::bytes_of(&buffers))?;
        gpu.download(buffers[1], bytemuck::cast_slice_mut(&mut values))?;
    }
    Ok(values)
}

fn generate_expected(value: impl Fn(usize) -> usize) -> Result<Vec<f32>> {
    Ok((0..2 * THREADS).map(|i| value(i) as f32).collect())
}

fn has_nan(body: &str) -> bool {
    run_kernel(32, body).unwrap().iter().any(|value| value.is_nan())
}

#[test]
fn shuffles_span_one_warp() {
    for warp_size in [32, 64] {
        let sum = format!(
            "unsigned v = x[t];
            for (int mask = 1; mask < {warp_size}; mask *= 2) v += shuffle_xor(v, mask);
            y[t] = v;"
        );
        assert_eq!(
            run_kernel(warp_size, &sum),
            generate_expected(|i| (0..warp_size).map(|j| i / warp_size * warp_size + j).sum())
        );
    }
}

#[test]
fn gathers_of_both_sizes_interleave() {
    let body = "const float* all = gather_from(128, x[t]);
        const float* warp = gather_from(32, all[127 - t]);
        y[t] = gather_from(128, warp[t % 32 ^ 1])[t ^ 64];";
    assert_eq!(run_kernel(32, body), generate_expected(|i| i ^ 127 ^ 1 ^ 64));
}

#[test]
fn barriers_vote_and_skip_exited_threads() {
    let body = "y[t] = 0;
        if (t >= 100) return;
        int votes = 0;
        for (int i = 0; i < 6; i++) votes = 2 * votes + __syncthreads_or(i % 3 == 0 && t == 9 * i);
        y[t] = votes;";
    assert_eq!(
        run_kernel(32, body),
        generate_expected(|i| if i % THREADS < 100 { 0b100100 } else { 0 })
    );
}

#[test]
fn a_missing_barrier_is_detected() {
    let reverse = |first: &str, second: &str| {
        format!("s[t] = x[t]; {first} y[t] = s[127 - t]; {second} s[t] = __uint_as_float(~0u);")
    };
    assert_eq!(
        run_kernel(32, &reverse("__syncthreads();", "__syncthreads();")),
        generate_expected(|i| i ^ 127)
    );
    assert!(has_nan(&reverse("", "__syncthreads();")));
    assert!(has_nan(&reverse("__syncthreads();", "")));
    assert!(has_nan(&reverse("shuffle_xor(0, 1);", "__syncthreads();")));
}

#[test]
fn asynchronous_copies_complete_at_their_wait() {
    let copy = |wait: &str| {
        format!(
            "s[t] = 1; copy_async<4>(s + t, x + t, t % 2); commit_copies(); commit_copies();
            {wait} y[t] = s[t];"
        )
    };
    assert_eq!(run_kernel(32, &copy("wait_copies<1>();")), generate_expected(|i| i % 2 * i));
    assert!(has_nan(&copy("wait_copies<2>();")));
}

#[test]
fn f16_and_bf16_round_to_even() {
    let body = "y[t] = f16_to_float(float_to_f16(2049 + 2 * (t % 2)))
        + __uint_as_float(float_to_bf16(257 + 2 * (t % 2)) << 16);";
    assert_eq!(run_kernel(32, body), generate_expected(|i| [2048 + 256, 2052 + 260][i % 2]));
}

#[test]
fn fault_messages_describe_the_access() {
    let faults = [
        ("y[t] = x[t + 1];", "thread 127 reads 4 bytes at offset 1024 of a buffer of 1024"),
        ("y[t - 1] = 0;", "thread 0 writes 4 bytes at offset -4 of a buffer of 1024"),
        ("s[t + 1] = 0;", "writes 4 bytes at offset 512 of a shared memory of 512"),
        ("*(Four*)y = ((const Four*)x)[32];", "reads 16 bytes at offset 1024"),
        ("*(float*)0 = 1;", "which is in no buffer"),
        ("*(Four*)y = *(const Four*)(x + 2);", "misaligned access on line 7"),
        ("*(Four*)(s + 1) = Four{};", "misaligned access on line 7"),
        ("copy_async<16>(s, x + 2, true);", "misaligned asynchronous copy"),
        ("copy_async<16>(s + 128, x, false);", "copies 16 bytes to offset 512"),
        ("copy_async<16>(s, x + 128, true);", "reads 16 bytes at offset 1024"),
        ("if (t == 3) __syncthreads(); else shuffle_xor(0, 1);", "deadlock"),
        ("shuffle_xor(0, 32);", "outside its warp"),
        ("y[t] = 0; wait_for_previous_grid();", "before it waits"),
        ("undeclared();", "kernel:7:"),
    ];
    for (body, expected) in faults {
        let message = run_kernel(32, body).expect_err(body).to_string();
        assert!(message.contains(expected), "{body}: {message}");
    }
}

#[test]
fn gemm_transposes_and_checks_its_strides() {
    let gpu = Emulator::new(Target::H100);
    let addresses = [16; 3].map(|bytes| gpu.allocate(bytes).unwrap());
    let product = |leading| {
        let matrix = |transform| Matrix { transform, leading, batch_stride: 0 };
        let matrices = [Transform::Transpose, Transform::None, Transform::None].map(matrix);
        let gemm = Gemm {
            dtype: DType::F32,
            m: 2,
            n: 2,
            k: 2,
            batch: 1,
            matrices,
            allows_tf32: false,
            is_new: false,
        };
        let mut c = [0f32; 4];
        // SAFETY: the emulator checks every access.
        unsafe {
            gpu.upload(bytemuck::bytes_of(&[1f32, 2., 3., 4.]), addresses[0])?;
            gpu.upload(bytemuck::bytes_of(&[5f32, 6., 7., 8.]), addresses[1])?;
            gpu.gemm(&gemm, None, addresses, Scalar::new(2f32), Scalar::ZERO)?;
            gpu.download(addresses[2], bytemuck::bytes_of_mut(&mut c))?;
        }
        Result::<_>::Ok(c)
    };
    assert_eq!(product(2), Ok([34., 78., 46., 106.]));
    assert!(product(1).unwrap_err().to_string().contains("a stride of A is too small"));
    assert!(product(3).unwrap_err().to_string().contains("A accesses 20 bytes"));
}
