// What any of NVIDIA's libraries says of itself. The tests add its other functions, which do nothing.
// They define MAJOR and MINOR for its CUDA, CUDNN_MINOR, CAPABILITY, and STATUS for a start that fails.
// The variables MOCK_DEVICES (a letter for each: integrated or discrete) and MOCK_TRACE are read at run time.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRACE(...) (getenv("MOCK_TRACE") && fprintf(stderr, __VA_ARGS__))
#define DEVICES (getenv("MOCK_DEVICES") ?: "d")
#define QUOTED(number) #number
#define TEXT(number) QUOTED(number)

const char nccl_banner[] = "NCCL version 2.27.7+cuda" TEXT(MAJOR) "." TEXT(MINOR);

int cuDriverGetVersion(int *version) { *version = 1000 * MAJOR + 10 * MINOR; return STATUS; }
int cuDeviceGetCount(int *count) { *count = strlen(DEVICES); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { WARP = 10, MULTIPROCESSORS = 16, INTEGRATED = 18, MAJOR_CAPABILITY = 75, MINOR_CAPABILITY = 76, SHARED = 97 };
    const int values[] = {
        [INTEGRATED] = DEVICES[device] == 'i', [WARP] = 32, [MULTIPROCESSORS] = 132, [SHARED] = 227 << 10,
        [MAJOR_CAPABILITY] = CAPABILITY / 10, [MINOR_CAPABILITY] = CAPABILITY % 10,
    };
    *value = values[attribute];
    return 0;
}

// Each thread's stack of contexts. A context is the index of its device, plus one.
static __thread long contexts[16], context_count;
int cuDevicePrimaryCtxRetain(long *context, int device) { *context = device + 1; return 0; }
int cuCtxGetCurrent(long *context) { *context = contexts[context_count]; return 0; }
int cuCtxPushCurrent_v2(long context) { contexts[++context_count] = context; return 0; }
int cuCtxPopCurrent_v2(long *context) { *context = contexts[context_count--]; return 0; }
int cuCtxSetCurrent(long context) { contexts[context_count] = context; return 0; }
int cuLaunchKernelEx(void) { TRACE("launch in context %ld\n", contexts[context_count]); return 0; }
__attribute__((destructor)) static void trace_exit(void) { TRACE("exit in context %ld\n", contexts[context_count]); }

// The page cache has taken nearly all the memory of an integrated device.
int cuMemGetInfo_v2(unsigned long *free, unsigned long *total) {
    *total = 1ul << 36;
    *free = DEVICES[contexts[context_count] - 1] == 'i' ? 1024 : *total;
    return 0;
}
int cuMemAlloc_v2(unsigned long *address) { *address = 1ul << 40; return 0; }
// A release always fails, which must trouble no later call.
int cuMemFree_v2(void) { return 1; }
int cuGetErrorString(int status, const char **text) { *text = "mock failure"; return 0; }

int nvrtcVersion(int *major, int *minor) { *major = MAJOR, *minor = MINOR; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int *list) { *list = CAPABILITY; return 0; }

// A property is the major version, the minor one or the patch.
#define VERSION(function, ...) \
    int function(int property, int *value) { *value = (int[3]){__VA_ARGS__}[property]; return 0; }
VERSION(cublasGetProperty, MAJOR, MINOR)
VERSION(cublasLtGetProperty, MAJOR, MINOR)
VERSION(cudnnGetProperty, 9, CUDNN_MINOR)
VERSION(cusolverGetProperty, MAJOR - 1, 7, MINOR < 8 ? 1 : 2)

int cublasLtMatmulPreferenceSetAttribute(void *preference, int attribute, const unsigned long *value) {
    enum { IMPL_MASK = 12 };
    if (attribute == IMPL_MASK) TRACE("3M allowed: %lu\n", *value >> 32 & 1);
    return 0;
}
// cuBLASLt lists no algorithm here, so every GEMM ends in this function.
int cublasGemmStridedBatchedEx(
    void *handle, int transform_a, int transform_b, int m, int n, int k, void *alpha,
    void *a, int type_a, int leading_a, long stride_a, void *b, int type_b, int leading_b, long stride_b,
    void *beta, void *c, int type_c, int leading_c, long stride_c, int batch, int compute_type
) {
    TRACE("compute type %d\n", compute_type);
    return 0;
}

int cublasCreate_v2(void) { return STATUS; }
const char *cublasGetStatusString(void) { return "mock failure"; }

unsigned long cudnnGetCudartVersion(void) { return 1000 * MAJOR + 10 * MINOR; }
