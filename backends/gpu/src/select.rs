//! Which algorithm an op gets at each optimization level, and which ones the tuner times.

use einsmith_ir::contraction::Contraction;
use einsmith_ir::program::Operation;
use einsmith_ir::{Error, Result};
use itertools::Itertools;

use crate::algorithm::{Algorithm, Candidate, Ranking};
use crate::command::{CommandKind, CommandSequence};
use crate::context::GpuContext;
use crate::disk::Key;
use crate::dnn::DenseConvolution;
use crate::driver::Driver;
use crate::gemm_lowering::{self, GemmLowering};
use crate::lower::{CopyLowering, match_contraction};
use crate::vendor_model::{
    MIN_LIBRARY_SECONDS, NEW_SHAPE_MARGIN, NEW_SHAPE_SECONDS, RARE_CALL_GAIN_SECONDS,
};

impl<D: Driver> GpuContext<D> {
    /// The best algorithm that beats `max_seconds`: the stored one, or else the result of a search.
    pub fn select_optimized(
        &self,
        op: &Operation,
        max_seconds: f64,
    ) -> Result<Option<CommandSequence>> {
        let lower = |ranking: &[Candidate]| {
            self.lower_first(op, ranking, max_seconds, &|copy| self.lower_optimized(copy))
        };
        if let Some(Ok(sequence)) = self.read_ranking(op).map(|ranking| lower(&ranking))
            && (sequence.is_some() || max_seconds.is_finite())
        {
            return Ok(sequence);
        }
        let ranking = self.add_library_candidates(op, self.search_candidates(op, false));
        let sequence = lower(&ranking)?;
        self.store_ranking(op, &ranking);
        Ok(sequence)
    }

    /// The same for one contraction, which always has an algorithm.
    pub fn lower_optimized(&self, op: &Operation) -> Result<CommandSequence> {
        self.select_optimized(op, f64::INFINITY)?.ok_or_else(|| report_no_kernel(op))
    }

    /// The result of [`Self::select_optimized`] if that is cached, or else an algorithm that needs
    /// no search and no kernel of its own.
    pub fn select_baseline(
        &self,
        op: &Operation,
        max_seconds: f64,
    ) -> Result<Option<CommandSequence>> {
        if let Some(sequence) = self.select_cached(op, max_seconds) {
            return Ok(Some(sequence));
        }
        let sequence = match op {
            Operation::Fused(fused) if fused.stage_ids().len() == 1 => {
                Some(self.lower_baseline(op)?)
            }
            _ => self.lower_first(op, &self.list_library_candidates(op), max_seconds, &|copy| {
                self.lower_baseline(copy)
            })?,
        };
        Ok(sequence.map(|sequence| CommandSequence { is_final: false, ..sequence }))
    }

    fn select_cached(&self, op: &Operation, max_seconds: f64) -> Option<CommandSequence> {
        let ranking = self.rankings.get(op).or_else(|| {
            self.disk.contains(self.build_ranking_key(op)).then(|| self.read_ranking(op))?
        })?;
        let lower_copy = |copy: &Operation| {
            self.select_cached(copy, f64::INFINITY).ok_or_else(|| report_no_kernel(copy))
        };
        let best = ranking.iter().find(|candidate| {
            candidate.is_profitable(max_seconds) && self.can_use(op, candidate)
        })?;
        let sequence = self.lower_op(op, best, &lower_copy).ok()?;
        self.is_compiled(&sequence).then_some(sequence)
    }

    /// One contraction of a new shape. Estimating a generated kernel takes the host as long as a
    /// library call, so clear cases are decided by rule.
    fn lower_baseline(&self, op: &Operation) -> Result<CommandSequence> {
        let (contraction, target) =
            (&match_contraction(op).ok_or_else(|| report_no_kernel(op))?, self.driver.target());
        let lower = |ranking: &[Candidate]| {
            self.lower_first(op, ranking, f64::INFINITY, &|copy| self.lower_baseline(copy))
        };
        let by_rule = einsmith_kernels::select_default_schedule(contraction, target)
            .map(Candidate::from_dynamic_schedule)
            .or_else(|| {
                let typical_seconds =
                    einsmith_kernels::estimate_dynamic_seconds(contraction, target)?;
                self.select_baseline_gemm(contraction, typical_seconds, false)
            });
        let mut sequence = match by_rule.map(|candidate| lower(&[candidate])) {
            Some(Ok(Some(sequence))) => sequence,
            _ => {
                let generated = einsmith_kernels::select_dynamic_schedule(contraction, target);
                let gemm = self.select_baseline_gemm(
                    contraction,
                    generated.seconds,
                    generated.schedule.is_bf16x3(),
                );
                let ranking = gemm
                    .into_iter()
                    .chain([Candidate::from_dynamic_schedule(generated)])
                    .collect_vec();
                lower(&ranking)?.ok_or_else(|| report_no_kernel(op))?
            }
        };
        for command in &mut sequence.commands {
            if let CommandKind::Gemm(call) = &mut command.kind {
                call.gemm.is_new = true;
            }
        }
        Ok(sequence)
    }

    /// The library call for a new shape, if it beats a dynamic-shape kernel of `generated_seconds`.
    fn select_baseline_gemm(
        &self,
        contraction: &Contraction,
        mut generated_seconds: f64,
        is_bf16x3: bool,
    ) -> Option<Candidate> {
        // Only with bf16x3 does a dynamic-shape kernel beat a call without copies. The library
        // would then load its kernels for the type on behalf of a few shapes, whose gain must repay
        // that.
        generated_seconds -= if is_bf16x3 { RARE_CALL_GAIN_SECONDS } else { 0.0 };
        // The host must prepare the call and its copies before the generated kernel would be done.
        let max_copies = ((generated_seconds / NEW_SHAPE_SECONDS) as usize).checked_sub(1)?;
        let get_rank =
            |(lowering, seconds): &(GemmLowering, f64)| match (is_bf16x3, lowering.is_direct()) {
                (true, _) => seconds * NEW_SHAPE_MARGIN,
                (false, true) => seconds / NEW_SHAPE_MARGIN,
                (false, false) => *seconds,
            };
        let lowerings =
            gemm_lowering::list_baseline_lowerings(contraction, max_copies, self.driver.target())
                .into_iter();
        let best = lowerings.min_by(|x, y| get_rank(x).total_cmp(&get_rank(y)))?;
        (get_rank(&best) < generated_seconds).then(|| Candidate::from_gemm(best))
    }

    /// The alternative with this index, modulo their number.
    pub fn select_forced(&self, op: &Operation, index: usize) -> Result<Option<CommandSequence>> {
        let alternatives = self.list_forced_candidates(op);
        let Some(index) = index.checked_rem(alternatives.len()) else { return Ok(None) };
        match self.lower_op(op, &alternatives[index], &|copy| self.lower_baseline(copy)) {
            // The library has rejected this call.
            Err(Error::Limit(_)) if alternatives[index].is_library_call() => {
                self.select_optimized(op, f64::INFINITY)
            }
            result => result.map(Some),
        }
    }

    /// Every usable algorithm: the searched schedules, the dynamic-shape ones, and the library's.
    pub fn list_forced_candidates(&self, op: &Operation) -> Ranking {
        let Ok(alternatives) = self.alternatives.get_or_insert_with(op, || {
            let dynamic = match_contraction(op).into_iter().flat_map(|each| {
                einsmith_kernels::list_dynamic_candidates(&each, self.driver.target())
            });
            let generated = self
                .search_candidates(op, true)
                .into_iter()
                .chain(dynamic.map(Candidate::from_dynamic_schedule));
            let all = generated.chain(self.list_library_candidates(op));
            Ok::<_, !>(all.filter(|candidate| self.can_use(op, candidate)).collect())
        });
        alternatives
    }

    /// The candidates that the tuner should time, if those over `max_seconds` cannot win.
    pub fn list_tuning_candidates(&self, op: &Operation, max_seconds: f64) -> Vec<Candidate> {
        let mut generated = self.search_candidates(op, true).into_iter();
        // The best generated kernel is ranked in any case, for a process that lacks the library.
        let best = generated.next();
        let library = self
            .list_library_candidates(op)
            .into_iter()
            .filter(|_| max_seconds > MIN_LIBRARY_SECONDS);
        let others = generated
            .chain(library)
            .filter(|each| each.seconds < max_seconds && self.can_use(op, each));
        best.into_iter().chain(others).collect()
    }

    /// The library's other implementations of the call that `candidate` makes.
    pub fn list_library_variants(&self, op: &Operation, candidate: &Candidate) -> Vec<Candidate> {
        let algorithms = match (op, &candidate.algorithm) {
            (Operation::Convolution(convolution), _) => {
                (0..self.list_dnn_algorithms(convolution).len()).map(Algorithm::Dnn).collect()
            }
            (_, Algorithm::Gemm(lowering)) => {
                let lowered_gemm = match_contraction(op)
                    .and_then(|each| lowering.apply(&each, self.driver.target()));
                let solutions = lowered_gemm
                    .zip(self.load_blas())
                    .into_iter()
                    .flat_map(|(each, blas)| blas.list_solutions(&each.call.gemm));
                solutions
                    .map(|solution| {
                        Algorithm::Gemm(GemmLowering { solution: Some(solution), ..*lowering })
                    })
                    .collect()
            }
            _ => Vec::new(),
        };
        let others = algorithms.into_iter().filter(|algorithm| *algorithm != candidate.algorithm);
        others.map(|algorithm| Candidate { algorithm, seconds: candidate.seconds }).collect()
    }

    /// Stores `ranking`, as far as its first candidate that needs no library.
    pub fn store_ranking(&self, op: &Operation, ranking: &[Candidate]) {
        let generated = ranking.iter().position(|candidate| !candidate.is_library_call());
        let ranking = generated.map_or(ranking, |index| &ranking[..=index]);
        if let Ok(contents) = serde_json::to_vec(ranking) {
            self.disk.write(self.build_ranking_key(op), &contents);
        }
        self.rankings.insert(op.clone(), ranking.into());
    }

    pub fn read_ranking(&self, op: &Operation) -> Option<Ranking> {
        self.rankings.get(op).or_else(|| {
            let contents = self.disk.read(self.build_ranking_key(op))?;
            let ranking: Ranking = serde_json::from_slice::<Vec<_>>(&contents).ok()?.into();
            self.rankings.insert(op.clone(), ranking.clone());
            Some(ranking)
        })
    }

    fn build_ranking_key(&self, op: &Operation) -> Key {
        Key::of((self.decision_scope, op))
    }

    /// Lowers the first candidate that beats `max_seconds`, can be used, and supports `op`.
    fn lower_first(
        &self,
        op: &Operation,
        ranking: &[Candidate],
        max_seconds: f64,
        lower_copy: CopyLowering<'_>,
    ) -> Result<Option<CommandSequence>> {
        let mut result = Ok(None);
        for candidate in
            ranking.iter().filter(|each| each.is_profitable(max_seconds) && self.can_use(op, each))
        {
            result = self.lower_op(op, candidate, lower_copy).map(Some);
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// This loads the vendor's library, so it is called only for a candidate that would be
    /// selected.
    fn can_use(&self, op: &Operation, candidate: &Candidate) -> bool {
        match (op, &candidate.algorithm) {
            (Operation::Convolution(convolution), &Algorithm::Dnn(index)) => {
                index < self.list_dnn_algorithms(convolution).len()
            }
            (Operation::Fused(op), Algorithm::Gemm(_)) => {
                self.load_blas().is_some_and(|blas| blas.supports(op.dtype()))
            }
            _ => true,
        }
    }

    /// Ranks the library's candidates among the `generated`, unless one of those is too short to
    /// gain.
    fn add_library_candidates(&self, op: &Operation, generated: Vec<Candidate>) -> Vec<Candidate> {
        if generated.iter().any(|candidate| candidate.seconds <= MIN_LIBRARY_SECONDS) {
            return generated;
        }
        let best_rank = generated.first().map_or(f64::INFINITY, Candidate::get_rank);
        let faster = self
            .list_library_candidates(op)
            .into_iter()
            .filter(|candidate| candidate.get_rank() < best_rank);
        faster.sorted_by(|x, y| x.get_rank().total_cmp(&y.get_rank())).chain(generated).collect()
    }

    /// The generated kernels that a search finds, best first. One contraction has at least one.
    pub fn search_candidates(&self, op: &Operation, is_for_tuner: bool) -> Vec<Candidate> {
        let (Operation::Fused(op), target) = (op, self.driver.target()) else { return Vec::new() };
        match op.match_contraction() {
            Some(contraction) => (einsmith_kernels::search_candidates(&contraction, target)
                .into_iter())
            .map(|each| Candidate {
                algorithm: Algorithm::Specialised(each.schedule),
                seconds: each.seconds,
            })
            .collect(),
            None => (einsmith_kernels::search_fused_candidates(op, is_for_tuner, target)
                .into_iter())
            .map(|(schedule, seconds)| Candidate { algorithm: Algorithm::Fused(schedule), seconds })
            .collect(),
        }
    }

    /// This loads no library.
    fn list_library_candidates(&self, op: &Operation) -> Vec<Candidate> {
        let target = self.driver.target();
        if let Operation::Convolution(convolution) = op {
            let seconds = DenseConvolution::from_descriptor(convolution)
                .map(|dense| dense.estimate_seconds(target));
            return seconds
                .map(|seconds| Candidate { algorithm: Algorithm::Dnn(0), seconds })
                .into_iter()
                .collect();
        }
        let lowerings = match_contraction(op)
            .into_iter()
            .flat_map(|each| gemm_lowering::list_lowerings(&each, target));
        lowerings.map(Candidate::from_gemm).collect()
    }
}

fn report_no_kernel(op: &Operation) -> Error {
    Error::Limit(format!("no kernel supports {op}"))
}
