// NVIDIA's intrinsics. The emulator supplies its own.

#ifndef EINSMITH_EMULATED
DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE unsigned shuffle_xor(unsigned value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Products that are never fused with a sum.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

DEVICE float f16_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE unsigned short float_to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800
DEVICE unsigned short float_to_bf16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
template <int BYTES, bool CACHED>
DEVICE void copy_async(void* shared, const void* global, bool in_bounds) {
  const unsigned target = shared_address(shared), length = in_bounds ? BYTES : 0;
  if constexpr (BYTES == 16 && !CACHED) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(global), "r"(length));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(global),
                 "r"(length), "n"(BYTES));
  }
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
DEVICE unsigned short float_to_bf16(float value) { return round_to_bf16(value); }
template <int BYTES, bool CACHED>
DEVICE void copy_async(void* shared, const void* global, bool in_bounds);
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void wait_copies() {}
#endif

// A kernel may be started while the one before it is ending.
DEVICE void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
#endif
