//! cuSOLVER, on the device's stream.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{cublasFillMode_t, cudaDataType, libraryPropertyType};
use cudarc::driver::sys::CUstream;
use einsmith_core::backend::solver::{Factorisation, Kind, Solver, Spectrum};
use einsmith_core::backend::{Address, LibraryInfo};
use einsmith_core::{DType, Error, Result};
use einsmith_ir::workspace::WORKSPACE_ALIGNMENT;
use parking_lot::Mutex;

use crate::api::call;
use crate::blas_api::{Status, get_cublaslt_version, get_cuda_types};
use crate::context::Context;
use crate::toolkit::{SupportMatrix, Version, VersionRequirements};

type Handle = *mut c_void;

/// 11.7.1 is of CUDA 12.6, and 11.7.2 of 12.8.
const SUPPORT: SupportMatrix = SupportMatrix {
    drops_pre_turing: Version::new(12, 0),
    adds_blackwell: Version { major: 11, minor: 7, patch: 2 },
};

/// `CUSOLVER_EIG_MODE_VECTOR`, and the flag for thin factors.
const WITH_VECTORS: c_int = 1;
const THIN: c_int = 1;
/// The same flag for the SVD by QR iteration.
const THIN_JOB: i8 = b'S' as i8;
/// Null stands for the default algorithms.
const DEFAULTS: *mut c_void = null_mut();

einsmith_gpu::functions! {
    struct Functions {
        fn cusolverGetProperty(property: libraryPropertyType, value: *mut c_int) -> Status;
        fn cusolverDnCreate(handle: *mut Handle) -> Status;
        fn cusolverDnDestroy(handle: Handle) -> Status;
        fn cusolverDnSetStream(handle: Handle, stream: CUstream) -> Status;
        fn cusolverDnXgeqrf_bufferSize(
            handle: Handle, parameters: *mut c_void, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_tau: cudaDataType, tau: Address,
            compute: cudaDataType, on_device: *mut usize, on_host: *mut usize,
        ) -> Status;
        fn cusolverDnXgeqrf(
            handle: Handle, parameters: *mut c_void, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_tau: cudaDataType, tau: Address,
            compute: cudaDataType, on_device: Address, device_bytes: usize,
            on_host: *mut c_void, host_bytes: usize, info: Address,
        ) -> Status;
        fn cusolverDnXgesvdp_bufferSize(
            handle: Handle, parameters: *mut c_void, mode: c_int, thin: c_int, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_s: cudaDataType, s: Address,
            type_u: cudaDataType, u: Address, ldu: i64, type_v: cudaDataType, v: Address, ldv: i64,
            compute: cudaDataType, on_device: *mut usize, on_host: *mut usize,
        ) -> Status;
        fn cusolverDnXgesvdp(
            handle: Handle, parameters: *mut c_void, mode: c_int, thin: c_int, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_s: cudaDataType, s: Address,
            type_u: cudaDataType, u: Address, ldu: i64, type_v: cudaDataType, v: Address, ldv: i64,
            compute: cudaDataType, on_device: Address, device_bytes: usize,
            on_host: *mut c_void, host_bytes: usize, info: Address, perturbation: *mut f64,
        ) -> Status;
        fn cusolverDnXgesvd_bufferSize(
            handle: Handle, parameters: *mut c_void, job_u: i8, job_vh: i8, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_s: cudaDataType, s: Address,
            type_u: cudaDataType, u: Address, ldu: i64, type_vh: cudaDataType, vh: Address, ldvh: i64,
            compute: cudaDataType, on_device: *mut usize, on_host: *mut usize,
        ) -> Status;
        fn cusolverDnXgesvd(
            handle: Handle, parameters: *mut c_void, job_u: i8, job_vh: i8, m: i64, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_s: cudaDataType, s: Address,
            type_u: cudaDataType, u: Address, ldu: i64, type_vh: cudaDataType, vh: Address, ldvh: i64,
            compute: cudaDataType, on_device: Address, device_bytes: usize,
            on_host: *mut c_void, host_bytes: usize, info: Address,
        ) -> Status;
        fn cusolverDnXsyevd_bufferSize(
            handle: Handle, parameters: *mut c_void, mode: c_int, triangle: cublasFillMode_t, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_w: cudaDataType, w: Address,
            compute: cudaDataType, on_device: *mut usize, on_host: *mut usize,
        ) -> Status;
        fn cusolverDnXsyevd(
            handle: Handle, parameters: *mut c_void, mode: c_int, triangle: cublasFillMode_t, n: i64,
            type_a: cudaDataType, a: Address, lda: i64, type_w: cudaDataType, w: Address,
            compute: cudaDataType, on_device: Address, device_bytes: usize,
            on_host: *mut c_void, host_bytes: usize, info: Address,
        ) -> Status;
    }
}

/// The functions that form Q from its reflectors, of which each type has its own.
const FORM_Q: [(DType, &str); 4] = [
    (DType::F32, "cusolverDnSorgqr"),
    (DType::F64, "cusolverDnDorgqr"),
    (DType::C64, "cusolverDnCungqr"),
    (DType::C128, "cusolverDnZungqr"),
];
type FormQSize = unsafe extern "C" fn(
    Handle,
    c_int,
    c_int,
    c_int,
    Address,
    c_int,
    Address,
    *mut c_int,
) -> Status;
type FormQ = unsafe extern "C" fn(
    Handle,
    c_int,
    c_int,
    c_int,
    Address,
    c_int,
    Address,
    Address,
    c_int,
    Address,
) -> Status;

/// The library, before a handle is created for a device.
pub(crate) struct Api {
    pub info: LibraryInfo,
    functions: Functions,
    form_q: Vec<(DType, FormQSize, FormQ)>,
}

impl Api {
    pub fn find(requirements: VersionRequirements) -> Result<Self, String> {
        // Its own major version is one below CUDA's.
        let names =
            requirements.list_library_names(|major| format!("libcusolver.so.{}", major - 1));
        requirements.find(&names, ["nvidia-cusolver", "nvidia-cusolver-cu12"], |library| {
            let functions = Functions::bind(&library)?;
            // SAFETY: these are the signatures in `cusolverDn.h`.
            let form_q = FORM_Q.map(|(dtype, name)| unsafe {
                Ok((
                    dtype,
                    library.function(&format!("{name}_bufferSize"))?,
                    library.function(name)?,
                ))
            });
            let form_q = form_q.into_iter().collect::<Result<_, String>>()?;
            // SAFETY: the function writes one integer.
            let version = unsafe { Version::read(functions.cusolverGetProperty) };
            requirements.check_device(version, SUPPORT)?;
            // The loader may give it another installation's cuBLAS.
            get_cublaslt_version(&library, requirements)
                .map_err(|error| format!("its cuBLAS {error}"))?;
            Ok(Self { info: version.of(&library), functions, form_q })
        })
    }
}

fn check(function: &str, status: Status) -> Result<()> {
    // The library has no function that names a status.
    let text = match status {
        0 => return Ok(()),
        1 => "not initialised",
        2 => "an allocation failed",
        3 => "an invalid value",
        6 => "a kernel did not run",
        7 => "an internal error",
        _ => "another error",
    };
    Err(Error::Device(format!("{function} failed: {text} (cuSOLVER status {status})")))
}

pub(crate) struct Cusolver {
    api: Api,
    handle: Mutex<Handle>,
    context: Arc<Context>,
}

// SAFETY: the handle is used under its lock, with its context current.
unsafe impl Send for Cusolver {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cusolver {}

/// The workspace of one factorisation. On the device, the status and the values come before the
/// library's own.
struct WorkspaceSizes {
    values_bytes: usize,
    device_bytes: usize,
    host_bytes: usize,
}

impl Cusolver {
    pub fn open(context: Arc<Context>, api: Api) -> Result<Self> {
        let (f, mut handle) = (api.functions, null_mut());
        // SAFETY: the context is current, and `Drop` destroys the handle.
        let create = || unsafe { check("cusolverDnCreate", (f.cusolverDnCreate)(&mut handle)) };
        context.enter(create)?;
        let this = Self { api, handle: Mutex::new(handle), context };
        // SAFETY: the handle is new, and the stream outlives it.
        let set_stream = || unsafe { (f.cusolverDnSetStream)(handle, this.context.stream) };
        this.context.enter(|| check("cusolverDnSetStream", set_stream()))?;
        Ok(this)
    }

    fn get_form_q(&self, dtype: DType) -> Result<(FormQSize, FormQ)> {
        let found = self.api.form_q.iter().find(|entry| entry.0 == dtype);
        found
            .map(|entry| (entry.1, entry.2))
            .ok_or_else(|| Error::Device(format!("cuSOLVER has no {dtype}")))
    }

    /// The context is current.
    fn query_workspace_sizes(&self, handle: Handle, job: Factorisation) -> Result<WorkspaceSizes> {
        let Factorisation { kind, dtype, rows, columns, polar } = job;
        let (f, [m, n], inner) =
            (&self.api.functions, [rows, columns].map(i64::from), rows.min(columns));
        let (t, real) = (get_cuda_types(dtype, false)?.0, get_cuda_types(dtype.real(), false)?.0);
        let (mut device_bytes, mut host_bytes, mut elements) = (0, 0, 0);
        let (device, host, lower) =
            (&raw mut device_bytes, &raw mut host_bytes, cublasFillMode_t::CUBLAS_FILL_MODE_LOWER);
        // SAFETY: the queries write their sizes, and touch no matrix.
        #[rustfmt::skip]
        check("a workspace query", unsafe {
            match kind {
                Kind::Qr => {
                    let size = self.get_form_q(dtype)?.0;
                    check("orgqr's workspace query", size(handle, rows, inner, inner, 0, rows, 0, &mut elements))?;
                    (f.cusolverDnXgeqrf_bufferSize)(handle, DEFAULTS, m, n, t, 0, m, t, 0, t, device, host)
                }
                Kind::Svd if !polar => (f.cusolverDnXgesvd_bufferSize)(
                    handle, DEFAULTS, THIN_JOB, THIN_JOB, m, n, t, 0, m, real, 0, t, 0, m, t, 0, n, t,
                    device, host,
                ),
                Kind::Svd => (f.cusolverDnXgesvdp_bufferSize)(
                    handle, DEFAULTS, WITH_VECTORS, THIN, m, n, t, 0, m, real, 0, t, 0, m, t, 0, n, t,
                    device, host,
                ),
                Kind::Eigh => (f.cusolverDnXsyevd_bufferSize)(
                    handle, DEFAULTS, WITH_VECTORS, lower, n, t, 0, n, real, 0, t, device, host,
                ),
            }
        })?;
        let elements = usize::try_from(elements)
            .map_err(|_| Error::Device("orgqr's workspace does not fit in 32 bits".into()))?;
        Ok(WorkspaceSizes {
            values_bytes: (inner as usize * dtype.bytes()).next_multiple_of(WORKSPACE_ALIGNMENT),
            device_bytes: device_bytes.max(elements * dtype.bytes()),
            host_bytes,
        })
    }

    /// Waits for the stream, and copies from the device. The context is current.
    ///
    /// # Safety
    /// `source` is valid for `len` elements, of a type that accepts any bit pattern.
    unsafe fn read<T: Default + Clone>(&self, source: Address, len: usize) -> Result<Vec<T>> {
        let (mut target, stream) = (vec![T::default(); len], self.context.stream);
        // SAFETY: the caller guarantees the validity of the source, and the copy is over before
        // `target` is used.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                target.as_mut_ptr().cast(),
                source as u64,
                len * size_of::<T>(),
                stream
            ))?;
            call!(cuStreamSynchronize(stream))?;
        }
        Ok(target)
    }
}

impl Drop for Cusolver {
    fn drop(&mut self) {
        let (destroy, handle) = (self.api.functions.cusolverDnDestroy, *self.handle.get_mut());
        // SAFETY: the handle is exclusively owned, and its work has run.
        self.context.release(|| check("cusolverDnDestroy", unsafe { destroy(handle) }));
    }
}

impl Solver for Cusolver {
    fn workspace_bytes(&self, job: Factorisation) -> Option<usize> {
        let workspace_sizes =
            self.context.enter(|| self.query_workspace_sizes(*self.handle.lock(), job));
        let workspace_sizes = workspace_sizes
            .inspect_err(|error| tracing::debug!(?job, %error, "cuSOLVER rejected the call"))
            .ok()?;
        Some(WORKSPACE_ALIGNMENT + workspace_sizes.values_bytes + workspace_sizes.device_bytes)
    }

    unsafe fn factorise(
        &self,
        job: Factorisation,
        [a, left, right]: [Address; 3],
        workspace: Address,
    ) -> Result<Option<Spectrum>> {
        let Factorisation { kind, dtype, rows, columns, polar } = job;
        let (f, [m, n], inner) =
            (&self.api.functions, [rows, columns].map(i64::from), rows.min(columns));
        let (t, real, lower) = (
            get_cuda_types(dtype, false)?.0,
            get_cuda_types(dtype.real(), false)?.0,
            cublasFillMode_t::CUBLAS_FILL_MODE_LOWER,
        );
        let handle = self.handle.lock();
        // SAFETY: the caller guarantees the validity of the matrices and the workspace. The host
        // workspace lives until the stream has been waited for.
        self.context.enter(|| unsafe {
            let WorkspaceSizes { values_bytes, device_bytes, host_bytes } = self.query_workspace_sizes(*handle, job)?;
            let (info, values) = (workspace, workspace + WORKSPACE_ALIGNMENT);
            let (device, mut host) = (values + values_bytes, vec![0u128; host_bytes.div_ceil(16)]);
            let (host, mut shift) = (host.as_mut_ptr().cast(), 0.0);
            #[rustfmt::skip]
            let queued = match kind {
                Kind::Qr => check("cusolverDnXgeqrf", (f.cusolverDnXgeqrf)(
                    *handle, DEFAULTS, m, n, t, a, m, t, values, t,
                    device, device_bytes, host, host_bytes, info,
                )).and_then(|()| {
                    let bytes = rows as usize * inner as usize * dtype.bytes();
                    call!(cuMemcpyDtoDAsync_v2(left as u64, a as u64, bytes, self.context.stream))?;
                    let elements = (device_bytes / dtype.bytes()).try_into().unwrap_or(c_int::MAX);
                    let form = self.get_form_q(dtype)?.1;
                    check("orgqr", form(*handle, rows, inner, inner, left, rows, values, device, elements, info))
                }),
                Kind::Svd if !polar => check("cusolverDnXgesvd", (f.cusolverDnXgesvd)(
                    *handle, DEFAULTS, THIN_JOB, THIN_JOB, m, n, t, a, m, real, values,
                    t, left, m, t, right, n, t,
                    device, device_bytes, host, host_bytes, info,
                )),
                Kind::Svd => check("cusolverDnXgesvdp", (f.cusolverDnXgesvdp)(
                    *handle, DEFAULTS, WITH_VECTORS, THIN, m, n, t, a, m, real, values,
                    t, left, m, t, right, n, t,
                    device, device_bytes, host, host_bytes, info, &mut shift,
                )),
                Kind::Eigh => check("cusolverDnXsyevd", (f.cusolverDnXsyevd)(
                    *handle, DEFAULTS, WITH_VECTORS, lower, n, t, a, n, real, values, t,
                    device, device_bytes, host, host_bytes, info,
                )),
            };
            let info = self.read::<c_int>(info, 1);
            let (info, count) = (queued.and(info)?[0], if kind == Kind::Qr { 0 } else { inner as usize });
            let values = match dtype.real() {
                DType::F32 => self.read::<f32>(values, count)?.into_iter().map(f64::from).collect(),
                _ => self.read::<f64>(values, count)?,
            };
            Ok((info == 0).then_some(Spectrum { values, shift }))
        })
    }
}
