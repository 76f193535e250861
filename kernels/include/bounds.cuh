// The bounds check. It is static, so that each stage of a fused kernel can have its own.

static DEVICE bool is_in_bounds(const Arguments& p, unsigned predicate) {
  return (predicate & predicate_mask(p)) == 0;
}
