//! Slicing to fit a device.

use einsmith_core::{Group, Network, PlanOptions, einsum};
use einsmith_emulator::MockDriver;

use crate::{assert_matches_cpu, create_zero_tensor, device, emulator, operands};

#[test]
fn eval_slices_what_the_device_cannot_hold() {
    // The smallest intermediate takes 4 GB.
    let driver = MockDriver::new(1 << 30);
    let device = create_device(driver.clone(), None);
    let matrix = create_zero_tensor(&device, &[1000, 1000]);
    einsum("ab,ac,ad,bc,bd,cd->", [&matrix; 6]).eval().unwrap();
    assert!(driver.counts().bytes > 200 << 20, "the slices are needlessly small");
}

#[test]
fn a_sliced_plan_runs_in_the_memory_that_it_was_given() {
    const LIMIT: usize = 48 << 10;
    let network = Network::parse("ab,ac,ad,bc,bd,cd->a", [[23, 23]; 6]).unwrap();
    // The pool rounds each of six operands up to 4.5 KiB, and the workspace by at most an eighth.
    let device = create_device(create_emulator().with_memory(LIMIT * 9 / 8 + 6 * 4608), None);
    let plan = network.plan(&device, PlanOptions::default().memory_limit(LIMIT)).unwrap();
    assert!(plan.slice_count() > 1, "{plan}");
    assert_matches_cpu(&plan.run(&generate_operands(&device, &network, 2)).unwrap(), &network, 2);
}

#[test]
fn two_gpus_share_the_slices() {
    let network = Network::parse("ab,ac,ad,bc,bd,cd->a", [[6, 6]; 6]).unwrap();
    let group = Group::new([
        create_device(create_emulator(), None),
        create_device(create_emulator(), None),
    ])
    .unwrap();
    let shared = group.plan(&network, PlanOptions::default()).unwrap();
    assert!(shared.plan().slice_count() > 1);
    assert_matches_cpu(
        &shared.run(&generate_operands(&group.devices()[1], &network, 2)).unwrap(),
        &network,
        2,
    );
}
