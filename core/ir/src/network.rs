//! A contraction of any number of tensors with integer labels, and an order in which to compute it.

use itertools::Itertools;

use crate::fused_op::Label;
use crate::layout::element_count;
use crate::{Result, fail};

/// The maximum number of operands in one contraction.
pub const MAX_OPERANDS: usize = 100_000;

/// The labels of each tensor's axes, and the extent of each label.
///
/// A label that is not in the output is summed. A label may join any number of tensors, and one
/// that is repeated within a tensor takes its diagonal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Network {
    /// The labels of each input.
    pub inputs: Vec<Vec<Label>>,
    /// The labels of the output.
    pub output: Vec<Label>,
    /// The extent of each label.
    pub sizes: Vec<usize>,
}

/// A label of which each slice takes `block` values. The last block may be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlicedLabel {
    /// The label.
    pub label: Label,
    /// At least 1, and below the label's extent.
    pub block: usize,
}

/// An order of contraction in opt_einsum's form: each pair is removed, and its result is appended.
pub type Pairs = Vec<(usize, usize)>;

/// The order in which a network is contracted, and the labels along which it is sliced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ContractionPath {
    /// The order.
    pub pairs: Pairs,
    /// Distinct labels.
    pub slices: Vec<SlicedLabel>,
    /// Whether the user chose the order, so that fusion must not change it.
    pub is_fixed: bool,
}

impl Network {
    /// The extents of `labels`.
    pub fn get_shape<S: FromIterator<usize>>(&self, labels: &[Label]) -> S {
        labels.iter().map(|&label| self.sizes[label]).collect()
    }

    /// Whether some input has no elements, so that every sum is empty.
    pub fn has_empty_input(&self) -> bool {
        self.inputs.iter().flatten().any(|&label| self.sizes[label] == 0)
    }

    /// This network with the extent of each sliced label reduced to its block.
    pub fn restrict_to_slice(&self, slices: &[SlicedLabel]) -> Self {
        let mut network = self.clone();
        slices.iter().for_each(|slice| network.sizes[slice.label] = slice.block);
        network
    }

    /// Checks the labels, and that every tensor is within the limits on rank and size.
    pub fn validate(&self) -> Result<()> {
        check_operand_count(self.inputs.len())?;
        let mut is_used = vec![false; self.sizes.len()];
        for (operand, labels) in self.inputs.iter().enumerate() {
            for &label in labels {
                let Some(is_used) = is_used.get_mut(label) else {
                    let count = self.sizes.len();
                    fail!(Notation, "label {label} of operand {operand} is past the {count} sizes");
                };
                *is_used = true;
            }
            element_count(&self.get_shape::<Vec<_>>(labels))?;
        }
        for &label in &self.output {
            if is_used.get(label) != Some(&true) {
                fail!(Notation, "output label {label} is in no operand");
            }
        }
        if let Some(label) = self.output.iter().duplicates().next() {
            fail!(Notation, "output label {label} is repeated");
        }
        element_count(&self.get_shape::<Vec<_>>(&self.output)).map(drop)
    }
}

/// Checks that a contraction may have `count` operands.
pub fn check_operand_count(count: usize) -> Result<()> {
    match count {
        0 => fail!(Notation, "a contraction needs at least one operand"),
        1..=MAX_OPERANDS => Ok(()),
        _ => fail!(Limit, "a contraction may have at most {MAX_OPERANDS} operands"),
    }
}
