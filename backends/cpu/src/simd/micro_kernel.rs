//! The microkernel: `C[row, column] = Σ X[row, k] × Y[k, column]`, on a micro-tile of registers.
//!
//! A column is one vector. Rows, columns and K iterations are found through tables of byte offsets,
//! so the same code reads packed buffers and tensors of any rank.

use std::marker::PhantomData;

use einsmith_core::Scalar;
use einsmith_core::backend::Address;
use fearless_simd::Simd;
use fearless_simd::prelude::*;

use super::avx512;
use super::mma::MmaKind;
use super::prefetch::{Prefetcher, prefetch};
use super::vector::{Real, Vectors, read, write};
use crate::operands::{C, X, Y};

/// The K iterations between two prefetch batches.
pub(crate) const K_ITERATIONS_PER_PREFETCH: usize = 32;

/// The size of a micro-tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MicroKernelShape {
    pub rows: usize,
    pub columns: usize,
    /// Whether X has a vector for each column, as Y has. If not, one element fills every lane.
    pub lanewise: bool,
    /// Whether each element of X and each lane of Y is a pair of terms.
    pub paired: bool,
}

/// A row or a column.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OperandOffsets {
    /// The offsets in [`X`], [`Y`] and [`C`].
    pub offsets: [usize; 3],
    /// How many leading bytes of its vector an earlier entry covers. An extent with a remainder
    /// ends with an overlapping vector, and a partial micro-tile is padded with duplicates.
    pub repeated_bytes: u8,
}

impl OperandOffsets {
    /// The `repeated_bytes` of an entry that only pads a micro-tile.
    pub const PADDING: u8 = u8::MAX;
}

/// The terms of each sum, as offsets in [`X`] and [`Y`].
#[derive(Default)]
pub(crate) struct KOffsets {
    pub full: Vec<[usize; 2]>,
    /// If lanes are reduced: the remainder vectors, which overlap full ones.
    pub overlapping: Vec<[usize; 2]>,
    pub overlap_bytes: u8,
}

/// How a micro-tile's accumulators are stored: `C = alpha × accumulator + beta × C`.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue {
    /// `None` represents one.
    pub alpha: Option<Scalar>,
    pub beta_mode: BetaMode,
    /// Whether [`X`] and [`Y`] are conjugated.
    pub conjugate: [bool; 2],
    /// Whether X is a placeholder for one, whose imaginary part must not turn infinities into NaN.
    pub x_is_one: bool,
    /// Whether each sum is one product, whose sign is then kept even if it is zero.
    pub single_term: bool,
    /// Whether the lanes of a vector are terms of one sum.
    pub reduces_lanes: bool,
    /// Whether full lines of C use non-temporal stores, where they are not read.
    pub non_temporal: bool,
}

/// The value of beta. If it is zero, C is not read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BetaMode {
    Zero,
    One,
    General(Scalar),
}

/// Tiles to compute: every row with every column, in each batch.
pub(crate) struct MicroTileLoop<'a> {
    pub bases: [Address; 3],
    pub batches: &'a [[usize; 3]],
    /// Each length is a multiple of the micro-tile's.
    pub rows: &'a [OperandOffsets],
    pub columns: &'a [OperandOffsets],
    pub k_offsets: &'a KOffsets,
    /// Whether consecutive tiles share their columns, or else their rows.
    pub rows_inner: bool,
    /// Whether paired inputs hold numbers that could make a sum subnormal.
    pub may_underflow: bool,
    pub epilogue: &'a Epilogue,
}

impl MicroTileLoop<'_> {
    /// Calls `micro_tile` with the bases of each tile's batch, its rows and its columns.
    #[inline(always)]
    pub(super) fn for_each_micro_tile<const ROWS: usize, const COLUMNS: usize>(
        &self,
        mut micro_tile: impl FnMut([Address; 3], &[OperandOffsets; ROWS], &[OperandOffsets; COLUMNS]),
    ) {
        let (rows, columns) = (self.rows.as_chunks().0, self.columns.as_chunks().0);
        let (outer, inner) = match self.rows_inner {
            true => (columns.len(), rows.len()),
            false => (rows.len(), columns.len()),
        };
        for batch in self.batches {
            let bases = [X, Y, C].map(|i| self.bases[i].wrapping_add(batch[i]));
            for outer in 0..outer {
                for inner in 0..inner {
                    let (row, column) =
                        if self.rows_inner { (inner, outer) } else { (outer, inner) };
                    // SAFETY: the loops stay within both tables.
                    let (rows, columns) =
                        unsafe { (rows.get_unchecked(row), columns.get_unchecked(column)) };
                    micro_tile(bases, rows, columns);
                }
            }
        }
    }
}

pub(crate) trait Kernel: Send + Sync {
    /// # Safety
    /// Each sum of offsets that `tile_loop` makes names an element or a vector within its operand,
    /// and the caller has exclusive access to those of C. If they use non-temporal stores, the
    /// thread calls [`avx512::store_fence`] before they are read.
    unsafe fn run(&self, tile_loop: &MicroTileLoop<'_>, prefetcher: &mut Prefetcher<'_>);
}

/// `COMPONENTS` is 2 for complex numbers. The other constants are the fields of
/// [`MicroKernelShape`]. A kernel is made only on a processor that has the instructions of `P`.
pub(crate) struct MicroKernel<
    S,
    T,
    P,
    const COMPONENTS: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const LANEWISE: bool,
>(pub S, pub PhantomData<(T, P)>);

impl<
    S: Simd,
    T: Real,
    P: MmaKind<T>,
    const COMPONENTS: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const LANEWISE: bool,
> Kernel for MicroKernel<S, T, P, COMPONENTS, ROWS, COLUMNS, LANEWISE>
{
    unsafe fn run(&self, tile_loop: &MicroTileLoop<'_>, prefetcher: &mut Prefetcher<'_>) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let constants = EpilogueConstants::new::<COMPONENTS>(
                    Vectors::<S, T>::new(self.0),
                    tile_loop.epilogue,
                );
                tile_loop.for_each_micro_tile(
                    #[inline(always)]
                    // SAFETY: the caller's precondition covers every tile.
                    |bases, rows, columns| unsafe {
                        self.compute_micro_tile(
                            tile_loop, &constants, bases, rows, columns, prefetcher,
                        )
                    },
                );
            },
        );
    }
}

/// The epilogue state that the micro-tiles of one loop share.
pub(super) struct EpilogueConstants<S: Simd, T: Real> {
    vectors: Vectors<S, T>,
    start: T::Vector<S>,
    /// The signs of the products with X's real component, and of the swapped ones with its
    /// imaginary component.
    signs: [T::Vector<S>; 2],
    /// Whether accumulators are stored without scaling or lane reduction.
    is_unscaled: bool,
}

impl<S: Simd, T: Real> EpilogueConstants<S, T> {
    #[inline(always)]
    pub fn new<const COMPONENTS: usize>(vectors: Vectors<S, T>, epilogue: &Epilogue) -> Self {
        let [x, y] = epilogue.conjugate.map(|conjugate| if conjugate { -1 } else { 1 });
        Self {
            start: vectors.splat(if epilogue.single_term { T::NEUTRAL } else { T::default() }),
            signs: [
                vectors.alternate(T::from(1), T::from(y)),
                vectors.alternate(T::from(-x * y), T::from(x)),
            ],
            is_unscaled: epilogue.alpha.is_none() && !epilogue.reduces_lanes,
            vectors,
        }
    }

    /// A copy that takes the general store path, which skips padding, unless `is_exact`.
    #[inline(always)]
    pub fn restrict_unscaled(&self, is_exact: bool) -> Self {
        Self { is_unscaled: self.is_unscaled && is_exact, ..*self }
    }

    /// Stores a micro-tile's `results` to C.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep results in registers")]
    pub unsafe fn apply_epilogue<
        const COMPONENTS: usize,
        const ROWS: usize,
        const COLUMNS: usize,
    >(
        &self,
        results: [[T::Vector<S>; COLUMNS]; ROWS],
        base: Address,
        rows: &[OperandOffsets; ROWS],
        columns: &[OperandOffsets; COLUMNS],
        epilogue: &Epilogue,
    ) {
        let vectors = self.vectors;
        // The tables are read before the stores, which for all the compiler knows change them.
        let (mut starts, mut column_offsets) = ([0; ROWS], [0; COLUMNS]);
        (0..ROWS).for_each(|row| starts[row] = base.wrapping_add(rows[row].offsets[C]));
        (0..COLUMNS).for_each(|column| column_offsets[column] = columns[column].offsets[C]);
        let target = |row: usize, column: usize| starts[row].wrapping_add(column_offsets[column]);
        let repeats =
            || columns.iter().fold(rows[ROWS - 1].repeated_bytes, |any, c| any | c.repeated_bytes);
        // SAFETY: the caller guarantees that the targets are valid. A repeated lane gets the same
        // bits again.
        unsafe {
            match epilogue.beta_mode {
                BetaMode::Zero
                    if const { avx512::is_present::<S>() }
                        && self.is_unscaled
                        && epilogue.non_temporal =>
                {
                    for row in 0..ROWS {
                        for column in 0..COLUMNS {
                            avx512::store_vector(target(row, column), results[row][column], true);
                        }
                    }
                }
                BetaMode::Zero if self.is_unscaled => {
                    for row in 0..ROWS {
                        for column in 0..COLUMNS {
                            vectors.store(target(row, column), results[row][column]);
                        }
                    }
                }
                BetaMode::One if self.is_unscaled && repeats() == 0 => {
                    for row in 0..ROWS {
                        for column in 0..COLUMNS {
                            let address = target(row, column);
                            vectors.store(address, vectors.load(address) + results[row][column]);
                        }
                    }
                }
                _ => {
                    // A copy goes to memory, so that the other arms' results need not.
                    let spilled = { results };
                    store::<S, T, COMPONENTS>(
                        vectors.simd,
                        spilled.as_flattened(),
                        base,
                        rows,
                        columns,
                        epilogue,
                    );
                }
            }
        }
    }
}

// Constant indices keep the accumulators in registers.
#[allow(clippy::needless_range_loop)]
impl<
    S: Simd,
    T: Real,
    P: MmaKind<T>,
    const COMPONENTS: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const LANEWISE: bool,
> MicroKernel<S, T, P, COMPONENTS, ROWS, COLUMNS, LANEWISE>
{
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(always)]
    unsafe fn compute_micro_tile(
        &self,
        tile_loop: &MicroTileLoop<'_>,
        constants: &EpilogueConstants<S, T>,
        bases: [Address; 3],
        rows: &[OperandOffsets; ROWS],
        columns: &[OperandOffsets; COLUMNS],
        prefetcher: &mut Prefetcher<'_>,
    ) {
        let vectors = Vectors::<S, T>::new(self.0);
        let (k_offsets, epilogue) = (tile_loop.k_offsets, tile_loop.epilogue);
        if k_offsets.full.len() > K_ITERATIONS_PER_PREFETCH && !epilogue.non_temporal {
            for row in rows {
                let start = bases[C].wrapping_add(row.offsets[C]);
                columns.iter().for_each(|column| prefetch(start.wrapping_add(column.offsets[C])));
            }
        }

        let mut accumulators = [[[constants.start; COMPONENTS]; COLUMNS]; ROWS];
        if LANEWISE && !k_offsets.overlapping.is_empty() {
            for k_offset in &k_offsets.overlapping {
                // SAFETY: the caller guarantees that these offsets are valid.
                unsafe {
                    self.accumulate_product(&mut accumulators, bases, rows, columns, k_offset)
                };
            }
            for accumulator in accumulators.as_flattened_mut().as_flattened_mut() {
                *accumulator =
                    vectors.splice(constants.start, k_offsets.overlap_bytes, *accumulator);
            }
        }
        for batch in k_offsets.full.chunks(K_ITERATIONS_PER_PREFETCH) {
            prefetcher.prefetch_batch();
            for k_offset in batch {
                // SAFETY: as above.
                unsafe {
                    self.accumulate_product(&mut accumulators, bases, rows, columns, k_offset)
                };
            }
        }

        let mut results = [[constants.start; COLUMNS]; ROWS];
        for row in 0..ROWS {
            for column in 0..COLUMNS {
                let (accumulator, result) = (accumulators[row][column], &mut results[row][column]);
                *result = if COMPONENTS == 1 {
                    accumulator[0]
                } else {
                    accumulator[0] * constants.signs[0]
                };
                if COMPONENTS == 2 && !(ROWS == 1 && epilogue.x_is_one) {
                    let swapped = vectors.swap_components(accumulator[COMPONENTS - 1]);
                    *result = T::mul_add(swapped, constants.signs[1], *result);
                }
            }
        }
        // SAFETY: the caller guarantees that the targets are valid.
        unsafe {
            constants.apply_epilogue::<COMPONENTS, _, _>(results, bases[C], rows, columns, epilogue)
        };
    }

    /// Adds one product to each accumulator.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(always)]
    unsafe fn accumulate_product(
        &self,
        accumulators: &mut [[[T::Vector<S>; COMPONENTS]; COLUMNS]; ROWS],
        bases: [Address; 3],
        rows: &[OperandOffsets; ROWS],
        columns: &[OperandOffsets; COLUMNS],
        k_offset: &[usize; 2],
    ) {
        let vectors = Vectors::<S, T>::new(self.0);
        let mut ys = [vectors.splat(T::default()); COLUMNS];
        for column in 0..COLUMNS {
            let y = bases[Y].wrapping_add(columns[column].offsets[Y]).wrapping_add(k_offset[Y]);
            // SAFETY: the caller guarantees that these offsets are valid.
            ys[column] = unsafe { vectors.load(y) };
        }
        let mut start = bases[X].wrapping_add(k_offset[X]);
        for row in 0..ROWS {
            // The compiler would otherwise load every row of X first, and spill accumulators.
            if const { ROWS * COLUMNS > 16 } && row > 0 {
                for accumulator in accumulators[row - 1] {
                    start = avx512::add_dependency::<S>(accumulator[0].to_bytes(), start);
                }
            }
            let x = start.wrapping_add(rows[row].offsets[X]);
            for component in 0..COMPONENTS {
                for column in 0..COLUMNS {
                    // SAFETY: as above.
                    let factor = unsafe {
                        if LANEWISE {
                            let xs = vectors.load(x.wrapping_add(columns[column].offsets[X]));
                            if COMPONENTS == 1 {
                                xs
                            } else {
                                vectors.broadcast_component(xs, component)
                            }
                        } else {
                            vectors.splat(read(x.wrapping_add(component * size_of::<T>())))
                        }
                    };
                    let accumulator = &mut accumulators[row][column][component];
                    // SAFETY: the kernel was made for this processor.
                    *accumulator = unsafe { P::add::<S>(factor, ys[column], *accumulator) };
                }
            }
        }
    }
}

/// The general epilogue, for any shape. The common cases have faster code in the kernel.
///
/// # Safety
/// As for [`Kernel::run`].
#[inline(never)]
unsafe fn store<S: Simd, T: Real, const COMPONENTS: usize>(
    simd: S,
    results: &[T::Vector<S>],
    base: Address,
    rows: &[OperandOffsets],
    columns: &[OperandOffsets],
    epilogue: &Epilogue,
) {
    simd.vectorize(
        #[inline(always)]
        // SAFETY: the caller guarantees that the targets are valid, and a `Scalar` holds any
        // element.
        || unsafe {
            let vectors = Vectors::<S, T>::new(simd);
            let read_components =
                |scalar: &Scalar| read::<[T; COMPONENTS]>(scalar.0.as_ptr() as Address);
            let mut results = results.iter();
            for row in rows.iter().take_while(|row| row.repeated_bytes != OperandOffsets::PADDING) {
                for (column, &(mut value)) in columns.iter().zip(&mut results) {
                    if column.repeated_bytes == OperandOffsets::PADDING {
                        continue;
                    }
                    let address = base.wrapping_add(row.offsets[C]).wrapping_add(column.offsets[C]);
                    if epilogue.reduces_lanes {
                        value = vectors.reduce_lanes::<COMPONENTS>(value);
                    }
                    if let Some(alpha) = &epilogue.alpha {
                        value = vectors.scale(value, read_components(alpha));
                    }
                    if epilogue.beta_mode != BetaMode::Zero {
                        let old = if epilogue.reduces_lanes {
                            let old = read::<[T; COMPONENTS]>(address);
                            vectors.alternate(old[0], old[COMPONENTS - 1])
                        } else {
                            vectors.load(address)
                        };
                        value += match &epilogue.beta_mode {
                            BetaMode::General(beta) => vectors.scale(old, read_components(beta)),
                            _ => old,
                        };
                        value = vectors.splice(old, column.repeated_bytes, value);
                    }
                    if epilogue.reduces_lanes {
                        write(
                            address,
                            std::array::from_fn::<T, COMPONENTS, _>(|component| value[component]),
                        );
                    } else {
                        vectors.store(address, value);
                    }
                }
            }
        },
    );
}

/// A fast kernel that flushes subnormal numbers, and one on [`super::mma::Bf16x2Fma`] for the same tables.
pub(super) struct Paired<Q, E>(pub Q, pub E);

impl<Q: Kernel, E: Kernel> Kernel for Paired<Q, E> {
    unsafe fn run(&self, tile_loop: &MicroTileLoop<'_>, prefetcher: &mut Prefetcher<'_>) {
        // SAFETY: the caller's precondition is the same.
        unsafe {
            if tile_loop.may_underflow {
                self.1.run(tile_loop, prefetcher)
            } else {
                self.0.run(tile_loop, prefetcher)
            }
        }
    }
}
