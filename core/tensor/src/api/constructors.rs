//! Tensors whose elements are computed from their positions, on the device.

use std::f64::consts::FRAC_1_SQRT_2;

use einsmith_ir::contraction::MAX_ALIGNMENT;
use einsmith_ir::graph::Function;
use einsmith_ir::layout::Layout;
use einsmith_ir::scalar::{Binary, mix_bits};
use einsmith_ir::{C32, C64, DType, Element, Result, fail};

use super::expr::Expr;
use super::tensor::Tensor;
use crate::runtime::device::Device;
use crate::runtime::postfix::Postfix;
use crate::runtime::view::View;

/// SplitMix64's step between states.
const GOLDEN_GAMMA: i64 = 0x9e37_79b9_7f4a_7c15_u64 as i64;

/// An iota over a layout, with no allocation.
struct Iota(View);

impl Iota {
    fn new(device: &Device, layout: Layout) -> Self {
        Self(View::without_memory(device, DType::I64, layout))
    }

    /// The offset of each element from element zero.
    fn offsets(&self) -> Expr<'_, i64> {
        Expr::new(Postfix::from_offsets(&self.0))
    }

    /// The top `bits` of random word `word_index`, out of `word_count` for each element.
    fn generate_bits(
        &self,
        seed: u64,
        [word_index, word_count]: [i64; 2],
        bits: i32,
    ) -> Expr<'_, i64> {
        let first = (mix_bits(seed) as i64).wrapping_add(GOLDEN_GAMMA.wrapping_mul(word_index + 1));
        let states = self.offsets() * GOLDEN_GAMMA.wrapping_mul(word_count) + first;
        states.apply_with(Function::Binary(Binary::RandomBits), bits.into())
    }

    /// The same as multiples of `2^-bits` in [0, 1).
    fn generate_fractions<T: Element>(
        &self,
        seed: u64,
        word_index: [i64; 2],
        bits: i32,
    ) -> Expr<'_, T> {
        self.generate_bits(seed, word_index, bits).cast() * 0.5f64.powi(bits)
    }

    /// Complex numbers whose components are independent and normal, each with variance 1.
    fn generate_normal_pairs<C: Element>(&self, seed: u64) -> Expr<'_, C> {
        let word_count = if C::DTYPE == DType::C128 { 2 } else { 1 };
        let word = |word_index| self.generate_bits(seed, [word_index, word_count], 63);
        let second = if word_count == 2 { word(1) } else { Expr::from(0) };
        word(0).apply_with(Function::Normal, second)
    }
}

/// The bits of precision of a floating-point type.
fn get_significant_bits(dtype: DType) -> Result<i32> {
    Ok(match dtype.real() {
        DType::Bf16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        DType::F64 => 53,
        _ => fail!(Type, "random tensors are of floating-point types, not {dtype}"),
    })
}

impl Device {
    /// The identity matrix with `n` rows.
    pub fn eye<T: Element>(&self, n: usize) -> Result<Tensor<T>> {
        let eye = self.zeros([n, n])?;
        Expr::<T>::from(1).postfix.into_argument().write_to(&eye.diagonal(0, 1)?.view, None)?;
        Ok(eye)
    }

    /// The numbers from 0 to `n - 1`.
    pub fn arange<T: Element>(&self, n: usize) -> Result<Tensor<T>> {
        Iota::new(self, Layout::row_major(&[n])?).offsets().cast().eval()
    }

    /// Random numbers that are uniform in [0, 1), as is each component of a complex one.
    ///
    /// A seed gives the same bits on every device. They are not fit for cryptography.
    pub fn uniform<T: Element>(&self, shape: impl AsRef<[usize]>, seed: u64) -> Result<Tensor<T>> {
        let iota = Iota::new(self, Layout::row_major(shape.as_ref())?);
        let bits = get_significant_bits(T::DTYPE)?;
        let generate_component =
            |word_index| iota.generate_fractions::<T::Real>(seed, word_index, bits);
        match T::DTYPE.is_complex() {
            true => generate_component([0, 2])
                .apply_with(Function::Complex, generate_component([1, 2]))
                .eval(),
            false => generate_component([0, 1]).cast().eval(),
        }
    }

    /// Random numbers from the normal distribution with mean 0 and variance 1.
    ///
    /// A seed gives the same on every device, up to rounding. They are not fit for cryptography.
    pub fn normal<T: Element>(&self, shape: impl AsRef<[usize]>, seed: u64) -> Result<Tensor<T>> {
        let layout = Layout::row_major(shape.as_ref())?;
        get_significant_bits(T::DTYPE)?;
        let view = match T::DTYPE {
            DType::F32 => self.generate_normal_components::<C32>(layout, seed)?,
            DType::F64 => self.generate_normal_components::<C64>(layout, seed)?,
            DType::C64 | DType::C128 => {
                (Iota::new(self, layout).generate_normal_pairs::<T>(seed) * FRAC_1_SQRT_2)
                    .eval()?
                    .view
            }
            // No complex type has 16-bit components, so only the real one of each pair is used.
            _ => {
                Iota::new(self, layout).generate_normal_pairs::<C32>(seed).cast::<T>().eval()?.view
            }
        };
        Ok(Tensor::new(view))
    }

    /// Real numbers, generated in pairs as the components of a `C`, which halves the transform's
    /// cost.
    fn generate_normal_components<C: Element>(&self, layout: Layout, seed: u64) -> Result<View> {
        // A kernel uses full vectors only if the extent has no remainder.
        let pairs =
            layout.element_count().div_ceil(2).next_multiple_of(MAX_ALIGNMENT / size_of::<C>());
        let iota = Iota::new(self, Layout::row_major(&[pairs])?);
        let pairs = iota.generate_normal_pairs::<C>(seed).eval()?;
        Ok(View { dtype: C::DTYPE.real(), layout, ..pairs.view })
    }
}
