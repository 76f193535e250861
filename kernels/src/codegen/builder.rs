//! Collects the declarations and the dynamic arguments of a kernel.

use std::ops::Range;

use einsmith_ir::{DType, Scalar};
use smallvec::SmallVec;

use super::header::Header;
use super::kernel::{Declaration, IntegerSource, Kernel, LayoutSource, ShapeMode};
use super::launch::{Buffer, Geometry, Launch, MAX_ARGUMENT_BYTES};
use super::scalar_function::ScalarFunctionCode;
use crate::layout::{Layout, OperandOffsets, compute_fast_divisor};
use crate::target::Architecture;

/// The bytes of a kernel's parameter that are available for dynamic arguments.
const MAX_DYNAMIC_ARGUMENT_BYTES: usize = MAX_ARGUMENT_BYTES - 128;

/// Most shapes need at most this many bytes of variable-length arguments.
const DEFAULT_VARIABLE_BYTES: usize = 1024;

/// Builds a kernel and the dynamic arguments of its launch together, so that they are consistent.
pub(crate) struct KernelBuilder {
    kernel: Kernel,
    shape_mode: ShapeMode,
    /// The arguments whose indices are compiled into the source.
    fixed: Vec<isize>,
    /// The variable-length arguments that follow, and the indices of their descriptors in `fixed`.
    variable: Vec<isize>,
    descriptors: SmallVec<usize, 16>,
    /// The declaration that stores the index of an epilogue's first buffer, and its buffers.
    epilogue_buffers: Option<(usize, Vec<Buffer>)>,
}

impl KernelBuilder {
    pub fn new(
        architecture: Architecture,
        has_64_bit_offsets: bool,
        shape_mode: ShapeMode,
    ) -> Self {
        let declarations = Vec::with_capacity(96);
        let kernel = Kernel {
            architecture,
            has_64_bit_offsets,
            buffers: 0,
            dynamic_arguments: 0,
            declarations,
        };
        Self {
            kernel,
            shape_mode,
            fixed: Vec::with_capacity(64),
            variable: Vec::with_capacity(256),
            descriptors: SmallVec::new(),
            epilogue_buffers: None,
        }
    }

    pub fn is_dynamic(&self) -> bool {
        self.shape_mode == ShapeMode::Dynamic
    }

    pub fn include_header(&mut self, header: Header) {
        self.kernel.declarations.push(Declaration::Header(header));
    }

    pub fn declare_type(&mut self, name: &'static str, dtype: DType) {
        self.kernel.declarations.push(Declaration::Type(name, dtype));
    }

    /// Declares values that are part of the source, in a dynamic-shape kernel too.
    pub fn declare_constants<const N: usize>(&mut self, values: [(&'static str, usize); N]) {
        let declarations = values.map(|(name, value)| Declaration::Constant(name, value as isize));
        self.kernel.declarations.extend(declarations);
    }

    /// Declares a value that depends on the shape.
    pub fn declare_integer(&mut self, name: &'static str, value: usize) {
        let number = match self.shape_mode {
            ShapeMode::Constant => IntegerSource::Constant(value as u32),
            ShapeMode::Dynamic => {
                self.fixed.push(value as isize);
                IntegerSource::Argument(self.fixed.len() - 1)
            }
        };
        self.kernel.declarations.push(Declaration::IntegerSource(name, number));
    }

    /// Declares a fixed number of dynamic arguments. `name` is the index of the first.
    pub fn declare_arguments(
        &mut self,
        name: &'static str,
        dynamic_arguments: impl Iterator<Item = isize>,
    ) {
        self.declare_constants([(name, self.fixed.len())]);
        self.fixed.extend(dynamic_arguments);
    }

    /// Declares buffers that follow the kernel's own. `name` is the index of the first.
    pub fn append_buffers(&mut self, name: &'static str, buffers: Vec<Buffer>) {
        self.epilogue_buffers = Some((self.kernel.declarations.len(), buffers));
        self.declare_constants([(name, 0)]);
    }

    pub fn declare_scalar_function(&mut self, code: ScalarFunctionCode) {
        self.kernel.declarations.push(Declaration::ScalarFunctionCode(Box::new(code)));
    }

    /// Declares a layout whose index is known only at run time.
    pub fn declare_layout(&mut self, name: &'static str, layout: &Layout) {
        let layout_source = self.try_constant_source(layout).unwrap_or_else(|| {
            let modes = layout.modes.iter().flat_map(|mode| {
                let (factor, shift) = compute_fast_divisor(mode.extent as u32);
                let [a, b, c] = mode.stride.offsets;
                let (predicate, last) =
                    (mode.stride.predicate as isize, mode.boundary_predicate as isize);
                [mode.extent as isize, factor as isize, shift as isize, a, b, c, predicate, last]
            });
            LayoutSource::Decoded(self.append(layout.base_predicate as isize, modes))
        });
        self.kernel.declarations.push(Declaration::Layout(name, layout_source));
    }

    /// Declares a layout that is part of the source, in a dynamic-shape kernel too.
    pub fn declare_constant_layout(&mut self, name: &'static str, layout: &Layout) {
        self.kernel
            .declarations
            .push(Declaration::Layout(name, LayoutSource::Constant(Box::new(layout.clone()))));
    }

    /// Declares a layout for an unrolled loop of `len` iterations. Indices beyond `layout` map to
    /// `padding`.
    pub fn declare_table(
        &mut self,
        name: &'static str,
        layout: &Layout,
        len: usize,
        padding: OperandOffsets,
    ) {
        let layout_source = self.try_constant_source(layout).unwrap_or_else(|| {
            let start = self.fixed.len();
            self.fixed.extend(encode_offsets(layout, 0..len, padding));
            LayoutSource::Table(start)
        });
        self.kernel.declarations.push(Declaration::Layout(name, layout_source));
    }

    /// Like `declare_table`, for a rolled loop of a dynamic-shape kernel that renumbers `indices`
    /// from zero.
    pub fn declare_list(
        &mut self,
        name: &'static str,
        layout: &Layout,
        indices: Range<usize>,
        padding: OperandOffsets,
    ) {
        let layout_source = (self.try_constant_source(&Layout::default())).unwrap_or_else(|| {
            LayoutSource::List(self.append(0, encode_offsets(layout, indices, padding)))
        });
        self.kernel.declarations.push(Declaration::Layout(name, layout_source));
    }

    /// Appends variable-length arguments. Returns the index of their descriptor: start, end and
    /// `base_predicate`.
    fn append(
        &mut self,
        base_predicate: isize,
        dynamic_arguments: impl Iterator<Item = isize>,
    ) -> usize {
        let (descriptor, start) = (self.fixed.len(), self.variable.len());
        self.variable.extend(dynamic_arguments);
        self.fixed.extend([start as isize, self.variable.len() as isize, base_predicate]);
        self.descriptors.push(descriptor);
        descriptor
    }

    fn try_constant_source(&self, layout: &Layout) -> Option<LayoutSource> {
        (!self.is_dynamic()).then(|| LayoutSource::Constant(Box::new(layout.clone())))
    }

    /// Declares a struct whose static members `declare_members` declares.
    pub fn declare_struct(&mut self, name: &'static str, declare_members: impl FnOnce(&mut Self)) {
        self.kernel.declarations.push(Declaration::Struct(name));
        declare_members(self);
        self.kernel.declarations.push(Declaration::End);
    }

    /// Declares the struct `name<number>`, whose static members `declare_members` declares.
    pub fn declare_specialization(
        &mut self,
        name: &'static str,
        number: usize,
        declare_members: impl FnOnce(&mut Self),
    ) {
        self.kernel.declarations.push(Declaration::Specialization(name, number));
        declare_members(self);
        self.kernel.declarations.push(Declaration::End);
    }

    /// Returns `None` if the arguments exceed [`MAX_ARGUMENT_BYTES`].
    pub fn finish(
        self,
        family: &'static str,
        geometry: Geometry,
        mut buffers: SmallVec<Buffer, 4>,
    ) -> Option<Launch> {
        let Self {
            mut kernel,
            fixed: mut dynamic_arguments,
            variable,
            descriptors,
            epilogue_buffers,
            ..
        } = self;
        if let Some((declaration, appended)) = epilogue_buffers
            && let Declaration::Constant(_, first_index) = &mut kernel.declarations[declaration]
        {
            *first_index = buffers.len() as isize;
            buffers.extend(appended);
        }
        let shift = dynamic_arguments.len() as isize;
        descriptors
            .iter()
            .flat_map(|&descriptor| [descriptor, descriptor + 1])
            .for_each(|index| dynamic_arguments[index] += shift);
        dynamic_arguments.extend(variable);
        // Two size dimensions limit the number of distinct kernels, and the smaller one launches
        // faster.
        let width = if kernel.has_64_bit_offsets { 8 } else { 4 };
        let fixed = shift as usize * width;
        let default_size = if descriptors.is_empty() {
            fixed
        } else {
            MAX_DYNAMIC_ARGUMENT_BYTES.min(fixed + DEFAULT_VARIABLE_BYTES)
        };
        let tile_shape = [default_size, MAX_DYNAMIC_ARGUMENT_BYTES];
        let size = tile_shape.into_iter().find(|&size| dynamic_arguments.len() * width <= size)?;
        if 2 * size_of::<Scalar>() + 8 * buffers.len() + size > MAX_ARGUMENT_BYTES {
            return None;
        }
        let mut bytes = Vec::with_capacity(size);
        match kernel.has_64_bit_offsets {
            true => bytes.extend(
                dynamic_arguments.iter().flat_map(|&argument| (argument as i64).to_le_bytes()),
            ),
            false => bytes.extend(
                dynamic_arguments.iter().flat_map(|&argument| (argument as i32).to_le_bytes()),
            ),
        }
        bytes.resize(size, 0);
        (kernel.dynamic_arguments, kernel.buffers) = (size / width, buffers.len());
        Some(Launch { kernel, geometry, buffers, family, dynamic_arguments: bytes })
    }
}

/// Encodes the offsets of `layout` at `indices` as arguments. Indices beyond it map to `padding`.
fn encode_offsets(
    layout: &Layout,
    indices: Range<usize>,
    padding: OperandOffsets,
) -> impl Iterator<Item = isize> {
    let offsets = layout.list_offsets(if indices.is_empty() { 0 } else { indices.end });
    indices.flat_map(move |index| offsets.get(index).unwrap_or(&padding).to_arguments())
}
