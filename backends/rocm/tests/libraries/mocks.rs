//! Mocks for HIP, hiprtc, rocBLAS and MIOpen, which compute on the emulator.

use std::assert_matches;

use einsmith::{C64, DType, Device, Error, Group, Network, PlanOptions, Tensor, einsum};
use einsmith_core::Scalar;
use einsmith_core::testing::{DeviceTesting, PlanOptionsTesting, TensorMutTesting};
use einsmith_gpu::{Driver, Gemm, Matrix, Transform};
use einsmith_ir::convolution::Pass;
use einsmith_kernels::Geometry;
use einsmith_selftest::{Selection, built_in_cases, check_conformance, check_schedules};

use crate::real_miopen::convolution;
use crate::{device, driver, query_mock};

fn assert_selftest_passes(architecture: &str, warp_size: usize) {
    assert_eq!(driver(architecture).target().warp_size, warp_size);
    let device = device(architecture).unwrap();
    assert!(device.kernel_families(DType::F32).contains(&"vendor GEMM"));
    check_conformance(&device, &built_in_cases(), &Selection::default()).assert_passed();
    // rocBLAS in every type and with each transform, matrix instructions, and sums across a wave.
    for cases in ["skinny_odd/", "gemm_nt/f16", "gemm_tn_odd/bf16", "batched/f64", "row_sums/c64"] {
        check_schedules(&device, &Selection::default().filter(cases)).assert_passed();
    }
}

#[test]
#[ignore = "needs the mock libraries"]
fn waves_of_64_pass_the_selftest() {
    assert_selftest_passes("gfx90a", 64);
}

#[test]
#[ignore = "needs the mock libraries"]
fn waves_of_32_pass_the_selftest() {
    assert_selftest_passes("gfx1100", 32);
}

#[test]
#[ignore = "needs the mock libraries"]
fn a_gpu_that_hiprtc_does_not_know_is_skipped() {
    let rejection = device("gfx950").unwrap_err().to_string();
    assert!(rejection.starts_with("rocm:0 is not usable: gfx950 needs HIP 7.0"), "{rejection}");
    let usable = einsmith::devices().flat_map(|status| status.outcome);
    let mut usable = usable.filter(|device| device.name().starts_with("rocm"));
    assert_eq!(usable.next().unwrap().to_string(), "rocm:1 (Mock, gfx90a)");
}

#[test]
#[ignore = "needs the mock libraries"]
fn failures_are_errors_that_name_their_cause() {
    let gpu = driver("gfx90a");
    assert_matches!(gpu.allocate(1 << 40), Err(Error::OutOfMemory { .. }));
    assert!(gpu.compile("int x = undeclared;").unwrap_err().to_string().contains("undeclared"));

    let binary = gpu.compile(r#"extern "C" __global__ void contract(int) {}"#).unwrap();
    // SAFETY: the kernel does nothing.
    let launch = |blocks| unsafe {
        let geometry = Geometry { grid: [blocks, 1], threads: 256, shared_bytes: 0 };
        gpu.launch(&gpu.load(&binary, 0)?, geometry, &[0; 16])
    };
    assert_matches!(launch(1 << 24), Err(Error::Limit(_)));
    launch(1).unwrap();
}

#[test]
#[ignore = "needs the mock libraries"]
fn a_long_batch_is_run_in_chunks_on_a_listed_solution() {
    const BATCH: usize = 140_000;
    let gpu = driver("gfx90a");
    let blas = gpu.blas().unwrap();
    let matrix = |batch_stride| Matrix { transform: Transform::None, leading: 1, batch_stride };
    let matrices = [1, 0, 1].map(matrix);
    let gemm = Gemm {
        dtype: DType::F64,
        m: 1,
        n: 1,
        k: 1,
        batch: BATCH as i32,
        matrices,
        allows_tf32: false,
        is_new: false,
    };
    let mut values: Vec<_> = (0..BATCH).map(|i| i as f64).collect();
    let [a, c] = [(); 2].map(|()| gpu.allocate(8 * BATCH).unwrap());
    // SAFETY: A and C hold the batch, and B is the element of A that is 3.
    unsafe {
        gpu.upload(bytemuck::cast_slice(&values), a).unwrap();
        let solution = Some(blas.list_solutions(&gemm)[0]);
        blas.gemm(&gemm, solution, [a, a + 24, c], Scalar::new(2f64), Scalar::ZERO).unwrap();
        gpu.download(c, bytemuck::cast_slice_mut(&mut values)).unwrap();
    }
    assert!(values.iter().enumerate().all(|(i, &value)| value == 6.0 * i as f64));
}

/// A square matrix of -1, 0 and 1, which `seed` picks.
fn matrix(device: &Device, size: usize, seed: usize) -> Tensor<f64> {
    let values: Vec<_> = (0..size * size).map(|i| ((i * i / 7 + seed) % 3) as f64 - 1.0).collect();
    device.tensor_from_slice([size, size], &values).unwrap()
}

#[test]
#[ignore = "needs the mock libraries"]
fn a_graph_follows_its_operands_through_more_updates_than_hip_can_hold() {
    let network = Network::parse("ab,bc,cd,de->ae", [[3, 3]; 4]).unwrap();
    let results = |device: &Device| -> Vec<_> {
        // The first schedule fuses nothing.
        let options = PlanOptions::default().path(vec![(0, 1); 3]).force_schedule(0);
        let plan = network.plan(device, options).unwrap();
        let operands: Vec<_> = (0..5).map(|seed| matrix(device, 3, seed)).collect();
        // One operand of each branch changes, but not on every run.
        let run =
            |iteration: usize| plan.run([iteration, 0, iteration / 2, 1].map(|i| &operands[i % 5]));
        (0..4000).map(|iteration| run(iteration).unwrap().to_ndarray().unwrap()).collect()
    };
    let expected = results(&einsmith::cpu());
    assert!(expected[0] != expected[1] && results(&device("gfx1100").unwrap()) == expected);
    // SAFETY: it returns an `int`.
    assert!(unsafe { query_mock::<i32>("libamdhip64.so.6", "mock_graph_launches") } > 3990);
    // SAFETY: it returns an `int`.
    assert_eq!(unsafe { query_mock::<i32>("libamdhip64.so.6", "mock_peak_executables") }, 1);
}

#[test]
#[ignore = "needs the mock libraries"]
fn threads_construct_graphs_sequentially() {
    let gpu = driver("gfx90a");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                // SAFETY: the graph has no nodes.
                (0..20).for_each(|_| drop(unsafe { gpu.create_graph(Vec::new()) }.unwrap()))
            });
        }
    });
    // SAFETY: it returns an `int`.
    assert_eq!(unsafe { query_mock::<i32>("libamdhip64.so.6", "mock_construction_overlaps") }, 0);
}

#[test]
#[ignore = "needs the mock libraries"]
fn libraries_are_skipped_where_they_flush_subnormals_or_may_use_atomics() {
    let uses_rocblas = |architecture| {
        let device = device(architecture).unwrap();
        let has_gemm = |dtype| device.kernel_families(dtype).contains(&"vendor GEMM");
        [DType::F16, DType::Bf16, DType::F32].map(has_gemm)
    };
    assert_eq!(uses_rocblas("gfx1100"), [true; 3]);
    assert_eq!(uses_rocblas("gfx90a"), [false, false, true]);
    assert_eq!(uses_rocblas("gfx1201"), [false; 3]);

    let pointwise = convolution(DType::F16, Pass::Forward, 1);
    let uses_miopen = |name| !driver(name).dnn().unwrap().list_algorithms(&pointwise).is_empty();
    assert_eq!(["gfx1100", "gfx90a"].map(uses_miopen), [true, false]);
}

/// The mock rejects a K of 77, and a batch of 3001, which here is the second chunk of the batch.
#[test]
#[ignore = "needs the mock libraries"]
fn unsupported_gemm_accumulates_once_on_a_generated_kernel() {
    let (gpu, cpu) = (device("gfx1100").unwrap(), einsmith::cpu());
    for [batch, m, n, k] in [[2, 5, 6, 77], [65_535 + 3001, 2, 2, 2]] {
        let create_operands = |device: &Device| {
            [[batch, m, k], [batch, n, k], [batch, m, n]].map(|shape| {
                let values = (0..shape.iter().product()).map(|i: usize| [i % 5, i % 3]);
                let values: Vec<_> = values.map(|[re, im]| C64::new(re as _, im as _)).collect();
                device.tensor_from_slice(shape, &values).unwrap()
            })
        };
        let (alpha, beta) = (C64::new(2.0, 1.0), C64::new(3.0, 0.0));
        let [a, b, mut expected] = create_operands(&cpu);
        expected.accumulate(beta, einsum("bmk,bnk->bmn", [&a, &b.conj()]).scale(alpha)).unwrap();

        let [a, b, mut actual] = create_operands(&gpu);
        let operands = [a, b.conj()];
        let mut plans = (0..200).map(|index| {
            let value = einsum("bmk,bnk->bmn", &operands).scale(alpha);
            let options = PlanOptions::default().force_schedule(index);
            actual
                .slice_mut(einsmith::s![.., .., ..])
                .unwrap()
                .plan_accumulate(beta, value, options)
                .unwrap()
        });
        let plan = plans.find(|plan| plan.kernels()[0].family == "vendor GEMM").unwrap();
        // SAFETY: it returns an `int`.
        let get_rejection_count =
            || unsafe { query_mock::<i32>("librocblas.so.4", "mock_rejections") };
        let rejection_count = get_rejection_count();
        actual.accumulate(beta, plan.bind(&operands).scale(alpha)).unwrap();
        assert!(get_rejection_count() > rejection_count && actual.to_vec() == expected.to_vec());
    }
}

#[test]
#[ignore = "needs the mock libraries"]
fn the_tuner_times_every_solution() {
    // f64 is slow on this GPU, so a library call is profitable for a small product.
    let device = device("gfx1100").unwrap();
    let network = Network::parse("ij,jk->ik", [[48, 48]; 2]).unwrap();
    let mut plan = network.plan::<C64>(&device, PlanOptions::default()).unwrap();
    plan.tune(|tuned| assert!(tuned.rejected.is_empty(), "{tuned}")).unwrap();
    // SAFETY: it returns an `int`.
    assert_eq!(unsafe { query_mock::<i32>("librocblas.so.4", "mock_solutions_run") }, 3);
}

#[test]
#[ignore = "needs the mock libraries"]
fn two_gpus_share_a_product_and_sum_through_rccl() {
    let group = Group::new(["gfx90a", "gfx1100"].map(|name| device(name).unwrap())).unwrap();
    assert_eq!(group.summed_by(), "RCCL");
    let network = Network::parse("ij,jk->ik", [[6, 6]; 2]).unwrap();
    let values: Vec<_> = (0..36).map(|i| einsmith::C32::new(i as f32, 1.0)).collect();
    let a = einsmith::cpu().tensor_from_slice([6, 6], &values).unwrap();
    let shared = group.plan(&network, PlanOptions::default()).unwrap().run([&a, &a]).unwrap();
    assert_eq!(shared.to_vec(), einsmith::matmul(&a, &a).eval().unwrap().to_vec());
    // Each rank has made the warm-up sum too.
    // SAFETY: it returns an `int`.
    assert_eq!(unsafe { query_mock::<i32>("librccl.so.1", "mock_sums") }, 4);
}

#[test]
#[ignore = "needs the mock libraries"]
fn each_pass_of_a_convolution_runs_on_miopen() {
    let device = device("gfx1100").unwrap();
    // These are dense, and one is in each of MIOpen's types.
    for name in ["conv0/", "conv1/", "conv2/"] {
        let report =
            einsmith_selftest::check_convolutions(&device, &Selection::default().filter(name));
        report.assert_passed();
        assert!(
            report.families.iter().any(|&(_, family)| family == "vendor convolution"),
            "{name}"
        );
    }
}
