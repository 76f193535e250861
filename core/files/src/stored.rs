//! The element types that files hold, and NumPy's rules for mixing them.

use einsmith_core::DType;

use crate::float8::Float8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredType {
    Bool,
    I8,
    I16,
    U8,
    U16,
    U32,
    U64,
    Float8(Float8),
    /// A type that tensors have too.
    Native(DType),
}

impl StoredType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 | Self::Float8(_) => 1,
            Self::I16 | Self::U16 => 2,
            Self::U32 => 4,
            Self::U64 => 8,
            Self::Native(dtype) => dtype.bytes(),
        }
    }

    fn is_complex(self) -> bool {
        matches!(self, Self::Native(dtype) if dtype.is_complex())
    }

    fn is_integer(self) -> bool {
        match self {
            Self::Float8(_) => false,
            Self::Native(dtype) => dtype.is_integer(),
            _ => true,
        }
    }

    /// The size of one real component: the unit that a byte order applies to.
    pub fn component_bytes(self) -> usize {
        self.bytes() / if self.is_complex() { 2 } else { 1 }
    }
}

/// The common type of `types`, as [`common_dtype`](crate::common_dtype) defines it.
pub fn promote_types(types: &[StoredType]) -> DType {
    use StoredType::{I8, I16, Native, U32, U64};
    let has_any =
        |candidates: &[StoredType]| types.iter().any(|stored| candidates.contains(stored));
    let has_signed = has_any(&[I8, I16, Native(DType::I32), Native(DType::I64)]);
    if types.iter().all(|stored| stored.is_integer()) && !(has_any(&[U64]) && has_signed) {
        return if has_any(&[U32, U64, Native(DType::I64)]) { DType::I64 } else { DType::I32 };
    }
    let get_required_bytes = |stored: &StoredType| match stored {
        // Its range is that of f32.
        StoredType::Float8(Float8::E8M0) => 4,
        // A float represents every integer of half its size.
        _ if stored.is_integer() => 2 * stored.component_bytes(),
        _ => stored.component_bytes(),
    };
    let bytes = types.iter().map(get_required_bytes).max().unwrap_or(0);
    let has_16_bit_floats = [DType::F16, DType::Bf16].map(|half| has_any(&[Native(half)]));
    match (types.iter().any(|stored| stored.is_complex()), bytes, has_16_bit_floats) {
        (true, ..=4, _) => DType::C64,
        (true, ..) => DType::C128,
        (false, ..=2, [true, false]) => DType::F16,
        (false, ..=2, [false, true]) => DType::Bf16,
        (false, ..=4, _) => DType::F32,
        (false, ..) => DType::F64,
    }
}

#[cfg(test)]
mod tests {
    use DType::{Bf16, C64, C128, F16, F32, F64, I32, I64};
    use StoredType::{Bool, I8, I16, Native, U8, U16, U32, U64};

    use super::*;

    #[test]
    fn promotion_follows_numpy() {
        for (left, right, common) in [
            (Bool, U8, I32),
            (U16, I8, I32),
            (U32, Native(I32), I64),
            (U64, U8, I64),
            (U64, I8, F64),
            (Native(I32), Native(I64), I64),
            (U8, Native(F16), F16),
            (Bool, Native(Bf16), Bf16),
            (I16, Native(F16), F32),
            (U16, Native(F32), F32),
            (Native(I32), Native(F32), F64),
            (Native(I64), Native(F16), F64),
            (Native(F16), Native(Bf16), F32),
            (StoredType::Float8(Float8::E4M3), StoredType::Float8(Float8::E5M2), F32),
            (StoredType::Float8(Float8::E4M3), Native(Bf16), Bf16),
            (StoredType::Float8(Float8::E8M0), Native(F16), F32),
            (Native(F16), Native(C64), C64),
            (I16, Native(C64), C64),
            (Native(I32), Native(C64), C128),
            (Native(F64), Native(C64), C128),
        ] {
            assert_eq!(
                [promote_types(&[left, right]), promote_types(&[right, left])],
                [common; 2],
                "{left:?}"
            );
        }
    }
}
