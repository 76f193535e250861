//! The CPU backend of einsmith.
//!
//! A contraction is scheduled as a grid of cache blocks, which are partitioned among the threads of
//! the caller's rayon pool. One microkernel, compiled for each instruction set, computes
//! `C = Σ X × Y` in a block, where X and Y are the contraction's inputs in the faster order.

#[doc(hidden)]
pub mod calibration;

mod block;
mod compiled_op;
mod epilogue;
mod executable;
mod fused;
mod grid;
mod loop_nest;
mod memory;
mod memory_limits;
mod nest;
mod op;
mod operands;
mod parallel;
mod schedule;
mod simd;
mod task_graph;
mod team;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use einsmith_core::backend::{
    Backend, CompiledOp, DeviceInfo, Executable, MemoryUsage, OptimizationLevel, Step,
};
use einsmith_ir::cost::{Accuracy, CostModel};
use einsmith_ir::fused_op::FusedOp;
use einsmith_ir::program::{Address, Instruction, Operation};
use einsmith_ir::{DType, Result};
use fearless_simd::Level;

use self::compiled_op::{CpuOp, FORCED_PARTITION_COUNTS};
use self::executable::CpuExecutable;
use self::fused::FusedOps;
use self::fused::blocking::{CacheBlocking, exceeds_cache, saves_traffic};
use self::memory::Pool;
use self::schedule::Schedule;
use self::schedule::heuristic::{self, CYCLES_PER_SECOND};
use self::schedule::vectorization::VectorAxisKind;
use self::simd::KernelSet;

pub use memory_limits::query_physical_bytes;

/// The host's processors, with the widest instruction set that they have.
pub struct Cpu {
    info: DeviceInfo,
    kernel_set: KernelSet,
    pool: Pool,
}

impl Default for Cpu {
    fn default() -> Self {
        Self::with_level(Level::new())
    }
}

impl Cpu {
    fn with_level(level: Level) -> Self {
        let kernel_set = KernelSet::new(level);
        let description = format!(
            "{} with {}",
            std::env::consts::ARCH,
            kernel_set.get(DType::F32).instruction_set
        );
        Self {
            info: DeviceInfo { name: "cpu".into(), description },
            kernel_set,
            pool: Pool::default(),
        }
    }
}

impl CostModel for Cpu {
    fn estimate_seconds(&self, op: &FusedOp, _: Accuracy, max_seconds: f64) -> Option<f64> {
        let get_kernels = || self.kernel_set.get(op.dtype());
        let cycles = match op.match_contraction() {
            Some(contraction) => heuristic::estimate_cycles(&contraction, get_kernels()),
            None if !op.is_contraction() => {
                op.bytes_moved()
                    * heuristic::cycles_per_byte(op.bytes_moved(), self.kernel_set.get(DType::F32))
            }
            None if !saves_traffic(op, get_kernels()) => return None,
            None => {
                CacheBlocking::select_fastest(op, get_kernels(), max_seconds * CYCLES_PER_SECOND)?
                    .cycles
            }
        };
        Some(cycles / CYCLES_PER_SECOND)
    }

    fn can_gain_from_fusion(&self, op: &FusedOp) -> bool {
        (op.input_count..op.output_id())
            .any(|id| exceeds_cache(op, id, self.kernel_set.get(op.dtype())))
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.pool.allocate(bytes)
    }

    fn computes_in_host_memory(&self) -> bool {
        true
    }

    fn free_bytes(&self) -> Option<usize> {
        self.pool.query_available_bytes()
    }

    fn memory_usage(&self) -> MemoryUsage {
        self.pool.measure_usage()
    }

    fn release_cached_memory(&self) {
        self.pool.release_cached();
    }

    unsafe fn release(&self, address: Address, bytes: usize) {
        // SAFETY: the caller's precondition is the same.
        unsafe { self.pool.release(address, bytes) }
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller guarantees `target`.
        unsafe { parallel::copy(source.as_ptr() as Address, target, source.len()) }
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees both.
        unsafe { parallel::copy(source, target.cast::<u8>() as Address, target.len()) }
    }

    /// The compiler's estimate of a fusion is this backend's best, so `max_seconds` adds nothing.
    fn compile_op(
        &self,
        instruction: &Instruction,
        level: OptimizationLevel,
        _: f64,
    ) -> Result<Option<Arc<dyn CompiledOp>>> {
        let Some(op) = instruction.op.as_fused() else { return Ok(None) };
        Ok(CpuOp::new(op, instruction, level, &self.kernel_set)?.map(|op| Arc::new(op) as _))
    }

    fn attach_epilogue(
        &self,
        producer: &dyn CompiledOp,
        fused: &Instruction,
        level: OptimizationLevel,
    ) -> Option<Arc<dyn CompiledOp>> {
        let producer: &CpuOp = (producer as &dyn std::any::Any).downcast_ref()?;
        Some(Arc::new(producer.attach_epilogue(fused.op.as_fused()?, level, &self.kernel_set)?))
    }

    fn link_program(&self, steps: Arc<[Step]>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CpuExecutable::new(steps)))
    }

    fn count_algorithms(&self, op: &Operation) -> usize {
        op.as_fused().map_or(0, |op| match op.match_contraction() {
            Some(contraction) => {
                Schedule::count(&contraction, self.kernel_set.get(contraction.dtype))
            }
            None if op.is_contraction() => FORCED_PARTITION_COUNTS.len(),
            None => 1,
        })
    }

    fn supports_fusion(&self, _: &FusedOp) -> bool {
        true
    }

    fn list_kernel_families(&self, _: DType) -> Vec<&'static str> {
        VectorAxisKind::ALL
            .map(VectorAxisKind::name)
            .into_iter()
            .chain([FusedOps::FAMILY])
            .collect()
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
