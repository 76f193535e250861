//! Element types, and their run-time tags.

use std::convert::identity;
use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use num_complex::Complex;

use crate::error::Error;
use crate::fail;
use crate::rounding::round_f64_to_odd;

/// A complex number of two `f32`: NumPy's `complex64`, and [`DType::C64`].
pub type C32 = Complex<f32>;
/// A complex number of two `f64`: NumPy's `complex128`, and [`DType::C128`].
pub type C64 = Complex<f64>;

/// An element type, as a run-time value. Complex types are named by their total bits, as in NumPy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// A pair of `f32`.
    C64,
    /// A pair of `f64`.
    C128,
    /// A 32-bit integer that wraps.
    I32,
    /// A 64-bit integer that wraps.
    I64,
}

impl DType {
    /// Every element type.
    pub const ALL: [Self; 8] =
        [Self::F16, Self::Bf16, Self::F32, Self::F64, Self::C64, Self::C128, Self::I32, Self::I64];

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::C64 | Self::I64 => 8,
            Self::C128 => 16,
        }
    }

    /// The type in which products are accumulated.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            other => other,
        }
    }

    /// The type of an element's real component.
    pub const fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// Whether elements have an imaginary component.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// Whether elements are integers.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// The short name, such as `bf16`, which [`FromStr`] reads.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::C64 => "c64",
            Self::C128 => "c128",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match Self::ALL.into_iter().find(|dtype| dtype.name() == name) {
            Some(dtype) => Ok(dtype),
            None => {
                let names = Self::ALL.map(Self::name).join(", ");
                fail!(Notation, "unknown element type {name:?}: expected one of {names}")
            }
        }
    }
}

/// Evaluates an expression with a type alias bound to the [`Element`] that a [`DType`] names.
///
/// ```
/// # use einsmith_ir::{DType, with_element};
/// assert_eq!(with_element!(DType::C64, T => size_of::<T>()), 8);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $alias, $body, F16 $crate::half::f16,
            Bf16 $crate::half::bf16, F32 f32, F64 f64, C64 $crate::C32, C128 $crate::C64,
            I32 i32, I64 i64)
    };
    (@arms $dtype:expr, $alias:ident, $body:expr, $($tag:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$tag => {
                type $alias = $element;
                $body
            })*
        }
    };
}

mod sealed {
    pub trait Sealed {}
}

/// A type that a `Tensor` can hold.
pub trait Element:
    sealed::Sealed + bytemuck::Pod + num_traits::Num + fmt::Debug + fmt::Display + Send + Sync
{
    /// The run-time tag of this type.
    const DTYPE: DType;

    /// The type in which products are accumulated: `f32` for the 16-bit types, else `Self`.
    type Accumulator: Element;

    /// The type of the real component: `f32` or `f64` for the complex types, else `Self`.
    type Real: Element;

    /// Converts exactly to the accumulator type.
    fn widen(self) -> Self::Accumulator;

    /// Rounds from the accumulator type.
    fn narrow(accumulator: Self::Accumulator) -> Self;

    /// Converts to double precision. Only an `i64` past 2⁵³ is rounded.
    fn to_complex(self) -> C64;

    /// Converts from double precision as `as` does, in one rounding. Real types drop the imaginary component.
    fn from_complex(value: C64) -> Self;
}

macro_rules! element {
    ($type:ty, $tag:ident, $accumulator:ty, $real:ty, $widen:expr, $narrow:expr, $to:expr, $from:expr) => {
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$tag;
            type Accumulator = $accumulator;
            type Real = $real;

            #[inline]
            fn widen(self) -> $accumulator {
                $widen(self)
            }

            #[inline]
            fn narrow(accumulator: $accumulator) -> Self {
                $narrow(accumulator)
            }

            #[inline]
            fn to_complex(self) -> C64 {
                $to(self)
            }

            #[inline]
            fn from_complex(value: C64) -> Self {
                $from(value)
            }
        }
    };
    (half $type:ty, $tag:ident) => {
        element!(
            $type,
            $tag,
            f32,
            $type,
            <$type>::to_f32,
            <$type>::from_f32,
            |x: $type| C64::from(x.to_f64()),
            |z: C64| <$type>::from_f32(round_f64_to_odd(z.re) as f32)
        );
    };
    (real $type:ty, $tag:ident) => {
        element!($type, $tag, $type, |x| C64::from(x as f64), |z: C64| z.re as $type);
    };
    (complex $component:ty, $tag:ident) => {
        element!(
            Complex<$component>,
            $tag,
            $component,
            |z: Complex<$component>| C64::new(z.re.into(), z.im.into()),
            |z: C64| Complex::new(z.re as $component, z.im as $component)
        );
    };
    ($type:ty, $tag:ident, $real:ty, $to:expr, $from:expr) => {
        element!($type, $tag, $type, $real, identity, identity, $to, $from);
    };
}

element!(half f16, F16);
element!(half bf16, Bf16);
element!(real f32, F32);
element!(real f64, F64);
element!(real i32, I32);
element!(real i64, I64);
element!(complex f32, C64);
element!(complex f64, C128);

/// One value of a type that the context names, padded with zeros to the size of the largest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C, align(16))]
pub struct Scalar(pub [u8; 16]);

impl Scalar {
    /// Zero, in every type.
    pub const ZERO: Self = Self([0; 16]);

    /// Erases the type of `value`.
    pub fn new<T: Element>(value: T) -> Self {
        let mut scalar = Self::ZERO;
        scalar.0[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        scalar
    }

    /// A real value from its encoding in the low bytes of a word.
    pub fn from_bits(bits: u64) -> Self {
        Self::new(bits as i64)
    }

    /// The inverse of [`Self::from_bits`].
    pub fn to_bits(self) -> u64 {
        self.get::<i64>() as u64
    }

    /// One, in `dtype`.
    pub fn one(dtype: DType) -> Self {
        with_element!(dtype, T => Self::new(<T as num_traits::One>::one()))
    }

    /// The value, read as a `T`.
    pub fn get<T: Element>(self) -> T {
        bytemuck::pod_read_unaligned(&self.0[..size_of::<T>()])
    }
}
