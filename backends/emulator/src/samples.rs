//! Kernels for the tests that run a vendor's real compiler.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver};

use einsmith_core::Convolution;
use einsmith_core::backend::KernelInfo;
use einsmith_core::internal::DeviceInternals;
use einsmith_core::testing::{DeviceTesting, PlanOptionsTesting, PlanTesting};
use einsmith_core::{DType, Device, Element, Network, PlanOptions, Result, einsum, with_element};
use einsmith_gpu::{Gpu, Settings};
use einsmith_kernels::Target;

use crate::mock_driver::MockDriver;

/// Shapes for which the generator selects large tiles, and so uses many registers.
const WORKLOADS: [(&str, &[&[usize]]); 4] = [
    ("mk,kn->mn", &[&[2048, 1024], &[1024, 2048]]),
    ("ab->ba", &[&[2056, 1032]]),
    ("bk,bk->b", &[&[100_000, 24], &[100_000, 24]]),
    ("eijk,ai,bj,ck->eabc", &[&[20_000, 6, 6, 6], &[6, 6], &[6, 6], &[6, 6]]),
];

/// One kernel to compile.
pub struct Sample {
    /// Its type and expression, and the kernels of the program that it is part of.
    pub name: String,
    /// Its text.
    pub source: String,
    /// Whether a user gets it without forcing a schedule.
    pub is_default: bool,
}

/// The dynamic-shape and the best static-shape kernels of a few workloads. Each family that those
/// omit is taken from the selftest's contractions.
///
/// # Panics
/// If no contraction reaches some family that takes `dtype`.
pub fn generate_samples(dtype: DType, target: &Target) -> Vec<Sample> {
    let (sender, compiled) = mpsc::channel();
    let driver = MockDriver::new(1 << 40).with_target(target.clone()).without_blas();
    let driver = driver.with_compiler(move |source| {
        sender.send(source.into()).expect("the receiver outlives the device's use");
        Ok(Vec::new())
    });
    let device =
        Device::new(Gpu::with_settings(driver, Settings { cache_directory: None, pool: true }));
    let missing = device.kernel_families(dtype).into_iter().collect();
    let mut sampler = Sampler { dtype, compiled, missing, samples: Vec::new() };
    with_element!(dtype, T => sampler.run::<T>(&device)).expect("the contractions can be planned");
    assert!(sampler.missing.is_empty(), "no {dtype} kernel of {:?}", sampler.missing);
    sampler.samples
}

struct Sampler {
    dtype: DType,
    /// The sources that the device has compiled since the last program was recorded.
    compiled: Receiver<String>,
    missing: BTreeSet<&'static str>,
    samples: Vec<Sample>,
}

impl Sampler {
    fn run<T: Element>(&mut self, device: &Device) -> Result<()> {
        for (expr, shapes) in WORKLOADS {
            let operands = shapes.iter().map(|shape| device.zeros::<T>(shape));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            self.record_program(expr, einsum(expr, &operands).kernels()?, true);
            let plan = Network::parse(expr, shapes)?.plan::<T>(device, PlanOptions::default())?;
            self.record_program(expr, plan.kernels(), true);
        }
        self.record_expressions::<T>(device)?;
        if matches!(T::DTYPE, DType::Bf16 | DType::F32) {
            let network =
                Convolution::new().padding([1, 1]).network(&[32, 64, 56, 56], &[64, 64, 3, 3])?;
            let plan = network.plan::<T>(device, PlanOptions::default())?;
            self.record_program("convolution", plan.kernels(), true);
        }
        // The contractions for the more special families are listed last.
        for (expr, shapes) in einsmith_selftest::contractions().rev() {
            let (network, mut index, mut count) = (Network::parse(expr, &shapes)?, 0, 1);
            while index < count && !self.missing.is_empty() {
                let options = PlanOptions::default().force_schedule(index);
                let plan = network.plan::<T>(device, options)?;
                self.record_program(expr, plan.kernels(), false);
                (index, count) = (index + 1, plan.schedules());
            }
        }
        Ok(())
    }

    /// Across all types, the expressions use every function and every reduction strategy.
    fn record_expressions<T: Element>(&mut self, device: &Device) -> Result<()> {
        let (x, y) = (&device.zeros::<T>([2048, 1024])?, &device.zeros::<T>([1024])?);
        self.compiled.try_iter().for_each(drop);
        let expressions = match T::DTYPE {
            DType::F16 => vec![x.softmax(1), (x * y).sum(0)],
            DType::Bf16 => vec![(x + y).gelu(), x.layer_norm(1, 1e-5) * y],
            DType::F32 | DType::F64 => vec![
                x.erf().tanh().pow(y),
                x.argmax(0).cast(),
                x.gelu().sigmoid().layer_norm(1, 1e-5),
                x.norm(1).cast::<einsmith_ir::half::bf16>().cast(),
            ],
            DType::C64 | DType::C128 => vec![(x / y).exp().ln().sqrt()],
            DType::I32 | DType::I64 => vec![(-x * y).abs().max(..).cast::<f32>().cast()],
        };
        for expression in expressions {
            self.record_program("expression", expression.kernels()?, true);
        }
        if matches!(T::DTYPE, DType::Bf16 | DType::F32) {
            let layer = einsum("mk,nk->mn", [x, x]).plan(PlanOptions::default())?;
            self.compiled.try_iter().for_each(drop);
            for _ in 0..3 {
                layer.bind([x, x]).gelu().eval()?;
            }
            device.finish_compiling();
            self.record_program("epilogue", layer.kernels(), true);
        }
        if T::DTYPE == DType::F32 {
            device.uniform::<T>([4096], 0)?;
            self.record_program("uniform", Vec::new(), true);
        }
        Ok(())
    }

    /// Keeps what was compiled for a program, if it is a default or has a new family.
    fn record_program(&mut self, expr: &str, kernels: Vec<KernelInfo>, is_default: bool) {
        let (mut name, mut is_selected) = (format!("{} {expr}", self.dtype), is_default);
        for KernelInfo { family, detail, .. } in kernels {
            name += &format!(" [{family}: {detail}]");
            is_selected |= self.missing.remove(family);
        }
        let sources = self.compiled.try_iter().filter(|_| is_selected);
        self.samples.extend(sources.map(|source| Sample {
            name: name.clone(),
            source,
            is_default,
        }));
    }
}
