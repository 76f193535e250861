// AMD's MMA instructions: MFMA on wavefronts of 64 (CDNA), and WMMA on wavefronts of 32 (RDNA 3).

#ifndef EINSMITH_EMULATED
template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));
template <class T, class From, int N>
DEVICE Vector<T, N> vector_of(const From (&values)[N]) {
  Vector<T, N> vector;
  UNROLL for (int i = 0; i < N; ++i) vector[i] = bit_cast<T>(values[i]);
  return vector;
}

template <bool IS_BF16, int ACCUMULATORS, class T, int VALUES>
DEVICE void mma_amd(float (&c)[ACCUMULATORS], const T (&a)[VALUES], const T (&b)[VALUES]) {
  auto accumulators = vector_of<float>(c);
#define OPERANDS(TYPE) vector_of<TYPE>(a), vector_of<TYPE>(b), accumulators
#ifdef __GFX11__
  if constexpr (IS_BF16)
    accumulators = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(OPERANDS(short));
  else accumulators = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(OPERANDS(_Float16));
#elif defined(__gfx90a__)
  // Its 16-bit MFMA flushes subnormals. The f32 one does not, and has the same layout of C.
  const auto widen = [](T value) {
    const auto bits = bit_cast<unsigned short>(value);
    return IS_BF16 ? bit_cast<float>((unsigned)bits << 16) : (float)bit_cast<_Float16>(bits);
  };
  UNROLL for (int i = 0; i < VALUES; ++i) accumulators =
      __builtin_amdgcn_mfma_f32_16x16x4f32(widen(a[i]), widen(b[i]), accumulators, 0, 0, 0);
#else
  if constexpr (IS_BF16)
    accumulators = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(OPERANDS(short), 0, 0, 0);
  else accumulators = __builtin_amdgcn_mfma_f32_16x16x16f16(OPERANDS(_Float16), 0, 0, 0);
#endif
  UNROLL for (int i = 0; i < ACCUMULATORS; ++i) c[i] = accumulators[i];
}

template <bool>
DEVICE void mma_amd(double (&c)[4], const double (&a)[1], const double (&b)[1]) {
#ifndef __GFX11__
  const auto accumulators =
      __builtin_amdgcn_mfma_f64_16x16x4f64(a[0], b[0], vector_of<double>(c), 0, 0, 0);
  UNROLL for (int i = 0; i < 4; ++i) c[i] = accumulators[i];
#endif
}
#endif

template <bool>
DEVICE void mma_amd(Complex<double> (&c)[4], const Complex<double> (&a)[1],
                    const Complex<double> (&b)[1]) {
  double re[4], im[4];
  UNROLL for (int i = 0; i < 4; ++i) re[i] = c[i].re, im[i] = c[i].im;
  mma_amd<false>(re, {a->re}, {b->re});
  mma_amd<false>(im, {a->re}, {b->im});
  mma_amd<false>(re, {a->im}, {-b->im});
  mma_amd<false>(im, {a->im}, {b->re});
  UNROLL for (int i = 0; i < 4; ++i) c[i] = {re[i], im[i]};
}

// A wavefront's 16 x 16 product. Each of its GROUPS of 16 lanes spans the rows of A and the columns
// of B and C. MFMA partitions K among the groups, and WMMA replicates it.
struct MmaAtom {
  static constexpr int GROUPS = GROUP_SIZE / 16, ACCUMULATORS = 16 / GROUPS,
                       VALUES = GROUPS == 4 ? ATOM_K / 4 : ATOM_K;
  template <int>
  using Fragment = Array<Input, VALUES>;

  template <class Tile, int COUNT>
  static DEVICE Fragment<COUNT> load(const Input* tile, int lane) {
    tile += lane % 16 * Tile::OUTER + lane / 16 * VALUES % ATOM_K * Tile::INNER;
    auto fragment = read<VALUES, Tile::INNER_CONTIGUOUS, Tile::INNER>(tile);
    UNROLL for (int i = 0; i < VALUES; ++i) fragment.data[i] =
        conjugate_if<Tile::CONJUGATE>(fragment.data[i]);
    return fragment;
  }

  static DEVICE void multiply(ElementAccumulator (&accumulators)[ACCUMULATORS],
                              const Fragment<16>& a, const Fragment<16>& b) {
    mma_amd<IS_BF16>(accumulators, a.data, b.data);
  }

  // MFMA on 16-bit values gives each group four consecutive rows. The others interleave the rows.
  template <class Tile, class T>
  static DEVICE void write_accumulators(T* tile, int lane,
                                        const ElementAccumulator (&accumulators)[ACCUMULATORS],
                                        bool accumulate = false) {
    UNROLL for (int i = 0; i < ACCUMULATORS; ++i) {
      const int row = VALUES == 4 ? lane / 16 * 4 + i : i * GROUPS + lane / 16;
      store_accumulators<1, false, 1>(tile + row * Tile::OUTER + lane % 16 * Tile::INNER,
                                      accumulators + i, accumulate);
    }
  }
};
