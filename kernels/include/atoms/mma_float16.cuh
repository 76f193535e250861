// mma.sync on f16 and bf16.

#ifndef EINSMITH_EMULATED
#define LOAD_MATRICES(SHAPE, ...) \
  asm volatile("ldmatrix.sync.aligned.m8n8" SHAPE __VA_ARGS__ : "r"(shared_address(row)) : "memory")
template <bool TRANSPOSE>
DEVICE void load_matrices(unsigned (&r)[4], const void* row) {
  if constexpr (TRANSPOSE) {
    LOAD_MATRICES(".x4.trans", ".shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]),
                  "=r"(r[2]), "=r"(r[3]));
  } else {
    LOAD_MATRICES(".x4", ".shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]),
                  "=r"(r[3]));
  }
}
template <bool TRANSPOSE>
DEVICE void load_matrices(unsigned (&r)[2], const void* row) {
  if constexpr (TRANSPOSE) {
    LOAD_MATRICES(".x2.trans", ".shared.b16 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]));
  } else {
    LOAD_MATRICES(".x2", ".shared.b16 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]));
  }
}

#define MMA_16_BIT(TYPE)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool IS_BF16>
DEVICE void mma_16_bit(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (IS_BF16) MMA_16_BIT("bf16");
  else MMA_16_BIT("f16");
}
#endif

// A warp's 16 x 8 x 16 product of 16-bit values.
struct MmaAtom {
  static constexpr int ACCUMULATORS = 4;
  template <int COUNT>
  struct Fragment {
    unsigned data[COUNT / 4];
  };

  // A fragment consists of 8 x 8 matrices, ordered along M or N first, then along K.
  template <class Tile, int COUNT>
  static DEVICE Fragment<COUNT> load(const Input* tile, int lane) {
    auto matrix = [&](int i) {
      return tile + i % (COUNT / 8) * 8 * Tile::OUTER + i / (COUNT / 8) % 2 * 8 * Tile::INNER;
    };
    Fragment<COUNT> fragment;
    if constexpr (Tile::INNER_CONTIGUOUS || Tile::OUTER_CONTIGUOUS) {
      // Each lane supplies the address of one row of a matrix.
      const int row = lane % 8 * (Tile::INNER_CONTIGUOUS ? Tile::OUTER : Tile::INNER);
      load_matrices<!Tile::INNER_CONTIGUOUS>(fragment.data, matrix(lane / 8) + row);
    } else {
      UNROLL for (int i = 0; i < COUNT / 4; ++i) {
        const Input* pair = matrix(i) + lane / 4 * Tile::OUTER + lane % 4 * 2 * Tile::INNER;
        fragment.data[i] = bit_cast<unsigned>(read<2, false, Tile::INNER>(pair));
      }
    }
    return fragment;
  }

  static DEVICE void multiply(ElementAccumulator (&accumulators)[ACCUMULATORS],
                              const Fragment<16>& a, const Fragment<8>& b) {
    mma_16_bit<IS_BF16>(accumulators, a.data, b.data);
  }

  template <class Tile, class T>
  static DEVICE void write_accumulators(T* tile, int lane,
                                        const ElementAccumulator (&accumulators)[ACCUMULATORS],
                                        bool accumulate = false) {
    write_warp_accumulators<Tile, 2>(tile, lane, accumulators, accumulate);
  }
};
