//! Paths as `np.einsum_path` writes them, whose steps have any number of operands.

use einsmith_ir::network::{Network, Pairs};
use einsmith_ir::{Result, fail};
use einsmith_paths::{Budget, expand_groups};
use itertools::Itertools;
use smallvec::SmallVec;

use super::pairs::{OperandList, build_hypergraph, check_path, convert_to_pairs};

/// The positions of one step's operands in the list of remaining tensors.
pub type StepPositions = SmallVec<usize, 2>;

/// Validates `steps`, and returns the equivalent path of pairs.
pub fn resolve_steps(network: &Network, steps: &[StepPositions]) -> Result<Pairs> {
    resolve_steps_within(network, steps, Budget::Proportional)
}

pub(super) fn resolve_steps_within(
    network: &Network,
    steps: &[StepPositions],
    budget: Budget,
) -> Result<Pairs> {
    let input_count = network.inputs.len();
    let pairs = steps.iter().map(|step| step.iter().copied().collect_tuple());
    if let Some(pairs) = pairs.collect::<Option<Vec<_>>>() {
        return check_path(input_count, &pairs).map(|()| pairs);
    }
    let (mut list, mut remaining) = (OperandList::new(input_count + steps.len()), input_count);
    let mut groups = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        if step.is_empty()
            || !step.iter().all_unique()
            || step.iter().any(|&position| position >= remaining)
        {
            fail!(
                Notation,
                "step {index} of the path, {step:?}, must have one or more distinct positions below {remaining}"
            );
        }
        let group = step.iter().map(|&position| list.get_id(position)).collect_vec();
        list.remove(group.iter().copied());
        remaining -= group.len() - 1;
        groups.push(group);
    }
    if remaining > 1 {
        fail!(Notation, "the path leaves {remaining} tensors, but must leave one");
    }
    Ok(convert_to_pairs(expand_groups(&build_hypergraph(network), &groups, budget)))
}
