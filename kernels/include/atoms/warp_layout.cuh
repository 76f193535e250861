// NVIDIA's MMA instructions give a lane WIDTH contiguous accumulators in each of two rows, 8 apart.
template <class Tile, int WIDTH, class T>
DEVICE void write_warp_accumulators(T* tile, int lane,
                                    const ElementAccumulator (&accumulators)[2 * WIDTH],
                                    bool accumulate) {
  tile += lane / 4 * Tile::OUTER + lane % 4 * WIDTH * Tile::INNER;
  UNROLL for (int half = 0; half < 2; ++half) {
    store_accumulators<WIDTH, Tile::INNER_CONTIGUOUS, Tile::INNER>(
        tile + half * 8 * Tile::OUTER, accumulators + half * WIDTH, accumulate);
  }
}
