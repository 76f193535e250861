//! The C++ names of element types.

use einsmith_ir::DType;

pub(super) fn get_type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 => "Float16",
        DType::Bf16 => "BFloat16",
        DType::F32 => "float",
        DType::F64 => "double",
        DType::C64 => "Complex<float>",
        DType::C128 => "Complex<double>",
        // Unsigned, because integers wrap.
        DType::I32 => "unsigned",
        DType::I64 => "unsigned long long",
    }
}
