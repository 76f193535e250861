//! The parts of HIP, hiprtc, rocBLAS and MIOpen that we call, under the names in their headers.

#![allow(non_camel_case_types, non_upper_case_globals, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

#[cfg(test)]
mod headers;

/// Declares C's types and functions, and lists them for the test against the real headers.
///
/// Enums are integers, because a newer library can return a value that is not listed.
macro_rules! declare {
    (
        handles { $($handle:ident),* }
        $(enum $enum:ident { $($constant:ident = $value:literal),* $(,)? })*
        $(struct $table:ident {
            $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*
        })*
    ) => {
        $(
            #[repr(transparent)]
            #[derive(Clone, Copy, PartialEq, Eq)]
            pub struct $handle(#[allow(dead_code, reason = "most are only passed on")] pub *mut c_void);

            impl Default for $handle {
                fn default() -> Self {
                    Self(std::ptr::null_mut())
                }
            }

            // SAFETY: a handle is opaque; each call site ensures its own thread safety.
            unsafe impl Send for $handle {}
            // SAFETY: as above.
            unsafe impl Sync for $handle {}
        )*
        $(
            #[repr(transparent)]
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $enum(c_int);
            $(pub const $constant: $enum = $enum($value);)*
        )*
        $(einsmith_gpu::functions! {
            pub struct $table { $(fn $name($($argument: $type),*) -> $result;)* }
        })*

        #[cfg(test)]
        headers::c_types!($($handle = stringify!($handle),)* $($enum = stringify!($enum),)*);

        /// The conditions that C++ checks with `static_assert`.
        #[cfg(test)]
        fn list_static_assertions() -> Vec<String> {
            use headers::{CType, signature, size};
            vec![
                $(size::<$handle>(),)*
                $(size::<$enum>(), $(
                    format!("{}({}) == {}", <$enum>::name(), stringify!($constant), $constant.0),
                )*)*
                $($(signature(stringify!($name), &[$(<$type>::name()),*], <$result>::name()),)*)*
            ]
        }
    };
}

declare! {
    handles {
        hipStream_t, hipModule_t, hipFunction_t, hipGraph_t, hipGraphNode_t, hipGraphExec_t,
        hiprtcProgram, rocblas_handle, miopenHandle_t, miopenTensorDescriptor_t,
        miopenConvolutionDescriptor_t
    }

    enum hipError_t { hipSuccess = 0, hipErrorOutOfMemory = 2, hipErrorNotReady = 600 }
    enum hipMemcpyKind { hipMemcpyHostToDevice = 1, hipMemcpyDeviceToHost = 2 }
    enum hipDeviceAttribute_t {
        hipDeviceAttributeIntegrated = 16,
        hipDeviceAttributeMultiprocessorCount = 63,
        hipDeviceAttributeMaxSharedMemoryPerBlock = 74,
        hipDeviceAttributeWarpSize = 87,
    }
    enum hiprtcResult { HIPRTC_SUCCESS = 0 }
    enum rocblas_status {
        rocblas_status_success = 0,
        rocblas_status_not_implemented = 2,
        rocblas_status_invalid_value = 11,
        rocblas_status_excluded_from_build = 14,
        rocblas_status_arch_mismatch = 15,
    }
    enum rocblas_atomics_mode { rocblas_atomics_not_allowed = 0 }
    enum rocblas_gemm_algo { rocblas_gemm_algo_standard = 0, rocblas_gemm_algo_solution_index = 1 }
    enum rocblas_operation {
        rocblas_operation_none = 111,
        rocblas_operation_transpose = 112,
        rocblas_operation_conjugate_transpose = 113,
    }
    enum rocblas_datatype {
        rocblas_datatype_f16_r = 150,
        rocblas_datatype_f32_r = 151,
        rocblas_datatype_f64_r = 152,
        rocblas_datatype_f32_c = 154,
        rocblas_datatype_f64_c = 155,
        rocblas_datatype_bf16_r = 168,
    }
    enum miopenStatus_t { miopenStatusSuccess = 0 }
    enum miopenDataType_t { miopenHalf = 0, miopenFloat = 1, miopenBFloat16 = 5 }
    enum miopenConvolutionMode_t { miopenConvolution = 0 }
    enum miopenConvolutionAttrib_t {
        MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL = 0,
        MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC = 1,
    }
    enum miopenConvAlgorithm_t {
        miopenConvolutionAlgoGEMM = 0,
        miopenConvolutionAlgoDirect = 1,
        miopenConvolutionAlgoImplicitGEMM = 5,
    }

    struct Hip {
        fn hipInit(flags: c_uint) -> hipError_t;
        fn hipRuntimeGetVersion(version: *mut c_int) -> hipError_t;
        fn hipGetErrorString(error: hipError_t) -> *const c_char;
        fn hipGetLastError() -> hipError_t;
        fn hipGetDeviceCount(count: *mut c_int) -> hipError_t;
        fn hipGetDevice(device: *mut c_int) -> hipError_t;
        fn hipSetDevice(device: c_int) -> hipError_t;
        fn hipGetDevicePropertiesR0600(
            properties: *mut hipDeviceProp_tR0600, device: c_int,
        ) -> hipError_t;
        fn hipDeviceGetAttribute(
            value: *mut c_int, attribute: hipDeviceAttribute_t, device: c_int,
        ) -> hipError_t;
        fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint) -> hipError_t;
        fn hipStreamSynchronize(stream: hipStream_t) -> hipError_t;
        fn hipStreamQuery(stream: hipStream_t) -> hipError_t;
        fn hipStreamDestroy(stream: hipStream_t) -> hipError_t;
        fn hipMalloc(address: *mut *mut c_void, bytes: usize) -> hipError_t;
        fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> hipError_t;
        fn hipFree(address: *mut c_void) -> hipError_t;
        fn hipMemcpyWithStream(
            target: *mut c_void, source: *const c_void, bytes: usize, kind: hipMemcpyKind,
            stream: hipStream_t,
        ) -> hipError_t;
        fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void) -> hipError_t;
        fn hipModuleGetFunction(
            function: *mut hipFunction_t, module: hipModule_t, name: *const c_char,
        ) -> hipError_t;
        fn hipModuleUnload(module: hipModule_t) -> hipError_t;
        fn hipModuleLaunchKernel(
            function: hipFunction_t, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
            block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
            stream: hipStream_t, parameters: *mut *mut c_void, extra: *mut *mut c_void,
        ) -> hipError_t;
        fn hipGraphCreate(graph: *mut hipGraph_t, flags: c_uint) -> hipError_t;
        fn hipGraphAddKernelNode(
            node: *mut hipGraphNode_t, graph: hipGraph_t, dependencies: *const hipGraphNode_t,
            count: usize, launch: *const hipKernelNodeParams,
        ) -> hipError_t;
        fn hipGraphInstantiate(
            executable: *mut hipGraphExec_t, graph: hipGraph_t, error_node: *mut hipGraphNode_t,
            log: *mut c_char, log_bytes: usize,
        ) -> hipError_t;
        fn hipGraphExecKernelNodeSetParams(
            executable: hipGraphExec_t, node: hipGraphNode_t, launch: *const hipKernelNodeParams,
        ) -> hipError_t;
        fn hipGraphLaunch(executable: hipGraphExec_t, stream: hipStream_t) -> hipError_t;
        fn hipGraphExecDestroy(executable: hipGraphExec_t) -> hipError_t;
        fn hipGraphDestroy(graph: hipGraph_t) -> hipError_t;
    }

    struct Hiprtc {
        fn hiprtcGetErrorString(result: hiprtcResult) -> *const c_char;
        fn hiprtcCreateProgram(
            program: *mut hiprtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *mut *const c_char, header_names: *mut *const c_char,
        ) -> hiprtcResult;
        fn hiprtcCompileProgram(
            program: hiprtcProgram, option_count: c_int, options: *mut *const c_char,
        ) -> hiprtcResult;
        fn hiprtcGetProgramLogSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult;
        fn hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char) -> hiprtcResult;
        fn hiprtcGetCodeSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult;
        fn hiprtcGetCode(program: hiprtcProgram, code: *mut c_char) -> hiprtcResult;
        fn hiprtcDestroyProgram(program: *mut hiprtcProgram) -> hiprtcResult;
    }

    struct Rocblas {
        fn rocblas_get_version_string(text: *mut c_char, bytes: usize) -> rocblas_status;
        fn rocblas_status_to_string(status: rocblas_status) -> *const c_char;
        fn rocblas_create_handle(handle: *mut rocblas_handle) -> rocblas_status;
        fn rocblas_destroy_handle(handle: rocblas_handle) -> rocblas_status;
        fn rocblas_set_stream(handle: rocblas_handle, stream: hipStream_t) -> rocblas_status;
        fn rocblas_set_atomics_mode(
            handle: rocblas_handle, mode: rocblas_atomics_mode,
        ) -> rocblas_status;
        fn rocblas_gemm_strided_batched_ex(
            handle: rocblas_handle, op_a: rocblas_operation, op_b: rocblas_operation,
            m: i32, n: i32, k: i32, alpha: *const c_void,
            a: *const c_void, a_type: rocblas_datatype, lda: i32, stride_a: i64,
            b: *const c_void, b_type: rocblas_datatype, ldb: i32, stride_b: i64,
            beta: *const c_void,
            c: *const c_void, c_type: rocblas_datatype, ldc: i32, stride_c: i64,
            d: *mut c_void, d_type: rocblas_datatype, ldd: i32, stride_d: i64,
            batch: i32, compute_type: rocblas_datatype, algorithm: rocblas_gemm_algo,
            solution: i32, flags: u32,
        ) -> rocblas_status;
    }

    struct Miopen {
        fn miopenGetVersion(major: *mut usize, minor: *mut usize, patch: *mut usize) -> miopenStatus_t;
        fn miopenGetErrorString(status: miopenStatus_t) -> *const c_char;
        fn miopenCreateWithStream(handle: *mut miopenHandle_t, stream: hipStream_t) -> miopenStatus_t;
        fn miopenDestroy(handle: miopenHandle_t) -> miopenStatus_t;
        fn miopenCreateTensorDescriptor(tensor: *mut miopenTensorDescriptor_t) -> miopenStatus_t;
        fn miopenDestroyTensorDescriptor(tensor: miopenTensorDescriptor_t) -> miopenStatus_t;
        fn miopenSetTensorDescriptor(
            tensor: miopenTensorDescriptor_t, dtype: miopenDataType_t, rank: c_int,
            shape: *const c_int, strides: *const c_int,
        ) -> miopenStatus_t;
        fn miopenCreateConvolutionDescriptor(
            convolution: *mut miopenConvolutionDescriptor_t,
        ) -> miopenStatus_t;
        fn miopenDestroyConvolutionDescriptor(
            convolution: miopenConvolutionDescriptor_t,
        ) -> miopenStatus_t;
        fn miopenInitConvolutionNdDescriptor(
            convolution: miopenConvolutionDescriptor_t, dimensions: c_int, padding: *const c_int,
            stride: *const c_int, dilation: *const c_int, mode: miopenConvolutionMode_t,
        ) -> miopenStatus_t;
        fn miopenSetConvolutionGroupCount(
            convolution: miopenConvolutionDescriptor_t, groups: c_int,
        ) -> miopenStatus_t;
        fn miopenSetConvolutionAttribute(
            convolution: miopenConvolutionDescriptor_t, attribute: miopenConvolutionAttrib_t,
            value: c_int,
        ) -> miopenStatus_t;
        fn miopenConvolutionForwardGetSolution(
            handle: miopenHandle_t, w: miopenTensorDescriptor_t, x: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, y: miopenTensorDescriptor_t,
            capacity: usize, count: *mut usize, solutions: *mut miopenConvSolution_t,
        ) -> miopenStatus_t;
        fn miopenConvolutionForwardCompileSolution(
            handle: miopenHandle_t, w: miopenTensorDescriptor_t, x: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, y: miopenTensorDescriptor_t,
            solution: u64,
        ) -> miopenStatus_t;
        fn miopenConvolutionForwardImmediate(
            handle: miopenHandle_t, w: miopenTensorDescriptor_t, at_w: *const c_void,
            x: miopenTensorDescriptor_t, at_x: *const c_void,
            convolution: miopenConvolutionDescriptor_t,
            y: miopenTensorDescriptor_t, at_y: *mut c_void,
            workspace: *mut c_void, workspace_bytes: usize, solution: u64,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardDataGetSolution(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, w: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, dx: miopenTensorDescriptor_t,
            capacity: usize, count: *mut usize, solutions: *mut miopenConvSolution_t,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardDataCompileSolution(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, w: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, dx: miopenTensorDescriptor_t,
            solution: u64,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardDataImmediate(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, at_dy: *const c_void,
            w: miopenTensorDescriptor_t, at_w: *const c_void,
            convolution: miopenConvolutionDescriptor_t,
            dx: miopenTensorDescriptor_t, at_dx: *mut c_void,
            workspace: *mut c_void, workspace_bytes: usize, solution: u64,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardWeightsGetSolution(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, x: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, dw: miopenTensorDescriptor_t,
            capacity: usize, count: *mut usize, solutions: *mut miopenConvSolution_t,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardWeightsCompileSolution(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, x: miopenTensorDescriptor_t,
            convolution: miopenConvolutionDescriptor_t, dw: miopenTensorDescriptor_t,
            solution: u64,
        ) -> miopenStatus_t;
        fn miopenConvolutionBackwardWeightsImmediate(
            handle: miopenHandle_t, dy: miopenTensorDescriptor_t, at_dy: *const c_void,
            x: miopenTensorDescriptor_t, at_x: *const c_void,
            convolution: miopenConvolutionDescriptor_t,
            dw: miopenTensorDescriptor_t, at_dw: *mut c_void,
            workspace: *mut c_void, workspace_bytes: usize, solution: u64,
        ) -> miopenStatus_t;
    }

    struct RocblasBeta {
        fn rocblas_gemm_strided_batched_ex_get_solutions(
            handle: rocblas_handle, op_a: rocblas_operation, op_b: rocblas_operation,
            m: i32, n: i32, k: i32, alpha: *const c_void,
            a: *const c_void, a_type: rocblas_datatype, lda: i32, stride_a: i64,
            b: *const c_void, b_type: rocblas_datatype, ldb: i32, stride_b: i64,
            beta: *const c_void,
            c: *const c_void, c_type: rocblas_datatype, ldc: i32, stride_c: i64,
            d: *mut c_void, d_type: rocblas_datatype, ldd: i32, stride_d: i64,
            batch: i32, compute_type: rocblas_datatype, algorithm: rocblas_gemm_algo,
            flags: u32, solutions: *mut i32, count: *mut i32,
        ) -> rocblas_status;
    }
}

pub const hipStreamNonBlocking: c_uint = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct miopenConvSolution_t {
    pub time: f32,
    pub workspace_size: usize,
    pub solution_id: u64,
    pub algorithm: miopenConvAlgorithm_t,
}

/// The properties as ROCm 6 and 7 lay them out. The name without `R0600` is ROCm 5's layout.
#[repr(C, align(8))]
pub struct hipDeviceProp_tR0600 {
    pub name: [u8; 256],
    _between: [u8; 904],
    pub gcnArchName: [u8; 256],
    _after: [u8; 56],
}

#[repr(C)]
pub struct dim3 {
    pub x: u32,
    pub y: u32,
    pub z: u32,
}

#[repr(C)]
pub struct hipKernelNodeParams {
    pub blockDim: dim3,
    pub extra: *mut *mut c_void,
    /// A `void*`, which HIP takes for a module's function unless it is a registered host function.
    pub func: hipFunction_t,
    pub gridDim: dim3,
    pub kernelParams: *mut *mut c_void,
    pub sharedMemBytes: c_uint,
}

#[cfg(feature = "linked")]
impl Hip {
    /// The runtime that hip-sys links.
    pub fn linked() -> Self {
        use hip_sys::hiprt::*;

        // hip-sys binds HIP 5, which lacks this one.
        unsafe extern "C" {
            fn hipGetDevicePropertiesR0600(_: *mut hipDeviceProp_tR0600, _: c_int) -> c_int;
        }
        macro_rules! table {
            ($($name:ident)*) => {
                Self { $($name: std::mem::transmute($name as *const ()),)* }
            };
        }
        // SAFETY: each is the C function that the field declares. Only its address is taken,
        // because hip-sys makes the result a Rust enum, which newer error codes do not fit.
        #[allow(clippy::missing_transmute_annotations)]
        unsafe {
            table! {
                hipInit hipRuntimeGetVersion hipGetErrorString hipGetLastError hipGetDeviceCount
                hipGetDevice hipSetDevice hipGetDevicePropertiesR0600 hipDeviceGetAttribute
                hipStreamCreateWithFlags hipStreamSynchronize hipStreamDestroy hipMalloc hipFree
                hipMemcpyWithStream hipModuleLoadData hipModuleGetFunction hipModuleUnload
                hipModuleLaunchKernel hipGraphCreate hipGraphAddKernelNode hipGraphInstantiate
                hipGraphExecKernelNodeSetParams hipGraphLaunch hipGraphExecDestroy hipGraphDestroy
                hipMemGetInfo hipStreamQuery
            }
        }
    }
}
