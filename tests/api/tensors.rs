//! Making, viewing and writing tensors.

use std::assert_matches;

use einsmith::ndarray::{Array3, ShapeBuilder, array};
use einsmith::{
    C64, Device, Error, MAX_RANK, Pooling, Result, Tensor, concatenate, einsum, einsum_arrays,
    linalg, matmul, s,
};
use einsmith_core::internal::DeviceInternals;

use crate::{
    assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device,
    on_each_device_and_emulator,
};

#[test]
fn arrays_of_any_strides_round_trip() {
    let array = Array3::from_shape_fn((4, 5, 6).f(), |(i, j, k)| (100 * i + 10 * j + k) as i64);
    let row = array.slice(s![1..2, .., 2..3]);
    on_each_device_and_emulator(|device| {
        for view in [
            array.view(),
            array.view().permuted_axes([1, 2, 0]),
            array.slice(s![..;-1, .., ..;-1]),
            array.slice(s![1..;2, ..;-2, 1..4]),
            array.slice(s![.., 2..2, ..]),
            row.broadcast((3, 5, 2)).unwrap(),
        ] {
            assert_eq!(device.tensor(&view)?.to_ndarray()?, view.into_dyn());
        }
        Ok(())
    });
}

#[test]
fn owned_elements_become_a_tensor_like_any_other() {
    on_each_device_and_emulator(|device| {
        let mut x = device.tensor_from_owned([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
        x.accumulate(1.0, &device.tensor_from_owned([2, 2], [10.0f32; 4])?)?;
        let row = x.slice(s![1, ..])?;
        drop(x);
        assert_eq!(row.to_vec()?, [13.0, 14.0]);
        assert!(device.tensor_from_owned([0, 3], Vec::<f32>::new())?.is_empty());
        let error = device.tensor_from_owned([2, 3], vec![1; 5]).err();
        assert_eq!(error, Some(Error::Shape("shape [2, 3] has 6 elements, not 5".into())));
        Ok(())
    });
}

#[test]
fn views_compose() {
    on_each_device(|device| {
        let cube = create_iota_tensor::<f32>(device, &[2, 3, 3])?;
        assert_eq!(cube.diagonal(1, 2)?.slice(s![-1, ..;-1])?.to_vec()?, [17.0, 13.0, 9.0]);
        let columns = cube.slice(s![0, ..2, ..])?.permute([1, 0])?;
        assert_eq!(columns.reshape([6])?.to_vec()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);

        let z = device.tensor(&array![C64::new(1.0, 2.0), C64::new(3.0, -4.0)])?;
        assert_eq!(z.conj().slice(s![1])?.item()?, C64::new(3.0, 4.0));
        assert_eq!(einsum("i,i", [&z.conj(), &z]).eval()?.item()?, C64::new(30.0, 0.0));
        assert_eq!(z.conj().conj().to_vec()?, z.to_vec()?);
        Ok(())
    });
}

#[test]
fn a_write_is_not_visible_in_a_clone_or_a_view() {
    on_each_device_and_emulator(|device| {
        let mut matrix = create_iota_tensor::<f64>(device, &[2, 2])?;
        let (clone, row) = (matrix.clone(), matrix.slice(s![1, ..])?);
        matrix.accumulate(10.0, einsum("ij->ji", [&clone]))?;
        matrix.slice_mut(s![0, ..;-1])?.assign(&row)?;
        assert_eq!(matrix.to_vec()?, [3.0, 2.0, 21.0, 33.0]);
        assert_eq!(clone.to_vec()?, [0.0, 1.0, 2.0, 3.0]);
        Ok(())
    });
}

#[test]
fn a_write_to_a_broadcast_or_conjugated_tensor_changes_only_what_it_names() {
    on_each_device(|device| {
        let mut repeated = create_iota_tensor::<i32>(device, &[2])?.broadcast([2, 2])?;
        repeated.slice_mut(s![0, 1])?.assign(&device.full([], 7)?)?;
        assert_eq!(repeated.to_vec()?, [0, 7, 0, 1]);

        let mut conjugated = device.full([2], C64::I)?.conj();
        conjugated.slice_mut(s![0])?.accumulate(C64::ONE, &device.full([], 3.0 * C64::I)?)?;
        assert_eq!(conjugated.to_vec()?, [2.0 * C64::I, -C64::I]);
        Ok(())
    });
}

#[test]
fn a_write_that_cannot_reach_the_source_tensor_is_an_error() {
    on_each_device(|device| {
        let source = create_iota_tensor::<f64>(device, &[2, 2])?;
        type CreateView = fn(&Tensor<f64>) -> Result<Tensor<f64>>;
        let views: [CreateView; _] = [
            |tensor| tensor.slice(s![.., ..1]),
            |tensor| tensor.diagonal(0, 1)?.reshape([2, 1]),
            |tensor| tensor.permute([1, 0]),
            |tensor| tensor.reshape([4, 1]),
            |tensor| tensor.broadcast([2, 2]),
            |tensor| Ok(tensor.conj()),
        ];
        for view in views {
            assert_rejected(view(&source)?.assign(2.0), "slice_mut");
            assert_rejected(view(&source)?.accumulate(1.0, 2.0), "slice_mut");
            assert_rejected(view(&source)?.slice_mut(s![0, ..]), "slice_mut");
            assert_rejected(view(&source)?.permute_mut([1, 0]), "slice_mut");
            assert_rejected(view(&source)?.diagonal_mut(0, 1), "slice_mut");
            assert_rejected(view(&source)?.reshape_mut([4]), "slice_mut");
        }
        // This reshape copies, so no memory is shared.
        assert_rejected(source.permute([1, 0])?.reshape([4])?.assign(2.0), "reshape_mut");
        let reshaped = create_ones_tensor::<f64>(device, &[4])?.reshape([2, 2])?;
        assert_rejected(reshaped.slice(s![0, ..])?.assign(2.0), "slice_mut");
        assert_eq!(source.to_vec()?, [0.0, 1.0, 2.0, 3.0]);
        Ok(())
    });
}

#[test]
fn a_clone_of_a_view_and_a_view_without_a_source_are_writable() {
    on_each_device(|device| {
        let mut matrix = create_iota_tensor::<i32>(device, &[4])?.reshape([2, 2])?;
        let (snapshot, mut old_row) = (matrix.clone(), matrix.slice(s![1, ..])?);
        let mut cloned_row = old_row.clone();
        cloned_row.assign(7)?;
        let mut flattened = matrix.permute([1, 0])?.reshape([4])?;
        flattened.accumulate(2, 1)?;
        matrix.accumulate(1, &matrix.permute([1, 0])?)?;
        old_row.accumulate(1, 10)?;
        assert_eq!(snapshot.to_vec()?, [0, 1, 2, 3]);
        assert_eq!(cloned_row.to_vec()?, [7, 7]);
        assert_eq!(flattened.to_vec()?, [1, 5, 3, 7]);
        assert_eq!(matrix.to_vec()?, [0, 3, 3, 6]);
        assert_eq!(old_row.to_vec()?, [12, 13]);
        Ok(())
    });
}

#[test]
fn mutable_views_compose_and_write_to_their_tensor() {
    on_each_device(|device| {
        let mut matrix = device.zeros::<i32>([2, 3])?;
        matrix.permute_mut([1, 0])?.assign(&create_iota_tensor(device, &[3, 2])?)?;
        assert_eq!(matrix.to_vec()?, [0, 2, 4, 1, 3, 5]);
        matrix.diagonal_mut(0, 1)?.accumulate(1, 10)?;
        matrix.reshape_mut([6])?.slice_mut(s![2..4])?.assign(-1)?;
        assert_eq!(matrix.to_vec()?, [10, 2, -1, -1, 13, 5]);

        let mut block = matrix.permute_mut([1, 0])?.slice(s![1.., ..])?;
        block.diagonal_mut(0, 1)?.assign(8)?;
        block.permute_mut([1, 0])?.slice_mut(s![0, 1])?.reshape_mut([1])?.assign(9)?;
        assert_rejected(block.reshape_mut([4]), "without a copy");
        assert_eq!(matrix.to_vec()?, [10, 8, 9, -1, 13, 8]);

        let mut transposed = create_iota_tensor::<i32>(device, &[2, 2])?.permute([1, 0])?;
        transposed.reshape_mut([4])?.slice_mut(s![1])?.assign(7)?;
        assert_eq!(transposed.to_vec()?, [0, 7, 1, 3]);
        Ok(())
    });
}

#[test]
fn invalid_arguments_are_rejected_before_work_on_a_huge_broadcast() {
    on_each_device(|device| {
        let table = create_iota_tensor::<f32>(device, &[3])?;
        let broadcast_indices = |values: [i64; 2], count: usize| {
            device.tensor_from_slice([2], &values)?.broadcast([count, 2])
        };
        assert_rejected(table.gather(0, &broadcast_indices([0, 3], 1 << 39)?), "index 3 is out");
        assert_rejected(table.gather(0, &broadcast_indices([0, 2], 1 << 50)?), "out of memory");
        assert_eq!(
            table.gather(0, &broadcast_indices([-1, 1], 2)?)?.to_vec()?,
            [2.0, 1.0, 2.0, 1.0]
        );
        assert_all(&table.gather(0, &broadcast_indices([-1, 2], 1 << 20)?)?, &[1 << 20, 2], 2.0);

        let mut huge = create_ones_tensor::<f32>(device, &[])?.broadcast([1, 1, 1 << 50])?;
        assert_rejected(huge.slice_mut(s![1, .., ..]), "out of range");
        assert_rejected(Pooling::new([1 << 40]).stride([1]).padding([1]).max(&huge), "more than");
        Ok(())
    });
}

#[test]
fn a_rejected_write_leaves_the_destination_unchanged() {
    on_each_device_and_emulator(|device| {
        let mut target = create_ones_tensor::<f32>(device, &[2, 2])?;
        let shared = target.clone();
        assert_rejected(
            target.assign(&create_ones_tensor(device, &[3])?),
            "its destination has [2, 2]",
        );
        assert_rejected(target.accumulate(2.0, einsum("i", [&shared])), "has 2 axes");
        assert_all(&target, &[2, 2], 1.0);
        Ok(())
    });
}

#[test]
fn an_empty_sum_leaves_beta_times_the_destination() {
    on_each_device_and_emulator(|device| {
        let (left, right) =
            (create_ones_tensor::<f32>(device, &[2, 0])?, create_ones_tensor(device, &[0, 3])?);
        let mut target = create_ones_tensor(device, &[2, 3])?;
        target.accumulate(4.0, matmul(&left, &right).scale(5.0))?;
        assert_all(&target, &[2, 3], 4.0);
        Ok(())
    });
}

#[test]
fn matmul_follows_numpy() {
    on_each_device(|device| {
        let product = |left, right| {
            matmul(&create_ones_tensor::<f32>(device, left)?, &create_ones_tensor(device, right)?)
                .eval()
        };
        assert_all(&product(&[3], &[3])?, &[], 3.0);
        assert_all(&product(&[3], &[2, 3, 4])?, &[2, 4], 3.0);
        assert_all(&product(&[2, 4, 3], &[3])?, &[2, 4], 3.0);
        assert_all(&product(&[5, 1, 4, 3], &[2, 3, 6])?, &[5, 2, 4, 6], 3.0);
        assert_rejected(product(&[2, 1], &[3, 2]), "the inner extents differ");
        assert_rejected(product(&[], &[3]), "has no axes");
        Ok(())
    });
}

#[test]
fn integers_wrap_in_scales_too() {
    on_each_device(|device| {
        let mut total = device.full([], i32::MAX)?;
        let half = device.full([2], 1 << 30)?;
        total.accumulate(2, einsum("i->", [&half]).scale(1 << 16).scale(1 << 16))?;
        assert_eq!(total.item()?, -2);
        Ok(())
    });
}

#[test]
fn the_rank_limit_is_inclusive() {
    on_each_device(|device| {
        let shape: Vec<_> = (0..MAX_RANK).map(|axis| if axis % 16 == 0 { 2 } else { 1 }).collect();
        let tensor = create_iota_tensor::<f32>(device, &shape)?;
        let sums = einsum("a...,a...->...", [&tensor, &tensor]).eval()?;
        assert_eq!((sums.rank(), sums.to_vec()?[7]), (MAX_RANK - 1, 7.0 * 7.0 + 15.0 * 15.0));
        assert_rejected(device.zeros::<f32>([1; MAX_RANK + 1]), "64 axes");
        Ok(())
    });
}

fn check_out_of_memory_errors(device: &Device) -> Result<()> {
    let long = create_ones_tensor::<f32>(device, &[])?.broadcast([1 << 27])?;
    let square = long.broadcast([1 << 27; 2])?;
    let (one, indices) = (array![1f32], device.full([], 0)?.broadcast([1 << 20])?);
    let on_host = one.broadcast(1 << 27).unwrap();
    let results = [
        einsum("i,j->ij", [&long, &long]).eval().map(drop),
        (&square + 1.0).eval().map(drop),
        square.to_vec().map(drop),
        square.gather(0, &indices).map(drop),
        concatenate(0, [&square, &square]).map(drop),
        Pooling::new([1]).max(&square.reshape([1, 1 << 27, 1 << 27])?).map(drop),
        device.eye::<f32>(1 << 27).map(drop),
        device.arange::<f32>(1 << 54).map(drop),
        device.normal::<f32>(square.shape(), 1).map(drop),
        einsum_arrays("i,j->ij", &[&on_host, &on_host]).map(drop),
        linalg::qr(&square).map(drop),
    ];
    for (index, result) in results.into_iter().enumerate() {
        assert_matches!(result, Err(Error::OutOfMemory { .. }), "call {index}");
    }
    Ok(())
}

#[test]
fn a_device_still_works_after_running_out_of_memory() {
    on_each_device(|device| {
        check_out_of_memory_errors(device)?;
        assert_all(&create_ones_tensor::<f32>(device, &[3])?, &[3], 1.0);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_result_that_is_too_large_for_a_grid_is_out_of_memory_too() {
    let settings = einsmith_gpu::Settings { cache_directory: None, pool: true };
    let gpu =
        einsmith_gpu::Gpu::with_settings(einsmith_emulator::MockDriver::new(1 << 36), settings);
    check_out_of_memory_errors(&Device::new(gpu)).unwrap();
}

#[test]
fn tensors_move_between_devices_only_when_asked() {
    let other = einsmith::Device::new(einsmith_cpu::Cpu::default());
    on_each_device_and_emulator(|device| {
        let (local, remote) =
            (create_iota_tensor::<f64>(device, &[3])?, create_iota_tensor(&other, &[3])?);
        assert_rejected(einsum("i,i", [&local, &remote]).eval(), "but operand 1 is on");
        assert_eq!(einsum("i,i", [&local, &remote.to_device(device)?]).eval()?.item()?, 5.0);
        Ok(())
    });
}
