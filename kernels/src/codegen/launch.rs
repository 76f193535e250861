//! The result of lowering: kernels, their grids and their arguments.

use einsmith_ir::Scalar;
use einsmith_ir::program::Address;
use smallvec::SmallVec;

use super::kernel::{Declaration, Kernel};

/// The maximum size that [`Launch::write_arguments`] writes, which every GPU supports.
pub const MAX_ARGUMENT_BYTES: usize = 4096;

/// The shape of a launch. Blocks are one-dimensional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The number of blocks along x and y.
    pub grid: [u32; 2],
    /// The number of threads in a block.
    pub threads: u32,
    /// The dynamic shared memory of a block, in bytes.
    pub shared_bytes: u32,
}

/// Memory that a launch touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The op's operand with this index.
    Operand(usize),
    /// The op's scalar with this index, whose bits are passed instead of an address.
    Scalar(usize),
    /// This byte offset into the workspace.
    Workspace(usize),
}

/// One run of one kernel.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The kernel.
    pub kernel: Kernel,
    /// The grid and block dimensions.
    pub geometry: Geometry,
    /// The buffer arguments.
    pub buffers: SmallVec<Buffer, 4>,
    /// One of [`list_families`](crate::list_families).
    pub family: &'static str,
    /// The extents and strides that the kernel reads at run time.
    pub(crate) dynamic_arguments: Vec<u8>,
}

impl Launch {
    /// The host memory that it owns.
    pub fn heap_bytes(&self) -> usize {
        self.dynamic_arguments.capacity()
            + self.kernel.declarations.capacity() * size_of::<Declaration>()
            + self.kernel.declarations.iter().map(Declaration::heap_bytes).sum::<usize>()
    }

    /// Writes the kernel's one parameter to the start of `bytes`, and returns its size.
    ///
    /// Padding in `bytes` is not written.
    pub fn write_arguments(
        &self,
        address: impl Fn(Buffer) -> Address,
        alpha: Scalar,
        beta: Scalar,
        bytes: &mut [u8; MAX_ARGUMENT_BYTES],
    ) -> usize {
        let mut length = 0;
        let mut append_bytes = |chunk: &[u8]| {
            bytes[length..][..chunk.len()].copy_from_slice(chunk);
            length += chunk.len();
        };
        append_bytes(&alpha.0);
        append_bytes(&beta.0);
        self.buffers
            .iter()
            .for_each(|&buffer| append_bytes(&(address(buffer) as u64).to_le_bytes()));
        append_bytes(&self.dynamic_arguments);
        length.next_multiple_of(16)
    }
}

/// The launches that compute one contraction, in order.
#[derive(Clone, Debug, Default)]
pub struct LoweredOp {
    /// The launches.
    pub launches: Vec<Launch>,
    /// The size of their workspace, which is aligned to 256 bytes.
    pub workspace_bytes: usize,
}
