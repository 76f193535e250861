//! Choosing the instructions for a strided copy.

use smallvec::SmallVec;

use super::copy_axes::{CopyAxes, MIN_INNER_LEN, SOURCE, TARGET};
use super::shuffle;
use crate::memory::CACHE_LINE;
use crate::nest::Dim;
use crate::weights::Weights;

/// The properties of the element type and the instruction set that select a copy's instructions.
#[derive(Clone, Copy)]
pub(crate) struct CopyTarget {
    pub element_bytes: usize,
    /// Whether a vector is a cache line, whose bytes one instruction permutes.
    pub has_line_vectors: bool,
    pub weights: &'static Weights,
}

/// The way to copy the innermost axes.
pub(crate) struct CopyStrategy {
    /// The bytes that are contiguous in both operands.
    pub(super) unit: usize,
    pub(super) kind: CopyKind,
    /// The axes that are left to loop over.
    pub(super) outer_axes: CopyAxes,
}

#[allow(clippy::large_enum_variant, reason = "the search for a schedule must not allocate")]
pub(super) enum CopyKind {
    Move,
    /// One unit is repeated this many times in a row.
    Fill(usize),
    /// Squares of `width` units are transposed between the axes that are contiguous on each side.
    Transpose {
        width: usize,
        segments: [SmallVec<Dim<2>, 6>; 2],
    },
    /// No axis is used up: the rest are traversed a block at a time.
    Shuffle(shuffle::Block),
}

impl CopyStrategy {
    pub fn choose(mut axes: CopyAxes, target: CopyTarget) -> Self {
        axes.retain(|axis| axis.extent > 1);
        let bytes = target.element_bytes;
        let unshuffled = Self::without_shuffles(axes.clone(), bytes, target.has_line_vectors);
        let may_be_profitable = target.has_line_vectors && unshuffled.unit < CACHE_LINE;
        let block = may_be_profitable.then(|| shuffle::Block::find(&axes, bytes)).flatten();
        let shuffled = block.map(|block| Self {
            unit: bytes,
            kind: CopyKind::Shuffle(block),
            outer_axes: axes,
        });
        shuffled
            .filter(|copy_strategy| {
                copy_strategy.cycles_per_byte(target.weights)
                    < unshuffled.cycles_per_byte(target.weights)
            })
            .unwrap_or(unshuffled)
    }

    fn without_shuffles(
        mut outer_axes: CopyAxes,
        element_bytes: usize,
        has_line_vectors: bool,
    ) -> Self {
        let mut unit = element_bytes;
        while let Some(axis) = remove_axis(&mut outer_axes, |strides| strides == [unit as isize; 2])
        {
            unit *= axis.extent;
        }
        if ![2, 4, 8, 16].contains(&unit) {
            return Self { unit, kind: CopyKind::Move, outer_axes };
        }
        if let Some(axis) = remove_axis(&mut outer_axes, |strides| strides == [0, unit as isize]) {
            return Self { unit, kind: CopyKind::Fill(axis.extent), outer_axes };
        }

        let mut segments = [SmallVec::new(), SmallVec::new()];
        let (mut lens, mut open) = ([1, 1], [unit < 16; 2]);
        // An axis may continue both segments, so the shorter segment chooses first.
        while let Some(operand_index) =
            [SOURCE, TARGET].into_iter().filter(|&s| open[s]).min_by_key(|&s| lens[s])
        {
            let next = remove_axis(&mut outer_axes, |strides| {
                strides[operand_index] == (lens[operand_index] * unit) as isize
            });
            lens[operand_index] *= next.map_or(1, |axis| axis.extent);
            open[operand_index] = next.is_some() && lens[operand_index] < MIN_INNER_LEN;
            segments[operand_index].extend(next);
        }
        let widths: &[usize] = match unit {
            2 => &[8],
            4 => &[16, 4],
            _ => &[8, 4, 2],
        };
        let fits = |&&width: &&usize| {
            width <= lens[0].min(lens[1]) && (has_line_vectors || width * unit < CACHE_LINE)
        };
        match widths.iter().find(fits) {
            Some(&width) => {
                Self { unit, kind: CopyKind::Transpose { width, segments }, outer_axes }
            }
            None => {
                outer_axes.extend(segments.into_iter().flatten());
                Self { unit, kind: CopyKind::Move, outer_axes }
            }
        }
    }

    /// How often it would write part of a line, unless it cannot use non-temporal stores at all.
    /// `is_aligned` says whether the target is made of full lines.
    pub fn partial_lines_per_byte(&self, is_aligned: bool) -> Option<f64> {
        let stores_lines = match &self.kind {
            CopyKind::Move if self.unit < CACHE_LINE => false,
            CopyKind::Move if is_aligned && self.unit.is_multiple_of(CACHE_LINE) => true,
            CopyKind::Move => return Some(1.0 / self.unit as f64),
            CopyKind::Fill(_) => false,
            CopyKind::Transpose { width, segments } => {
                width * self.unit == CACHE_LINE && volume(&segments[TARGET]).is_multiple_of(*width)
            }
            CopyKind::Shuffle(block) => block.stores_lines(&self.outer_axes),
        };
        (stores_lines && is_aligned).then_some(0.0)
    }

    /// Roughly the processor cycles for each byte, with both sides in cache.
    pub fn cycles_per_byte(&self, weights: &Weights) -> f64 {
        let unit = self.unit as f64;
        match &self.kind {
            CopyKind::Move if self.unit.is_power_of_two() && self.unit <= 32 => {
                weights.single_move / unit
            }
            CopyKind::Move => weights.long_move / unit + weights.moved_byte,
            CopyKind::Fill(count) => {
                3.0 * weights.long_move / (unit * *count as f64) + weights.moved_byte
            }
            CopyKind::Shuffle(block) => block.cycles_per_byte(&self.outer_axes, weights),
            CopyKind::Transpose { width, segments } => {
                let lens = segments.each_ref().map(|run| volume(run));
                let [down, across] = lens.map(|len| len.div_ceil(*width) as f64);
                let per_byte =
                    weights.transposed_byte[usize::from(width * self.unit == CACHE_LINE)];
                let square = weights.square + per_byte * (width * width) as f64 * unit;
                (down * across * square + (down + across) * weights.square_row)
                    / (unit * (lens[0] * lens[1]) as f64)
            }
        }
    }
}

fn volume(axes: &[Dim<2>]) -> usize {
    axes.iter().map(|axis| axis.extent).product()
}

fn remove_axis(axes: &mut CopyAxes, predicate: impl Fn([isize; 2]) -> bool) -> Option<Dim<2>> {
    axes.iter().position(|axis| predicate(axis.strides)).map(|index| axes.swap_remove(index))
}
