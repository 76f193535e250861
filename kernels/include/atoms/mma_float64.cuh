// mma.sync on f64.

#ifndef EINSMITH_EMULATED
DEVICE void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  UNROLL for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
  }
#endif
}
#endif

DEVICE void mma_f64(Complex<double> (&c)[4], const Complex<double> (&a)[4],
                    const Complex<double> (&b)[2]) {
  double re[4], im[4], a_re[4], a_im[4];
  UNROLL for (int i = 0; i < 4; ++i) re[i] = c[i].re, im[i] = c[i].im, a_re[i] = a[i].re,
                                     a_im[i] = a[i].im;
  const double b_re[] = {b[0].re, b[1].re}, b_im[] = {b[0].im, b[1].im},
               minus_b_im[] = {-b[0].im, -b[1].im};
  mma_f64(re, a_re, b_re);
  mma_f64(im, a_re, b_im);
  mma_f64(re, a_im, minus_b_im);
  mma_f64(im, a_im, b_re);
  UNROLL for (int i = 0; i < 4; ++i) c[i] = {re[i], im[i]};
}

// A warp's 16 x 8 x 8 product of real or complex f64 values.
struct MmaAtom {
  static constexpr int ACCUMULATORS = 4;
  template <int COUNT>
  struct Fragment {
    Input data[COUNT / 4];
  };

  template <class Tile, int COUNT>
  static DEVICE Fragment<COUNT> load(const Input* tile, int lane) {
    tile += lane / 4 * Tile::OUTER + lane % 4 * Tile::INNER;
    Fragment<COUNT> fragment;
    UNROLL for (int i = 0; i < COUNT / 4; ++i) {
      const int outer = i % (COUNT / 8) * 8, inner = i / (COUNT / 8) * 4;
      fragment.data[i] =
          conjugate_if<Tile::CONJUGATE>(tile[outer * Tile::OUTER + inner * Tile::INNER]);
    }
    return fragment;
  }

  static DEVICE void multiply(ElementAccumulator (&accumulators)[ACCUMULATORS],
                              const Fragment<16>& a, const Fragment<8>& b) {
    mma_f64(accumulators, a.data, b.data);
  }

  template <class Tile, class T>
  static DEVICE void write_accumulators(T* tile, int lane,
                                        const ElementAccumulator (&accumulators)[ACCUMULATORS],
                                        bool accumulate = false) {
    write_warp_accumulators<Tile, 2>(tile, lane, accumulators, accumulate);
  }
};
