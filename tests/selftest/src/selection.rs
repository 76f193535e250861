//! The selection of test cases, and their random number generators.

/// Which cases to run. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    filter: String,
    skip_count: usize,
    seed: u64,
}

impl Selection {
    /// Keeps the cases whose name contains `text`.
    ///
    /// A name ends in its element type, as in `gemm_nt/bf16`.
    pub fn filter(self, text: impl Into<String>) -> Self {
        Self { filter: text.into(), ..self }
    }

    /// Keeps one in `stride` of the cases that pass the filter.
    ///
    /// The schedule cases are listed with the 8 types innermost, so an odd stride covers every
    /// type.
    pub fn stride(self, stride: usize) -> Self {
        Self { skip_count: stride.saturating_sub(1), ..self }
    }

    /// Generates other layouts, extents and values.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn select_cases<T>(
        &self,
        cases: impl Iterator<Item = (String, T)>,
    ) -> Vec<(String, T)> {
        let matching = cases.filter(|(name, _)| name.contains(&self.filter));
        matching.step_by(self.skip_count + 1).collect()
    }

    /// A generator for one case, whose output does not depend on which other cases are selected.
    pub(crate) fn create_rng(&self, name: &str) -> fastrand::Rng {
        let mix = |seed: u64, byte: u8| fastrand::Rng::with_seed(seed ^ u64::from(byte)).u64(..);
        fastrand::Rng::with_seed(name.bytes().fold(self.seed, mix))
    }
}
