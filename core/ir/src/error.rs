//! The one error type.

/// An error. The message names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An einsum string, a network or a contraction path is malformed.
    #[error("{0}")]
    Notation(String),
    /// Shapes, axes or indices do not fit the operation.
    #[error("{0}")]
    Shape(String),
    /// An operation does not support this element type, or a number is not a value of it.
    #[error("{0}")]
    Type(String),
    /// A write targeted a view that cannot propagate it to its source tensor.
    #[error("{0}")]
    ReadOnly(String),
    /// The input exceeds one of the documented limits.
    #[error("{0}")]
    Limit(String),
    /// An allocation failed. The device still works.
    #[error("out of memory on {device}: {bytes} more bytes are needed")]
    OutOfMemory {
        /// The device's name, or `host`.
        device: String,
        /// The size of the allocation that failed.
        bytes: usize,
    },
    /// A device cannot be used, a vendor library failed, or tensors are on different devices.
    #[error("{0}")]
    Device(String),
    /// The observer of a run has stopped it.
    #[error("the run was cancelled")]
    Cancelled,
    /// A file cannot be read or written.
    #[error("{0}")]
    File(String),
}

/// A result with einsmith's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns early with the named variant of [`Error`] and a formatted message.
#[doc(hidden)]
#[macro_export]
macro_rules! fail {
    ($variant:ident, $($message:tt)*) => {
        return Err($crate::Error::$variant(format!($($message)*)))
    };
}
