//! Replay as graphs.

use std::sync::mpsc;

use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
use einsmith_core::{Device, Network, Plan, PlanOptions};
use einsmith_emulator::MockDriver;

use crate::{assert_matches_cpu, create_mock_device, device, emulator, operands};

/// A product of `count` square matrices, and a path that pairs neighbours, level by level.
fn plan_tree(device: &Device, count: usize, extent: usize, options: PlanOptions) -> Plan<f64> {
    let inputs = (0..count).map(|index| [index, index + 1]);
    let network = Network::new(inputs, [0, count], vec![extent; count + 1]).unwrap();
    network.plan(device, options.path(vec![(0, 1); count - 1])).unwrap()
}

#[test]
fn branches_are_independent_and_only_changed_nodes_are_patched() {
    let (device, driver) = create_mock_device();
    // The first forced schedule fuses nothing.
    let plan = plan_tree(&device, 1024, 4, PlanOptions::default().force_schedule(0));
    let mut inputs = generate_operands(&device, plan.network(), 0);
    for _ in 0..5 {
        plan.run(&inputs).unwrap();
    }
    let counts = driver.counts();
    assert_eq!((counts.launches, counts.replays, counts.updates), (2 * 1023, 3, 0));
    // Eight run at a time: the reuse of memory makes no step wait.
    let mut depths: Vec<usize> = Vec::new();
    for dependencies in &counts.graphs[0] {
        depths.push(1 + dependencies.iter().map(|&node| depths[node]).max().unwrap_or(0));
    }
    assert!(depths.len() == 1023 && depths[1022] < 1023 / 8 + 10, "{depths:?}");

    inputs.swap(7, 700);
    plan.run(&inputs).unwrap();
    assert_eq!(driver.counts().updates, 2);
}

#[test]
fn graph_is_neither_created_nor_updated_without_headroom() {
    let driver = MockDriver::new(64 << 20).with_graph_headroom(32 << 20);
    let device = create_device(driver.clone(), None);
    let plan = plan_tree(&device, 8, 4, PlanOptions::default().force_schedule(0));
    let mut inputs = generate_operands(&device, plan.network(), 0);
    let fill_device = || device.zeros::<f32>([12 << 20]).unwrap();
    let mut run = || {
        let before = driver.counts();
        inputs.swap(0, 7);
        plan.run(&inputs).unwrap();
        let after = driver.counts();
        (after.launches - before.launches, after.replays - before.replays, after.graphs.len())
    };
    let filler = fill_device();
    (0..4).for_each(|_| assert_eq!(run(), (7, 0, 0)));
    // The pool must release the filler's cached block.
    drop(filler);
    assert_eq!(run(), (0, 1, 1));
    let filler = fill_device();
    assert_eq!((run(), driver.counts().updates), ((7, 0, 1), 0));
    drop(filler);
    run();
    assert_eq!(run(), (0, 1, 1));
    assert!(driver.counts().updates > 0);
}

#[test]
fn launches_are_grouped_into_few_graphs_around_library_calls() {
    let (device, driver) = create_mock_device();
    // Two large products, each between runs of small ones that do not depend on it.
    let notation = "ab,bc,cd,de,ef,uv,vw,gh,hi,ij,jk,kl,wx->aflgux";
    let small: &[usize] = &[2, 2];
    let mut shapes = [small; 13];
    (shapes[5], shapes[6], shapes[12]) = (&[4096, 4096], &[4096, 4096], &[4096, 4096]);
    let network = Network::parse(notation, shapes).unwrap();
    let plan: Plan<f64> = network.plan(&device, PlanOptions::default()).unwrap();
    let inputs = shapes.map(|shape| device.zeros(shape).unwrap());
    (0..2).for_each(|_| drop(plan.run(&inputs).unwrap()));
    let before = driver.counts();
    plan.run(&inputs).unwrap();
    let after = driver.counts();
    assert_eq!((after.products - before.products, after.replays), (2, 1), "{plan}");
    assert_eq!(after.graphs[0].len() + after.launches - before.launches + 2, plan.kernels().len());
}

#[test]
fn replay_is_correct_with_new_operands_and_factors_for_each_algorithm_kind() {
    let device = create_device(create_emulator(), None);
    let count = plan_tree(&device, 8, 6, PlanOptions::default()).schedules();
    for schedule in [0, count - 2, count - 1] {
        let plan = plan_tree(&device, 8, 6, PlanOptions::default().force_schedule(schedule));
        // The results are kept, so that each run has other addresses.
        let runs =
            (0..6).map(|seed| plan.run(&generate_operands(&device, plan.network(), seed)).unwrap());
        for (seed, result) in (0..).zip(runs.collect::<Vec<_>>()) {
            assert_matches_cpu(&result, plan.network(), seed);
        }
    }

    let plan = plan_tree(&device, 8, 6, PlanOptions::default());
    let inputs = generate_operands(&device, plan.network(), 1);
    let mut sum = plan.run(&inputs).unwrap();
    // Each line leaves the sum as it was.
    for alpha in [2.0, 3.0, 4.0, 5.0, 6.0] {
        sum.accumulate(1.0 - alpha, plan.bind(&inputs).scale(alpha)).unwrap();
    }
    assert_matches_cpu(&sum, plan.network(), 1);
}

#[test]
fn random_networks_replay_correctly() {
    let device = create_device(create_emulator(), None);
    for seed in 0..3 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // A chain with random sizes, contracted in a random order.
        let inputs = (0..10).map(|index| [index, index + 1]);
        let sizes: Vec<_> = (0..11).map(|_| rng.usize(3..6)).collect();
        let network = Network::new(inputs, [0, 10], sizes).unwrap();
        let path = (2..=10).rev().map(|left| (rng.usize(1..left), 0)).collect::<Vec<_>>();
        let plan = network.plan(&device, PlanOptions::default().path(path)).unwrap();
        for seed in 0..5 {
            assert_matches_cpu(
                &plan.run(&generate_operands(&device, &network, seed)).unwrap(),
                &network,
                seed,
            );
        }
    }
}

#[test]
fn sixteen_threads_share_a_plan_and_drop_each_others_tensors() {
    let device = create_device(create_emulator(), None);
    let plan = plan_tree(&device, 8, 6, PlanOptions::default());
    let (sender, receiver) = mpsc::sync_channel(4);
    std::thread::scope(|scope| {
        for thread in 0..16 {
            let (device, plan, sender) = (&device, &plan, sender.clone());
            scope.spawn(move || {
                for seed in (0..8).map(|iteration| thread * 8 + iteration) {
                    let inputs = generate_operands(device, plan.network(), seed);
                    sender.send((seed, plan.run(&inputs).unwrap(), inputs)).unwrap();
                }
            });
        }
        drop(sender);
        let checked = receiver
            .iter()
            .map(|(seed, result, _)| assert_matches_cpu(&result, plan.network(), seed));
        assert_eq!(checked.count(), 128);
    });
}
