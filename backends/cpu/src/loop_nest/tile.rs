//! Two-dimensional tiles, whose rows and columns are each a range of a loop nest.

use std::ops::Range;

use einsmith_ir::loop_nest::Loop;

/// A range of the flattened indices of a loop nest.
#[derive(Clone)]
pub(super) struct IndexRange<'a> {
    pub loops: &'a [Loop],
    pub range: Range<usize>,
}

/// Indices whose offsets have a constant stride.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    /// The position of the first index within its range.
    pub index: usize,
    pub len: usize,
    /// The stride in memory, in elements.
    pub stride: isize,
}

/// An index range, split at each carry of the innermost loop. It yields each segment with its
/// offset.
struct Segments<'a> {
    operand: usize,
    /// The innermost loop's extent and stride, and the other loops.
    extent: usize,
    stride: isize,
    outer: &'a [Loop],
    /// The remaining indices, relative to the start of the range.
    remaining: Range<usize>,
    /// The next point's index along the innermost loop, and along all the others.
    inner_index: usize,
    row: usize,
    /// The offset of the previous row, and the row at which the second loop next carries.
    offset: isize,
    carry_row: usize,
}

impl IndexRange<'_> {
    #[inline(always)]
    fn list_segments(&self, operand: usize) -> Segments<'_> {
        let (extent, stride, outer) = match self.loops {
            [inner, outer @ ..] => (inner.extent, inner.strides[operand], outer),
            [] => (1, 0, self.loops),
        };
        let (start, remaining) = (self.range.start, 0..self.range.len());
        let (row, inner_index) =
            if outer.is_empty() { (0, start) } else { (start / extent, start % extent) };
        Segments {
            operand,
            extent,
            stride,
            outer,
            remaining,
            inner_index,
            row,
            offset: 0,
            carry_row: row,
        }
    }
}

impl Iterator for Segments<'_> {
    type Item = (isize, Segment);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.remaining.is_empty() {
            return None;
        }
        match self.outer.first() {
            None => {}
            // Divisions are slow, so they are done only when the second loop carries.
            Some(second) if self.row < self.carry_row => {
                self.offset += second.strides[self.operand]
            }
            Some(second) => {
                let mut quotient = self.row;
                (self.offset, self.carry_row) =
                    (0, quotient - quotient % second.extent + second.extent);
                for each_loop in self.outer {
                    self.offset +=
                        (quotient % each_loop.extent) as isize * each_loop.strides[self.operand];
                    quotient /= each_loop.extent;
                }
            }
        }
        let len = (self.extent - self.inner_index).min(self.remaining.len());
        let segment = Segment { index: self.remaining.start, len, stride: self.stride };
        let offset = self.offset + self.inner_index as isize * self.stride;
        (self.remaining.start, self.row, self.inner_index) =
            (self.remaining.start + len, self.row + 1, 0);
        Some((offset, segment))
    }
}

/// A register stores a tile's values densely, in row-major order.
#[derive(Clone)]
pub(super) struct Tile<'a> {
    pub rows: IndexRange<'a>,
    pub columns: IndexRange<'a>,
}

/// A part of a tile that is a strided matrix in memory.
#[derive(Clone, Copy)]
pub(super) struct Block {
    /// The offset of its first element in memory.
    pub offset: isize,
    pub rows: Segment,
    pub columns: Segment,
    /// The length of the register's rows.
    pub pitch: usize,
}

impl Tile<'_> {
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.range.len(), self.columns.range.len()]
    }

    pub fn len(&self) -> usize {
        self.rows.range.len() * self.columns.range.len()
    }

    #[inline(always)]
    pub fn for_each_block(&self, operand: usize, mut visit: impl FnMut(Block)) {
        let pitch = self.columns.range.len();
        for (row_offset, rows) in self.rows.list_segments(operand) {
            for (column_offset, columns) in self.columns.list_segments(operand) {
                visit(Block { offset: row_offset + column_offset, rows, columns, pitch });
            }
        }
    }
}

impl Block {
    /// Whether it is a full tile of `len` elements, with the layout of a register in memory.
    pub fn is_full_and_dense(&self, len: usize) -> bool {
        let Self { rows, columns, .. } = self;
        rows.len * columns.len == len
            && (columns.len == 1 || columns.stride == 1)
            && (rows.len == 1 || rows.stride == columns.len as isize)
    }

    /// The block of one `component`, with offsets and strides in components and not in elements.
    pub fn select_component(self, component_count: usize, component: usize) -> Self {
        let scaled = |segment: Segment| Segment {
            stride: segment.stride * component_count as isize,
            ..segment
        };
        let (rows, columns) = (scaled(self.rows), scaled(self.columns));
        Self {
            offset: self.offset * component_count as isize + component as isize,
            rows,
            columns,
            ..self
        }
    }

    /// The start of each row: its offset in memory and its index in the register.
    #[inline]
    pub fn list_row_starts(&self) -> impl Iterator<Item = (isize, usize)> {
        let Self { offset, rows, columns, pitch } = *self;
        (0..rows.len).map(move |row| {
            (offset + row as isize * rows.stride, (rows.index + row) * pitch + columns.index)
        })
    }
}
