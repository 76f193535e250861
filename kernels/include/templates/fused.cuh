// The kernel that runs several stages on tiles in shared memory.

// Every load starts before any is waited for.
template <int NODE>
DEVICE void load_sources(const Arguments& p, unsigned block, unsigned k_tile) {
  using This = Source<NODE>;
  Input* tile = (Input*)(shared_memory() + This::TILE);
  TileLoad<typename This::CopyA, A, This::BUFFER> load(p);
  load.start(p, This::tile(p, block) + This::k_tile(p, k_tile), tile);
  commit_copies();
  if constexpr (NODE + 1 < SOURCES) load_sources<NODE + 1>(p, block, k_tile);
  load.finish(p, tile);
}

template <int NODE>
DEVICE void run_stages(const Arguments& p, bool is_first_k_tile) {
  Stage<NODE>::run(p, is_first_k_tile);
  if constexpr (NODE + 1 < NODES) run_stages<NODE + 1>(p, is_first_k_tile);
}

DEVICE void run_block(const Arguments& p, unsigned block) {
  const KTileRange range(p, block);
  ROLLED for (unsigned index = 0; index < range.count; ++index) {
    load_sources<0>(p, block, range.first + index);
    run_stages<SOURCES>(p, index == 0);
    __syncthreads();
  }
  store_tile<1, 0, false>(p, tile(p, block), (const Staged*)(shared_memory() + LAST_TILE));
}
