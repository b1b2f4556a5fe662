// Activations as bytes, for the products with int8 and int4 weights.
//
// An activation becomes unit * step * code: a float for the token, a step for its group, and a signed byte. One step
// for a whole group is coarse where the group holds an outlier, which doubles or triples int8's error. Each kind of
// instruction set has its own cheap way around that, in kPairSteps and kRests. int4's own error hides it.

constexpr int kQuads = kGroup / 4;

template <Format F>
struct Activations {
  // dot_pairs overflows on int8 weights unless two neighbouring codes sum to 128 at most. So each pair gets its own step,
  // which dot_shorts applies for free, and which more than wins back the lost bit.
  static constexpr bool kPairSteps = F == kInt8 && !kHasDot;
  // `dot` has no place for such steps. Instead, a group with an outlier is multiplied again, with what rounding left over.
  static constexpr bool kRests = F == kInt8 && kHasDot;
  static constexpr float kOutlier = 2;    // times a token's usual largest value in a group
  static constexpr int kMaxStep = 4096;   // a group's sum then fits in 32 bits
  static constexpr int kMaxBatch = 64, kVectors = kGroup / kLanes;

  struct Group {
    uint32_t codes[kQuads];
    uint32_t steps[kPairSteps ? kQuads : 1];  // two int16 in each; with kHasDot, a float
    uint32_t sum;                             // what the weights' zero point multiplies
  };

  int columns, groups, batches, batch;
  Group *rounded, *rests;  // [batches, groups, batch]
  uint64_t* with_rests;    // [batches, groups]: a bit for each token
  float* units;            // [tokens]

  Activations(int tokens, int columns) : columns(columns), groups(ceil_div(columns, kGroup)) {
    batches = ceil_div(tokens, min(max<int>(kBatchBytes / (groups * sizeof(Group)), 16), kMaxBatch));
    batch = ceil_div(tokens, batches);
  }

  size_t masks() const { return size_t(kRests) * batches * groups; }
  size_t places() const { return size_t(batches) * groups * batch; }
  size_t bytes() const { return 8 * masks() + (1 + kRests) * places() * sizeof(Group) + batches * batch * sizeof(float); }

  void work_in(void* memory) {
    with_rests = static_cast<uint64_t*>(__builtin_memset(memory, 0, 8 * masks()));
    rounded = reinterpret_cast<Group*>(with_rests + masks());
    rests = rounded + places();
    units = reinterpret_cast<float*>(rests + kRests * places());
  }

  void prepare(int token, const float* from) const {
    Ints largest{};  // compared as integers, so that a NaN wins and reaches the output
    for (int i = 0; i < columns; i += kLanes) largest = max(largest, Ints(abs(load_some(from + i, columns - i))));
    const int32_t peak = reduce<kMax, int32_t>(largest);
    units[token] = load<float>(&peak) * (2.f / (127 * (kMaxStep - 1)));
    const float inverse = units[token] > 1e-37f ? 1 / units[token] : 0;
    const float outlier = kRests ? kOutlier * usual_peak(from) * inverse : 0;

    const size_t first = size_t(token / batch) * groups;
    for (int group = 0; group < groups; ++group) {
      const size_t place = (first + group) * batch + token % batch;
      Floats values[kVectors];
      read(from, group, values);
      UNROLL for (Floats& value : values) value *= inverse;
      const float bound = peak_of(values);
      round_off(values, bound, rounded[place]);
      if (kRests && bound > outlier) {
        round_off(values, peak_of(values), rests[place]);
        __atomic_fetch_or(with_rests + first + group, uint64_t(1) << token % batch, __ATOMIC_RELAXED);
      }
    }
  }

  INLINE void read(const float* from, int group, Floats (&values)[kVectors]) const {
    UNROLL for (int i = 0, at = group * kGroup; i < kVectors; ++i, at += kLanes) values[i] = load_some(from + at, columns - at);
  }

  static INLINE float peak_of(const Floats (&values)[kVectors]) {
    Floats largest{};
    UNROLL for (Floats value : values) largest = max(largest, abs(value));
    return reduce<kMax, float>(largest);
  }

  // Close to the geometric mean of the groups' peaks, since a float's bits rise as its logarithm does.
  INLINE float usual_peak(const float* from) const {
    int64_t total = 0, count = 0;
    for (int group = 0; group < groups; ++group) {
      Floats values[kVectors];
      read(from, group, values);
      const float peak = peak_of(values);
      if (peak > 0) total += load<int32_t>(&peak), ++count;
    }
    const int32_t mean = count ? total / count : 0;
    return load<float>(&mean);
  }

  // Leaves in `values` what the codes miss.
  static INLINE void round_off(Floats (&values)[kVectors], float peak, Group& to) {
    using Pairs = Vector<uint64_t, kLanes / 2>;
    Floats bound = splat(peak), steps;
    Ints whole_steps;
    Words sums{};
    UNROLL for (int i = 0; i < kVectors; ++i) {
      if (kPairSteps) {
        const Floats other = Floats(Pairs(values[i]) << 32 | Pairs(values[i]) >> 32);
        bound = max(max(abs(values[i]), abs(other)), abs(values[i] + other));
      }
      whole_steps = __builtin_convertvector(bound * (1 / 127.f), Ints) + 1;
      steps = kHasDot ? max(bound * (1 / 127.f), splat(1e-20f)) : to_floats(whole_steps);
      const Ints codes = round_to_ints(values[i] / steps);
      values[i] -= to_floats(codes) * steps;
      store_bytes(to.codes + i * kLanes / 4, codes);
      if (kPairSteps)
        store(to.steps + i * kLanes / 4, __builtin_convertvector(Pairs(whole_steps), Vector<int16_t, kLanes / 2>));
      sums += kPairSteps ? Words(codes) * Words(whole_steps) : Words(codes);
    }
    const int32_t sum = reduce<kSum, uint32_t>(sums);
    if (kHasDot) store(to.steps, float(steps[0]));
    if (!kHasDot && !kPairSteps) to.steps[0] = whole_steps[0] * 0x10001u;
    if (F == kInt8) to.sum = kSignedDot ? 0 : sum * -128u;
    if (F == kInt4) store(&to.sum, -float(sum) * steps[0]);
  }
};
