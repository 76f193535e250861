//! Nests of loops, unrolled into tables of offsets.

use einsmith_core::backend::Address;

use crate::memory::CACHE_LINE;

/// A loop that strides through `N` buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dim<const N: usize> {
    pub extent: usize,
    /// In bytes.
    pub strides: [isize; N],
}

/// The memory that a nest of loops covers, in contiguous segments.
#[derive(Default)]
pub(crate) struct ContiguousSegments {
    starts: Vec<[usize; 1]>,
    bytes: usize,
}

impl ContiguousSegments {
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.starts[..])
    }

    /// The segments of `dims`, which are in ascending stride order, with `bytes` at each point.
    pub fn new(dims: impl IntoIterator<Item = Dim<1>>, mut bytes: usize) -> Self {
        let (mut start, mut outer_dims) = (0, Vec::new());
        for dim @ Dim { extent, strides: [stride] } in dims {
            if outer_dims.is_empty() && stride.unsigned_abs() < bytes + CACHE_LINE {
                bytes += stride.unsigned_abs() * (extent - 1);
                start += stride.min(0) * (extent as isize - 1);
            } else {
                outer_dims.push(dim);
            }
        }
        Self { starts: repeat(vec![[start as usize]], &outer_dims), bytes }
    }

    /// Appends the address of each cache line, for a nest that starts at `base`.
    pub fn append_line_addresses(&self, base: Address, lines: &mut Vec<Address>) {
        for start in self.starts.iter().map(|[start]| base.wrapping_add(*start)) {
            let line_indices = start / CACHE_LINE..(start + self.bytes).div_ceil(CACHE_LINE);
            lines.extend(line_indices.map(|line| line * CACHE_LINE));
        }
    }
}

/// The offsets at each point of `dims`, with the first one innermost. Negative offsets wrap.
pub(crate) fn offsets<const N: usize>(dims: &[Dim<N>]) -> Vec<[usize; N]> {
    repeat(vec![[0; N]], dims)
}

/// `table` repeated at each point of `dims`.
pub(crate) fn repeat<const N: usize>(table: Vec<[usize; N]>, dims: &[Dim<N>]) -> Vec<[usize; N]> {
    repeat_in_chunks(table, dims.iter().map(|&dim| (dim, 1)))
}

/// The starts of chunks that cover `len ≥ width` elements. The last may overlap the one before.
#[inline(always)]
pub(crate) fn chunks(len: usize, width: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(width)).map(move |chunk| (chunk * width).min(len - width))
}

/// As [`offsets`], for loops that advance by a chunk. A partial last chunk is shifted back to
/// overlap its predecessor.
pub(crate) fn list_chunk_offsets<const N: usize>(loops: &[(Dim<N>, usize)]) -> Vec<[usize; N]> {
    repeat_in_chunks(vec![[0; N]], loops.iter().copied())
}

fn repeat_in_chunks<const N: usize>(
    mut table: Vec<[usize; N]>,
    loops: impl Iterator<Item = (Dim<N>, usize)> + Clone,
) -> Vec<[usize; N]> {
    let points: usize = loops.clone().map(|(dim, chunk)| dim.extent.div_ceil(chunk)).product();
    table.reserve_exact(table.len() * (points - 1));
    for (Dim { extent, strides }, chunk) in loops {
        let len = table.len();
        for start in (chunk..extent).step_by(chunk).map(|start| start.min(extent - chunk)) {
            let offset = strides.map(|stride| stride * start as isize);
            for earlier in 0..len {
                let at = table[earlier];
                table.push(std::array::from_fn(|i| at[i].wrapping_add_signed(offset[i])));
            }
        }
    }
    table
}
