//! A subset of the schedule checks, for devices that are too slow for all of them.

use einsmith_core::testing::DeviceTesting;
use einsmith_core::{DType, Device};
use itertools::Itertools;
use rayon::prelude::*;

use crate::contractions::TEMPLATES;
use crate::report::Report;
use crate::schedules::{add_coverage_checks, check_schedules};
use crate::selection::Selection;

/// Forces every schedule of each contraction in one of `dtypes`, round-robin. It then runs more
/// contractions until each of [`DeviceTesting::kernel_families`] has run in each of `dtypes`.
pub fn check_sampled_schedules(device: &Device, dtypes: &[DType]) -> Report {
    let names = TEMPLATES.map(|template| template.name);
    let run = |name, dtype| {
        check_schedules(device, &Selection::default().filter(format!("{name}/{dtype}")))
    };
    let cases = names.into_iter().zip(dtypes.iter().copied().cycle()).collect_vec();
    let first: Vec<_> = cases.par_iter().with_max_len(1).map(|&(n, dtype)| run(n, dtype)).collect();
    let total: Report = first.iter().cloned().sum();

    let complete = |&dtype: &DType| {
        let mut additional = Report::default();
        for family in device.kernel_families(dtype) {
            // The contractions that selected this family in another type are tried first.
            let has_family =
                |report: &Report| report.families.iter().any(|&(_, ran)| ran == family);
            let order = names.iter().zip(&first).sorted_by_key(|(_, report)| !has_family(report));
            for (name, _) in order {
                if [&total, &additional]
                    .iter()
                    .all(|report| !report.families.contains(&(dtype, family)))
                {
                    additional = [additional, run(name, dtype)].into_iter().sum();
                }
            }
        }
        additional
    };
    let additional = dtypes.par_iter().map(complete).sum();
    add_coverage_checks([total, additional].into_iter().sum(), device, dtypes.iter().copied())
}
