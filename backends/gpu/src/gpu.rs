//! The [`Backend`] of any GPU.

use std::sync::Arc;

use einsmith_core::backend::solver::Solver;
use einsmith_core::backend::{
    Backend, Collectives, CompiledOp, DeviceInfo, Executable, Jit, MemoryUsage, OptimizationLevel,
    Step,
};
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Address, Instruction, Operation};
use einsmith_ir::{DType, Result};
use itertools::Itertools;

use crate::algorithm::{Algorithm, Candidate};
use crate::command::CommandSequence;
use crate::communicator::NcclCommunicator;
use crate::context::GpuContext;
use crate::disk::Key;
use crate::driver::Driver;
use crate::executable::GpuExecutable;
use crate::settings::Settings;
use crate::vendor_model::MIN_LIBRARY_SECONDS;
use crate::{exit, fork, gemm_lowering, parallel};

/// A [`Backend`] that generates kernels for a [`Driver`], and calls its libraries where they are
/// faster.
pub struct Gpu<D: Driver>(Arc<GpuContext<D>>);

impl<D: Driver> Gpu<D> {
    /// A backend with [`Settings::from_environment`].
    pub fn new(driver: D) -> Self {
        Self::with_settings(driver, Settings::from_environment())
    }

    /// A backend with these settings, whatever the environment says.
    pub fn with_settings(driver: D, settings: Settings) -> Self {
        Self(Arc::new(GpuContext::new(driver, settings)))
    }

    /// Lowers each of `candidates` that supports `op`.
    fn lower_candidates(
        &self,
        op: &Operation,
        candidates: impl IntoIterator<Item = Candidate>,
    ) -> Vec<Arc<dyn CompiledOp>> {
        let lower =
            |candidate| self.0.lower_op(op, &candidate, &|copy| self.0.lower_optimized(copy)).ok();
        candidates.into_iter().filter_map(lower).map(erase_type).collect()
    }
}

fn erase_type(sequence: CommandSequence) -> Arc<dyn CompiledOp> {
    Arc::new(sequence)
}

impl<D: Driver> CostModel for Gpu<D> {
    fn estimate_seconds(&self, op: &FusedOp, accuracy: Accuracy, max_seconds: f64) -> Option<f64> {
        let target = self.0.driver.target();
        if !op.is_contraction() {
            return Some(einsmith_kernels::estimate_streaming_seconds(op.bytes_moved(), target));
        }
        let Some(contraction) = &op.match_contraction() else {
            return einsmith_kernels::estimate_fused_seconds(op, max_seconds, target);
        };
        if accuracy == Accuracy::Detailed {
            let library = gemm_lowering::list_lowerings(contraction, target)
                .into_iter()
                .map(|(_, seconds)| seconds);
            return Some(
                library.fold(
                    einsmith_kernels::estimate_searched_seconds(contraction, target),
                    f64::min,
                ),
            );
        }
        let generated = einsmith_kernels::estimate_contraction_seconds(contraction, target);
        let direct = (generated > MIN_LIBRARY_SECONDS)
            .then(|| gemm_lowering::select_lowering(contraction, [false; 3], target));
        Some(
            direct
                .flatten()
                .map_or(generated, |(_, lowered_gemm)| generated.min(lowered_gemm.call_seconds)),
        )
    }
}

impl<D: Driver> Backend for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        self.0.driver.info()
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.0.pool.allocate(&self.0.driver, bytes)
    }

    fn free_bytes(&self) -> Option<usize> {
        Some(self.0.driver.free_bytes().ok()?.saturating_add(self.0.pool.cached_bytes()))
    }

    fn memory_usage(&self) -> MemoryUsage {
        self.0.pool.measure_usage()
    }

    fn release_cached_memory(&self) {
        self.0.pool.shrink_to(&self.0.driver, 0);
    }

    unsafe fn release(&self, address: Address, bytes: usize) {
        // SAFETY: the caller's precondition is the pool's.
        unsafe { self.0.pool.release(&self.0.driver, address, bytes) }
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller's precondition is the driver's.
        unsafe { self.0.driver.upload(source, target) }
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's precondition is that of both calls.
        unsafe {
            parallel::touch_pages(target)?;
            self.0.driver.download(source, target)
        }
    }

    fn compile_op(
        &self,
        instruction: &Instruction,
        level: OptimizationLevel,
        max_seconds: f64,
    ) -> Result<Option<Arc<dyn CompiledOp>>> {
        fork::check_process()?;
        let (context, op) = (&self.0, &instruction.op);
        let sequence = match (op.as_fused(), level) {
            (Some(fused), _) if !fused.is_contraction() => {
                let seconds = self
                    .estimate_seconds(fused, Accuracy::Heuristic, max_seconds)
                    .unwrap_or_default();
                let candidate = Candidate { algorithm: Algorithm::LoopNest, seconds };
                Some(context.lower_op(op, &candidate, &|copy| context.lower_optimized(copy))?)
            }
            (_, OptimizationLevel::Baseline) => context.select_baseline(op, max_seconds)?,
            (_, OptimizationLevel::Optimized) => context.select_optimized(op, max_seconds)?,
            (_, OptimizationLevel::Forced(index)) => context.select_forced(op, index)?,
        };
        Ok(sequence.map(erase_type))
    }

    fn attach_epilogue(
        &self,
        producer: &dyn CompiledOp,
        fused: &Instruction,
        level: OptimizationLevel,
    ) -> Option<Arc<dyn CompiledOp>> {
        let producer = Some(CommandSequence::downcast(producer)).filter(|each| each.is_final)?;
        let sequence = self
            .0
            .lower_op(&fused.op, &producer.candidate, &|copy| self.0.lower_optimized(copy))
            .ok()?;
        (level != OptimizationLevel::Baseline || self.0.is_compiled(&sequence))
            .then(|| erase_type(sequence))
    }

    fn link_program(&self, steps: Arc<[Step]>) -> Result<Box<dyn Executable>> {
        fork::check_process()?;
        Ok(Box::new(GpuExecutable::new(&self.0, &steps)?))
    }

    fn jit(&self) -> Option<&dyn Jit> {
        (!fork::is_child()).then_some(self)
    }

    fn finish_compiling(&self) {
        self.0.background.finish();
    }

    fn count_algorithms(&self, op: &Operation) -> usize {
        match op.as_fused() {
            Some(op) if !op.is_contraction() => 1,
            _ => self.0.list_forced_candidates(op).len(),
        }
    }

    fn supports_fusion(&self, op: &FusedOp) -> bool {
        self.estimate_seconds(op, Accuracy::Heuristic, f64::INFINITY).is_some()
    }

    fn list_kernel_families(&self, dtype: DType) -> Vec<&'static str> {
        let mut families = einsmith_kernels::list_families(dtype, self.0.driver.target());
        if !dtype.is_integer() && self.0.load_blas().is_some_and(|blas| blas.supports(dtype)) {
            families.push(gemm_lowering::FAMILY);
        }
        families
    }

    fn solver(&self) -> Option<&dyn Solver> {
        self.0.load_solver()
    }

    fn call_library(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.0.pool.call_library(&self.0.driver, call)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.driver.synchronize()
    }

    fn collectives(&self) -> Result<Box<dyn Collectives>> {
        Ok(Box::new(NcclCommunicator::new(&self.0)?))
    }
}

impl<D: Driver> Jit for Gpu<D> {
    fn run_concurrently(
        &self,
        count: usize,
        job: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        parallel::map(&(0..count).collect_vec(), |&index| job(index)).map(drop)
    }

    fn submit_job(&self, job: Box<dyn FnOnce() + Send>) -> bool {
        exit::register_handler();
        self.0.background.submit(job)
    }

    fn read_decision(&self, key: u128, level: OptimizationLevel) -> Option<Arc<[u8]>> {
        let (GpuContext { decisions, disk, .. }, key) =
            (&*self.0, Key::of((self.0.decision_scope, key)));
        decisions.get(&key).or_else(|| {
            let may_exist = level != OptimizationLevel::Baseline || disk.contains(key);
            let contents: Arc<[u8]> = may_exist.then(|| disk.read(key))??.into();
            decisions.insert(key, contents.clone());
            Some(contents)
        })
    }

    fn write_decision(&self, key: u128, contents: &[u8]) {
        let key = Key::of((self.0.decision_scope, key));
        self.0.disk.write(key, contents);
        self.0.decisions.insert(key, contents.into());
    }

    fn list_alternatives(
        &self,
        op: &Operation,
        current: Option<&dyn CompiledOp>,
        max_seconds: f64,
    ) -> Vec<Arc<dyn CompiledOp>> {
        let current =
            current.map(|current| &CommandSequence::downcast(current).candidate.algorithm);
        let candidates = self.0.list_tuning_candidates(op, max_seconds).into_iter();
        self.lower_candidates(
            op,
            candidates.filter(|candidate| Some(&candidate.algorithm) != current),
        )
    }

    fn list_library_variants(
        &self,
        op: &Operation,
        compiled: &dyn CompiledOp,
    ) -> Vec<Arc<dyn CompiledOp>> {
        self.lower_candidates(
            op,
            self.0.list_library_variants(op, &CommandSequence::downcast(compiled).candidate),
        )
    }

    fn store_ranking(&self, op: &Operation, ranking: &[&dyn CompiledOp]) {
        let candidates =
            ranking.iter().map(|&each| CommandSequence::downcast(each).candidate.clone());
        self.0.store_ranking(op, &candidates.collect_vec());
    }
}
