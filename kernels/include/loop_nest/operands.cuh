// Operand addressing in a loop nest.

template <int BYTES>
struct Counter {
  using Type = unsigned;
};
template <>
struct Counter<8> {
  using Type = unsigned long long;
};
using Count = typename Counter<sizeof(Index)>::Type;

DEVICE Count count(const Arguments& p, int argument) { return p.dynamic_arguments[argument]; }

struct Offsets {
  Index by_operand[OPERANDS];
};

// Advances `offsets` by point `index` of the loops that the arguments from START describe.
template <int START, int MODES>
DEVICE Offsets compute_offsets(const Arguments& p, Count index, Offsets offsets) {
  UNROLL for (int mode = 0; mode < MODES; ++mode) {
    const int argument = START + mode * (3 + OPERANDS);
    Count rest = 0;
    if (mode + 1 < MODES) {
      if constexpr (sizeof(Count) == 8) rest = index / count(p, argument);
      else rest = __umulhi(index, count(p, argument + 1)) >> count(p, argument + 2);
    }
    const Index coordinate = index - rest * count(p, argument);
    UNROLL for (int operand = 0; operand < OPERANDS; ++operand) offsets.by_operand[operand] +=
        coordinate * p.dynamic_arguments[argument + 3 + operand];
    index = rest;
  }
  return offsets;
}

// The scalars follow the operands.
template <class T>
DEVICE T* buffer(const Arguments& p, int operand) {
  return (T*)p.buffers[FIRST_OPERAND + operand];
}
template <class T>
DEVICE T scalar(const Arguments& p, int index) {
  return from_bits<T>((unsigned long long)p.buffers[FIRST_OPERAND + OPERANDS + index]);
}
DEVICE Index compute_element_offset(const Arguments& p, const Offsets& offsets, int operand,
                                    int element) {
  return offsets.by_operand[operand] + element * p.dynamic_arguments[INNER_STRIDES + operand];
}

enum Access { VECTOR, BROADCAST, STRIDED };

// One vector of WIDTH elements of an operand.
template <int OPERAND, class T, Access ACCESS>
struct Elements {
  static constexpr int VALUES = ACCESS == BROADCAST ? 1 : WIDTH;
  Array<T, VALUES> pack;

  DEVICE T& operator[](int element) { return pack.data[element % VALUES]; }
  DEVICE T operator[](int element) const { return pack.data[element % VALUES]; }

  DEVICE void load(const Arguments& p, const Offsets& offsets) {
    const T* from = buffer<T>(p, OPERAND);
    if constexpr (ACCESS == STRIDED) {
      UNROLL for (int i = 0; i < WIDTH; ++i) pack.data[i] =
          from[compute_element_offset(p, offsets, OPERAND, i)];
    } else {
      pack = read<VALUES>(from + offsets.by_operand[OPERAND]);
    }
  }

  DEVICE void store(const Arguments& p, const Offsets& offsets) const {
    T* to = buffer<T>(p, OPERAND);
    if constexpr (ACCESS == STRIDED) {
      UNROLL for (int i = 0; i < WIDTH; ++i) to[compute_element_offset(p, offsets, OPERAND, i)] =
          pack.data[i];
    } else {
      write(to + offsets.by_operand[OPERAND], pack);
    }
  }
};
