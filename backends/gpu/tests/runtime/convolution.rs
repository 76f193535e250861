//! The algorithms of a convolution.

use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
use einsmith_core::{Convolution, Plan, PlanOptions, Result};
use einsmith_emulator::Emulator;
use einsmith_kernels::{Architecture, Target};

use crate::{assert_matches_cpu, create_mock_device, device, emulator, operands};

#[test]
fn the_tuner_times_each_decomposition_and_each_library_algorithm() {
    const DECOMPOSITION_COUNT: usize = 3;
    const LIBRARY_ALGORITHM_COUNT: usize = 2;
    // On one multiprocessor with slow f64, the cost model excludes no candidate of a small op.
    let architecture = Architecture::Cuda(89);
    let target = Target { architecture, multiprocessors: 1, ..Target::H100 };
    let device = create_device(Emulator::new(target), None);
    let network = Convolution::new().padding([1]).network(&[1, 16, 256], &[16, 16, 3]).unwrap();
    let mut plan: Plan<f64> = network.plan(&device, PlanOptions::default()).unwrap();
    let mut reports = Vec::new();
    plan.tune(|tuned| reports.push(tuned.clone())).unwrap();
    let [tuned] = &reports[..] else { panic!("one step, but {reports:?}") };
    assert_eq!(tuned.step, "f64 convolution of 1 × 16 × 256 with 16 × 16 × 3");
    assert!(tuned.rejected.is_empty(), "{tuned}");
    assert_eq!(tuned.timed, DECOMPOSITION_COUNT + LIBRARY_ALGORITHM_COUNT, "{tuned}");
    for seed in 0..4 {
        assert_matches_cpu(
            &plan.run(&generate_operands(&device, &network, seed)).unwrap(),
            &network,
            seed,
        );
    }
}

#[test]
fn no_algorithm_materialises_im2col() {
    let (device, _) = create_mock_device();
    let (input, weights) = ([4, 64, 28, 28], [512, 64, 5, 5]);
    let network = Convolution::new().padding([2]).network(&input, &weights).unwrap();
    let plan = |options| network.plan::<f32>(&device, options).unwrap();
    for schedule in 0..plan(PlanOptions::default()).schedules() {
        let plan = plan(PlanOptions::default().force_schedule(schedule));
        let unfolded = 4 * 64 * 28 * 28 * 25 * size_of::<f32>();
        let result = 4 * 512 * 28 * 28 * size_of::<f32>();
        assert!(plan.peak_bytes() - result < unfolded, "{plan}");
    }
}

#[test]
fn an_epilogue_fuses_into_a_padded_convolution() -> Result<()> {
    let device = create_device(create_emulator(), None);
    let x = device.tensor_from_slice([1, 1, 4], &[1f32, 2.0, 3.0, 4.0])?;
    let w = device.tensor_from_slice([2, 1, 2], &[1.0, 10.0, -1.0, 0.0])?;
    let (bias, settings) =
        (device.tensor_from_slice([2, 1], &[100.0, 2.0])?, Convolution::new().padding([1]));
    let layer = || (settings.forward(&x, &w) + &bias).relu();
    let unfused_count = layer().kernels()?.len();
    for _ in 0..10 {
        assert_eq!(
            layer().eval()?.to_vec()?,
            [110.0, 121.0, 132.0, 143.0, 104.0, 2.0, 1.0, 0.0, 0.0, 0.0]
        );
        device.finish_compiling();
    }
    assert_eq!(layer().kernels()?.len(), unfused_count - 1);
    Ok(())
}
