//! MMA and copy atoms, and the shared-memory layouts that they access.

pub(crate) mod copy;
pub(crate) mod dynamic_copy;
pub(crate) mod mma;
pub(crate) mod shared_layout;
