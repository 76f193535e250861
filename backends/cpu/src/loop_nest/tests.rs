//! Loop fusions on random views, for every instruction set, compared with ndarray.

use einsmith_core::internal::DeviceInternals;
use einsmith_core::{C32, C64, Device, Element, Expr, Result, Tensor, concatenate};
use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{ArrayD, Axis, s};

use crate::tests::cpus;

/// A view of small integers with a random axis order and random strides, and its values on the
/// host.
fn generate_view<T: Element>(
    device: &Device,
    rng: &mut Rng,
    shape: [usize; 3],
) -> Result<(Tensor<T>, ArrayD<C64>)> {
    let mut order = [0, 1, 2];
    if rng.bool() {
        rng.shuffle(&mut order);
    }
    let steps = order.map(|_| [1isize, 1, 1, 1, -1, 2][rng.usize(..6)]);
    let stored = [0, 1, 2].map(|axis| shape[order[axis]] * steps[axis].unsigned_abs());
    let mut generate_component = || f64::from(rng.i8(-60..60));
    let host = ArrayD::from_shape_simple_fn(&stored[..], || {
        T::from_complex(C64::new(generate_component(), generate_component()))
    });
    let slice_spec = s![..;steps[0], ..;steps[1], ..;steps[2]];
    let inverse_order =
        [0, 1, 2].map(|axis| order.iter().position(|&index| index == axis).unwrap());
    let values = host.slice(slice_spec).permuted_axes(inverse_order).mapv(T::to_complex).into_dyn();
    Ok((device.tensor(&host)?.slice(slice_spec)?.permute(inverse_order)?, values))
}

#[track_caller]
fn assert_equal<T: Element>(actual: Result<Tensor<T>>, expected: ArrayD<C64>) {
    let actual = actual.unwrap();
    assert!(actual.to_ndarray().unwrap() == expected.mapv(T::from_complex), "{actual:?}");
}

fn check<T: Element>(device: &Device, rng: &mut Rng) -> Result<()> {
    let mut shape =
        [rng.usize(1..4), rng.usize(1..40), [9, 70, 600][rng.usize(..3)] + rng.usize(..16)];
    if rng.u8(..8) == 0 {
        shape = [1, 2, rng.usize(17_000..40_000)];
    }
    rng.shuffle(&mut shape);
    let (x, a) = generate_view::<T>(device, rng, shape)?;
    let broadcast_shape = shape.map(|n| if rng.u8(..4) == 0 { 1 } else { n });
    let ((y, b), axis) = (generate_view::<T>(device, rng, broadcast_shape)?, rng.usize(..3));
    let mut target = device.zeros::<T>([shape[2], shape[0], shape[1]])?;
    target.slice_mut(s![.., .., ..])?.permute([1, 2, 0])?.assign(&x + &y)?;
    assert_equal(target.permute([1, 2, 0]), &a + &b);
    assert_equal((&x - &y).eval(), &a - &b);
    assert_equal(x.sum(axis).eval(), a.sum_axis(Axis(axis)));
    let concatenated = concatenate(axis, [&x, &y.broadcast(shape)?]);
    assert_equal(
        concatenated,
        ndarray::concatenate(Axis(axis), &[a.view(), b.broadcast(a.shape()).unwrap()]).unwrap(),
    );

    let indices =
        Vec::from_iter((0..rng.usize(1..=shape[axis].min(70))).map(|_| rng.usize(..shape[axis])));
    let signed = ndarray::Array::from_iter(indices.iter().map(|&index| index as i64));
    assert_equal(x.gather(axis, &device.tensor(&signed)?), a.select(Axis(axis), &indices));
    if !T::DTYPE.is_complex() {
        let max = a.fold_axis(Axis(axis), f64::MIN, |max, z| max.max(z.re)).mapv(C64::from);
        let max = max.insert_axis(Axis(axis));
        assert_equal((&x - x.max(axis).keep_axes()).eval(), &a - &max);
        let argmax = (&a - &max).map_axis(Axis(axis), |row| {
            C64::from(row.iter().position(|&z| z == C64::ZERO).unwrap() as f64)
        });
        assert_equal(x.argmax(axis).eval(), argmax);
    }
    Ok(())
}

#[test]
fn views_are_copied_reduced_and_gathered() -> Result<()> {
    for (index, device) in (0..).zip(cpus().into_iter().map(Device::new)) {
        for seed in 100 * index..100 * index + 60 {
            println!("seed {seed}");
            let checks = [
                check::<f32>,
                check::<f16>,
                check::<C32>,
                check::<i64>,
                check::<bf16>,
                check::<f64>,
            ];
            checks[seed as usize % checks.len()](&device, &mut Rng::with_seed(seed))?;
        }
    }
    Ok(())
}

#[test]
fn a_broadcast_vector_is_either_argument_of_arithmetic() -> Result<()> {
    for device in cpus().into_iter().map(Device::new) {
        let shapes = [[5, 16], [70, 37], [130, 131], [3, 16_390]].into_iter();
        for (shape @ [_, columns], axis) in shapes.flat_map(|shape| [(shape, 0), (shape, 1)]) {
            let mut vector_shape = shape;
            vector_shape[axis] = 1;
            let a = ndarray::Array::from_shape_fn(shape, |(i, j)| (i * columns + j + 1) as f32);
            let b = ndarray::Array::from_shape_fn(vector_shape, |(i, j)| (i + j) as f32 + 0.3);
            let (mut x, y) = (device.tensor(&a)?, device.tensor(&b)?);
            let actual = [&x + &y, &y + &x, &x - &y, &y - &x, &x * &y, &y * &x, &x / &y, &y / &x];
            let expected = [&a + &b, &b + &a, &a - &b, &b - &a, &a * &b, &b * &a, &a / &b, &b / &a];
            for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
                assert!(
                    actual.eval()?.to_ndarray()? == expected.into_dyn(),
                    "{index} on {shape:?}"
                );
            }
            x.accumulate(1.0, &y.broadcast(shape)?)?;
            assert!(x.to_ndarray()? == (&a + &b).into_dyn(), "in place on {shape:?}");
        }
    }
    Ok(())
}

#[test]
fn max_and_min_propagate_a_nan_at_any_index() -> Result<()> {
    for device in cpus().into_iter().map(Device::new) {
        let eye = device.eye::<f32>(101)?;
        let x = eye.select(f64::NAN, &eye).eval()?;
        assert!(
            (x.max(1).eval()?.to_vec()?.iter().chain(&x.min(1).eval()?.to_vec()?))
                .all(|x: &f32| x.is_nan())
        );
        assert!(x.argmax(1).eval()?.to_vec()?.into_iter().eq(0..101));
    }
    Ok(())
}

#[test]
fn special_arguments_match_the_standard_library() -> Result<()> {
    let sizes =
        [0.0, 1e-40, 1.0, 2.0, 1e5, 2f32.powi(31), 2f32.powi(63), 3e38, f32::INFINITY, f32::NAN];
    let values = ndarray::Array::from_iter(sizes.into_iter().flat_map(|x| [x, -x]));
    let pairs = || values.iter().flat_map(|&x| values.iter().map(move |&y| (x, y)));
    for device in cpus().into_iter().map(Device::new) {
        let y = device.tensor(&values)?;
        let x = device.tensor(&values.view().insert_axis(Axis(1)))?.broadcast([values.len(); 2])?;
        let check = |actual: Expr<'_, f32>, function: fn(f32, f32) -> f32| -> Result<()> {
            for (actual, (x, y)) in actual.eval()?.to_vec()?.into_iter().zip(pairs()) {
                let expected = function(x, y);
                let is_close = actual.to_bits().abs_diff(expected.to_bits()) <= 2;
                assert!(
                    is_close || (actual.is_nan() && expected.is_nan()),
                    "{x} and {y} give {actual}, not {expected}"
                );
            }
            Ok(())
        };
        check(x.sin(), |x, _| x.sin())?;
        check(x.cos(), |x, _| x.cos())?;
        check(x.pow(&y), f32::powf)?;
        check(x.pow(2), |x, _| x.powf(2.0))?;
        check(x.pow(3), |x, _| x.powf(3.0))?;
        let z = device.tensor(&ndarray::Array::from_iter(pairs().map(|(x, y)| C32::new(x, y))))?;
        check(z.abs(), f32::hypot)?;
        assert_eq!(y.cast::<i32>().eval()?.to_vec()?, values.mapv(|x| x as i32).to_vec());
        assert_eq!(y.cast::<i64>().eval()?.to_vec()?, values.mapv(|x| x as i64).to_vec());
    }
    Ok(())
}

#[test]
fn uncached_rows_are_computed_in_prefetch_chunks() -> Result<()> {
    let device = Device::new(crate::Cpu::default());
    let x = device.arange::<i32>(2500 * 1001)?.reshape([2500, 1001])?;
    let actual = (&x - x.min(1).keep_axes()).cast::<f64>().eval()?.to_vec()?;
    assert!(actual.into_iter().eq((0..2500 * 1001).map(|index| f64::from(index % 1001))));
    for columns in [1001, 100] {
        let x = x.cast::<f64>().eval()?.reshape([2500 * 1001 / columns, columns])?;
        let actual = (&x - x.min(1).keep_axes()).eval()?.to_vec()?;
        assert!(actual.into_iter().eq((0..x.len()).map(|index| (index % columns) as f64)));
    }
    Ok(())
}
