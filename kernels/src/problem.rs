//! A contraction with the output type, buffers and axis orders of one kernel.

use std::sync::Arc;

use einsmith_ir::contraction::{
    A, Axis, B, C, Contraction, DimensionKind, InputAttributes, MAX_ALIGNMENT, OutputAttributes,
};
use einsmith_ir::{DType, Precision};
use smallvec::SmallVec;

use crate::codegen::epilogue::Epilogue;
use crate::codegen::launch::Buffer;

/// A value for each axis of a contraction.
pub(crate) type PerAxis<T> = SmallVec<T, 12>;

#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub contraction: Contraction,
    /// The type of C. It differs from the inputs' where partial sums are written or read.
    pub output: DType,
    /// A, B and C, then any that a schedule adds.
    pub buffers: SmallVec<Buffer, 4>,
    /// The stride in C between the partial results of split-K.
    pub split_stride: isize,
    /// For each operand, the axes with a nonzero stride, innermost first.
    pub orders: [PerAxis<usize>; 3],
    /// The size of each operand.
    pub bytes: [f64; 3],
    /// What is applied to each element of C as it is stored.
    pub epilogue: Option<Arc<Epilogue>>,
}

impl Problem {
    pub fn new(contraction: &Contraction, swapped: bool) -> Self {
        let (contraction, operands) = match swapped.then(|| contraction.swapped()).flatten() {
            Some(swapped_contraction) => (swapped_contraction, [B, A, C]),
            None if contraction.b.is_none() => (contraction.clone(), [0, 0, 1]),
            None => (contraction.clone(), [A, B, C]),
        };
        let output = contraction.output_dtype();
        Self::from_parts(contraction, output, operands.map(Buffer::Operand).into_iter().collect())
    }

    pub fn from_parts(
        contraction: Contraction,
        output: DType,
        buffers: SmallVec<Buffer, 4>,
    ) -> Self {
        let axes = &contraction.axes;
        let orders = [A, B, C].map(|operand| {
            let strided_axes = (0..axes.len()).filter(|&i| axes[i].strides[operand] != 0);
            let mut order: PerAxis<usize> = strided_axes.collect();
            order.sort_by_key(|&i| axes[i].strides[operand].unsigned_abs());
            order
        });
        let types = [contraction.dtype, contraction.dtype, output];
        let bytes = [A, B, C]
            .map(|i| contraction.count_distinct_elements(i) as f64 * types[i].bytes() as f64);
        Self { contraction, output, buffers, split_stride: 0, orders, bytes, epilogue: None }
    }

    /// The same contraction, unscaled and unrounded, written densely to the start of the workspace.
    pub fn to_split_k_partial(&self) -> Self {
        let mut contraction = self.contraction.clone();
        let mut stride = 1;
        for &i in &self.orders[C] {
            contraction.axes[i].strides[C] = stride;
            stride *= contraction.axes[i].extent as isize;
        }
        contraction.store = contraction.store.for_temporary();
        let mut buffers = self.buffers.clone();
        buffers[C] = Buffer::Workspace(0);
        let output = contraction.dtype.accumulator();
        Self { split_stride: stride, ..Self::from_parts(contraction, output, buffers) }
    }

    /// The reduction of `splits` results of [`Problem::to_split_k_partial`] into C.
    pub fn to_split_k_reduction(&self, partial: &Self, splits: usize) -> Self {
        let parallel = self.orders[C].iter().map(|&i| Axis {
            extent: self.axes()[i].extent,
            strides: [partial.stride(i, C), 0, self.stride(i, C)],
        });
        let axes = parallel.chain([Axis { extent: splits, strides: [partial.split_stride, 0, 0] }]);
        let store = OutputAttributes { is_widened: false, ..self.contraction.store };
        let contraction =
            Contraction::new(partial.output, axes, InputAttributes::ALIGNED, None, store);
        let buffers = SmallVec::from([partial.buffers[C], partial.buffers[C], self.buffers[C]]);
        Self {
            epilogue: self.epilogue.clone(),
            ..Self::from_parts(contraction, self.output, buffers)
        }
    }

    pub fn axes(&self) -> &[Axis] {
        &self.contraction.axes
    }

    pub fn stride(&self, axis: usize, operand: usize) -> isize {
        self.axes()[axis].strides[operand]
    }

    pub fn axes_of(&self, dimension: DimensionKind) -> impl Iterator<Item = usize> + Clone {
        (0..self.axes().len()).filter(move |&i| self.axes()[i].kind() == dimension)
    }

    pub fn input_dtype(&self) -> DType {
        self.contraction.dtype
    }

    pub fn largest_input(&self) -> usize {
        if self.bytes[B] > self.bytes[A] { B } else { A }
    }

    pub fn is_binary(&self) -> bool {
        self.contraction.b.is_some()
    }

    /// Whether bf16x3 emulation may omit the three smallest of its six products.
    pub fn allows_tf32(&self) -> bool {
        self.contraction.store.precision == Precision::Tf32
    }

    pub fn has_k_axes(&self) -> bool {
        self.axes_of(DimensionKind::K).next().is_some()
    }

    /// Whether each element of C is one of A.
    pub fn is_copy(&self) -> bool {
        !self.is_binary() && !self.has_k_axes() && !self.contraction.store.is_widened
    }

    /// Whether it is a copy in which the innermost axis changes.
    pub fn is_transpose(&self) -> bool {
        self.is_copy() && self.orders[A].first() != self.orders[C].first()
    }

    /// Whether the store applies alpha or beta.
    pub fn has_alpha_or_beta(&self) -> bool {
        self.contraction.store.scale || self.contraction.store.accumulate
    }

    /// The type of values in registers. An unscaled copy preserves bits.
    pub fn accumulator_dtype(&self) -> DType {
        let computes = !self.is_copy() || self.has_alpha_or_beta();
        if computes { self.input_dtype().accumulator() } else { self.input_dtype() }
    }

    pub fn element_bytes(&self, operand: usize) -> usize {
        if operand == C { self.output.bytes() } else { self.input_dtype().bytes() }
    }

    pub fn is_conjugated(&self, operand: usize) -> bool {
        match operand {
            A => self.contraction.a.conjugate,
            B => self.contraction.b.is_some_and(|load| load.conjugate),
            _ => false,
        }
    }

    /// The maximum elements of `operand` in one aligned access that starts at any sum of `strides`.
    pub fn compute_access_width(
        &self,
        operand: usize,
        strides: impl IntoIterator<Item = isize>,
    ) -> usize {
        let split = if operand == C { self.split_stride } else { 0 };
        let aligned = self.contraction.alignment(operand).min(MAX_ALIGNMENT);
        let max_width = (aligned / self.element_bytes(operand)).max(1) as isize;
        1 << strides
            .into_iter()
            .fold(max_width | split, |bits, stride| bits | stride)
            .trailing_zeros()
    }
}
