// Macros and functions that every prelude uses.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

DEVICE unsigned short round_to_bf16(float value) {
  const unsigned bits = bit_cast<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
