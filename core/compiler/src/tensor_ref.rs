//! A tensor of a program that is being built.

use einsmith_ir::contraction::{Axis, Contraction, InputAttributes, OutputAttributes};
use einsmith_ir::layout::Layout;
use einsmith_ir::program::{BufferSlice, Instruction, Program, ScalarOperand};
use einsmith_ir::{DType, Result};

/// Where a tensor is stored, and how.
#[derive(Clone, Debug)]
pub(crate) struct TensorRef {
    pub buffer: BufferSlice,
    pub dtype: DType,
    pub layout: Layout,
    pub load: InputAttributes,
}

impl TensorRef {
    /// Adds a row-major temporary to `program`.
    pub fn allocate(program: &mut Program, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::row_major(shape)?;
        let buffer = program.add_temporary(layout.element_count() * dtype.bytes());
        Ok(Self { buffer, dtype, layout, load: InputAttributes::ALIGNED })
    }

    /// The instruction that copies all of this tensor to the start of `destination`.
    pub fn copy_to(
        &self,
        destination: &Self,
        store: OutputAttributes,
        factors: [ScalarOperand; 2],
    ) -> Instruction {
        let axes = self.layout.axes().zip(&destination.layout.strides);
        let axes =
            axes.map(|((extent, source), &target)| Axis { extent, strides: [source, 0, target] });
        let store = OutputAttributes { alignment: destination.load.alignment, ..store };
        let copy = Contraction::new(self.dtype, axes, self.load, None, store);
        Instruction::new(&copy, [self.buffer, destination.buffer], factors)
    }

    /// The instruction that stores zeros to this tensor, which scales it by beta if `store` accumulates.
    pub fn fill_with_zeros(
        &self,
        store: OutputAttributes,
        factors: [ScalarOperand; 2],
    ) -> Instruction {
        let mut zeros =
            Self { buffer: BufferSlice::Zero, load: InputAttributes::ALIGNED, ..self.clone() };
        zeros.layout.strides.fill(0);
        zeros.copy_to(self, OutputAttributes { is_widened: false, ..store }, factors)
    }
}
