// Multiplies shared-memory tiles with an MmaAtom. A tile has the strides BATCH, OUTER and INNER: M
// and K for A, N and K for B, M and N for C.

struct Mainloop {
  using LoadB = TileLoad<CopyB, B>;
  int row, column, batch, slice, lane;
  ElementAccumulator accumulators[BATCHES][ROWS][COLUMNS][MmaAtom::ACCUMULATORS] = {};

  DEVICE Mainloop(const Arguments& p) : lane(threadIdx.x % GROUP_SIZE) {
    const OperandOffsets position = thread_group(p, threadIdx.x / GROUP_SIZE);
    row = position.offset[0] * ATOM_M, column = position.offset[1] * ATOM_N;
    batch = position.offset[2], slice = position.predicate;
  }

  DEVICE bool is_idle() const {
    return GROUP_COUNT * GROUP_SIZE < THREADS && threadIdx.x >= GROUP_COUNT * GROUP_SIZE;
  }
  DEVICE void complete(const Arguments&) {}

  DEVICE void multiply(const Input* tile_a, const Input* tile_b) {
    if (is_idle()) return;
    tile_a += batch * TileA::BATCH + row * TileA::OUTER + slice * ATOM_K * TileA::INNER;
    tile_b += batch * TileB::BATCH + column * TileB::OUTER + slice * ATOM_K * TileB::INNER;
    ROLLED for (int done = 0; done < K_EXTENT; done += UNROLLED_K) {
      UNROLL for (int k = 0; k < UNROLLED_K; ++k) {
        UNROLL for (int h = 0; h < BATCHES; ++h) {
          const int k_index = (done + k) * SLICES * ATOM_K;
          const Input* from_a = tile_a + h * GROUPS_BATCH * TileA::BATCH + k_index * TileA::INNER;
          const Input* from_b = tile_b + h * GROUPS_BATCH * TileB::BATCH + k_index * TileB::INNER;
          MmaAtom::Fragment<ATOM_M> a[ROWS];
          UNROLL for (int i = 0; i < ROWS; ++i) {
            a[i] =
                MmaAtom::load<TileA, ATOM_M>(from_a + i * GROUPS_M * ATOM_M * TileA::OUTER, lane);
          }
          UNROLL for (int j = 0; j < COLUMNS; ++j) {
            const auto b =
                MmaAtom::load<TileB, ATOM_N>(from_b + j * GROUPS_N * ATOM_N * TileB::OUTER, lane);
            UNROLL for (int i = 0; i < ROWS; ++i) MmaAtom::multiply(accumulators[h][i][j], a[i], b);
          }
        }
      }
    }
  }

  DEVICE void write_accumulators(Staged* tile) {
    if (is_idle()) return;
    tile += slice * TileC::SIZE + batch * TileC::BATCH + row * TileC::OUTER + column * TileC::INNER;
    UNROLL for (int h = 0; h < BATCHES; ++h) {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int j = 0; j < COLUMNS; ++j) {
          const int atom_offset =
              i * GROUPS_M * ATOM_M * TileC::OUTER + j * GROUPS_N * ATOM_N * TileC::INNER;
          MmaAtom::write_accumulators<TileC>(tile + h * GROUPS_BATCH * TileC::BATCH + atom_offset,
                                             lane, accumulators[h][i][j]);
        }
      }
    }
  }
};
