// The functions that generated scalar code calls.

template <class T>
DEVICE T from_bits(unsigned long long bits) {
  if constexpr (sizeof(T) == 4) return bit_cast<T>((unsigned)bits);
  else return bit_cast<T>(bits);
}

template <class T>
DEVICE T plus(T a, T b) {
  return a + b;
}
template <class T>
DEVICE T minus(T a, T b) {
  return a - b;
}
template <class T>
DEVICE T negate(T a) {
  return -a;
}
#define DEFINE_WRAPPING_OPS(T)                                                 \
  DEVICE T plus(T a, T b) { return (unsigned T)a + (unsigned T)b; }            \
  DEVICE T minus(T a, T b) { return (unsigned T)a - (unsigned T)b; }           \
  DEVICE T negate(T a) { return 0 - (unsigned T)a; }                           \
  DEVICE T rounded_product(T a, T b) { return (unsigned T)a * (unsigned T)b; } \
  DEVICE T absolute(T a) { return a < 0 ? negate(a) : a; }
DEFINE_WRAPPING_OPS(int)
DEFINE_WRAPPING_OPS(long long)
DEVICE float absolute(float a) { return fabsf(a); }
DEVICE double absolute(double a) { return fabs(a); }

template <class T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}
#if __CUDA_ARCH__ >= 800 && !defined(EINSMITH_EMULATED)
// One instruction in place of three, which 16-bit reductions cannot hide behind their loads.
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// From a float to an integer, as Rust's `as` converts.
template <class To, class From>
DEVICE To saturating_cast(From a) {
  constexpr To MAX = ~0ull >> (65 - 8 * sizeof(To));
  return a != a ? 0 : a >= (From)MAX ? MAX : a <= (From)(-MAX - 1) ? -MAX - 1 : (To)a;
}

DEVICE unsigned long long round_bits_to_odd(unsigned long long bits, unsigned long long mask) {
  return (bits | ((bits & mask) + mask)) & ~mask;
}
DEVICE double round_to_odd(double a, unsigned long long mask) {
  return bit_cast<double>(round_bits_to_odd(bit_cast<unsigned long long>(a), mask));
}
DEVICE long long round_to_odd(long long a, unsigned long long mask) {
  return (unsigned long long)absolute(a) >> 53 == 0 ? a : (long long)round_bits_to_odd(a, mask);
}

template <class T>
DEVICE T normalizing_scale(T a) {
  constexpr int FRACTION = sizeof(T) == 4 ? 23 : 52, BIAS = sizeof(T) == 4 ? 127 : 1023;
  int biased;
  if constexpr (sizeof(T) == 4) biased = bit_cast<unsigned>(absolute(a)) >> FRACTION;
  else biased = bit_cast<unsigned long long>(absolute(a)) >> FRACTION;
  return from_bits<T>((unsigned long long)(2 * BIAS - minimum(biased, 2 * BIAS - 1)) << FRACTION);
}

template <class T>
DEVICE T range_scale(T a, T b, T max_magnitude, T min_magnitude, T scale) {
  a = absolute(a), b = absolute(b);
  return a > max_magnitude || b > max_magnitude   ? T(0.25)
         : a < min_magnitude && b < min_magnitude ? scale
                                                  : T(1);
}

DEVICE float fused_multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fused_multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE float exponential(float a) { return expf(a); }
DEVICE double exponential(double a) { return exp(a); }

// Within 1 ulp, where `a` and the result are normal. It omits the range checks of a division.
template <class T>
DEVICE T approximate_reciprocal(T a) {
  return 1 / a;
}
#if defined(__CUDA_ARCH__) && !defined(EINSMITH_EMULATED)
DEVICE float approximate_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
DEVICE double approximate_reciprocal(double a) {
  double estimate;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(estimate) : "d"(a));
  // One cubic step extends the estimate's 20 bits to full precision.
  const double error = fma(-a, estimate, 1.0);
  return fma(estimate, fma(error, error, error), estimate);
}
#endif

template <class T>
DEVICE T sigmoid(T x) {
  const T decay = exponential(-absolute(x));
  return rounded_product(x < 0 ? decay : T(1), approximate_reciprocal(1 + decay));
}

template <class T, int N>
DEVICE T evaluate_polynomial(T x, const Array<T, N>& coefficients) {
  T sum = coefficients.data[N - 1];
  UNROLL for (int i = N - 2; i >= 0; --i) sum = fused_multiply_add(sum, x, coefficients.data[i]);
  return sum;
}

// max(x, 0) - |x| exp(-x^2 / 2) P(|x|) / Q(|x|), which does not cancel in the negative tail.
template <bool IS_16_BIT, class T, int P, int Q>
DEVICE T gelu(T x, T limit, const Array<T, P>& numerator, const Array<T, Q>& denominator) {
  const T a = minimum(absolute(x), limit);
  const T ratio = evaluate_polynomial(a, numerator) *
                  approximate_reciprocal(evaluate_polynomial(a, denominator));
  const T positive = maximum(T(-0.0), x);
  if constexpr (IS_16_BIT) {
    return fused_multiply_add(-a * ratio, exp2f(a * a * -0.72134752f), positive);
  } else {
    // exp would amplify the rounding error of the exponent, so that is applied as a factor.
    const T half = a * T(-0.5), exponent = rounded_product(half, a),
            error = fused_multiply_add(half, a, -exponent);
    return fused_multiply_add(-fused_multiply_add(a, error, a) * ratio, exponential(exponent),
                              positive);
  }
}

DEVICE long long random_bits(unsigned long long state, int bits) {
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
  state = (state ^ state >> 27) * 0x94d049bb133111ebull;
  return (state ^ state >> 31) >> (64 - bits);
}
