//! The options of a plan.

use std::time::Duration;

use einsmith_compiler::path::PathOptions;
use einsmith_ir::Precision;

use super::route::Route;

/// One step of a [path](PlanOptions::path): a pair, or an array, slice or `Vec` of positions.
pub trait PathStep {
    /// The positions of the step's operands in the list of remaining tensors.
    fn into_positions(self) -> impl Iterator<Item = usize>;
}

impl PathStep for (usize, usize) {
    fn into_positions(self) -> impl Iterator<Item = usize> {
        [self.0, self.1].into_iter()
    }
}

impl<const N: usize> PathStep for [usize; N] {
    fn into_positions(self) -> impl Iterator<Item = usize> {
        self.into_iter()
    }
}

impl PathStep for Vec<usize> {
    fn into_positions(self) -> impl Iterator<Item = usize> {
        self.into_iter()
    }
}

impl PathStep for &[usize] {
    fn into_positions(self) -> impl Iterator<Item = usize> {
        self.iter().copied()
    }
}

impl<S: PathStep + Clone> PathStep for &S {
    fn into_positions(self) -> impl Iterator<Item = usize> {
        self.clone().into_positions()
    }
}

/// Choices for making a [`Plan`](crate::Plan).
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    pub(super) path: PathOptions,
    pub(super) memory_limit: Option<usize>,
    pub(crate) schedule: Option<usize>,
    pub(super) precision: Precision,
}

impl PlanOptions {
    /// Contracts in this order instead of searching for one.
    ///
    /// The form is that of opt_einsum and `np.einsum_path`: each step's operands are removed from
    /// the list of operands, and its result is appended. A step of three or more operands is
    /// contracted in pairs, in an order that is searched for.
    pub fn path(mut self, path: impl IntoIterator<Item = impl PathStep>) -> Self {
        let path = path.into_iter().map(|step| step.into_positions().collect());
        (self.path.steps, self.path.is_from_search) = (Some(path.collect()), false);
        self
    }

    /// Slices these labels, each with how many of its values a slice takes. cotengra's take 1.
    ///
    /// Further labels are sliced if the memory limit demands it.
    pub fn slices(mut self, slices: impl IntoIterator<Item = (usize, usize)>) -> Self {
        self.path.slices = slices.into_iter().collect();
        self
    }

    /// Takes the path and the slices of `route`, which avoids the search.
    pub fn route(self, route: &Route) -> Self {
        let mut options = self.path(route.path().to_vec()).slices(route.slices());
        options.path.is_from_search = !route.0.path.is_fixed;
        options
    }

    /// Searches for up to this long, on every thread of the rayon pool.
    ///
    /// The result then depends on the machine's speed. The default search does a fixed amount of
    /// work for a given network, and always finds the same path.
    ///
    /// However short `time` is, one greedy path is completed and sliced to the memory limit.
    pub fn search_time(mut self, time: Duration) -> Self {
        self.path.search_time = Some(time);
        self
    }

    /// Slices the contraction if its result and its workspace would take more than this many bytes.
    ///
    /// The default is what the device has free. `usize::MAX` never slices.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Allows a lower precision than the full one, which is the default.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}
