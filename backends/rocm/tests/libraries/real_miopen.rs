//! The real MIOpen on the mock HIP. It checks arguments and picks kernels, which are not run.

use einsmith::{Convolution, DType, PlanOptions};
use einsmith_gpu::{DenseConvolution, Driver};
use einsmith_ir::convolution::Pass;
use itertools::iproduct;

use crate::{device, driver, take_launches};

pub fn convolution(dtype: DType, pass: Pass, kernel: i32) -> DenseConvolution {
    let shapes = [[4, 96, 14, 10], [64, 96, kernel, kernel], [4, 64, 14, 10]].map(|s| s[..].into());
    let [stride, padding, dilation] = [1, kernel / 2, 1].map(|value| [value; 2][..].into());
    let (channels_last, groups, allows_tf32) = (false, 1, false);
    DenseConvolution {
        dtype,
        pass,
        channels_last,
        shapes,
        stride,
        padding,
        dilation,
        groups,
        allows_tf32,
    }
}

/// Debian's build compiles with a clang at a fixed path, so only its pointwise solutions can run
/// here.
#[test]
#[ignore = "needs the real MIOpen and the mock HIP"]
fn pointwise_passes_in_each_type_reach_a_kernel() {
    let gpu = driver("gfx908");
    let dnn = gpu.dnn().unwrap();
    let passes = [Pass::Forward, Pass::InputGradient];
    for ((dtype, types), pass) in
        iproduct!([(DType::F16, "_HHS"), (DType::Bf16, "_BBS"), (DType::F32, "_S")], passes)
    {
        let dense = convolution(dtype, pass, 1);
        let algorithms = dnn.list_algorithms(&dense);
        println!("{dtype} {pass:?}: {algorithms:?}");
        // SAFETY: the mock runs none of the library's kernels.
        unsafe { dnn.convolve(&dense, algorithms[0], [1 << 32, 2 << 32, 3 << 32], 4 << 32) }
            .unwrap();
        let kernels = take_launches();
        assert!(kernels.contains("Cijk_") && kernels.contains(types), "{dense:?} ran {kernels}");
    }
}

#[test]
#[ignore = "needs the real MIOpen and the mock HIP"]
fn what_it_cannot_do_well_runs_on_generated_kernels() {
    let gpu = driver("gfx908");
    for (dtype, pass, kernel) in [
        (DType::F32, Pass::Forward, 3),
        (DType::F64, Pass::Forward, 1),
        (DType::F16, Pass::WeightGradient, 1),
    ] {
        assert_eq!(gpu.dnn().unwrap().list_algorithms(&convolution(dtype, pass, kernel)), []);
    }
    assert!(driver("gfx942").dnn().is_none(), "it has no Tensile library");

    let device = device("gfx90a").unwrap();
    let [x, w] = [[1, 2, 3, 3]; 2].map(|shape| device.full(shape, 1f32).unwrap());
    let plan =
        Convolution::new().padding([1]).forward(&x, &w).plan(PlanOptions::default()).unwrap();
    let expected = [8.0, 12.0, 8.0, 12.0, 18.0, 12.0, 8.0, 12.0, 8.0];
    assert_eq!(plan.run([&x, &w]).unwrap().to_vec().unwrap(), expected);
}
