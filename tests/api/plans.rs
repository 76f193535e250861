//! Networks, paths and reusable plans.

use std::sync::mpsc;
use std::thread;

use einsmith::{Network, PlanOptions, einsum};
use einsmith_core::internal::{NetworkInternals, PlanInternals};

use crate::{
    assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device,
    on_each_device_and_emulator,
};

#[test]
fn a_plan_accepts_other_values_and_strides_but_not_other_shapes() {
    on_each_device_and_emulator(|device| {
        let (a, b) =
            (create_iota_tensor::<f64>(device, &[2, 3])?, create_iota_tensor(device, &[3, 2])?);
        let plan = einsum("ij,jk", [&a, &b]).plan(PlanOptions::default())?;
        assert_eq!(plan.run([&a, &b])?.to_vec()?, [10.0, 13.0, 28.0, 40.0]);
        assert_eq!(plan.run([&a, &a.permute([1, 0])?])?.to_vec()?, [5.0, 14.0, 14.0, 50.0]);
        assert_rejected(
            plan.run([&b, &b]),
            "operand 0 has shape [3, 2], but the plan takes [2, 3]",
        );
        assert_rejected(plan.run([&a]), "takes 2 operands, not 1");

        let mut total = create_ones_tensor(device, &[2, 2])?;
        total.accumulate(-1.0, plan.bind([&a, &b]).scale(2.0))?;
        assert_eq!(total.to_vec()?, [19.0, 25.0, 55.0, 79.0]);
        Ok(())
    });
}

#[test]
fn a_given_path_changes_the_cost_but_not_the_result() {
    let chain = Network::new([vec![0, 1], vec![1, 2], vec![2]], [0], [10, 20, 30]).unwrap();
    on_each_device(|device| {
        let operands = chain.input_shapes().map(|shape| create_iota_tensor::<i64>(device, &shape));
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let searched = chain.plan(device, PlanOptions::default())?;
        let given = chain.plan(device, PlanOptions::default().path([(0, 1), (0, 1)]))?;
        assert_eq!([searched.multiply_adds(), given.multiply_adds()], [800.0, 6300.0]);
        assert_eq!(searched.path(), chain.find_path());
        assert_eq!(searched.run(&operands)?.to_vec()?, given.run(&operands)?.to_vec()?);
        assert_rejected(
            chain.plan::<i64>(device, PlanOptions::default().path([(0, 1)])),
            "2 pairs",
        );
        Ok(())
    });
}

#[test]
fn a_network_may_have_more_labels_than_there_are_letters() {
    // The corner element of this matrix's 300th power is 300.
    let links = (0..300).map(|i| [i, i + 1]);
    let chain = Network::new(links, [0, 300], [2; 301]).unwrap();
    on_each_device(|device| {
        let shear = device.tensor_from_slice([2, 2], &[1, 1, 0, 1])?;
        let power = chain.plan(device, PlanOptions::default())?.run([&shear; 300])?;
        assert_eq!(power.to_vec()?, [1, 300, 0, 1]);
        Ok(())
    });
}

#[test]
fn malformed_networks_are_rejected() {
    assert_rejected(Network::new([[0, 2]], [0], [3, 3]), "label 2 of operand 0");
    assert_rejected(Network::new([[0]], [1], [3, 3]), "output label 1 is in no operand");
    assert_rejected(Network::new([[0]], [0, 0], [3]), "repeated");
    assert_rejected(Network::new(std::iter::repeat([0]), [], [3]), "at most 100000 operands");
}

#[test]
fn sixteen_threads_share_a_plan_and_others_drop_their_tensors() {
    let chain = Network::new([[0, 1], [1, 2], [2, 3]], [0, 3], [96; 4]).unwrap();
    on_each_device(|device| {
        let plan = &chain.plan::<f64>(device, PlanOptions::default())?;
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            for value in (1..=16).map(f64::from) {
                let sender = sender.clone();
                scope.spawn(move || {
                    let run = |_| {
                        let matrix = device.full([96, 96], value).unwrap();
                        let cube = plan.run([&matrix; 3]).unwrap();
                        sender.send(matrix).unwrap();
                        cube
                    };
                    // Nothing is read, and so nothing waited for, until all runs are queued.
                    for cube in (0..20).map(run).collect::<Vec<_>>() {
                        assert_all(&cube, &[96, 96], 96.0 * 96.0 * value.powi(3));
                    }
                });
            }
            drop(sender);
            for matrix in receiver {
                drop(matrix);
                // This reuses the memory of the operand.
                device.full([96, 96], f64::NAN).unwrap();
            }
        });
        Ok(())
    });
}

#[test]
fn sixteen_threads_evaluate_shapes_during_recompilation() {
    on_each_device(|device| {
        thread::scope(|scope| {
            for thread in 0..16 {
                scope.spawn(move || {
                    let extent = 9 + thread % 4;
                    let matrix = device.full([extent, extent], thread as f64).unwrap();
                    for iteration in 0..30 {
                        let cube = einsum("ij,jk,kl->il", [&matrix; 3]).eval().unwrap();
                        assert_all(
                            &cube,
                            &[extent, extent],
                            (extent * extent * thread.pow(3)) as f64,
                        );
                        if iteration == 10 + thread {
                            device.finish_compiling();
                        }
                    }
                });
            }
        });
        Ok(())
    });
}

#[test]
fn a_profile_accounts_for_all_of_a_plan() {
    on_each_device(|device| {
        let (a, x) =
            (create_ones_tensor::<f32>(device, &[30, 30])?, create_ones_tensor(device, &[30])?);
        let plan = einsum("ij,jk,k->i", [&a, &a, &x]).plan(PlanOptions::default())?;
        let steps = plan.profile([&a, &a, &x])?;
        assert_eq!(steps.iter().map(|step| step.multiply_adds).sum::<f64>(), 1800.0);
        assert_eq!(steps.iter().map(|step| step.bytes_moved).sum::<f64>(), plan.bytes_moved());
        assert!(steps.iter().all(|step| step.measured_seconds > 0.0 && !step.kernels.is_empty()));
        assert_rejected(plan.profile([&a, &a]), "takes 3 operands, not 2");

        let empty = device.zeros::<f32>([3, 0])?;
        let plan = einsum("ij->i", [&empty]).plan(PlanOptions::default())?;
        assert_eq!(plan.profile([&empty])?.len(), 1);
        Ok(())
    });
}

#[test]
fn an_intermediate_aliases_a_large_result() {
    on_each_device(|device| {
        let (extent, rows) = (8, 1 << 15);
        let inputs = (0..4).map(|step| [step + 1, step + 2]);
        let sizes = [rows, extent, extent, extent, extent, extent];
        let chain = Network::new([[0, 1]].into_iter().chain(inputs), [0, 5], sizes)?;
        let options = PlanOptions::default().path([(0, 1), (0, 3), (0, 2), (0, 1)]);
        let plan = chain.plan::<f64>(device, options)?;
        // The result and one intermediate, where two intermediates would make three.
        assert!(plan.peak_bytes() < 3 * rows * extent * size_of::<f64>(), "{plan}");

        let values: Vec<_> = (0..rows * extent).map(|index| index as f64).collect();
        let shift = (0..extent * extent)
            .map(|index| f64::from((index / extent + 2) % extent == index % extent));
        let shift = device.tensor_from_slice([extent, extent], &shift.collect::<Vec<_>>())?;
        let first = device.tensor_from_slice([rows, extent], &values)?;
        assert!(plan.run([&first, &shift, &shift, &shift, &shift])?.to_vec()? == values);
        Ok(())
    });
}

#[test]
fn path_steps_may_have_any_number_of_operands() {
    on_each_device(|device| {
        let chain = Network::parse("ab,bc,c->a", [&[4, 3][..], &[3, 2], &[2]])?;
        let operands = chain.input_shapes().map(|shape| create_iota_tensor::<i64>(device, &shape));
        let operands = operands.collect::<Result<Vec<_>, _>>()?;
        let expected = einsum("ab,bc,c->a", &operands).eval()?.to_vec()?;
        for (steps, pairs) in [
            (vec![vec![2, 0, 1]], [(1, 2), (0, 1)]),
            // A step of one operand moves it to the end of the list.
            (vec![vec![0], vec![0, 2], vec![0, 1], vec![0]], [(0, 1), (0, 1)]),
        ] {
            let options = PlanOptions::default().path(&steps);
            let plan = chain.plan(device, options.clone())?;
            assert_eq!(plan.path(), pairs);
            assert_eq!(plan.run(&operands)?.to_vec()?, expected);
            let plan = chain.plan_with_constants(device, [(0, &operands[0])], options)?;
            assert_eq!(plan.run(&operands[1..])?.to_vec()?, expected);
        }
        let row_sums = einsum("ab->a", [&operands[1]]).plan(PlanOptions::default().path([[0]]))?;
        assert_eq!(row_sums.run([&operands[1]])?.to_vec()?, [1, 5, 9]);

        for (steps, expected_message) in [
            (vec![vec![0, 1, 3]], "step 0 of the path, [0, 1, 3]"),
            (vec![vec![0], vec![1, 1, 2]], "step 1 of the path"),
            (vec![vec![]], "step 0 of the path, []"),
            (vec![vec![0], vec![0, 1]], "leaves 2 tensors"),
        ] {
            assert_rejected(
                chain.plan::<i64>(device, PlanOptions::default().path(steps)),
                expected_message,
            );
        }
        Ok(())
    });
}

#[test]
fn random_multi_operand_paths_give_the_same_result() {
    on_each_device(|device| {
        let ring = Network::new((0..15).map(|i| [i, (i + 1) % 15, 15]), [3, 15], [2; 16])?;
        let operands = vec![create_iota_tensor::<i64>(device, &[2, 2, 2])?; 15];
        let expected = ring.plan(device, PlanOptions::default())?.run(&operands)?.to_vec()?;
        for seed in 0..6 {
            let (mut rng, mut remaining) = (fastrand::Rng::with_seed(seed), 15);
            let mut steps = Vec::new();
            while remaining > 1 {
                let operand_count = rng.usize(1..=remaining);
                steps.push(rng.choose_multiple(0..remaining, operand_count));
                remaining -= operand_count - 1;
            }
            let plan = ring.plan(device, PlanOptions::default().path(steps))?;
            assert_eq!(plan.run(&operands)?.to_vec()?, expected, "seed {seed}");
        }
        Ok(())
    });
}
