//! Bindings to cuBLAS and cuBLASLt.

use std::ffi::{CStr, c_char, c_int, c_void};

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t,
    cublasStatus_t, cudaDataType, libraryPropertyType,
};
use cudarc::cublaslt::sys::{cublasLtMatmulAlgo_t, cublasLtMatmulHeuristicResult_t};
use cudarc::driver::sys::CUstream;
use einsmith_core::backend::{Address, LibraryInfo};
use einsmith_core::{DType, Error, Result};
use einsmith_gpu::{Library, Transform};

use crate::toolkit::{SupportMatrix, Version, VersionRequirements};

/// A `cublasStatus_t`. Newer versions may add values, which a Rust enum could not hold.
pub(crate) type Status = u32;

/// A descriptor of a product, a matrix or a preference.
pub(crate) type Raw = *mut c_void;

einsmith_gpu::functions! {
    pub(crate) struct Functions {
        fn cublasGetProperty(property: libraryPropertyType, value: *mut c_int) -> Status;
        fn cublasGetStatusString(status: Status) -> *const c_char;
        fn cublasCreate_v2(handle: *mut cublasHandle_t) -> Status;
        fn cublasDestroy_v2(handle: cublasHandle_t) -> Status;
        fn cublasSetStream_v2(handle: cublasHandle_t, stream: CUstream) -> Status;
        fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t) -> Status;
        fn cublasGemmStridedBatchedEx(
            handle: cublasHandle_t,
            transform_a: cublasOperation_t, transform_b: cublasOperation_t,
            m: c_int, n: c_int, k: c_int,
            alpha: *const c_void,
            a: Address, type_a: cudaDataType, leading_a: c_int, stride_a: i64,
            b: Address, type_b: cudaDataType, leading_b: c_int, stride_b: i64,
            beta: *const c_void,
            c: Address, type_c: cudaDataType, leading_c: c_int, stride_c: i64,
            batch: c_int, compute: cublasComputeType_t, algorithm: cublasGemmAlgo_t,
        ) -> Status;
    }
}

einsmith_gpu::functions! {
    /// A cuBLAS handle serves as a cuBLASLt handle.
    pub(crate) struct LtFunctions {
        fn cublasLtMatmulDescCreate(created: *mut Raw, compute: cublasComputeType_t, scale: cudaDataType) -> Status;
        fn cublasLtMatmulDescSetAttribute(product: Raw, attribute: u32, value: *const c_void, bytes: usize) -> Status;
        fn cublasLtMatmulDescDestroy(product: Raw) -> Status;
        fn cublasLtMatrixLayoutCreate(created: *mut Raw, element: cudaDataType, rows: u64, columns: u64, leading: i64) -> Status;
        fn cublasLtMatrixLayoutSetAttribute(matrix: Raw, attribute: u32, value: *const c_void, bytes: usize) -> Status;
        fn cublasLtMatrixLayoutDestroy(matrix: Raw) -> Status;
        fn cublasLtMatmulPreferenceCreate(created: *mut Raw) -> Status;
        fn cublasLtMatmulPreferenceSetAttribute(preference: Raw, attribute: u32, value: *const c_void, bytes: usize) -> Status;
        fn cublasLtMatmulPreferenceDestroy(preference: Raw) -> Status;
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: cublasHandle_t, product: Raw, a: Raw, b: Raw, c: Raw, d: Raw, preference: Raw,
            requested: c_int, results: *mut cublasLtMatmulHeuristicResult_t, count: *mut c_int,
        ) -> Status;
        fn cublasLtMatmulAlgoCheck(
            handle: cublasHandle_t, product: Raw, a: Raw, b: Raw, c: Raw, d: Raw,
            algorithm: *const cublasLtMatmulAlgo_t, result: *mut cublasLtMatmulHeuristicResult_t,
        ) -> Status;
        fn cublasLtMatmul(
            handle: cublasHandle_t, product: Raw,
            alpha: *const c_void, a: Address, layout_a: Raw, b: Address, layout_b: Raw,
            beta: *const c_void, c: Address, layout_c: Raw, d: Address, layout_d: Raw,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: u64, workspace_bytes: usize, stream: CUstream,
        ) -> Status;
    }
}

/// The library, before a handle is created for a device.
#[derive(Clone)]
pub(crate) struct Api {
    pub info: LibraryInfo,
    pub functions: Functions,
    pub cublaslt: LtFunctions,
}

impl Api {
    pub fn find(requirements: VersionRequirements) -> Result<Self, String> {
        let names = requirements.list_library_names(|major| format!("libcublas.so.{major}"));
        requirements.find(&names, ["nvidia-cublas", "nvidia-cublas-cu12"], |library| {
            let functions = Functions::bind(&library)?;
            // SAFETY: it is the library's function of that name.
            let version = unsafe { Version::read(functions.cublasGetProperty) };
            let cublaslt_version = get_cublaslt_version(&library, requirements)?;
            if (cublaslt_version.major, cublaslt_version.minor) != (version.major, version.minor) {
                return Err(format!(
                    "it is {version}, but the loader gives it cuBLASLt {cublaslt_version}"
                ));
            }
            // The loader looks a function up in a library's dependencies too.
            let cublaslt = LtFunctions::bind(&library)?;
            Ok(Self { info: version.of(&library), functions, cublaslt })
        })
    }

    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: cuBLAS returns a static string for any value.
        let text = unsafe { CStr::from_ptr((self.functions.cublasGetStatusString)(status)) };
        let message = format!("{function} failed: {}", text.to_string_lossy());
        let unsupported = [
            cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as Status,
            cublasStatus_t::CUBLAS_STATUS_ARCH_MISMATCH as Status,
        ];
        Err(if unsupported.contains(&status) {
            Error::Limit(message)
        } else {
            Error::Device(message)
        })
    }
}

/// The version of cuBLASLt, which `library` is or depends on, if that has kernels for the device.
pub(crate) fn get_cublaslt_version(
    library: &Library,
    requirements: VersionRequirements,
) -> Result<Version, String> {
    // SAFETY: the function has the signature of `cublasGetProperty`.
    let version = unsafe { Version::read(library.function("cublasLtGetProperty")?) };
    requirements.check_device(version, SupportMatrix::CUDA).map(|()| version)
}

/// The type of the elements, and that of the sums.
pub(crate) fn get_cuda_types(
    dtype: DType,
    allows_tf32: bool,
) -> Result<(cudaDataType, cublasComputeType_t)> {
    use cublasComputeType_t::{
        CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_64F,
    };
    let f32_compute = if allows_tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F };
    Ok(match dtype {
        DType::F16 => (cudaDataType::CUDA_R_16F, CUBLAS_COMPUTE_32F),
        DType::Bf16 => (cudaDataType::CUDA_R_16BF, CUBLAS_COMPUTE_32F),
        DType::F32 => (cudaDataType::CUDA_R_32F, f32_compute),
        DType::F64 => (cudaDataType::CUDA_R_64F, CUBLAS_COMPUTE_64F),
        DType::C64 => (cudaDataType::CUDA_C_32F, f32_compute),
        DType::C128 => (cudaDataType::CUDA_C_64F, CUBLAS_COMPUTE_64F),
        DType::I32 | DType::I64 => {
            return Err(Error::Device(format!("cuBLAS has no {dtype} GEMM")));
        }
    })
}

pub(crate) fn get_operation(transform: Transform) -> cublasOperation_t {
    match transform {
        Transform::None => cublasOperation_t::CUBLAS_OP_N,
        Transform::Transpose => cublasOperation_t::CUBLAS_OP_T,
        Transform::Adjoint => cublasOperation_t::CUBLAS_OP_C,
    }
}
