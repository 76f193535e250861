//! Autotuning.

use einsmith_core::{Network, Plan, PlanOptions, einsum};

use crate::{assert_matches_cpu, cpu, create_mock_device, device, emulator, operands, plan};

#[test]
fn the_tuned_algorithm_is_correct_and_cached_for_eval_and_later_processes() {
    let directory = tempfile::tempdir().unwrap();
    let network = Network::parse("ij,kj->ik", [[6, 10], [4, 10]]).unwrap();
    let first = create_device(create_emulator(), Some(directory.path()));
    let mut plan: Plan<f64> = network.plan(&first, PlanOptions::default()).unwrap();
    let inputs = generate_operands(&first, &network, 1);
    einsum("ij,kj->ik", &inputs).eval().unwrap();

    let mut reports = Vec::new();
    plan.tune(|tuned| reports.push(tuned.clone())).unwrap();
    let [tuned] = &reports[..] else { panic!("one step, but {reports:?}") };
    assert!(
        (tuned.done, tuned.total, tuned.rejected.len()) == (1, 1, 0) && tuned.timed > 1,
        "{tuned}"
    );
    assert!(tuned.seconds_after <= tuned.seconds_before.unwrap());
    assert_matches_cpu(&plan.run(&inputs).unwrap(), &network, 1);

    assert_eq!(einsum("ij,kj->ik", &inputs).kernels().unwrap(), plan.kernels());
    let later = create_device(create_emulator(), Some(directory.path()));
    let inputs = generate_operands(&later, &network, 1);
    assert_eq!(einsum("ij,kj->ik", &inputs).kernels().unwrap(), plan.kernels());
}

#[test]
fn kernels_with_incorrect_results_are_never_selected() {
    let (device, _) = create_mock_device();
    let mut plan = plan::<f32>(&device, "ij,jk->ik", &[&[64, 64], &[64, 64]]);
    let before = plan.kernels();
    let error = plan.tune(|tuned| panic!("{tuned}")).unwrap_err().to_string();
    assert!(error.contains("passed its check") && error.contains("it gives 0"), "{error}");
    assert_eq!(plan.kernels(), before);
}

#[test]
fn plans_are_tuned_together_and_a_step_that_does_not_fit_stops_no_other() {
    let device = create_device(create_emulator().with_memory(1 << 20), None);
    let scaling = |length| plan::<f64>(&device, "i,->i", &[&[length], &[]]);
    let mut plans = [1 << 17, 5, 7, 5].map(scaling);
    let mut counts = Vec::new();
    let error = Plan::tune_all(&mut plans, |tuned| counts.push((tuned.done, tuned.total)));
    assert!(error.unwrap_err().to_string().contains("out of memory"));
    assert_eq!(counts, [(2, 3), (3, 3)]);

    plans[2] = plan(&create_cpu_device(), "i", &[&[2]]);
    let error = Plan::tune_all(&mut plans, |tuned| panic!("{tuned}")).unwrap_err();
    assert_eq!(error.to_string(), "plan 0 is for emulator, but plan 2 is for cpu");
}

#[test]
fn a_profile_times_the_kernels_of_a_run() {
    let device = create_device(create_emulator(), None);
    let plan = plan::<f64>(&device, "ij,jk,kl->il", &[&[6, 6], &[6, 6], &[6, 6]]);
    let steps = plan.profile(&generate_operands(&device, plan.network(), 1)).unwrap();
    assert_eq!(
        steps.iter().flat_map(|step| step.kernels.clone()).collect::<Vec<_>>(),
        plan.kernels()
    );
    assert!(steps.iter().all(|step| step.measured_seconds > 0.0), "{steps:?}");
}
