//! The tables of offsets for one shape of cache block.

use einsmith_ir::contraction::DimensionKind;

use crate::nest::{ContiguousSegments, Dim, chunks, offsets, repeat};
use crate::operands::{C, X, Y};
use crate::schedule::cost::estimate_tile_cycles;
use crate::schedule::geometry::Packing;
use crate::schedule::vectorization::{PerLoop, VectorAxisKind};
use crate::schedule::{Access, Schedule};
use crate::simd::Kernels;
use crate::simd::copy::StridedCopy;
use crate::simd::copy_axes::{SOURCE, TARGET};
use crate::simd::matrix::MATRIX_EXTENT;
use crate::simd::micro_kernel::{
    K_ITERATIONS_PER_PREFETCH, KOffsets, MicroKernelShape, OperandOffsets,
};

#[derive(Default)]
pub(crate) struct BlockTables {
    /// The copies that pack each buffered operand, with their source and target offsets.
    pub pack_copies: [Vec<([usize; 2], StridedCopy)>; 3],
    /// The copy from C's buffer to its tensor, or from Y to C in a copy op.
    pub store: Option<StridedCopy>,
    pub batches: Vec<[usize; 3]>,
    pub k_offsets: KOffsets,
    pub passes: Vec<Pass>,
    /// The number of prefetch batches that the passes make.
    pub prefetch_batch_count: usize,
    /// For each prefetched operand, the memory that it covers.
    pub segments: [ContiguousSegments; 3],
}

/// The micro-tiles of one shape: the interior of a cache block, or a boundary.
pub(crate) struct Pass {
    /// An index into [`Kernels::micro_tiles`].
    pub kernel: usize,
    pub rows: Vec<OperandOffsets>,
    pub columns: Vec<OperandOffsets>,
}

pub(crate) struct BlockTablesBuilder<'a> {
    pub schedule: &'a Schedule,
    pub kernels: &'a Kernels,
    /// The kernels of the output's type, which differ if it is widened.
    pub output_kernels: &'a Kernels,
    pub packings: &'a [Packing; 3],
    pub sizes: PerLoop<usize>,
    /// The plan's `odd_loop`, if the cache block contains its last pair.
    pub odd_loop: Option<usize>,
}

impl BlockTables {
    pub fn heap_bytes(&self) -> usize {
        let copies = self.pack_copies.iter().flatten().map(|copy| &copy.1).chain(&self.store);
        let passes = self.passes.iter().map(|pass| {
            size_of::<Pass>() + (pass.rows.len() + pass.columns.len()) * size_of::<OperandOffsets>()
        });
        copies.map(|copy| size_of::<StridedCopy>() + copy.heap_bytes()).chain(passes).sum::<usize>()
            + self.segments.iter().map(ContiguousSegments::heap_bytes).sum::<usize>()
            + size_of_val(&self.batches[..])
            + (self.k_offsets.full.capacity() + self.k_offsets.overlapping.capacity())
                * size_of::<[usize; 2]>()
    }
}

impl BlockTablesBuilder<'_> {
    /// The kernels of the type in which `operand` is stored.
    fn get_kernels(&self, operand: usize) -> &Kernels {
        if operand == C { self.output_kernels } else { self.kernels }
    }

    pub fn build(&self) -> BlockTables {
        let Schedule { plan, parameters, .. } = self.schedule;
        let bytes = self.output_kernels.dtype.bytes();
        let mut block = BlockTables::default();
        for operand in [X, Y, C] {
            if parameters.access[operand] != Access::InPlace && (operand != C || plan.accumulates) {
                block.pack_copies[operand] = self.build_pack_copies(operand);
            }
            if parameters.prefetch[operand] {
                block.segments[operand] = self.find_segments(operand);
            }
        }
        if plan.vector_axis == VectorAxisKind::Copy {
            let axes = plan.copy_axes(&self.sizes, bytes);
            block.store = Some(StridedCopy::new(
                axes,
                self.output_kernels.get_copy_target(),
                TARGET,
                parameters.non_temporal,
            ));
            return block;
        }
        if parameters.access[C] != Access::InPlace {
            let geometry = &self.schedule.geometry;
            let mut axes = geometry.copy_axes(plan, C, &self.sizes, &self.packings[C], bytes);
            axes.iter_mut().for_each(|axis| axis.strides.reverse());
            block.store = Some(StridedCopy::new(
                axes,
                self.output_kernels.get_copy_target(),
                TARGET,
                parameters.non_temporal,
            ));
        }
        self.add_tiles(&mut block);
        block
    }

    fn build_pack_copies(&self, operand: usize) -> Vec<([usize; 2], StridedCopy)> {
        let Schedule { plan, geometry, .. } = self.schedule;
        let (bytes, packing) = (self.get_kernels(operand).dtype.bytes(), &self.packings[operand]);
        let pitch = if plan.has_pairs(operand) { 2 * bytes } else { bytes };
        let offset_of = |index: usize, count: usize| {
            (plan.loops[index].strides[operand] * (count * bytes) as isize) as usize
        };
        let mut regions = vec![([0, 0], self.sizes.clone())];
        let (size, panel) = (geometry.get_outer_vector_extent(&self.sizes), geometry.panel);
        if operand == Y && size > panel && !size.is_multiple_of(panel) {
            // A partial last panel is shifted back to overlap its predecessor.
            let mut sizes = self.sizes.clone();
            sizes[geometry.vector_loop_count - 1] = panel;
            let target = size / panel * packing.panel_stride * pitch;
            regions
                .push(([offset_of(geometry.vector_loop_count - 1, size - panel), target], sizes));
        }
        if let Some(index) = self.odd_loop.filter(|_| operand != C) {
            let full = self.sizes[index] - 1;
            for ([source, target], mut sizes) in std::mem::take(&mut regions) {
                sizes[index] = full;
                regions.extend((full > 0).then(|| ([source, target], sizes.clone())));
                (sizes[index], sizes[plan.loops.len() - 1]) = (1, 1);
                let source = source.wrapping_add(offset_of(index, full));
                regions.push(([source, target + full * packing.strides[index] * pitch], sizes));
            }
        }
        let copy = |(starts, sizes): (_, PerLoop<usize>)| {
            let axes = geometry.copy_axes(plan, operand, &sizes, packing, bytes);
            (
                starts,
                StridedCopy::new(axes, self.get_kernels(operand).get_copy_target(), SOURCE, false),
            )
        };
        regions.into_iter().map(copy).collect()
    }

    fn find_segments(&self, operand: usize) -> ContiguousSegments {
        let plan = &self.schedule.plan;
        let bytes = self.get_kernels(operand).dtype.bytes();
        if self.schedule.parameters.access[operand] == Access::Shared {
            let wide = self.kernels.dtype.accumulator().bytes();
            return ContiguousSegments::new([], self.packings[operand].len * wide);
        }
        let loop_dims =
            plan.by_stride[operand].iter().map(|&index| usize::from(index)).map(|index| Dim {
                extent: self.sizes[index],
                strides: [plan.loops[index].strides[operand] * bytes as isize],
            });
        ContiguousSegments::new(loop_dims, bytes)
    }

    /// The non-vectorised loops of one class, with the strides that the kernel uses.
    fn list_dims(&self, kind: DimensionKind) -> PerLoop<Dim<3>> {
        let Schedule { plan, geometry, parameters } = self.schedule;
        let bytes = self.kernels.dtype.accumulator().bytes() as isize;
        let loops = plan.kernel_loops().iter().enumerate().skip(geometry.vector_loop_count);
        let loop_dims = loops.filter(|(_, axis)| axis.kind == kind).map(|(index, axis)| Dim {
            extent: self.sizes[index],
            strides: [X, Y, C].map(|operand| match parameters.access[operand] {
                Access::InPlace => axis.strides[operand] * bytes,
                _ => self.packings[operand].strides[index] as isize * bytes,
            }),
        });
        loop_dims.collect()
    }

    /// The offsets of the vectors along the vectorised loops.
    fn list_vectors(&self) -> Vec<OperandOffsets> {
        let Schedule { plan, geometry, parameters } = self.schedule;
        let (lanes, bytes) = (self.kernels.lanes, self.kernels.dtype.accumulator().bytes());
        let len = geometry.inner_vector_extent * geometry.get_outer_vector_extent(&self.sizes);
        let width = len.min(geometry.inner_vector_extent * geometry.panel);
        let (mut vectors, mut covered) = (Vec::with_capacity(len.div_ceil(lanes)), 0);
        for (panel, panel_start) in chunks(len, width).enumerate() {
            while covered < panel_start + width {
                let within =
                    ((covered - panel_start) / lanes * lanes).min(width.saturating_sub(lanes));
                let start = panel_start + within;
                let offsets = [X, Y, C].map(|operand| match parameters.access[operand] {
                    _ if !plan.has_lanes(operand) => 0,
                    Access::InPlace => start * bytes,
                    _ if operand == C => start * bytes,
                    _ => (panel * self.packings[operand].panel_stride + within) * bytes,
                });
                vectors.push(OperandOffsets {
                    offsets,
                    repeated_bytes: ((covered - start) * bytes) as u8,
                });
                covered = start + lanes;
            }
        }
        vectors
    }

    fn add_tiles(&self, block: &mut BlockTables) {
        let [batch, m, n, k] = DimensionKind::ALL.map(|kind| self.list_dims(kind));
        let (vector_axis, vectors) = (self.schedule.plan.vector_axis, self.list_vectors());
        let origin = [OperandOffsets { offsets: [0; 3], repeated_bytes: 0 }];
        let (column_vectors, k_vectors) = if vector_axis == VectorAxisKind::Dot {
            (&origin[..], &vectors[..])
        } else {
            (&vectors[..], &origin[..])
        };
        let (rows, mut columns) = (repeat_entries(&origin, &m), repeat_entries(column_vectors, &n));
        block.batches = offsets(if vector_axis == VectorAxisKind::Outer { &batch } else { &[] });
        if vector_axis != VectorAxisKind::Outer {
            columns = repeat_entries(&columns, &batch);
        }
        if vector_axis == VectorAxisKind::Dot {
            interleave_streams(&mut columns, self.schedule.parameters.shape.columns);
        }
        for OperandOffsets { offsets: [x, y, _], repeated_bytes } in repeat_entries(k_vectors, &k) {
            if repeated_bytes == 0 {
                block.k_offsets.full.push([x, y]);
            } else {
                block.k_offsets.overlapping.push([x, y]);
                block.k_offsets.overlap_bytes = repeated_bytes;
            }
        }

        if self.schedule.plan.uses_matrix_unit {
            let padded = 0..block.k_offsets.full.len().next_multiple_of(MATRIX_EXTENT);
            let offset_of = |number| [X, Y].map(|operand| number * k[0].strides[operand] as usize);
            block.k_offsets.full = padded.map(offset_of).collect();
        }

        let k_iterations = block.k_offsets.full.len();
        let MicroKernelShape { rows: height, columns: width, .. } = self.schedule.parameters.shape;
        let (rows, columns) = (
            rows.split_at(rows.len() / height * height),
            columns.split_at(columns.len() / width * width),
        );
        for (rows, columns) in
            [(rows.0, columns.0), (rows.1, columns.0), (rows.0, columns.1), (rows.1, columns.1)]
        {
            if !rows.is_empty() && !columns.is_empty() {
                let (pass, micro_tiles) = self.build_pass(rows, columns, k_iterations);
                block.passes.push(pass);
                block.prefetch_batch_count += block.batches.len()
                    * micro_tiles
                    * k_iterations.div_ceil(K_ITERATIONS_PER_PREFETCH);
            }
        }
    }

    /// The fastest pass over these rows and columns, and its number of tiles.
    fn build_pass(
        &self,
        rows: &[OperandOffsets],
        columns: &[OperandOffsets],
        k_iterations: usize,
    ) -> (Pass, usize) {
        let Schedule { plan, parameters, .. } = self.schedule;
        let micro_tiles = |shape: MicroKernelShape| {
            rows.len().div_ceil(shape.rows) * columns.len().div_ceil(shape.columns)
        };
        let is_interior =
            rows.len() >= parameters.shape.rows && columns.len() >= parameters.shape.columns;
        let cycles = |shape| {
            let (iteration, per_tile) = estimate_tile_cycles(shape, plan.vector_axis, self.kernels);
            micro_tiles(shape) as f64 * (iteration * k_iterations as f64 + per_tile)
        };
        let shapes = plan
            .list_shapes(self.kernels)
            .filter(|&(_, shape)| !is_interior || shape == parameters.shape);
        let best = shapes.min_by(|a, b| cycles(a.1).total_cmp(&cycles(b.1)));
        let (kernel, shape) = best.expect("each family has a kernel");
        let pad_table = |entries: &[OperandOffsets], size: usize| {
            let padding = OperandOffsets {
                repeated_bytes: OperandOffsets::PADDING,
                ..entries[entries.len() - 1]
            };
            let mut entries = entries.to_vec();
            entries.resize(entries.len().next_multiple_of(size), padding);
            entries
        };
        (
            Pass {
                kernel,
                rows: pad_table(rows, shape.rows),
                columns: pad_table(columns, shape.columns),
            },
            micro_tiles(shape),
        )
    }
}

/// Assigns each of a micro-tile's `width` columns a contiguous range of `entries`. Adjacent
/// reductions are often contiguous in memory, and the hardware prefetches long segments faster.
fn interleave_streams(entries: &mut [OperandOffsets], width: usize) {
    let (in_order, micro_tiles) = (entries.to_vec(), entries.len() / width);
    for (index, entry) in entries[..micro_tiles * width].iter_mut().enumerate() {
        *entry = in_order[index % width * micro_tiles + index / width];
    }
}

/// `inner` repeated at each point of `loop_dims`.
fn repeat_entries(inner: &[OperandOffsets], loop_dims: &[Dim<3>]) -> Vec<OperandOffsets> {
    let table = repeat(inner.iter().map(|entry| entry.offsets).collect(), loop_dims);
    let entries = table.into_iter().zip(inner.iter().cycle());
    entries.map(|(offsets, entry)| OperandOffsets { offsets, ..*entry }).collect()
}
