//! The loop orders and vectorised axes that a contraction can use.

use einsmith_ir::contraction::{A, B, Contraction, DimensionKind};
use smallvec::SmallVec;

use super::parameters::ScheduleContext;
use crate::nest::Dim;
use crate::operands::{C, X, Y};
use crate::simd::Kernels;
use crate::simd::copy_axes::CopyAxes;
use crate::simd::micro_kernel::MicroKernelShape;

/// One value for each loop.
pub(crate) type PerLoop<T> = SmallVec<T, 16>;

/// The kind of axis that is vectorised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VectorAxisKind {
    /// Axes of Y and C. Each element of X multiplies full vectors.
    Outer,
    /// Batch axes, so that each lane is a problem of its own.
    Lanewise,
    /// Reduction axes. The lanes are added up at the end.
    Dot,
    /// Nothing is computed: Y is moved to C, bit for bit.
    Copy,
}

impl VectorAxisKind {
    pub const ALL: [Self; 4] = [Self::Outer, Self::Lanewise, Self::Dot, Self::Copy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Outer => "outer",
            Self::Lanewise => "lanewise",
            Self::Dot => "dot",
            Self::Copy => "copy",
        }
    }

    pub fn vector_kind(self) -> DimensionKind {
        match self {
            Self::Outer | Self::Copy => DimensionKind::N,
            Self::Lanewise => DimensionKind::Batch,
            Self::Dot => DimensionKind::K,
        }
    }
}

/// An axis, with X as the operand of class M and Y as that of class N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loop {
    pub extent: usize,
    /// In elements of [`X`], [`Y`] and [`C`].
    pub strides: [isize; 3],
    pub kind: DimensionKind,
}

impl Loop {
    /// Whether a buffer for `operand` has this axis, even if the tensor's stride is zero.
    pub fn is_in(&self, operand: usize) -> bool {
        self.kind != [DimensionKind::N, DimensionKind::M, DimensionKind::K][operand]
    }
}

/// A contraction with every choice made but the size of its cache blocks.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VectorizationPlan {
    pub vector_axis: VectorAxisKind,
    /// Whether X is the second input, and Y the first.
    pub swapped: bool,
    /// Whether there is one input, which is Y. X is then a constant one.
    pub unary: bool,
    /// Whether the last loop is over two terms that share a lane. Buffers keep them adjacent,
    /// and the kernel sees one element.
    pub paired: bool,
    /// The loop over pairs, if its last pair lacks the second term. Buffers hold zero there.
    pub odd_loop: Option<usize>,
    /// Whether pairs go to a matrix unit, which needs rows and K iterations evenly spaced and
    /// padded.
    pub uses_matrix_unit: bool,
    /// Whether the old values of C are read.
    pub accumulates: bool,
    /// Whether X, Y and C are overlapping windows, which are never packed whole.
    pub overlaps: [bool; 3],
    /// Those of the vectorised class come first. Each class is innermost first.
    pub loops: PerLoop<Loop>,
    /// The number of leading loops that may be vectorised.
    pub max_vector_loops: usize,
    /// Whether an operand may be accessed in place. If it is vectorised, it then is.
    pub in_place: [bool; 3],
    /// The loops that stride through each operand, by ascending stride.
    pub by_stride: [PerLoop<u8>; 3],
    /// The order in which cache blocks follow each other, innermost first. Reduction loops lead.
    pub grid: PerLoop<u8>,
    /// The number of elements of each operand.
    pub elements: [f64; 3],
    pub context: ScheduleContext,
}

impl VectorizationPlan {
    /// The shapes that can compute this plan, with their indices in [`Kernels::micro_tiles`].
    pub fn list_shapes(
        &self,
        kernels: &Kernels,
    ) -> impl Iterator<Item = (usize, MicroKernelShape)> {
        kernels.micro_tiles.iter().map(|tile| tile.0).enumerate().filter(|(_, shape)| {
            shape.lanewise == (self.vector_axis != VectorAxisKind::Outer)
                && shape.paired == self.paired
                && (shape.rows == 1 || !self.unary)
        })
    }

    /// Every plan that `contraction` can take on `kernels`. There is at least one.
    pub fn list_all(
        contraction: &Contraction,
        context: ScheduleContext,
        kernels: &Kernels,
    ) -> Vec<Self> {
        let lanes = kernels.lanes;
        let Contraction { a, b, store, dtype, .. } = *contraction;
        let has = |kind| contraction.axes_of(kind).next().is_some();
        let mut plans = Vec::new();
        let mut add = |plan: Option<Self>| plans.extend(plan.filter(|plan| !plans.contains(plan)));
        if b.is_none()
            && !has(DimensionKind::K)
            && !(a.conjugate || store.scale || store.accumulate || store.is_widened)
        {
            add(Some(
                Self::new(contraction, context, VectorAxisKind::Copy, true, C).with_loop_orders(),
            ));
            return plans;
        }
        for vector_axis in [VectorAxisKind::Outer, VectorAxisKind::Lanewise, VectorAxisKind::Dot] {
            for swapped in [true, false] {
                let is_symmetric = vector_axis != VectorAxisKind::Outer
                    && !has(DimensionKind::M)
                    && !has(DimensionKind::N);
                let too_short = vector_axis != VectorAxisKind::Outer
                    && contraction.size(vector_axis.vector_kind()) < lanes.max(2);
                if too_short || !swapped && (b.is_none() || is_symmetric) {
                    continue;
                }
                for dominant_operand in [C, Y, X] {
                    let plan =
                        Self::new(contraction, context, vector_axis, swapped, dominant_operand);
                    if !plan.has_lanes(dominant_operand) {
                        continue;
                    }
                    // 16-bit types are widened in buffers.
                    if dtype == dtype.accumulator() {
                        add(plan.clone().with_in_place(&[dominant_operand, X, Y, C], lanes));
                        add(plan.clone().with_in_place(&[dominant_operand], lanes));
                    } else {
                        let plan = Self { in_place: [plan.unary, false, false], ..plan };
                        add(kernels
                            .has_pairs()
                            .then(|| plan.clone().with_pairs(kernels))
                            .flatten());
                        add(Some(plan.with_loop_orders()));
                        continue;
                    }
                    add(Some(plan.with_loop_orders()));
                }
            }
        }
        plans
    }

    /// The loops that the kernel sees.
    pub fn kernel_loops(&self) -> &[Loop] {
        &self.loops[..self.loops.len() - usize::from(self.paired)]
    }

    /// Whether `operand`'s buffer holds pairs.
    pub fn has_pairs(&self, operand: usize) -> bool {
        self.paired && operand != C
    }

    /// Whether `operand` is read or written in full vectors.
    pub fn has_lanes(&self, operand: usize) -> bool {
        match operand {
            X => self.vector_axis != VectorAxisKind::Outer && !self.unary,
            Y => true,
            _ => self.vector_axis != VectorAxisKind::Dot,
        }
    }

    /// Whether the vectorised loops must fill a vector. If not, buffers have padding lanes.
    pub fn needs_full_vectors(&self) -> bool {
        let is_in_place = |operand| self.has_lanes(operand) && self.in_place[operand];
        self.vector_axis == VectorAxisKind::Dot
            || self.max_vector_loops > 0 && [X, Y, C].into_iter().any(is_in_place)
    }

    /// The axes that copy a cache block of `sizes` from Y to C.
    pub fn copy_axes(&self, sizes: &[usize], element_bytes: usize) -> CopyAxes {
        let axes = self.loops.iter().zip(sizes).map(|(axis, &extent)| Dim {
            extent,
            strides: [Y, C].map(|operand| axis.strides[operand] * element_bytes as isize),
        });
        axes.collect()
    }

    /// The plan whose lanes follow `dominant_operand`'s memory, with every operand that has lanes
    /// in a buffer.
    fn new(
        contraction: &Contraction,
        context: ScheduleContext,
        vector_axis: VectorAxisKind,
        swapped: bool,
        dominant_operand: usize,
    ) -> Self {
        let sources = if swapped { [B, A, C] } else { [A, B, C] };
        let loops = contraction.axes.iter().map(|axis| Loop {
            extent: axis.extent,
            strides: sources.map(|source| axis.strides[source]),
            kind: match axis.kind() {
                DimensionKind::M if swapped => DimensionKind::N,
                DimensionKind::N if swapped => DimensionKind::M,
                kind => kind,
            },
        });
        let mut loops: PerLoop<Loop> = loops.collect();
        let elements = sources.map(|source| contraction.count_elements(source) as f64);
        loops.sort_unstable_by_key(|axis| {
            let ordering_operand = match axis.kind == vector_axis.vector_kind() {
                true => dominant_operand,
                false => find_largest_operand(elements, |operand| axis.is_in(operand)),
            };
            let stride = axis.strides[ordering_operand].unsigned_abs();
            (axis.kind != vector_axis.vector_kind(), axis.kind, stride == 0, stride, axis.strides)
        });
        let max_vector_loops =
            loops.iter().filter(|axis| axis.kind == vector_axis.vector_kind()).count();
        let mut plan = Self {
            vector_axis,
            swapped,
            unary: contraction.b.is_none(),
            paired: false,
            odd_loop: None,
            uses_matrix_unit: false,
            accumulates: contraction.store.accumulate,
            overlaps: sources.map(|source| contraction.overlaps(source)),
            loops,
            max_vector_loops: if vector_axis == VectorAxisKind::Copy {
                0
            } else {
                max_vector_loops
            },
            in_place: [true; 3],
            by_stride: Default::default(),
            grid: Default::default(),
            elements,
            context,
        };
        plan.in_place = [X, Y, C]
            .map(|operand| vector_axis == VectorAxisKind::Copy || !plan.has_lanes(operand));
        plan
    }

    /// Leaves in place each of `operands` whose memory runs along the lanes. The first one's must.
    fn with_in_place(mut self, operands: &[usize], lanes: usize) -> Option<Self> {
        for (position, &operand) in operands.iter().enumerate() {
            let mut len = 1;
            let contiguous = self.loops[..self.max_vector_loops].iter().take_while(|axis| {
                let continues = axis.strides[operand] == len as isize;
                len *= if continues { axis.extent } else { 1 };
                continues
            });
            let max_vector_loops = contiguous.count();
            if self.has_lanes(operand) && len >= lanes && max_vector_loops > 0 {
                (self.max_vector_loops, self.in_place[operand]) = (max_vector_loops, true);
            } else if position == 0 {
                return None;
            }
        }
        Some(self.with_loop_orders())
    }

    /// Splits pairs off a reduction loop. Neighbours in memory are the fastest to pack.
    fn with_pairs(mut self, kernels: &Kernels) -> Option<Self> {
        let reduced =
            self.loops.iter().enumerate().filter(|(_, axis)| axis.kind == DimensionKind::K);
        let best = reduced.min_by_key(|(_, Loop { extent, strides, .. })| {
            let is_odd = extent % 2 == 1;
            (is_odd && *extent < 16, !strides.contains(&1), is_odd)
        });
        let (index, _) =
            best.filter(|_| self.vector_axis == VectorAxisKind::Outer && !self.unary)?;
        let axis = self.loops.remove(index);
        if axis.extent > 2 {
            let strides = axis.strides.map(|stride| 2 * stride);
            self.loops.insert(index, Loop { extent: axis.extent.div_ceil(2), strides, ..axis });
        }
        self.odd_loop = (axis.extent % 2 == 1).then_some(index);
        self.loops.push(Loop { extent: 2, ..axis });
        (self.paired, self.uses_matrix_unit) = (true, kernels.has_matrix_unit);
        let has_k_loop = self.kernel_loops().iter().any(|axis| axis.kind == DimensionKind::K);
        (has_k_loop || !self.uses_matrix_unit).then(|| self.with_loop_orders())
    }

    fn with_loop_orders(mut self) -> Self {
        let loops = &self.loops;
        let stride =
            |index: &u8, operand: usize| loops[usize::from(*index)].strides[operand].unsigned_abs();
        for operand in [X, Y, C] {
            let order = &mut self.by_stride[operand];
            order.extend((0..loops.len() as u8).filter(|index| stride(index, operand) != 0));
            order.sort_unstable_by_key(|index| stride(index, operand));
        }
        // The largest operand is traversed in order, and each of its blocks is used up before the
        // next.
        let streamed_operand = find_largest_operand(self.elements, |_| true);
        let reduced = find_largest_operand(self.elements, |operand| operand != C);
        self.grid.extend(0..loops.len() as u8);
        self.grid.sort_unstable_by_key(|index| match loops[usize::from(*index)].kind {
            DimensionKind::K => (0, stride(index, reduced), 0),
            _ => (1, stride(index, streamed_operand), stride(index, C)),
        });
        self
    }
}

/// The candidate operand with the most elements. Ties go to the output.
fn find_largest_operand(elements: [f64; 3], is_candidate: impl Fn(usize) -> bool) -> usize {
    let operands = [X, Y, C].into_iter().filter(|&operand| is_candidate(operand));
    operands.max_by(|&a, &b| elements[a].total_cmp(&elements[b])).unwrap_or(C)
}
