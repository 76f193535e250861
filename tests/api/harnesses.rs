//! The selftest and the benchmark must detect a faulty device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::{Args, FromArgMatches};
use einsmith::{DType, Device, Result};
use einsmith_core::backend::{
    Address, Backend, CompiledOp, DeviceInfo, Executable, OptimizationLevel, Step,
};
use einsmith_core::internal::DeviceInternals;
use einsmith_cpu::Cpu;
use einsmith_ir::contraction::{A, Contraction, DimensionKind};
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Bindings, Instruction, Operation};
use einsmith_selftest::{Selection, built_in_cases, check_conformance, check_schedules};

/// The CPU, with a fault.
#[derive(Default)]
struct FaultyBackend {
    cpu: Cpu,
    /// Applied to each contraction before it is compiled.
    inject_fault: Option<fn(&mut Contraction)>,
    /// A kernel family that is claimed, but that never runs.
    unused_family: Option<&'static str>,
    /// Whether runs do nothing once compiling has finished.
    skips_recompiled_runs: bool,
    skips_runs: Arc<AtomicBool>,
}

impl CostModel for FaultyBackend {
    fn estimate_seconds(&self, op: &FusedOp, accuracy: Accuracy, max_seconds: f64) -> Option<f64> {
        self.cpu.estimate_seconds(op, accuracy, max_seconds)
    }
}

impl Backend for FaultyBackend {
    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.cpu.allocate(bytes)
    }

    fn memory_usage(&self) -> einsmith::MemoryUsage {
        self.cpu.memory_usage()
    }

    fn release_cached_memory(&self) {
        self.cpu.release_cached_memory();
    }

    unsafe fn release(&self, address: Address, bytes: usize) {
        // SAFETY: the caller guarantees the same preconditions.
        unsafe { self.cpu.release(address, bytes) }
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller guarantees the same preconditions.
        unsafe { self.cpu.upload(source, target) }
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees the same preconditions.
        unsafe { self.cpu.download(source, target) }
    }

    fn compile_op(
        &self,
        instruction: &Instruction,
        level: OptimizationLevel,
        max_seconds: f64,
    ) -> Result<Option<Arc<dyn CompiledOp>>> {
        let mut instruction = instruction.clone();
        if let Some(inject_fault) = self.inject_fault
            && let Some(mut contraction) =
                instruction.op.as_fused().and_then(|op| op.match_contraction())
        {
            inject_fault(&mut contraction);
            instruction.op = (&contraction).into();
        }
        self.cpu.compile_op(&instruction, level, max_seconds)
    }

    fn attach_epilogue(
        &self,
        _: &dyn CompiledOp,
        _: &Instruction,
        _: OptimizationLevel,
    ) -> Option<Arc<dyn CompiledOp>> {
        None
    }

    fn link_program(&self, steps: Arc<[Step]>) -> Result<Box<dyn Executable>> {
        let inner = self.cpu.link_program(steps)?;
        Ok(Box::new(SkippableExecutable { inner, skips_runs: self.skips_runs.clone() }))
    }

    fn count_algorithms(&self, op: &Operation) -> usize {
        self.cpu.count_algorithms(op)
    }

    fn supports_fusion(&self, op: &FusedOp) -> bool {
        self.cpu.supports_fusion(op)
    }

    fn list_kernel_families(&self, dtype: DType) -> Vec<&'static str> {
        self.cpu.list_kernel_families(dtype).into_iter().chain(self.unused_family).collect()
    }

    fn synchronize(&self) -> Result<()> {
        self.cpu.synchronize()
    }

    fn finish_compiling(&self) {
        self.skips_runs.store(self.skips_recompiled_runs, Relaxed);
    }
}

struct SkippableExecutable {
    inner: Box<dyn Executable>,
    skips_runs: Arc<AtomicBool>,
}

impl Executable for SkippableExecutable {
    unsafe fn launch(&self, bindings: &Bindings<'_>) -> Result<()> {
        // SAFETY: the caller guarantees the preconditions, and a faulty op accesses no more than the original.
        if self.skips_runs.load(Relaxed) { Ok(()) } else { unsafe { self.inner.launch(bindings) } }
    }
}

fn create_faulty_device(inject_fault: fn(&mut Contraction)) -> Device {
    Device::new(FaultyBackend { inject_fault: Some(inject_fault), ..FaultyBackend::default() })
}

/// Omits the last index of one axis of this kind.
fn drop_last_index(contraction: &mut Contraction, kind: DimensionKind) {
    let mut axes = contraction.axes.iter_mut();
    axes.find(|axis| axis.kind() == kind && axis.extent > 2)
        .into_iter()
        .for_each(|axis| axis.extent -= 1);
}

#[track_caller]
fn assert_schedules_fail(device: &Device, filter: &str, words: &[&str]) {
    let report = check_schedules(device, &Selection::default().filter(filter)).to_string();
    assert!(words.iter().all(|word| report.contains(word)), "{report}");
}

#[test]
fn the_selftest_detects_wrong_kernels() {
    let details = ["FAILED gemm_nn/bf16 on schedule 0", "elements are wrong", "strides", "kernel "];
    assert_schedules_fail(
        &create_faulty_device(|c| drop_last_index(c, DimensionKind::K)),
        "gemm_nn/bf16",
        &details,
    );
    assert_schedules_fail(
        &create_faulty_device(|c| drop_last_index(c, DimensionKind::N)),
        "outer/f32",
        &["is NaN"],
    );
    assert_schedules_fail(
        &create_faulty_device(|c| c.a.conjugate = false),
        "permute_odd/c64",
        &["FAILED"],
    );
    assert_schedules_fail(
        &create_faulty_device(|c| c.store.accumulate = false),
        "skinny_odd/i32",
        &["FAILED"],
    );
    assert_schedules_fail(
        &create_faulty_device(|c| c.store.accumulate = true),
        "outer/f64",
        &["is NaN"],
    );
}

#[test]
fn the_selftest_detects_a_family_that_never_ran() {
    let device =
        Device::new(FaultyBackend { unused_family: Some("unused"), ..FaultyBackend::default() });
    assert_schedules_fail(&device, "/f32", &["FAILED family unused/f32", " 1 failed"]);
}

#[test]
fn conformance_detects_a_fault_that_only_a_view_shows() {
    let device = create_faulty_device(|c| {
        c.axes.iter_mut().for_each(|x| x.strides[A] = x.strides[A].max(0))
    });
    let report =
        check_conformance(&device, &built_in_cases(), &Selection::default().filter("gemm"));
    assert!(report.to_string().contains("as Views(Reversed)"), "{report}");
}

fn run_bench(device: &Device) -> anyhow::Result<()> {
    let command = einsmith_bench::Options::augment_args(clap::Command::new("bench"));
    let matches =
        command.get_matches_from(["", "--milliseconds", "1", "--filter", "small/small_0/"]);
    einsmith_bench::run(device, &FromArgMatches::from_arg_matches(&matches)?, &mut std::io::sink())
}

#[test]
fn the_benchmark_detects_wrong_and_missing_results() {
    run_bench(&Device::new(FaultyBackend::default())).unwrap();
    let skips_runs =
        Device::new(FaultyBackend { skips_recompiled_runs: true, ..FaultyBackend::default() });
    for device in [create_faulty_device(|c| drop_last_index(c, DimensionKind::K)), skips_runs] {
        let message = run_bench(&device).unwrap_err().to_string();
        assert!(message.contains("above the bound"), "{message}");
    }
}
