// The gate of Llama's MLP. XLA would work through the padding too, on threads that compete with ours.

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
