// A stage of a fused kernel, with MMA instructions. Its layouts are those of a direct schedule
// whose lanes are thread groups and whose elements are atoms.

static DEVICE void run(const Arguments& p, bool is_first_k_tile) {
  wait_copies<PENDING_SOURCES>();
  __syncthreads();
  char* shared = shared_memory();
  const unsigned thread_group = threadIdx.x / GROUP_SIZE, group_lane = threadIdx.x % GROUP_SIZE;
  const bool active = lanes(p) * GROUP_SIZE == THREADS || thread_group < lanes(p);
  const OperandOffsets origin = tile(p, 0) + lane(p, thread_group);
  // An atom outside the tile reads the first atom, and is not written.
  auto source = [&](int start, int operand, const OperandOffsets& position) {
    return (const Input*)(shared + start) +
           (is_in_bounds(p, position.predicate) ? position.offset[operand] : 0);
  };
  ElementAccumulator accumulators[FragmentC::COUNT][MmaAtom::ACCUMULATORS] = {};
  auto accumulate_k_tile = [&](unsigned index) {
    const OperandOffsets k_offsets = k_tile(p, index);
    UNROLL for (int batch = 0; batch < FragmentA::COUNT / ROWS; ++batch) {
      MmaAtom::Fragment<ATOM_M> a[ROWS];
      UNROLL for (int i = 0; i < ROWS; ++i) {
        const Input* from = source(TILE_A, A, origin + FragmentA::element(p, batch * ROWS + i));
        a[i] = MmaAtom::load<TileA, ATOM_M>(from + k_offsets.offset[A], group_lane);
      }
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const Input* from = source(TILE_B, B, origin + FragmentB::element(p, batch * COLUMNS + j));
        const auto b = MmaAtom::load<TileB, ATOM_N>(from + k_offsets.offset[B], group_lane);
        UNROLL for (int i = 0; i < ROWS; ++i)
            MmaAtom::multiply(accumulators[(batch * ROWS + i) * COLUMNS + j], a[i], b);
      }
    }
  };
  if (active) for_each_index<UNROLLED_K_TILES>(k_tile_count(p), accumulate_k_tile);
  if constexpr (OVERWRITES) __syncthreads();
  UNROLL for (int index = 0; index < FragmentC::COUNT; ++index) {
    const OperandOffsets position = origin + FragmentC::element(p, index);
    if (!active || !is_in_bounds(p, position.predicate)) continue;
    MmaAtom::write_accumulators<TileC>((Output*)(shared + TILE_C) + position.offset[C], group_lane,
                                       accumulators[index],
                                       ACCUMULATES_K_TILES && !is_first_k_tile);
  }
}
