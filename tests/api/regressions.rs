//! Regression tests for bugs that users have reported against other libraries, where the
//! conformance cases are too small to show them or cannot express them.

use std::thread;

use einsmith::internal::DeviceName;
use einsmith::ndarray::{Array2, ArrayView, ShapeBuilder, array};
use einsmith::{
    C32, Convolution, Device, Element, Network, PlanOptions, Result, bf16, einsum, f16, matmul, s,
};
use einsmith_core::internal::NetworkInternals;
use itertools::Itertools;

use crate::{
    assert_all, assert_rejected, create_iota_tensor, create_ones_tensor, on_each_device,
    on_each_device_and_emulator,
};

#[test]
fn a_dot_product_is_written_to_a_scalar() {
    on_each_device_and_emulator(|device| {
        let (x, y) = (device.tensor(&array![1.0, 2.0])?, device.tensor(&array![5.0, 7.0])?);
        let mut scalar = device.full([], f64::NAN)?;
        scalar.assign(einsum("k,k->", [&x, &y]))?;
        assert_eq!(scalar.item()?, 19.0);
        Ok(())
    });
}

#[test]
fn many_axes_of_two_are_reversed() {
    on_each_device(|device| {
        let rank = if device.name() == "cpu" { 20 } else { 26 };
        let tensor = device.arange::<i32>(1 << rank)?.reshape(vec![2; rank])?;
        let reversed = tensor.permute((0..rank).rev().collect_vec())?;
        let expected = (0..1u32 << rank).map(|index| (index.reverse_bits() >> (32 - rank)) as i32);
        assert!(reversed.to_vec()?.into_iter().eq(expected));
        Ok(())
    });
}

#[test]
fn overlapping_windows_are_multiplied() {
    let windows = ArrayView::from_shape((2, 2).strides((1, 1)), &[2f32, 3.0, 5.0]).unwrap();
    on_each_device_and_emulator(|device| {
        let windows = device.tensor(&windows)?;
        assert_eq!(matmul(&windows, &windows).eval()?.to_vec()?, [13.0, 21.0, 21.0, 34.0]);
        Ok(())
    });
}

#[test]
fn the_batch_count_may_exceed_the_grid_limit() {
    on_each_device(|device| {
        let (left, right) = (
            create_ones_tensor::<f32>(device, &[200_000, 2, 3])?,
            create_ones_tensor(device, &[200_000, 3, 1])?,
        );
        assert_all(&matmul(&left, &right).eval()?, &[200_000, 2, 1], 3.0);
        Ok(())
    });
}

#[test]
fn a_network_of_eight_is_contracted_in_pairs() {
    let network = Network::parse("abw,bcp,cap,pqx,deq,efy,fdr,rsz->wxyz", [[8; 3]; 8]).unwrap();
    on_each_device(|device| {
        let plan = network.plan::<f64>(device, PlanOptions::default())?;
        assert!(plan.multiply_adds() < 1e6 && plan.peak_bytes() < 1 << 20, "{plan}");
        assert_all(&plan.run([&create_ones_tensor(device, &[8; 3])?; 8])?, &[8; 4], 8f64.powi(10));
        Ok(())
    });
}

#[test]
fn the_small_operand_is_scaled_first() {
    let shapes = [&[10, 2, 50][..], &[10, 50, 300], &[10, 50]];
    assert_eq!(Network::parse("nhs,nsd,ns->nhd", shapes).unwrap().find_path()[0], (0, 2));
}

#[test]
fn a_mismatch_names_its_label() {
    let message = "label i is 5 in operand 0 [3, 5, 2] but 3 in operand 1 [3, 5, 2]";
    assert_rejected(Network::parse("nic,ioc->noc", [[3, 5, 2]; 2]), message);
    assert_rejected(Network::parse("ii->i", [[0, 3]]), "label i is both 0 and 3");
}

#[test]
fn irregular_strides_give_the_product_of_dense_copies() {
    on_each_device(|device| {
        let block = create_iota_tensor::<f32>(device, &[2, 3, 2, 3])?;
        for left in [
            block.slice(s![..1, 0, .., ..])?.broadcast([4, 2, 3])?,
            block.permute([0, 2, 1, 3])?,
            create_iota_tensor(device, &[3, 1])?.permute([1, 0])?,
            block.slice(s![1, ..;-1, 0, ..;-1])?,
        ] {
            let batch = &left.shape()[..left.rank() - 2];
            let right = create_iota_tensor(device, &[batch, &[3, 2]].concat())?;
            let dense = device.tensor_from_slice(left.shape(), &left.to_vec()?)?;
            let [viewed, copied] =
                [&left, &dense].map(|left| matmul(left, &right).eval()?.to_vec());
            assert_eq!(viewed?, copied?, "{:?}", left.strides());
        }
        Ok(())
    });
}

#[test]
fn beta_zero_does_not_read_the_destination() {
    on_each_device_and_emulator(|device| {
        let mut target = device.full([5, 7], f32::NAN)?;
        target.accumulate(
            0.0,
            matmul(&create_ones_tensor(device, &[5, 3])?, &create_ones_tensor(device, &[3, 7])?),
        )?;
        assert_all(&target, &[5, 7], 3.0);
        Ok(())
    });
}

#[test]
fn broadcasting_copies_nothing() {
    on_each_device(|device| {
        let (rows, matrix) = (
            create_ones_tensor::<f32>(device, &[4096, 1, 512])?,
            create_ones_tensor(device, &[1, 512, 512])?,
        );
        let plan = matmul(&rows, &matrix).plan(PlanOptions::default())?;
        assert!(plan.peak_bytes() < 64 << 20, "{plan}");
        Ok(())
    });
}

#[test]
fn f32_keeps_all_of_its_bits() {
    on_each_device(|device| {
        let (matrix, identity) =
            (device.full([256, 256], 4097f32)?, device.tensor(&Array2::eye(256))?);
        assert_all(&matmul(&matrix, &identity).eval()?, &[256, 256], 4097.0);
        let images = device.full([8, 256, 16, 16], 4097f32)?;
        let filters = identity.reshape([256, 256, 1, 1])?;
        assert_all(&Convolution::new().forward(&images, &filters).eval()?, images.shape(), 4097.0);
        Ok(())
    });
}

#[test]
fn partial_sums_are_not_kept_in_16_bits() {
    let f16_values =
        Array2::from_shape_fn((8, 16384), |(_, k)| if k < 8192 { 64.0 } else { -64.0 });
    on_each_device(|device| {
        let rows = device.tensor(&f16_values.mapv(f16::from_f32))?;
        assert_all(
            &matmul(&rows, &create_ones_tensor(device, &[16384, 8])?).eval()?,
            &[8, 8],
            f16::ZERO,
        );
        let count = einsum("k->", [&create_ones_tensor::<bf16>(device, &[1 << 16])?]).eval()?;
        assert_eq!(count.item()?.to_f32(), 65536.0);
        Ok(())
    });
}

#[test]
fn f16_subnormals_are_not_flushed() {
    let scaling = (Array2::eye(64) * 1024.0).mapv(f16::from_f32);
    on_each_device(|device| {
        let tiny = device.full([64, 64], f16::from_f32(2f32.powi(-16)))?;
        let product = matmul(&tiny, &device.tensor(&scaling)?).eval()?;
        assert_all(&product, &[64, 64], f16::from_f32(2f32.powi(-6)));
        Ok(())
    });
}

#[test]
fn a_filter_may_be_strided() {
    on_each_device(|device| {
        let input = device.tensor(&array![[[1f32, 2.0, 3.0, 4.0]]])?;
        let filter = device.tensor(&array![[[1.0, 9.0, 2.0, 9.0]]])?.slice(s![.., .., ..;2])?;
        assert_eq!(Convolution::new().forward(&input, &filter).eval()?.to_vec()?, [5.0, 8.0, 11.0]);
        Ok(())
    });
}

#[test]
fn a_convolution_may_have_many_images_and_channels() {
    on_each_device(|device| {
        let (images, filters) = (
            create_ones_tensor::<f32>(device, &[16384, 2, 1, 1])?,
            create_ones_tensor(device, &[1024, 2, 1, 1])?,
        );
        let result = Convolution::new().forward(&images, &filters).eval()?;
        assert_all(&result, &[16384, 1024, 1, 1], 2.0);
        Ok(())
    });
}

/// The matrices are large enough for a vendor's GEMM and for matrix instructions.
#[test]
fn large_views_may_start_at_any_element() {
    fn check<T: Element>(device: &Device) -> Result<()> {
        let extent = if device.name() == "cpu" { 64 } else { 1024 };
        let len = extent * extent;
        let value = |i: usize| T::from_complex(((i % 251 % 3) as f64 - 1.0).into());
        let values = (0..len + 4).map(value).collect_vec();
        let full = device.tensor_from_slice([values.len()], &values)?;
        for start in [1, 2, 4] {
            let view = full.slice(s![start..start + len])?.reshape([extent, extent])?;
            let copy = device.tensor_from_slice([extent, extent], &values[start..][..len])?;
            let expected = matmul(&copy, &copy).eval()?.to_vec()?;
            assert!(matmul(&view, &view).eval()?.to_vec()? == expected, "from {start}");
            let plan = matmul(&view, &view).plan(PlanOptions::default())?;
            assert!(plan.run([&view, &view])?.to_vec()? == expected, "planned, from {start}");
        }
        Ok(())
    }
    on_each_device(|device| {
        check::<f16>(device).and(check::<f32>(device)).and(check::<C32>(device))
    });
}

#[test]
fn an_unaligned_view_gives_the_product_of_an_aligned_one() {
    on_each_device(|device| {
        let shifted = create_iota_tensor::<f16>(device, &[16])?.slice(s![1..])?.reshape([3, 5])?;
        let sums =
            matmul(&shifted, &create_ones_tensor(device, &[5, 7])?).eval()?.slice(s![.., -1])?;
        assert_eq!(sums.to_vec()?, [15.0, 40.0, 65.0].map(f16::from_f32));
        Ok(())
    });
}

#[test]
fn detection_falls_back_to_the_cpu_and_reports_errors() {
    let statuses = einsmith::devices().collect_vec();
    assert_eq!(statuses.last().map(|status| status.name), Some(DeviceName::Cpu));
    for status in statuses.into_iter().filter(|status| status.outcome.is_err()) {
        assert_rejected(status.outcome, &format!("{} is not usable: ", status.name));
    }
    assert_all(&create_ones_tensor::<f32>(&einsmith::detect().unwrap(), &[2]).unwrap(), &[2], 1.0);
    assert_rejected(einsmith::device("cuda:99"), "cuda:99 is not usable");
}

#[test]
fn a_result_outlives_its_inputs_and_its_thread() {
    on_each_device(|device| {
        let handle = device.clone();
        let producer = thread::spawn(move || {
            let matrix = create_ones_tensor::<f32>(&handle, &[200, 200])?;
            matmul(&matrix, &matrix).eval()
        });
        let product = producer.join().unwrap()?;
        // This reuses the memory of the inputs.
        device.full([200, 200], f32::NAN)?;
        thread::spawn(move || assert_all(&product, &[200, 200], 200.0)).join().unwrap();
        Ok(())
    });
}

#[test]
fn labels_may_be_any_symbol_that_opt_einsum_generates() {
    on_each_device(|device| {
        let left = device.tensor(&array![[1, 2], [3, 4]])?;
        let right = device.tensor(&array![[5, 6], [7, 8]])?;
        for notation in ["ÀÁ,ÁÂ->ÀÂ", "×\u{300},\u{300}\u{2003}", "zα,α\u{10000}"] {
            assert_eq!(einsum(notation, [&left, &right]).eval()?.to_vec()?, [19, 22, 43, 50]);
        }
        assert_eq!(einsum("Áz", [&left]).eval()?.to_vec()?, [1, 3, 2, 4]);
        assert_rejected(einsum("ÀÁ->Â", [&left]).eval(), "output label Â is in no operand");
        assert_rejected(einsum("À\u{a0}", [&left]).eval(), "is not a label");
        Ok(())
    });
    let get_symbol = |index: u32| char::from_u32(0xc0 + index).unwrap();
    let notation = (0..50_000).map(|i| format!("{}{}", get_symbol(i), get_symbol(i + 1))).join(",");
    assert_eq!(Network::parse(&notation, vec![[2, 2]; 50_000]).unwrap().output(), [0, 50_000]);
}
