//! The indices of the microkernel's operands.

pub(crate) use einsmith_ir::contraction::C;

/// The index of the input that supplies a tile's rows.
pub(crate) const X: usize = 0;
/// The index of the input that supplies a tile's columns, in full vectors.
pub(crate) const Y: usize = 1;
