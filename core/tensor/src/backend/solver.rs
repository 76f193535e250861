//! A vendor library's matrix factorisations.

use std::fmt;

use einsmith_ir::program::Address;
use einsmith_ir::{DType, Result};

/// A kind of factorisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `Q R`.
    Qr,
    /// `U diag(values) Vᴴ`, with descending values.
    Svd,
    /// `V diag(values) Vᴴ` from the lower triangle, with ascending values.
    Eigh,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Qr => "qr",
            Self::Svd => "svd",
            Self::Eigh => "eigh",
        })
    }
}

/// A thin factorisation of a dense column-major matrix, whose elements are finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factorisation {
    /// What is computed.
    pub kind: Kind,
    /// f32, f64, c64 or c128.
    pub dtype: DType,
    /// The rows, of which there is at least one.
    pub rows: i32,
    /// The columns. An SVD has no more columns than rows.
    pub columns: i32,
    /// Whether an SVD is by polar decomposition. That is faster, but shifts a nearly singular matrix.
    pub polar: bool,
}

/// What a factorisation returns to the host.
pub struct Spectrum {
    /// The singular values or the eigenvalues.
    pub values: Vec<f64>,
    /// The norm of what was added to the matrix.
    pub shift: f64,
}

/// A vendor's factorisations, on its device's queue.
pub trait Solver: Send + Sync {
    /// The workspace that `job` needs on the device, or `None` if the library rejects it.
    ///
    /// cuSOLVER counts in 32 bits inside, and so rejects some matrices of well under 2³¹ elements.
    fn workspace_bytes(&self, job: Factorisation) -> Option<usize>;

    /// Factorises, and waits. Returns `None` if it did not converge.
    ///
    /// | Kind | `matrix` becomes | `left` | `right` |
    /// |---|---|---|---|
    /// | QR | R, in its upper triangle | Q | |
    /// | SVD | overwritten | U | V if it is polar, else Vᴴ |
    /// | eigh | V | | |
    ///
    /// # Safety
    /// Each address that the kind uses is valid for its column-major matrix, and `workspace` for
    /// [`Solver::workspace_bytes`].
    unsafe fn factorise(
        &self,
        job: Factorisation,
        matrix_left_right: [Address; 3],
        workspace: Address,
    ) -> Result<Option<Spectrum>>;
}
