//! Elementwise expressions, reductions, and the tensors that are made with them.

use einsmith::ndarray::array;
use einsmith::{C64, Device, Expr, PlanOptions, Result, Tensor, bf16, concatenate, f16, matmul, s};
use einsmith_core::internal::DeviceInternals;
use einsmith_selftest::{Selection, check_expressions, check_numerics};

use crate::{
    assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device,
    on_each_device_and_emulator,
};

#[test]
fn every_expression_passes() {
    on_each_device(|device| {
        check_expressions(device, &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn functions_and_reductions_meet_their_error_bounds() {
    on_each_device(|device| {
        check_numerics(device, &Selection::default()).assert_passed();
        Ok(())
    });
}

#[test]
fn intermediate_values_do_not_overflow_or_cancel() {
    on_each_device(|device| {
        for scale in [1e200f64, 1e-200] {
            let norm = device.tensor(&array![3.0 * scale, 4.0 * scale])?.norm(0).eval()?.item()?;
            assert!((norm / (5.0 * scale) - 1.0).abs() < 1e-15, "{norm}");
        }
        for length in [3, 4, 768, 1001, 50_000] {
            let mean = device.full([length], f32::MAX)?.mean(0).eval()?.item()?;
            assert!((mean / f32::MAX - 1.0).abs() < 1e-5, "{mean} for {length} elements");
        }
        let tail = device
            .tensor(&array![-5f32, -6.0, -10.0, f32::NEG_INFINITY])?
            .gelu()
            .eval()?
            .to_vec()?;
        for (actual, expected) in
            tail.into_iter().zip([-1.43326e-6, -5.91953e-9, -7.61985e-23, 0.0])
        {
            assert!((actual - expected).abs() <= -1e-5 * expected, "{actual} is not {expected}");
        }
        let normalized = device.tensor(&array![-2e20f32, 2e20])?.layer_norm(0, 1e-5).eval()?;
        assert!(normalized.to_vec()?.iter().zip([-1.0, 1.0]).all(|(x, y)| (x - y).abs() < 3e-7));
        for (length, value) in [(768, 1000.1f32), (100_003, -3e38)] {
            assert_all(&device.full([length], value)?.layer_norm(0, 1e-5).eval()?, &[length], 0.0);
        }
        let x = device.tensor(&array![C64::new(3e200, 1e200), C64::new(1.5e308, 0.5e308)])?;
        let y = device.tensor(&array![C64::new(1e200, 1e200), C64::new(0.5e308, 0.5e308)])?;
        assert!(
            (&x / &y).eval()?.to_vec()?.iter().all(|z| (z - C64::new(2.0, -1.0)).norm() < 1e-15)
        );
        Ok(())
    });
}

#[test]
fn special_values_propagate() {
    on_each_device(|device| {
        let (infinity, nan) = (f64::INFINITY, f64::NAN);
        let rows = device.tensor(&array![[1.0, infinity], [nan, 1.0], [0.0, -0.0]])?;
        assert_eq!(format!("{:?}", rows.norm(1).eval()?.to_vec()?), "[inf, NaN, 0.0]");
        assert_eq!(format!("{:?}", rows.mean(1).eval()?.to_vec()?), "[inf, NaN, 0.0]");
        assert!(rows.layer_norm(1, 1e-5).eval()?.to_vec()?[..4].iter().all(|x| x.is_nan()));

        let complex = |re, im| device.full([], C64::new(re, im));
        assert_eq!(complex(nan, -infinity)?.sqrt().eval()?.item()?, C64::new(infinity, -infinity));
        assert_eq!(complex(-infinity, 1.0)?.sqrt().eval()?.item()?, C64::new(0.0, infinity));
        assert_eq!(complex(-infinity, infinity)?.exp().eval()?.item()?, C64::ZERO);
        assert_eq!(complex(infinity, 0.0)?.exp().eval()?.item()?, C64::from(infinity));
        assert_eq!(complex(0.0, 0.0)?.ln().eval()?.item()?, C64::from(-infinity));
        assert_eq!((1.0 / &complex(infinity, infinity)?).eval()?.item()?, C64::ZERO);
        Ok(())
    });
}

#[test]
fn casts_and_constants_round_once() {
    on_each_device(|device| {
        let power_of_two = |exponent| 2f64.powi(exponent);
        let (value, expected) =
            (1.0 + power_of_two(-11) + power_of_two(-30), f16::from_f32(1.0 + 1.0 / 1024.0));
        let mut half = device.full([1], value)?.cast::<f16>().eval()?;
        assert_all(&half, &[1], expected);
        half.assign(value)?;
        assert_all(&half, &[1], expected);
        assert_eq!(<f16 as einsmith::Element>::from_complex(value.into()), expected);
        let bf16_value =
            device.full([], 1.0 + power_of_two(-8) + power_of_two(-30))?.cast::<bf16>().eval()?;
        assert_eq!(bf16_value.item()?.to_f64(), 1.0 + power_of_two(-7));
        let (mut single, integer) = (device.zeros::<f32>([1])?, (1i64 << 60) + (1 << 36) + 1);
        single.assign(integer)?;
        assert_all(&single, &[1], integer as f32);
        Ok(())
    });
}

#[test]
fn reductions_along_the_same_axes_share_a_kernel() {
    on_each_device(|device| {
        let x = create_iota_tensor::<f64>(device, &[2, 3])?;
        let centred = &x - x.mean(1).keep_axes();
        assert_eq!(centred.kernels()?.len(), 1);
        assert_eq!(centred.eval()?.to_vec()?, [-1.0, 0.0, 1.0, -1.0, 0.0, 1.0]);
        assert_eq!((&x - x.max(0)).eval()?.to_vec()?, [-3.0, -3.0, -3.0, 0.0, 0.0, 0.0]);

        let nested = x.sum(1).max(0) + x.sum(0);
        assert_eq!(nested.kernels()?.len(), 3);
        assert_eq!(nested.eval()?.to_vec()?, [15.0, 17.0, 19.0]);
        // The row sums broadcast along the last axis, as in NumPy.
        let square = create_iota_tensor::<f64>(device, &[2, 2])?;
        assert_eq!((&square + square.sum(1)).eval()?.to_vec()?, [1.0, 6.0, 3.0, 8.0]);
        // The softmax is over one element, although it is then broadcast.
        let column = x.slice(s![.., ..1])?;
        assert_eq!((column.softmax(1) + &x).eval()?.to_vec()?, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        Ok(())
    });
}

#[test]
fn contractions_are_subexpressions() {
    on_each_device_and_emulator(|device| {
        let (a, bias) =
            (create_iota_tensor::<f32>(device, &[2, 2])?, create_iota_tensor(device, &[2])?);
        let mut y = (matmul(&a, &a).scale(2.0) - 10.0 * &bias).relu().eval()?;
        assert_eq!(y.to_vec()?, [4.0, 0.0, 12.0, 12.0]);
        y.accumulate(0.5, (matmul(&a, &a) - matmul(&a, &bias)).scale(2.0))?;
        assert_eq!(y.to_vec()?, [4.0, 0.0, 16.0, 22.0]);
        y.slice_mut(s![.., 1])?.assign(7.0)?;
        assert_eq!(y.to_vec()?, [4.0, 7.0, 16.0, 7.0]);
        Ok(())
    });
}

#[test]
fn elementwise_expressions_have_a_plan() {
    on_each_device_and_emulator(|device| {
        let (x, y) =
            (create_iota_tensor::<f32>(device, &[2, 2])?, create_ones_tensor(device, &[2, 2])?);
        let plan = (&x * 2.0 - &y).relu().plan(PlanOptions::default())?;
        assert_eq!(plan.kernels().len(), 1);
        assert_eq!(plan.run([&x, &y])?.to_vec()?, [0.0, 1.0, 3.0, 5.0]);
        assert_eq!(plan.run([&y, &x])?.to_vec()?, [2.0, 1.0, 0.0, 0.0]);
        assert_rejected(plan.run([&x]), "takes 2 operands, not 1");
        Ok(())
    });
}

#[test]
fn empty_axes_and_nan_follow_numpy() {
    on_each_device(|device| {
        let empty = create_ones_tensor::<f32>(device, &[3, 0])?;
        assert_all(&(empty.sum(1) + 1.0).eval()?, &[3], 1.0);
        assert_eq!(empty.softmax(1).eval()?.shape(), [3, 0]);
        assert_eq!(empty.max(0).eval()?.shape(), [0]);
        assert!(empty.mean(..).eval()?.item()?.is_nan());
        assert_rejected(empty.argmax(1).eval(), "argmax of no elements");

        let x = device.tensor_from_slice([4], &[1.0, f32::NAN, 9.0, f32::NAN])?;
        assert!(x.max(..).eval()?.item()?.is_nan() && x.min(0).eval()?.item()?.is_nan());
        assert_eq!(x.argmin(0).eval()?.item()?, 1);
        assert!(x.relu().eval()?.to_vec()?[1].is_nan());
        let masked = device.tensor_from_slice([3], &[1e30, f32::NEG_INFINITY, 1e30])?;
        assert_eq!((&masked * 0.3).softmax(0).eval()?.to_vec()?, [0.5, 0.0, 0.5]);
        Ok(())
    });
}

#[test]
fn types_convert_wrap_and_round_once() {
    on_each_device(|device| {
        let x = device.tensor_from_slice([4], &[-1.9, 3e10, f64::NAN, 257.0])?;
        assert_eq!(x.cast::<i32>().eval()?.to_vec()?, [-1, i32::MAX, 0, 257]);
        assert_eq!(x.cast::<bf16>().cast::<f32>().eval()?.to_vec()?[3], 256.0);
        let large = device.full([2], i64::MAX - 1)?;
        assert_all(&(&large + 3).eval()?, &[2], i64::MIN + 1);
        assert_eq!(large.max(0).scale(1).eval()?.item()?, i64::MAX - 1);
        // In f16 the square would overflow, and the sum would stall at 2048.
        let f16_values = device.full([5000], f16::from_f32(300.0))?;
        assert_eq!((&f16_values * &f16_values / 90_000).sum(0).eval()?.item()?.to_f32(), 5000.0);
        let sum = device.full([1 << 25], 0.1f32)?.sum(0).eval()?.item()?;
        assert!((sum / (0.1 * (1 << 25) as f32) - 1.0).abs() < 1e-5, "{sum}");
        Ok(())
    });
}

#[test]
fn complex_functions_keep_their_range_and_branch() {
    on_each_device(|device| {
        let values = [C64::new(-4.0, 0.0), C64::new(0.0, 0.0), C64::new(3e300, 4e300)];
        let z = device.tensor_from_slice([3], &values)?;
        assert_eq!(z.sqrt().eval()?.to_vec()?[..2], [C64::new(0.0, 2.0), C64::new(0.0, 0.0)]);
        assert_eq!(z.conj().sqrt().eval()?.to_vec()?[0], C64::new(0.0, -2.0));
        assert!((z.abs().eval()?.to_vec()?[2] / 5e300 - 1.0).abs() < 1e-15);
        assert!(((&z / &z).eval()?.to_vec()?[2] - 1.0).norm() < 1e-15);
        assert_eq!((C64::I * &z).im().eval()?.to_vec()?, [-4.0, 0.0, 3e300]);
        Ok(())
    });
}

#[test]
fn bad_expressions_are_errors() {
    on_each_device(|device| {
        let (x, y) =
            (create_ones_tensor::<f32>(device, &[2, 3])?, create_ones_tensor::<f32>(device, &[2])?);
        let (integers, z) =
            (create_ones_tensor::<i32>(device, &[2])?, create_ones_tensor::<C64>(device, &[2])?);
        assert_rejected((&x + &y).eval(), "shapes [2, 3] and [2] do not broadcast");
        assert_rejected(x.sum(2).eval(), "sum along axis 2, which shape [2, 3] does not have");
        assert_rejected(x.sum([1, 1]).eval(), "[1, 1] are not distinct axes");
        assert_rejected(x.sum(usize::MAX).eval(), "not distinct axes");
        assert_rejected(x.exp().keep_axes().eval(), "keep_axes must follow a reduction");
        assert_rejected((&integers / 2).eval(), "division does not take i32");
        assert_rejected((&integers * 0.5).eval(), "the number 0.5 is not a value of i32");
        assert_rejected((&integers + (1i64 << 40)).eval(), "is not a value of i32");
        assert_rejected((&x * C64::I).eval(), "is not a value of f32");
        assert_rejected(z.max(0).eval(), "max does not take c128");
        assert_rejected(Expr::<f32>::from(1.0).eval(), "on no device");
        assert_rejected(x.clone().assign(y.exp()), "its destination has [2, 3]");
        assert_rejected((0..9999).fold(x.exp(), |sum, _| sum + &x).eval(), "256 operations");
        let on_other_device = create_ones_tensor(&Device::new(einsmith_cpu::Cpu::default()), &[3])?;
        assert_rejected((&x + &on_other_device).eval(), "but another is on cpu");
        let long = create_ones_tensor::<f32>(device, &[1, 1])?;
        let (rows, columns) = (long.broadcast([1 << 40, 1])?, long.broadcast([1, 1 << 40])?);
        assert_rejected((&rows + &columns).sum(..).eval(), "has more than");
        Ok(())
    });
}

#[test]
fn tensors_are_gathered_and_concatenated() {
    on_each_device(|device| {
        let x = create_iota_tensor::<C64>(device, &[2, 3])?.slice(s![.., ..;-1])?;
        let indices = device.tensor(&array![[2, -3], [1, 1]])?;
        let taken = x.gather(1, &indices)?.re().eval()?.to_ndarray()?;
        assert_eq!(taken, array![[[0., 2.], [1., 1.]], [[3., 5.], [4., 4.]]].into_dyn());
        let row = x.gather(0, &device.full([], -1)?)?;
        assert_eq!(row.re().eval()?.to_vec()?, [5.0, 4.0, 3.0]);
        assert_eq!(x.gather(0, &device.zeros([0])?)?.shape(), [0, 3]);
        assert_rejected(
            x.gather(0, &indices),
            "index 2 is out of range for axis 0 of shape [2, 3]",
        );
        assert_rejected(x.gather(0, &device.full([1], i64::MIN)?), "is out of range");
        assert_rejected(x.gather(2, &indices), "gather along axis 2");

        // The row offsets of a large result are computed in a separate pass.
        let rows = device.arange::<i32>(3 << 19)?.reshape([3, 1 << 19])?;
        let taken = rows.gather(0, &device.tensor(&array![-1, 0, 1])?)?.to_vec()?;
        assert!(taken.into_iter().eq((2 << 19..3 << 19).chain(0..2 << 19)));

        let (a, b) =
            (create_iota_tensor::<i32>(device, &[2, 2])?, create_ones_tensor(device, &[2, 1])?);
        let concatenated =
            concatenate(1, [&a, &b, &create_ones_tensor(device, &[2, 0])?, &a.permute([1, 0])?])?;
        assert_eq!(concatenated.to_vec()?, [0, 1, 1, 0, 2, 2, 3, 1, 1, 3]);
        assert_rejected(concatenate(0, [&a, &b]), "part 0 is [2, 2], but part 1 is [2, 1]");
        assert_rejected(concatenate::<i32>(0, []), "at least one");
        Ok(())
    });
}

#[test]
fn tensors_are_generated() {
    on_each_device(|device| {
        assert_eq!(device.full([2], i64::MIN + 1)?.to_vec()?, [i64::MIN + 1; 2]);
        assert!(device.full([], C64::new(-1.0, -0.0))?.item()?.im.is_sign_negative());
        assert_eq!(device.eye::<i32>(3)?.to_vec()?, [1, 0, 0, 0, 1, 0, 0, 0, 1]);
        assert_eq!(device.arange::<f64>(3)?.to_vec()?, [0.0, 1.0, 2.0]);
        assert_rejected(device.eye::<f32>(usize::MAX), "has more than");
        assert_rejected(device.normal::<i32>([1], 0), "not i32");

        // SplitMix64's first outputs from the state 0.
        let first = [0xe220_a839_7b1d_cdaf_u64, 0x6e78_9e6a_a1b9_65f4];
        let expected = first.map(|bits| (bits >> 11) as f64 * 0.5f64.powi(53));
        assert_eq!(device.uniform::<f64>([2], 0)?.to_vec()?, expected);
        assert_ne!(device.uniform::<f64>([2], 1)?.to_vec()?, expected);
        let coarse = device.uniform::<bf16>([9999], 1)?;
        assert_eq!(coarse.max(0).eval()?.item()?.to_f32(), 255.0 / 256.0);

        let has_mean = |value: Expr<'_, f32>, expected: f32| -> Result<bool> {
            Ok((value.mean(0).eval()?.item()? - expected).abs() < 0.03)
        };
        let is_normal = |x: &Tensor<f32>| -> Result<bool> {
            let (early, late) = (x.slice(s![..-1])?, x.slice(s![1..])?);
            let moments =
                has_mean(x.re(), 0.0)? && has_mean(x * x, 1.0)? && has_mean(x.pow(4) / 3, 1.0)?;
            // Adjacent elements share a Box-Muller radius, which must not correlate their signs or
            // magnitudes.
            let product = || &early * &late;
            Ok(moments && has_mean(product(), 0.0)? && has_mean(product() * product(), 1.0)?)
        };
        assert!(is_normal(&device.normal([200_001], 5)?)?);
        assert!(is_normal(&device.normal::<f64>([200_001], 5)?.cast().eval()?)?);
        assert!(is_normal(&device.normal::<bf16>([200_001], 5)?.cast().eval()?)?);
        let z = device.normal::<C64>([200_000], 5)?;
        assert!(has_mean(z.abs().pow(2).cast(), 1.0)? && has_mean((z.re() * z.im()).cast(), 0.0)?);

        let word = first[0];
        let radius = (-2.0 * (word as f64 * 0.5f64.powi(64)).ln()).sqrt();
        let angle = f64::from((word >> 1) as i32) * std::f64::consts::PI * 0.5f64.powi(31);
        let actual = device.normal::<f32>([3], 0)?.to_vec()?;
        assert_eq!(actual.len(), 3);
        for (actual, expected) in
            actual.into_iter().zip([radius * angle.cos(), radius * angle.sin()])
        {
            assert!((f64::from(actual) - expected).abs() < 1e-6, "{actual} is not {expected}");
        }
        Ok(())
    });
}
