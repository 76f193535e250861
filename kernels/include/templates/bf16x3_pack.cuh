// Packs tiles of B for wgmma: 16 bytes for each component, group of 8 along K, and column.

DEVICE void run_block(const Arguments& p, unsigned block) {
  if (block == 0 && threadIdx.x == 0) *(unsigned*)p.buffers[FALLBACK_FLAG] = 0;
  const OperandOffsets origin = tile(p, block);
  constexpr int PLANE = COLUMNS * COMPONENTS * CHUNKS;
  auto* packed_tile = (Array<unsigned, 4>*)((Input*)p.buffers[C] + origin.offset[C]);

  for (int chunk = threadIdx.x; chunk < PLANE; chunk += THREADS) {
    const unsigned line = chunk % (COLUMNS * COMPONENTS), n = line / COMPONENTS;
    const OperandOffsets start = origin + column(p, n);
    float values[8];
    UNROLL for (int i = 0; i < 8; i += COMPONENTS) {
      const unsigned k = (chunk / (COLUMNS * COMPONENTS) * 8 + i) / COMPONENTS;
      const OperandOffsets position = start + k_index(p, k);
      const bool in_bounds =
          n < columns(p) && k < k_extent(p) && is_in_bounds(p, position.predicate);
      const auto raw = read_raw<1>((const Input*)p.buffers[B] + position.offset[B], in_bounds);
      const auto components =
          bit_cast<Array<float, COMPONENTS>>(conjugate_if<CONJUGATE>(bit_cast<Input>(raw)));
      // The real part of a product takes (re, -im), and the imaginary part (im, re).
      const bool imaginary = line % COMPONENTS;
      values[i] = imaginary ? components.data[COMPONENTS - 1] : components.data[0];
      if (COMPONENTS == 2)
        values[i + COMPONENTS - 1] =
            imaginary ? components.data[0] : -components.data[COMPONENTS - 1];
    }
    // A NaN propagates to the accumulators, where it sets the fallback flag.
    UNROLL for (float& value : values) value =
        magnitude(value) < MIN_MAGNITUDE ? bit_cast<float>(~0u) : value;

    Array<unsigned, 4> planes[3];
    UNROLL for (int i = 0; i < 4; ++i) {
      decompose_pair(values[2 * i], values[2 * i + 1], planes[0].data[i], planes[1].data[i],
                     planes[2].data[i]);
    }
    UNROLL for (int component = 0; component < 3; ++component)
        packed_tile[component * PLANE + chunk] = planes[component];
  }
}
