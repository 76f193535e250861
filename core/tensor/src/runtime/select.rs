//! Algorithm selection: each instruction becomes a backend's op, or a decomposition into several.

use std::sync::{Arc, OnceLock};

use einsmith_compiler::{
    estimate_program_seconds, find_first_occurrences, fuse_epilogue, list_decompositions,
};
use einsmith_ir::liveness::assign_buffers;
use einsmith_ir::program::{BufferSlice, Instruction, Operation, Program};
use einsmith_ir::{Error, Result};
use itertools::Itertools;

use super::decisions::DecisionKey;
use crate::backend::{Backend, CompiledOp, Jit, OptimizationLevel};

/// A program with an op for each instruction. No kernel has been loaded yet.
#[derive(Clone)]
pub(super) struct SelectedProgram {
    pub program: Program,
    pub ops: Vec<SelectedOp>,
    /// Whether [`OptimizationLevel::Optimized`] would select the same.
    pub is_final: bool,
}

#[derive(Clone)]
pub(super) enum SelectedOp {
    Device(Arc<dyn CompiledOp>),
    /// The bodies of a slice loop, with their buffers assigned.
    Loop(Vec<SelectedProgram>),
}

/// What replaces one instruction.
#[derive(Clone)]
pub(super) enum Selection {
    Op(SelectedOp),
    /// The decomposition with this index.
    Decomposition(usize, SelectedProgram),
}

/// The stored choice for an op that has decompositions.
pub(super) type StoredDecomposition = Option<usize>;

pub(super) fn create_decomposition_key<'a>(jit: &'a dyn Jit, op: &Operation) -> DecisionKey<'a> {
    DecisionKey::new(jit, ("decomposition", op))
}

impl SelectedProgram {
    /// The sum of its ops' estimates, outside loops.
    pub fn estimate_seconds(&self) -> f64 {
        let estimate = |op: &SelectedOp| match op {
            SelectedOp::Device(op) => op.estimated_seconds(),
            SelectedOp::Loop(_) => 0.0,
        };
        self.ops.iter().map(estimate).sum()
    }

    pub fn assign_buffers(&mut self) -> Result<()> {
        assign_buffers(&mut self.program, |index| match &self.ops[index] {
            SelectedOp::Device(op) => op.workspace_bytes(),
            SelectedOp::Loop(bodies) => {
                bodies.iter().map(|body| body.program.workspace_bytes).max().unwrap_or(0)
            }
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Selector<'a> {
    pub backend: &'a dyn Backend,
    pub level: OptimizationLevel,
}

impl Selector<'_> {
    /// Selects the ops of `program`, fuses their epilogues, and assigns its buffers.
    pub fn compile_program(self, program: Program) -> Result<SelectedProgram> {
        let mut selected = self.select_ops(program)?;
        self.fuse_epilogues(&mut selected);
        selected.assign_buffers()?;
        Ok(selected)
    }

    pub fn select_ops(self, mut program: Program) -> Result<SelectedProgram> {
        let instructions = std::mem::take(&mut program.instructions);
        program.instructions.reserve(instructions.len());
        let selections = self.select_each(&instructions)?;
        let mut selected = SelectedProgram {
            program,
            ops: Vec::with_capacity(instructions.len()),
            is_final: true,
        };
        for (instruction, (selection, is_final)) in instructions.into_iter().zip(selections) {
            selected.is_final &= is_final;
            match selection {
                Selection::Op(op) => {
                    selected.program.instructions.push(instruction);
                    selected.ops.push(op);
                }
                Selection::Decomposition(_, callee) => {
                    selected.program.inline(&callee.program, &instruction);
                    selected.ops.extend(callee.ops);
                }
            }
        }
        Ok(selected)
    }

    /// Selects once for each distinct instruction, concurrently if that takes searches.
    fn select_each(self, instructions: &[Instruction]) -> Result<Vec<(Selection, bool)>> {
        if let [instruction] = instructions {
            return Ok(vec![self.select_instruction(instruction)?]);
        }
        let keys = instructions.iter().map(|instruction| {
            let is_parameter = instruction
                .operands
                .iter()
                .map(|operand| matches!(operand, BufferSlice::Parameter(_)));
            let parameter_mask =
                is_parameter.fold(0u64, |mask, bit| mask.wrapping_shl(1) | u64::from(bit));
            (&instruction.op, instruction.reuse_distance_bytes, parameter_mask)
        });
        let first_indices = find_first_occurrences(&keys.collect_vec(), |&key| key);
        let distinct =
            (0..instructions.len()).filter(|&index| first_indices[index] == index).collect_vec();
        let jit = self.backend.jit().filter(|_| self.level != OptimizationLevel::Baseline);
        let selections = map_concurrently(jit, &distinct, |&index| {
            self.select_instruction(&instructions[index])
        })?;
        let get_selection =
            |first| selections[distinct.partition_point(|index| index < first)].clone();
        Ok(first_indices.iter().map(get_selection).collect())
    }

    /// Returns the selection, and whether it is final.
    pub fn select_instruction(self, instruction: &Instruction) -> Result<(Selection, bool)> {
        let Self { backend, level } = self;
        if let Operation::Loop(slice_loop) = &instruction.op {
            let bodies = slice_loop.bodies.iter().map(|body| self.compile_program(body.clone()));
            return Ok((Selection::Op(SelectedOp::Loop(bodies.try_collect()?)), true));
        }
        let decompositions = list_decompositions(&instruction.op, backend);
        let selection = match level {
            _ if decompositions.is_empty() => self.select_backend_op(instruction, f64::INFINITY)?,
            OptimizationLevel::Forced(index) => {
                Some(self.force_selection(instruction, decompositions, index)?)
            }
            _ => return self.choose_selection(instruction, &decompositions),
        };
        let selection = selection
            .ok_or_else(|| Error::Limit(format!("no kernel supports {}", instruction.op)))?;
        let is_final = selection.is_final();
        Ok((selection, is_final))
    }

    fn select_backend_op(
        self,
        instruction: &Instruction,
        max_seconds: f64,
    ) -> Result<Option<Selection>> {
        let op = self.backend.compile_op(instruction, self.level, max_seconds)?;
        Ok(op.map(|op| Selection::Op(SelectedOp::Device(op))))
    }

    fn select_decomposition(self, decompositions: &[Program], index: usize) -> Result<Selection> {
        Ok(Selection::Decomposition(index, self.select_ops(decompositions[index].clone())?))
    }

    /// Takes the stored choice between the backend's op and `decompositions`, or else the fastest.
    fn choose_selection(
        self,
        instruction: &Instruction,
        decompositions: &[Program],
    ) -> Result<(Selection, bool)> {
        let key = self.backend.jit().map(|jit| create_decomposition_key(jit, &instruction.op));
        let stored = match key.and_then(|key| key.read_decision::<StoredDecomposition>(self.level))
        {
            Some(Some(index)) if index < decompositions.len() => {
                Some(self.select_decomposition(decompositions, index)?)
            }
            // The backend may lack the library now, or the compiled kernel.
            Some(None) => self.select_backend_op(instruction, f64::INFINITY)?,
            _ => None,
        };
        if let Some(selection) = stored {
            let is_final = selection.is_final();
            return Ok((selection, is_final));
        }

        let is_optimized = self.level != OptimizationLevel::Baseline;
        // A convolution's decompositions differ too little for heuristic estimates to rank them.
        let is_detailed =
            key.is_some() && is_optimized && matches!(instruction.op, Operation::Convolution(_));
        let estimates = decompositions.iter().map(|program| match is_detailed {
            true => self
                .select_ops(program.clone())
                .map_or(f64::MAX, |selected| selected.estimate_seconds()),
            false => estimate_program_seconds(program, self.backend),
        });
        let (index, seconds) =
            estimates.enumerate().min_by(|x, y| x.1.total_cmp(&y.1)).unwrap_or_default();
        let selection = match self.select_backend_op(instruction, seconds) {
            Ok(Some(selection)) => selection,
            _ => self.select_decomposition(decompositions, index)?,
        };
        if let Some(key) = key.filter(|_| is_optimized) {
            key.write_decision(&selection.to_stored());
        }
        Ok((selection, is_optimized))
    }

    /// The selection with this index, modulo [`count_forced_selections`].
    fn force_selection(
        self,
        instruction: &Instruction,
        decompositions: Vec<Program>,
        index: usize,
    ) -> Result<Selection> {
        let (mut backend_index, mut inner) = (Some(index), self);
        if let Operation::Convolution(_) = instruction.op {
            let decomposed_count = count_decomposed_selections(self.backend, &decompositions);
            backend_index = (index % count_forced_selections(self.backend, &instruction.op))
                .checked_sub(decomposed_count);
            inner.level = if self.backend.jit().is_some() {
                OptimizationLevel::Optimized
            } else {
                self.level
            };
        }
        let forced =
            backend_index.map(|index| Self { level: OptimizationLevel::Forced(index), ..self });
        match forced
            .map(|forced| forced.select_backend_op(instruction, f64::INFINITY))
            .transpose()?
            .flatten()
        {
            Some(selection) => Ok(selection),
            None => inner.select_decomposition(&decompositions, index % decompositions.len()),
        }
    }

    /// Merges each elementwise op into the contraction before it, where the backend supports that.
    fn fuse_epilogues(self, selected: &mut SelectedProgram) {
        let SelectedProgram { program, ops, is_final } = selected;
        for index in (1..ops.len()).rev() {
            let Some(fused) =
                fuse_epilogue(&program.instructions[index - 1], &program.instructions[index])
            else {
                continue;
            };
            let SelectedOp::Device(producer) = &ops[index - 1] else { continue };
            match self.backend.attach_epilogue(&**producer, &fused, self.level) {
                Some(op) => {
                    (program.instructions[index - 1], ops[index - 1]) =
                        (fused, SelectedOp::Device(op));
                    program.instructions.remove(index);
                    ops.remove(index);
                }
                None => *is_final &= self.level != OptimizationLevel::Baseline,
            }
        }
    }
}

impl Selection {
    fn is_final(&self) -> bool {
        match self {
            Self::Op(SelectedOp::Device(op)) => op.is_final(),
            Self::Op(SelectedOp::Loop(_)) => true,
            Self::Decomposition(_, program) => program.is_final,
        }
    }

    pub fn to_stored(&self) -> StoredDecomposition {
        match *self {
            Self::Op(_) => None,
            Self::Decomposition(index, _) => Some(index),
        }
    }
}

/// The number of distinct selections that [`OptimizationLevel::Forced`] can name for `op`.
pub(super) fn count_forced_selections(backend: &dyn Backend, op: &Operation) -> usize {
    match op {
        Operation::Convolution(_) => {
            count_decomposed_selections(backend, &list_decompositions(op, backend))
                + backend.count_algorithms(op)
        }
        _ => backend.count_algorithms(op),
    }
}

/// Each forced algorithm costs a JIT backend a compilation, so a convolution forces none on it.
fn count_decomposed_selections(backend: &dyn Backend, decompositions: &[Program]) -> usize {
    let instructions = decompositions.iter().flat_map(|program| &program.instructions);
    let counts = instructions
        .filter(|_| backend.jit().is_none())
        .map(|each| backend.count_algorithms(&each.op));
    counts.fold(decompositions.len(), usize::max)
}

/// Maps `items`, on the compiler threads of `jit` if there is one, and stops at the first error.
pub(super) fn map_concurrently<T: Sync, U: Send + Sync>(
    jit: Option<&dyn Jit>,
    items: &[T],
    job: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let Some(jit) = jit else { return items.iter().map(job).collect() };
    let results = items.iter().map(|_| OnceLock::new()).collect_vec();
    jit.run_concurrently(items.len(), &|index| {
        job(&items[index]).map(|result| _ = results[index].set(result))
    })?;
    Ok(results.into_iter().filter_map(OnceLock::into_inner).collect())
}
