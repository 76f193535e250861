// AMD's intrinsics. The emulator supplies its own.

#ifndef EINSMITH_EMULATED
DEVICE char* shared_memory() {
  extern __shared__ __attribute__((aligned(16))) char memory[];
  return memory;
}
DEVICE unsigned shuffle_xor(unsigned value, int mask) { return __shfl_xor(value, mask); }
template <class T>
DEVICE T rounded_product(T a, T b) {
#pragma clang fp contract(off)
  return a * b;
}
DEVICE float f16_to_float(unsigned short bits) {
  float value = bit_cast<_Float16>(bits);
#ifdef __gfx90a__
  // Keeps the compiler from combining multiply-adds into v_dot2_f32_f16, which flushes subnormals.
  asm("" : "+v"(value));
#endif
  return value;
}
DEVICE unsigned short float_to_f16(float value) {
  return bit_cast<unsigned short>((_Float16)value);
}
DEVICE unsigned short float_to_bf16(float value) { return round_to_bf16(value); }
template <int BYTES, bool CACHED>
DEVICE void copy_async(void* shared, const void* global, bool in_bounds);
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void wait_copies() {}
DEVICE void wait_for_previous_grid() {}
#endif
