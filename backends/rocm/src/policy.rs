//! The element types in which AMD's libraries are accurate and repeatable on one GPU.

use std::ffi::OsString;

use einsmith_core::DType;
use einsmith_kernels::{Architecture, Target};

/// Overrides rocBLAS's choice between Tensile and hipBLASLt.
const HIPBLASLT_VARIABLE: &str = "ROCBLAS_USE_HIPBLASLT";

/// What distinguishes an MI300A from the other gfx942 devices, for rocBLAS.
const MI300A_COMPUTE_UNITS: usize = 228;

#[derive(Clone, Debug)]
pub struct LibraryPolicy {
    target: Target,
    /// The value of [`HIPBLASLT_VARIABLE`].
    pub hipblaslt_override: Option<OsString>,
}

impl LibraryPolicy {
    pub fn new(target: &Target) -> Self {
        Self { target: target.clone(), hipblaslt_override: std::env::var_os(HIPBLASLT_VARIABLE) }
    }

    /// Whether the libraries' kernels flush subnormal inputs, as gfx90a's 16-bit MFMA does.
    pub fn flushes_subnormals(&self, dtype: DType) -> bool {
        self.target.architecture == Architecture::Amd(0x90a) && dtype.bytes() == 2
    }

    /// Whether some rocBLAS release passes the GEMM to hipBLASLt, which ignores the atomics mode.
    ///
    /// rocBLAS then lists only hipBLASLt's solutions, so there is no Tensile index to select.
    pub fn may_use_hipblaslt(&self, dtype: DType) -> bool {
        let Target { architecture, multiprocessors, .. } = self.target;
        match (&self.hipblaslt_override, architecture) {
            (Some(value), _) => value != "0",
            (None, Architecture::Amd(0x942)) => {
                dtype == DType::F64 && multiprocessors == MI300A_COMPUTE_UNITS
            }
            (None, Architecture::Amd(0x950)) => dtype == DType::F64 || dtype.bytes() == 2,
            (None, architecture) => matches!(architecture, Architecture::Amd(0x1170..)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hipblaslt_depends_on_the_architecture_the_type_and_the_variable() {
        let get_types = |number, multiprocessors, value: Option<&str>| {
            let architecture = Architecture::Amd(number);
            let target = Target { architecture, multiprocessors, ..Target::H100 };
            let policy = LibraryPolicy { target, hipblaslt_override: value.map(Into::into) };
            [DType::Bf16, DType::F32, DType::F64].map(|dtype| policy.may_use_hipblaslt(dtype))
        };
        assert_eq!(get_types(0x942, 304, None), [false; 3]);
        assert_eq!(get_types(0x942, 228, None), [false, false, true]);
        assert_eq!(get_types(0x950, 256, None), [true, false, true]);
        assert_eq!(get_types(0x1201, 32, None), [true; 3]);
        assert_eq!(get_types(0x1201, 32, Some("0")), [false; 3]);
        assert_eq!(get_types(0x1100, 48, Some("1")), [true; 3]);
    }
}
