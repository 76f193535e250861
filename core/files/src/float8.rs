//! 8-bit floating-point formats, which are widened on load.
//!
//! The float8 crate has only E4M3 and E5M2, and one decoder covers all five.

/// The formats of the OCP's 8-bit and microscaling specifications, and the "FNUZ" variants, which
/// have no infinity and use the encoding of −0 for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float8 {
    E4M3,
    E5M2,
    E4M3Fnuz,
    E5M2Fnuz,
    /// An unsigned power of two.
    E8M0,
}

impl Float8 {
    pub fn decode(self, byte: u8) -> f64 {
        let (sign, magnitude) = (if byte < 0x80 { 1.0 } else { -1.0 }, byte & 0x7f);
        let (mantissa_bits, bias) = match (self, byte, magnitude) {
            (Self::E4M3, _, 0x7f)
            | (Self::E5M2, _, 0x7d..)
            | (Self::E4M3Fnuz | Self::E5M2Fnuz, 0x80, _)
            | (Self::E8M0, 0xff, _) => return f64::NAN,
            (Self::E5M2, _, 0x7c) => return sign * f64::INFINITY,
            (Self::E8M0, ..) => return 2f64.powi(i32::from(byte) - 127),
            (Self::E4M3, ..) => (3, 7),
            (Self::E5M2, ..) => (2, 15),
            (Self::E4M3Fnuz, ..) => (3, 8),
            (Self::E5M2Fnuz, ..) => (2, 16),
        };
        let (exponent, mantissa) = (magnitude >> mantissa_bits, magnitude % (1 << mantissa_bits));
        let significand = mantissa | u8::from(exponent > 0) << mantissa_bits;
        sign * f64::from(significand) * 2f64.powi(i32::from(exponent.max(1)) - bias - mantissa_bits)
    }
}
