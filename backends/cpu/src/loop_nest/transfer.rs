//! Copies of a block between memory and a register.
//!
//! Every unsafe function here has these preconditions: the block is within both buffers, which are
//! aligned and distinct; the source is initialised; and the caller has exclusive access to the
//! target.

use std::mem::MaybeUninit;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use einsmith_core::backend::Address;
use fearless_simd::prelude::*;
use fearless_simd::{Level, Simd, dispatch, u16x8, u32x4, u64x2};

use super::tile::{Block, Segment};
use crate::nest::chunks;
use crate::simd::transpose::transpose;

/// Calls `$function::<T>` with an integer type `T` of this many bytes.
macro_rules! with_bits {
    ($bytes:expr, $function:ident($($argument:expr),*)) => {
        match $bytes {
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

/// The extent of the square blocks that are transposed in vectors of at least 16 bytes.
const fn get_transpose_extent(bytes: usize) -> usize {
    if bytes == 2 { 8 } else { 4 }
}

impl Block {
    /// Whether it is column-major in memory, and large enough to be transposed in vectors.
    fn is_transposed(&self, bytes: usize) -> bool {
        let Self { rows, columns, .. } = self;
        rows.stride == 1
            && columns.stride.unsigned_abs() > 1
            && rows.len.min(columns.len) >= get_transpose_extent(bytes)
    }

    /// The starts of its columns in `memory`, and of its rows in the `register`.
    fn list_lines(&self, bytes: usize, memory: Address, register: Address) -> [Lines; 2] {
        let Self { offset, rows, columns, pitch } = *self;
        let start = memory.wrapping_add_signed(offset * bytes as isize);
        let origin = register + (rows.index * pitch + columns.index) * bytes;
        [
            Lines { start, stride: (columns.stride * bytes as isize) as usize, count: columns.len },
            Lines { start: origin, stride: pitch * bytes, count: rows.len },
        ]
    }

    pub unsafe fn load(&self, level: Level, bytes: usize, memory: Address, register: Address) {
        unsafe fn load<T: Copy>(level: Level, block: &Block, memory: Address, register: Address) {
            let Segment { len, stride, .. } = block.columns;
            // SAFETY: the caller guarantees that the block is valid.
            unsafe {
                let rows = block.list_row_starts().map(|(offset, index)| {
                    ((memory as *const T).offset(offset), (register as *mut T).add(index))
                });
                match stride {
                    0 => dispatch!(level, _ => for (from, to) in rows { splat(*from, to, len) }),
                    // This is the stride of one component of complex elements.
                    2 if len >= CHUNK => {
                        dispatch!(level, _ => for (from, to) in rows { deinterleave(from, to, len) })
                    }
                    _ => rows.for_each(|(from, to)| copy((from, stride), (to, 1), len)),
                }
            }
        }
        // SAFETY: the caller's precondition is the same.
        unsafe {
            if self.is_transposed(bytes) {
                let [from, to] = self.list_lines(bytes, memory, register);
                return transpose_lines(level, bytes, from, to);
            }
            with_bits!(bytes, load(level, self, memory, register))
        }
    }

    pub unsafe fn store(&self, level: Level, bytes: usize, register: Address, memory: Address) {
        unsafe fn store<T: Copy>(block: &Block, register: Address, memory: Address) {
            for (offset, index) in block.list_row_starts() {
                // SAFETY: the caller guarantees that the block is valid.
                unsafe {
                    let (from, to) =
                        ((register as *const T).add(index), (memory as *mut T).offset(offset));
                    copy((from, 1), (to, block.columns.stride), block.columns.len);
                }
            }
        }
        // SAFETY: the caller's precondition is the same.
        unsafe {
            if self.is_transposed(bytes) {
                let [to, from] = self.list_lines(bytes, memory, register);
                return transpose_lines(level, bytes, from, to);
            }
            with_bits!(bytes, store(self, register, memory))
        }
    }

    /// Stores complex numbers from one register for each component, which has `bytes` bytes.
    pub unsafe fn store_complex(
        &self,
        level: Level,
        bytes: usize,
        components: [Address; 2],
        memory: Address,
    ) {
        #[inline(always)]
        fn interleave<T: Copy>(to: &mut [MaybeUninit<[T; 2]>], re: &[T], im: &[T]) {
            for ((to, &re), &im) in to.iter_mut().zip(re).zip(im) {
                to.write([re, im]);
            }
        }
        unsafe fn store<T: Copy>(
            level: Level,
            block: &Block,
            components: [Address; 2],
            memory: Address,
        ) {
            let Segment { len, stride, .. } = block.columns;
            for (offset, index) in block.list_row_starts() {
                // SAFETY: the caller guarantees that the block is valid.
                unsafe {
                    let [re, im] = components
                        .map(|address| from_raw_parts((address as *const T).add(index), len));
                    let to = (memory as *mut [T; 2]).offset(offset);
                    match stride {
                        1 => {
                            dispatch!(level, _ => interleave(from_raw_parts_mut(to.cast(), len), re, im))
                        }
                        _ => (0..len)
                            .for_each(|i| to.offset(i as isize * stride).write([re[i], im[i]])),
                    }
                }
            }
        }
        // SAFETY: the caller's precondition is the same.
        unsafe { with_bits!(bytes, store(level, self, components, memory)) }
    }

    /// Loads each element at an additional offset of `table.offsets × table.component_count`.
    ///
    /// There is an offset for each of the register's rows, or else for each of its values.
    pub unsafe fn gather(&self, bytes: usize, table: GatherSource, register: Address) {
        unsafe fn read<T: Copy>(block: &Block, table: GatherSource, register: Address) {
            let GatherSource { memory, component_count, offsets, is_by_row } = table;
            let (Segment { len, stride, .. }, offsets) = (block.columns, offsets as *const i64);
            for ((offset, index), row) in block.list_row_starts().zip(block.rows.index..) {
                // SAFETY: the caller guarantees that the block is in bounds at these offsets.
                unsafe {
                    let to = (register as *mut T).add(index);
                    let from = |position: usize| {
                        (memory as *const T).wrapping_offset(
                            offset + *offsets.add(position) as isize * component_count,
                        )
                    };
                    match (is_by_row, stride) {
                        (true, _) => copy((from(row), stride), (to, 1), len),
                        (_, 0) => (0..len).for_each(|i| *to.add(i) = *from(index + i)),
                        _ => (0..len).for_each(|i| {
                            *to.add(i) = *from(index + i).wrapping_offset(i as isize * stride)
                        }),
                    }
                }
            }
        }
        // SAFETY: the caller's precondition is the same.
        unsafe { with_bits!(bytes, read(self, table, register)) }
    }
}

/// The table and the offsets of [`Block::gather`].
#[derive(Clone, Copy)]
pub(super) struct GatherSource {
    pub memory: Address,
    pub component_count: isize,
    pub offsets: Address,
    pub is_by_row: bool,
}

/// The source and the target are each a pointer and its stride.
#[inline(always)]
unsafe fn copy<T: Copy>(
    (from, source_stride): (*const T, isize),
    (to, stride): (*mut T, isize),
    len: usize,
) {
    // SAFETY: the caller guarantees access to both ranges.
    unsafe {
        match source_stride == 1 && stride == 1 && len > 1 {
            true => to.copy_from_nonoverlapping(from, len),
            false => (0..len as isize)
                .for_each(|i| *to.offset(i * stride) = *from.offset(i * source_stride)),
        }
    }
}

/// The number of elements in one store, for segments of at least this length.
const CHUNK: usize = 16;

#[inline(always)]
unsafe fn splat<T: Copy>(value: T, to: *mut T, len: usize) {
    // SAFETY: the caller guarantees access to `len` elements, and each chunk is among them.
    unsafe {
        if len < CHUNK {
            return (0..len).for_each(|i| to.add(i).write(value));
        }
        for start in chunks(len, CHUNK) {
            to.add(start).cast::<[T; CHUNK]>().write([value; CHUNK]);
        }
    }
}

#[inline(always)]
unsafe fn deinterleave<T: Copy>(from: *const T, to: *mut T, len: usize) {
    for i in 0..len {
        // SAFETY: the caller guarantees access to these elements.
        unsafe { *to.add(i) = *from.add(2 * i) };
    }
}

/// The dense rows of a matrix. The stride is in bytes, and wraps.
#[derive(Clone, Copy)]
struct Lines {
    start: Address,
    stride: usize,
    count: usize,
}

/// Writes the transpose of `from` to `to`. Each has at least [`get_transpose_extent`] lines.
unsafe fn transpose_lines(level: Level, bytes: usize, from: Lines, to: Lines) {
    #[inline(always)]
    unsafe fn transpose_lines<S: Simd, V: SimdBase<S>, const EXTENT: usize>(
        simd: S,
        from: Lines,
        to: Lines,
    ) {
        let bytes = size_of::<V::Element>();
        let [from_offsets, to_offsets] =
            [from, to].map(|lines| std::array::from_fn(|line| lines.stride.wrapping_mul(line)));
        for read in chunks(from.count, EXTENT) {
            for written in chunks(to.count, EXTENT) {
                let source =
                    from.start.wrapping_add(from.stride.wrapping_mul(read)) + written * bytes;
                let target = to.start.wrapping_add(to.stride.wrapping_mul(written)) + read * bytes;
                // SAFETY: the square block is within both matrices.
                unsafe {
                    transpose::<S, V, EXTENT>(simd, source, from_offsets, target, to_offsets, false)
                };
            }
        }
    }
    // SAFETY: the caller's precondition is the same.
    unsafe {
        match bytes {
            2 => {
                dispatch!(level, simd => transpose_lines::<_, u16x8<_>, { get_transpose_extent(2) }>(simd, from, to))
            }
            4 => {
                dispatch!(level, simd => transpose_lines::<_, u32x4<_>, { get_transpose_extent(4) }>(simd, from, to))
            }
            _ => {
                dispatch!(level, simd => transpose_lines::<_, u64x2<_>, { get_transpose_extent(8) }>(simd, from, to))
            }
        }
    }
}

/// Broadcasts a vector with one value for each row, or for each column, to a register of `[rows,
/// columns]`.
pub(super) unsafe fn broadcast_to_tile(
    level: Level,
    bytes: usize,
    broadcast_vector: Address,
    is_by_row: bool,
    [rows, columns]: [usize; 2],
    register: Address,
) {
    let segment = |len, is_strided: bool| Segment { index: 0, len, stride: is_strided.into() };
    let (rows, columns) = match !is_by_row && columns == 1 {
        true => (segment(1, false), segment(rows, false)),
        false => (segment(rows, is_by_row), segment(columns, !is_by_row)),
    };
    // SAFETY: the caller guarantees that the vector and the register are valid.
    unsafe {
        Block { offset: 0, rows, columns, pitch: columns.len }.load(
            level,
            bytes,
            broadcast_vector,
            register,
        )
    }
}

/// Sets `len` values of 4 or 8 `bytes` to the low bits of `bits`.
pub(super) unsafe fn fill(level: Level, register: Address, len: usize, bytes: usize, bits: u64) {
    // SAFETY: the caller guarantees that the register is valid.
    unsafe {
        match bytes {
            4 => dispatch!(level, _ => splat(bits as u32, register as _, len)),
            _ => dispatch!(level, _ => splat(bits, register as _, len)),
        }
    }
}

/// Writes the offsets of a block's elements, as integers of 4 or 8 `bytes`.
pub(super) unsafe fn write_iota(level: Level, block: &Block, bytes: usize, register: Address) {
    macro_rules!write_iota {
        ($type:ty) => {
            dispatch!(level, _ => for (offset, index) in block.list_row_starts() {
                let mut position = offset as $type;
                for i in index..index + block.columns.len {
                    // SAFETY: the caller guarantees that the register is valid.
                    unsafe { (register as *mut $type).add(i).write(position) };
                    position = position.wrapping_add(block.columns.stride as $type);
                }
            })
        };
    }
    if bytes == 4 { write_iota!(i32) } else { write_iota!(i64) }
}
