//! Rounding to odd, which makes a conversion through an intermediate type round only once.

/// The low fraction bits of an `f64` that [`round_f64_to_odd`] discards. The 13 significant bits
/// that remain are two more than `f16` has, and `f32` holds them wherever `bf16` does not give zero.
pub const F64_STICKY_MASK: u64 = (1 << 40) - 1;

/// The low bits that [`round_i64_to_odd`] discards from an integer that `f64` cannot hold.
pub const I64_STICKY_MASK: u64 = (1 << 12) - 1;

/// Clears `mask` in `bits`, and sets the next bit if that changed the value. A later rounding to
/// two or more bits fewer then equals a single rounding (Boldo and Melquiond, 2008).
#[inline(always)]
pub(crate) fn round_to_odd(bits: u64, mask: u64) -> u64 {
    (bits | ((bits & mask) + mask)) & !mask
}

/// A value that reaches `f16` or `bf16` through `f32` as `value` would in one rounding.
#[inline(always)]
pub fn round_f64_to_odd(value: f64) -> f64 {
    f64::from_bits(round_to_odd(value.to_bits(), F64_STICKY_MASK))
}

/// A value that reaches a narrower float through `f64` as `value` would in one rounding.
#[inline(always)]
pub fn round_i64_to_odd(value: i64) -> i64 {
    let is_exact = value.unsigned_abs() >> f64::MANTISSA_DIGITS == 0;
    if is_exact { value } else { round_to_odd(value as u64, I64_STICKY_MASK) as i64 }
}
