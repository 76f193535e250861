// The kernel that loads operands directly into registers.

DEVICE void run_block(const Arguments& p, unsigned block) {
  const OperandOffsets origin = tile(p, block) + lane(p, threadIdx.x);
  const KTileRange range(p, block);
  const Input *a = (const Input*)p.buffers[A], *b = (const Input*)p.buffers[B];
  Accumulators accumulators = {};
  if (!accumulate_tile(p, a, b, origin, range.first, range.count,
                       (ElementAccumulator*)shared_memory(), accumulators))
    return;
  for_each_access(p, origin, accumulators,
                  [&](Index offset, const Array<ElementAccumulator, FragmentC::WIDTH>& pack) {
                    store(p, origin.offset[C], offset, pack);
                  });
}
