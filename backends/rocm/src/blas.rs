//! rocBLAS's GEMM, and the Tensile solutions behind it.

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use einsmith_core::backend::{Address, LibraryInfo};
use einsmith_core::{DType, Element, Error, Result, Scalar, with_element};
use einsmith_gpu::{Blas, Gemm, Solution, Transform};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::policy::LibraryPolicy;
use crate::runtime::{Queue, decode_text, find_matching_library, read_c_string};
use crate::sys::*;

/// The longest batch that rocBLAS takes on every architecture.
const MAX_BATCH: i32 = Gemm::MAX_UNDIVIDED_BATCH;

/// The rocBLAS that is built on the runtime's major version, or the reason that there is none.
pub static ROCBLAS: LazyLock<Result<Installation, String>> = LazyLock::new(|| {
    let name = |major| format!("librocblas.so.{}", major - 2);
    // SAFETY: this is AMD's library, and the version is written within the given length.
    unsafe {
        find_matching_library("rocBLAS", name, |library, _| {
            let (api, mut version) = (Rocblas::bind(&library)?, [0u8; 256]);
            let status =
                (api.rocblas_get_version_string)(version.as_mut_ptr().cast(), version.len());
            api.check(status).map_err(|error| error.to_string())?;
            let version = decode_text(&version).split('.').take(3).join(".");
            let info = LibraryInfo { path: library.path().into(), version };
            Ok(Installation { api, beta: RocblasBeta::bind(&library).ok(), info })
        })
    }
});

pub struct Installation {
    api: Rocblas,
    /// AMD may withdraw its beta functions, and GEMM works without them.
    beta: Option<RocblasBeta>,
    pub info: LibraryInfo,
}

impl Installation {
    /// The index of an architecture's Tensile kernels. Without one, a GEMM aborts the process.
    pub fn find_tensile_library(&self, architecture: &str) -> Result<PathBuf, String> {
        let named = env::var_os("ROCBLAS_TENSILE_LIBPATH");
        let directory = named.map_or_else(|| find_tensile_directory(&self.info), PathBuf::from);
        let directory = Some(directory.join(architecture))
            .filter(|candidate| candidate.exists())
            .unwrap_or(directory);
        let files = ["lazy_", ""].map(|kind| format!("TensileLibrary_{kind}{architecture}.dat"));
        let file = files.iter().map(|file| directory.join(file)).find(|file| file.is_file());
        file.ok_or_else(|| {
            let directory = directory.display();
            format!("{directory} has no library for {architecture}, so generated kernels are used")
        })
    }
}

/// Where rocBLAS looks for its kernels: the first of these that exists. The last is Debian's.
fn find_tensile_directory(LibraryInfo { path, version }: &LibraryInfo) -> PathBuf {
    let library_directory = path.parent().unwrap_or(Path::new(""));
    let (default, versioned) = ("rocblas/library", &format!("rocblas/{version}/library"));
    let directories =
        ["../../Tensile/library", "library", "../rocblas/library", default, versioned];
    let mut directories = directories.iter().map(|directory| library_directory.join(directory));
    directories
        .find(|directory| directory.exists())
        .unwrap_or_else(|| library_directory.join(default))
}

impl Rocblas {
    fn check(&self, status: rocblas_status) -> Result<()> {
        if status == rocblas_status_success {
            return Ok(());
        }
        // SAFETY: rocBLAS has a static message for every code.
        let message = unsafe { read_c_string((self.rocblas_status_to_string)(status)) };
        // `invalid_value` is the status for a solution index that cannot run the GEMM.
        let unsupported = [
            rocblas_status_not_implemented,
            rocblas_status_invalid_value,
            rocblas_status_excluded_from_build,
            rocblas_status_arch_mismatch,
        ];
        let message = format!("rocBLAS failed: {message}");
        Err(if unsupported.contains(&status) {
            Error::Limit(message)
        } else {
            Error::Device(message)
        })
    }
}

/// rocBLAS on one queue.
pub struct Handle {
    library: &'static Installation,
    /// A handle takes one call at a time.
    handle: Mutex<rocblas_handle>,
    policy: LibraryPolicy,
    queue: Arc<Queue>,
}

impl Handle {
    pub fn new(queue: &Arc<Queue>, architecture: &str, policy: LibraryPolicy) -> Result<Self> {
        let library = ROCBLAS.as_ref().map_err(|error| Error::Device(error.clone()))?;
        library.find_tensile_library(architecture).map_err(Error::Device)?;
        let (api, mut handle) = (&library.api, rocblas_handle::default());
        let _device_guard = queue.enter()?;
        // SAFETY: the handle is made first, and the stream outlives it.
        unsafe {
            api.check((api.rocblas_create_handle)(&mut handle))?;
            let owner = Self { library, handle: Mutex::new(handle), policy, queue: queue.clone() };
            api.check((api.rocblas_set_stream)(handle, queue.stream))?;
            api.check((api.rocblas_set_atomics_mode)(handle, rocblas_atomics_not_allowed))?;
            Ok(owner)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (api, handle) = (&self.library.api, *self.handle.get_mut());
        // SAFETY: the handle is not used again.
        self.queue.release(|| api.check(unsafe { (api.rocblas_destroy_handle)(handle) }));
    }
}

/// Calls one of the two functions whose parameters start alike. C is also D, the output.
macro_rules! call {
    ($function:expr, $handle:expr, $gemm:expr, $addresses:expr, $scalars:expr, $($rest:expr),*) => {{
        let Gemm { dtype, m, n, k, batch, matrices: [a, b, c], .. } = $gemm;
        let (element_type, compute_type) = (get_datatype(dtype)?, get_datatype(dtype.accumulator())?);
        let [address_a, address_b, address_c] = $addresses.map(|address| address as *mut c_void);
        let [alpha, beta] = $scalars.each_ref().map(|scalar| scalar.0.as_ptr().cast());
        ($function)(
            $handle, get_operation(a.transform), get_operation(b.transform), m, n, k, alpha,
            address_a, element_type, a.leading, a.batch_stride,
            address_b, element_type, b.leading, b.batch_stride,
            beta,
            address_c, element_type, c.leading, c.batch_stride,
            address_c, element_type, c.leading, c.batch_stride,
            batch, compute_type, $($rest),*
        )
    }};
}

impl Handle {
    fn list_solutions(&self, gemm: &Gemm) -> Result<Vec<Solution>> {
        let Some(beta) = &self.library.beta else { return Ok(Vec::new()) };
        let gemm = Gemm { batch: gemm.batch.min(MAX_BATCH), ..*gemm };
        // Some solutions take only an alpha or a beta of 0 or 1, and these must support any.
        let two =
            with_element!(gemm.dtype.accumulator(), T => Scalar::new(T::from_complex(2.0.into())));
        let (_device_guard, handle, scalars) = (self.queue.enter()?, self.handle.lock(), [two; 2]);
        let list = |solutions: *mut i32, count: *mut i32| {
            let (function, algorithm) = (
                beta.rocblas_gemm_strided_batched_ex_get_solutions,
                rocblas_gemm_algo_solution_index,
            );
            // SAFETY: the matrices are not touched, and `solutions` is null or holds `count`.
            self.library.api.check(unsafe {
                call!(
                    function,
                    *handle,
                    gemm,
                    [256, 512, 768],
                    scalars,
                    algorithm,
                    0,
                    solutions,
                    count
                )
            })
        };
        let mut count = 0;
        list(null_mut(), &mut count)?;
        let mut solutions = vec![0; count.max(0) as usize];
        list(solutions.as_mut_ptr(), &mut count)?;
        // Zero is the default, and the order of the others changes from run to run.
        solutions.retain(|&solution| solution != 0);
        solutions.sort_unstable();
        Ok(solutions)
    }
}

impl Blas for Handle {
    fn supports(&self, dtype: DType) -> bool {
        !self.policy.flushes_subnormals(dtype) && !self.policy.may_use_hipblaslt(dtype)
    }

    fn list_solutions(&self, gemm: &Gemm) -> Vec<Solution> {
        let listed = self.list_solutions(gemm);
        listed.inspect_err(|error| tracing::debug!(%error, "listing solutions")).unwrap_or_default()
    }

    unsafe fn gemm(
        &self,
        gemm: &Gemm,
        solution: Option<Solution>,
        addresses: [Address; 3],
        alpha: Scalar,
        beta: Scalar,
    ) -> Result<()> {
        let (_device_guard, handle, scalars) =
            (self.queue.enter()?, self.handle.lock(), [alpha, beta]);
        let function = self.library.api.rocblas_gemm_strided_batched_ex;
        for (chunk, addresses) in gemm.split_batch(addresses) {
            // A solution is listed for one batch size, which the last chunk may not have.
            let (algorithm, index) = match solution {
                Some(index) if chunk.batch == gemm.batch.min(MAX_BATCH) => {
                    (rocblas_gemm_algo_solution_index, index)
                }
                _ => (rocblas_gemm_algo_standard, 0),
            };
            // SAFETY: the caller guarantees the validity of the matrices, and the scalars are read
            // during the call.
            self.library.api.check(unsafe {
                call!(function, *handle, chunk, addresses, scalars, algorithm, index, 0)
            })?;
        }
        Ok(())
    }
}

fn get_operation(transform: Transform) -> rocblas_operation {
    match transform {
        Transform::None => rocblas_operation_none,
        Transform::Transpose => rocblas_operation_transpose,
        Transform::Adjoint => rocblas_operation_conjugate_transpose,
    }
}

fn get_datatype(dtype: DType) -> Result<rocblas_datatype> {
    Ok(match dtype {
        DType::F16 => rocblas_datatype_f16_r,
        DType::Bf16 => rocblas_datatype_bf16_r,
        DType::F32 => rocblas_datatype_f32_r,
        DType::F64 => rocblas_datatype_f64_r,
        DType::C64 => rocblas_datatype_f32_c,
        DType::C128 => rocblas_datatype_f64_c,
        DType::I32 | DType::I64 => Err(Error::Device(format!("rocBLAS has no GEMM in {dtype}")))?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensile_is_found_in_debians_layout_and_in_amds() {
        let lib = tempfile::tempdir().unwrap();
        let info =
            LibraryInfo { path: lib.path().join("librocblas.so.4"), version: "4.4.1".into() };
        for directory in ["rocblas/4.4.1/library", "rocblas/library"].map(|f| lib.path().join(f)) {
            std::fs::create_dir_all(&directory).unwrap();
            assert_eq!(find_tensile_directory(&info), directory);
        }
    }
}
