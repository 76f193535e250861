//! The options that bound a contraction's search and its memory.

use std::time::Duration;

use einsmith::PlanOptions;

#[derive(clap::Args)]
pub struct Limits {
    /// Search for a path for up to this long, even if a case has one
    #[arg(long, value_name = "S", value_parser = parse_seconds)]
    pub search_seconds: Option<Duration>,
    /// Slice to keep the result and the workspace within this, such as 512MiB [default: what is free]
    #[arg(long, value_name = "BYTES|none", value_parser = parse_bytes)]
    memory_limit: Option<usize>,
}

impl Limits {
    pub fn are_given(&self) -> bool {
        self.search_seconds.is_some() || self.memory_limit.is_some()
    }

    pub fn to_plan_options(&self) -> PlanOptions {
        let options =
            self.search_seconds.into_iter().fold(PlanOptions::default(), PlanOptions::search_time);
        self.memory_limit.into_iter().fold(options, PlanOptions::memory_limit)
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or("expected a number of seconds, such as 2.5")
}

fn parse_bytes(text: &str) -> Result<usize, String> {
    match text {
        "none" => Ok(usize::MAX),
        _ => parse_size::parse_size(text)
            .map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
            .map_err(|cause| format!("expected `none` or bytes such as 1000000 or 8GiB ({cause})")),
    }
}
