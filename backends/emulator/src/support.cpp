// The prelude's functions, and the hooks through which the compiler reports each memory access.
#include "prelude.h"

namespace emulator {

// `Host` in runtime.rs.
struct Host {
    void (*fault)(const void*, const char* message, unsigned line);
    void (*check)(const void*, const void* address, Size bytes, bool write);
    bool (*barrier)(const void*, bool vote);
    const void* (*gather)(const void*, Size threads, const void* local, Size bytes);
    void (*copy_async)(const void*, void* shared, const void* global, Size bytes, bool in_bounds);
    void (*commit_copies)(const void*);
    void (*wait_copies)(const void*, Size pending);
    void (*wait_for_previous_grid)(const void*);
    float (*f16_to_float)(unsigned short);
    unsigned short (*float_to_f16)(float);
    unsigned short (*float_to_bf16)(float);
};

State state;

// The linker's symbols for the bounds of this library, which contain the kernel's constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

void fault(const char* message) {
    state.host->fault(state.context, message, 0);
    __builtin_unreachable();
}

void check(const void* address, Size bytes, bool write) {
    for (auto range : state.local_ranges) {
        Size offset = (Size)address - range.start;
        if (offset < range.bytes && bytes <= range.bytes - offset) return;
    }
    if (!write && (Size)address >= (Size)__ehdr_start && (Size)address < (Size)_end) return;
    state.host->check(state.context, address, bytes, write);
}

const void* gather(int threads, const void* local, Size bytes) {
    return state.host->gather(state.context, threads, local, bytes);
}

void copy_async(void* shared, const void* global, int bytes, bool in_bounds) {
    state.host->copy_async(state.context, shared, global, bytes, in_bounds);
}

void wait_copies(int pending) { state.host->wait_copies(state.context, pending); }

}  // namespace emulator

using emulator::state;

void __syncthreads() { __syncthreads_or(0); }
int __syncthreads_or(int vote) { return state.host->barrier(state.context, vote); }
unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
char* shared_memory() { return state.shared; }
float f16_to_float(unsigned short bits) { return state.host->f16_to_float(bits); }
unsigned short float_to_f16(float value) { return state.host->float_to_f16(value); }
unsigned short float_to_bf16(float value) { return state.host->float_to_bf16(value); }
void commit_copies() { state.host->commit_copies(state.context); }
void wait_for_previous_grid() { state.host->wait_for_previous_grid(state.context); }

unsigned shuffle_xor(unsigned value, int mask) {
    if ((unsigned)mask >= state.warp_size) emulator::fault("shuffles with a lane outside its warp");
    const unsigned* all = gather_from(state.warp_size, value);
    return all[state.thread.x % state.warp_size ^ mask];
}

// Kernels are built with -fsanitize=thread and -fsanitize=alignment only to make them call these.
extern "C" {

__attribute__((visibility("default"))) emulator::State* emulated_state() { return &state; }

#define HOOKS(BYTES)                                                                       \
    void __tsan_read##BYTES(void* address) { emulator::check(address, BYTES, false); }               \
    void __tsan_write##BYTES(void* address) { emulator::check(address, BYTES, true); }               \
    void __tsan_unaligned_read##BYTES(void* address) { emulator::check(address, BYTES, false); }     \
    void __tsan_unaligned_write##BYTES(void* address) { emulator::check(address, BYTES, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_read_range(void* address, emulator::Size bytes) { emulator::check(address, bytes, false); }
void __tsan_write_range(void* address, emulator::Size bytes) { emulator::check(address, bytes, true); }
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}

struct SourceLocation { const char* file; unsigned line, column; };

void __ubsan_handle_type_mismatch_v1(const SourceLocation* location, void*) {
    state.host->fault(state.context, "makes a misaligned access", location->line);
}

}
