//! The declarations that determine a kernel's source.

use std::hash::{Hash, Hasher};

use einsmith_ir::DType;

use super::header::Header;
use super::scalar_function::ScalarFunctionCode;
use crate::layout::Layout;
use crate::target::Architecture;

/// The name of each kernel's function.
pub const ENTRY_POINT: &str = "contract";

/// Where a kernel reads extents and strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ShapeMode {
    /// In its source: it is specialised to one shape.
    Constant,
    /// In its arguments: it serves many shapes.
    Dynamic,
}

/// A kernel. Equal kernels have equal source, and comparing them is much faster than generating it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(crate) architecture: Architecture,
    /// Whether offsets take 64 bits.
    pub(crate) has_64_bit_offsets: bool,
    pub(crate) buffers: usize,
    pub(crate) dynamic_arguments: usize,
    pub(crate) declarations: Vec<Declaration>,
}

/// One C++ declaration. Names and headers are static text; only numbers come from the user's
/// shapes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Declaration {
    Header(Header),
    Type(&'static str, DType),
    Constant(&'static str, isize),
    /// A function that returns a number.
    IntegerSource(&'static str, IntegerSource),
    /// A function from an index to offsets.
    Layout(&'static str, LayoutSource),
    /// The types and functions that evaluate a scalar function.
    ScalarFunctionCode(Box<ScalarFunctionCode>),
    /// Opens a struct that contains the declarations up to [`Declaration::End`].
    Struct(&'static str),
    /// Opens a specialisation of a struct template with one integer parameter.
    Specialization(&'static str, usize),
    End,
}

impl Declaration {
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Layout(_, LayoutSource::Constant(_)) => size_of::<Layout>(),
            Self::ScalarFunctionCode(_) => size_of::<ScalarFunctionCode>(),
            _ => 0,
        }
    }
}

/// Omits names, which are most of a kernel's bytes and rarely distinguish kernels.
impl Hash for Declaration {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Header(header) => header.hash(state),
            Self::Type(_, dtype) => dtype.hash(state),
            Self::ScalarFunctionCode(code) => code.hash(state),
            Self::Constant(_, value) => value.hash(state),
            Self::IntegerSource(_, number @ IntegerSource::Constant(_)) => number.hash(state),
            Self::Layout(_, LayoutSource::Constant(layout)) => layout.hash(state),
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IntegerSource {
    Constant(u32),
    Argument(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LayoutSource {
    Constant(Box<Layout>),
    /// The index of the first argument of a table of offsets.
    Table(usize),
    /// The index of the argument that stores the start of such a table.
    List(usize),
    /// The index of three arguments: the start and end of the modes, and the base predicate.
    Decoded(usize),
}
