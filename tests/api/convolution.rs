//! Convolution and pooling.

use einsmith::{Convolution, PlanOptions, Pooling};
use einsmith_selftest::{Selection, check_convolutions};

use crate::{assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device};

#[test]
fn every_algorithm_passes() {
    on_each_device(|device| {
        check_convolutions(device, &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn the_kernel_is_not_flipped_and_settings_are_part_of_the_cache_key() {
    on_each_device(|device| {
        let x = create_iota_tensor::<i32>(device, &[1, 1, 5])?;
        let w = device.tensor_from_slice([1, 1, 2], &[1, 10])?;
        let run = |settings: Convolution| settings.forward(&x, &w).eval()?.to_vec();
        assert_eq!(run(Convolution::new())?, [10, 21, 32, 43]);
        assert_eq!(run(Convolution::new().stride([2]))?, [10, 32]);
        assert_eq!(run(Convolution::new().dilation([2]))?, [20, 31, 42]);
        assert_eq!(run(Convolution::new().padding([2]))?, [0, 0, 10, 21, 32, 43, 4, 0]);
        assert_eq!(run(Convolution::new().stride([usize::MAX]))?, [10]);
        Ok(())
    });
}

#[test]
fn an_infinite_gradient_reaches_only_the_inputs_of_its_window() {
    on_each_device(|device| {
        let gradient = device.tensor_from_slice([1, 1, 2], &[f32::INFINITY, 1.0])?;
        let (weights, settings) =
            (create_ones_tensor(device, &[1, 1, 3])?, Convolution::new().stride([2]));
        let result = settings.input_gradient(&gradient, &weights, &[1, 1, 6]).eval()?.to_vec()?;
        assert_eq!(result, [f32::INFINITY, f32::INFINITY, f32::INFINITY, 1.0, 1.0, 0.0]);
        Ok(())
    });
}

#[test]
fn empty_axes_give_empty_results_or_zeros() {
    on_each_device(|device| {
        let (settings, of) = (Convolution::new().padding([1]), |shape: &[usize]| {
            create_ones_tensor::<f32>(device, shape)
        });
        let (none, weights) = (of(&[0, 2, 4])?, of(&[3, 2, 2])?);
        assert_all(&settings.forward(&none, &weights).eval()?, &[0, 3, 5], 0.0);
        assert_all(
            &settings.weight_gradient(&none, &of(&[0, 3, 5])?, &[3, 2, 2]).eval()?,
            &[3, 2, 2],
            0.0,
        );
        assert_all(&settings.forward(&of(&[1, 0, 4])?, &of(&[3, 0, 2])?).eval()?, &[1, 3, 5], 0.0);
        assert_all(&settings.forward(&of(&[1, 2, 0])?, &weights).eval()?, &[1, 3, 1], 0.0);
        Ok(())
    });
}

#[test]
fn impossible_settings_are_errors() {
    on_each_device(|device| {
        let (x, w) = (
            create_ones_tensor::<f32>(device, &[1, 4, 5, 5])?,
            create_ones_tensor(device, &[6, 4, 3, 3])?,
        );
        let new = Convolution::new;
        for (settings, expected_message) in [
            (new().stride([0]), "stride [0] has a zero"),
            (new().dilation([1, 0]), "dilation [1, 0] has a zero"),
            (new().padding([1, 1, 1]), "padding [1, 1, 1] does not match the 2 spatial axes"),
            (new().stride([]), "stride [] does not match"),
            (new().dilation([1, 3]), "a window spans 7 on spatial axis 1, which has 5"),
            (new().dilation([usize::MAX]), "a window spans"),
            (new().padding([usize::MAX]), "has more than"),
            (new().groups(0), "6 output channels cannot form 0 groups"),
            (new().groups(4), "6 output channels cannot form 4 groups"),
            (new().groups(2), "has 4 channels, but the weights [6, 4, 3, 3] take 2 × 4"),
            (new().channels_last(), "has 5 channels"),
        ] {
            assert_rejected(settings.forward(&x, &w).eval(), expected_message);
        }
        assert_rejected(
            new().forward(&x, &create_ones_tensor(device, &[6, 4, 3])?).eval(),
            "3, 4 or 5 axes",
        );
        assert_rejected(
            new().forward(&x, &create_ones_tensor(device, &[6, 4, 0, 3])?).eval(),
            "kernel [0, 3] has a zero",
        );
        assert_rejected(
            new().weight_gradient(&x, &x, w.shape()).eval(),
            "the gradient has shape [1, 4, 5, 5], but the output has [1, 6, 3, 3]",
        );
        let network = new().network(x.shape(), w.shape())?;
        let plan = network.plan::<f32>(device, PlanOptions::default())?;
        assert_rejected(plan.run([&w, &x]), "operand 0 has shape [6, 4, 3, 3]");
        let constant = network.plan_with_constants(device, [(1, &w)], PlanOptions::default());
        assert_rejected(constant, "only an einsum's plan holds constants");
        Ok(())
    });
}

#[test]
fn pooling_reduces_each_window() {
    on_each_device(|device| {
        // Negative values show whether the padding takes part in a maximum.
        let x = (&create_iota_tensor::<f32>(device, &[1, 2, 3, 4])? - 30.0).eval()?;
        let overlapping = Pooling::new([3]).stride([2]).padding([1]);
        let largest = overlapping.max(&x)?;
        assert_eq!(largest.shape(), [1, 2, 2, 2]);
        assert_eq!(largest.to_vec()?, [-25.0, -23.0, -21.0, -19.0, -13.0, -11.0, -9.0, -7.0]);
        assert_eq!(overlapping.max(&x.cast::<i32>().eval()?)?.to_vec()?[..2], [-25, -23]);
        let last = overlapping.channels_last().max(&x.permute([0, 2, 3, 1])?)?;
        assert_eq!(last.permute([0, 3, 1, 2])?.to_vec()?, largest.to_vec()?);

        assert_eq!(Pooling::new([2]).mean(&x)?.to_vec()?, [-27.5, -25.5, -15.5, -13.5]);
        let line = create_iota_tensor::<f64>(device, &[1, 1, 5])?;
        let dilated = Pooling::new([2]).stride([1]).padding([1]).dilation([3]);
        assert_eq!(dilated.mean(&line)?.to_vec()?, [1.0, 1.5, 2.5, 1.0]);
        assert_eq!(
            Pooling::new([1, 2, 2])
                .max(&create_iota_tensor::<i64>(device, &[1, 1, 2, 2, 2])?)?
                .to_vec()?,
            [3, 7]
        );

        assert_rejected(Pooling::new([4]).max(&x), "a window spans 4 on spatial axis 0");
        assert_rejected(
            Pooling::new([2]).max(&create_ones_tensor::<f32>(device, &[4, 4])?),
            "3, 4 or 5 axes",
        );
        Ok(())
    });
}

#[test]
fn invalid_pooling_settings_name_their_cause() {
    on_each_device(|device| {
        let line = create_iota_tensor::<f32>(device, &[1, 1, 4])?;
        for (pooling, expected_message) in [
            (Pooling::new([2]).padding([2]), "only padding"),
            (Pooling::new([2]).padding([1 << 50]), "only padding"),
            // The first and the last window reach the input, and the middle one skips it.
            (Pooling::new([2]).stride([1]).padding([4]).dilation([5]), "only padding"),
            (Pooling::new([0]), "kernel [0] has a zero"),
            (Pooling::new([2, 2]), "kernel [2, 2]"),
            (Pooling::new([2]).stride([0]), "stride [0] has a zero"),
            (Pooling::new([2]).dilation([0]), "dilation [0] has a zero"),
        ] {
            assert_rejected(pooling.max(&line), expected_message);
            assert_rejected(pooling.mean(&line), expected_message);
        }
        assert_eq!(Pooling::new([3]).padding([2]).max(&line)?.to_vec()?, [0.0, 3.0]);
        Ok(())
    });
}
