// Layouts that are decoded from dynamic arguments.

DEVICE OperandOffsets load_offsets(const Arguments& p, int start, unsigned index) {
  const int argument = start + 4 * index;
  return {{p.dynamic_arguments[argument], p.dynamic_arguments[argument + 1],
           p.dynamic_arguments[argument + 2]},
          (unsigned)p.dynamic_arguments[argument + 3]};
}

// The argument at `descriptor` is the start of a table of offsets.
DEVICE OperandOffsets load_list_entry(const Arguments& p, int descriptor, unsigned index) {
  return load_offsets(p, p.dynamic_arguments[descriptor], index);
}

DEVICE OperandOffsets decode_layout(const Arguments& p, int descriptor, unsigned index) {
  OperandOffsets position = {{}, (unsigned)p.dynamic_arguments[descriptor + 2]};
  ROLLED for (int argument = p.dynamic_arguments[descriptor];
              argument < (int)p.dynamic_arguments[descriptor + 1]; argument += 8) {
    const unsigned extent = p.dynamic_arguments[argument];
    const unsigned rest = __umulhi(index, (unsigned)p.dynamic_arguments[argument + 1]) >>
                          p.dynamic_arguments[argument + 2];
    const unsigned coordinate = index - rest * extent;
    const OperandOffsets stride = load_offsets(p, argument + 3, 0);
    UNROLL for (int i = 0; i < 3; ++i) position.offset[i] += (Index)coordinate * stride.offset[i];
    position.predicate +=
        coordinate * stride.predicate +
        (coordinate == extent - 1 ? (unsigned)p.dynamic_arguments[argument + 7] : 0);
    index = rest;
  }
  return position;
}
