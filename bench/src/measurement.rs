//! The result of timing one case.

use einsmith_core::backend::KernelInfo;
use itertools::Itertools;
use serde::Serialize;

/// The times of one case, on the schedule that the device chose or on a forced one.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    pub us: f64,
    pub first_call_ms: f64,
    pub error: f64,
    pub bound: f64,
    pub kernels: Vec<Kernel>,
}

impl Measurement {
    /// Why the result is wrong, if it is.
    pub fn describe_failure(&self) -> Option<String> {
        let Self { error, bound, .. } = self;
        let is_correct = error <= bound;
        (!is_correct).then(|| format!("the error, {error:.1e}, is above the bound of {bound:.1e}"))
    }
}

/// A kernel, and how many times one call launches it.
#[derive(Clone, Debug, Serialize)]
pub struct Kernel {
    /// The kernel family.
    pub family: &'static str,
    /// The description of its schedule.
    pub detail: String,
    /// The number of launches.
    pub count: usize,
}

/// The distinct `kernels`, in the order of their first launches.
pub fn count_kernels(kernels: &[KernelInfo]) -> Vec<Kernel> {
    let names = kernels.iter().map(|kernel| (kernel.family, &kernel.detail));
    let counts = names.clone().counts();
    let kernel = |name @ (family, detail): (_, &String)| Kernel {
        family,
        detail: detail.clone(),
        count: counts[&name],
    };
    names.unique().map(kernel).collect()
}
