//! Arithmetic on vectors of real numbers, or of complex ones with interleaved components.

use einsmith_core::backend::Address;
use fearless_simd::prelude::*;
use fearless_simd::{Simd, SimdElement};

/// A type that the hardware multiplies. Integers wrap.
pub(crate) trait Real: SimdElement + From<i8> + Send + Sync + 'static {
    type Vector<S: Simd>: SimdBase<S, Element = Self, ByteVector = S::u8s>;

    /// The number that changes no other when it is added: negative zero, for floats.
    const NEUTRAL: Self;

    /// `x × y + accumulator`.
    #[inline(always)]
    fn mul_add<S: Simd>(
        x: Self::Vector<S>,
        y: Self::Vector<S>,
        accumulator: Self::Vector<S>,
    ) -> Self::Vector<S> {
        x * y + accumulator
    }
}

macro_rules! real {
    ($type:ty, $vector:ident, $neutral:literal $(, $fused:ident)?) => {
        impl Real for $type {
            type Vector<S: Simd> = S::$vector;
            const NEUTRAL: Self = $neutral;
            $(
                #[inline(always)]
                fn mul_add<S: Simd>(x: S::$vector, y: S::$vector, accumulator: S::$vector) -> S::$vector {
                    x.$fused(y, accumulator)
                }
            )?
        }
    };
}

real!(f32, f32s, -0.0, mul_add);
real!(f64, f64s, -0.0, mul_add);
real!(i32, i32s, 0);
real!(i64, i64s, 0);

/// Operations on the widest vectors of `T` that `S` has.
#[derive(Clone, Copy)]
pub(crate) struct Vectors<S: Simd, T: Real> {
    pub simd: S,
    element: std::marker::PhantomData<T>,
}

/// `0, 1, 2, ..`, for any vector's bytes.
const BYTE_INDICES: [u8; 64] = {
    let mut indices = [0; 64];
    let mut byte = 0;
    while byte < 64 {
        indices[byte] = byte as u8;
        byte += 1;
    }
    indices
};

impl<S: Simd, T: Real> Vectors<S, T> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { simd, element: std::marker::PhantomData }
    }

    #[inline(always)]
    pub fn splat(self, value: T) -> T::Vector<S> {
        T::Vector::splat(self.simd, value)
    }

    /// The vector of `even, odd, even, ..`.
    #[inline(always)]
    pub fn alternate(self, even: T, odd: T) -> T::Vector<S> {
        self.splat(even).zip_low(self.splat(odd))
    }

    /// # Safety
    /// A vector's bytes at `address` can be read.
    #[inline(always)]
    pub unsafe fn load(self, address: Address) -> T::Vector<S> {
        // SAFETY: the caller guarantees that the bytes are valid, and an array of numbers has no
        // invalid value.
        T::Vector::load_array(self.simd, unsafe { read(address) })
    }

    /// # Safety
    /// A vector's bytes at `address` can be written.
    #[inline(always)]
    pub unsafe fn store(self, address: Address, vector: T::Vector<S>) {
        // SAFETY: the caller guarantees that the bytes are valid.
        unsafe { write(address, vector.to_array()) }
    }

    /// The first `bytes` bytes of `head`, and the rest of `tail`.
    #[inline(always)]
    pub fn splice(self, head: T::Vector<S>, bytes: u8, tail: T::Vector<S>) -> T::Vector<S> {
        let in_head = self.byte_indices().simd_lt(bytes);
        Bytes::from_bytes(in_head.select(head.to_bytes(), tail.to_bytes()))
    }

    /// Exchanges the real and imaginary components.
    #[inline(always)]
    pub fn swap_components(self, vector: T::Vector<S>) -> T::Vector<S> {
        vector.swizzle_dyn_within_blocks((self.byte_indices() & 15) ^ size_of::<T>() as u8)
    }

    /// Broadcasts the real (0) or the imaginary (1) component of each number to both of its lanes.
    #[inline(always)]
    pub fn broadcast_component(self, vector: T::Vector<S>, component: usize) -> T::Vector<S> {
        let real = self.byte_indices() & (15 - size_of::<T>() as u8);
        vector.swizzle_dyn_within_blocks(real | (component * size_of::<T>()) as u8)
    }

    /// The sum of the numbers in `vector`, in every lane.
    #[inline(always)]
    pub fn reduce_lanes<const COMPONENTS: usize>(self, vector: T::Vector<S>) -> T::Vector<S> {
        if COMPONENTS == 1 {
            return self.splat(vector.reduce_sum());
        }
        let (real, imaginary) = vector.deinterleave(self.splat(T::NEUTRAL));
        self.alternate(real.reduce_sum(), imaginary.reduce_sum())
    }

    /// Multiplies by the real or complex number at the start of `factor`.
    #[inline(always)]
    pub fn scale<const COMPONENTS: usize>(
        self,
        vector: T::Vector<S>,
        factor: [T; COMPONENTS],
    ) -> T::Vector<S> {
        let scaled = vector * factor[0];
        // A real factor scales each component separately, so that an infinite one does not make the
        // other NaN.
        match factor.get(1).filter(|&&imaginary| imaginary != T::default()) {
            None => scaled,
            Some(&imaginary) => {
                let rotated =
                    self.swap_components(vector) * self.alternate(T::from(-1), T::from(1));
                T::mul_add(rotated, self.splat(imaginary), scaled)
            }
        }
    }

    #[inline(always)]
    fn byte_indices(self) -> S::u8s {
        S::u8s::from_slice(self.simd, &BYTE_INDICES[..S::u8s::LEN])
    }
}

/// # Safety
/// `address` holds a `T`, which need not be aligned.
#[inline(always)]
pub(crate) unsafe fn read<T>(address: Address) -> T {
    // SAFETY: the caller guarantees that the address is valid.
    unsafe { (address as *const T).read_unaligned() }
}

/// # Safety
/// A `T` can be written at `address`, which need not be aligned.
#[inline(always)]
pub(crate) unsafe fn write<T>(address: Address, value: T) {
    // SAFETY: the caller guarantees that the address is valid.
    unsafe { (address as *mut T).write_unaligned(value) }
}
