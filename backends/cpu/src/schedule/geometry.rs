//! How a plan is split into cache blocks, and how a cache block's operands are stored in buffers.

use std::iter::repeat_n;

use einsmith_ir::contraction::DimensionKind;
use smallvec::SmallVec;

use super::vectorization::{PerLoop, VectorAxisKind, VectorizationPlan};
use crate::memory::CACHE_LINE;
use crate::nest::Dim;
use crate::operands::{C, Y};
use crate::simd::Kernels;
use crate::simd::copy_axes::CopyAxes;
use crate::simd::matrix::MATRIX_EXTENT;

/// Each loop whose last chunk differs doubles the number of cache block shapes.
const MAX_REMAINDER_LOOPS: usize = 4;

/// The maximum number of vectors across a panel of packed Y. Narrow panels keep a micro-tile's
/// loads together.
const MAX_PANEL_VECTORS: usize = 16;

/// A loop in `count` chunks of `size`, except that the last has `last`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partition {
    pub size: usize,
    pub count: usize,
    pub last: usize,
}

impl Partition {
    pub fn has_remainder(&self) -> bool {
        self.last != self.size
    }

    pub fn max_size(&self) -> usize {
        self.size.max(self.last)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Geometry {
    pub partitions: PerLoop<Partition>,
    /// The number of leading loops that are vectorised. Only the last of them may be split.
    pub vector_loop_count: usize,
    /// The product of the vectorised loops' extents, without the last.
    pub inner_vector_extent: usize,
    /// The extent of the last vectorised loop that is contiguous in packed inputs.
    pub panel: usize,
}

/// The layout of one operand's tile in a buffer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Packing {
    /// For each loop, in elements.
    pub strides: PerLoop<usize>,
    /// The stride between panels, if there are several.
    pub panel_stride: usize,
    /// The number of elements, padding included. It fills full lines.
    pub len: usize,
}

impl Geometry {
    /// Cache blocks of these `sizes`. Returns `None` if they split pairs or matrices, cannot fill a
    /// vector, or have too many boundary shapes.
    pub fn new(plan: &VectorizationPlan, sizes: &[usize], kernels: &Kernels) -> Option<Self> {
        if plan.paired && sizes.last() != Some(&2) {
            return None;
        }
        let lanes = kernels.lanes;
        let partitions = plan.loops.iter().zip(sizes).map(|(axis, &size)| {
            let count = axis.extent.div_ceil(size);
            Partition { size, count, last: axis.extent - (count - 1) * size }
        });
        let mut partitions: PerLoop<Partition> = partitions.collect();
        let has_gaps = |kind| {
            let loops = plan.kernel_loops().iter().zip(&partitions);
            let partitions =
                loops.filter(|(axis, partition)| axis.kind == kind && partition.size > 1);
            partitions.rev().skip(1).any(|(_, partition)| partition.has_remainder())
        };
        if plan.uses_matrix_unit && (has_gaps(DimensionKind::M) || has_gaps(DimensionKind::K)) {
            return None;
        }
        let uses_panels = plan.vector_axis == VectorAxisKind::Outer && !plan.in_place[Y];
        let (mut vector_loop_count, mut inner_vector_extent, mut panel) = (0, 1, None);
        while vector_loop_count < plan.max_vector_loops {
            let partition = partitions[vector_loop_count];
            vector_loop_count += 1;
            panel = uses_panels
                .then(|| select_panel_width(inner_vector_extent, partition.size, kernels))
                .flatten();
            if panel.is_some() || partition.count > 1 || vector_loop_count == plan.max_vector_loops
            {
                break;
            }
            inner_vector_extent *= partition.size;
        }
        if plan.needs_full_vectors() {
            let partition = &mut partitions[vector_loop_count - 1];
            if inner_vector_extent * partition.size < lanes {
                return None;
            }
            if inner_vector_extent * partition.last < lanes {
                *partition = Partition {
                    size: partition.size,
                    count: partition.count - 1,
                    last: partition.last + partition.size,
                };
            }
        }
        let panel = panel.unwrap_or(if vector_loop_count == 0 {
            1
        } else {
            partitions[vector_loop_count - 1].max_size()
        });
        let with_remainder =
            partitions.iter().filter(|partition| partition.has_remainder()).count();
        (with_remainder <= MAX_REMAINDER_LOOPS).then_some(Self {
            partitions,
            vector_loop_count,
            inner_vector_extent,
            panel,
        })
    }

    /// The extent of the last vectorised loop in a cache block of `sizes`.
    pub fn get_outer_vector_extent(&self, sizes: &[usize]) -> usize {
        if self.vector_loop_count == 0 { 1 } else { sizes[self.vector_loop_count - 1] }
    }

    /// Lays `operand` out for the kernel: the lanes, then what the kernel strides through next.
    pub fn compute_packing(
        &self,
        plan: &VectorizationPlan,
        operand: usize,
        kernels: &Kernels,
    ) -> Packing {
        let line = CACHE_LINE / kernels.dtype.accumulator().bytes();
        let mut packing = Packing {
            strides: SmallVec::from_iter(repeat_n(0, self.partitions.len())),
            panel_stride: 0,
            len: 1,
        };
        let Packing { strides, panel_stride, len } = &mut packing;
        // Strides that are large multiples of a cache line would cause set conflicts.
        let append_axis = |len: &mut usize, extent: usize| {
            *len += if extent > 1 && len.is_multiple_of(8 * line) { line } else { 0 };
            std::mem::replace(len, len.saturating_mul(extent).min(usize::MAX / 64))
        };
        let vector_loop_count = if plan.has_lanes(operand) { self.vector_loop_count } else { 0 };
        let mut panels = 1;
        for (index, partition) in self.partitions[..vector_loop_count].iter().enumerate() {
            strides[index] = *len;
            let is_panel = operand != C && index + 1 == vector_loop_count;
            *len *= if is_panel { self.panel } else { partition.max_size() };
            panels = if is_panel { partition.max_size().div_ceil(self.panel) } else { 1 };
        }
        if plan.has_lanes(operand) && (operand != C || *len < kernels.lanes) {
            *len = len.next_multiple_of(kernels.lanes);
        }
        let others = (vector_loop_count..plan.kernel_loops().len())
            .filter(|&index| plan.loops[index].is_in(operand));
        if operand == C {
            for index in plan.by_stride[C]
                .iter()
                .map(|&i| usize::from(i))
                .filter(|&i| i >= vector_loop_count)
            {
                strides[index] = append_axis(len, self.partitions[index].max_size());
            }
        } else {
            let mut append_axes = |len: &mut usize,
                                   is_selected: &dyn Fn(DimensionKind) -> bool,
                                   is_uniform: bool| {
                let loops = others.clone().filter(|&index| is_selected(plan.loops[index].kind));
                let sizes = loops.map(|index| (index, self.partitions[index].max_size()));
                if !is_uniform {
                    sizes.for_each(|(index, size)| strides[index] = append_axis(len, size));
                } else if let Some(count) =
                    sizes.clone().map(|(_, size)| size).reduce(usize::saturating_mul)
                {
                    let mut stride =
                        append_axis(len, count.min(usize::MAX / 2).next_multiple_of(MATRIX_EXTENT));
                    for (index, size) in sizes {
                        strides[index] = stride;
                        stride = stride.saturating_mul(size);
                    }
                }
            };
            let needs_uniform_stride = |kind| plan.uses_matrix_unit && kind == DimensionKind::M;
            append_axes(len, &|kind| kind == DimensionKind::K, plan.uses_matrix_unit);
            *panel_stride = append_axis(len, panels);
            append_axes(len, &needs_uniform_stride, true);
            append_axes(
                len,
                &|kind| kind != DimensionKind::K && !needs_uniform_stride(kind),
                false,
            );
        }
        *len = len.next_multiple_of(2 * line);
        packing
    }

    /// The axes of a cache block of `sizes`, with strides in the tensor and in its `packing`. If
    /// there are panels, they cover the full panels, or the one partial panel.
    pub fn copy_axes(
        &self,
        plan: &VectorizationPlan,
        operand: usize,
        sizes: &[usize],
        packing: &Packing,
        element_bytes: usize,
    ) -> CopyAxes {
        let mut axes = CopyAxes::new();
        let pitch = if plan.has_pairs(operand) { 2 } else { 1 };
        let mut push = |extent, tensor: isize, buffer: usize| {
            if extent > 1 {
                let strides = [tensor, buffer as isize].map(|s| s * element_bytes as isize);
                axes.push(Dim { extent, strides });
            }
        };
        if let Some(pair) = plan.loops.last().filter(|_| plan.has_pairs(operand)) {
            push(sizes[sizes.len() - 1], pair.strides[operand], 1);
        }
        let loops = plan.kernel_loops().iter().enumerate();
        for (index, axis) in loops.filter(|(_, axis)| axis.is_in(operand)) {
            let (size, stride) = (sizes[index], axis.strides[operand]);
            if operand != C && index + 1 == self.vector_loop_count && size > self.panel {
                push(self.panel, stride, pitch * packing.strides[index]);
                push(size / self.panel, stride * self.panel as isize, pitch * packing.panel_stride);
            } else {
                push(size, stride, pitch * packing.strides[index]);
            }
        }
        axes
    }
}

/// The panel width along a loop of `size` with `inner` elements per iteration, or `None` if one
/// panel covers the loop.
fn select_panel_width(inner: usize, size: usize, kernels: &Kernels) -> Option<usize> {
    let max_len = MAX_PANEL_VECTORS * kernels.lanes;
    let fill_width = |len: usize| len >> inner.trailing_zeros().min(len.trailing_zeros());
    let [line, vector] =
        [CACHE_LINE / kernels.dtype.accumulator().bytes(), kernels.lanes].map(fill_width);
    let fitting = [line, vector].into_iter().filter(|width| inner * width <= max_len);
    let is_long = inner.saturating_mul(size) > max_len;
    let exact = fitting.clone().find(|&width| size.is_multiple_of(width));
    exact.or_else(|| is_long.then(|| fitting.max().unwrap_or(max_len / inner)))
}
