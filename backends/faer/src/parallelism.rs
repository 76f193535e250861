//! The threshold for a multithreaded matrix product.

use faer::Par;

/// `par`, unless a product of these extents is too small to divide among threads.
pub(crate) fn limit_parallelism(par: Par, [m, n, k]: [usize; 3]) -> Par {
    if m.saturating_mul(n).saturating_mul(k) < 1 << 21 { Par::Seq } else { par }
}
