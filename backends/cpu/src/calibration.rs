//! The cost models under trial weights, for `bench/fit_costs.py`. It is not part of the stable API.

use std::any::Any;
use std::sync::Arc;

use einsmith_core::backend::Step;
use einsmith_ir::DType;

use crate::Cpu;
use crate::compiled_op::CpuOp;
use crate::schedule::heuristic::CYCLES_PER_SECOND;
use crate::simd::Kernels;
use crate::weights::XEON_WEIGHTS;
pub use crate::weights::{HeuristicWeights, Weights};

/// The name and the contents of the table that this processor uses.
pub fn get_weights() -> (&'static str, &'static Weights) {
    let weights = Cpu::default().kernel_set.get(DType::F32).weights;
    (if *weights == XEON_WEIGHTS { "XEON_WEIGHTS" } else { "WEIGHTS" }, weights)
}

/// A backend for this processor that uses `weights`.
pub fn create_backend(weights: &'static Weights) -> Cpu {
    let cpu = Cpu::default();
    for dtype in DType::ALL {
        let kernels = Kernels { weights, ..Kernels::new(cpu.kernel_set.level, dtype) };
        cpu.kernel_set.kernels[dtype as usize].get_or_init(|| Arc::new(kernels));
    }
    cpu
}

/// The duration on one core that `cpu` estimates for the schedule of `step`, which any [`Cpu`] may
/// have selected. Returns `None` unless `step` is one contraction.
pub fn reestimate_seconds(cpu: &Cpu, (instruction, compiled): &Step) -> Option<f64> {
    let schedule = (&**compiled as &dyn Any).downcast_ref::<CpuOp>()?.get_schedule()?;
    let kernels = cpu.kernel_set.get(instruction.op.as_fused()?.match_contraction()?.dtype);
    Some(schedule.reestimate_cycles(kernels)? / CYCLES_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use einsmith_core::internal::{DeviceInternals, PlanInternals};
    use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
    use einsmith_core::{Device, Network, PlanOptions};

    use super::*;

    #[test]
    fn reestimate_equals_the_estimate_of_each_forced_schedule() {
        let (device, cpu) = (Device::new(Cpu::default()), create_backend(get_weights().1));
        let cases: [(&str, &[&[usize]]); 3] = [
            ("mk,nk->mn", &[&[300, 500], &[200, 500]]),
            ("bk,bk->b", &[&[7, 90_000], &[7, 90_000]]),
            ("abc->cba", &[&[96, 50, 128]]),
        ];
        for (notation, shapes) in cases {
            let network = Network::parse(notation, shapes).unwrap();
            let create_plan = |index| {
                network.plan::<f32>(&device, PlanOptions::default().force_schedule(index)).unwrap()
            };
            for index in 0..create_plan(0).schedules() {
                let step = &create_plan(index).list_steps().unwrap()[0];
                let expected = Some(step.1.estimated_seconds());
                assert_eq!(
                    reestimate_seconds(&cpu, step),
                    expected,
                    "{notation}, schedule {index}"
                );
            }
        }
    }
}
