// The adapters' term of a linear layer. A task takes a few tokens that share an adapter through both factors of one
// projection, so the threads meet once. A token's sums have one order, whichever others share its task.

constexpr int kSharing = 4;  // tokens in a task

INLINE Floats load_factor(const float* from) { return load<Floats>(from); }
INLINE Floats load_factor(const uint16_t* from) { return Floats(load_shorts(from) << 16); }  // bfloat16

template <class Value>
INLINE Floats load_factor(const Value* from, int count) {
  if (count >= kLanes) return load_factor(from);
  Value padded[kLanes] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return load_factor(padded);
}

template <class Value>
struct LowRankJob : LowRank {
  const int32_t *places, *tiles;  // the tokens by their adapter, and where each task's run of them starts

  // `Ranks` rows of A, times each token's input. Rows are short, so each fetches the one that will follow it.
  template <int Tokens, int Ranks>
  INLINE void shrink(const Value* a, const Value* next, int stride, const int32_t* own, float* inner) const {
    Floats sums[Tokens][Ranks] = {};
    auto add = [&](int i, int count) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < Ranks; ++r) {
        prefetch(next + size_t(r) * stride + i);
        const Floats weights = load_factor(a + size_t(r) * columns + i, count);
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = fma(weights, load_some(x + size_t(own[t]) * columns + i, count), sums[t][r]);
      }
    };
    int i = 0;
    for (; i + kLanes <= columns; i += kLanes) add(i, kLanes);
    if (i < columns) add(i, columns - i);
    UNROLL for (int t = 0; t < Tokens; ++t)
      UNROLL for (int r = 0; r < Ranks; ++r) inner[t * kMaxRank + r] = reduce<kSum, float>(sums[t][r]);
  }

  // Adds kRankStep columns of B, each times a token's value for it, to `width` outputs from `first` on.
  template <int Tokens>
  INLINE void expand(const Value* b, const Value* next, int first, int width, const int32_t* own, const float* inner) const {
    auto add = [&](int i, int count) __attribute__((always_inline)) {
      Floats weights[kRankStep];
      UNROLL for (int r = 0; r < kRankStep; ++r) {
        prefetch(next + size_t(r) * rows + i);
        weights[r] = load_factor(b + size_t(r) * rows + i, count);
      }
      UNROLL for (int t = 0; t < Tokens; ++t) {
        float* to = out + size_t(own[t]) * rows + first + i;
        Floats sum = load_some(to, count);
        UNROLL for (int r = 0; r < kRankStep; ++r) sum = fma(weights[r], splat(inner[t * kMaxRank + r]), sum);
        store_some(to, sum, count);
      }
    };
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) add(i, kLanes);
    if (i < width) add(i, width - i);
  }

  template <int Tokens>
  void project(const int32_t* own, int projection) const {
    constexpr int kRanks = Tokens > 2 ? 2 : kRankStep;
    const size_t adapter = chosen[own[0]], index = adapter * projections + projection;
    const int used = ceil_div(ranks[index], kRankStep) * kRankStep, first = edges[projection];
    const Value* a = static_cast<const Value*>(down) + index * rank * columns;
    const Value* b = static_cast<const Value*>(up) + adapter * rank * rows + first;
    float inner[Tokens * kMaxRank];
    for (int r = 0; r < used; r += kRanks, a += size_t(kRanks) * columns) {
      const bool last = r + kRanks == used;
      shrink<Tokens, kRanks>(a, last ? b : a + size_t(kRanks) * columns, last ? rows : columns, own, inner + r);
    }
    for (int r = 0; r < used; r += kRankStep, b += size_t(kRankStep) * rows)
      expand<Tokens>(b, r + kRankStep == used ? b : b + size_t(kRankStep) * rows, first, edges[projection + 1] - first, own, inner + r);
  }

  void run(int task) const {
    const int tile = task / projections, projection = task % projections;
    const int32_t* own = places + tiles[tile];
    switch (tiles[tile + 1] - tiles[tile]) {
      case 1: return project<1>(own, projection);
      case 2: return project<2>(own, projection);
      case 3: return project<3>(own, projection);
      default: return project<kSharing>(own, projection);
    }
  }
};

void low_rank(const LowRank& call) {
  const std::vector<int32_t> places = by_matrix(call.chosen, call.tokens);
  std::vector<int32_t> tiles;
  for (size_t i = 0; i < places.size(); ++i)
    if (!i || i - tiles.back() == kSharing || call.chosen[places[i]] != call.chosen[places[i - 1]]) tiles.push_back(i);
  const int tasks = tiles.size() * call.projections;
  tiles.push_back(places.size());
  if (call.format == kFloat32)
    parallel<&LowRankJob<float>::run>(call.threads, tasks, LowRankJob<float>{call, places.data(), tiles.data()});
  else
    parallel<&LowRankJob<uint16_t>::run>(call.threads, tasks, LowRankJob<uint16_t>{call, places.data(), tiles.data()});
}
