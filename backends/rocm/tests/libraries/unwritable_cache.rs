//! The real MIOpen, with its databases in a directory that cannot be made.

use einsmith::DType;
use einsmith_gpu::Driver;
use einsmith_ir::convolution::Pass;

use crate::driver;
use crate::real_miopen::convolution;

#[test]
#[ignore = "needs the real MIOpen and the mock HIP"]
fn miopen_offers_nothing_and_so_leaves_the_work_to_generated_kernels() {
    let pointwise = convolution(DType::F32, Pass::Forward, 1);
    assert_eq!(driver("gfx90a").dnn().unwrap().list_algorithms(&pointwise), []);
}
