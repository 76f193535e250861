//! The cost of a warp's accesses and a block's tiles in shared memory, the caches and DRAM.

use einsmith_ir::contraction::{B, C};
use smallvec::SmallVec;

use crate::cost::{ResourceUsage, Traffic};
use crate::tiling::{TILE_REUSE_BLOCKS, Tiling};

impl Traffic {
    pub fn from_tiling(tiling: &Tiling<'_>, operand: usize) -> Self {
        let problem = tiling.problem;
        if operand == B && !problem.is_binary() {
            return Self::NONE;
        }
        let element = problem.element_bytes(operand);
        let (mut segment, mut span, mut elements) = (1.0, 1, 1.0);
        let mut starts = 32 | if problem.contraction.alignment(operand) < 16 { element } else { 0 };
        for &axis in &problem.orders[operand] {
            let (extent, count) = (problem.axes()[axis].extent, tiling.tile_counts[axis]);
            let stride = problem.stride(axis, operand).unsigned_abs();
            let size = extent as f64 / count as f64;
            elements *= size;
            if stride == span {
                segment *= size;
                span = if count == 1 { span * extent } else { 0 };
                starts |= if count == 1 { 0 } else { stride * tiling.tile_shape[axis] * element };
            } else {
                starts |= stride * element;
            }
        }
        let segment_bytes = segment * element as f64;
        let misalignment_bytes = f64::from(32 - (1 << starts.trailing_zeros()));
        let sectors = elements / segment * ((segment_bytes + misalignment_bytes) / 32.0).max(1.0);

        let mut bytes = problem.bytes[operand];
        if operand != C && tiling.thrashes_cache() {
            let uses =
                (tiling.tiles as f64 * tiling.k_tile_count as f64) * elements * element as f64;
            bytes = bytes.max(uses / TILE_REUSE_BLOCKS as f64);
        }
        if operand == C && problem.contraction.store.accumulate {
            bytes *= 2.0;
        }
        Self { bytes, segment_bytes, sectors }
    }
}

/// The shared-memory cycles of one access of `bytes` per lane, at byte `addresses`.
pub(crate) fn count_bank_cycles(addresses: impl Iterator<Item = isize>, bytes: usize) -> f64 {
    let (word, lanes_at_once) = (bytes.max(4) as isize, (256 / bytes).min(32));
    let (mut last, mut uses, mut total, mut max_conflicts) = ([isize::MIN; 32], [0; 32], 0, 0);
    for (lane, address) in addresses.take(32).enumerate() {
        if lane == lanes_at_once {
            (last, uses, total, max_conflicts) = ([isize::MIN; 32], [0; 32], max_conflicts, 0);
        }
        let (start, bank) = (address & -word, (address & 127 & -word) as usize / 4);
        if std::mem::replace(&mut last[bank], start) != start {
            uses[bank] += 1;
            max_conflicts = max_conflicts.max(uses[bank]);
        }
    }
    f64::from(total + max_conflicts)
}

/// The lines, the sectors and the partly covered sectors of one access of `bytes` by each lane.
fn compute_footprint(addresses: impl Iterator<Item = isize>, bytes: usize) -> [f64; 3] {
    // For each line, a bit for each two bytes.
    let mut lines: SmallVec<(isize, u64), 32> = SmallVec::new();
    for address in addresses.take(32) {
        let (line, covered) = (address >> 7, ((1 << (bytes / 2)) - 1) << ((address & 127) / 2));
        match lines.iter_mut().rev().find(|entry| entry.0 == line) {
            Some(entry) => entry.1 |= covered,
            None => lines.push((line, covered)),
        }
    }
    let sectors =
        lines.iter().flat_map(|line| [0, 16, 32, 48].map(|shift| (line.1 >> shift) as u16));
    let (touched, full) = sectors.fold((0, 0), |(touched, full), sector| {
        (touched + u32::from(sector != 0), full + u32::from(sector == u16::MAX))
    });
    [lines.len() as f64, touched.into(), (touched - full).into()]
}

/// One access to `operand` by a warp: `width` elements at each of `offsets`, plus any sum of
/// `strides`.
pub(crate) fn estimate_global_access(
    tiling: &Tiling<'_>,
    operand: usize,
    offsets: impl Iterator<Item = isize> + Clone,
    width: usize,
    strides: impl Iterator<Item = isize>,
) -> ResourceUsage {
    let element = tiling.problem.element_bytes(operand) as isize;
    let base = if tiling.problem.contraction.alignment(operand) < 16 { element } else { 128 };
    let starts = strides
        .chain(tiling.list_tile_strides(operand))
        .fold(base, |bits, stride| bits | (stride * element));
    let alignment = 1 << starts.trailing_zeros();
    let from = |start: isize| {
        compute_footprint(
            offsets.clone().map(|offset| start + offset * element),
            width * element as usize,
        )
    };
    let aligned = from(0);
    let shifted = if alignment == 128 { aligned } else { from(128 - alignment) };
    let mean = |i: usize, size: f64| {
        shifted[i] + (aligned[i] - shifted[i]) * (alignment as f64 / size).min(1.0)
    };
    let (lines, sectors, partial_sectors) = (mean(0, 128.0), mean(1, 32.0), mean(2, 32.0));
    let wavefronts = lines.max((width * element as usize / 4) as f64);
    match operand {
        C => ResourceUsage {
            wavefronts,
            written_lines: lines,
            written_sectors: sectors,
            partial_sectors,
            ..ResourceUsage::default()
        },
        _ => ResourceUsage {
            wavefronts,
            requested_lines: lines,
            requested_sectors: sectors,
            ..ResourceUsage::default()
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bank_conflicts_depend_on_the_stride() {
        let cycles =
            |stride: isize, bytes| count_bank_cycles((0..32).map(|lane| lane * stride), bytes);
        assert_eq!(
            [0, 4, 8, 128, 132].map(|stride| estimate_cycles(stride, 4)),
            [1.0, 1.0, 2.0, 32.0, 1.0]
        );
        assert_eq!(estimate_cycles(16, 16), 4.0);
    }

    #[test]
    fn an_access_touches_each_line_and_sector_once() {
        assert_eq!(compute_footprint((0..32).map(|lane| lane * 4), 4), [1.0, 4.0, 0.0]);
        assert_eq!(compute_footprint((0..32).map(|lane| 4 + lane * 4), 4), [2.0, 5.0, 2.0]);
        assert_eq!(compute_footprint((0..32).map(|lane| lane % 2 * 4096), 8), [2.0, 2.0, 2.0]);
    }
}
