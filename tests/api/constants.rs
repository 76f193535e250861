//! Plans that hold constant operands.

use einsmith::{Network, PlanOptions, Tensor, s};
use einsmith_core::internal::NetworkInternals;

use crate::{assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device};

#[test]
fn constants_are_contracted_once_and_later_writes_do_not_reach_them() {
    let chain = Network::parse("ij,jk,k->i", [&[20, 20][..], &[20, 20], &[20]]).unwrap();
    on_each_device(|device| {
        let (mut matrix, x) =
            (create_ones_tensor::<f64>(device, &[20, 20])?, create_ones_tensor(device, &[20])?);
        let options = PlanOptions::default;
        let both = [(0, &matrix), (1, &matrix)];
        // The path with the lowest total cost never multiplies the two matrices.
        let mut searched = chain.plan_with_constants(device, both, options())?;
        let given = chain.plan_with_constants(device, both, options().path(chain.find_path()))?;
        assert_eq!([searched.multiply_adds(), given.multiply_adds()], [400.0, 800.0]);

        matrix.assign(&device.zeros([20, 20])?)?;
        searched.tune(|_| {})?;
        assert_all(&searched.run([&x])?, &[20], 400.0);
        assert_all(&given.run([&x])?, &[20], 400.0);
        assert_all(&given.bind([&x]).plan(options())?.run([&x])?, &[20], 400.0);
        assert_rejected(searched.run([&matrix, &matrix, &x]), "takes 1 operands, not 3");
        Ok(())
    });
}

#[test]
fn constants_are_not_contracted_into_a_larger_tensor() {
    let low_rank = Network::parse("ir,rj,j->i", [&[50, 2][..], &[2, 50], &[50]]).unwrap();
    let device = einsmith::cpu();
    let [u, v] =
        [[50, 2], [2, 50]].map(|shape| create_ones_tensor::<f32>(&device, &shape).unwrap());
    let plan = low_rank.plan_with_constants(&device, [(1, &v), (0, &u)], PlanOptions::default());
    assert_eq!(plan.unwrap().multiply_adds(), 200.0);
}

#[test]
fn any_subset_of_constants_gives_the_same_result() -> einsmith::Result<()> {
    let device = einsmith::cpu();
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sizes = [(); 6].map(|()| if rng.u8(..40) == 0 { 0 } else { rng.usize(1..5) });
        let inputs: Vec<Vec<_>> = (0..rng.usize(1..8))
            .map(|_| (0..rng.usize(..4)).map(|_| rng.usize(..6)).collect())
            .collect();
        let used = (0..6).filter(|label| inputs.concat().contains(label));
        let mut output: Vec<_> = used.filter(|_| rng.u8(..3) == 0).collect();
        rng.shuffle(&mut output);
        let network = Network::new(&inputs, output, sizes)?;
        let operands =
            network.input_shapes().map(|shape| create_iota_tensor::<i64>(&device, &shape));
        let mut operands = operands.collect::<Result<Vec<Tensor<_>>, _>>()?;
        for matrix in operands.iter_mut().filter(|operand| operand.rank() == 2) {
            *matrix = matrix.slice(s![.., ..;-1])?;
        }
        let expected = network.plan(&device, PlanOptions::default())?.run(&operands)?;

        let mut options = PlanOptions::default();
        if seed % 2 == 1 {
            options = options.path((1..inputs.len()).rev().map(|last| (last, rng.usize(..last))));
        }
        let (constants, others): (Vec<_>, Vec<_>) =
            operands.iter().enumerate().partition(|_| rng.u8(..3) > 0);
        let plan = network.plan_with_constants(&device, constants, options)?;
        let result = plan.run(others.into_iter().map(|(_, operand)| operand))?;
        assert_eq!(result.to_ndarray()?, expected.to_ndarray()?, "seed {seed}: {network:?}");
    }
    Ok(())
}

#[test]
fn invalid_constants_are_rejected() {
    let (device, dot) = (einsmith::cpu(), Network::new([[0], [0]], [], [3]).unwrap());
    let [good, bad] = [3, 4].map(|length| create_ones_tensor::<f32>(&device, &[length]).unwrap());
    let plan = |constants: &[(usize, &Tensor<f32>)], options| {
        dot.plan_with_constants(&device, constants.iter().copied(), options)
    };
    let options = PlanOptions::default;
    assert_rejected(plan(&[(2, &good)], options()), "constant 2 is past the 2 operands");
    assert_rejected(plan(&[(1, &bad)], options()), "shape [4], but the network takes [3]");
    assert_rejected(plan(&[(0, &good), (0, &good)], options()), "constant 0 is given twice");
    assert_rejected(plan(&[(0, &good)], options().path([(0, 2)])), "pair 0 of the path");
}
