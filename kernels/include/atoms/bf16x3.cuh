// Emulates f32 on Hopper tensor cores: each value is three bf16 components, and each product six. A
// is decomposed in registers, and B by a packing kernel. A complex product is a real one with twice
// the K and N extents.

// The floats per element, and the index of the buffer whose flag enables the scalar fallback.
constexpr int COMPONENTS = sizeof(Input) / 4, FALLBACK_FLAG = 3;

DEVICE unsigned round_pair(float x, float y) {
#ifdef EINSMITH_EMULATED
  return round_to_bf16(x) | (unsigned)round_to_bf16(y) << 16;
#else
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x), "f"(y));
  return pair;
#endif
}

// Decomposes two floats into three bf16 pairs that sum to them. Overflow to infinity becomes NaN.
DEVICE void decompose_pair(float x, float y, unsigned& high, unsigned& middle, unsigned& low) {
  auto extract_pair = [&] {
    const unsigned pair = round_pair(x, y);
    x -= bit_cast<float>(pair << 16), y -= bit_cast<float>(pair & 0xffff0000);
    return pair;
  };
  high = extract_pair(), middle = extract_pair(), low = extract_pair();
}

// Orders floats by magnitude, with zero last. Below MIN_MAGNITUDE, 2^-100, components would lose
// bits.
DEVICE unsigned magnitude(float value) { return bit_cast<unsigned>(value) * 2 - 1; }
constexpr unsigned MIN_MAGNITUDE = (27u << 24) - 1;
