// The built-ins of a GPU compiler and of the generator's vendor prelude. It has no `#include`,
// because hundreds of kernels are compiled against it.
#define EINSMITH_EMULATED
#define __global__
#define __device__
// What is inlined keeps its arrays private, and accesses to those need no check.
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __launch_bounds__(...)

// Marks a function whose accesses need no check, which makes it several times faster.
#define UNCHECKED __attribute__((no_sanitize("thread", "alignment")))

namespace emulator {

using Size = __SIZE_TYPE__;
struct Index { unsigned x, y, z; };

// `State` in runtime.rs.
struct State {
    Index thread, block, grid, threads;
    unsigned warp_size;
    char* shared;
    // The ranges that the running thread may access besides allocations: stack, shared memory,
    // gather buffer.
    struct { Size start, bytes; } local_ranges[3];
    const struct Host* host;
    const void* context;
};
extern State state;

// Ends the launch with an error.
[[noreturn]] void fault(const char* message);
// Faults unless the running thread may touch these bytes.
void check(const void* address, Size bytes, bool write);
const void* gather(int threads, const void* local, Size bytes);
void copy_async(void* shared, const void* global, int bytes, bool in_bounds);
void wait_copies(int pending);

template <class Arguments> constexpr Size argument_bytes(void (*)(Arguments)) {
    return sizeof(Arguments);
}

template <class Arguments> UNCHECKED void call(void (*kernel)(Arguments), const void* bytes) {
    alignas(Arguments) char arguments[sizeof(Arguments)];
    __builtin_memcpy(arguments, bytes, sizeof arguments);
    kernel(*(const Arguments*)arguments);
}

}  // namespace emulator

#define threadIdx emulator::state.thread
#define blockIdx emulator::state.block
#define gridDim emulator::state.grid
#define blockDim emulator::state.threads

void __syncthreads();
int __syncthreads_or(int vote);
unsigned __umulhi(unsigned a, unsigned b);
unsigned __float_as_uint(float value);
float __uint_as_float(unsigned bits);
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
extern "C" float fabsf(float);
extern "C" double fabs(double);
extern "C" {
float sqrtf(float), expf(float), exp2f(float), logf(float), tanhf(float), erff(float), sinf(float), cosf(float);
double sqrt(double), exp(double), log(double), tanh(double), erf(double), sin(double), cos(double);
float powf(float, float), hypotf(float, float), atan2f(float, float);
double pow(double, double), hypot(double, double), atan2(double, double);
}
template <class T> T rounded_product(T a, T b) { return a * b; }

char* shared_memory();
unsigned shuffle_xor(unsigned value, int mask);
float f16_to_float(unsigned short bits);
unsigned short float_to_f16(float value);
unsigned short float_to_bf16(float value);
void commit_copies();
void wait_for_previous_grid();

template <int BYTES, bool CACHED = false> void copy_async(void* shared, const void* global, bool in_bounds) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    emulator::copy_async(shared, global, BYTES, in_bounds);
}

template <int PENDING> void wait_copies() { emulator::wait_copies(PENDING); }

// Each thread of the caller's aligned group of `threads` (a warp, or 128) contributes a value and
// receives the array of all, which is valid until its next call. An exited thread contributes NaN
// bits.
template <class T> const T* gather_from(int threads, const T& local) {
    static_assert(sizeof(T) <= 128);
    return (const T*)emulator::gather(threads, &local, sizeof(T));
}
