//! Instantiates templates for a schedule, and estimates its time.

use einsmith_ir::contraction::{B, C, Contraction};

use super::parameters::{Candidate, KernelTemplate, Schedule};
use crate::codegen::kernel::ShapeMode;
use crate::cost::{KernelProfile, estimate_streaming_seconds};
use crate::problem::Problem;
use crate::target::Target;
use crate::templates::direct::DirectKernel;
use crate::templates::tiled::{TiledConfig, TiledKernel};
use crate::templates::transpose::TransposeKernel;

/// A problem and a target, for which schedules are evaluated and lowered.
pub(crate) struct ScheduleContext<'a> {
    pub problem: Problem,
    /// The main kernel's problem if a split-K reduction follows it.
    partial: std::cell::OnceCell<Problem>,
    pub shape_mode: ShapeMode,
    pub target: &'a Target,
}

impl<'a> ScheduleContext<'a> {
    pub fn new(problem: Problem, shape_mode: ShapeMode, target: &'a Target) -> Self {
        Self { problem, partial: Default::default(), shape_mode, target }
    }

    /// The fallback kernel may recompute a bf16x3 product, so that cannot accumulate into C in
    /// place.
    pub fn get_partial_problem(&self, schedule: &Schedule) -> Option<&Problem> {
        let needs_fallback_buffer =
            schedule.is_bf16x3() && self.problem.contraction.store.accumulate;
        let is_partial = schedule.splits > 1 || needs_fallback_buffer;
        is_partial.then(|| self.partial.get_or_init(|| self.problem.to_split_k_partial()))
    }

    pub fn build_direct<'p>(
        &self,
        problem: &'p Problem,
        schedule: &Schedule,
        dominant_operand: u8,
    ) -> Option<DirectKernel<'p>> {
        let (lanes, values_per_thread) = schedule.tile_shape.split_at(problem.axes().len());
        let splits = schedule.splits as usize;
        DirectKernel::new(
            problem,
            lanes,
            values_per_thread,
            dominant_operand.into(),
            splits,
            self.shape_mode,
            self.target,
        )
    }

    pub fn build_tiled<'p>(
        &self,
        problem: &'p Problem,
        schedule: &Schedule,
        config: TiledConfig,
    ) -> Option<TiledKernel<'p>> {
        TiledKernel::new(
            problem,
            &schedule.tile_shape,
            config,
            schedule.splits as usize,
            self.shape_mode,
            self.target,
        )
    }

    /// The main kernel's profile, if `schedule` fits the device.
    pub fn build_profile(&self, schedule: &Schedule) -> Option<KernelProfile> {
        let (problem, target) =
            (self.get_partial_problem(schedule).unwrap_or(&self.problem), self.target);
        Some(match schedule.kind {
            KernelTemplate::Direct { dominant_operand } => {
                self.build_direct(problem, schedule, dominant_operand)?.build_profile(target)
            }
            KernelTemplate::Transpose { threads, max_width } => TransposeKernel::new(
                problem,
                &schedule.tile_shape,
                threads.into(),
                max_width.into(),
                self.shape_mode,
                target,
            )?
            .build_profile(target),
            KernelTemplate::Tiled(config) => {
                self.build_tiled(problem, schedule, config)?.build_profile(target)
            }
        })
    }

    /// The time of all launches, given the main kernel's `profile`.
    pub fn estimate_seconds(&self, schedule: &Schedule, profile: &KernelProfile) -> f64 {
        let splits = schedule.splits as usize;
        let mut seconds = profile.estimate_seconds(splits, self.target);
        if let Some(partial) = self.get_partial_problem(schedule) {
            seconds += estimate_split_k_reduction_seconds(partial, splits, self.target);
        }
        if schedule.is_bf16x3() {
            let growth = if self.problem.input_dtype().is_complex() { 4.0 } else { 2.5 };
            seconds += estimate_streaming_seconds(growth * self.problem.bytes[B], self.target);
            seconds += self.target.costs.kernel.launch_seconds;
        }
        seconds
    }

    /// Estimates the time of `schedule`, with split-K if `may_split` and that is faster.
    pub fn estimate_cost(&self, mut schedule: Schedule, may_split: bool) -> Option<Candidate> {
        schedule.splits = 1;
        let profile = self.build_profile(&schedule)?;
        let mut best = Candidate { seconds: self.estimate_seconds(&schedule, &profile), schedule };
        let (multiprocessors, resident_blocks) =
            (self.target.multiprocessors, profile.block.count_resident_blocks(self.target));
        if !may_split
            || profile.k_tile_count == 1
            || profile.tiles >= 2 * multiprocessors * resident_blocks
        {
            return Some(best);
        }
        let mut trial = best.schedule.clone();
        let options =
            [1, resident_blocks.div_ceil(2), resident_blocks, 3 * resident_blocks].map(|blocks| {
                let splits =
                    (blocks * multiprocessors / profile.tiles).clamp(1, profile.k_tile_count);
                trial.splits =
                    profile.k_tile_count.div_ceil(profile.k_tile_count.div_ceil(splits)) as u32;
                (self.estimate_seconds(&trial, &profile), trial.splits)
            });
        let (seconds, splits) = options.into_iter().min_by(|x, y| x.0.total_cmp(&y.0))?;
        trial.splits = splits;
        if seconds < best.seconds
            && let Some(profile) = self.build_profile(&trial)
        {
            best = Candidate { seconds: self.estimate_seconds(&trial, &profile), schedule: trial };
        }
        Some(best)
    }
}

/// The time to write and reduce `splits` partial results.
pub(crate) fn estimate_split_k_reduction_seconds(
    partial: &Problem,
    splits: usize,
    target: &Target,
) -> f64 {
    estimate_streaming_seconds(partial.bytes[C] * (2 * splits) as f64, target)
}

/// The modelled time of `schedule`, which was made for `contraction`, if it fits the device.
pub fn estimate_schedule_seconds(
    contraction: &Contraction,
    schedule: &Schedule,
    shape_mode: ShapeMode,
    target: &Target,
) -> Option<f64> {
    let context =
        ScheduleContext::new(Problem::new(contraction, schedule.swapped), shape_mode, target);
    Some(context.estimate_seconds(schedule, &context.build_profile(schedule)?))
}
