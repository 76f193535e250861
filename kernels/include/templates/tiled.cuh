// The multistage GEMM kernel.

DEVICE void run_block(const Arguments& p, unsigned block) {
  const OperandOffsets origin = tile(p, block);
  const KTileRange range(p, block);
  auto tile_a = [](unsigned k_tile) {
    return (Input*)shared_memory() + k_tile % STAGES * STAGE_ELEMENTS;
  };
  auto tile_b = [&](unsigned k_tile) { return tile_a(k_tile) + START_OF_B; };

  // No copy writes the padding, and it must not affect the accumulators.
  if constexpr (ZEROES_PADDING) {
    constexpr int CHUNK = 16 / sizeof(Input);
    for (int index = threadIdx.x * CHUNK; index < ZEROED_ELEMENTS; index += THREADS * CHUNK) {
      UNROLL for (int stage = 0; stage < STAGES; ++stage)
          write(tile_a(stage) + index, Array<Input, CHUNK>{});
    }
    __syncthreads();
  }

  prepare_copies(p, origin);
  TileLoad<CopyA, A> a(p);
  Mainloop::LoadB b(p);
  auto start = [&](unsigned index) {
    if (index < range.count) {
      const OperandOffsets position = origin + k_tile(p, range.first + index);
      a.start(p, position, tile_a(index));
      b.start(p, position, tile_b(index), index);
    }
    commit_copies();
  };
  auto finish = [&](unsigned index) {
    if (index >= range.count) return;
    a.finish(p, tile_a(index));
    b.finish(p, tile_b(index));
  };

  UNROLL for (int index = 0; index < PREFETCH_DISTANCE; ++index) {
    start(index);
    finish(index);
  }
  Mainloop mainloop(p);
  ROLLED for (unsigned index = 0; index < range.count; ++index) {
    wait_copies<PREFETCH_DISTANCE - 1>();
    __syncthreads();
    start(index + PREFETCH_DISTANCE);
    b.await(index);
    mainloop.multiply(tile_a(index), tile_b(index));
    finish(index + PREFETCH_DISTANCE);
  }
  mainloop.complete(p);

  // The accumulators reuse the stages' memory, so that they can be stored in the output's order.
  __syncthreads();
  mainloop.write_accumulators((Staged*)shared_memory());
  __syncthreads();
  store_tile<SLICES, TileC::SIZE, false>(p, origin, (Staged*)shared_memory());
}
