//! Arithmetic between a tile and a broadcast vector, without materialising the broadcast. The
//! vector has one value for each row, or one for each column.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use einsmith_core::DType;
use einsmith_core::backend::Address;
use einsmith_ir::scalar::{Binary, ScalarNode, ScalarOp};
use fearless_simd::prelude::*;
use fearless_simd::{Level, Simd, dispatch, f32x16, f64x8};

/// Computes `[rows, columns]` values at the target address, from a tile and a broadcast vector.
///
/// # Safety
/// The sources are initialised, and the caller has exclusive access to the target, which overlaps
/// neither.
pub(super) type BroadcastKernel = unsafe fn(Level, Address, [Address; 2], [usize; 2]);

/// For shorter rows, a materialised broadcast is faster. One by column is reused by many tiles.
pub(super) fn get_min_row_length(is_by_row: bool) -> usize {
    if is_by_row { 16 } else { 128 }
}

#[inline(always)]
fn map_rows<S: Simd, V: SimdBase<S, Element = T>, T: Copy, const BY_ROW: bool>(
    simd: S,
    to: &mut [T],
    values: &[T],
    broadcast_vector: &[T],
    columns: usize,
    vector_function: impl Fn(V, V) -> V,
    scalar_function: impl Fn(T, T) -> T,
) {
    let rows = to.chunks_exact_mut(columns).zip(values.chunks_exact(columns));
    for (index, (to, row)) in rows.enumerate() {
        // If `BY_ROW`, this is not read, and only gives both cases the same loops.
        let column_values = if BY_ROW { row } else { &broadcast_vector[..columns] };
        let row_value = broadcast_vector[if BY_ROW { index } else { 0 }];
        let Some(last) = columns.checked_sub(V::LEN) else {
            for ((to, &value), &broadcast_value) in to.iter_mut().zip(row).zip(column_values) {
                *to = scalar_function(value, if BY_ROW { row_value } else { broadcast_value });
            }
            continue;
        };
        // The vectors at both ends overlap the others, so that those are stored aligned.
        let first = to.as_ptr().addr().wrapping_neg() / size_of::<T>() % V::LEN;
        for Range { start, end } in [0..V::LEN, first..columns, last..columns] {
            let [values, column_values] =
                [row, column_values].map(|line| line[start..end].chunks_exact(V::LEN));
            for ((to, values), column_values) in
                to[start..end].chunks_exact_mut(V::LEN).zip(values).zip(column_values)
            {
                let broadcast_value = if BY_ROW {
                    V::splat(simd, row_value)
                } else {
                    V::from_slice(simd, column_values)
                };
                vector_function(V::from_slice(simd, values), broadcast_value).store_slice(to);
            }
        }
    }
}

/// Returns the kernels of `node` for a broadcast vector as its first and as its second argument.
pub(super) fn select_kernels(node: &ScalarNode, is_by_row: bool) -> Option<[BroadcastKernel; 2]> {
    if is_by_row { instantiate_kernels::<true>(node) } else { instantiate_kernels::<false>(node) }
}

fn instantiate_kernels<const BY_ROW: bool>(node: &ScalarNode) -> Option<[BroadcastKernel; 2]> {
    macro_rules! kernel {
        ($type:ty, $vector:ident, $function:expr) => {
            |level, target, [values, broadcast_vector]: [Address; 2], [rows, columns]: [usize; 2]| {
                // SAFETY: the caller guarantees that the addresses are valid.
                let (to, values, broadcast_vector) = unsafe {
                    let read = |address, len| from_raw_parts(address as *const $type, len);
                    let len = rows * columns;
                    (from_raw_parts_mut(target as *mut $type, len), read(values, len), read(broadcast_vector, if BY_ROW { rows } else { columns }))
                };
                dispatch!(level, simd => map_rows::<_, $vector<_>, _, BY_ROW>(
                    simd, to, values, broadcast_vector, columns, #[inline(always)] $function, $function
                ))
            }
        };
        (|$value:ident, $broadcast_value:ident| $body:expr) => {{
            let kernel: BroadcastKernel = match node.dtype {
                DType::F32 => kernel!(f32, f32x16, |$value, $broadcast_value| $body),
                DType::F64 => kernel!(f64, f64x8, |$value, $broadcast_value| $body),
                _ => return None,
            };
            kernel
        }};
    }
    Some(match node.op {
        ScalarOp::Binary(Binary::Add) => [kernel!(|x, y| x + y); 2],
        ScalarOp::Binary(Binary::Multiply) => [kernel!(|x, y| x * y); 2],
        ScalarOp::Binary(Binary::Subtract) => [kernel!(|x, y| y - x), kernel!(|x, y| x - y)],
        ScalarOp::Binary(Binary::Divide) => [kernel!(|x, y| y / x), kernel!(|x, y| x / y)],
        _ => return None,
    })
}
