// Element types, arithmetic and vectorised memory access.

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Array {
  T data[N];
};
template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <bool IS_BF16>
struct Storage16 {
  unsigned short bits;
  Storage16() = default;
  DEVICE Storage16(float value) : bits(IS_BF16 ? float_to_bf16(value) : float_to_f16(value)) {}
  DEVICE operator float() const {
    return IS_BF16 ? bit_cast<float>((unsigned)bits << 16) : f16_to_float(bits);
  }
};
using Float16 = Storage16<false>;
using BFloat16 = Storage16<true>;

template <class T>
DEVICE T multiply_add(T a, T b, T c) {
  return a * b + c;
}
template <class R>
DEVICE Complex<R> multiply_add(Complex<R> a, Complex<R> b, Complex<R> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}
template <class R>
DEVICE Complex<R> operator*(Complex<R> a, Complex<R> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
template <class R>
DEVICE Complex<R> operator+(Complex<R> a, Complex<R> b) {
  return {a.re + b.re, a.im + b.im};
}

// A real factor scales each component separately, so that an infinite one does not make the other
// NaN.
template <class T>
DEVICE T apply_scale(T factor, T value) {
  return factor * value;
}
template <class R>
DEVICE Complex<R> apply_scale(Complex<R> factor, Complex<R> value) {
  return factor.im == 0 ? Complex<R>{factor.re * value.re, factor.re * value.im} : factor * value;
}

template <bool CONJUGATE, class T>
DEVICE T conjugate_if(T value) {
  return value;
}
template <bool CONJUGATE, class R>
DEVICE Complex<R> conjugate_if(Complex<R> value) {
  return {value.re, CONJUGATE ? -value.im : value.im};
}

// Memory is accessed as whole words, which compilers turn into one instruction.
template <int BYTES>
struct Bits {
  using Type = Array<unsigned, BYTES / 4>;
};
template <>
struct Bits<2> {
  using Type = unsigned short;
};
template <int N, class T>
using Raw = typename Bits<N * sizeof(T)>::Type;

template <int N, class T>
DEVICE Raw<N, T> read_raw(const T* pointer, bool in_bounds = true) {
  Raw<N, T> raw = {};
  if (in_bounds) raw = *(const Raw<N, T>*)pointer;
  return raw;
}

// Reads or writes N elements STRIDE apart, in one access if they are CONTIGUOUS and aligned.
template <int N, bool CONTIGUOUS = true, int STRIDE = 1, class T>
DEVICE Array<T, N> read(const T* pointer) {
  if constexpr (CONTIGUOUS) return bit_cast<Array<T, N>>(read_raw<N>(pointer));
  Array<T, N> pack;
  UNROLL for (int i = 0; i < N; ++i) pack.data[i] = pointer[i * STRIDE];
  return pack;
}
template <bool CONTIGUOUS = true, int STRIDE = 1, class T, int N>
DEVICE void write(T* pointer, const Array<T, N>& pack) {
  if constexpr (CONTIGUOUS) {
    *(Raw<N, T>*)pointer = bit_cast<Raw<N, T>>(pack);
  } else {
    UNROLL for (int i = 0; i < N; ++i) pointer[i * STRIDE] = pack.data[i];
  }
}

// Writes N accumulators to a tile, or adds them to it if `accumulate`.
template <int N, bool CONTIGUOUS, int STRIDE, class T, class ElementAccumulator>
DEVICE void store_accumulators(T* pointer, const ElementAccumulator* accumulators,
                               bool accumulate) {
  Array<T, N> pack = {};
  if (accumulate) pack = read<N, CONTIGUOUS, STRIDE>(pointer);
  UNROLL for (int i = 0; i < N; ++i) pack.data[i] =
      accumulate ? ElementAccumulator(pack.data[i]) + accumulators[i] : accumulators[i];
  write<CONTIGUOUS, STRIDE>(pointer, pack);
}
