//! Every schedule, on every instruction set that the machine has, against a naive reference.

use std::collections::BTreeSet;

use einsmith_core::backend::{Address, Backend, KernelInfo, OptimizationLevel};
use einsmith_core::internal::DeviceInternals;
use einsmith_core::testing::{PlanOptionsTesting, PlanTesting};
use einsmith_core::{
    C32, C64, DType, Device, Element, PlanOptions, Scalar, Tensor, einsum, with_element,
};
use einsmith_ir::contraction::{A, Axis, B, C, Contraction, InputAttributes, OutputAttributes};
use einsmith_ir::program::{Bindings, BufferSlice, Instruction, ScalarOperand};
use fastrand::Rng;
use fearless_simd::Level;
use half::bf16;

use crate::Cpu;
use crate::schedule::vectorization::VectorAxisKind;
use crate::schedule::{Schedule, ScheduleContext};

/// Elements on both sides of each tensor, which must be neither used nor changed.
const MARGIN: usize = 32;

pub(crate) fn cpus() -> Vec<Cpu> {
    let levels = [
        Some(Level::new()),
        #[cfg(target_arch = "x86_64")]
        Level::new().as_avx2().map(fearless_simd::Simd::level),
        Some(Level::baseline()),
    ];
    let mut cpus: Vec<_> = levels.into_iter().flatten().map(Cpu::with_level).collect();
    cpus.dedup_by(|a, b| a.info == b.info);
    cpus
}

/// This processor, and with AVX-512 the same with an emulation of AMX.
fn create_bf16_cpus() -> Vec<Cpu> {
    let cpus = [
        Some(Cpu::default()),
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Level::new().as_avx512().map(|simd| {
            use crate::simd::{Kernels, matrix::EmulatedAmx};
            let (cpu, kernels) = (Cpu::default(), Kernels::new(Level::new(), DType::Bf16));
            cpu.kernel_set.kernels[DType::Bf16 as usize]
                .get_or_init(|| kernels.with_matrix_unit::<EmulatedAmx>(simd).into());
            cpu
        }),
    ];
    cpus.into_iter().flatten().collect()
}

/// A contraction of small integers, which every type sums exactly in any order.
#[derive(Debug)]
struct Case {
    contraction: Contraction,
    /// The position of element zero in each buffer, and the buffer's length.
    buffers: [(usize, usize); 3],
    alpha: C64,
    beta: C64,
}

impl Case {
    fn generate(rng: &mut Rng, dtype: DType, max_volume: usize) -> Self {
        let unary = rng.u8(..4) == 0;
        let kinds: &[[bool; 3]] = match unary {
            true => &[[true, false, true], [true, false, true], [true, false, false]],
            false => {
                &[[true, true, true], [true, false, true], [false, true, true], [true, true, false]]
            }
        };
        let (mut axes, mut incidence, mut volume) = (Vec::new(), Vec::new(), 1);
        let longest = [3, 9, 40, 300][rng.usize(..4)];
        for _ in 0..rng.usize(..12) {
            let extent = if rng.u8(..5) == 0 { 1 << rng.u8(1..6) } else { rng.usize(2..=longest) };
            if volume * extent <= max_volume {
                volume *= extent;
                axes.push(Axis { extent, strides: [0; 3] });
                incidence.push(kinds[rng.usize(..kinds.len())]);
            }
        }
        let mut order: Vec<_> = (0..axes.len()).collect();
        let buffers = [A, B, C].map(|operand| {
            if rng.bool() {
                rng.shuffle(&mut order);
            }
            let (mut origin, mut len, is_view) = (MARGIN + rng.usize(..4), 1, rng.u8(..3) == 0);
            for &index in order.iter().filter(|&&index| incidence[index][operand]) {
                let stride = if is_view { [1, 1, 1, 2, -1, 0][rng.usize(..6)] } else { 1 };
                let stride: isize = if stride == 0 && operand == C { 1 } else { stride };
                let offset_range = len * stride.unsigned_abs() * (axes[index].extent - 1);
                axes[index].strides[operand] = stride * len as isize;
                origin += if stride < 0 { offset_range } else { 0 };
                len += offset_range + if is_view { rng.usize(..2) } else { 0 };
            }
            (origin, len + 2 * MARGIN + 4)
        });
        let [a, b] = [(); 2].map(|()| InputAttributes {
            alignment: dtype.bytes(),
            conjugate: dtype.is_complex() && rng.bool(),
        });
        let store = OutputAttributes {
            alignment: dtype.bytes(),
            scale: rng.u8(..3) == 0,
            accumulate: rng.u8(..3) == 0,
            ..OutputAttributes::ALIGNED
        };
        let contraction = Contraction::new(dtype, axes, a, (!unary).then_some(b), store);
        let beta = if rng.bool() { C64::from(1.0) } else { generate_small_value(rng, dtype) };
        Self { contraction, buffers, alpha: generate_small_value(rng, dtype), beta }
    }

    fn for_each_offset(&self, mut body: impl FnMut([usize; 3])) {
        fn nest(axes: &[Axis], index: [usize; 3], body: &mut impl FnMut([usize; 3])) {
            let Some((axis, inner)) = axes.split_last() else { return body(index) };
            for i in 0..axis.extent as isize {
                nest(
                    inner,
                    [A, B, C].map(|x| index[x].wrapping_add_signed(i * axis.strides[x])),
                    body,
                );
            }
        }
        nest(&self.contraction.axes, self.buffers.map(|buffer| buffer.0), &mut body);
    }

    /// The three buffers, and what C's must become. What must not be read is NaN.
    fn data(&self, rng: &mut Rng) -> ([Vec<C64>; 3], Vec<C64>) {
        let Contraction { dtype, a, b, store, .. } = self.contraction;
        let mut data = self.buffers.map(|(_, len)| vec![C64::from(f64::NAN); len]);
        let mut sums = vec![None; data[C].len()];
        self.for_each_offset(|index| {
            for operand in [A, B, C].into_iter().filter(|&operand| operand != C || store.accumulate)
            {
                if data[operand][index[operand]].is_nan() {
                    data[operand][index[operand]] = generate_small_value(rng, dtype);
                }
            }
            let read = |operand: usize, load: InputAttributes| {
                let value = data[operand][index[operand]];
                if load.conjugate { value.conj() } else { value }
            };
            *sums[index[C]].get_or_insert(C64::ZERO) +=
                read(A, a) * b.map_or(C64::ONE, |b| read(B, b));
        });
        let expected = sums.iter().zip(&data[C]).map(|(sum, &old)| {
            let Some(sum) = *sum else { return old };
            let scaled_old = if store.accumulate { self.beta * old } else { C64::ZERO };
            scaled_old + if store.scale { self.alpha * sum } else { sum }
        });
        let expected = expected.collect();
        (data, expected)
    }

    /// Runs each of `levels`, and returns what ran.
    fn check<T: Element>(
        &self,
        cpu: &Cpu,
        rng: &mut Rng,
        levels: &[OptimizationLevel],
    ) -> Vec<KernelInfo> {
        let (data, expected) = self.data(rng);
        let convert =
            |values: &Vec<C64>| values.iter().map(|&v| T::from_complex(v)).collect::<Vec<T>>();
        let ([a, b, old], expected) = (data.each_ref().map(convert), convert(&expected));
        let input_count = 1 + usize::from(self.contraction.b.is_some());
        let operands = (0..input_count).map(BufferSlice::Parameter).chain([BufferSlice::Output]);
        let instruction =
            Instruction::new(&self.contraction, operands, ScalarOperand::INHERITED_FACTORS);
        let scalar = |value| Scalar::new(T::Accumulator::from_complex(value));
        let mut kernels = Vec::new();
        for &level in levels {
            let compiled = cpu.compile_op(&instruction, level, f64::INFINITY).unwrap().unwrap();
            let (mut c, mut workspace) = (old.clone(), vec![u8::MAX; compiled.workspace_bytes()]);
            kernels.extend(compiled.list_kernels(0));
            let step =
                (Instruction { workspace: 0..workspace.len(), ..instruction.clone() }, compiled);
            let executable = cpu.link_program([step].into()).unwrap();
            let address = |start: *const T, operand: usize| {
                start.wrapping_add(self.buffers[operand].0) as Address
            };
            let bindings = Bindings {
                parameters: &[address(a.as_ptr(), A), address(b.as_ptr(), B)],
                output: address(c.as_mut_ptr(), C),
                workspace: workspace.as_mut_ptr() as Address,
                scalars: &[self.alpha, self.beta].map(scalar),
                zero: 0,
            };
            // SAFETY: the buffers cover their offset ranges, and the workspace has the required size.
            unsafe { executable.launch(&bindings) }.unwrap();
            let differs =
                |(c, e): (&T, &T)| c != e && !(c.to_complex().is_nan() && e.to_complex().is_nan());
            let mismatch = c
                .iter()
                .zip(&expected)
                .position(differs)
                .map(|index| (index, c[index], expected[index]));
            assert_eq!(mismatch, None, "{level:?}, {:?}, {:?}: {self:?}", cpu.info, kernels.last());
        }
        kernels
    }
}

fn generate_small_value(rng: &mut Rng, dtype: DType) -> C64 {
    C64::new(rng.i8(-3..=3).into(), if dtype.is_complex() { rng.i8(-3..=3).into() } else { 0.0 })
}

#[test]
fn every_schedule_agrees_with_the_reference() {
    for cpu in cpus() {
        for dtype in DType::ALL {
            let mut kernels = Vec::new();
            for seed in 0..60 {
                let rng = &mut Rng::with_seed(seed * 8 + dtype as u64);
                let case = Case::generate(rng, dtype, 20_000);
                let forced = (0..cpu.count_algorithms(&(&case.contraction).into()))
                    .map(OptimizationLevel::Forced);
                let levels: Vec<_> = forced.chain([OptimizationLevel::Baseline]).collect();
                kernels.extend(with_element!(dtype, T => case.check::<T>(&cpu, rng, &levels)));
            }
            let families: BTreeSet<_> = kernels.iter().map(|kernel| kernel.family).collect();
            assert_eq!(families, VectorAxisKind::ALL.map(VectorAxisKind::name).into());
            let cpu_kernels = cpu.kernel_set.get(dtype);
            let expected_details =
                ["A buffered", "B packed once", "C buffered", "parts"].into_iter();
            let expected_details =
                expected_details.chain(cpu_kernels.has_line_vectors.then_some("past the cache"));
            for expected_detail in
                expected_details.chain(cpu_kernels.has_pairs().then_some("pairs"))
            {
                assert!(
                    kernels.iter().any(|kernel| kernel.detail.contains(expected_detail)),
                    "{dtype}: {expected_detail}"
                );
            }
        }
    }
}

#[test]
fn large_contractions_agree_with_the_reference() {
    for cpu in cpus() {
        for seed in 0..48 {
            let (rng, dtype) = (&mut Rng::with_seed(seed), DType::ALL[seed as usize % 8]);
            let case = Case::generate(rng, dtype, 1_500_000);
            with_element!(dtype, T => case.check::<T>(&cpu, rng, &[OptimizationLevel::Baseline]));
        }
    }
}

#[test]
fn pairs_agree_with_the_reference_in_every_schedule() {
    for cpu in
        create_bf16_cpus().into_iter().filter(|cpu| cpu.kernel_set.get(DType::Bf16).has_pairs())
    {
        let (mut details, kernels) = (String::new(), cpu.kernel_set.get(DType::Bf16));
        for seed in 0..400 {
            let rng = &mut Rng::with_seed(seed);
            let case =
                Case::generate(rng, DType::Bf16, if seed % 4 == 0 { 400_000 } else { 30_000 });
            let is_paired = |&index: &usize| {
                Schedule::forced(&case.contraction, ScheduleContext::STANDALONE, kernels, index)
                    .plan
                    .paired
            };
            let forced = (0..cpu.count_algorithms(&(&case.contraction).into())).filter(is_paired);
            let levels: Vec<_> = forced.map(OptimizationLevel::Forced).collect();
            if !levels.is_empty() {
                details
                    .extend(case.check::<bf16>(&cpu, rng, &levels).into_iter().map(|k| k.detail));
            }
        }
        for (shape, _) in kernels.micro_tiles.iter().filter(|(shape, _)| shape.paired) {
            assert!(
                details.contains(&format!("tiles of {}×{}", shape.rows, shape.columns)),
                "{shape:?}"
            );
        }
    }
}

#[test]
fn bf16_pair_padding_is_not_multiplied_by_infinity() {
    for device in create_bf16_cpus().into_iter().map(Device::new) {
        for (rows, terms) in [(1, 4), (19, 50), (5, 33), (70, 151)] {
            let a = device.full([rows, terms], bf16::ONE).unwrap();
            let b = device.full([terms, 37], bf16::INFINITY).unwrap();
            for result in run_every_schedule("ik,kj->ij", &[&a, &b]) {
                assert_eq!(result, vec![bf16::INFINITY; rows * 37]);
            }
        }
    }
}

/// The result of each schedule.
fn run_every_schedule<T: Element>(notation: &str, operands: &[&Tensor<T>]) -> Vec<Vec<T>> {
    let plan = |options| einsum(notation, operands.iter().copied()).plan(options).unwrap();
    let forced = (0..plan(PlanOptions::default()).schedules())
        .map(|i| PlanOptions::default().force_schedule(i));
    forced
        .map(|options| plan(options).run(operands.iter().copied()).unwrap().to_vec().unwrap())
        .collect()
}

#[test]
fn integers_wrap() {
    for device in cpus().into_iter().map(Device::new) {
        let (generate_small_value, large) = (i32::MAX - 4, i64::MAX - 4);
        let a = device.full([17, 33], generate_small_value).unwrap();
        for result in run_every_schedule("ik,jk->ij", &[&a, &a]) {
            assert_eq!(
                result,
                [generate_small_value.wrapping_mul(generate_small_value).wrapping_mul(33); 17 * 17]
            );
        }
        let a = device.full([17, 33], large).unwrap();
        for result in run_every_schedule("ik,jk->ij", &[&a, &a]) {
            assert_eq!(result, [large.wrapping_mul(large).wrapping_mul(33); 17 * 17]);
        }
        let scaled = einsum("ik->", [&a]).scale(large).eval().unwrap().item().unwrap();
        assert_eq!(scaled, large.wrapping_mul(17 * 33).wrapping_mul(large));
    }
}

#[test]
fn infinities_do_not_spread() {
    let device = Device::new(Cpu::default());
    for index in 0..19 {
        let mut values = [C32::new(1.0, 2.0); 2 * 19];
        values[index].re = f32::INFINITY;
        let a = device.tensor_from_slice([2, 19], &values).unwrap();
        for sums in run_every_schedule("ik->i", &[&a.conj()]) {
            assert_eq!(sums, [C32::new(f32::INFINITY, -38.0), C32::new(19.0, -38.0)]);
        }
        let a = device.tensor_from_slice([2, 19], &values.map(|value| value.re)).unwrap();
        for products in run_every_schedule("ik,jk->ij", &[&a, &a]) {
            assert_eq!(products, [f32::INFINITY, f32::INFINITY, f32::INFINITY, 19.0]);
        }
    }
}

#[test]
fn subnormal_bf16_is_not_flushed() {
    // A subnormal factor, and normal factors with a subnormal product.
    let factors = [[0x0001, 0x3f80], [0x1f00, 0x1f00]].map(|bits| bits.map(bf16::from_bits));
    let devices = create_bf16_cpus().into_iter().map(Device::new);
    for (device, [factor, other]) in devices.flat_map(|d| factors.map(|pair| (d.clone(), pair))) {
        let (mut values, mut expected) = (vec![bf16::ZERO; 40 * 64], vec![bf16::ZERO; 40 * 48]);
        values[33 * 64 + 51] = factor;
        expected[33 * 48..][..48].fill(factor * other);
        assert!(factor * other > bf16::ZERO);
        let a = device.tensor_from_slice([40, 64], &values).unwrap();
        for result in run_every_schedule("ik,kj->ij", &[&a, &device.full([64, 48], other).unwrap()])
        {
            assert_eq!(result, expected);
        }
    }
}

#[test]
fn single_products_keep_the_sign_of_zero() {
    let device = Device::new(Cpu::default());
    let a = device.tensor_from_slice([2], &[0.0f64, -0.0]).unwrap();
    let b = device.full([], -1.0).unwrap();
    for result in run_every_schedule("i,->i", &[&a, &b]) {
        assert!(result[0].is_sign_negative() && result[1].is_sign_positive());
    }
}

#[test]
fn long_sums_stay_accurate() {
    let device = Device::new(Cpu::default());
    let terms = 1 << 24;
    let tenths = device.full([terms], 0.1f32).unwrap();
    let (tall, ones) =
        (tenths.reshape([terms / 16, 16]).unwrap(), device.full([terms], 1.0f32).unwrap());
    let sums =
        [einsum("k->", [&tenths]), einsum("k,k->", [&tenths, &ones]), einsum("kn->n", [&tall])];
    for sums in sums.map(|sum| sum.eval().unwrap().to_vec().unwrap()) {
        let exact = f64::from(0.1f32) * (terms / sums.len()) as f64;
        assert!(sums.iter().all(|&sum| (f64::from(sum) / exact - 1.0).abs() < 1e-5), "{sums:?}");
    }
    // A bf16 accumulator would stop at 256.
    let ones = device.full([4096], bf16::ONE).unwrap();
    for sum in run_every_schedule("k,k->", &[&ones, &ones]) {
        assert_eq!(sum[0].to_f32(), 4096.0);
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let mut rng = Rng::with_seed(0);
    let values: Vec<f32> = (0..1 << 20).map(|_| rng.f32() - 0.5).collect();
    let results = [1, 2, 7].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            let device = Device::new(Cpu::default());
            let a = device.tensor_from_slice([16, 256, 256], &values).unwrap();
            let pairs = ["abc,abc->", "abc,dbc->ad", "abc,acb->b", "abc,adc->bad"];
            // Ops that are fused, and ops that run concurrently.
            let longer = ["abc,abc,abc->ab", "abc,dbc,def,gef->ag"];
            let results = pairs.into_iter().chain(longer).map(|notation| {
                let operands = vec![&a; notation.split(',').count()];
                einsum(notation, operands).eval().unwrap().to_vec().unwrap()
            });
            results.collect::<Vec<_>>()
        })
    });
    assert!(results[0] == results[1] && results[0] == results[2]);
}

#[test]
fn large_intermediates_are_fused_away() {
    let mut rng = Rng::with_seed(0);
    let cases: [(&str, &[&[usize]]); 3] = [
        ("ni,ij,nj->n", &[&[50_021, 8], &[8, 8], &[50_021, 8]]),
        ("eijk,ai,bj,ck->eabc", &[&[1009, 6, 6, 6], &[7, 6], &[7, 6], &[7, 6]]),
        ("abcde,Aa,Cc,Ee->AbCdE", &[&[4, 53, 4, 307, 4], &[4, 4], &[4, 4], &[4, 4]]),
    ];
    for device in cpus().into_iter().map(Device::new) {
        for (notation, shapes) in cases {
            let operands = shapes.iter().map(|&shape| {
                let len = shape.iter().product();
                let values: Vec<f64> = (0..len).map(|_| rng.i8(-3..=3).into()).collect();
                device.tensor_from_slice(shape, &values).unwrap()
            });
            let operands: Vec<_> = operands.collect();
            let [fused, unfused] =
                [PlanOptions::default(), PlanOptions::default().force_schedule(0)]
                    .map(|options| einsum(notation, &operands).plan(options).unwrap());
            assert!(fused.kernels().iter().any(|kernel| kernel.family == "fused"), "{fused}");
            assert!(fused.peak_bytes() < unfused.peak_bytes(), "{fused}");
            let [fused, unfused] = [fused, unfused].map(|plan| plan.run(&operands).unwrap());
            assert!(fused.to_vec().unwrap() == unfused.to_vec().unwrap(), "{notation}");
        }
    }
}
