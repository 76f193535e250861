//! Tests that take up to 9 GB, or the whole of a GPU's memory. They run one at a time, with
//! `cargo test --test api -- --ignored`.

use std::assert_matches;

use einsmith::linalg::qr;
use einsmith::{
    Convolution, DType, Device, Element, Error, Expr, PlanOptions, Result, Tensor, einsum, f16,
    matmul, s,
};
use einsmith_core::internal::DeviceInternals;
use einsmith_core::testing::DeviceTesting;
use parking_lot::Mutex;

use crate::{assert_all, create_ones_tensor, on_each_device};

/// Its square is just over 2³¹.
const EXTENT: usize = 46341;

fn run_exclusively(test: impl Fn(&Device) -> Result<()>) {
    static EXCLUSIVE: Mutex<()> = Mutex::new(());
    let _guard = EXCLUSIVE.lock();
    on_each_device(test);
}

/// The values 1 to `period`, repeated. An index that has overflowed reads another value.
fn generate_periodic_values(len: usize, period: usize) -> Vec<f16> {
    (0..len).map(|index| f16::from_f32((index % period + 1) as f32)).collect()
}

/// Checks the result of `eval` at the baseline level, and then that of a plan.
fn check_eval_and_plan<T: Element>(
    expression: Expr<'_, T>,
    operands: &[&Tensor<T>],
    check: impl Fn(Tensor<T>) -> Result<()>,
) -> Result<()> {
    check(expression.clone().eval()?)?;
    check(expression.plan(PlanOptions::default())?.run(operands.iter().copied())?)
}

/// The last row of a matrix, and then its last column.
fn download_last_row_and_column<T: Element>(matrix: &Tensor<T>) -> Result<Vec<T>> {
    Ok([matrix.slice(s![-1, ..])?.to_vec()?, matrix.slice(s![.., -1])?.to_vec()?].concat())
}

/// The [`download_last_row_and_column`] of an outer product.
fn compute_last_row_and_column(column: &[f16], row: &[f16], factor: f32) -> Vec<f16> {
    let edge = |along: &[f16], across: &[f16]| {
        let last = across[across.len() - 1] * f16::from_f32(factor);
        along.iter().map(|&value| value * last).collect::<Vec<_>>()
    };
    [edge(row, column), edge(column, row)].concat()
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn a_product_may_have_more_than_2_to_the_31_elements() {
    run_exclusively(|device| {
        for [m, n, k] in [[EXTENT, EXTENT, 1], [EXTENT, EXTENT, 17], [65536 + 128, 65536, 32]] {
            let (column, row) = (generate_periodic_values(m, 7), generate_periodic_values(n, 5));
            let left =
                device.tensor_from_slice([m, 1], &column)?.broadcast([m, k])?.contiguous()?;
            let right = device.tensor_from_slice([1, n], &row)?.broadcast([k, n])?.contiguous()?;
            check_eval_and_plan(matmul(&left, &right), &[&left, &right], |product| {
                assert!(
                    download_last_row_and_column(&product)?
                        == compute_last_row_and_column(&column, &row, k as f32),
                    "k = {k}"
                );
                assert_eq!(product.min(..).eval()?.item()?.to_f32(), k as f32);
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn an_operand_may_have_more_than_2_to_the_31_elements() {
    run_exclusively(|device| {
        let (column, row) =
            (generate_periodic_values(EXTENT, 7), generate_periodic_values(EXTENT, 5));
        let [u, v] = [&column, &row].map(|values| device.tensor_from_slice([EXTENT], values));
        let (u, v) = (u?, v?);
        let matrix = einsum("i,j->ij", [&u, &v]).eval()?;
        check_eval_and_plan(einsum("ij->ji", [&matrix]), &[&matrix], |transposed| {
            assert!(
                download_last_row_and_column(&transposed)?
                    == compute_last_row_and_column(&row, &column, 1.0)
            );
            Ok(())
        })?;
        let reversed = matrix.slice(s![..;-1, ..;-1])?.contiguous()?;
        assert!(
            reversed.slice(s![0, ..;-1])?.to_vec()?
                == download_last_row_and_column(&matrix)?[..EXTENT]
        );
        drop(reversed);

        // These columns pick the last of the matrix's rows or columns.
        let mut picks = device.zeros::<f16>([EXTENT, 16])?;
        picks.slice_mut(s![-1, ..])?.assign(1.0)?;
        let edges = compute_last_row_and_column(&column, &row, 1.0);
        for (notation, edge) in ["ij,ik->jk", "ij,jk->ik"].into_iter().zip(edges.chunks(EXTENT)) {
            check_eval_and_plan(
                einsum(notation, [&matrix, &picks]),
                &[&matrix, &picks],
                |picked| {
                    assert!(picked.slice(s![.., -1])?.to_vec()? == edge, "{notation}");
                    Ok(())
                },
            )?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn one_axis_may_be_longer_than_2_to_the_31() {
    run_exclusively(|device| {
        let len = (1 << 31) + 1001;
        let mut long = device.zeros::<f16>([len])?;
        long.slice_mut(s![-2])?.assign(3.0)?;
        assert_eq!(long.argmax(0).eval()?.item()?, len as i64 - 2);
        assert_eq!(long.sum(0).eval()?.item()?.to_f32(), 3.0);
        let tail = (&long * 2.0 + 1.0).eval()?.slice(s![-3..])?.to_vec()?;
        assert_eq!(tail, [1.0, 7.0, 1.0].map(f16::from_f32));
        let index = device.tensor_from_slice([1], &[len as i64 - 2])?;
        assert_eq!(long.gather(0, &index)?.item()?.to_f32(), 3.0);
        check_eval_and_plan(einsum("i,i", [&long, &long]), &[&long, &long], |dot| {
            assert_eq!(dot.item()?.to_f32(), 9.0);
            Ok(())
        })
    });
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn a_convolution_may_read_more_than_2_to_the_31_elements() {
    run_exclusively(|device| {
        // The first would unfold to more than 2³² elements.
        for (shape, taps) in [([1, 64, 2800, 2800], 3), ([33, 64, 1024, 1024], 1)] {
            let (mut input, filter) = (
                create_ones_tensor::<f16>(device, &shape)?,
                create_ones_tensor(device, &[1, 64, taps, taps])?,
            );
            input.slice_mut(s![-1, -1, -1, -1])?.assign(2.0)?;
            check_eval_and_plan(
                Convolution::new().forward(&input, &filter),
                &[&input, &filter],
                |output| {
                    let sum = f16::from_f32((64 * taps * taps) as f32);
                    let output = output.reshape([output.len()])?;
                    assert_all(&output.slice(s![..-1])?, &[output.len() - 1], sum);
                    assert_eq!(output.slice(s![-1])?.item()?, sum + f16::ONE);
                    Ok(())
                },
            )?;
        }
        Ok(())
    });
}

/// Tensors that leave less than a megabyte of the device free.
fn fill_device(device: &Device) -> Vec<Tensor<f32>> {
    let block = |bits: u32| match device.zeros([1usize << bits]) {
        Err(Error::OutOfMemory { .. }) => None,
        result => Some(result.unwrap()),
    };
    (18..=30).rev().flat_map(|bits| std::iter::from_fn(move || block(bits))).collect()
}

#[test]
#[ignore = "fills the GPU"]
fn a_full_gpu_gives_errors_and_then_works_again() {
    run_exclusively(|device| {
        // A host would swap, or end the process.
        if device.name() == "cpu" {
            return Ok(());
        }
        let (matrix, small) =
            (create_ones_tensor::<f64>(device, &[4096, 4096])?, device.eye::<f64>(200)?);
        let (images, filters) = (
            create_ones_tensor::<f16>(device, &[16, 128, 64, 64])?,
            create_ones_tensor(device, &[128, 128, 3, 3])?,
        );
        let mut product = create_ones_tensor(device, matrix.shape())?;
        let mut features = create_ones_tensor(device, &[16, 128, 62, 62])?;
        let mut work = || {
            let multiplied = product.assign(matmul(&matrix, &matrix));
            let convolved = features.assign(Convolution::new().forward(&images, &filters));
            [
                multiplied.map(|()| assert_all(&product, matrix.shape(), 4096.0)),
                convolved.map(|()| assert_all(&features, features.shape(), f16::from_f32(1152.0))),
                qr(&small)
                    .and_then(|qr| qr.r.abs().sum(..).eval()?.item())
                    .map(|sum| assert_eq!(sum, 200.0)),
            ]
        };
        // The first time, the vendor's libraries have not started.
        for _ in 0..2 {
            let filler_allocation = fill_device(device);
            for error in work().into_iter().filter_map(Result::err) {
                assert_matches!(error, Error::OutOfMemory { .. });
            }
            drop(filler_allocation);
            work().into_iter().collect::<Result<()>>()?;
        }
        let has_gemm =
            einsmith::internal::libraries().iter().any(|l| l.name == "cuBLAS" && l.outcome.is_ok());
        assert!(!has_gemm || device.kernel_families(DType::F64).contains(&"vendor GEMM"));

        let nearly_all = device.free_bytes().unwrap() / 100 * 95 / size_of::<f32>();
        assert_eq!(create_ones_tensor::<f32>(device, &[nearly_all])?.slice(s![-1])?.item()?, 1.0);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs the process and the GPU to itself"]
fn memory_is_bounded_over_a_hundred_thousand_shapes() {
    fn resident_bytes() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }
    run_exclusively(|device| {
        let full = create_ones_tensor::<f32>(device, &[200, 200])?;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut memory_after = |calls: usize| {
            for call in 0..calls {
                let [m, n, k] = [(); 3].map(|()| rng.usize(1..=200));
                let [left, right] = [m, n].map(|rows| full.slice(s![..rows, ..k]));
                let product = einsum("mk,nk->mn", [&left?, &right?]).eval()?;
                if call % 100 == 0 {
                    assert_all(&product, &[m, n], k as f32);
                }
            }
            device.finish_compiling();
            let on_gpu = device.free_bytes().filter(|_| device.name() != "cpu");
            let memory = (resident_bytes(), on_gpu.unwrap_or(0));
            println!("resident and free bytes: {memory:?}");
            Result::<_>::Ok(memory)
        };
        let ((early_resident, early_free), (resident, free)) =
            (memory_after(40_000)?, memory_after(60_000)?);
        // The later results come to 2.4 GB. A few more kernels may have been compiled for them.
        assert!(resident < early_resident + (64 << 20) && free + (16 << 20) > early_free);
        Ok(())
    });
}
