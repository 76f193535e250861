//! Tuning a whole list of cases at once.

use std::time::Instant;

use anyhow::{Result, ensure};
use einsmith_core::{DType, Device, Element, Plan, with_element};
use rayon::prelude::*;

use crate::case::Case;
use crate::unwind::catch_panic;

/// Tunes every case, with progress on stderr. It is an error if a kernel failed its check.
pub fn tune_cases(device: &Device, cases: &[&Case]) -> Result<()> {
    let (start, mut errors) = (Instant::now(), Vec::new());
    for dtype in DType::ALL {
        let result = catch_panic(
            || with_element!(dtype, T => tune_cases_of_type::<T>(device, cases, &mut errors)),
        );
        errors.extend(result.err().map(|cause| format!("{cause:#}")));
    }
    eprintln!("tuning took {:.1} s", start.elapsed().as_secs_f64());
    ensure!(errors.is_empty(), "tuning had {} errors\n{}", errors.len(), errors.join("\n"));
    Ok(())
}

fn tune_cases_of_type<T: Element>(
    device: &Device,
    cases: &[&Case],
    errors: &mut Vec<String>,
) -> Result<()> {
    let cases = cases.par_iter().with_max_len(1).filter(|case| case.dtype() == Ok(T::DTYPE));
    // A case that cannot be planned fails again, and is reported, when it is measured.
    let plans = cases.filter_map(|case| catch_panic(|| Ok(case.plan::<T>(device, None)?)).ok());
    Ok(Plan::tune_all(&mut plans.collect::<Vec<_>>(), |tuned| {
        eprintln!("tuned {tuned}");
        errors.extend(tuned.rejected.iter().map(|cause| format!("{}: {cause}", tuned.step)));
    })?)
}
