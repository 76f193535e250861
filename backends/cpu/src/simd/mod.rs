//! The code that is compiled for each instruction set. Nothing outside it knows an element's type.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
pub(crate) mod avx512;
pub(crate) mod copy;
pub(crate) mod copy_axes;
pub(crate) mod copy_strategy;
#[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), allow(dead_code))]
pub(crate) mod matrix;
pub(crate) mod micro_kernel;
mod mma;
pub(crate) mod prefetch;
mod shuffle;
pub(crate) mod transpose;
mod vector;

use std::marker::PhantomData;
use std::slice;
use std::sync::{Arc, OnceLock};

use einsmith_core::backend::Address;
use einsmith_core::{DType, Scalar};
use fearless_simd::{Level, Simd};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use self::copy::StridedCopy;
use self::copy_strategy::CopyTarget;
use self::micro_kernel::{Kernel, MicroKernel, MicroKernelShape, Paired};
use self::mma::{Bf16x2Dot, Bf16x2Fma, Fma};
use self::prefetch::Prefetcher;
use self::vector::{Real, Vectors};
use crate::weights::{WEIGHTS, Weights, XEON_WEIGHTS};

/// The kernels for one element type on one instruction set.
pub(crate) struct Kernels {
    pub dtype: DType,
    pub instruction_set: &'static str,
    /// The number of accumulators in a vector.
    pub lanes: usize,
    /// Whether a vector is a cache line, whose bytes one instruction permutes.
    pub has_line_vectors: bool,
    /// The size of the L2 cache, at the small end of the processors with this
    /// instruction set. It is not measured, so that results do not depend on which core plans.
    pub cache_bytes: usize,
    /// The costs that differ between the vendors' processors are taken from here.
    pub weights: &'static Weights,
    /// Whether pairs are multiplied on a [`matrix`] unit.
    pub has_matrix_unit: bool,
    pub micro_tiles: Vec<(MicroKernelShape, Box<dyn Kernel>)>,
    pub routines: Box<dyn Routines>,
    /// One, as an accumulator.
    pub one: Scalar,
    /// A vector of ones, which replaces a missing input.
    pub ones: Vec<u8>,
}

/// What is done to whole buffers.
pub(crate) trait Routines: Send + Sync {
    /// # Safety
    /// As for [`StridedCopy::run`].
    unsafe fn copy(
        &self,
        copy: &StridedCopy,
        source: Address,
        target: Address,
        prefetcher: &mut Prefetcher<'_>,
    );

    /// Converts `len` elements of a 16-bit type to `f32`.
    ///
    /// # Safety
    /// The buffers are initialised, that long and distinct, and the caller has exclusive access.
    unsafe fn widen(&self, dtype: DType, source: Address, target: Address, len: usize);

    /// Rounds `len` of `f32` to a 16-bit type.
    ///
    /// # Safety
    /// As for `widen`.
    unsafe fn narrow(&self, dtype: DType, source: Address, target: Address, len: usize);

    /// Whether any of `len` pairs of `bf16` could make a sum subnormal.
    ///
    /// # Safety
    /// The buffer is initialised and that long.
    unsafe fn may_underflow(&self, pairs: Address, len: usize) -> bool;

    /// Adds `source` to `target`, as accumulators.
    ///
    /// # Safety
    /// As for `widen`, and `bytes` is an integral number of cache lines.
    unsafe fn add(&self, source: Address, target: Address, bytes: usize);
}

struct SimdRoutines<S, T>(S, PhantomData<T>);

/// Sets each of `len` targets from its source.
///
/// # Safety
/// As for [`Routines::widen`].
#[inline(always)]
unsafe fn convert<F, T>(
    source: Address,
    target: Address,
    len: usize,
    body: impl Fn(&[F], &mut [T]),
) {
    // SAFETY: the caller guarantees that both buffers are valid.
    unsafe {
        body(slice::from_raw_parts(source as _, len), slice::from_raw_parts_mut(target as _, len))
    }
}

impl<S: Simd, T: Real> Routines for SimdRoutines<S, T> {
    unsafe fn copy(
        &self,
        copy: &StridedCopy,
        source: Address,
        target: Address,
        prefetcher: &mut Prefetcher<'_>,
    ) {
        // SAFETY: the caller's precondition is the same.
        unsafe { copy.run(self.0, source, target, prefetcher) }
    }

    unsafe fn widen(&self, dtype: DType, source: Address, target: Address, len: usize) {
        // SAFETY: the caller's precondition is the same.
        self.0.vectorize(
            #[inline(always)]
            || unsafe {
                match dtype {
                    DType::F16 => {
                        let done = avx512::convert_f16::<S, false>(source, target, len);
                        convert(
                            source + 2 * done,
                            target + 4 * done,
                            len - done,
                            <[f16]>::convert_to_f32_slice,
                        );
                    }
                    _ => convert(source, target, len, |from: &[u16], to: &mut [u32]| {
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to = u32::from(from) << 16);
                    }),
                }
            },
        );
    }

    unsafe fn narrow(&self, dtype: DType, source: Address, target: Address, len: usize) {
        // SAFETY: the caller's precondition is the same.
        self.0.vectorize(
            #[inline(always)]
            || unsafe {
                match dtype {
                    DType::F16 => {
                        let done = avx512::convert_f16::<S, true>(source, target, len);
                        convert(
                            source + 4 * done,
                            target + 2 * done,
                            len - done,
                            |from, to: &mut [f16]| {
                                to.convert_from_f32_slice(from);
                            },
                        );
                    }
                    _ => convert(source, target, len, |from: &[f32], to: &mut [bf16]| {
                        to.iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from));
                    }),
                }
            },
        );
    }

    unsafe fn may_underflow(&self, pairs: Address, len: usize) -> bool {
        // SAFETY: the caller guarantees that the buffer is valid.
        let values = unsafe { slice::from_raw_parts(pairs as _, 2 * len) };
        self.0.vectorize(
            #[inline(always)]
            || mma::may_underflow(values),
        )
    }

    unsafe fn add(&self, source: Address, target: Address, bytes: usize) {
        self.0.vectorize(
            #[inline(always)]
            || {
                let vectors = Vectors::<S, T>::new(self.0);
                for offset in (0..bytes).step_by(size_of::<T::Vector<S>>()) {
                    // SAFETY: a cache line is a multiple of the vector size, so these are within
                    // the buffers.
                    unsafe {
                        let sum = vectors.load(target + offset) + vectors.load(source + offset);
                        vectors.store(target + offset, sum);
                    }
                }
            },
        );
    }
}

/// The kernels of every element type, for one instruction set.
pub(crate) struct KernelSet {
    pub level: Level,
    /// In the order of [`DType::ALL`]. They are made on first use, since `bf16`'s request AMX.
    pub kernels: [OnceLock<Arc<Kernels>>; 8],
}

impl KernelSet {
    pub fn new(level: Level) -> Self {
        Self { level, kernels: Default::default() }
    }

    pub fn get(&self, dtype: DType) -> &Arc<Kernels> {
        self.kernels[dtype as usize].get_or_init(|| Arc::new(Kernels::new(self.level, dtype)))
    }
}

impl Kernels {
    /// The kernels on the widest instruction set that `level` includes.
    pub fn new(level: Level, dtype: DType) -> Self {
        #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
        if let Some(simd) = level.as_avx512() {
            let kernels = Self::for_instruction_set::<_, 32>(simd, "AVX-512", 1 << 20, dtype);
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            if dtype == DType::Bf16 && amx::request_permission() {
                return kernels.with_matrix_unit::<amx::Amx>(simd);
            }
            return kernels;
        } else if let Some(simd) = level.as_avx2() {
            return Self::for_instruction_set::<_, 16>(simd, "AVX2", 512 << 10, dtype);
        } else if let Some(simd) = level.as_sse2() {
            return Self::for_instruction_set::<_, 8>(simd, "SSE2", 256 << 10, dtype);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(simd) = level.as_neon() {
            return Self::for_instruction_set::<_, 32>(simd, "NEON", 1 << 20, dtype);
        }
        std::cfg_select! {
            any(target_feature = "sse2", all(target_arch = "aarch64", target_feature = "neon")) => {
                unreachable!("the target's baseline is matched above")
            }
            _ => {
                fearless_simd::dispatch!(level, simd => Self::for_instruction_set::<_, 8>(simd, "portable", 256 << 10, dtype))
            }
        }
    }

    /// `REGISTERS` is the number of vector registers that tiles are sized for.
    fn for_instruction_set<S: Simd, const REGISTERS: usize>(
        simd: S,
        instruction_set: &'static str,
        cache_bytes: usize,
        dtype: DType,
    ) -> Self {
        let (mut micro_tiles, routines): (_, Box<dyn Routines>) = {
            macro_rules! of {
                ($real:ty, $components:literal, $registers:tt) => {
                    (
                        create_micro_kernels::<S, $real, $components, $registers>(simd),
                        Box::new(SimdRoutines(simd, PhantomData::<$real>)),
                    )
                };
            }
            // Integers multiply too slowly to gain from large tiles.
            match dtype {
                DType::F16 | DType::Bf16 | DType::F32 => of!(f32, 1, REGISTERS),
                DType::F64 => of!(f64, 1, REGISTERS),
                DType::C64 => of!(f32, 2, REGISTERS),
                DType::C128 => of!(f64, 2, REGISTERS),
                DType::I32 => of!(i32, 1, 8),
                DType::I64 => of!(i64, 1, 8),
            }
        };
        if const { avx512::is_present::<S>() }
            && dtype == DType::Bf16
            && avx512::has_fast_bf16_dot()
        {
            micro_tiles.extend(create_paired_kernels(simd));
        }
        let has_line_vectors = avx512::is_present::<S>();
        let lanes = size_of::<S::u8s>() / dtype.accumulator().bytes();
        let one = Scalar::one(dtype.accumulator());
        let ones = one.0[..dtype.accumulator().bytes()].repeat(lanes);
        Self {
            dtype,
            instruction_set,
            lanes,
            has_line_vectors,
            cache_bytes,
            weights: if has_line_vectors && !avx512::is_amd() { &XEON_WEIGHTS } else { &WEIGHTS },
            has_matrix_unit: false,
            micro_tiles,
            routines,
            one,
            ones,
        }
    }

    /// Moves pairs to a unit that the process may use.
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    pub fn with_matrix_unit<U: matrix::MatrixUnit>(mut self, simd: fearless_simd::Avx512) -> Self {
        self.micro_tiles.retain(|(shape, _)| !shape.paired);
        self.micro_tiles.extend(matrix::create_kernels::<_, U>(simd));
        Self { has_matrix_unit: true, ..self }
    }

    pub fn get_copy_target(&self) -> CopyTarget {
        CopyTarget {
            element_bytes: self.dtype.bytes(),
            has_line_vectors: self.has_line_vectors,
            weights: self.weights,
        }
    }

    /// Whether some kernels multiply two terms in each lane.
    pub fn has_pairs(&self) -> bool {
        self.micro_tiles.iter().any(|(shape, _)| shape.paired)
    }
}

/// The tile shapes, as rows × columns. Each one costs compile time, so there are few.
fn create_micro_kernels<S: Simd, T: Real, const COMPONENTS: usize, const REGISTERS: usize>(
    simd: S,
) -> Vec<(MicroKernelShape, Box<dyn Kernel>)> {
    let mut micro_tiles: Vec<(MicroKernelShape, Box<dyn Kernel>)> = Vec::new();
    macro_rules! add {
        ($condition:expr, $lanewise:literal, $($rows:literal x $columns:literal),*) => {
            if const { $condition } {$(
                let kernel = MicroKernel::<S, T, Fma, COMPONENTS, $rows, $columns, $lanewise>(simd, PhantomData);
                let shape = MicroKernelShape { rows: $rows, columns: $columns, lanewise: $lanewise, paired: false };
                micro_tiles.push((shape, Box::new(kernel)));
            )*}
        };
    }
    add!(true, false, 1 x 4, 4 x 1);
    add!(true, true, 1 x 4, 1 x 1);
    add!(REGISTERS == 8, false, 2 x 2);
    add!(REGISTERS == 8 && COMPONENTS == 1, false, 4 x 2);
    add!(REGISTERS > 8, false, 1 x 1);
    add!(REGISTERS > 8 && COMPONENTS == 1, false, 8 x 1, 2 x 4, 1 x 8);
    add!(REGISTERS > 8 && COMPONENTS == 1, true, 3 x 3);
    add!(REGISTERS > 8 && COMPONENTS == 2, true, 2 x 2);
    add!(REGISTERS == 16 && COMPONENTS == 1, false, 6 x 2, 5 x 2, 4 x 2, 3 x 3);
    add!(REGISTERS == 16 && COMPONENTS == 2, false, 3 x 2, 2 x 2);
    add!(REGISTERS == 32 && COMPONENTS == 1, false, 6 x 4, 8 x 3, 8 x 2, 4 x 4);
    add!(REGISTERS == 32 && COMPONENTS == 2, false, 3 x 4, 4 x 3, 4 x 2, 2 x 4);
    micro_tiles
}

/// The tile shapes for pairs of `bf16`.
fn create_paired_kernels<S: Simd>(simd: S) -> Vec<(MicroKernelShape, Box<dyn Kernel>)> {
    macro_rules! shapes {
        ($($rows:literal x $columns:literal),*) => {
            vec![$((
                MicroKernelShape { rows: $rows, columns: $columns, lanewise: false, paired: true },
                Box::new(Paired(
                    MicroKernel::<S, f32, Bf16x2Dot, 1, $rows, $columns, false>(simd, PhantomData),
                    MicroKernel::<S, f32, Bf16x2Fma, 1, $rows, $columns, false>(simd, PhantomData),
                )),
            )),*]
        };
    }
    shapes!(6 x 4, 8 x 3, 8 x 2, 4 x 4, 8 x 1, 2 x 4)
}
