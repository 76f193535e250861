//! The [`Driver`] of one NVIDIA GPU.

use std::ffi::{CString, c_void};
use std::panic::resume_unwind;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use einsmith_core::backend::solver::Solver;
use einsmith_core::backend::{Address, DeviceInfo};
use einsmith_core::{Error, Result};
use einsmith_gpu::{Blas, Dnn, Driver, Graph, Nccl, Node, Optional, Stream};
use einsmith_kernels::{Architecture, CostTables, ENTRY_POINT, Geometry, Target};

use crate::api::{self, call, check_memory};
use crate::blas::Cublas;
use crate::blas_api;
use crate::context::Context;
use crate::dnn::{self, Cudnn};
use crate::function::Function;
use crate::graph::CudaGraph;
use crate::nvrtc::Nvrtc;
use crate::solver::{self, Cusolver};
use crate::toolkit::VersionRequirements;

/// One NVIDIA GPU, with one stream.
pub struct Cuda {
    info: DeviceInfo,
    target: Target,
    capability: u32,
    is_integrated: bool,
    requirements: VersionRequirements,
    nvrtc: Nvrtc,
    compiler: String,
    found_cublas: Result<blas_api::Api, String>,
    cublas: Optional<Cublas>,
    cudnn: Optional<Cudnn>,
    cusolver: Optional<Cusolver>,
    context: Arc<Context>,
}

impl Cuda {
    /// Opens the device with this index, or the reason that it is unusable.
    pub fn open(index: usize) -> Result<Self> {
        let device = api::device(index)?;
        let capability = api::capability(device)?;
        let requirements = VersionRequirements {
            driver: Some(api::load()?.version),
            capability: Some(capability),
        };
        let nvrtc = Nvrtc::find(requirements)
            .map_err(|error| Error::Device(format!("no NVRTC: {error}")))?;
        let (context, found_cublas) = std::thread::scope(|scope| {
            // A context takes longer to make than NVRTC and cuBLAS to load, so loading them
            // concurrently is free.
            let load = || {
                nvrtc.start(capability);
                blas_api::Api::find(requirements)
            };
            let loading = std::thread::Builder::new().spawn_scoped(scope, load);
            let context = Context::new(device);
            let found = match loading {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
                Err(_) => load(),
            };
            context.map(|context| (context, found))
        })?;
        let attribute = |attribute| api::attribute(device, attribute);
        let target = Target {
            architecture: Architecture::Cuda(capability),
            warp_size: attribute(Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            costs: CostTables::DEFAULT,
        };
        let description = format!("{}, sm_{capability}", api::describe(device)?);
        Ok(Self {
            info: DeviceInfo { name: format!("cuda:{index}"), description },
            target,
            capability,
            is_integrated: api::is_integrated(device)?,
            requirements,
            compiler: nvrtc.identity(capability),
            nvrtc,
            found_cublas,
            cublas: Optional::new("cuBLAS"),
            cudnn: Optional::new("cuDNN"),
            cusolver: Optional::new("cuSOLVER"),
            context: Arc::new(context),
        })
    }

    /// From Hopper on, a kernel may start while the one before it ends. Each waits for its
    /// predecessors itself, before it touches memory.
    fn overlaps_kernels(&self) -> bool {
        self.capability >= 90
    }
}

impl Driver for Cuda {
    type Function = Function;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        self.context.enter(|| {
            // SAFETY: the context is current.
            let status = unsafe { sys::cuMemAlloc_v2(&mut address, bytes) };
            check_memory("cuMemAlloc_v2", status, &self.info.name, bytes)
        })?;
        Ok(address as Address)
    }

    fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and the call writes two integers.
        self.context.enter(|| unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        // On an integrated GPU, `free` omits the page cache, which the kernel reclaims on demand.
        let available = self.is_integrated.then(einsmith_cpu::query_physical_bytes).flatten();
        Ok(available.unwrap_or(free))
    }

    unsafe fn free(&self, address: Address) {
        // SAFETY: the caller gives the allocation up, and the work on it has run.
        self.context.release(|| unsafe { call!(cuMemFree_v2(address as u64)) });
    }

    unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        let (host, stream) = (source.as_ptr().cast(), self.context.stream);
        // SAFETY: the caller guarantees the validity of `target`, and `source` outlives the wait
        // below.
        let copy =
            || unsafe { call!(cuMemcpyHtoDAsync_v2(target as u64, host, source.len(), stream)) };
        self.context.enter(copy)?;
        // The device reads page-locked or coherent host memory after the call has returned.
        self.synchronize()
    }

    unsafe fn download(&self, source: Address, target: *mut [u8]) -> Result<()> {
        let (host, stream) = (target.cast(), self.context.stream);
        // SAFETY: the caller guarantees the validity of `source`, and `target` outlives the wait
        // below.
        let copy =
            || unsafe { call!(cuMemcpyDtoHAsync_v2(host, source as u64, target.len(), stream)) };
        self.context.enter(copy)?;
        self.synchronize()
    }

    fn compiler(&self) -> &str {
        &self.compiler
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.nvrtc.compile(source, self.capability)
    }

    unsafe fn load(&self, binary: &[u8], shared_bytes: usize) -> Result<Function> {
        let name = CString::new(ENTRY_POINT).expect("the entry point is an identifier");
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let check =
            |function, status| check_memory(function, status, &self.info.name, binary.len());
        // SAFETY: the context is current, and the caller guarantees that `binary` is a whole cubin.
        self.context.enter(|| unsafe {
            let mut module = null_mut();
            check("cuModuleLoadData", sys::cuModuleLoadData(&mut module, binary.as_ptr().cast()))?;
            let mut loaded =
                Function { module, function: null_mut(), context: self.context.clone() };
            let status = sys::cuModuleGetFunction(&mut loaded.function, module, name.as_ptr());
            check("cuModuleGetFunction", status)?;
            call!(cuFuncSetAttribute(loaded.function, limit, shared_bytes as i32))?;
            Ok(loaded)
        })
    }

    unsafe fn launch(
        &self,
        function: &Function,
        geometry: Geometry,
        arguments: &[u8],
    ) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let configuration = sys::CUlaunchConfig {
            gridDimX: geometry.grid[0],
            gridDimY: geometry.grid[1],
            gridDimZ: 1,
            blockDimX: geometry.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes,
            hStream: self.context.stream,
            attrs: &mut overlap,
            numAttrs: self.overlaps_kernels().into(),
        };
        let mut parameter = arguments.as_ptr().cast_mut().cast::<c_void>();
        // SAFETY: the caller guarantees the validity of the launch. The driver only reads the
        // parameter, and has copied it when it returns.
        self.context.enter(|| unsafe {
            call!(cuLaunchKernelEx(&configuration, function.function, &mut parameter, null_mut()))
        })
    }

    unsafe fn create_graph(&self, nodes: Vec<Node<Function>>) -> Result<Box<dyn Graph<Self>>> {
        // SAFETY: the caller guarantees the validity of the nodes.
        Ok(Box::new(unsafe { CudaGraph::new(&self.context, nodes, self.overlaps_kernels())? }))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }

    fn is_idle(&self) -> Result<bool> {
        self.context.is_idle()
    }

    fn nccl(&self) -> Result<Nccl, String> {
        crate::nccl::find_nccl(self.requirements)
    }

    fn with_stream(&self, calls: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        self.context.enter(|| calls(self.context.stream.cast()))
    }

    fn blas(&self) -> Option<&dyn Blas> {
        let found = || self.found_cublas.clone().map_err(Error::Device);
        Some(self.cublas.get(|| Cublas::open(self.context.clone(), found()?))?)
    }

    fn describe_blas(&self) -> String {
        self.found_cublas.as_ref().map(|api| api.info.version.clone()).unwrap_or_default()
    }

    fn dnn(&self) -> Option<&dyn Dnn> {
        let found = || dnn::Api::find(self.requirements).map_err(Error::Device);
        Some(self.cudnn.get(|| Cudnn::open(self.context.clone(), found()?))?)
    }

    fn solver(&self) -> Option<&dyn Solver> {
        let found = || solver::Api::find(self.requirements).map_err(Error::Device);
        Some(self.cusolver.get(|| Cusolver::open(self.context.clone(), found()?))?)
    }
}
