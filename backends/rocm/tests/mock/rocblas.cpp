// A librocblas that reads its arguments as the real header defines them, and computes on the emulator.
#include <rocblas/rocblas.h>

#include <atomic>
#include <cstdio>

#include "emulated_gpus.h"

struct _rocblas_handle {
    hipStream_t stream = nullptr;
    rocblas_atomics_mode atomics = rocblas_atomics_allowed;
};

namespace {

constexpr int FIRST_SOLUTION = 41, SOLUTIONS = 3;
std::atomic<unsigned> solutions_run;
// The limit of the real library on gfx12.
constexpr int MAX_BATCH = 65536;
// No kernel matches a GEMM with this K, or with this batch size.
constexpr int UNSUPPORTED_K = 77, UNSUPPORTED_BATCH = 3001;
std::atomic<int> rejections;

// The emulator's name for a type that is summed in `compute`, if that is accurate enough.
const char* name(rocblas_datatype stored, rocblas_datatype compute) {
    const bool in_f32 = compute == rocblas_datatype_f32_r, in_itself = compute == stored;
    switch (stored) {
        case rocblas_datatype_f16_r: return in_f32 ? "f16" : nullptr;
        case rocblas_datatype_bf16_r: return in_f32 ? "bf16" : nullptr;
        case rocblas_datatype_f32_r: return in_itself ? "f32" : nullptr;
        case rocblas_datatype_f64_r: return in_itself ? "f64" : nullptr;
        case rocblas_datatype_f32_c: return in_itself ? "c64" : nullptr;
        case rocblas_datatype_f64_c: return in_itself ? "c128" : nullptr;
        default: return nullptr;
    }
}

Matrix matrix(const void* address, rocblas_operation op, int leading, rocblas_stride stride) {
    return {(size_t)address, op != rocblas_operation_none, op == rocblas_operation_conjugate_transpose,
            leading, stride};
}

constexpr rocblas_status OK = rocblas_status_success;

}  // namespace

extern "C" {

const char* rocblas_status_to_string(rocblas_status) { return "mock error"; }
rocblas_status rocblas_get_version_string(char* to, size_t n) { return snprintf(to, n, "4.0.0.mock"), OK; }
rocblas_status rocblas_create_handle(rocblas_handle* handle) { return *handle = new _rocblas_handle, OK; }
rocblas_status rocblas_destroy_handle(rocblas_handle handle) { return delete handle, OK; }
rocblas_status rocblas_set_stream(rocblas_handle h, hipStream_t stream) { return h->stream = stream, OK; }
rocblas_status rocblas_set_atomics_mode(rocblas_handle h, rocblas_atomics_mode mode) { return h->atomics = mode, OK; }

#define GEMM_PARAMETERS                                                                            \
    rocblas_handle handle, rocblas_operation op_a, rocblas_operation op_b, int m, int n, int k,    \
    const void *alpha, const void *a, rocblas_datatype a_type, int lda, rocblas_stride stride_a,   \
    const void *b, rocblas_datatype b_type, int ldb, rocblas_stride stride_b, const void *beta,    \
    const void *c, rocblas_datatype c_type, int ldc, rocblas_stride stride_c,                      \
    void *d, rocblas_datatype d_type, int ldd, rocblas_stride stride_d,                            \
    int batch, rocblas_datatype compute_type, rocblas_gemm_algo algorithm

// The parentheses keep the header's macro of this name away.
rocblas_status (rocblas_gemm_strided_batched_ex)(GEMM_PARAMETERS, int32_t solution, uint32_t flags) {
    if (k == UNSUPPORTED_K || batch == UNSUPPORTED_BATCH) return rejections++, rocblas_status_not_implemented;
    Emulator* gpu = mock_emulator(handle->stream);
    const char* dtype = name(a_type, compute_type);
    const Matrix matrices[] = {matrix(a, op_a, lda, stride_a), matrix(b, op_b, ldb, stride_b),
                               matrix(d, rocblas_operation_none, ldd, stride_d)};
    const bool is_listed = solution >= FIRST_SOLUTION && solution < FIRST_SOLUTION + SOLUTIONS;
    const bool valid = gpu && dtype && handle->atomics == rocblas_atomics_not_allowed && !flags &&
                       b_type == a_type && c_type == a_type && d_type == a_type && batch <= MAX_BATCH &&
                       c == d && ldc == ldd && stride_c == stride_d &&
                       (algorithm == rocblas_gemm_algo_solution_index ? is_listed : solution == 0);
    if (is_listed) solutions_run |= 1 << (solution - FIRST_SOLUTION);
    const bool done = valid && emulator_gemm(gpu, dtype, m, n, k, batch, matrices, alpha, beta);
    return done ? OK : rocblas_status_invalid_value;
}

rocblas_status rocblas_gemm_strided_batched_ex_get_solutions(GEMM_PARAMETERS, uint32_t, int* list, int* count) {
    for (int i = 0; list && i < *count; i++) list[i] = FIRST_SOLUTION + i;
    return *count = SOLUTIONS, OK;
}

int mock_rejections() { return rejections; }
int mock_solutions_run() { return __builtin_popcount(solutions_run); }

}
