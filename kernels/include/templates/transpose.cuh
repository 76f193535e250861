// The kernel that permutes a tile through shared memory.

DEVICE void run_block(const Arguments& p, unsigned block) {
  const OperandOffsets origin = tile(p, block);
  Input* shared = (Input*)shared_memory();
  TileLoad<CopyA, A> load(p);
  load.start(p, origin, shared);
  load.finish(p, shared);
  __syncthreads();
  store_tile<1, 0, CONJUGATE>(p, origin, shared);
}
