// The mainloop without staging. Its functions are static, so that each stage of a fused kernel can
// include them in its struct.

// The layout `element` enumerates a fragment. One access covers WIDTH elements, STRIDE apart.
template <class Operand>
static DEVICE bool starts_access(int index) {
  return index / Operand::STRIDE % Operand::WIDTH == 0;
}

template <class Operand, int OPERAND>
static DEVICE void load_fragment(const Arguments& p, const Input* buffer,
                                 const OperandOffsets& origin,
                                 ElementAccumulator (&values)[Operand::COUNT]) {
  const Input* base = buffer + origin.offset[OPERAND];
  UNROLL for (int index = 0; index < Operand::COUNT; ++index) {
    if (!starts_access<Operand>(index)) continue;
    const OperandOffsets position = Operand::element(p, index);
    const auto raw = read_raw<Operand::WIDTH>(
        base + position.offset[OPERAND], is_in_bounds(p, origin.predicate + position.predicate));
    const auto pack = bit_cast<Array<Input, Operand::WIDTH>>(raw);
    UNROLL for (int i = 0; i < Operand::WIDTH; ++i) {
      values[index + i * Operand::STRIDE] =
          conjugate_if<Operand::CONJUGATE>(ElementAccumulator(pack.data[i]));
    }
  }
}

using Accumulators = ElementAccumulator[FragmentC::COUNT];

static DEVICE void accumulate_k_tile(const Arguments& p, const Input* from_a, const Input* from_b,
                                     const OperandOffsets& origin, Accumulators& accumulators) {
  ElementAccumulator a[FragmentA::COUNT], b[FragmentB::COUNT];
  load_fragment<FragmentA, A>(p, from_a, origin, a);
  if constexpr (BINARY) load_fragment<FragmentB, B>(p, from_b, origin, b);
  UNROLL for (int k = 0; k < K_EXTENT; ++k) {
    UNROLL for (int index = 0; index < FragmentC::COUNT; ++index) {
      const int row = index / COLUMNS, column = row / ROWS * COLUMNS + index % COLUMNS;
      const ElementAccumulator left = a[row * K_EXTENT + k];
      if constexpr (BINARY) {
        accumulators[index] = multiply_add(left, b[column * K_EXTENT + k], accumulators[index]);
      } else {
        accumulators[index] = HAS_K ? ElementAccumulator(accumulators[index] + left) : left;
      }
    }
  }
}

static DEVICE ElementAccumulator shuffle_accumulator(ElementAccumulator value, int mask) {
  constexpr int WORDS = (sizeof(ElementAccumulator) + 3) / 4;
  auto words = bit_cast<Array<unsigned, WORDS>>(value);
  UNROLL for (int i = 0; i < WORDS; ++i) words.data[i] = shuffle_xor(words.data[i], mask);
  return bit_cast<ElementAccumulator>(words);
}

// Reduces across threads that differ only along K. Returns whether this thread has the result.
static DEVICE bool reduce_lanes(const Arguments& p, bool active,
                                ElementAccumulator* reduction_buffer, Accumulators& accumulators) {
  UNROLL for (int mask = 1; mask < WARP_SIZE; mask *= 2) {
    if ((shuffle_mask(p) & mask) == 0) continue;
    UNROLL for (int i = 0; i < FragmentC::COUNT; ++i) accumulators[i] =
        accumulators[i] + shuffle_accumulator(accumulators[i], mask);
  }
  active = active && (threadIdx.x & shuffle_mask(p)) == 0;
  if (partial_count(p) == 1) return active;

  const OperandOffsets slot_index = reduction_slot(p, threadIdx.x);
  const int output = slot_index.offset[0], partial = slot_index.offset[1];
  auto slot = [&](int partial, int i) {
    return reduction_buffer + (partial * FragmentC::COUNT + i) * output_lanes(p) + output;
  };
  if (active && partial > 0) {
    UNROLL for (int i = 0; i < FragmentC::COUNT; ++i) * slot(partial, i) = accumulators[i];
  }
  __syncthreads();
  if (!active || partial > 0) return false;
  for (int other = 1; other < (int)partial_count(p); ++other) {
    UNROLL for (int i = 0; i < FragmentC::COUNT; ++i) accumulators[i] =
        accumulators[i] + *slot(other, i);
  }
  return true;
}

// Accumulates `count` K tiles from `first`. Returns whether this thread has the result.
static DEVICE bool accumulate_tile(const Arguments& p, const Input* a, const Input* b,
                                   const OperandOffsets& origin, unsigned first, unsigned count,
                                   ElementAccumulator* reduction_buffer,
                                   Accumulators& accumulators) {
  const bool active = lanes(p) == THREADS || threadIdx.x < lanes(p);
  if (active)
    for_each_index<UNROLLED_K_TILES>(count, [&](unsigned i) {
      accumulate_k_tile(p, a, b, origin + k_tile(p, first + i), accumulators);
    });
  if constexpr (HAS_K) return reduce_lanes(p, active, reduction_buffer, accumulators);
  return active;
}

// Calls `emit` with the offset and the accumulators of each access to C that is in bounds.
template <class Emit>
static DEVICE void for_each_access(const Arguments& p, const OperandOffsets& origin,
                                   const Accumulators& accumulators, Emit emit) {
  UNROLL for (int index = 0; index < FragmentC::COUNT; ++index) {
    const OperandOffsets position = FragmentC::element(p, index);
    if (!starts_access<FragmentC>(index) || !is_in_bounds(p, origin.predicate + position.predicate))
      continue;
    Array<ElementAccumulator, FragmentC::WIDTH> pack;
    UNROLL for (int i = 0; i < FragmentC::WIDTH; ++i) pack.data[i] =
        accumulators[index + i * FragmentC::STRIDE];
    emit(position.offset[C], pack);
  }
}
