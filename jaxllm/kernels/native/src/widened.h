// The linear kernel for float weights and many tokens.
//
// A patch of the weights is widened to float32 once, into the first-level cache, and every token of a batch goes past
// it. Each output is the same chain of multiply-adds as in FloatLinear, so the two agree to the bit.

struct Patch : StripBase {
  static constexpr int kOutputs = 4 * kLanes < kPanel ? kPanel : 4 * kLanes, kRows = 6;
  static constexpr int kInputs = (16 << 10) / sizeof(float) / kOutputs;
  static constexpr bool kPadded = true, kResumes = true;
  const float* weights;  // [kInputs, kOutputs]

  INLINE Floats at(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int output) const {
    return load<Floats>(weights + (block * kBlock + run * kRun + index) * kOutputs + output);
  }
};

template <Format F>
struct WidenedLinear : Linear {
  static constexpr int kRows = Patch::kRows, kInputs = Patch::kInputs, kOutputs = Patch::kOutputs;
  static constexpr int kMaxTiles = 22, kTileFloats = kRows * kInputs;

  int patches, batch;  // along the columns; and tokens, in whole tiles
  float* inputs;       // [batches, patches, tiles of a batch, kInputs / kBlock, kRows, kBlock]

  explicit WidenedLinear(const Linear& call) : Linear(call), patches(ceil_div(weight.columns, kInputs)) {
    const int tiles = ceil_div(tokens, kRows), batches = ceil_div(tiles, kMaxTiles);
    batch = ceil_div(tiles, batches) * kRows;
  }

  size_t bytes() const { return sizeof(float) * ceil_div(tokens, batch) * batch * patches * kInputs; }
  void work_in(void* memory) { inputs = static_cast<float*>(memory); }
  int strips() const { return ceil_div(weight.rows, kOutputs); }

  void prepare(int token) const {
    const float* from = input(token);
    float* to = inputs + size_t(token - token % batch) * patches * kInputs + token % batch / kRows * kTileFloats;
    for (int start = 0; start < weight.columns; start += kInputs, to += batch * kInputs)
      UNROLL for (int i = 0; i < kInputs; i += kLanes)
        store(to + blocked(token % kRows, i, kRows), load_some(from + start + i, weight.columns - start - i));
  }

  static INLINE void widen_panel(const Panel& panel, int start, int count, float* to) {
    for (int chunk = start / kBlock; chunk * kBlock < start + count; ++chunk)
      UNROLL for (int line = 0; line < kBlock; ++line, to += kOutputs)
        UNROLL for (int i = 0; i < kPanel; i += kLanes) store(to + i, widen<F>(panel.line<F>(chunk, line), i));
  }

  // One of `shares` parts of what a patch reads of a panel. Past a panel's end come those of the next task.
  static INLINE void prefetch_panel(const Panel& panel, ptrdiff_t offset, int share, int shares) {
    constexpr int kLines = kInputs / kBlock * stream_step(F) / 64;  // of the cache, in each stream
    for (int line = share * kLines / shares; line < (share + 1) * kLines / shares; ++line)
      UNROLL for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(panel.data + offset + stream * panel.stream_bytes + 64 * line, 0, 2);
  }

  void compute(int task) const {
    const int output = task % strips() * kOutputs, first = task / strips() * batch;
    const int count = min(batch, tokens - first), tiles = ceil_div(count, kRows);
    Panel panels[kOutputs / kPanel];  // past the matrix's end, its last
    UNROLL for (int i = 0; i < kOutputs / kPanel; ++i) panels[i] = weight.panel(min(output / kPanel + i, weight.panels() - 1));
    alignas(64) float patch[kInputs * kOutputs], sums[kMaxTiles][kRows * kOutputs];
    __builtin_memset(sums, 0, tiles * sizeof sums[0]);
    const float* from = inputs + size_t(first) * patches * kInputs;
    for (int start = 0; start < weight.columns; start += kInputs, from += batch * kInputs) {
      const int depth = min(weight.columns - start, kInputs);
      const int next = start + depth < weight.columns ? (start + depth) / kBlock : kOutputs / kPanel * weight.chunks();
      UNROLL for (int i = 0; i < kOutputs / kPanel; ++i) widen_panel(panels[i], start, depth, patch + i * kPanel);
      for (int tile = 0; tile < tiles; ++tile) {
        for (const Panel& panel : panels) prefetch_panel(panel, ptrdiff_t(next) * stream_step(F), tile, tiles);
        multiply(Patch{{}, patch}, {from + tile * kTileFloats, min(kRows, count - tile * kRows), kRows, 0, depth, sums[tile]});
      }
    }
    for (int row = 0; row < count; ++row) {
      float* to = Linear::output(first + row) + output;
      UNROLL for (int i = 0; i < kOutputs; i += kLanes)
        store_some(to + i, load<Floats>(sums[row / kRows] + blocked(row % kRows, i, kRows)), weight.rows - output - i);
    }
  }
};
