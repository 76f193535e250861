//! Selecting the path and the slices of an einsum, within a limit on memory.

use std::time::{Duration, Instant};

use einsmith_ir::network::{ContractionPath, Network, SlicedLabel};
use einsmith_ir::{DType, Error, Result, fail};
use einsmith_paths::{
    self as paths, Budget, Cost, Limits, MAX_REMAINDER_LABELS, MAX_SLICES, MAX_WIDTH,
};
use itertools::Itertools;

use super::pairs::{build_hypergraph, convert_to_merges, convert_to_pairs};
use super::steps::{StepPositions, resolve_steps_within};

/// For a smaller workspace, the device's free memory is not queried.
const MIN_QUERY_BYTES: f64 = (64 << 20) as f64;

/// Longer times could overflow the clock.
const MAX_SEARCH_TIME: Duration = Duration::from_secs(1 << 30);

/// The constraints on a path.
#[derive(Clone, Debug, Default)]
pub struct PathOptions {
    /// The order of contraction, if it is given.
    pub steps: Option<Vec<StepPositions>>,
    /// Whether `steps` came from a search, so that fusion may replace them by a faster order.
    pub is_from_search: bool,
    /// Each label that must be sliced, with its block.
    pub slices: Vec<(usize, usize)>,
    /// The duration of the search. Without one, it does a fixed amount of work.
    pub search_time: Option<Duration>,
    /// How many devices share the slices, if several do.
    pub worker_count: usize,
}

/// The memory that a program may use.
#[derive(Clone, Copy)]
pub struct MemoryBudget<'a> {
    /// The user's limit. Only this one makes it an error to need more.
    pub limit: Option<usize>,
    /// Queries the limit that applies without the user's.
    pub query_default_limit: &'a dyn Fn() -> Option<usize>,
    /// The size of the result, if it counts towards the limit.
    pub result_bytes: f64,
}

impl MemoryBudget<'_> {
    /// The limit on a workspace for which `requested_bytes` are requested. It may be negative.
    pub fn get_workspace_limit(&self, requested_bytes: f64) -> f64 {
        let default = || (requested_bytes > MIN_QUERY_BYTES).then(self.query_default_limit)?;
        match self.limit.or_else(default) {
            None | Some(usize::MAX) => f64::INFINITY,
            Some(limit) => limit as f64 - self.result_bytes,
        }
    }

    /// Reports that the smallest workspace has `workspace_bytes`, which exceeds the limit.
    ///
    /// The default limit is an estimate, so exceeding it is no error.
    pub fn report_excess(&self, workspace_bytes: f64) -> Result<()> {
        let Some(limit) = self.limit else { return Ok(()) };
        let result = self.result_bytes;
        let needed = if result > limit as f64 { result } else { result + workspace_bytes };
        Err(Error::Limit(format!(
            "the contraction needs {needed:.0} bytes ({result:.0} for its result), \
             but the memory limit is {limit}"
        )))
    }
}

/// A path, and what it costs.
#[derive(Clone, Debug, PartialEq)]
pub struct SelectedPath {
    /// The order and the slices.
    pub path: ContractionPath,
    /// The number of slices, which is 1 if nothing is sliced.
    pub slice_count: f64,
    /// The multiply-adds of all pairs, over all slices.
    pub multiply_adds: f64,
    /// The bytes of the result, and of the largest set of intermediates that are live together.
    pub peak_bytes: f64,
}

/// Searches for the path and the slices of `network`, whose elements have type `dtype`.
pub fn select_path(
    network: &Network,
    dtype: DType,
    options: &PathOptions,
    memory: MemoryBudget<'_>,
) -> Result<SelectedPath> {
    let (graph, start_time) = (build_hypergraph(network), Instant::now());
    let budget = |quarters| match options.search_time {
        Some(time) => Budget::Until(start_time + time.min(MAX_SEARCH_TIME) / 4 * quarters),
        None => Budget::Proportional,
    };
    let slices = validate_slices(network, &options.slices)?;
    let is_unconstrained = options.steps.is_none() && slices.is_empty();
    let given = options.steps.as_ref().map(|steps| resolve_steps_within(network, steps, budget(3)));
    let given = given.transpose()?;
    let merges = match &given {
        Some(pairs) => convert_to_merges(pairs).collect(),
        None if is_unconstrained => paths::find(&graph, budget(1)).merges,
        None => {
            paths::find(&build_hypergraph(&network.restrict_to_slice(&slices)), budget(3)).merges
        }
    };
    let initial = create_search_state(merges, &slices);
    let (cost, element_bytes) = (initial.cost(&graph), dtype.bytes() as f64);
    let can_be_sliced = !network.has_empty_input();
    if !cost.multiply_adds.is_finite() && can_be_sliced {
        fail!(Limit, "the path has an intermediate of more than 2^{MAX_WIDTH} elements");
    }
    let peak = memory.get_workspace_limit(cost.peak * element_bytes) / element_bytes;
    let limits = Limits { peak, workers: options.worker_count.max(1), ..Limits::NONE };

    let may_improve =
        options.search_time.is_some() && network.inputs.len() > paths::MAX_OPTIMAL_INPUTS;
    let is_done = limits.are_met(&cost) && !(is_unconstrained && may_improve);
    let improved = if is_done || peak < 0.0 || !can_be_sliced {
        initial.clone()
    } else if is_unconstrained {
        paths::improve(&graph, initial.clone(), &limits, budget(4))
    } else {
        paths::add_slices(&graph, initial.clone(), &limits)
    };
    let improved_cost = if improved == initial { cost } else { improved.cost(&graph) };
    let (selected, cost) = if improved_cost.peak <= peak || !can_be_sliced {
        (improved, improved_cost)
    } else {
        memory.report_excess(improved_cost.peak * element_bytes)?;
        (initial, cost)
    };
    let path = ContractionPath {
        slices: list_slices(&selected),
        is_fixed: given.is_some() && !options.is_from_search,
        pairs: given.unwrap_or_else(|| convert_to_pairs(selected.merges)),
    };
    let peak_bytes = memory.result_bytes + cost.peak * element_bytes;
    Ok(SelectedPath {
        path,
        slice_count: cost.slice_count,
        multiply_adds: cost.multiply_adds,
        peak_bytes,
    })
}

/// Slices `path` further, so that a program's `workspace_bytes` should shrink to `limit_bytes`.
///
/// Returns the new path and the size of the largest tensor of the old one, unless no label helps.
pub fn slice_further(
    network: &Network,
    path: &ContractionPath,
    dtype: DType,
    [workspace_bytes, limit_bytes]: [f64; 2],
) -> Option<(ContractionPath, f64)> {
    if network.has_empty_input() {
        return None;
    }
    let graph = build_hypergraph(network);
    let current = create_search_state(convert_to_merges(&path.pairs).collect(), &path.slices);
    let Cost { peak, largest, .. } = current.cost(&graph);
    let (element_bytes, fraction) =
        (dtype.bytes() as f64, (0.95 * limit_bytes / workspace_bytes).max(0.125));
    // Workspace that the intermediates do not explain is a copy of an operand, or its partial sums.
    let limits = match 3.0 * peak * element_bytes >= workspace_bytes {
        true => Limits { peak: peak * fraction, ..Limits::NONE },
        false => Limits { largest: largest * fraction, ..Limits::NONE },
    };
    let sliced = paths::add_slices(&graph, current.clone(), &limits);
    let further = ContractionPath { slices: list_slices(&sliced), ..path.clone() };
    (sliced != current).then_some((further, largest * element_bytes))
}

fn create_search_state(merges: Vec<paths::Merge>, slices: &[SlicedLabel]) -> paths::SlicedPath {
    let slices =
        slices.iter().map(|&SlicedLabel { label, block }| paths::SlicedLabel { label, block });
    paths::SlicedPath { merges, slices: slices.collect() }
}

fn list_slices(state: &paths::SlicedPath) -> Vec<SlicedLabel> {
    state
        .slices
        .iter()
        .map(|&paths::SlicedLabel { label, block }| SlicedLabel { label, block })
        .collect()
}

/// Checks the user's slices, and returns those that have more than one block.
fn validate_slices(network: &Network, slices: &[(usize, usize)]) -> Result<Vec<SlicedLabel>> {
    if slices.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(label) = slices.iter().map(|&(label, _)| label).duplicates().next() {
        fail!(Notation, "label {label} is sliced twice");
    }
    for &(label, block) in slices {
        if !network.inputs.iter().flatten().contains(&label) {
            fail!(Notation, "sliced label {label} is in no operand");
        }
        if block == 0 {
            fail!(Notation, "sliced label {label} has blocks of 0");
        }
    }
    let (sizes, can_be_sliced) = (&network.sizes, !network.has_empty_input());
    let slices = slices.iter().map(|&(label, block)| SlicedLabel { label, block });
    let slices = slices.filter(|slice| slice.block < sizes[slice.label] && can_be_sliced);
    let slices = slices.sorted_by_key(|slice| slice.label).collect_vec();
    let block_counts = slices.iter().map(|slice| sizes[slice.label].div_ceil(slice.block) as f64);
    if block_counts.product::<f64>() > MAX_SLICES {
        fail!(Limit, "a contraction may have at most {MAX_SLICES} slices");
    }
    let with_remainder =
        slices.iter().filter(|slice| !sizes[slice.label].is_multiple_of(slice.block));
    if with_remainder.count() > MAX_REMAINDER_LABELS {
        fail!(Limit, "at most {MAX_REMAINDER_LABELS} sliced labels may end in a shorter block");
    }
    Ok(slices)
}
