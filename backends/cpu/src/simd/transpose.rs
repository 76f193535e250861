//! Transposing between the axes that are contiguous in a copy's source and in its target.

use einsmith_core::backend::Address;
use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::avx512::store_vector;
use super::copy_axes::{SOURCE, TARGET};
use super::prefetch::Prefetcher;
use super::vector::read;
use crate::nest::chunks;

pub(super) struct Transposition {
    pub width: usize,
    /// For each unit of the segment in the source, its offset in the target, and the reverse.
    pub cross_offsets: [Vec<usize>; 2],
    /// The operand that is traversed in order.
    pub uncached_operand: usize,
}

impl Transposition {
    /// Transposes in squares of `WIDTH`, of which the last in each direction may overlap.
    ///
    /// # Safety
    /// Both segments, from `source` and `target`, are within their buffers. `non_temporal` is as
    /// for [`store_vector`].
    #[inline(always)]
    pub unsafe fn run<S: Simd, V: SimdBase<S>, const WIDTH: usize>(
        &self,
        simd: S,
        source: Address,
        target: Address,
        non_temporal: bool,
        prefetcher: &mut Prefetcher<'_>,
    ) {
        let (inner, outer) = (
            self.cross_offsets[self.uncached_operand].len(),
            self.cross_offsets[1 - self.uncached_operand].len(),
        );
        for outer in chunks(outer, WIDTH) {
            prefetcher.prefetch_batch();
            for inner in chunks(inner, WIDTH) {
                let at =
                    if self.uncached_operand == SOURCE { [inner, outer] } else { [outer, inner] };
                // SAFETY: each segment has at least `WIDTH` units, and the square is within both.
                unsafe {
                    let [to, from] = [SOURCE, TARGET].map(|operand_index| {
                        read::<[usize; WIDTH]>(
                            self.cross_offsets[operand_index].as_ptr().add(at[operand_index]) as _,
                        )
                    });
                    let source = source + at[SOURCE] * size_of::<V::Element>();
                    let target = target + at[TARGET] * size_of::<V::Element>();
                    transpose::<S, V, WIDTH>(simd, source, from, target, to, non_temporal);
                }
            }
        }
    }
}

/// Reads `WIDTH` rows of `WIDTH` elements, and writes their columns.
///
/// # Safety
/// The rows can be read at `source + from[..]`, and written at `target + to[..]`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(crate) unsafe fn transpose<S: Simd, V: SimdBase<S>, const WIDTH: usize>(
    simd: S,
    source: Address,
    from: [usize; WIDTH],
    target: Address,
    to: [usize; WIDTH],
    non_temporal: bool,
) {
    let len = V::LEN;
    for across in 0..WIDTH / len {
        for down in 0..WIDTH / len {
            let mut rows = [V::splat(simd, Default::default()); WIDTH];
            for row in 0..len {
                let at = source.wrapping_add(from[down * len + row]) + size_of::<V>() * across;
                // SAFETY: the caller guarantees that the rows are valid.
                rows[row] = V::load_array(simd, unsafe { read(at) });
            }
            // Interleaving the two halves rotates each element's index by one bit.
            for _ in 0..len.ilog2() {
                let old = rows;
                for row in 0..len / 2 {
                    (rows[2 * row], rows[2 * row + 1]) = old[row].interleave(old[row + len / 2]);
                }
            }
            for row in 0..len {
                let at = target.wrapping_add(to[across * len + row]) + size_of::<V>() * down;
                // SAFETY: as above.
                unsafe { store_vector(at, rows[row], non_temporal) };
            }
        }
    }
}
