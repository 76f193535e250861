// Tile copies of a dynamic-shape kernel, with the interface of tile_copy.cuh.

// The predicate of a point outside the tile or the tensors. Its offsets are zero.
constexpr unsigned OUT_OF_BOUNDS = ~0u;
enum { ROW_TABLE = 0, COLUMN_TABLE = MAX_TILE_M, K_TABLE = MAX_TILE_M + MAX_TILE_N };

DEVICE OperandOffsets* get_offset_tables() {
  return (OperandOffsets*)(shared_memory() + OFFSET_TABLES);
}

DEVICE void prepare_copies(const Arguments& p, const OperandOffsets& origin) {
  for (unsigned index = threadIdx.x; index < K_TABLE + MAX_TILE_K; index += THREADS) {
    auto list = [&](bool is_in_tile, const OperandOffsets& position) {
      get_offset_tables()[index] =
          is_in_tile && is_in_bounds(p, origin.predicate + position.predicate)
              ? position
              : OperandOffsets{{}, OUT_OF_BOUNDS};
    };
    if (index < COLUMN_TABLE) list(index < rows(p), row(p, index));
    else if (index < K_TABLE)
      list(index - COLUMN_TABLE < columns(p), column(p, index - COLUMN_TABLE));
    else list(index - K_TABLE < k_extent(p), k_index(p, index - K_TABLE));
  }
  __syncthreads();
}

// A thread's first point in a tile.
template <class Copy, class Tile>
struct CopyThread {
  static constexpr int ACTIVE_THREADS = Copy::OUTER_LANES * Copy::INNER_LANES;
  const int outer = Tile::INNER_CONTIGUOUS ? threadIdx.x % ACTIVE_THREADS / Copy::INNER_LANES
                                           : threadIdx.x % Copy::OUTER_LANES;
  const int inner = Tile::INNER_CONTIGUOUS ? threadIdx.x % Copy::INNER_LANES
                                           : threadIdx.x % ACTIVE_THREADS / Copy::OUTER_LANES;

  DEVICE bool is_idle() const { return ACTIVE_THREADS < THREADS && threadIdx.x >= ACTIVE_THREADS; }
  template <class T>
  DEVICE T* point(T* tile, int i, int j) const {
    return tile + (outer * Tile::OUTER + inner * Tile::INNER) +
           (i * Copy::OUTER_LANES * Tile::OUTER + j * Copy::INNER_LANES * Tile::INNER);
  }
};

template <bool IS_A>
struct TileOf {
  using Type = TileA;
};
template <>
struct TileOf<false> {
  using Type = TileB;
};

// A row or column that is out of bounds reads the first, and its accumulators are never stored.
template <class Copy, int OPERAND>
struct TileLoad : CopyThread<Copy, typename TileOf<OPERAND == A>::Type> {
  Index lines[Copy::OUTERS];
  OperandOffsets terms[Copy::INNERS];
  Raw<1, Input> fragment[Copy::OUTERS][Copy::INNERS];

  DEVICE TileLoad(const Arguments&) {
    const OperandOffsets* outers =
        get_offset_tables() + (OPERAND == A ? ROW_TABLE : COLUMN_TABLE) + this->outer;
    UNROLL for (int i = 0; i < Copy::OUTERS; ++i) lines[i] =
        outers[i * Copy::OUTER_LANES].offset[OPERAND];
    UNROLL for (int j = 0; j < Copy::INNERS; ++j) terms[j] =
        get_offset_tables()[K_TABLE + this->inner + j * Copy::INNER_LANES];
  }
  DEVICE void await(unsigned) {}

  DEVICE void start(const Arguments& p, const OperandOffsets& origin, Input* tile, unsigned = 0) {
    if (this->is_idle()) return;
    const Input* buffer = (const Input*)p.buffers[OPERAND];
    UNROLL for (int j = 0; j < Copy::INNERS; ++j) {
      const bool in_bounds = terms[j].predicate != OUT_OF_BOUNDS &&
                             is_in_bounds(p, origin.predicate + terms[j].predicate);
      const Index first = origin.offset[OPERAND] + (in_bounds ? terms[j].offset[OPERAND] : 0);
      UNROLL for (int i = 0; i < Copy::OUTERS; ++i) {
        const Input* source = buffer + (first + lines[i]);
        if constexpr (Copy::ASYNCHRONOUS)
          copy_async<sizeof(Input), true>(this->point(tile, i, j), source, in_bounds);
        else fragment[i][j] = read_raw<1>(source, in_bounds);
      }
    }
  }

  DEVICE void finish(const Arguments&, Input* tile) {
    if (Copy::ASYNCHRONOUS || this->is_idle()) return;
    UNROLL for (int i = 0; i < Copy::OUTERS; ++i) {
      UNROLL for (int j = 0; j < Copy::INNERS; ++j) * (Raw<1, Input>*)this->point(tile, i, j) =
          fragment[i][j];
    }
  }
};

template <int SLICES, int PITCH, bool>
DEVICE void store_tile(const Arguments& p, const OperandOffsets& origin, const Staged* tile) {
  const CopyThread<CopyC, TileC> thread;
  if (thread.is_idle()) return;
  OperandOffsets column_offsets[CopyC::INNERS];
  UNROLL for (int j = 0; j < CopyC::INNERS; ++j) column_offsets[j] =
      get_offset_tables()[COLUMN_TABLE + thread.inner + j * CopyC::INNER_LANES];
  UNROLL for (int i = 0; i < CopyC::OUTERS; ++i) {
    const OperandOffsets row_offset =
        get_offset_tables()[ROW_TABLE + thread.outer + i * CopyC::OUTER_LANES];
    if (row_offset.predicate == OUT_OF_BOUNDS) continue;
    UNROLL for (int j = 0; j < CopyC::INNERS; ++j) {
      auto sum = read<1>(thread.point(tile, i, j));
      for (int slice = 1; slice < SLICES; ++slice)
        sum.data[0] = sum.data[0] + thread.point(tile, i, j)[slice * PITCH];
      if (column_offsets[j].predicate != OUT_OF_BOUNDS)
        store(p, origin.offset[C] + row_offset.offset[C] + column_offsets[j].offset[C], 0, sum);
    }
  }
}
