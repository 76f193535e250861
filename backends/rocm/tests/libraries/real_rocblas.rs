//! The real rocBLAS on the mock HIP. It checks arguments and picks kernels, which are not run.

use einsmith::{DType, Element};
use einsmith_core::testing::DeviceTesting;
use einsmith_core::{Scalar, with_element};
use einsmith_gpu::{Driver, Gemm, Matrix, Solution, Transform};
use einsmith_rocm::Rocm;
use itertools::{Itertools, iproduct};

use crate::{device, driver, take_launches};

/// Makes one call, and returns the names of the kernels that rocBLAS launched.
fn run_gemm(gpu: &Rocm, gemm: &Gemm, solution: Option<Solution>, beta: f64) -> String {
    let [alpha, beta] = [1.0, beta].map(|value| {
        with_element!(gemm.dtype.accumulator(), T => Scalar::new(T::from_complex(value.into())))
    });
    // SAFETY: the mock runs none of rocBLAS's kernels.
    unsafe {
        let result =
            gpu.blas().unwrap().gemm(gemm, solution, [1 << 32, 2 << 32, 3 << 32], alpha, beta);
        result.unwrap_or_else(|error| panic!("{gemm:?} on {solution:?}: {error}"));
    }
    take_launches()
}

/// A product whose A is shared by its batch, and whose matrices are all padded.
fn gemm(dtype: DType, [a, b]: [Transform; 2], batch: i32) -> Gemm {
    let matrix = |transform, batch_stride| Matrix { transform, leading: 520, batch_stride };
    let matrices = [matrix(a, 0), matrix(b, 520 * 512), matrix(Transform::None, 520 * 384)];
    Gemm { dtype, m: 256, n: 384, k: 512, batch, matrices, allows_tf32: false, is_new: false }
}

fn list_float_types() -> impl Iterator<Item = DType> + Clone {
    DType::ALL.into_iter().filter(|dtype| !dtype.is_integer())
}

#[test]
#[ignore = "needs the real rocBLAS and the mock HIP"]
fn each_kind_of_call_reaches_a_tensile_kernel() {
    let gpu = driver("gfx90a");
    let transforms = [Transform::None, Transform::Transpose, Transform::Adjoint];
    for (dtype, a, b, batch, beta) in
        iproduct!(list_float_types(), transforms, transforms, [1, 3, 70_000], [0.0, 0.5])
    {
        // Tensile names a kernel by its indices, with a C for a conjugate, then by its types.
        let indices = |transform, direct: &str, transposed: &str| match transform {
            Transform::None => direct.to_string(),
            Transform::Adjoint if dtype.is_complex() => format!("{transposed}C"),
            _ => transposed.to_string(),
        };
        let types = ["HHS", "BBS", "S", "D", "C", "Z"][dtype as usize];
        let expected =
            format!("Cijk_{}_{}_{types}", indices(a, "Ailk", "Alik"), indices(b, "Bljk", "Bjlk"));
        let gemm = gemm(dtype, [a, b], batch);
        let kernels = run_gemm(&gpu, &gemm, None, beta);
        assert!(kernels.contains(&expected), "{gemm:?} ran {kernels}, not {expected}");
    }
}

#[test]
#[ignore = "needs the real rocBLAS and the mock HIP"]
fn each_listed_solution_runs_by_its_index() {
    let gpu = driver("gfx90a");
    for dtype in list_float_types() {
        let gemm = gemm(dtype, [Transform::Transpose, Transform::None], 2);
        let solutions = gpu.blas().unwrap().list_solutions(&gemm);
        for beta in [0.0, 1.0] {
            let kernels = solutions.iter().map(|&index| run_gemm(&gpu, &gemm, Some(index), beta));
            let distinct = kernels.unique().count();
            println!("{dtype}, beta {beta}: {} solutions, {distinct} kernels", solutions.len());
            assert!(distinct > 1);
        }
    }
}

#[test]
#[ignore = "needs a real rocBLAS that lacks gfx942, and the mock HIP"]
fn a_gpu_with_no_tensile_library_uses_generated_kernels() {
    let tensile =
        einsmith::internal::libraries().into_iter().filter(|library| library.name == "Tensile");
    let [present, absent] = tensile.map(|library| library.outcome).collect_array().unwrap();
    assert!(present.unwrap().path.ends_with("TensileLibrary_lazy_gfx90a.dat"));
    assert!(absent.unwrap_err().contains("has no library for gfx942"));

    let device = device("gfx942").unwrap();
    assert!(!device.kernel_families(DType::F32).contains(&"vendor GEMM"));
    crate::check_product(&device).unwrap();
}
