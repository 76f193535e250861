// What the mock libraries share: the functions of emulated_gpus.rs, and HIP's stream.
#include <cstddef>
#include <cstdint>

struct Emulator;
struct Kernel;
struct ihipStream_t { int device; bool is_stalled = false; };

struct Matrix { size_t address; int32_t transposed, conjugated, leading; int64_t batch_stride; };

// The tensors are x, w and y, and the passes are forward, data and weights.
struct Convolution {
    int32_t pass, rank, groups;
    size_t addresses[3], workspace;
    int32_t shapes[3][5], strides[3][5], stride[3], padding[3], dilation[3];
};

extern "C" {
// Those that return `bool` or a pointer print why they have failed.
Emulator* emulator_new(uint32_t architecture, size_t wave, size_t multiprocessors, size_t shared_bytes);
void* emulator_allocate(Emulator*, size_t bytes);
size_t emulator_free_bytes(Emulator*);
void emulator_free(Emulator*, void* address);
bool emulator_upload(Emulator*, void* target, const void* source, size_t bytes);
bool emulator_download(Emulator*, void* target, const void* source, size_t bytes);
// Gives `sink` the binary, or else the compiler's messages.
bool emulator_compile(const char* source, void (*sink)(void*, const char*, size_t), void* context);
Kernel* emulator_load(Emulator*, const void* binary, size_t bytes);
size_t emulator_argument_bytes(Kernel*);
void emulator_unload(Kernel*);
bool emulator_launch(Emulator*, Kernel*, uint32_t x, uint32_t y, uint32_t threads,
                     uint32_t shared_bytes, const void* arguments);
bool emulator_gemm(Emulator*, const char* dtype, int32_t m, int32_t n, int32_t k, int32_t batch,
                   const Matrix matrices[3], const void* alpha, const void* beta);
bool emulator_convolve(Emulator*, const char* dtype, const Convolution*);

// In hip.cpp: the GPU of a stream, or null unless it is the calling thread's current one.
Emulator* mock_emulator(ihipStream_t*);
}

// What the mock hiprtc puts before the emulator's binary.
struct CodeHeader { char magic[8], architecture[16]; size_t bytes; };
constexpr char CODE_MAGIC[8] = "mockbin";
