//! The [`Driver`] of an emulated GPU.

use einsmith_core::backend::{Address, DeviceInfo};
use einsmith_core::{Error, Result};
use einsmith_gpu::{Blas, Dnn, Driver, Graph, Node};
use einsmith_kernels::{Geometry, Target};

use crate::memory::{Memory, pointer};
use crate::runtime::{self, Function};
use crate::{compiler, graph};

/// An emulated GPU. Each call has taken effect by the time that it returns.
pub struct Emulator {
    info: DeviceInfo,
    target: Target,
    pub(crate) memory: Memory,
    has_blas: bool,
}

impl Emulator {
    /// A GPU like `target`, with 4 GiB of memory and a GEMM library.
    pub fn new(target: Target) -> Self {
        let description =
            format!("emulated {:x?}, warp size {}", target.architecture, target.warp_size);
        let info = DeviceInfo { name: "emulator".into(), description };
        Self { info, target, memory: Memory::new(4 << 30), has_blas: true }
    }

    /// Sets the size of its memory, in bytes.
    pub fn with_memory(self, bytes: usize) -> Self {
        Self { memory: Memory::new(bytes), ..self }
    }

    /// Removes its GEMM library.
    pub fn without_blas(self) -> Self {
        Self { has_blas: false, ..self }
    }

    fn check_copy(&self, address: Address, bytes: usize) -> Result<()> {
        let result = if bytes == 0 { Ok(()) } else { self.memory.check(address, bytes) };
        result.map_err(|access| Error::Device(format!("a copy accesses {access}")))
    }
}

impl Driver for Emulator {
    type Function = Function;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let address = self.memory.allocate(bytes);
        address.ok_or_else(|| Error::OutOfMemory { device: self.info.name.clone(), bytes })
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.memory.free_bytes())
    }

    unsafe fn free(&self, address: Address) {
        assert!(self.memory.free(address), "{address:#x} is freed but not allocated");
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        self.check_copy(target, source.len())?;
        // SAFETY: the target has been checked.
        unsafe { pointer(target).copy_from(source.as_ptr(), source.len()) };
        Ok(())
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        self.check_copy(source, target.len())?;
        // SAFETY: the source has been checked, and the caller guarantees the validity of the
        // target.
        unsafe { pointer(source).copy_to(target.cast(), target.len()) };
        Ok(())
    }

    fn compiler(&self) -> &str {
        &compiler::IDENTITY
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        compiler::compile(source)
    }

    unsafe fn load(&self, binary: &[u8], shared_bytes: usize) -> Result<Function> {
        let limit = self.target.shared_bytes;
        if shared_bytes > limit {
            let error =
                format!("a kernel asks for {shared_bytes} bytes of shared memory, of {limit}");
            return Err(Error::Device(error));
        }
        // SAFETY: the caller guarantees the validity of the binary.
        unsafe { Function::load(binary, shared_bytes) }
    }

    unsafe fn launch(
        &self,
        function: &Function,
        geometry: Geometry,
        arguments: &[u8],
    ) -> Result<()> {
        let Geometry { grid: [width, height], threads, shared_bytes } = geometry;
        let fits = (1..1 << 31).contains(&width)
            && (1..1 << 16).contains(&height)
            && (1..=1024).contains(&threads)
            && shared_bytes as usize <= function.shared_bytes;
        let result = if !fits {
            Err("it exceeds a GPU's limits".into())
        } else if arguments.len() < function.argument_bytes {
            Err(format!("it passes {} bytes of {}", arguments.len(), function.argument_bytes))
        } else {
            // SAFETY: the arguments are long enough, and the caller guarantees the validity of
            // their contents.
            unsafe {
                runtime::launch(function, geometry, arguments, self.target.warp_size, &self.memory)
            }
        };
        result.map_err(|error| Error::Device(format!("a launch of {geometry:?} failed: {error}")))
    }

    unsafe fn create_graph(&self, nodes: Vec<Node<Function>>) -> Result<Box<dyn Graph<Self>>> {
        Ok(Box::new(graph::EmulatedGraph::new(nodes)?))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn blas(&self) -> Option<&dyn Blas> {
        self.has_blas.then_some(self)
    }

    fn dnn(&self) -> Option<&dyn Dnn> {
        Some(self)
    }
}
