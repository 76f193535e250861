// An mbarrier advances its phase when the bulk copy that signals it completes.
DEVICE void init_barriers(unsigned long long* first, int count) {
  UNROLL for (int i = 0; i < count; ++i) asm volatile(
      "mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(first + i)));
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
DEVICE void copy_bulk(void* shared, const void* global, unsigned bytes,
                      unsigned long long* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}
DEVICE void wait_phase(unsigned long long* barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::
          "r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_and_wait() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// Keeps the compiler from moving uses of a register across the instructions above.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// Unswizzled 8 x 8 matrices: `pitch` bytes apart along K, and adjacent along N.
DEVICE unsigned long long make_matrix_descriptor(const void* start, unsigned pitch) {
  return (shared_address(start) & 0x3ffff) >> 4 | pitch >> 4 << 16 | 8ull << 32;
}
