//! cuDNN 8 or 9, on the device's stream, through the convolution functions that the two share.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::libraryPropertyType;
use cudarc::driver::sys::CUstream;
use einsmith_core::backend::{Address, LibraryInfo};
use einsmith_core::{DType, Error, Result, Scalar};
use einsmith_gpu::{DenseConvolution, Dnn, DnnAlgorithm, Library};
use einsmith_ir::convolution::{W, X, Y};
use parking_lot::Mutex;

use crate::blas_api::{Status, get_cublaslt_version};
use crate::context::Context;
use crate::toolkit::{SupportMatrix, TOOLKIT, Version, VersionRequirements};

/// A handle or a descriptor.
type Object = *mut c_void;

/// Each major version, best first, and the sublibraries that it opens by name. It aborts without
/// one.
const VERSIONS: [(i32, &[&str]); 2] = [
    (9, &["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"]),
    (8, &["ops_infer", "ops_train", "cnn_infer", "cnn_train"]),
];

/// The sublibraries that only later releases have, and also open by name.
const OPTIONAL_SUBLIBRARIES: [&str; 1] = ["engines_tensor_ir"];

const SUPPORT: SupportMatrix =
    SupportMatrix { drops_pre_turing: Version::new(9, 11), adds_blackwell: Version::new(9, 7) };

const CROSS_CORRELATION: c_int = 1;
const TENSOR_OP_MATH: c_int = 1;
/// The default would allow TF32.
const FMA_MATH: c_int = 3;

/// For each of [`PASSES`], the implicit GEMMs that use no atomics.
const ALGORITHMS: [&[c_int]; 3] = [&[1, 0], &[1], &[1]];

einsmith_gpu::functions! {
    struct Build {
        fn cudnnGetProperty(property: libraryPropertyType, value: *mut c_int) -> Status;
        fn cudnnGetCudartVersion() -> usize;
    }
}

einsmith_gpu::functions! {
    struct Functions {
        fn cudnnGetErrorString(status: Status) -> *const c_char;
        fn cudnnCreate(handle: *mut Object) -> Status;
        fn cudnnDestroy(handle: Object) -> Status;
        fn cudnnSetStream(handle: Object, stream: CUstream) -> Status;
        fn cudnnCreateTensorDescriptor(tensor: *mut Object) -> Status;
        fn cudnnCreateFilterDescriptor(filter: *mut Object) -> Status;
        fn cudnnCreateConvolutionDescriptor(convolution: *mut Object) -> Status;
        fn cudnnDestroyTensorDescriptor(tensor: Object) -> Status;
        fn cudnnDestroyFilterDescriptor(filter: Object) -> Status;
        fn cudnnDestroyConvolutionDescriptor(convolution: Object) -> Status;
        fn cudnnSetTensorNdDescriptor(
            tensor: Object, dtype: c_int, rank: c_int, shape: *const c_int, strides: *const c_int,
        ) -> Status;
        fn cudnnSetFilterNdDescriptor(
            filter: Object, dtype: c_int, channels_last: c_int, rank: c_int, shape: *const c_int,
        ) -> Status;
        fn cudnnSetConvolutionNdDescriptor(
            convolution: Object, dimensions: c_int, padding: *const c_int, stride: *const c_int,
            dilation: *const c_int, mode: c_int, compute: c_int,
        ) -> Status;
        fn cudnnSetConvolutionGroupCount(convolution: Object, groups: c_int) -> Status;
        fn cudnnSetConvolutionMathType(convolution: Object, math: c_int) -> Status;
    }
}

/// The passes share their signatures. The weights come first in the input gradient's.
const PASSES: [(&str, [usize; 3]); 3] =
    [("Forward", [X, W, Y]), ("BackwardData", [W, Y, X]), ("BackwardFilter", [X, Y, W])];
type WorkspaceSize = unsafe extern "C" fn(
    handle: Object,
    first: Object,
    second: Object,
    convolution: Object,
    result: Object,
    algorithm: c_int,
    bytes: *mut usize,
) -> Status;
type Convolve = unsafe extern "C" fn(
    handle: Object,
    alpha: *const Scalar,
    first: Object,
    at_first: Address,
    second: Object,
    at_second: Address,
    convolution: Object,
    algorithm: c_int,
    workspace: Address,
    bytes: usize,
    beta: *const Scalar,
    result: Object,
    at_result: Address,
) -> Status;

/// The library, before a handle is created for a device.
pub(crate) struct Api {
    pub info: LibraryInfo,
    functions: Functions,
    passes: Vec<(WorkspaceSize, Convolve)>,
}

impl Api {
    pub fn find(requirements: VersionRequirements) -> Result<Self, String> {
        let names = VERSIONS.map(|(major, _)| format!("libcudnn.so.{major}"));
        let older = if requirements.is_before_turing() {
            "'nvidia-cudnn-cu12<9.11'"
        } else {
            "nvidia-cudnn-cu12"
        };
        requirements.find(&names, ["nvidia-cudnn-cu13", older], |library| {
            let is_named = |name: &String| library.path().ends_with(name);
            let (major, sublibraries) = VERSIONS[names.iter().position(is_named).unwrap_or(0)];
            let file = |sublibrary: &str| {
                library.path().with_file_name(format!("libcudnn_{sublibrary}.so.{major}"))
            };
            // SAFETY: it is a part of NVIDIA's library.
            let open = |sublibrary: &&str| unsafe { Library::open(&file(sublibrary)) };
            // The first sublibrary is asked directly. A call through `library` would load it
            // permanently, and if this cuDNN is then skipped, the next would be given that
            // sublibrary.
            let first = open(&sublibraries[0])?;
            let build = Build::bind(&first)?;
            // SAFETY: the calls need no handle.
            let (version, cuda) = unsafe {
                (Version::read(build.cudnnGetProperty), (build.cudnnGetCudartVersion)() / 1000)
            };
            requirements
                .check_driver(cuda as i32)
                .and(requirements.check_device(version, SUPPORT))?;
            let later = OPTIONAL_SUBLIBRARIES.iter().filter(|sublibrary| file(sublibrary).exists());
            let sublibraries =
                sublibraries.iter().chain(later).map(open).collect::<Result<Vec<_>, _>>()?;
            let functions = Functions::bind(&library)?;
            // SAFETY: the signatures are those in `cudnn.h`.
            let passes = PASSES.map(|(pass, _)| unsafe {
                let size = library.function(&format!("cudnnGetConvolution{pass}WorkspaceSize"))?;
                Ok((size, library.function(&format!("cudnnConvolution{pass}"))?))
            });
            let passes = passes.into_iter().collect::<Result<_, String>>()?;
            let cublaslt = [format!("libcublasLt.so.{cuda}")];
            // SAFETY: cuBLASLt is NVIDIA's library.
            unsafe { TOOLKIT.find(&cublaslt, |found| get_cublaslt_version(&found, requirements)) }
                .map_err(|error| format!("it needs cuBLAS {cuda}: {error}"))?;
            sublibraries.into_iter().for_each(Library::leak);
            Ok(Self { info: version.of(&library), functions, passes })
        })
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuDNN returns a static string for any value.
        let text = unsafe { CStr::from_ptr((self.functions.cudnnGetErrorString)(status)) };
        Err(Error::Device(format!("cuDNN failed: {}", text.to_string_lossy())))
    }
}

/// A handle, and descriptors that are set for each call.
struct Handles {
    handle: Object,
    tensors: [Object; 3],
    convolution: Object,
}

pub(crate) struct Cudnn {
    api: Api,
    handles: Mutex<Handles>,
    context: Arc<Context>,
}

// SAFETY: the objects are used under their lock, with their context current.
unsafe impl Send for Cudnn {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cudnn {}

impl Cudnn {
    pub fn open(context: Arc<Context>, api: Api) -> Result<Self> {
        let handles =
            Handles { handle: null_mut(), tensors: [null_mut(); 3], convolution: null_mut() };
        let this = Self { api, handles: Mutex::new(handles), context };
        // SAFETY: the context is current, the stream outlives the handle, and `Drop` destroys all.
        this.context.enter(|| unsafe {
            let (api, f) = (&this.api, &this.api.functions);
            let Handles { handle, tensors, convolution } = &mut *this.handles.lock();
            api.check((f.cudnnCreate)(handle))?;
            api.check((f.cudnnSetStream)(*handle, this.context.stream))?;
            api.check((f.cudnnCreateTensorDescriptor)(&mut tensors[X]))?;
            api.check((f.cudnnCreateFilterDescriptor)(&mut tensors[W]))?;
            api.check((f.cudnnCreateTensorDescriptor)(&mut tensors[Y]))?;
            api.check((f.cudnnCreateConvolutionDescriptor)(convolution))
        })?;
        Ok(this)
    }

    /// Calls `call` in the context, with the descriptors set to `dense`.
    fn with_descriptors<T>(
        &self,
        dense: &DenseConvolution,
        call: impl FnOnce(&Handles) -> Result<T>,
    ) -> Result<T> {
        let (api, f, handles) = (&self.api, &self.api.functions, self.handles.lock());
        let DenseConvolution { dtype, shapes, stride, padding, dilation, .. } = dense;
        let [stored, compute] = [*dtype, dtype.accumulator()].map(|dtype| match dtype {
            DType::F64 => 1,
            DType::F16 => 2,
            DType::Bf16 => 9,
            _ => 0,
        });
        let math =
            if *dtype == DType::F32 && !dense.allows_tf32 { FMA_MATH } else { TENSOR_OP_MATH };
        let (rank, Handles { tensors, convolution, .. }) = (shapes[X].len() as c_int, &*handles);
        // SAFETY: the descriptors are locked, and each array has the length that is passed with it.
        self.context.enter(|| unsafe {
            for role in [X, Y] {
                let (shape, strides) = (shapes[role].as_ptr(), dense.strides(role));
                api.check((f.cudnnSetTensorNdDescriptor)(
                    tensors[role],
                    stored,
                    rank,
                    shape,
                    strides.as_ptr(),
                ))?;
            }
            let (format, shape) = (dense.channels_last.into(), shapes[W].as_ptr());
            api.check((f.cudnnSetFilterNdDescriptor)(tensors[W], stored, format, rank, shape))?;
            let [padding, stride, dilation] = [padding, stride, dilation].map(|list| list.as_ptr());
            let set = f.cudnnSetConvolutionNdDescriptor;
            api.check(set(
                *convolution,
                rank - 2,
                padding,
                stride,
                dilation,
                CROSS_CORRELATION,
                compute,
            ))?;
            api.check((f.cudnnSetConvolutionGroupCount)(*convolution, dense.groups))?;
            api.check((f.cudnnSetConvolutionMathType)(*convolution, math))?;
            call(&handles)
        })
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        let (f, Handles { handle, tensors: [x, w, y], convolution }) =
            (&self.api.functions, self.handles.get_mut());
        let handles = [
            (f.cudnnDestroyTensorDescriptor, *x),
            (f.cudnnDestroyFilterDescriptor, *w),
            (f.cudnnDestroyTensorDescriptor, *y),
            (f.cudnnDestroyConvolutionDescriptor, *convolution),
            (f.cudnnDestroy, *handle),
        ];
        let mut created = handles.into_iter().filter(|(_, object)| !object.is_null());
        // SAFETY: the objects are exclusively owned, and their work has run.
        self.context.release(|| unsafe {
            created.try_for_each(|(destroy, object)| self.api.check(destroy(object)))
        });
    }
}

impl Dnn for Cudnn {
    fn list_algorithms(&self, dense: &DenseConvolution) -> Vec<DnnAlgorithm> {
        let pass = dense.pass as usize;
        let query = |&id: &c_int| {
            let listed =
                self.with_descriptors(dense, |Handles { handle, tensors, convolution }| {
                    let ([first, second, result], mut bytes) =
                        (PASSES[pass].1.map(|role| tensors[role]), 0);
                    let size = self.api.passes[pass].0;
                    // SAFETY: the descriptors are set, and the call writes one size.
                    self.api.check(unsafe {
                        size(*handle, first, second, *convolution, result, id, &mut bytes)
                    })?;
                    Ok(DnnAlgorithm { id: id as u64, workspace_bytes: bytes })
                });
            listed
                .inspect_err(|error| tracing::debug!(?dense, id, %error, "cuDNN rejected the call"))
                .ok()
        };
        ALGORITHMS[pass].iter().filter_map(query).collect()
    }

    unsafe fn convolve(
        &self,
        dense: &DenseConvolution,
        DnnAlgorithm { id, workspace_bytes }: DnnAlgorithm,
        addresses: [Address; 3],
        workspace: Address,
    ) -> Result<()> {
        let ([a, b, c], convolve) =
            (PASSES[dense.pass as usize].1, self.api.passes[dense.pass as usize].1);
        let one = Scalar::one(dense.dtype.accumulator());
        self.with_descriptors(dense, |Handles { handle, tensors, convolution }| {
            // SAFETY: the caller guarantees the validity of the addresses, and the factors are read
            // during the call.
            #[rustfmt::skip]
            let status = unsafe {
                convolve(
                    *handle, &one, tensors[a], addresses[a], tensors[b], addresses[b],
                    *convolution, id as c_int, workspace, workspace_bytes,
                    &Scalar::ZERO, tensors[c], addresses[c],
                )
            };
            self.api.check(status)
        })
    }
}
