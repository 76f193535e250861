//! Autotuning: selecting each op's algorithm or decomposition by measurement.

use std::collections::HashSet;
use std::fmt;
use std::num::NonZero;
use std::sync::Arc;

use einsmith_compiler::list_decompositions;
use einsmith_ir::program::{BufferSlice, Instruction, Operation, Program, ScalarOperand};
use einsmith_ir::{Error, Result};
use itertools::Itertools;

use super::compile::list_instructions;
use super::device::Device;
use super::fixture::{BenchmarkFixture, list_steps};
use super::select::{
    SelectedOp, SelectedProgram, Selection, Selector, create_decomposition_key, map_concurrently,
};
use crate::backend::{CompiledOp, Jit, OptimizationLevel};

/// The cost model is trusted to exclude a candidate that it estimates to be this many times slower.
const MAX_MODEL_ERROR: f64 = 4.0;

/// An op that is measured at less than this is mostly its launch, and is left unchanged.
const MIN_TUNED_SECONDS: f64 = 3e-6;

/// An alternative must be faster by this factor, so that noise does not change a decision.
const MIN_GAIN: f64 = 1.01;

/// So many candidates are timed again, if they last long enough to heat the GPU.
const TOP_CANDIDATE_COUNT: usize = 3;
const HEATING_SECONDS: f64 = 1e-3;

/// What tuning found for one distinct step.
#[derive(Clone, Debug, PartialEq)]
pub struct Tuned {
    /// How many distinct steps are tuned by now, this one included.
    pub done: usize,
    /// How many there are in all.
    pub total: usize,
    /// The step's type and sizes, as text.
    pub step: String,
    /// How many candidates were timed.
    pub timed: usize,
    /// Each candidate that failed or gave a wrong result, with its error.
    pub rejected: Vec<String>,
    /// The measured time of the previous selection, unless that was rejected.
    pub seconds_before: Option<f64>,
    /// The measured time of the fastest candidate.
    pub seconds_after: f64,
}

impl fmt::Display for Tuned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { done, total, step, timed, rejected, .. } = self;
        let after = self.seconds_after * 1e6;
        write!(f, "{done} of {total} ({step}): {after:.1} µs, best of {timed}")?;
        if let Some(before) = self.seconds_before {
            write!(f, ", from {:.1} µs", before * 1e6)?;
        }
        rejected.iter().try_for_each(|error| write!(f, "\n  rejected {error}"))
    }
}

/// One way to run an op.
#[derive(Clone)]
struct Candidate {
    selection: Selection,
    /// The same as a program, whose parameters are the op's inputs.
    program: SelectedProgram,
}

impl Candidate {
    fn new(op: &Operation, selection: Selection) -> Self {
        let program = match &selection {
            Selection::Decomposition(_, program) => program.clone(),
            Selection::Op(selected) => {
                let program =
                    Program { instructions: vec![create_instruction(op)], ..Program::default() };
                SelectedProgram { program, ops: vec![selected.clone()], is_final: true }
            }
        };
        Self { selection, program }
    }

    fn from_backend_op(op: &Operation, compiled: Arc<dyn CompiledOp>) -> Self {
        Self::new(op, Selection::Op(SelectedOp::Device(compiled)))
    }

    fn as_backend_op(&self) -> Option<&Arc<dyn CompiledOp>> {
        match &self.selection {
            Selection::Op(SelectedOp::Device(op)) => Some(op),
            _ => None,
        }
    }
}

fn create_instruction(op: &Operation) -> Instruction {
    let operands = (0..op.output_index()).map(BufferSlice::Parameter).chain([BufferSlice::Output]);
    Instruction::new(op.clone(), operands, ScalarOperand::INHERITED_FACTORS)
}

/// An elementwise op or a reduction has one algorithm.
fn is_tunable(op: &Operation) -> bool {
    op.as_fused().is_none_or(|op| op.is_contraction())
}

/// Tunes each distinct op of `programs`, so that later compilations select the fastest candidates.
///
/// An op that fails does not stop the others. The error is that of the first.
pub(crate) fn tune_programs(
    device: &Device,
    programs: &[Program],
    progress: &mut dyn FnMut(&Tuned),
) -> Result<()> {
    let Some(jit) = device.backend().jit() else { return Ok(()) };
    let tuner = Tuner {
        device,
        jit,
        selector: Selector { backend: device.backend(), level: OptimizationLevel::Optimized },
    };
    let ops = programs.iter().flat_map(list_instructions).map(|instruction| instruction.op.clone());
    let ops = ops.filter(is_tunable).unique().collect_vec();
    let (mut done, mut result, mut tuned_nested_ops) = (0, Ok(()), HashSet::new());
    // Compiling and timing alternate, so that neither disturbs the other.
    for batch in ops.chunks(std::thread::available_parallelism().map_or(1, NonZero::get)) {
        let mut nested_ops = Vec::new();
        for (op, candidates) in batch.iter().zip(tuner.compile_candidates(batch)?) {
            done += 1;
            result = result.and(tuner.benchmark_candidates(op, candidates).map(|(best, tuned)| {
                // The copies around a library call and the ops of a decomposition have their own decisions.
                nested_ops.extend(match best.as_backend_op() {
                    Some(compiled) => compiled.list_nested_ops(),
                    None => best
                        .program
                        .program
                        .instructions
                        .iter()
                        .map(|each| each.op.clone())
                        .collect(),
                });
                progress(&Tuned { done, total: ops.len(), ..tuned });
            }));
        }
        nested_ops.retain(|op| is_tunable(op) && tuned_nested_ops.insert(op.clone()));
        for (op, candidates) in nested_ops.iter().zip(tuner.compile_candidates(&nested_ops)?) {
            result = result.and(tuner.benchmark_candidates(op, candidates).map(drop));
        }
    }
    result
}

struct Tuner<'a> {
    device: &'a Device,
    jit: &'a dyn Jit,
    selector: Selector<'a>,
}

impl Tuner<'_> {
    fn create_fixture(&self, op: &Operation) -> Result<BenchmarkFixture<'_>> {
        let reference = list_decompositions(op, self.selector.backend).into_iter().next();
        let reference = reference.map(|program| self.selector.select_ops(program)).transpose()?;
        BenchmarkFixture::new(self.device, op, reference.as_ref())
    }

    /// The candidates of each op, with the current selection first and every kernel compiled.
    fn compile_candidates(&self, ops: &[Operation]) -> Result<Vec<Vec<Candidate>>> {
        let mut jobs = Vec::new();
        for op in ops {
            let current =
                Candidate::new(op, self.selector.select_instruction(&create_instruction(op))?.0);
            let measure = || self.create_fixture(op)?.measure_candidate(&current.program);
            let is_short = current.program.estimate_seconds() < MIN_TUNED_SECONDS
                && measure().is_ok_and(|seconds| seconds < MIN_TUNED_SECONDS);
            jobs.push((op, current, is_short));
        }
        let lists = map_concurrently(Some(self.jit), &jobs, |(op, current, is_short)| {
            let alternatives =
                if *is_short { Vec::new() } else { self.list_alternatives(op, current) };
            Ok([current.clone()].into_iter().chain(alternatives).collect_vec())
        })?;
        // A kernel that does not compile is rejected when it is timed.
        let link = |candidate: &&Candidate| {
            Ok(self
                .selector
                .backend
                .link_program(list_steps(candidate.program.clone()).into())
                .is_ok())
        };
        map_concurrently(Some(self.jit), &lists.iter().flatten().collect_vec(), link)?;
        Ok(lists)
    }

    fn list_alternatives(&self, op: &Operation, current: &Candidate) -> Vec<Candidate> {
        let max_seconds = current.program.estimate_seconds() * MAX_MODEL_ERROR;
        let backend_ops =
            self.jit.list_alternatives(op, current.as_backend_op().map(|op| &**op), max_seconds);
        let decompositions = list_decompositions(op, self.selector.backend).into_iter().enumerate();
        let decompositions =
            decompositions.filter(|&(index, _)| current.selection.to_stored() != Some(index));
        let decompositions = decompositions.filter_map(|(index, program)| {
            let selected = self.selector.select_ops(program).ok()?;
            (selected.estimate_seconds() < max_seconds)
                .then(|| Candidate::new(op, Selection::Decomposition(index, selected)))
        });
        backend_ops
            .into_iter()
            .map(|compiled| Candidate::from_backend_op(op, compiled))
            .chain(decompositions)
            .collect()
    }

    /// Times `candidates` and stores their ranking. Returns the best, and a report without its counts.
    fn benchmark_candidates(
        &self,
        op: &Operation,
        mut candidates: Vec<Candidate>,
    ) -> Result<(Candidate, Tuned)> {
        let fixture = self.create_fixture(op)?;
        // Each time is listed with the index of its candidate.
        let (mut times, mut rejected) = (Vec::new(), Vec::new());
        let mut measure = |index: usize, candidate: &Candidate| {
            let result = fixture.measure_candidate(&candidate.program).inspect_err(|error| {
                let name = candidate
                    .as_backend_op()
                    .map_or_else(|| "a decomposition".into(), ToString::to_string);
                tracing::warn!(%op, name, %error, "rejecting a candidate");
                rejected.push(format!("{name}: {error}"));
            });
            result.ok().map(|seconds| (seconds, index))
        };
        times.extend(
            candidates
                .iter()
                .enumerate()
                .filter_map(|(index, candidate)| measure(index, candidate)),
        );
        times.sort_by(|x, y| x.0.total_cmp(&y.0));

        // The library's other solutions are tried on the fastest lowering to it.
        let library_call = times
            .iter()
            .filter_map(|&(_, index)| candidates[index].as_backend_op())
            .find(|op| op.is_library_call());
        for variant in
            library_call.map(|call| self.jit.list_library_variants(op, &**call)).unwrap_or_default()
        {
            candidates.push(Candidate::from_backend_op(op, variant));
            times.extend(measure(candidates.len() - 1, &candidates[candidates.len() - 1]));
        }
        times.sort_by(|x, y| x.0.total_cmp(&y.0));
        if times.first().is_some_and(|&(seconds, _)| seconds > HEATING_SECONDS) {
            remeasure_top_candidates(&mut times, |index| {
                fixture.measure_candidate(&candidates[index].program)
            })?;
        }

        let seconds_before = times.iter().find(|time| time.1 == 0).map(|time| time.0);
        let get_rank =
            |&(seconds, index): &(f64, usize)| seconds / if index == 0 { MIN_GAIN } else { 1.0 };
        times.sort_by(|x, y| get_rank(x).total_cmp(&get_rank(y)));
        let Some(&(seconds_after, best)) = times.first() else {
            return Err(Error::Device(format!(
                "no kernel for {op} passed its check: {}",
                rejected.join("; ")
            )));
        };
        let ranking = times
            .iter()
            .filter_map(|&(_, index)| candidates[index].as_backend_op())
            .map(|op| &**op);
        self.jit.store_ranking(op, &ranking.collect_vec());
        if op.as_fused().is_none_or(|op| op.stage_ids().len() > 1) {
            create_decomposition_key(self.jit, op)
                .write_decision(&candidates[best].selection.to_stored());
        }
        let step =
            op.describe_operand(0).iter().map(|input| format!("{} {op}", input.dtype)).collect();
        let tuned = Tuned {
            done: 0,
            total: 0,
            step,
            timed: times.len(),
            rejected,
            seconds_before,
            seconds_after,
        };
        Ok((candidates.swap_remove(best), tuned))
    }
}

/// Times the fastest candidates and the current one again, in an order that favours none.
///
/// The first to run had a cooler GPU, with faster clocks. `times` is sorted.
fn remeasure_top_candidates(
    times: &mut [(f64, usize)],
    measure: impl Fn(usize) -> Result<f64>,
) -> Result<()> {
    let (top, others): (Vec<_>, Vec<_>) =
        (0..times.len()).partition(|&rank| rank < TOP_CANDIDATE_COUNT || times[rank].1 == 0);
    top.iter().for_each(|&rank| times[rank].0 = 0.0);
    for &rank in top.iter().chain(top.iter().rev()) {
        times[rank].0 += measure(times[rank].1)? / 2.0;
    }
    // The others keep their order behind them.
    let max_seconds = top.iter().map(|&rank| times[rank].0).fold(0.0, f64::max);
    others.into_iter().for_each(|rank| times[rank].0 += max_seconds);
    Ok(())
}
