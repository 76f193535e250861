//! Properties of whole expressions: shared subexpressions, plans, and a single rounding.

use einsmith::{
    Convolution, Device, Element, Expr, Group, Network, PlanOptions, Result, Tensor, bf16, einsum,
    f16, matmul,
};

use crate::on_each_device;

fn assert_close(actual: &Tensor<f64>, expected: &Tensor<f64>) -> Result<()> {
    assert_eq!(actual.shape(), expected.shape());
    for (actual, expected) in actual.to_vec()?.into_iter().zip(expected.to_vec()?) {
        assert!(
            (actual - expected).abs() <= 1e-12 * (1.0 + expected.abs()),
            "{actual} is not {expected}"
        );
    }
    Ok(())
}

#[test]
fn a_repeated_contraction_runs_once() {
    on_each_device(|device| {
        let [a, b, c] = [1, 2, 3].map(|seed| device.normal::<f64>([12, 12], seed).unwrap());
        let product = matmul(&a, &b).eval()?;
        // The last factor is built again, and is not a clone.
        let shared = matmul(&a, &b);
        let expression = shared.clone().tanh() + shared * matmul(&a, &b);
        assert_eq!(expression.clone().plan(PlanOptions::default())?.multiply_adds(), 1728.0);
        assert_close(&expression.eval()?, &(product.tanh() + &product * &product).eval()?)?;

        // The same terms on other tensors must not reuse that program.
        let distinct = matmul(&a, &b).tanh() + matmul(&a, &c) * matmul(&a, &b);
        assert_close(
            &distinct.eval()?,
            &(product.tanh() + &matmul(&a, &c).eval()? * &product).eval()?,
        )
    });
}

#[test]
fn a_repeated_reduction_runs_once() {
    on_each_device(|device| {
        let x = device.normal::<f64>([5, 6, 7], 1)?;
        let count_kernels = |expression: Expr<'_, f64>| {
            Ok(expression.plan(PlanOptions::default())?.kernels().len()) as Result<usize>
        };
        let sums = x.sum(0);
        let repeated = (sums.clone() * sums.clone().sin()).max(0) + sums.clone().min(0).cos();
        assert!(count_kernels(repeated.clone())? <= 3);
        let sums = sums.eval()?;
        assert_close(&repeated.eval()?, &((&sums * sums.sin()).max(0) + sums.min(0).cos()).eval()?)
    });
}

#[test]
fn scalars_that_were_equal_may_differ_in_the_next_call() {
    on_each_device(|device| {
        let x = device.full([3], 1.0f64)?;
        for (first, second) in [(2.0, 2.0), (2.0, 3.0), (5.0, 5.0)] {
            assert_eq!(((&x * first) * (&x * second)).eval()?.to_vec()?, [first * second; 3]);
        }
        Ok(())
    });
}

#[test]
fn a_plan_of_a_compound_expression_runs_on_other_operands() {
    fn build_layer<'a>([x, w, bias]: [&'a Tensor<f64>; 3]) -> Expr<'a, f64> {
        ((matmul(x, w) + bias).gelu() * 0.5 + x).softmax(1)
    }
    on_each_device(|device| {
        let generate = |seed| {
            [&[9, 6][..], &[6, 6], &[6]].map(|shape| device.normal::<f64>(shape, seed).unwrap())
        };
        let (planned, [x, w, bias]) = (generate(1), generate(2));
        let plan = build_layer(planned.each_ref()).plan(PlanOptions::default())?;
        for w in [&w, &w.permute([1, 0])?] {
            let hidden = (&matmul(&x, w).eval()? + &bias).eval()?;
            let expected = (hidden.gelu() * 0.5 + &x).eval()?.softmax(1).eval()?;
            assert_close(&plan.run([&x, w, &bias])?, &expected)?;
            assert_close(&(plan.bind([&x, w, &bias]) - 1.0).eval()?, &(&expected - 1.0).eval()?)?;
        }
        assert!(plan.run([&x, &w]).unwrap_err().to_string().contains("takes 3 operands, not 2"));

        let counts = device.full([6], 3i32)?;
        let mixed = (counts.cast::<f64>() * &bias).plan(PlanOptions::default())?;
        assert_close(&mixed.bind_mixed(&[&counts, &bias]).eval()?, &(&bias * 3.0).eval()?)
    });
}

#[test]
fn deeply_nested_softmax_equals_its_stepwise_evaluation() {
    on_each_device(|device| {
        let input = device.normal::<f64>([3, 17], 1)?;
        let nested =
            (0..60).fold(Expr::from(&input), |expression, _| (expression * 20.0).softmax(1));
        let expected =
            (0..60).try_fold(input.clone(), |tensor, _| (&tensor * 20.0).softmax(1).eval())?;
        assert_close(&nested.eval()?, &expected)
    });
}

/// Each partial sum of `large, 1, 1, …` is `large` again if it is rounded to `T`.
fn check_slices_round_once<T: Element>(device: &Device, large: f64) -> Result<()> {
    let convert = |value: f64| T::from_complex(value.into());
    let values: Vec<_> =
        (0..65).map(|index| convert(if index == 0 { large } else { 1.0 })).collect();
    let operands = [device.tensor_from_slice([65], &values)?, device.full([65], T::one())?];
    let network = Network::parse("i,i", [[65], [65]])?;
    let options = || PlanOptions::default().slices([(0, 1)]);
    let plan = network.plan::<T>(device, options())?;
    assert_eq!(plan.slice_count(), 65);
    assert_eq!(plan.run(&operands)?.item()?, convert(large + 64.0));
    let group = Group::new([device.clone()])?;
    assert_eq!(
        group.plan::<T>(&network, options())?.run(&operands)?.item()?,
        convert(large + 64.0)
    );
    Ok(())
}

#[test]
fn sliced_16_bit_sums_round_once() {
    on_each_device(|device| {
        check_slices_round_once::<bf16>(device, 1024.0)?;
        check_slices_round_once::<f16>(device, 8192.0)
    });
}

#[test]
fn a_strided_16_bit_input_gradient_rounds_once() {
    on_each_device(|device| {
        let mut rng = fastrand::Rng::with_seed(1);
        // Sums of these integers are exact in f32, and most need more than the 8 bits of bf16.
        let mut generate = |shape: [usize; 4]| {
            let values: Vec<_> =
                (0..shape.iter().product()).map(|_| f32::from(rng.i8(-40..=40))).collect();
            device.tensor_from_slice(shape, &values)
        };
        let (gradient, weights, shape) =
            (generate([2, 8, 6, 6])?, generate([8, 3, 5, 5])?, [2, 3, 12, 12]);
        let convolution = Convolution::new().stride([2]).padding([2]);
        let expected = convolution
            .input_gradient(&gradient, &weights, &shape)
            .eval()?
            .cast::<bf16>()
            .eval()?;
        let [gradient, weights] = [gradient.cast::<bf16>().eval()?, weights.cast::<bf16>().eval()?];
        let actual = convolution.input_gradient(&gradient, &weights, &shape).eval()?;
        assert_eq!(actual.to_vec()?, expected.to_vec()?);
        Ok(())
    });
}

/// Appends a random function of earlier expressions, with its value from one op at a time.
fn push_random_expression<'a>(
    rng: &mut fastrand::Rng,
    inputs: &'a [Tensor<f64>],
    nodes: &mut Vec<(Expr<'a, f64>, Tensor<f64>)>,
) -> Result<()> {
    fn apply<'a>(op: u8, axis: usize, x: Expr<'a, f64>, y: Expr<'a, f64>) -> Expr<'a, f64> {
        match op {
            0 => x + y,
            1 => x * y.tanh(),
            2 => x.sin() - 0.5,
            3 => x.softmax(axis) + y,
            4 => x - y.mean(axis).keep_axes(),
            5 => x.max(axis) + y,
            6 => x.layer_norm(axis, 0.5),
            _ => x * y.mean(..).cos(),
        }
    }
    if nodes.is_empty() || rng.u8(..4) == 0 {
        let [a, b, c] = [(); 3].map(|()| &inputs[rng.usize(..inputs.len())]);
        let leaf = match rng.u8(..4) {
            0 => a.into(),
            1 => matmul(a, b),
            2 => einsum("ij,kj->ki", [a, b]).scale(0.5),
            _ => einsum("ij,jk,kl->il", [a, b, c]),
        };
        nodes.push((leaf.clone(), leaf.eval()?));
        return Ok(());
    }
    let (op, axis) = (rng.u8(..8), rng.usize(..2));
    let [x, y] = [nodes.len() - 1, rng.usize(..nodes.len())].map(|index| &nodes[index]);
    let value = apply(op, axis, (&x.1).into(), (&y.1).into()).eval()?;
    nodes.push((apply(op, axis, x.0.clone(), y.0.clone()), value));
    Ok(())
}

fn check_random_expression(device: &Device, seed: u64) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let extent = [1, 2, 7, 33, 130][rng.usize(..5)];
    let generate =
        |seed| (&device.normal::<f64>([extent; 2], seed)? * (extent as f64).powf(-0.5)).eval();
    let inputs = [generate(1)?, generate(2)?, generate(3)?.permute([1, 0])?];
    let mut nodes = Vec::new();
    for _ in 0..rng.usize(2..7) {
        push_random_expression(&mut rng, &inputs, &mut nodes)?;
    }
    let (expression, expected) = &nodes[nodes.len() - 1];
    assert_close(&expression.clone().eval()?, expected)?;
    let mut destination = device.full([extent; 2], f64::NAN)?;
    destination.assign(expression.clone())?;
    assert_close(&destination, expected)?;
    destination.permute_mut([1, 0])?.assign(expression.clone())?;
    assert_close(&destination.permute([1, 0])?, expected)
}

#[test]
fn random_expressions_equal_their_stepwise_evaluation() {
    on_each_device(|device| (0..200).try_for_each(|seed| check_random_expression(device, seed)));
}
