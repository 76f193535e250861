//! Einsum on ndarray's arrays, with no copy in or out.

use std::sync::LazyLock;

use einsmith_core::internal::Host;
use einsmith_core::{Element, HostArray, Result};
use ndarray::{ArrayD, ArrayRef, Dimension};

static HOST: LazyLock<Host> = LazyLock::new(|| {
    // SAFETY: the CPU backend works on the host's pointers, at any alignment, before it returns.
    unsafe { Host::new(crate::detect::cpu()) }
});

/// Contracts ndarray arrays or views on the CPU, in place, into a new row-major array.
///
/// The notation is that of [`einsum`](crate::einsum).
///
/// ```
/// use einsmith::{einsum_arrays, ndarray::array};
///
/// let (a, x) = (array![[1.0, 2.0], [3.0, 4.0]], array![1.0, -1.0]);
/// assert_eq!(einsum_arrays("ij,j->i", &[&a.t(), &x])?, array![-2.0, -2.0].into_dyn());
/// # Ok::<(), einsmith::Error>(())
/// ```
pub fn einsum_arrays<T: Element>(
    notation: &str,
    operands: &[&dyn HostArray<T>],
) -> Result<ArrayD<T>> {
    HOST.einsum(notation, operands)
}

/// Sets `output = alpha × einsum + beta × output` on the CPU, for arrays or views of any strides.
///
/// If `beta` is zero the old elements are not read. Reusing an output saves the page faults of a
/// new one.
///
/// ```
/// use einsmith::{einsum_arrays_into, ndarray::array};
///
/// let (x, mut sums) = (array![1, 2], array![[10, 20], [30, 40]]);
/// einsum_arrays_into("i,i->i", &[&x, &x], 2, 1, &mut sums.column_mut(0))?;
/// assert_eq!(sums, array![[12, 20], [38, 40]]);
/// # Ok::<(), einsmith::Error>(())
/// ```
pub fn einsum_arrays_into<T: Element, D: Dimension>(
    notation: &str,
    operands: &[&dyn HostArray<T>],
    alpha: T::Accumulator,
    beta: T::Accumulator,
    output: &mut ArrayRef<T, D>,
) -> Result<()> {
    HOST.einsum_into(notation, operands, [alpha, beta], output)
}
