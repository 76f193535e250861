// One thread's scalar multiply-adds. Its shape is the vector width of shared-memory accesses.
struct MmaAtom {
  static constexpr int ACCUMULATORS = ATOM_M * ATOM_N;
  template <int COUNT>
  struct Fragment {
    ElementAccumulator data[COUNT][ATOM_K];
  };

  template <class Tile, int COUNT>
  static DEVICE Fragment<COUNT> load(const Input* tile, int) {
    Fragment<COUNT> fragment;
    auto set_value = [&](int i, int k, Input value) {
      fragment.data[i][k] = conjugate_if<Tile::CONJUGATE>(ElementAccumulator(value));
    };
    if constexpr (Tile::INNER_CONTIGUOUS) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        const auto pack = read<ATOM_K>(tile + i * Tile::OUTER);
        UNROLL for (int k = 0; k < ATOM_K; ++k) set_value(i, k, pack.data[k]);
      }
    } else {
      UNROLL for (int k = 0; k < ATOM_K; ++k) {
        const auto pack = read<COUNT, Tile::OUTER_CONTIGUOUS, Tile::OUTER>(tile + k * Tile::INNER);
        UNROLL for (int i = 0; i < COUNT; ++i) set_value(i, k, pack.data[i]);
      }
    }
    return fragment;
  }

  static DEVICE void multiply(ElementAccumulator (&accumulators)[ACCUMULATORS],
                              const Fragment<ATOM_M>& a, const Fragment<ATOM_N>& b) {
    UNROLL for (int k = 0; k < ATOM_K; ++k) {
      UNROLL for (int i = 0; i < ACCUMULATORS; ++i) accumulators[i] =
          multiply_add(a.data[i / ATOM_N][k], b.data[i % ATOM_N][k], accumulators[i]);
    }
  }

  template <class Tile>
  static DEVICE void write_accumulators(Staged* tile, int,
                                        const ElementAccumulator (&accumulators)[ACCUMULATORS]) {
    constexpr bool COLUMN_MAJOR = Tile::OUTER_CONTIGUOUS;
    constexpr int WIDTH = COLUMN_MAJOR ? ATOM_M : ATOM_N;
    UNROLL for (int line = 0; line < ACCUMULATORS / WIDTH; ++line) {
      Array<Staged, WIDTH> pack;
      UNROLL for (int i = 0; i < WIDTH; ++i) pack.data[i] =
          accumulators[COLUMN_MAJOR ? i * ATOM_N + line : line * ATOM_N + i];
      write<COLUMN_MAJOR || Tile::INNER_CONTIGUOUS, Tile::INNER>(
          tile + line * (COLUMN_MAJOR ? Tile::INNER : Tile::OUTER), pack);
    }
  }
};
