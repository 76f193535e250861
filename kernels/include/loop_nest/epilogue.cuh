// Applies an epilogue, and closes the namespace that separates its names from the contraction's.

// The output is dense, so an element's offset is its linear index.
template <class T, int N>
DEVICE void apply(const Arguments& p, const T* to, Array<T, N>& values) {
  const Count first = to - buffer<T>(p, 0);
  UNROLL for (int i = 0; i < N; ++i) {
    const Offsets offsets = compute_offsets<COLUMN_LAYOUT, COLUMN_MODES>(p, first + i, {});
    Inputs inputs;
    Reductions reductions;
    Output output;
    load<0>(p, offsets, inputs);
    get_register_operand(inputs) = values.data[i];
    evaluate<0>(p, offsets, inputs, 0, reductions, output);
    values.data[i] = output[0];
  }
}
}
#define HAS_EPILOGUE
