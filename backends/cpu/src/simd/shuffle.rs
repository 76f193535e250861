//! Copies whose axes are too short for a transposition, such as interleaving. Each line of the
//! target is picked out of a few lines of the source, by permuting their bytes.

use std::iter::repeat_n;

use einsmith_core::backend::Address;
use fearless_simd::prelude::*;
use fearless_simd::{Simd, u8x64};
use smallvec::SmallVec;

use super::avx512::store_vector;
use super::copy_axes::{SOURCE, TARGET};
use super::vector::read;
use crate::memory::CACHE_LINE;
use crate::nest::{Dim, chunks, offsets};
use crate::weights::Weights;

/// The blocks that are shuffled together, so that each table entry is read once for all.
pub(super) const BLOCKS: usize = 4;

/// It bounds the tables.
const MAX_BLOCK_BYTES: usize = 8192;

/// A segment of this many bytes wastes little on a last line that overlaps the one before.
const LONG_SEGMENT_BYTES: usize = 4 * CACHE_LINE;

/// A part of a copy that is contiguous for at least a line on each side.
pub(super) struct Block {
    /// Its size along each axis of the copy.
    pub chunk_sizes: SmallVec<usize, 16>,
    element_bytes: usize,
}

impl Block {
    pub fn find(axes: &[Dim<2>], element_bytes: usize) -> Option<Self> {
        let mut chunk_sizes = SmallVec::from_iter(repeat_n(1, axes.len()));
        for operand_index in [SOURCE, TARGET] {
            let mut len = element_bytes;
            while len < LONG_SEGMENT_BYTES && !len.is_multiple_of(CACHE_LINE) {
                let Some(index) = find_contiguous_axis(axes, operand_index, len) else { break };
                let (extent, line_elements) =
                    (axes[index].extent, CACHE_LINE >> len.trailing_zeros());
                let chunk = if extent < 2 * line_elements { extent } else { line_elements };
                chunk_sizes[index] = chunk.max(chunk_sizes[index]);
                len *= chunk;
            }
            if len < CACHE_LINE {
                return None;
            }
        }
        let bytes = chunk_sizes.iter().product::<usize>() * element_bytes;
        (bytes <= MAX_BLOCK_BYTES).then_some(Self { chunk_sizes, element_bytes })
    }

    /// The axes along which the block is contiguous on one side, innermost first, and its bytes.
    fn find_segment(&self, axes: &[Dim<2>], operand_index: usize) -> (SmallVec<usize, 8>, usize) {
        let (mut segment, mut len) = (SmallVec::new(), self.element_bytes);
        while let Some(index) =
            find_contiguous_axis(axes, operand_index, len).filter(|&i| self.chunk_sizes[i] > 1)
        {
            segment.push(index);
            len *= self.chunk_sizes[index];
        }
        (segment, len)
    }

    /// Whether a target that is made of full lines is written in full lines.
    pub fn stores_lines(&self, axes: &[Dim<2>]) -> bool {
        let mut chunk_sizes = axes.iter().zip(&self.chunk_sizes);
        self.find_segment(axes, TARGET).1.is_multiple_of(CACHE_LINE)
            && chunk_sizes.all(|(axis, &chunk)| axis.extent.is_multiple_of(chunk))
    }

    pub fn cycles_per_byte(&self, axes: &[Dim<2>], weights: &Weights) -> f64 {
        let (segment, len) = self.find_segment(axes, TARGET);
        let (mut lanes, mut span, mut distant_lines) =
            ((CACHE_LINE / self.element_bytes) as f64, 1.0, 1.0);
        for index in segment {
            let count = lanes.min(self.chunk_sizes[index] as f64);
            lanes /= count;
            match axes[index].strides[SOURCE].unsigned_abs() {
                stride @ ..CACHE_LINE => span += stride as f64 * (count - 1.0),
                _ => distant_lines *= count,
            }
        }
        let straddling = if len.is_multiple_of(CACHE_LINE) { 1.0 } else { 1.3 };
        let sources = distant_lines * (span / CACHE_LINE as f64).ceil() * straddling;
        let (mut blocks, mut exact) = (1, 1.0);
        for (axis, &chunk) in axes.iter().zip(&self.chunk_sizes) {
            blocks *= axis.extent.div_ceil(chunk);
            exact *= axis.extent as f64 / chunk as f64;
        }
        let lines = (len.div_ceil(CACHE_LINE) * blocks.next_multiple_of(BLOCKS)) as f64;
        (weights.shuffled_line + sources * weights.shuffle) * lines / (len as f64 * exact)
    }
}

fn find_contiguous_axis(axes: &[Dim<2>], operand_index: usize, len: usize) -> Option<usize> {
    axes.iter().position(|axis| axis.strides[operand_index] == len as isize)
}

/// The tables that copy one block.
#[derive(Default)]
pub(super) struct Shuffle {
    /// The offset of each line of the target, and its number of sources.
    targets: Vec<(usize, usize)>,
    /// The offset of each source, and the index of its byte for each target byte, or `u8::MAX`.
    sources: Vec<(usize, [u8; CACHE_LINE])>,
}

impl Shuffle {
    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.targets[..]) + size_of_val(&self.sources[..])
    }

    pub fn new(block: &Block, axes: &[Dim<2>]) -> Self {
        let [(source_axes, source_len), (target_axes, target_len)] =
            [SOURCE, TARGET].map(|operand_index| block.find_segment(axes, operand_index));
        let others = (0..axes.len()).filter(|index| !target_axes.contains(index));
        let dims = target_axes.iter().copied().chain(others).map(|index| {
            let [source, target] = axes[index].strides;
            let within = if source_axes.contains(&index) { source } else { 0 };
            Dim { extent: block.chunk_sizes[index], strides: [source - within, within, target] }
        });
        let elements = offsets(&dims.collect::<Vec<_>>());

        let (bytes, mut shuffle) = (block.element_bytes, Self::default());
        for segment in elements.chunks(target_len / bytes) {
            for start in chunks(target_len, CACHE_LINE) {
                let line = &segment[start / bytes..][..CACHE_LINE / bytes];
                let first = shuffle.sources.len();
                for (lane, &[source_start, within, _]) in line.iter().enumerate() {
                    let window = (within / CACHE_LINE * CACHE_LINE).min(source_len - CACHE_LINE);
                    let indices =
                        shuffle.find_or_add_source(first, source_start.wrapping_add(window));
                    for byte in 0..bytes {
                        indices[lane * bytes + byte] = (within - window + byte) as u8;
                    }
                }
                let [.., target] = line[0];
                shuffle.targets.push((target, shuffle.sources.len() - first));
            }
        }
        shuffle
    }

    /// The indices of the source at `offset`, which is added unless it is known since `first`.
    fn find_or_add_source(&mut self, first: usize, offset: usize) -> &mut [u8; CACHE_LINE] {
        let existing = (first..self.sources.len()).find(|&index| self.sources[index].0 == offset);
        let index = existing.unwrap_or_else(|| {
            self.sources.push((offset, [u8::MAX; CACHE_LINE]));
            self.sources.len() - 1
        });
        &mut self.sources[index].1
    }

    /// Copies the blocks that start at `from` and `to`.
    ///
    /// # Safety
    /// The blocks are within their buffers. `non_temporal` is as for [`store_vector`].
    #[inline(always)]
    pub unsafe fn run<S: Simd>(
        &self,
        simd: S,
        from: [Address; BLOCKS],
        to: [Address; BLOCKS],
        non_temporal: bool,
    ) {
        let mut sources = self.sources.iter();
        for &(target, count) in &self.targets {
            let mut lines = [u8x64::splat(simd, 0); BLOCKS];
            for &(source, indices) in sources.by_ref().take(count) {
                let indices = u8x64::load_array(simd, indices);
                let is_selected = indices.simd_lt(CACHE_LINE as u8);
                for (line, from) in lines.iter_mut().zip(from) {
                    // SAFETY: each source is within one of the block's segments.
                    let bytes = u8x64::load_array(simd, unsafe { read(from.wrapping_add(source)) });
                    *line = is_selected.select(bytes.swizzle_dyn(indices), *line);
                }
            }
            for (line, to) in lines.into_iter().zip(to) {
                // SAFETY: so is each target.
                unsafe { store_vector(to.wrapping_add(target), line, non_temporal) };
            }
        }
    }
}
