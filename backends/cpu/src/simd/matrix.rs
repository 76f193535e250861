//! The kernel for a unit that multiplies whole matrices of `bf16` pairs, as Intel's AMX does.
//!
//! It takes the tables of [`super::micro_kernel`], but reads only every [`MATRIX_EXTENT`]th row and
//! K offset. So both must be evenly spaced in buffers that are padded to match, with zeros along K.

use std::marker::PhantomData;

use einsmith_core::backend::Address;
use fearless_simd::Simd;

use super::micro_kernel::{
    EpilogueConstants, K_ITERATIONS_PER_PREFETCH, Kernel, MicroKernel, MicroKernelShape,
    MicroTileLoop, OperandOffsets, Paired,
};
use super::mma::Bf16x2Fma;
use super::prefetch::Prefetcher;
use super::vector::Vectors;
use crate::memory::CACHE_LINE;
use crate::operands::{C, X, Y};

/// The rows of a register, each of which is one line.
pub(crate) const MATRIX_EXTENT: usize = 16;

/// The rows that pass through vector registers together on their way to C.
const EPILOGUE_ROWS: usize = 4;

/// Eight matrix registers, which one thread has for as long as the value lives.
pub(crate) trait MatrixUnit: 'static {
    /// # Safety
    /// The process may use the unit, and the thread holds no other.
    unsafe fn acquire() -> Self;

    fn zero<const R: usize>(&mut self);

    /// # Safety
    /// [`MATRIX_EXTENT`] lines can be read from `start`, `stride` bytes apart.
    unsafe fn load<const R: usize>(&mut self, start: Address, stride: usize);

    /// Adds to each `f32` of `ACCUMULATOR` a row of pairs in `LEFT` times a column of pairs in
    /// `RIGHT`. Subnormal numbers become zero.
    fn multiply<const ACCUMULATOR: usize, const LEFT: usize, const RIGHT: usize>(&mut self);

    /// # Safety
    /// As for `load`, but the lines are written.
    unsafe fn store<const R: usize>(&mut self, start: Address, stride: usize);
}

/// The tile shapes on a unit that the process may use.
pub(super) fn create_kernels<S: Simd, U: MatrixUnit>(
    simd: S,
) -> Vec<(MicroKernelShape, Box<dyn Kernel>)> {
    macro_rules! shapes {
        ($($rows:literal x $columns:literal),*) => {
            vec![$((
                MicroKernelShape { rows: $rows, columns: $columns, lanewise: false, paired: true },
                Box::new(Paired(
                    MatrixKernel::<S, U, $rows, $columns>(simd, PhantomData),
                    MicroKernel::<S, f32, Bf16x2Fma, 1, 8, $columns, false>(simd, PhantomData),
                )),
            )),*]
        };
    }
    assert_eq!(size_of::<S::f32s>(), CACHE_LINE);
    shapes!(32 x 2, 32 x 1, 16 x 2, 16 x 1)
}

/// A tile is one or two registers down, and one or two across.
struct MatrixKernel<S, U, const ROWS: usize, const COLUMNS: usize>(S, PhantomData<fn() -> U>);

#[repr(align(64))]
struct Accumulators<const ROWS: usize, const COLUMNS: usize>(
    [[[f32; MATRIX_EXTENT]; COLUMNS]; ROWS],
);

impl<S: Simd, U: MatrixUnit, const ROWS: usize, const COLUMNS: usize> Kernel
    for MatrixKernel<S, U, ROWS, COLUMNS>
{
    unsafe fn run(&self, tile_loop: &MicroTileLoop<'_>, prefetcher: &mut Prefetcher<'_>) {
        self.0.vectorize(
            #[inline(always)]
            // SAFETY: kernels are made only for a unit that may be used, and they do not nest. The
            // caller's precondition covers every tile, with its padding.
            || unsafe {
                let vectors = Vectors::<S, f32>::new(self.0);
                let constants = EpilogueConstants::new::<1>(vectors, tile_loop.epilogue);
                let (mut unit, mut accumulators) =
                    (U::acquire(), Accumulators([[[0.0; MATRIX_EXTENT]; COLUMNS]; ROWS]));
                tile_loop.for_each_micro_tile(
                    #[inline(always)]
                    |bases, rows, columns| {
                        multiply(
                            &mut unit,
                            tile_loop,
                            bases,
                            rows,
                            columns,
                            &mut accumulators,
                            prefetcher,
                        );
                        let groups = rows.as_chunks::<EPILOGUE_ROWS>().0.iter();
                        for (rows, accumulators) in
                            groups.zip(accumulators.0.as_chunks::<EPILOGUE_ROWS>().0)
                        {
                            let mut results = [[vectors.splat(0.0); COLUMNS]; EPILOGUE_ROWS];
                            let accumulators = accumulators.as_flattened().iter();
                            for (result, accumulator) in
                                results.as_flattened_mut().iter_mut().zip(accumulators)
                            {
                                *result = vectors.load(accumulator.as_ptr() as Address);
                            }
                            // The unit reads the memory after the last row, so padding rows are not
                            // duplicates.
                            let is_exact = rows[EPILOGUE_ROWS - 1].repeated_bytes == 0;
                            let constants = constants.restrict_unscaled(is_exact);
                            constants.apply_epilogue::<1, _, _>(
                                results,
                                bases[C],
                                rows,
                                columns,
                                tile_loop.epilogue,
                            );
                        }
                    },
                );
            },
        );
    }
}

/// Computes one tile's `accumulators`. Registers 0 to 3 hold them, 4 and 5 hold X, and 6 and 7 hold
/// Y.
///
/// # Safety
/// As for [`Kernel::run`].
#[inline(always)]
unsafe fn multiply<U: MatrixUnit, const ROWS: usize, const COLUMNS: usize>(
    unit: &mut U,
    tile_loop: &MicroTileLoop<'_>,
    bases: [Address; 3],
    rows: &[OperandOffsets; ROWS],
    columns: &[OperandOffsets; COLUMNS],
    accumulators: &mut Accumulators<ROWS, COLUMNS>,
    prefetcher: &mut Prefetcher<'_>,
) {
    let k_offsets = &tile_loop.k_offsets.full;
    let (row_stride, k_stride) = (rows[1].offsets[X] - rows[0].offsets[X], k_offsets[1][Y]);
    let is_tall = ROWS > MATRIX_EXTENT
        && rows[ROWS - MATRIX_EXTENT].repeated_bytes != OperandOffsets::PADDING;
    let is_wide = COLUMNS > 1;
    let [upper, lower] = [0, ROWS - MATRIX_EXTENT].map(|row| bases[X] + rows[row].offsets[X]);
    let [left, right] = [0, COLUMNS - 1].map(|column| bases[Y] + columns[column].offsets[Y]);
    unit.zero::<0>();
    unit.zero::<1>();
    unit.zero::<2>();
    unit.zero::<3>();
    // SAFETY: the buffers are padded to full registers, and `accumulators` holds each one that is
    // stored.
    unsafe {
        for batch in k_offsets.chunks(K_ITERATIONS_PER_PREFETCH) {
            prefetcher.prefetch_batch();
            for k_offset in batch.iter().step_by(MATRIX_EXTENT) {
                unit.load::<4>(upper + k_offset[X], row_stride);
                unit.load::<6>(left + k_offset[Y], k_stride);
                unit.multiply::<0, 4, 6>();
                if is_wide {
                    unit.load::<7>(right + k_offset[Y], k_stride);
                    unit.multiply::<1, 4, 7>();
                }
                if is_tall {
                    unit.load::<5>(lower + k_offset[X], row_stride);
                    unit.multiply::<2, 5, 6>();
                    if is_wide {
                        unit.multiply::<3, 5, 7>();
                    }
                }
            }
        }
        let (start, stride) = (accumulators.0.as_mut_ptr() as Address, COLUMNS * CACHE_LINE);
        unit.store::<0>(start, stride);
        if is_wide {
            unit.store::<1>(start + CACHE_LINE, stride);
        }
        if is_tall {
            unit.store::<2>(start + MATRIX_EXTENT * stride, stride);
            if is_wide {
                unit.store::<3>(start + MATRIX_EXTENT * stride + CACHE_LINE, stride);
            }
        }
    }
}

/// A scalar emulation of the unit, so that the kernel and its buffers are tested without AMX.
#[cfg(test)]
pub(crate) struct EmulatedAmx([[[u32; MATRIX_EXTENT]; MATRIX_EXTENT]; 8]);

#[cfg(test)]
impl MatrixUnit for EmulatedAmx {
    unsafe fn acquire() -> Self {
        Self([[[u32::MAX; MATRIX_EXTENT]; MATRIX_EXTENT]; 8])
    }

    fn zero<const R: usize>(&mut self) {
        self.0[R] = [[0; MATRIX_EXTENT]; MATRIX_EXTENT];
    }

    unsafe fn load<const R: usize>(&mut self, start: Address, stride: usize) {
        // SAFETY: the caller guarantees that the lines are valid.
        self.0[R] = std::array::from_fn(|row| unsafe { super::vector::read(start + row * stride) });
    }

    fn multiply<const ACCUMULATOR: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        let flushed = |x: f32| if x.is_subnormal() { 0.0 } else { x };
        let unpack_pair =
            |pair: u32| [pair << 16, pair >> 16 << 16].map(f32::from_bits).map(flushed);
        let (left, right) = (self.0[LEFT], self.0[RIGHT]);
        for (accumulators, left) in self.0[ACCUMULATOR].iter_mut().zip(left) {
            for (x, right) in left.map(unpack_pair).into_iter().zip(right) {
                for (accumulator, y) in accumulators.iter_mut().zip(right.map(unpack_pair)) {
                    *accumulator =
                        flushed(f32::from_bits(*accumulator) + x[0] * y[0] + x[1] * y[1]).to_bits();
                }
            }
        }
    }

    unsafe fn store<const R: usize>(&mut self, start: Address, stride: usize) {
        for (row, line) in self.0[R].into_iter().enumerate() {
            // SAFETY: the caller guarantees that the lines are valid.
            unsafe { super::vector::write(start + row * stride, line) };
        }
    }
}
