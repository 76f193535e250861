// Reductions along the rows of a loop nest.

enum {
  ROW_COUNT = COUNTS,
  COLUMN_COUNT,
  TILES,
  SPLIT_COUNT,
  COLUMNS_PER_BLOCK,
  LANES,
  LANE_SHIFT,
  ROW_SHIFT,
  ROWS_PER_BLOCK
};

// One accumulator for each of a thread's rows. `Combiner` has `identity` and `combine`.
template <int NUMBER, class T, class Combiner>
struct Reduction {
  using Row = Array<T, ROW_WIDTH>;
  Row row;

  DEVICE T operator[](int element) const { return row.data[element % ROW_WIDTH]; }
  DEVICE void clear() {
    UNROLL for (int i = 0; i < ROW_WIDTH; ++i) row.data[i] = Combiner::identity();
  }
  DEVICE void add(int element, T value) {
    row.data[element % ROW_WIDTH] = Combiner::combine((*this)[element], value);
  }
  DEVICE void add(const Row& other) {
    UNROLL for (int i = 0; i < ROW_WIDTH; ++i) add(i, other.data[i]);
  }

  // The workspace slot for one block's partial result of a row.
  static DEVICE Row& partial(const Arguments& p, Count split, Count row) {
    const unsigned long long splits = count(p, SPLIT_COUNT), rows = count(p, ROW_COUNT);
    return ((Row*)(p.buffers[0] + NUMBER * splits * rows * (8 * ROW_WIDTH)))[split * rows + row];
  }

  // Combines with the lane whose index differs from this one's in `bit`.
  DEVICE void exchange(int bit) {
    auto words = bit_cast<Array<unsigned, sizeof(Row) / 4>>(row);
    UNROLL for (int i = 0; i < sizeof(Row) / 4; ++i) words.data[i] =
        shuffle_xor(words.data[i], bit);
    add(bit_cast<Row>(words));
  }

  // The shared memory for one warp's result. Reductions do not overlap, so they need no barrier
  // between them.
  static DEVICE Row& get_warp_slot(unsigned warp) {
    return ((Row*)(shared_memory() + NUMBER * (THREADS / WARP_SIZE) * (8 * ROW_WIDTH)))[warp];
  }

  // Reduces across the threads from `first` whose indices differ in the bits of `warp_mask`.
  DEVICE void reduce_across_warps(unsigned first, unsigned warp_mask) {
    Row* reduction_buffer = (Row*)shared_memory();
    const unsigned lowest = warp_mask & -warp_mask;
    __syncthreads();
    reduction_buffer[threadIdx.x] = row;
    __syncthreads();
    row = reduction_buffer[first];
    for (unsigned other = lowest; other <= warp_mask; other += lowest)
      add(reduction_buffer[first + other]);
  }
};
