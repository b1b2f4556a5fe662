// Paged attention over the live context.
//
// Keys are taken in segments at fixed positions. Each has a softmax of its own, and they are merged in order, so a
// token's result is the same whether one thread or several did the work, and whatever shares its tile.
//
// The formats are those of kv.py. In int8 the products take the codes as they are, and the scales go to the scores and
// to the weights.

constexpr int kSegment = 256;
constexpr float kLowest = -3e38f;
static_assert(kPage == kBlock, "a page of scores is a block of a tile");

enum Bfloat16 : uint16_t {};  // a plain uint16_t is a float16
constexpr Bfloat16 kNotANumber = Bfloat16(0x7fc0);

INLINE Floats load_floats(const Bfloat16* from) { return Floats(Words(load_shorts(reinterpret_cast<const uint16_t*>(from))) << 16); }
INLINE Floats load_floats(const int8_t* from) { return to_floats(load_signed_bytes(from)); }

// Rounds a float32's bits, or a vector of them, to the nearest bfloat16.
template <class Bits>
INLINE Bits bfloat16_bits(Bits bits) {
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Two pages of keys, as a strip whose inputs are a head's dimensions.
template <class Stored>
struct KeyStrip : StripBase {
  const Stored *pages[2], *ahead[2];

  INLINE Floats at(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int output) const {
    return load_floats(pages[output / kPage] + (block * kBlock + run * kRun + index) * kPage + output % kPage);
  }

  // A page's values and keys are together twice the size of its keys.
  INLINE void touch(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int pass) const {
    if (pass) return;
    UNROLL for (int i = 0; i < 2; ++i) UNROLL for (size_t j = 0; j < 2 * kPage; j += 64 / sizeof(Stored))
      prefetch(ahead[i] + (block * kBlock + run * kRun + index) * 2 * kPage + j);
  }
};

// 32 dimensions of a segment's values, as a strip whose inputs are its tokens. Dimensions past the head's end read on into
// the page, and are dropped.
template <class Stored>
struct ValueStrip : StripBase {
  const Stored* const* pages;
  ptrdiff_t first, head_dim;

  INLINE Floats at(ptrdiff_t block, ptrdiff_t run, ptrdiff_t index, int output) const {
    return load_floats(pages[block] + (run * kRun + index) * head_dim + first + output);
  }
};

template <Format kFormat, class Stored>
struct PagedAttention : Attention {
  // A tile of one sequence's queries for one KV head, and the segments that it is to cover. The rows are (token, head in
  // the group) pairs, counted from the batch's start.
  struct Task {
    int sequence, kv_head, row, rows, segment, segments;
    float* partial;  // where the result goes if other tasks cover the tile's other segments
  };

  // A softmax over some of the keys, before division. It is stored as `size()` floats.
  struct Partial {
    float* data;
    int rows;
    float& peak(int row) const { return data[row]; }
    float& total(int row) const { return data[kBlock + row]; }
    float* out() const { return data + 2 * kBlock; }  // [width / kBlock, rows, kBlock]
    static constexpr size_t size(int rows, int width) { return 2 * kBlock + rows * width; }
  };

  static constexpr bool kScaled = kFormat == kInt8;
  enum Part { kKeys, kValues };

  int group, width;  // width is head_dim in whole strips
  Task* tasks = nullptr;

  explicit PagedAttention(const Attention& call)
      : Attention(call), group(heads / kv_heads), width(ceil_div(head_dim, kStrip) * kStrip) {}

  Stored* page(int sequence, int kv_head, int index) const {
    const size_t id = pages[size_t(sequence) * max_pages + index];
    return static_cast<Stored*>(cache) + (id * kv_heads + kv_head) * kPage * entry_size(kFormat, head_dim);
  }

  // Where a page's kPage scales begin.
  int scales(Part part) const { return kPage * (2 * head_dim + part * sizeof(Bfloat16)); }

  int first_key(int position) const { return window > 0 ? max(position + 1 - window, 0) : 0; }
  int position(int row) const { return positions[row / group]; }
  int head(const Task& task, int row) const { return task.kv_head * group + (task.row + row) % group; }
  size_t offset(const Task& task, int row) const {
    return (size_t((task.row + row) / group) * heads + head(task, row)) * head_dim;
  }

  // `to` has room for a vector past the head's end.
  void rotate(const float* from, int token, float* to) const {
    const float* angles = rotation + size_t(token) * 2 * pairs;
    for (int i = 0; i < pairs; i += kLanes) {
      const Floats low = load_some(from + i, pairs - i), high = load_some(from + pairs + i, pairs - i);
      const Floats cos = load_some(angles + i, pairs - i), sin = load_some(angles + pairs + i, pairs - i);
      store_some(to + i, low * cos - high * sin, pairs - i);
      store(to + pairs + i, high * cos + low * sin);
    }
    for (int i = 2 * pairs; i < head_dim; i += kLanes) store(to + i, load_some(from + i, head_dim - i));
  }

  // The Hadamard transform, in place: `spread` in kv.py. There is room for a vector past the head's end.
  void spread(float* head) const {
    const int run = head_dim & -head_dim;
    const float norm = 1 / __builtin_sqrtf(run);
    for (int i = 0; i < head_dim; i += kLanes) {
      Floats x = load_some(head + i, head_dim - i) * norm;
      UNROLL for (int stride = 1; stride < kLanes; stride *= 2) {
        Floats other;
        UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ stride];
        if (stride < run) x = other + (lane_numbers() & stride ? -x : x);
      }
      store(head + i, x);
    }
    for (int stride = kLanes; stride < run; stride *= 2) {
      for (int i = 0; i < head_dim; i += kLanes) {
        if (i & stride) continue;
        const Floats low = load<Floats>(head + i), high = load<Floats>(head + i + stride);
        store(head + i, low + high);
        store(head + i + stride, low - high);
      }
    }
  }

  // Returns the scale, if the format has one.
  Bfloat16 narrow(const float* from, Stored* to) const {
    uint32_t bits = 0;
    if constexpr (kScaled) {
      Floats peaks{};
      for (int i = 0; i < head_dim; i += kLanes) peaks = max(peaks, abs(load_some(from + i, head_dim - i)));
      const float scale = max(reduce<kMax, float>(peaks) * (1 / 127.f), 0x1p-100f);
      bits = bfloat16_bits(load<uint32_t>(&scale));  // at most 1/256 less, so the peak still rounds to 127
    }
    for (int i = 0; i < head_dim; i += kLanes) {
      const Floats x = load_some(from + i, head_dim - i);
      if constexpr (kScaled) store_bytes(to + i, round_to_ints(x / Floats(splat(bits << 16))));
      if constexpr (kFormat == kFloat32) store(to + i, x);
      if constexpr (kFormat == kFloat16) store(to + i, to_halves(x));
      if constexpr (kFormat == kBfloat16)
        store(to + i, __builtin_convertvector(bfloat16_bits(Words(x)), Vector<uint16_t>));
    }
    return Bfloat16(bits);
  }

  bool fits(const float* head) const {
    constexpr float kLargest = kFormat == kFloat16 ? 65504.f : kFormat == kBfloat16 ? 0x1.fep127f : __FLT_MAX__;
    return all_within(head, head_dim, kScaled ? 0x1p127f : kLargest);
  }

  // What does not fit is stored as a NaN key with a zero value: see `encode` in kv.py.
  void store_token(int token) const {
    int sequence = 0;
    while (starts[sequence + 1] <= token) ++sequence;
    const int slot = positions[token] % kPage, size = head_dim;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      Stored* to = page(sequence, kv_head, positions[token] / kPage);
      const size_t from = (size_t(token) * kv_heads + kv_head) * size;
      float key[kMaxHeadDim + kLanes];
      Stored narrowed[kMaxHeadDim];
      Bfloat16 value_scale = narrow(v + from, narrowed);
      rotate(k + from, token, key);
      if constexpr (kScaled) spread(key);
      const bool unfit = !fits(key) || !fits(v + from);
      if (unfit) {
        key[0] = __builtin_nanf("");
        value_scale = {};
        __builtin_memset(narrowed, 0, sizeof narrowed);
      }
      __builtin_memcpy(to + slot * size, narrowed, size * sizeof(Stored));
      const Bfloat16 key_scale = narrow(key, narrowed);
      for (int i = 0; i < size; ++i) to[(size + i) * kPage + slot] = narrowed[i];
      if constexpr (kScaled) {
        store(to + scales(kKeys) + slot * sizeof(Bfloat16), unfit ? kNotANumber : key_scale);
        store(to + scales(kValues) + slot * sizeof(Bfloat16), value_scale);
      }
    }
  }

  // Multiplies the rows' numbers for one page's tokens by those tokens' scales.
  void rescale(const Stored* page, Part part, int rows, float* numbers) const {
    UNROLL for (int i = 0; i < kPage; i += kLanes) {
      const Floats factors = load_floats(reinterpret_cast<const Bfloat16*>(page + scales(part)) + i);
      for (int row = 0; row < rows; ++row) store(numbers + row * kBlock + i, load<Floats>(numbers + row * kBlock + i) * factors);
    }
  }

  // Turns one row's scores for keys `base + begin` to `base + end` into weights.
  void softmax(const Task& task, int row, int base, int begin, int end, float* scores, const Partial& result) const {
    const int last = position(task.row + row) - base, first = first_key(last + base) - base, rows = task.rows;
    const float slope = slopes[head(task, row)];
    Floats peaks = splat(kLowest), totals{};
    for (int i = begin / kLanes * kLanes; cap && i < end; i += kLanes) {
      float* at = scores + blocked(row, i, rows);
      store(at, cap * tanh(load<Floats>(at) * (1 / cap)));
    }
    for (int i = begin / kLanes * kLanes; i < end; i += kLanes) {
      float* at = scores + blocked(row, i, rows);
      const Ints keys = lane_numbers() + i;
      Floats score = fma(splat(slope), to_floats(keys - last), load<Floats>(at));
      if (i < first) score = keys < first ? splat(-__builtin_inff()) : score;
      if (i + kLanes > last) score = keys > last ? splat(-__builtin_inff()) : score;
      peaks = max(peaks, score);
      store(at, score);
    }
    const float peak = result.peak(row) = reduce<kMax, float>(peaks);
    for (int i = begin / kLanes * kLanes; i < end; i += kLanes) {
      float* at = scores + blocked(row, i, rows);
      const Floats weights = exp(load<Floats>(at) - peak);
      totals += weights;
      store(at, weights);
    }
    result.total(row) = reduce<kSum, float>(totals);
  }

  void attend_segment(const Task& task, const float* queries, int segment, const Partial& result) const {
    const int base = segment * kSegment, rows = task.rows, last = position(task.row + rows - 1);
    const int begin = max(first_key(position(task.row)) - base, 0), end = min(last + 1 - base, kSegment);
    const Stored* held[kSegment / kPage + 4];  // and those to prefetch; past the sequence's end, its last page
    for (int i = begin / kPage; i < (end - 1) / kPage + 4; ++i)
      held[i] = page(task.sequence, task.kv_head, min(base / kPage + i, last / kPage));

    alignas(64) float scores[(kSegment + kPage) * kTileRows];
    for (int i = begin / kPage; i * kPage < end; i += 2) {
      const KeyStrip<Stored> keys = {{}, {held[i] + kPage * head_dim, held[i + 1] + kPage * head_dim}, {held[i + 2], held[i + 3]}};
      if constexpr (kScaled) prefetch(held[i + 2] + scales(kKeys)), prefetch(held[i + 3] + scales(kKeys));
      multiply(keys, {queries, rows, rows, 0, head_dim, scores + i * rows * kPage});
    }
    for (int i = begin / kPage; kScaled && i * kPage < end; ++i) rescale(held[i], kKeys, rows, scores + i * rows * kPage);
    for (int row = 0; row < rows; ++row) softmax(task, row, base, begin, end, scores, result);
    for (int i = begin / kPage; kScaled && i * kPage < end; ++i) rescale(held[i], kValues, rows, scores + i * rows * kPage);
    for (int i = 0; i < head_dim; i += kStrip)
      multiply(ValueStrip<Stored>{{}, held, i, head_dim}, {scores, rows, rows, begin, end, result.out() + i * rows});
  }

  void merge(const Partial& into, const Partial& next) const {
    for (int row = 0; row < into.rows; ++row) {
      const float peak = max(into.peak(row), next.peak(row));
      const Floats old = exp(splat(into.peak(row) - peak)), added = exp(splat(next.peak(row) - peak));
      into.peak(row) = peak;
      into.total(row) = into.total(row) * old[0] + next.total(row) * added[0];
      for (int i = 0; i < head_dim; i += kLanes) {
        const size_t at = blocked(row, i, into.rows);
        store(into.out() + at, load<Floats>(into.out() + at) * old + load<Floats>(next.out() + at) * added);
      }
    }
  }

  void finish(const Task& task, const Partial& result) const {
    for (int row = 0; row < task.rows; ++row) {
      float* to = out + offset(task, row);
      const float sink = sinks ? exp(splat(min(sinks[head(task, row)] - result.peak(row), 88.f)))[0] : 0;
      const float inverse = 1 / (result.total(row) + sink);
      for (int i = 0; i < head_dim; i += kLanes)
        store_some(to + i, load<Floats>(result.out() + blocked(row, i, task.rows)) * inverse, head_dim - i);
    }
  }

  void attend(int index) const {
    const Task& task = tasks[index];
    alignas(64) float queries[kTileRows * kMaxHeadDim], buffers[2][Partial::size(kTileRows, kMaxHeadDim)];
    const float scale = 1 / __builtin_sqrtf(head_dim);
    for (int row = 0; row < task.rows; ++row) {
      float query[kMaxHeadDim + kLanes];
      rotate(q + offset(task, row), (task.row + row) / group, query);
      if constexpr (kScaled) spread(query);
      for (int i = 0; i < head_dim; i += kLanes)
        store(queries + blocked(row, i, task.rows), load_some(query + i, head_dim - i) * scale);
    }
    const Partial result = {task.partial ? task.partial : buffers[0], task.rows}, next = {buffers[1], task.rows};
    attend_segment(task, queries, task.segment, result);
    for (int i = 1; i < task.segments; ++i) {
      attend_segment(task, queries, task.segment + i, next);
      merge(result, next);
    }
    if (!task.partial) finish(task, result);
  }

  // Counts the tasks, and lists them if there is a list. With `split`, each segment of a tile is a task.
  int plan(bool split, float* partials) const {
    int count = 0;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int begin = starts[sequence] * group, end = starts[sequence + 1] * group;
      for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int row = begin; row < end; row += kTileRows) {
          const int rows = min(kTileRows, end - row), first = first_key(position(row)) / kSegment;
          const int segments = position(row + rows - 1) / kSegment + 1 - first, parts = split ? segments : 1;
          for (int i = 0; tasks && i < parts; ++i) {
            float* partial = parts > 1 ? partials + (count + i) * Partial::size(kTileRows, width) : nullptr;
            tasks[count + i] = {sequence, kv_head, row, rows, first + i, segments / parts, partial};
          }
          count += parts;
        }
      }
    }
    return count;
  }

  void run() {
    const int tokens = starts[sequences];
    parallel<&PagedAttention::store_token>(tokens < 4 ? 1 : threads, tokens, *this);

    const bool split = threads > 1 && plan(false, nullptr) < 8 * threads;
    const int count = plan(split, nullptr);
    const size_t floats = split ? count * Partial::size(kTileRows, width) : 0;
    float* partials = static_cast<float*>(scratch(floats * sizeof(float) + count * sizeof(Task)));
    tasks = reinterpret_cast<Task*>(partials + floats);
    plan(split, partials);
    parallel<&PagedAttention::attend>(threads, count, *this);

    for (const Task *task = tasks, *end = tasks + count; task < end;) {
      const Task& first = *task++;
      if (!first.partial) continue;
      const Partial result = {first.partial, first.rows};
      for (; task < end && task->row == first.row && task->kv_head == first.kv_head; ++task)
        merge(result, {task->partial, task->rows});
      finish(first, result);
    }
  }
};

void attention(const Attention& call) {
  switch (call.format) {
    case kFloat32: return PagedAttention<kFloat32, float>(call).run();
    case kBfloat16: return PagedAttention<kBfloat16, Bfloat16>(call).run();
    case kInt8: return PagedAttention<kInt8, int8_t>(call).run();
    default: return PagedAttention<kFloat16, uint16_t>(call).run();
  }
}
