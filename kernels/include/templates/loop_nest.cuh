// The elementwise and reduction kernel. It follows the generated `Inputs`, `Output`, `Reductions`,
// `load`, `for_each_reduction` and `evaluate`.

struct Thread {
  Count row, lane, split, end;
  unsigned lane_mask;
  bool is_in_bounds;
  Offsets origin;
  Inputs inputs[UNROLLED];
  Reductions reductions;
};

// Visits the thread's columns. An index past the end reads the last column, so that loads need no
// branch.
template <int PASS>
DEVICE void process_columns(const Arguments& p, Thread& thread) {
  const Count lanes = STORING_PASS == 0 ? THREADS : count(p, LANES);
  Count first = thread.split * count(p, COLUMNS_PER_BLOCK) + thread.lane;
  ROLLED for (; RETAINS_INPUTS || first < thread.end; first += UNROLLED * lanes) {
    Offsets offsets[UNROLLED];
    UNROLL for (int i = 0; i < UNROLLED; ++i) {
      const Count column = first + i * lanes;
      offsets[i] = compute_offsets<COLUMN_LAYOUT, COLUMN_MODES>(
          p, column < thread.end ? column : thread.end - 1, thread.origin);
      load<PASS>(p, offsets[i], thread.inputs[i]);
    }
    UNROLL for (int i = 0; i < UNROLLED; ++i) {
      if (first + i * lanes >= thread.end) break;
      Output output;
      UNROLL for (int element = 0; element < WIDTH; ++element) {
        evaluate<PASS>(p, offsets[i], thread.inputs[i], element, thread.reductions, output);
      }
      if (PASS == STORING_PASS && thread.is_in_bounds) output.store(p, offsets[i]);
    }
    if constexpr (RETAINS_INPUTS) break;
  }
}

// Reduces across the lanes of a warp whose indices differ in the bits of `mask`.
template <int PASS>
DEVICE void reduce_in_warp(Reductions& reductions, unsigned mask) {
  UNROLL for (int bit = 1; bit < WARP_SIZE; bit *= 2) {
    if (mask & bit)
      for_each_reduction<PASS>(reductions, [&](auto& reduction) { reduction.exchange(bit); });
  }
}

// All-reduce across a row's threads, whose indices differ in the bits of `mask`. The reductions of
// a pass are interleaved, so that their latencies overlap.
template <int PASS>
DEVICE void all_reduce(Reductions& reductions, unsigned mask) {
  reduce_in_warp<PASS>(reductions, mask);
  const unsigned warp_mask = mask & ~(WARP_SIZE - 1), first = threadIdx.x & ~mask;
  if (warp_mask == 0) return;
  if (mask % WARP_SIZE != WARP_SIZE - 1) {
    return for_each_reduction<PASS>(
        reductions, [&](auto& reduction) { reduction.reduce_across_warps(first, warp_mask); });
  }
  // Each warp has one result, so each lane can read that of one warp.
  if (threadIdx.x % WARP_SIZE == 0) {
    for_each_reduction<PASS>(reductions, [&](auto& reduction) {
      reduction.get_warp_slot(threadIdx.x / WARP_SIZE) = reduction.row;
    });
  }
  __syncthreads();
  const unsigned warp = first / WARP_SIZE + (threadIdx.x & warp_mask / WARP_SIZE);
  for_each_reduction<PASS>(reductions,
                           [&](auto& reduction) { reduction.row = reduction.get_warp_slot(warp); });
  reduce_in_warp<PASS>(reductions, warp_mask / WARP_SIZE);
}

template <int PASS>
DEVICE void run_pass(const Arguments& p, Thread& thread) {
  const bool is_first_lane = thread.is_in_bounds && thread.lane == 0;
  if constexpr (PASS < STORING_PASS) {
    for_each_reduction<PASS>(thread.reductions, [&](auto& reduction) { reduction.clear(); });
    if constexpr (PASS >= FIRST_PASS) process_columns<PASS>(p, thread);
    if constexpr (PASS < FIRST_PASS) {
      for (Count split = thread.lane; split < count(p, SPLIT_COUNT); split += count(p, LANES)) {
        for_each_reduction<PASS>(thread.reductions, [&](auto& reduction) {
          reduction.add(reduction.partial(p, split, thread.row));
        });
      }
    }
    all_reduce<PASS>(thread.reductions, thread.lane_mask);
    if (SPLITS && PASS == LAST_PASS && is_first_lane) {
      for_each_reduction<PASS>(thread.reductions, [&](auto& reduction) {
        reduction.partial(p, thread.split, thread.row) = reduction.row;
      });
    }
  } else if constexpr (STORES_REDUCTIONS) {
    if (!is_first_lane) return;
    load<PASS>(p, thread.origin, thread.inputs[0]);
    Output output;
    UNROLL for (int element = 0; element < ROW_WIDTH; ++element) {
      evaluate<PASS>(p, thread.origin, thread.inputs[0], element, thread.reductions, output);
    }
    output.store(p, thread.origin);
  } else {
    process_columns<PASS>(p, thread);
  }
  if constexpr (PASS < LAST_PASS) run_pass<PASS + 1>(p, thread);
}

DEVICE void run_block(const Arguments& p, unsigned block) {
  Thread thread;
  if constexpr (STORING_PASS == 0) {
    thread.row = 0, thread.lane = threadIdx.x, thread.split = block, thread.is_in_bounds = true;
  } else {
    const unsigned tiles = count(p, TILES), lanes = count(p, LANES),
                   rows = count(p, ROWS_PER_BLOCK);
    thread.split = SPLITS ? block / tiles : 0;
    thread.lane_mask = (lanes - 1) << count(p, LANE_SHIFT);
    thread.lane = threadIdx.x >> count(p, LANE_SHIFT) & (lanes - 1);
    thread.row =
        (block - thread.split * tiles) * rows + (threadIdx.x >> count(p, ROW_SHIFT) & (rows - 1));
    thread.is_in_bounds = thread.row < count(p, ROW_COUNT);
    if (!thread.is_in_bounds) thread.row = count(p, ROW_COUNT) - 1;
  }
  const Count end = (thread.split + 1) * count(p, COLUMNS_PER_BLOCK);
  thread.end = end < count(p, COLUMN_COUNT) ? end : count(p, COLUMN_COUNT);
  UNROLL for (int operand = 0; operand < OPERANDS; ++operand) thread.origin.by_operand[operand] =
      p.dynamic_arguments[ORIGIN + operand];
  thread.origin = compute_offsets<ROW_LAYOUT, ROW_MODES>(p, thread.row, thread.origin);
  run_pass<0>(p, thread);
}
