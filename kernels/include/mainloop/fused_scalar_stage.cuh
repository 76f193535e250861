// A stage of a fused kernel, with scalar multiply-adds.

static DEVICE void run(const Arguments& p, bool is_first_k_tile) {
  wait_copies<PENDING_SOURCES>();
  __syncthreads();
  char* shared = shared_memory();
  const OperandOffsets origin = tile(p, 0) + lane(p, threadIdx.x);
  Accumulators accumulators = {};
  const Input *a = (const Input*)(shared + TILE_A), *b = (const Input*)(shared + TILE_B);
  const bool has_result =
      accumulate_tile(p, a, b, origin, 0, k_tile_count(p),
                      (ElementAccumulator*)(shared + REDUCTION_BUFFER), accumulators);
  if constexpr (OVERWRITES) __syncthreads();
  if (!has_result) return;
  for_each_access(p, origin, accumulators,
                  [&](Index offset, const Array<ElementAccumulator, FragmentC::WIDTH>& pack) {
                    Output* pointer = (Output*)(shared + TILE_C) + origin.offset[C] + offset;
                    store_accumulators<FragmentC::WIDTH, true, 1>(
                        pointer, pack.data, ACCUMULATES_K_TILES && !is_first_k_tile);
                  });
}
