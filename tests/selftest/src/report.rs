//! The result of a set of checks.

use std::collections::BTreeSet;
use std::fmt;
use std::iter::Sum;
use std::panic::{AssertUnwindSafe, catch_unwind};

use einsmith_core::DType;

/// What a check returns. Anything that can be printed may be the reason for a failure.
pub(crate) type CheckResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A check that failed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The case, and its variant or schedule.
    pub name: String,
    /// What was wrong, then the shapes, strides and kernels.
    pub reason: String,
}

/// The result of a set of checks. It prints each failure, then `N passed, N failed`.
#[must_use = "a failed check is only recorded"]
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The number of checks that passed.
    pub passed: usize,
    /// The checks that failed.
    pub failures: Vec<Failure>,
    /// The kernel families that forced schedules ran, in each type.
    pub families: BTreeSet<(DType, &'static str)>,
}

impl Report {
    /// Panics with the failures if there are any, or if nothing was checked.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failures.is_empty() && self.passed > 0, "{self}");
    }

    /// Runs one check. A panic in it is a failure like any other.
    pub(crate) fn from_check(name: String, check: impl FnOnce() -> CheckResult) -> Self {
        match catch_unwind(AssertUnwindSafe(check))
            .unwrap_or_else(|_| Err("the check panicked".into()))
        {
            Ok(()) => Self { passed: 1, ..Self::default() },
            Err(reason) => {
                let failures = vec![Failure { name, reason: reason.to_string() }];
                Self { failures, ..Self::default() }
            }
        }
    }
}

impl Sum for Report {
    fn sum<I: Iterator<Item = Self>>(reports: I) -> Self {
        reports.fold(Self::default(), |mut total, report| {
            total.passed += report.passed;
            total.failures.extend(report.failures);
            total.families.extend(report.families);
            total
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Failure { name, reason } in &self.failures {
            writeln!(f, "FAILED {name}: {}", reason.replace('\n', "\n    "))?;
        }
        write!(f, "{} passed, {} failed", self.passed, self.failures.len())
    }
}
