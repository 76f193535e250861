//! The matched form of one `Map` stage, on which the backends' schedules are defined.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::DType;
use crate::scalar::{OUTPUT, ScalarFunction, ScalarNode, ScalarOp};

/// A tensor that a loop nest reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The type of its elements. There is none if only its [`ScalarOp::Iota`] is used.
    pub dtype: Option<DType>,
    /// A power of two that divides the address of element zero.
    pub alignment: usize,
}

/// One loop of a loop nest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loop {
    /// The number of iterations.
    pub extent: usize,
    /// The stride in each operand, in elements. It may be negative or zero.
    pub strides: SmallVec<isize, 6>,
}

/// A loop nest that evaluates a scalar function. The output overlaps no other operand.
///
/// Loops are listed innermost first. Each extent is at least 2, and no two loops can be merged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LoopNest {
    /// The function that is evaluated at each point.
    pub function: Arc<ScalarFunction>,
    /// The [`OUTPUT`], which the function may also read, and then the inputs.
    pub operands: Vec<Operand>,
    /// The parallel loops.
    pub parallel: Vec<Loop>,
    /// The reduction loops. There are some if and only if the function has reductions.
    pub reduced: Vec<Loop>,
}

/// The number of points in a nest of loops.
pub fn count_points(loops: &[Loop]) -> usize {
    loops.iter().map(|each_loop| each_loop.extent).product()
}

/// For each node, whether it changes along `loops`.
pub fn find_varying_nodes(function: &ScalarFunction, loops: &[Loop]) -> Vec<bool> {
    let mut varies = Vec::<bool>::new();
    for node in &function.nodes {
        let has_varying_argument = node.arguments.iter().any(|&argument| varies[argument]);
        varies.push(match node.op {
            ScalarOp::Load(operand, _) | ScalarOp::Gather(operand, _) | ScalarOp::Iota(operand) => {
                has_varying_argument
                    || loops.iter().any(|each_loop| each_loop.strides[operand] != 0)
            }
            ScalarOp::Reduce(_) => false,
            _ => has_varying_argument,
        });
    }
    varies
}

impl LoopNest {
    /// Sorts the loops by the dominant operand's strides, and coalesces adjacent ones.
    pub fn normalise(&mut self) {
        let dominant_operand = self.find_dominant_operand();
        for loops in [&mut self.parallel, &mut self.reduced] {
            loops.sort_by_key(|each_loop| {
                each_loop.strides[dominant_operand].unsigned_abs().wrapping_sub(1)
            });
            loops.dedup_by(|outer, inner| {
                let ends = inner.strides.iter().map(|s| s.checked_mul(inner.extent as isize));
                let is_contiguous = ends.eq(outer.strides.iter().copied().map(Some));
                inner.extent *= if is_contiguous { outer.extent } else { 1 };
                is_contiguous
            });
        }
    }

    /// The number of elements in memory that the loops touch in `operand`.
    pub fn count_elements(&self, operand: usize) -> usize {
        let strided_loops =
            self.parallel.iter().chain(&self.reduced).filter(|l| l.strides[operand] != 0);
        self.operands[operand]
            .dtype
            .map_or(0, |_| strided_loops.map(|each_loop| each_loop.extent).product())
    }

    /// The number of nodes that are evaluated or accumulated at each point, weighted by `weight`.
    /// It omits those that are evaluated once for a reduced row.
    pub fn sum_point_node_weights(&self, weight: impl Fn(&ScalarNode) -> usize) -> usize {
        let nodes =
            self.function.nodes.iter().zip(find_varying_nodes(&self.function, &self.reduced));
        let is_counted = |(node, varies): &(&ScalarNode, bool)| {
            *varies || self.reduced.is_empty() || matches!(node.op, ScalarOp::Reduce(_))
        };
        nodes.filter(is_counted).map(|(node, _)| weight(node)).sum()
    }

    /// The first of the largest operands, whose order in memory the loops follow.
    pub fn find_dominant_operand(&self) -> usize {
        let operands = (0..self.operands.len()).rev();
        operands.max_by_key(|&operand| self.count_elements(operand)).unwrap_or(OUTPUT)
    }

    /// Whether the output has one element for each reduced row, and not one for each point.
    pub fn stores_totals(&self) -> bool {
        self.reduced.first().is_some_and(|each_loop| each_loop.strides[OUTPUT] == 0)
    }

    /// Whether a reduction loop has the dominant operand's smallest stride.
    pub fn reduces_innermost(&self) -> bool {
        let dominant_operand = self.find_dominant_operand();
        let get_stride =
            |each_loop: &Loop| each_loop.strides[dominant_operand].unsigned_abs().wrapping_sub(1);
        let parallel_stride = self.parallel.first().map_or(usize::MAX, get_stride);
        self.reduced.first().is_some_and(|each_loop| get_stride(each_loop) <= parallel_stride)
    }

    /// A parallel loop, other than the first, that has the smallest stride of some large input.
    pub fn crossing_loop(&self) -> Option<usize> {
        let large = (0..self.operands.len()).filter(|&operand| {
            self.count_elements(operand) >= self.count_elements(OUTPUT).div_ceil(2)
        });
        let innermost_loops = large.filter_map(|operand| {
            let get_stride =
                |i: &usize| self.parallel[*i].strides[operand].unsigned_abs().wrapping_sub(1);
            (0..self.parallel.len()).min_by_key(get_stride)
        });
        innermost_loops.into_iter().find(|&index| index > 0)
    }
}

impl fmt::Display for LoopNest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match count_points(&self.reduced) {
            1 => write!(f, "{} elements", count_points(&self.parallel)),
            length => write!(f, "{} rows of {length}", count_points(&self.parallel)),
        }
    }
}
