// The offsets that layouts return, and loop unrolling.

struct OperandOffsets {
  Index offset[3];
  unsigned predicate;
};
enum { A, B, C };

DEVICE OperandOffsets operator+(const OperandOffsets& x, const OperandOffsets& y) {
  return {{x.offset[0] + y.offset[0], x.offset[1] + y.offset[1], x.offset[2] + y.offset[2]},
          x.predicate + y.predicate};
}

// Calls `visit` with each index below `count`, unrolled by UNROLLED.
template <int UNROLLED, class Visit>
DEVICE void for_each_index(unsigned count, Visit visit) {
  unsigned done = 0;
  ROLLED for (; done + UNROLLED <= count; done += UNROLLED)
      UNROLL for (int i = 0; i < UNROLLED; ++i) visit(done + i);
  ROLLED for (; UNROLLED > 1 && done < count; ++done) visit(done);
}
