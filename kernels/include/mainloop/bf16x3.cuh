// The mainloop of bf16x3 emulation.

// One thread issues a bulk copy of a whole packed tile.
struct PackedTileLoad {
  static DEVICE unsigned long long* barrier(unsigned k_tile) {
    return (unsigned long long*)(shared_memory() + BARRIERS) + k_tile % STAGES;
  }
  DEVICE PackedTileLoad(const Arguments&) {
    if (threadIdx.x == 0) init_barriers(barrier(0), STAGES);
  }
  DEVICE void start(const Arguments& p, const OperandOffsets& origin, Input* tile,
                    unsigned k_tile) {
    const Input* packed_tile = (const Input*)p.buffers[B] + origin.offset[B];
    if (threadIdx.x == 0)
      copy_bulk(tile, packed_tile, TileB::SIZE * sizeof(Input), barrier(k_tile));
  }
  DEVICE void finish(const Arguments&, Input*) {}
  DEVICE void await(unsigned k_tile) { wait_phase(barrier(k_tile), k_tile / STAGES % 2); }
};

struct Mainloop {
  using LoadB = PackedTileLoad;
  static constexpr int PAIR = 2 / COMPONENTS, ACCUMULATORS = COLUMNS * 4, PITCH = COLUMNS * 8 * 16,
                       PLANE = K_EXTENT * 2 * PITCH;
  int row, lane;
  unsigned min_magnitude = ~0u;
  float accumulators[ROWS][ACCUMULATORS] = {};

  DEVICE Mainloop(const Arguments&) : row(threadIdx.x / 32 * 16), lane(threadIdx.x % 32) {}

  DEVICE void track_magnitude(float value) {
    min_magnitude = magnitude(value) < min_magnitude ? magnitude(value) : min_magnitude;
  }

  DEVICE void decompose_rows(const Input* tile, unsigned (&components)[3][4]) {
    UNROLL for (int r = 0; r < 4; ++r) {
      const Input* pointer = tile + r % 2 * 8 * TileA::OUTER + r / 2 * 4 * PAIR * TileA::INNER;
      auto pair = read<PAIR, TileA::INNER_CONTIGUOUS, TileA::INNER>(pointer);
      pair.data[0] = conjugate_if<TileA::CONJUGATE>(pair.data[0]);
      const auto values = bit_cast<Array<float, 2>>(pair);
      UNROLL for (float value : values.data) track_magnitude(value);
      decompose_pair(values.data[0], values.data[1], components[0][r], components[1][r],
                     components[2][r]);
      UNROLL for (auto& component : components) fence_operand(component[r]);
    }
  }

  // wgmma reads its registers asynchronously. The compiler does not track that across loop
  // iterations, so each K tile waits for its own instructions.
  DEVICE void multiply(const Input* tile_a, const Input* tile_b) {
    tile_a += (row + lane / 4) * TileA::OUTER + lane % 4 * PAIR * TileA::INNER;
    // Tensor cores truncate as they add, so each K tile starts from zero, smallest products first.
    float partial[ROWS][ACCUMULATORS];
    unsigned components[ROWS][K_EXTENT][3][4];
    auto add_product = [&](int i, int k, int component_a, int component_b, bool accumulate) {
      const char* b = (const char*)tile_b + component_b * PLANE + k * 2 * PITCH;
      wgmma_bf16(partial[i], components[i][k][component_a], b, PITCH, accumulate);
    };
    UNROLL for (int index = 0; index < ROWS * K_EXTENT; ++index) {
      const int i = index % ROWS, k = index / ROWS;
      decompose_rows(tile_a + i * GROUPS_M * 64 * TileA::OUTER + k * 8 * PAIR * TileA::INNER,
                     components[i][k]);
      wgmma_fence();
      UNROLL for (int component = 0; !ALLOWS_TF32 && component < 3; ++component)
          add_product(i, k, component, 2 - component, component + k > 0);
      UNROLL for (int component = 0; component < 2; ++component)
          add_product(i, k, component, 1 - component, !ALLOWS_TF32 || component + k > 0);
    }
    UNROLL for (int index = 0; index < ROWS * K_EXTENT; ++index)
        add_product(index % ROWS, index / ROWS, 0, 0, true);
    wgmma_commit_and_wait();
    UNROLL for (int i = 0; i < ROWS * ACCUMULATORS; ++i) {
      fence_operand(partial[i / ACCUMULATORS][i % ACCUMULATORS]);
      accumulators[i / ACCUMULATORS][i % ACCUMULATORS] +=
          partial[i / ACCUMULATORS][i % ACCUMULATORS];
    }
  }

  DEVICE void complete(const Arguments& p) {
    float nan_check = 0;
    UNROLL for (int i = 0; i < ROWS * ACCUMULATORS; ++i) {
      nan_check += accumulators[i / ACCUMULATORS][i % ACCUMULATORS] * 0.0f;
      // A very small sum may have lost its smaller products to underflow.
      track_magnitude(accumulators[i / ACCUMULATORS][i % ACCUMULATORS]);
    }
    if (min_magnitude < MIN_MAGNITUDE || nan_check != 0) *(unsigned*)p.buffers[FALLBACK_FLAG] = 1;
  }

  DEVICE void write_accumulators(Staged* tile) {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        const float* quad = accumulators[i] + 4 * j;
        const auto values = bit_cast<Array<ElementAccumulator, 2 * PAIR>>(
            Array<float, 4>{{quad[0], quad[1], quad[2], quad[3]}});
        Staged* corner =
            tile + (row + i * GROUPS_M * 64) * TileC::OUTER + j * 4 * PAIR * TileC::INNER;
        write_warp_accumulators<TileC, PAIR>(corner, lane, values.data, false);
      }
    }
  }
};
