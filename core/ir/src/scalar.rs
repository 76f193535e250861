//! The scalar function that a `Map` stage evaluates at each point of its domain.
//!
//! The compiler has expanded complex arithmetic, softmax and the like into a few real operations.

use smallvec::SmallVec;

use crate::DType;
use crate::numerics::{convert_constant, power_of_two};

/// The index of the output among the operands of a loop nest.
pub const OUTPUT: usize = 0;

/// A function of one value. Only the first three take integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Unary {
    Negate,
    Abs,
    /// Of `f64` and `i64`: [`round_f64_to_odd`](crate::numerics::round_f64_to_odd) and
    /// [`round_i64_to_odd`](crate::numerics::round_i64_to_odd).
    RoundToOdd,
    Sqrt,
    Exp,
    Ln,
    Tanh,
    Erf,
    Sin,
    Cos,
    Sigmoid,
    /// `x Φ(x)`, by [`NormalTail`](crate::numerics::NormalTail).
    Gelu {
        /// Whether the result is for a 16-bit type, and so may have a relative error of 2⁻¹⁵.
        is_16_bit: bool,
    },
    /// The normal power of two that brings the magnitude closest to the interval [1, 2).
    NormalizingScale,
    /// Rounds an `f32` to the nearest value of this 16-bit type.
    Round(DType),
}

/// A function of two values of one type. Integers wrap, and comparisons give 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    /// NaN if either is.
    Maximum,
    /// NaN if either is.
    Minimum,
    Less,
    LessOrEqual,
    Equal,
    NotEqual,
    /// This and the next four take no integers.
    Divide,
    Power,
    Hypot,
    Atan2,
    /// A power of four that moves the larger magnitude away from overflow and from the subnormal
    /// range, and is 1 between the [`range_limits`](crate::numerics::FloatFormat::range_limits).
    RangeScale,
    /// Of `i64`: the top `b` bits of [`mix_bits`]`(a)`, for `b` from 1 to 63.
    RandomBits,
}

/// SplitMix64's output function (Steele, Lea and Flood, 2014).
#[inline(always)]
pub fn mix_bits(state: u64) -> u64 {
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}

/// How values are combined along the reduced loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Combiner {
    Sum,
    /// Of floats: the sum of `x × 2^exponent`.
    ScaledSum {
        exponent: i16,
    },
    /// Of floats: the sum of `(x × 2^exponent)²`.
    SumOfSquares {
        exponent: i16,
    },
    Maximum,
    Minimum,
}

impl Combiner {
    /// The factor of each value, and whether the product is squared, before values are combined.
    /// A backend may fuse these multiplications with the addition.
    pub fn term_map(self) -> (f64, bool) {
        match self {
            Self::ScaledSum { exponent } => (power_of_two(exponent.into()), false),
            Self::SumOfSquares { exponent } => (power_of_two(exponent.into()), true),
            _ => (1.0, false),
        }
    }

    /// The function that combines two terms or partial results.
    pub fn function(self) -> Binary {
        match self {
            Self::Sum | Self::ScaledSum { .. } | Self::SumOfSquares { .. } => Binary::Add,
            Self::Maximum => Binary::Maximum,
            Self::Minimum => Binary::Minimum,
        }
    }

    /// The combiner's identity element, as [`encode_constant`] returns it.
    pub fn identity(self, dtype: DType) -> u64 {
        match self {
            Self::Sum | Self::ScaledSum { .. } | Self::SumOfSquares { .. } => 0,
            Self::Maximum => encode_constant(f64::NEG_INFINITY, dtype),
            Self::Minimum => encode_constant(f64::INFINITY, dtype),
        }
    }
}

/// `value`, converted to a node's type as `as` would, in the low bits of a word.
///
/// A 16-bit `dtype` gives an `f32`, which a store does not round to another value than `value`.
pub fn encode_constant(value: f64, dtype: DType) -> u64 {
    match dtype {
        DType::F64 => value.to_bits(),
        DType::I32 => (value as i32 as u32).into(),
        DType::I64 => value as i64 as u64,
        DType::F16 | DType::Bf16 => convert_constant(value, dtype).to_bits().into(),
        _ => (value as f32).to_bits().into(),
    }
}

/// The operation of a node. Its arguments are earlier nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarOp {
    /// The real component (0) or the imaginary component (1) of an operand's element.
    Load(usize, usize),
    /// The same, at an additional offset in elements that the `i64` argument gives.
    Gather(usize, usize),
    /// The offset that an operand's strides give, as an `i64`.
    Iota(usize),
    /// The run's scalar with this index.
    Scalar(usize),
    /// A constant, as [`encode_constant`] returns it.
    Literal(u64),
    /// A function of the argument.
    Unary(Unary),
    /// A function of the two arguments.
    Binary(Binary),
    /// The second argument where the first is 1, and the third where it is 0. All have one type.
    Select,
    /// The argument, converted as `as` would.
    Cast,
    /// The argument, combined over the reduced loops.
    Reduce(Combiner),
}

/// One node of a scalar function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScalarNode {
    /// `f32`, `f64`, `i32` or `i64`.
    pub dtype: DType,
    /// The operation.
    pub op: ScalarOp,
    /// The indices of its argument nodes.
    pub arguments: SmallVec<usize, 3>,
    /// The first pass over the reduction loops that can evaluate it: its nesting depth of
    /// reductions.
    pub pass: usize,
}

impl ScalarNode {
    /// Whether it is a comparison, and so 1 or 0, which any type holds.
    pub fn is_flag(&self) -> bool {
        use Binary::{Equal, Less, LessOrEqual, NotEqual};
        matches!(self.op, ScalarOp::Binary(Less | LessOrEqual | Equal | NotEqual))
    }
}

/// The function that a loop nest evaluates at each point. It is independent of extents.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ScalarFunction {
    /// The nodes, in topological order.
    pub nodes: Vec<ScalarNode>,
    /// The nodes that are stored: the real component, and the imaginary one if there is one.
    pub results: SmallVec<usize, 2>,
    /// The number of run-time scalar arguments.
    pub scalars: usize,
}

impl ScalarFunction {
    /// Whether it reads the previous value of its output.
    pub fn reads_output(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, ScalarOp::Load(OUTPUT, _)))
    }

    /// The number of passes that compute reductions. One more stores the results.
    pub fn count_reduction_passes(&self) -> usize {
        self.results.iter().map(|&node| self.nodes[node].pass).max().unwrap_or(0)
    }

    /// The reductions that `pass` computes.
    pub fn list_reductions(&self, pass: usize) -> impl Iterator<Item = (usize, Combiner)> {
        self.nodes.iter().enumerate().filter_map(move |(id, node)| match node.op {
            ScalarOp::Reduce(combiner) if node.pass == pass + 1 => Some((id, combiner)),
            _ => None,
        })
    }

    /// The nodes that `pass` evaluates, in order. Earlier passes have computed the reductions among
    /// them.
    pub fn list_pass_nodes(&self, pass: usize) -> Vec<usize> {
        let mut is_needed = vec![false; self.nodes.len()];
        self.list_reductions(pass)
            .for_each(|(id, _)| is_needed[self.nodes[id].arguments[0]] = true);
        if pass == self.count_reduction_passes() {
            self.results.iter().for_each(|&id| is_needed[id] = true);
        }
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[id] && !matches!(node.op, ScalarOp::Reduce(_)) {
                node.arguments.iter().for_each(|&argument| is_needed[argument] = true);
            }
        }
        (0..self.nodes.len()).filter(|&id| is_needed[id]).collect()
    }
}
