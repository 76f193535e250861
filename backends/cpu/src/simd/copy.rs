//! Copies between two strided layouts of a cache block. They pack inputs, unpack results and
//! permute.

use einsmith_core::backend::Address;
use fearless_simd::prelude::*;
use fearless_simd::{Simd, u8x64, u16x8, u32x4, u32x16, u64x2, u64x8};

use super::avx512::{self, store_vector};
use super::copy_axes::{CopyAxes, MIN_INNER_LEN, SOURCE, TARGET};
use super::copy_strategy::{CopyKind, CopyStrategy, CopyTarget};
use super::prefetch::Prefetcher;
use super::shuffle::{BLOCKS, Shuffle};
use super::transpose::Transposition;
use super::vector::{read, write};
use crate::memory::CACHE_LINE;
use crate::nest::{chunks, list_chunk_offsets, offsets};

/// From this many bytes, the C library's copy beats a loop.
const LONG_SEGMENT_BYTES: usize = 2048;

const BYTES_PER_PREFETCH: usize = 2048;

/// A copy with its tables of offsets made.
pub(crate) struct StridedCopy {
    unit: usize,
    /// `kernel` runs once for every pair of an outer and an inner entry.
    outer: Vec<[usize; 2]>,
    inner: Vec<[usize; 2]>,
    kernel: CopyKernel,
    /// Whether full lines of the target use non-temporal stores.
    non_temporal: bool,
}

/// A [`CopyKind`] with its tables made.
enum CopyKernel {
    Move,
    Fill(usize),
    Transpose(Transposition),
    Shuffle(Shuffle),
}

impl StridedCopy {
    /// `uncached_operand` is the operand that may not be in cache, which is traversed in the order of its
    /// memory.
    pub fn new(
        axes: CopyAxes,
        target: CopyTarget,
        uncached_operand: usize,
        non_temporal: bool,
    ) -> Self {
        let CopyStrategy { unit, kind, outer_axes } = CopyStrategy::choose(axes, target);
        let mut loops: Vec<_> = outer_axes.iter().map(|&axis| (axis, 1)).collect();
        let kernel = match kind {
            CopyKind::Move => CopyKernel::Move,
            CopyKind::Fill(count) => CopyKernel::Fill(count),
            CopyKind::Transpose { width, segments } => {
                let cross_offsets = [SOURCE, TARGET].map(|operand_index| {
                    offsets(&segments[operand_index])
                        .iter()
                        .map(|offset| offset[1 - operand_index])
                        .collect()
                });
                CopyKernel::Transpose(Transposition { width, cross_offsets, uncached_operand })
            }
            CopyKind::Shuffle(block) => {
                loops = outer_axes.iter().copied().zip(block.chunk_sizes.iter().copied()).collect();
                CopyKernel::Shuffle(Shuffle::new(&block, &outer_axes))
            }
        };
        loops.sort_unstable_by_key(|(axis, _)| axis.strides[uncached_operand].unsigned_abs());
        let mut len = 1;
        let inner_loops = loops.iter().take_while(|(axis, chunk)| {
            let count = axis.extent.div_ceil(*chunk);
            let short = len < MIN_INNER_LEN && len * count <= (128 * MIN_INNER_LEN).max(count);
            len *= count;
            short
        });
        let (inner, outer) = loops.split_at(inner_loops.count());
        Self {
            unit,
            outer: list_chunk_offsets(outer),
            inner: list_chunk_offsets(inner),
            kernel,
            non_temporal,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        let kernel_bytes = match &self.kernel {
            CopyKernel::Transpose(transposition) => {
                transposition.cross_offsets.iter().map(|offsets| size_of_val(&offsets[..])).sum()
            }
            CopyKernel::Shuffle(shuffle) => shuffle.heap_bytes(),
            CopyKernel::Move | CopyKernel::Fill(_) => 0,
        };
        size_of_val(&self.outer[..]) + size_of_val(&self.inner[..]) + kernel_bytes
    }

    /// The number of prefetch batches that a run makes.
    pub fn prefetch_batch_count(&self) -> usize {
        let inner_count = match &self.kernel {
            CopyKernel::Transpose(Transposition { width, cross_offsets, uncached_operand }) => {
                self.inner.len() * cross_offsets[1 - uncached_operand].len().div_ceil(*width)
            }
            _ => self.inner.len().div_ceil(self.count_copies_per_prefetch()),
        };
        self.outer.len() * inner_count
    }

    fn count_copies_per_prefetch(&self) -> usize {
        match self.kernel {
            CopyKernel::Transpose(_) => usize::MAX,
            CopyKernel::Shuffle(_) => BLOCKS,
            CopyKernel::Move | CopyKernel::Fill(_) => {
                (BYTES_PER_PREFETCH / self.unit).clamp(1, 128)
            }
        }
    }

    /// # Safety
    /// The axes stay within two buffers that do not overlap. If the copy uses non-temporal stores,
    /// the thread calls [`avx512::store_fence`] before the target is read.
    #[inline(never)]
    pub(super) unsafe fn run<S: Simd>(
        &self,
        simd: S,
        source: Address,
        target: Address,
        prefetcher: &mut Prefetcher<'_>,
    ) {
        let (unit, non_temporal, batch_len) =
            (self.unit, self.non_temporal, self.count_copies_per_prefetch());
        macro_rules! for_each_batch {
            (|$source:ident, $target:ident, $batch:ident| $body:expr) => {
                for outer in &self.outer {
                    let $source = source.wrapping_add(outer[SOURCE]);
                    let $target = target.wrapping_add(outer[TARGET]);
                    for $batch in self.inner.chunks(batch_len) {
                        if !matches!(self.kernel, CopyKernel::Transpose(_)) {
                            prefetcher.prefetch_batch();
                        }
                        $body;
                    }
                }
            };
        }
        macro_rules! for_each_copy {
            (|$from:ident, $to:ident| $body:expr) => {
                for_each_batch!(|source, target, batch| for inner in batch {
                    let $from = source.wrapping_add(inner[SOURCE]);
                    let $to = target.wrapping_add(inner[TARGET]);
                    $body;
                })
            };
        }
        macro_rules! transpose {
            ($transposition:ident, $vector:ident, $width:literal) => {
                for_each_copy!(|from, to| {
                    $transposition.run::<S, $vector<S>, $width>(
                        simd,
                        from,
                        to,
                        non_temporal,
                        prefetcher,
                    )
                })
            };
        }
        simd.vectorize(
            #[inline(always)]
            // SAFETY: each body touches the innermost axes' bytes alone, from a point of the
            // others.
            || unsafe {
                match (&self.kernel, unit) {
                    (CopyKernel::Shuffle(shuffle), _) if const { avx512::is_present::<S>() } => {
                        for_each_batch!(|source, target, batch| {
                            // A short batch copies its last block again.
                            let (mut from, mut to) = ([0; BLOCKS], [0; BLOCKS]);
                            for block in 0..BLOCKS {
                                let inner = batch[block.min(batch.len() - 1)];
                                from[block] = source.wrapping_add(inner[SOURCE]);
                                to[block] = target.wrapping_add(inner[TARGET]);
                            }
                            shuffle.run(simd, from, to, non_temporal)
                        })
                    }
                    (CopyKernel::Shuffle(_), _) => unreachable!("only AVX-512 shuffles"),
                    (CopyKernel::Transpose(t), _) => match (unit, t.width) {
                        (4, 16) if const { avx512::is_present::<S>() } => transpose!(t, u32x16, 16),
                        (8, 8) if const { avx512::is_present::<S>() } => transpose!(t, u64x8, 8),
                        (2, _) => transpose!(t, u16x8, 8),
                        (4, _) => transpose!(t, u32x4, 4),
                        (_, 4) => transpose!(t, u64x2, 4),
                        _ => transpose!(t, u64x2, 2),
                    },
                    (&CopyKernel::Fill(count), 2) => {
                        for_each_copy!(|from, to| fill::<u16>(from, to, count))
                    }
                    (&CopyKernel::Fill(count), 4) => {
                        for_each_copy!(|from, to| fill::<u32>(from, to, count))
                    }
                    (&CopyKernel::Fill(count), 8) => {
                        for_each_copy!(|from, to| fill::<u64>(from, to, count))
                    }
                    (&CopyKernel::Fill(count), _) => {
                        for_each_copy!(|from, to| fill::<[u64; 2]>(from, to, count))
                    }
                    _ if non_temporal && unit >= CACHE_LINE => {
                        for_each_copy!(|from, to| copy_non_temporal(simd, from, to, unit))
                    }
                    (.., 2) => for_each_copy!(|from, to| copy_bytes::<2>(from, to)),
                    (.., 4) => for_each_copy!(|from, to| copy_bytes::<4>(from, to)),
                    (.., 8) => for_each_copy!(|from, to| copy_bytes::<8>(from, to)),
                    (.., 16) => for_each_copy!(|from, to| copy_bytes::<16>(from, to)),
                    (.., 32) => for_each_copy!(|from, to| copy_bytes::<32>(from, to)),
                    (.., ..8) => {
                        for_each_copy!(|from, to| copy_overlapping_halves::<4>(from, to, unit))
                    }
                    (.., ..16) => {
                        for_each_copy!(|from, to| copy_overlapping_halves::<8>(from, to, unit))
                    }
                    (.., ..32) => {
                        for_each_copy!(|from, to| copy_overlapping_halves::<16>(from, to, unit))
                    }
                    (.., ..=64) => {
                        for_each_copy!(|from, to| copy_overlapping_halves::<32>(from, to, unit))
                    }
                    (.., ..LONG_SEGMENT_BYTES) => {
                        for_each_copy!(|from, to| copy_lines(from, to, unit))
                    }
                    _ => {
                        for_each_copy!(
                            |from, to| (to as *mut u8).copy_from_nonoverlapping(from as _, unit)
                        )
                    }
                }
            },
        );
    }
}

/// # Safety
/// `BYTES` can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy_bytes<const BYTES: usize>(from: Address, to: Address) {
    // SAFETY: the caller guarantees that both are valid.
    unsafe { (to as *mut u8).copy_from_nonoverlapping(from as _, BYTES) }
}

/// Copies from `BYTES` to twice as many, in two moves that may overlap.
///
/// # Safety
/// `bytes` can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy_overlapping_halves<const BYTES: usize>(from: Address, to: Address, bytes: usize) {
    // SAFETY: both moves are within `bytes`.
    unsafe {
        copy_bytes::<BYTES>(from, to);
        copy_bytes::<BYTES>(from + bytes - BYTES, to + bytes - BYTES);
    }
}

/// # Safety
/// `bytes ≥ 64` can be read at `from` and written at `to`.
#[inline(always)]
unsafe fn copy_lines(from: Address, to: Address, bytes: usize) {
    for offset in chunks(bytes, 64) {
        // SAFETY: the move ends within `bytes`.
        unsafe { copy_bytes::<64>(from + offset, to + offset) };
    }
}

/// Copies the full lines of the target with non-temporal stores, and its ends as usual.
///
/// # Safety
/// As for [`copy_lines`], and for [`store_vector`].
#[inline(always)]
unsafe fn copy_non_temporal<S: Simd>(simd: S, from: Address, to: Address, bytes: usize) {
    let head = to.next_multiple_of(CACHE_LINE) - to;
    let tail = bytes - (bytes - head) % CACHE_LINE;
    // SAFETY: the three parts make up `bytes`.
    unsafe {
        for offset in (head..tail).step_by(CACHE_LINE) {
            store_vector(to + offset, u8x64::load_array(simd, read(from + offset)), true);
        }
        for (start, end) in [(0, head), (tail, bytes)] {
            if start < end {
                ((to + start) as *mut u8)
                    .copy_from_nonoverlapping((from + start) as _, end - start);
            }
        }
    }
}

/// # Safety
/// A `T` can be read at `from`, and `count` of them written at `to`.
#[inline(always)]
unsafe fn fill<T: Copy>(from: Address, to: Address, count: usize) {
    // SAFETY: the caller guarantees that both are valid.
    unsafe {
        let value: T = read(from);
        (0..count).for_each(|index| write(to + index * size_of::<T>(), value));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use einsmith_core::DType;
    use fastrand::Rng;
    use fearless_simd::Level;

    use super::*;
    use crate::nest::Dim;
    use crate::simd::Kernels;

    /// A permutation of short and long axes, with gaps here and there, and each side's length.
    fn generate_axes(rng: &mut Rng, element_bytes: usize) -> (CopyAxes, [usize; 2]) {
        let (mut axes, mut volume) = (CopyAxes::new(), 1);
        for _ in 0..rng.usize(1..8) {
            let extent = [2, 2, 3, 4, 16, 32, rng.usize(5..70)][rng.usize(..7)];
            if volume * extent <= 6000 {
                volume *= extent;
                axes.push(Dim { extent, strides: [0; 2] });
            }
        }
        let lens = [SOURCE, TARGET].map(|operand_index| {
            rng.shuffle(&mut axes);
            axes.iter_mut().fold(element_bytes, |len, axis| {
                let stride = len + if rng.u8(..8) == 0 { element_bytes } else { 0 };
                let is_broadcast = operand_index == SOURCE && rng.u8(..10) == 0;
                axis.strides[operand_index] = if is_broadcast { 0 } else { stride as isize };
                if is_broadcast { len } else { stride * axis.extent }
            })
        });
        (axes, lens)
    }

    #[test]
    fn every_copy_kernel_moves_exactly_its_bytes() {
        let all = [DType::F16, DType::F32, DType::F64, DType::C128];
        let all = all.map(|dtype| Kernels::new(Level::new(), dtype));
        let mut kernel_kinds = HashSet::new();
        for seed in 0..1500 {
            let (rng, kernels) = (&mut Rng::with_seed(seed), &all[seed as usize % all.len()]);
            let bytes = kernels.dtype.bytes();
            let (axes, lens) = generate_axes(rng, bytes);
            let source: Vec<u8> = (0..lens[SOURCE]).map(|_| rng.u8(1..)).collect();
            let mut target = vec![0u8; lens[TARGET] + 3 * CACHE_LINE];
            let start =
                target.as_ptr().align_offset(CACHE_LINE) + [CACHE_LINE, bytes][rng.usize(..2)];
            let mut expected = target.clone();
            for [from, to] in offsets(&axes) {
                expected[start + to..][..bytes].copy_from_slice(&source[from..][..bytes]);
            }

            let copy = StridedCopy::new(
                axes.clone(),
                kernels.get_copy_target(),
                rng.usize(..2),
                rng.bool(),
            );
            let (from, to) = (source.as_ptr() as Address, target.as_mut_ptr() as Address + start);
            // SAFETY: both buffers are as long as the axes reach.
            unsafe { kernels.routines.copy(&copy, from, to, &mut Prefetcher::default()) };
            avx512::store_fence();
            assert!(target == expected, "seed {seed}: {axes:?}");
            kernel_kinds.insert(std::mem::discriminant(&copy.kernel));
        }
        assert_eq!(kernel_kinds.len(), if all[0].has_line_vectors { 4 } else { 3 });
    }
}
