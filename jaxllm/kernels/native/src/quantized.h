// The linear kernel for quantized weights, in integer arithmetic.
//
// A lane holds four consecutive weights of one row, so one broadcast of four codes feeds every lane.

// MXFP4's values, doubled, are whole numbers. So they are looked up as int8's codes, and multiplied as those are.
constexpr Format arithmetic(Format format) { return format == kInt8 || format == kMxfp4 ? kInt8 : kInt4; }
alignas(16) constexpr uint8_t kMxfp4Codes[] = {128, 129, 130, 131, 132, 134, 136, 140, 128, 127, 126, 125, 124, 122, 120, 116};

// kLanes rows of one group of a panel.
template <Format F>
struct Block {
  const Panel& panel;
  int group, row;

  INLINE const uint16_t* scale_bits() const { return reinterpret_cast<const uint16_t*>(panel.scale<F>(group, row)); }

  INLINE Floats scales() const {
    return F == kMxfp4 ? Floats(load_bytes(panel.scale<F>(group, row)) << 23) * 0.5f : load_halves(scale_bits());
  }

  INLINE Floats zero_points() const {
    if (F == kInt4Offset) return load_halves(scale_bits() + kPanel);
    if (F != kInt4) return splat(F == kInt4Symmetric ? 8.f : 128.f);
    return fma(to_floats(load_shorts(scale_bits()) & 15), splat(-0.25f), splat(7.5f));
  }

  // Unsigned, one in each byte.
  INLINE Words codes(int quad) const {
    const Words bytes = load<Words>(panel.line<F>(group, quad % chunk_lines(F)) + row * 4);
    const Words halves = (quad < 4 ? bytes : bytes >> 4) & 0x0f0f0f0f;
    return F == kInt8 ? bytes : F == kMxfp4 ? look_up(kMxfp4Codes, halves) : halves;
  }
};

// Some rows of one group, held in registers while every token of a batch goes past them.
template <Format F>
struct Unpacked {
  using Input = typename Activations<arithmetic(F)>::Group;
  static constexpr int kWidth = kRegisters / 16, kRows = kWidth * kLanes;
  static constexpr bool kFourBits = arithmetic(F) == kInt4;

  Words weights[kWidth][kQuads];
  Floats scales[kWidth], offsets[kWidth];

  INLINE Unpacked(const Panel& panel, int group, int row) {
    UNROLL for (int i = 0; i < kWidth; ++i) {
      const Block<F> block = {panel, group, row + i * kLanes};
      scales[i] = block.scales();
      offsets[i] = scales[i] * block.zero_points();
      UNROLL for (int quad = 0; quad < kQuads; ++quad)
        weights[i][quad] = block.codes(quad) ^ (!kFourBits && kSignedDot ? 0x80808080 : 0);
    }
  }

  static INLINE Ints add_quad(Ints sum, Words weights, const Input& input, int quad) {
    const Words codes = splat(input.codes[quad]);
    if constexpr (kHasDot) return dot(sum, weights, codes);
    else if constexpr (kFourBits) return Ints(Shorts(sum) + dot_pairs(weights, codes));  // 16 products of 15 by 127 fit
    else return Ints(Words(sum) + Words(dot_shorts(dot_pairs(weights, codes), Shorts(splat(input.steps[quad])))));
  }

  INLINE void add(const Input& input, float* sums) const {
    Ints dots[kWidth];
    UNROLL for (Ints& sum : dots) sum = kFourBits ? Ints{} : Ints(splat(input.sum));
    UNROLL for (int quad = 0; quad < kQuads; ++quad) UNROLL for (int i = 0; i < kWidth; ++i) {
      Ints sum = add_quad(dots[i], weights[i][quad], input, quad);
      SETTLE(sum);
      dots[i] = sum;
    }
    UNROLL for (int i = 0; i < kWidth; ++i) {
      if constexpr (kFourBits && !kHasDot) dots[i] = dot_shorts(Shorts(dots[i]), Shorts(splat(input.steps[0])));
      const Floats scale = kHasDot ? scales[i] * load<float>(input.steps) : scales[i];
      Floats sum = fma(to_floats(dots[i]), scale, load<Floats>(sums + i * kLanes));
      if (kFourBits) sum = fma(offsets[i], splat(load<float>(&input.sum)), sum);
      store(sums + i * kLanes, sum);
    }
  }
};

template <Format F>
struct QuantizedLinear : Linear, Activations<arithmetic(F)> {
  using Inputs = Activations<arithmetic(F)>;
  using Inputs::batch, Inputs::groups;

  explicit QuantizedLinear(const Linear& call) : Linear(call), Inputs(call.tokens, call.weight.columns) {}

  void prepare(int token) const { Inputs::prepare(token, input(token)); }

  // Prefetches one of `parts` parts of a group that is some way ahead.
  static INLINE void fetch(const Panel& panel, int group, int part, int parts) {
    constexpr int kLines = kStreams * stream_step(F) / 64;
    UNROLL for (int i = part * kLines / parts; i < (part + 1) * kLines / parts; ++i)
      prefetch(panel.line<F>(group, i % kStreams) + i / kStreams * 64 + kPrefetchBytes);
    if (part == 0)
      UNROLL for (int i = 0; i < scale_bytes(F) * kPanel; i += 64) prefetch(panel.scale<F>(group, 0) + i + kPrefetchBytes);
  }

  // A core has room for few cache misses, and asking for a whole group at once would stall it with arithmetic left to
  // do. So the requests are spread among the first tokens, which makes a step of a few tokens nearly as quick as of one.
  template <int Spread>
  void add_groups(const Panel panel, int first, int count, float* sums) const {
    constexpr int kRows = Unpacked<F>::kRows, kPasses = kPanel / kRows;
    const auto* inputs = this->rounded + size_t(first) * groups;
    const ptrdiff_t to_rests = this->rests - this->rounded, stride = batch;
    const uint64_t* with_rests = this->with_rests + size_t(first / batch) * groups;
    for (int group = 0, end = groups; group < end; ++group, inputs += stride) {
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        if (!Spread) fetch(panel, group, pass, kPasses);
        const Unpacked<F> unpacked(panel, group, pass * kRows);
        float* to = sums + pass * kRows;
        const auto* input = inputs;
        UNROLL for (int token = 0; token < Spread; ++token, ++input, to += kPanel) {
          fetch(panel, group, pass * Spread + token, kPasses * Spread);
          unpacked.add(*input, to);
        }
        for (; input < inputs + count; ++input, to += kPanel) unpacked.add(*input, to);
        for (uint64_t left = this->kRests ? with_rests[group] : 0; left; left &= left - 1)
          unpacked.add(inputs[to_rests + __builtin_ctzll(left)], sums + pass * kRows + __builtin_ctzll(left) * kPanel);
      }
    }
  }

  void compute(int task) const {
    const int index = task % weight.panels(), first = task / weight.panels() * batch, count = min(batch, tokens - first);
    alignas(64) float sums[Inputs::kMaxBatch * kPanel];
    for (int i = 0; i < count * kPanel; i += kLanes) store(sums + i, Floats{});
    const Panel panel = weight.panel(index);
    if constexpr (F != kInt8) add_groups<0>(panel, first, count, sums);  // whose arithmetic already takes the longer
    else if (count >= 4) add_groups<4>(panel, first, count, sums);
    else if (count >= 2) add_groups<2>(panel, first, count, sums);
    else add_groups<1>(panel, first, count, sums);
    for (int i = 0; i < count; ++i) {
      float* to = output(first + i) + index * kPanel;
      UNROLL for (int j = 0; j < kPanel; j += kLanes)
        store_some(to + j, load<Floats>(sums + i * kPanel + j) * this->units[first + i], weight.rows - index * kPanel - j);
    }
  }
};
