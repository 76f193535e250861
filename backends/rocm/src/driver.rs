//! The [`Driver`] of one AMD GPU.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use einsmith_core::backend::{Address, DeviceInfo};
use einsmith_core::{Error, Result};
use einsmith_gpu::{Blas, Dnn, Driver, Graph, Nccl, Node, Optional, Stream};
use einsmith_kernels::{Architecture, CostTables, ENTRY_POINT, Geometry, Target};

use crate::blas::{Handle, ROCBLAS};
use crate::compiler::{Compiler, parse_architecture};
use crate::dnn::MiopenHandle;
use crate::function::Function;
use crate::graph::{self, HipGraph};
use crate::policy::LibraryPolicy;
use crate::runtime::{DeviceProperties, Queue, Runtime, hip};
use crate::sys::*;

/// One AMD GPU.
pub struct Rocm {
    info: DeviceInfo,
    target: Target,
    architecture: String,
    compiler: Compiler,
    queue: Arc<Queue>,
    blas: Optional<Handle>,
    dnn: Optional<MiopenHandle>,
}

impl Rocm {
    /// Opens the GPU with this index, or the reason that it is unusable.
    pub fn open(index: usize) -> Result<Self> {
        let runtime = Runtime::get()?;
        let DeviceProperties {
            index,
            name,
            architecture,
            warp_size,
            multiprocessors,
            shared_bytes,
            ..
        } = runtime.query_properties(index)?;
        let number = parse_architecture(&architecture, runtime.release)?;
        let description = format!("{name}, {architecture}");
        Ok(Self {
            info: DeviceInfo { name: format!("rocm:{index}"), description },
            target: Target {
                architecture: Architecture::Amd(number),
                warp_size,
                multiprocessors,
                shared_bytes,
                costs: CostTables::DEFAULT,
            },
            architecture,
            compiler: Compiler::new(number)?,
            queue: Arc::new(Queue::new(&runtime.api, index)?),
            blas: Optional::new("rocBLAS"),
            dnn: Optional::new("MIOpen"),
        })
    }

    /// Copies after all earlier work, and waits for the copy.
    ///
    /// # Safety
    /// Both addresses are valid for `bytes`, on the sides that `kind` names.
    unsafe fn copy(
        &self,
        target: *mut c_void,
        source: *const c_void,
        bytes: usize,
        kind: hipMemcpyKind,
    ) -> Result<()> {
        let (_device_guard, Queue { api, stream, .. }) = (self.queue.enter()?, &*self.queue);
        // SAFETY: the caller guarantees the validity of the addresses.
        unsafe { hip!(api, hipMemcpyWithStream(target, source, bytes, kind, *stream)) }
    }
}

impl Driver for Rocm {
    type Function = Function;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (_device_guard, mut address) = (self.queue.enter()?, null_mut());
        // SAFETY: it writes one pointer.
        let status = unsafe { (self.queue.api.hipMalloc)(&mut address, bytes) };
        match self.queue.api.check("hipMalloc", status) {
            Err(_) if status == hipErrorOutOfMemory => {
                Err(Error::OutOfMemory { device: self.info.name.clone(), bytes })
            }
            result => result.map(|()| address as Address),
        }
    }

    fn free_bytes(&self) -> Result<usize> {
        let (_device_guard, mut free, mut total) = (self.queue.enter()?, 0, 0);
        // SAFETY: it writes two integers.
        unsafe { hip!(self.queue.api, hipMemGetInfo(&mut free, &mut total))? };
        Ok(free)
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the caller guarantees the validity of the address.
        self.queue.release(|| unsafe { hip!(self.queue.api, hipFree(address as _)) });
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller guarantees the validity of the target.
        unsafe {
            self.copy(target as _, source.as_ptr().cast(), source.len(), hipMemcpyHostToDevice)
        }
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        let bytes = target.len();
        // SAFETY: the caller guarantees the validity of both.
        unsafe { self.copy(target.cast(), source as _, bytes, hipMemcpyDeviceToHost) }
    }

    fn compiler(&self) -> &str {
        &self.compiler.identity
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.compiler.compile(source)
    }

    /// HIP lets every kernel use all of a block's shared memory.
    unsafe fn load(&self, binary: &[u8], _shared_bytes: usize) -> Result<Function> {
        let (_device_guard, api) = (self.queue.enter()?, self.queue.api);
        let name = CString::new(ENTRY_POINT).expect("the name holds no zero");
        let (mut module, image) = (hipModule_t::default(), Box::<[u8]>::from(binary));
        // SAFETY: the caller guarantees the validity of the binary, and each call writes one
        // handle.
        unsafe {
            hip!(api, hipModuleLoadData(&mut module, image.as_ptr().cast()))?;
            let queue = self.queue.clone();
            let mut loaded =
                Function { function: hipFunction_t::default(), module, _image: image, queue };
            hip!(api, hipModuleGetFunction(&mut loaded.function, module, name.as_ptr()))?;
            Ok(loaded)
        }
    }

    unsafe fn launch(
        &self,
        function: &Function,
        geometry: Geometry,
        arguments: &[u8],
    ) -> Result<()> {
        let Geometry { grid: [x, y], threads, shared_bytes } = geometry;
        if x.checked_mul(threads).is_none() {
            let error =
                format!("HIP cannot launch {x} blocks of {threads}: the limit is 2³² threads");
            return Err(Error::Limit(error));
        }
        let (_device_guard, Queue { api, stream, .. }) = (self.queue.enter()?, &*self.queue);
        let (kernel, parameters) = (function.function, &mut (arguments.as_ptr() as *mut c_void));
        let launch = api.hipModuleLaunchKernel;
        // SAFETY: the caller guarantees the validity of the launch, and HIP copies the parameter
        // during the call.
        api.check("hipModuleLaunchKernel", unsafe {
            launch(kernel, x, y, 1, threads, 1, 1, shared_bytes, *stream, parameters, null_mut())
        })
    }

    unsafe fn create_graph(&self, nodes: Vec<Node<Function>>) -> Result<Box<dyn Graph<Self>>> {
        // SAFETY: the caller guarantees the validity of the nodes.
        Ok(Box::new(unsafe { HipGraph::new(&self.queue, nodes)? }))
    }

    fn graph_headroom_bytes(&self) -> usize {
        graph::HEADROOM_BYTES
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    fn is_idle(&self) -> Result<bool> {
        self.queue.is_idle()
    }

    fn nccl(&self) -> Result<Nccl, String> {
        crate::rccl::find_rccl()
    }

    fn with_stream(&self, calls: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        let _device_guard = self.queue.enter()?;
        calls(self.queue.stream.0)
    }

    fn blas(&self) -> Option<&dyn Blas> {
        Some(self.blas.get(|| {
            Handle::new(&self.queue, &self.architecture, LibraryPolicy::new(&self.target))
        })?)
    }

    fn describe_blas(&self) -> String {
        let version = ROCBLAS.as_ref().map_or("", |rocblas| &rocblas.info.version);
        format!("{version} {:?}", LibraryPolicy::new(&self.target).hipblaslt_override)
    }

    fn dnn(&self) -> Option<&dyn Dnn> {
        Some(self.dnn.get(|| {
            MiopenHandle::new(&self.queue, &self.architecture, LibraryPolicy::new(&self.target))
        })?)
    }
}
