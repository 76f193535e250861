//! Slicing, by choice and under a memory limit.

use std::ops::ControlFlow;

use einsmith::{C32, Device, Element, Error, Network, PlanOptions, Result, Tensor, bf16, s};
use itertools::Itertools;

use crate::{assert_all, assert_rejected, create_ones_tensor, on_each_device};

/// Operands of -1, 0 and 1, whose sums are exact in any order.
pub fn generate_signs<T: Element>(
    device: &Device,
    network: &Network,
    seed: u64,
) -> Result<Vec<Tensor<T>>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut sign = || f64::from(rng.i8(-1..=1));
    let operand = |shape: Vec<usize>| {
        let values = (0..shape.iter().product())
            .map(|_| T::from_complex(einsmith::C64::new(sign(), sign())));
        device.tensor_from_slice(&shape, &values.collect_vec())
    };
    network.input_shapes().map(operand).collect()
}

/// Labels may be repeated, shared by many operands, reduced in a single one, or of extent 1.
fn generate_network(rng: &mut fastrand::Rng) -> Network {
    let term = |rng: &mut fastrand::Rng| (0..rng.usize(1..4)).map(|_| rng.usize(..7)).collect_vec();
    let inputs = (0..rng.usize(1..6)).map(|_| term(rng)).collect_vec();
    let output = inputs.iter().flatten().copied().unique().filter(|_| rng.u8(..3) == 0);
    let output = output.collect_vec();
    Network::new(inputs, output, (0..7).map(|_| rng.usize(1..6)).collect_vec()).unwrap()
}

#[test]
fn any_slices_give_the_unsliced_result() {
    on_each_device(|device| {
        for seed in 0..if device.name() == "cpu" { 300 } else { 10 } {
            let mut rng = fastrand::Rng::with_seed(seed);
            let network = generate_network(&mut rng);
            let labels = rng.choose_multiple(network.inputs().iter().flatten().unique(), 3);
            let slices = labels.into_iter().map(|&label| (label, rng.usize(1..4)));
            let options = [PlanOptions::default(), PlanOptions::default().slices(slices)];
            let mut operands = generate_signs::<C32>(device, &network, seed)?;
            let reversed = (0..operands[0].rank()).map(|_| s![..;-1][0]).collect_vec();
            operands[0] = operands[0].slice(reversed)?.conj();

            let results = options.map(|options| {
                let plan = network.plan::<C32>(device, options)?;
                let mut result = plan.run(&operands)?;
                let first = result.to_vec()?;
                result.accumulate(C32::new(2.0, 0.0), plan.bind(&operands).scale(C32::i()))?;
                Result::<_>::Ok((first, result.to_vec()?))
            });
            assert_eq!(results[0].as_ref().unwrap(), results[1].as_ref().unwrap(), "{network:?}");
        }
        Ok(())
    });
}

#[test]
fn bf16_slices_are_accumulated_in_f32() {
    on_each_device(|device| {
        // Adding ones in bf16 would stop at 256.
        let network = Network::parse("ij,jk->ik", [[3, 1024], [1024, 2]])?;
        let plan = network.plan::<bf16>(device, PlanOptions::default().slices([(0, 2), (1, 1)]))?;
        let result = plan.run([
            &create_ones_tensor(device, &[3, 1024])?,
            &create_ones_tensor(device, &[1024, 2])?,
        ])?;
        assert_all(&result, &[3, 2], bf16::from_f32(1024.0));
        Ok(())
    });
}

/// Six matrices on the edges of a tetrahedron, whose intermediates have three labels.
pub fn create_tetrahedron(extent: usize) -> Network {
    Network::new([[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]], [], [extent; 4]).unwrap()
}

#[test]
fn the_memory_limit_applies_to_searched_and_given_paths() {
    on_each_device(|device| {
        let network = create_tetrahedron(53);
        let operands = generate_signs::<i64>(device, &network, 0)?;
        let unsliced = network.plan::<i64>(device, PlanOptions::default())?;
        let limit = 100_000;
        for options in
            [PlanOptions::default(), PlanOptions::default().path(unsliced.path().to_vec())]
        {
            let plan = network.plan::<i64>(device, options.memory_limit(limit))?;
            assert!(plan.peak_bytes() <= limit && plan.slice_count() > 1, "{plan}");
            assert!(plan.multiply_adds() < 1.5 * unsliced.multiply_adds(), "{plan}");
            assert_eq!(plan.run(&operands)?.item()?, unsliced.run(&operands)?.item()?);
            assert!(!plan.profile(&operands)?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn slice_invariant_ops_are_hoisted() {
    on_each_device(|device| {
        let chain = Network::parse("ij,jk,kl->il", [[20, 30], [30, 40], [40, 50]])?;
        let options = PlanOptions::default().path([(0, 1), (0, 1)]).slices([(3, 7)]);
        let plan = chain.plan::<f32>(device, options)?;
        assert_eq!((plan.slice_count(), plan.multiply_adds()), (8, 20.0 * 40.0 * (30.0 + 50.0)));
        Ok(())
    });
}

#[test]
fn a_run_reports_its_progress_and_can_be_cancelled() {
    on_each_device(|device| {
        let network = create_tetrahedron(6);
        let operands = generate_signs::<f64>(device, &network, 1)?;
        let plan = network.plan(device, PlanOptions::default().slices([(0, 1), (1, 2)]))?;
        let mut reports = Vec::new();
        let result = plan.run_observed(&operands, |progress| {
            reports.push((progress.done, progress.total));
            ControlFlow::Continue(())
        })?;
        assert_eq!((reports[0], reports[reports.len() - 1]), ((0, 18), (18, 18)));
        assert_eq!(result.item()?, plan.run(&operands)?.item()?);

        // This would take days.
        let vector = device.full([], 1.0f32)?.broadcast([1 << 44])?;
        let endless = einsmith::einsum("i,i", [&vector, &vector]);
        let plan = endless.plan(PlanOptions::default().slices([(0, 8)]))?;
        let stop = |progress: einsmith::Progress| match progress.done {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        assert_eq!(plan.run_observed([&vector, &vector], stop).unwrap_err(), Error::Cancelled);
        Ok(())
    });
}

#[test]
fn impossible_slices_and_limits_are_errors() {
    let (cpu, network) = (einsmith::cpu(), create_tetrahedron(5));
    let sliced =
        |slices: &[_]| network.plan::<f32>(&cpu, PlanOptions::default().slices(slices.to_vec()));
    assert_rejected(sliced(&[(4, 1)]), "sliced label 4 is in no operand");
    assert_rejected(sliced(&[(0, 0)]), "blocks of 0");
    assert_rejected(sliced(&[(0, 1), (0, 2)]), "sliced twice");
    assert_rejected(sliced(&[(0, 2), (1, 2), (2, 2), (3, 2)]), "shorter block");

    let outer = Network::parse("i,j->ij", [[100], [100]]).unwrap();
    let limited = PlanOptions::default().memory_limit(1000);
    assert_rejected(outer.plan::<f32>(&cpu, limited), "needs 40000 bytes");
}
