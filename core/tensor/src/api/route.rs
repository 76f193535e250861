//! A path and its slices, without a program.

use std::fmt;

use einsmith_compiler::path::SelectedPath;
use einsmith_ir::network::ContractionPath;

/// The order in which a network is contracted, and the labels along which it is sliced.
///
/// It comes from [`Network::route`](crate::Network::route), and needs no kernels and no memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Route(pub(super) SelectedPath);

/// Each sliced label of `path`, with its block.
pub(super) fn list_slices(path: &ContractionPath) -> Vec<(usize, usize)> {
    path.slices.iter().map(|slice| (slice.label, slice.block)).collect()
}

impl Route {
    /// The order of contraction, in the form that [`PlanOptions::path`](crate::PlanOptions::path) takes.
    pub fn path(&self) -> &[(usize, usize)] {
        &self.0.path.pairs
    }

    /// Each sliced label with its block, as [`PlanOptions::slices`](crate::PlanOptions::slices) takes them.
    pub fn slices(&self) -> Vec<(usize, usize)> {
        list_slices(&self.0.path)
    }

    /// How many slices a run has. It is 1 if nothing is sliced.
    pub fn slice_count(&self) -> u64 {
        self.0.slice_count as u64
    }

    /// The multiply-adds of all its pairs, over all slices.
    pub fn multiply_adds(&self) -> f64 {
        self.0.multiply_adds
    }

    /// The bytes of the result, and of the largest set of intermediates that are live together.
    pub fn peak_bytes(&self) -> f64 {
        self.0.peak_bytes
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "path           {:?}", self.path())?;
        if self.slice_count() > 1 {
            writeln!(f, "slices         {} by {:?}", self.slice_count(), self.slices())?;
        }
        writeln!(f, "multiply-adds  {:.0}", self.multiply_adds())?;
        write!(f, "peak memory    {:.0} bytes", self.peak_bytes())
    }
}
