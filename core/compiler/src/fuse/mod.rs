//! Fusion: which ops of a graph become one `FusedOp`.

pub(crate) mod contractions;
pub(crate) mod epilogue;
pub(crate) mod loops;
