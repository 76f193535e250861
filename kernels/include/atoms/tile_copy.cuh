// Tile copies between global and shared memory.

// Indices into a copy's offsets. A thread is active in an iteration if the sum of their COORDINATEs
// is less than `coordinate_limit`.
enum { GLOBAL, SHARED, COORDINATE, INACTIVE = 1 << 16, UNROLL_GROUP_SIZE = 4 };

DEVICE void prepare_copies(const Arguments&, const OperandOffsets&) {}

template <class Copy>
struct CopyThread {
  OperandOffsets local;
  DEVICE CopyThread(const Arguments& p) : local(Copy::thread(p, threadIdx.x)) {}
  DEVICE bool is_idle() const {
    return Copy::HAS_IDLE_THREADS && local.offset[COORDINATE] >= INACTIVE;
  }
  DEVICE bool is_active(const Arguments& p, const OperandOffsets& iteration) const {
    if (!Copy::IS_DYNAMIC && iteration.offset[COORDINATE] <= Copy::MAX_SAFE_COORDINATE) return true;
    return (int)local.offset[COORDINATE] <
           (int)Copy::coordinate_limit(p) - (int)iteration.offset[COORDINATE];
  }
};

// Calls `visit` with the index and the offsets of each unrolled iteration of a copy.
template <class Copy, class Visit>
DEVICE void for_each_iteration(const Arguments& p, Visit visit) {
  UNROLL for (int index = 0; index < Copy::ITERATIONS; ++index) {
    if (index % UNROLL_GROUP_SIZE == 0 && index >= (int)Copy::iteration_count(p)) break;
    visit(index, Copy::iteration(p, index));
  }
}

// The same for one group of a dynamic-shape kernel's remaining iterations.
template <class Copy, class Visit>
DEVICE void for_each_extra_iteration(const Arguments& p, unsigned unroll_group, Visit visit) {
  UNROLL for (int index = 0; index < UNROLL_GROUP_SIZE; ++index)
      visit(index, Copy::extra_iteration(p, unroll_group * UNROLL_GROUP_SIZE + index));
}

// Copies a tile to shared memory, asynchronously or through registers that are live until `finish`.
template <class Copy, int OPERAND, int BUFFER = OPERAND>
struct TileLoad : CopyThread<Copy> {
  using CopyThread<Copy>::local;
  using Fragment = Raw<Copy::WIDTH, Input>;
  Fragment fragment[Copy::ITERATIONS];

  DEVICE TileLoad(const Arguments& p) : CopyThread<Copy>(p) {}
  DEVICE void await(unsigned) {}

  DEVICE void start(const Arguments& p, const OperandOffsets& origin, Input* tile, unsigned = 0) {
    if (this->is_idle()) return;
    const Input* base =
        (const Input*)p.buffers[BUFFER] + (origin.offset[OPERAND] + local.offset[GLOBAL]);
    const unsigned predicate = origin.predicate + local.predicate;
    auto fetch = [&](const OperandOffsets& iteration, Fragment& value) {
      const bool in_bounds =
                     !Copy::HAS_REMAINDER || is_in_bounds(p, predicate + iteration.predicate),
                 active = this->is_active(p, iteration);
      if constexpr (Copy::ASYNCHRONOUS) {
        if (active)
          copy_async<sizeof(Fragment), Copy::CACHED>(target(tile, iteration),
                                                     base + iteration.offset[GLOBAL], in_bounds);
      } else {
        value = read_raw<Copy::WIDTH>(base + iteration.offset[GLOBAL], in_bounds && active);
      }
    };
    for_each_iteration<Copy>(
        p, [&](int index, const OperandOffsets& iteration) { fetch(iteration, fragment[index]); });
    ROLLED for (unsigned unroll_group = 0;
                Copy::IS_DYNAMIC && unroll_group < Copy::extra_group_count(p); ++unroll_group) {
      Fragment values[UNROLL_GROUP_SIZE];
      for_each_extra_iteration<Copy>(
          p, unroll_group,
          [&](int index, const OperandOffsets& iteration) { fetch(iteration, values[index]); });
      for_each_extra_iteration<Copy>(p, unroll_group,
                                     [&](int index, const OperandOffsets& iteration) {
                                       store_shared(p, tile, iteration, values[index]);
                                     });
    }
  }

  DEVICE void finish(const Arguments& p, Input* tile) {
    if (!this->is_idle())
      for_each_iteration<Copy>(p, [&](int index, const OperandOffsets& iteration) {
        store_shared(p, tile, iteration, fragment[index]);
      });
  }

  DEVICE Input* target(Input* tile, const OperandOffsets& iteration) const {
    return tile + (int)local.offset[SHARED] + (int)iteration.offset[SHARED];
  }

  DEVICE void store_shared(const Arguments& p, Input* tile, const OperandOffsets& iteration,
                           const Fragment& value) const {
    if (Copy::ASYNCHRONOUS || !this->is_active(p, iteration)) return;
    write<Copy::STRIDE == 1, Copy::STRIDE>(target(tile, iteration),
                                           bit_cast<Array<Input, Copy::WIDTH>>(value));
  }
};

// Stores the sum of SLICES tiles, PITCH apart in shared memory.
template <int SLICES, int PITCH, bool CONJUGATE>
DEVICE void store_tile(const Arguments& p, const OperandOffsets& origin, const Staged* tile) {
  const CopyThread<CopyC> thread(p);
  if (thread.is_idle()) return;
  auto store_iteration = [&](int, const OperandOffsets& iteration) {
    if (!thread.is_active(p, iteration)) return;
    if (CopyC::HAS_REMAINDER &&
        !is_in_bounds(p, origin.predicate + thread.local.predicate + iteration.predicate))
      return;
    const Staged* source = tile + (int)thread.local.offset[SHARED] + (int)iteration.offset[SHARED];
    auto accumulators = read<CopyC::WIDTH, CopyC::STRIDE == 1, CopyC::STRIDE>(source);
    for (int slice = 1; slice < SLICES; ++slice) {
      const auto more =
          read<CopyC::WIDTH, CopyC::STRIDE == 1, CopyC::STRIDE>(source + slice * PITCH);
      UNROLL for (int i = 0; i < CopyC::WIDTH; ++i) accumulators.data[i] =
          accumulators.data[i] + more.data[i];
    }
    UNROLL for (int i = 0; i < CopyC::WIDTH; ++i) accumulators.data[i] =
        conjugate_if<CONJUGATE>(accumulators.data[i]);
    store(p, origin.offset[C] + thread.local.offset[GLOBAL], iteration.offset[GLOBAL],
          accumulators);
  };
  for_each_iteration<CopyC>(p, store_iteration);
  ROLLED for (unsigned unroll_group = 0;
              CopyC::IS_DYNAMIC && unroll_group < CopyC::extra_group_count(p); ++unroll_group) {
    for_each_extra_iteration<CopyC>(p, unroll_group, store_iteration);
  }
}
