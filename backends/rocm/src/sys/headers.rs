//! Has a C++ compiler compare each declaration with the real headers.

use std::mem::offset_of;
use std::process::Command;

use itertools::Itertools;

use super::*;

/// A type that C++ has a name for.
pub trait CType {
    fn name() -> String;
}

macro_rules! c_types {
    ($($type:ty = $name:expr,)*) => {
        $(impl $crate::sys::headers::CType for $type {
            fn name() -> String {
                $name.into()
            }
        })*
    };
}
pub(super) use c_types;

c_types! {
    c_void = "void",
    c_char = "char",
    i32 = "int32_t",
    u32 = "uint32_t",
    i64 = "int64_t",
    u64 = "uint64_t",
    usize = "size_t",
    miopenConvSolution_t = "miopenConvSolution_t",
    hipDeviceProp_tR0600 = "hipDeviceProp_tR0600",
    hipKernelNodeParams = "hipKernelNodeParams",
    dim3 = "dim3",
}

impl<T: CType> CType for *mut T {
    fn name() -> String {
        T::name() + "*"
    }
}

impl<T: CType> CType for *const T {
    fn name() -> String {
        T::name() + " const*"
    }
}

pub fn size<T: CType>() -> String {
    format!("sizeof({0}) == {1} && alignof({0}) == {2}", T::name(), size_of::<T>(), align_of::<T>())
}

pub fn signature(function: &str, arguments: &[String], result: String) -> String {
    format!("exists(static_cast<{result} (*)({})>(&{function}))", arguments.join(", "))
}

#[test]
#[ignore = "needs ROCm's headers under ROCM_PATH"]
fn declarations_agree_with_the_real_headers() {
    macro_rules! fields {
        ($type:ty: $($field:ident)*) => {
            [size::<$type>(), $(format!(
                "offsetof({}, {}) == {}", <$type>::name(), stringify!($field), offset_of!($type, $field)
            )),*]
        };
    }
    let mut assertions = list_static_assertions();
    assertions.extend(einsmith_gpu::Nccl::list_static_assertions());
    assertions.push(format!("hipStreamNonBlocking == {hipStreamNonBlocking}"));
    assertions.extend(fields!(hipDeviceProp_tR0600: name gcnArchName));
    assertions.extend(fields!(miopenConvSolution_t: time workspace_size solution_id algorithm));
    assertions.extend(fields!(dim3: x y z));
    assertions.extend(
        fields!(hipKernelNodeParams: blockDim extra func gridDim kernelParams sharedMemBytes),
    );

    // Debian's RCCL header predates non-blocking communicators.
    let format_assertion = |assertion: &String| {
        let is_recent = assertion.contains("ncclConfig_t") || assertion.contains("ncclInProgress");
        let min_version = if is_recent { 21400 } else { 0 };
        format!("\n#if NCCL_VERSION_CODE >= {min_version}\nstatic_assert({assertion});\n#endif")
    };
    let source = format!(
        "#include <hip/hip_runtime_api.h>
        #include <hip/hiprtc.h>
        #include <miopen/miopen.h>
        #include <rocblas/rocblas.h>
        #include <rccl/rccl.h>
        #include <type_traits>
        using Stream = hipStream_t; using usize = size_t;
        using c_int = int; using c_char = char; using c_void = void;
        template <class F> constexpr bool exists(F) {{ return true; }}
        {}",
        assertions.iter().map(format_assertion).join("\n")
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, source).unwrap();
    let root = std::env::var("ROCM_PATH").expect("ROCM_PATH is set");
    let run = Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-w", "-I", &format!("{root}/include")])
        .args(["-D__HIP_PLATFORM_AMD__", "-DROCBLAS_BETA_FEATURES_API", "-xc++"])
        .arg(file.path())
        .output()
        .unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    println!("{} declarations agree", assertions.len());
}
