//! Elementwise expressions of contractions, which are fused into the contraction's kernels.

use einsmith_core::backend::KernelInfo;
use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
use einsmith_core::{Device, Element, PlanOptions, Tensor, einsum};
use ndarray::ArrayD;

use crate::reference::{element, exact};
use crate::report::CheckResult;
use crate::tolerance::{Tolerance, compare_arrays};

/// A name, a contraction and its operands' shapes.
pub struct Case(pub &'static str, &'static str, &'static [&'static [usize]]);

pub const CASES: [Case; 4] = [
    Case("epilogue_gemm", "mk,kn->mn", &[&[136, 72], &[72, 144]]),
    Case("epilogue_long_sums", "mk,kn->mn", &[&[3, 4000], &[4000, 24]]),
    Case("epilogue_transpose", "abc->cba", &[&[40, 3, 50]]),
    Case("epilogue_fused", "ni,ij,jk->nk", &[&[3000, 6], &[6, 5], &[5, 4]]),
];

/// Whether an epilogue can be fused into `kernel`. It cannot into a library call.
fn supports_epilogue(kernel: &KernelInfo) -> bool {
    !kernel.family.starts_with("vendor")
}

/// On one schedule of each kernel family, checks that the epilogue is fused, and that the result
/// equals that of the two separate ops.
pub fn check<T: Element>(device: &Device, case: &Case, rng: &mut fastrand::Rng) -> CheckResult {
    let mut generate = |shape: &[usize]| {
        let value = || element::<T>(exact(rng.i64(-2..=2), rng.i64(-2..=2)));
        device.tensor(&ArrayD::from_shape_simple_fn(shape, value))
    };
    let operands: Vec<Tensor<T>> =
        case.2.iter().map(|shape| generate(shape)).collect::<Result<_, _>>()?;
    let product = einsum(case.1, &operands).eval()?;
    let (bias, other) = (generate(&product.shape()[1..])?, generate(product.shape())?.conj());
    let expected = ((&product + &bias) * 3 - &other).eval()?.to_ndarray()?;

    // The epilogue triples the error of the product, including that of its rounding.
    let max_product = product.to_vec()?.iter().map(|x| x.to_complex().norm()).fold(0.0, f64::max);
    let mut tolerance = Tolerance::for_sums(device, T::DTYPE, 12.0 * operands[0].len() as f64);
    tolerance.absolute += 3.0 * tolerance.relative * max_product;

    let (mut seen, mut index, mut count) = (Vec::new(), 0, 1);
    while index < count {
        let plan = einsum(case.1, &operands).plan(PlanOptions::default().force_schedule(index))?;
        let families: Vec<_> = plan.kernels().iter().map(|kernel| kernel.family).collect();
        (index, count) = (index + 1, plan.schedules());
        if seen.contains(&families) {
            continue;
        }
        let build_expression = || (plan.bind(&operands) + &bias) * 3 - &other;
        // An epilogue that is not fused is a step of its own.
        let (product_kernels, kernels) = (plan.kernels(), build_expression().kernels()?);
        let get_last_step = |kernels: &[KernelInfo]| kernels.last().map(|kernel| kernel.step);
        let mut last_step_kernels = product_kernels
            .iter()
            .filter(|kernel| Some(kernel.step) == get_last_step(&product_kernels));
        if last_step_kernels.all(supports_epilogue)
            && get_last_step(&kernels) != get_last_step(&product_kernels)
        {
            let actual: Vec<_> = kernels.iter().map(|kernel| kernel.family).collect();
            return Err(format!(
                "the epilogue is not fused into {families:?}: the kernels are {actual:?}"
            )
            .into());
        }
        // A GPU replays the later runs as a graph.
        for _ in 0..7 {
            let actual = build_expression().eval()?.to_ndarray()?;
            compare_arrays(&actual, &expected, tolerance)
                .map_err(|error| format!("{error}\nkernels {families:?}"))?;
            device.finish_compiling();
        }
        seen.push(families);
    }
    Ok(())
}
