// A block's range of K tiles, and the store with alpha, beta and the epilogue.

// The K tiles of one block.
struct KTileRange {
  unsigned first, count;
  DEVICE KTileRange(const Arguments& p, unsigned block) : first(first_k_tile(p, block).offset[0]) {
    const bool is_short = has_short_split(p) && k_tile_count(p) - first < k_tiles_per_block(p);
    count = is_short ? k_tile_count(p) - first : k_tiles_per_block(p);
  }
};

template <int N, class T>
DEVICE void store(const Arguments& p, Index base, Index offset, const Array<T, N>& accumulators) {
  Output* pointer = (Output*)p.buffers[C] + base + offset;
  Array<Output, N> results;
  if constexpr (ACCUMULATE) results = read<N>(pointer);
  UNROLL for (int i = 0; i < N; ++i) {
    ElementAccumulator value = accumulators.data[i];
    if constexpr (SCALE) value = apply_scale(bit_cast<ElementAccumulator>(p.alpha), value);
    if constexpr (ACCUMULATE)
      value = value + apply_scale(bit_cast<ElementAccumulator>(p.beta),
                                  ElementAccumulator(results.data[i]));
    if constexpr (SCALE || ACCUMULATE) results.data[i] = value;
    else results.data[i] = accumulators.data[i];
  }
#ifdef HAS_EPILOGUE
  epilogue::apply(p, pointer, results);
#endif
  write(pointer, results);
}
