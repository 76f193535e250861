// The entry point, which calls `run_block`.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) contract(const Arguments p) {
  if (threadIdx.x >= THREADS) __builtin_unreachable();
  wait_for_previous_grid();
  if constexpr (CONDITION > 0) {
    if (*(const unsigned*)p.buffers[CONDITION] == 0) return;
  }
  if constexpr (BLOCKS_LOOP) {
    for (unsigned block = blockIdx.x; block < blocks(p); block += gridDim.x) {
      run_block(p, block);
      __syncthreads();
    }
  } else {
    run_block(p, blockIdx.x);
  }
}
