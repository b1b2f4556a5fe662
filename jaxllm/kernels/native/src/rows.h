// What a layer does to each token's row between its products.

// XLA orders a sum by the size of the whole array, so a token's result would depend on the width of its step.
struct NormJob : Norm {
  void run(int row) const {
    const float* from = x + size_t(row) * width;
    Floats sums{}, squares{};
    for (int i = 0; centred && i < width; i += kLanes) sums += load_some(from + i, width - i);
    const float mean = reduce<kSum, float>(sums) / width;
    for (int i = 0; i < width; i += kLanes) {
      const Floats value = lane_numbers() < width - i ? load_some(from + i, width - i) - mean : Floats{};
      squares = fma(value, value, squares);
    }
    const float scale = 1 / __builtin_sqrtf(reduce<kSum, float>(squares) / width + eps);
    for (int i = 0; i < width; i += kLanes)
      store_some(out + size_t(row) * width + i, (load_some(from + i, width - i) - mean) * scale, width - i);
  }
};

void normalize(const Norm& call) {
  parallel<&NormJob::run>(int64_t(call.rows) * call.width < 8 * kSerialInputs ? 1 : call.threads, call.rows, NormJob{call});
}

// XLA would work through the padding too, on threads that compete with ours.
struct SwigluJob : Swiglu {
  void run(int token) const {
    const float *gates = x + size_t(token) * 2 * width, *ups = gates + width;
    for (int i = 0; i < width; i += kLanes) {
      const Floats gate = load_some(gates + i, width - i), silu = gate / (1 + exp(min(-gate, splat(88.f))));
      store_some(out + size_t(token) * width + i, silu * load_some(ups + i, width - i), width - i);
    }
  }
};

void swiglu(const Swiglu& call) {
  parallel<&SwigluJob::run>(int64_t(call.tokens) * call.width < kSerialInputs ? 1 : call.threads, call.tokens, SwigluJob{call});
}
