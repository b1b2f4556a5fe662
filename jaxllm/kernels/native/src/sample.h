// The twin of jaxllm/runner/sampler.py, which explains the method. Both draw the same token from the same logits.

constexpr int kSpan = 256, kMaxRejections = 64;
constexpr float kInfinity = __builtin_inff();

// Logits and their weights, padded to whole blocks with -inf and 0.
struct Distribution {
  float *logits, *weights, *masses;  // a mass for each block
  int blocks;

  template <Reduction How, class Term>
  INLINE float over_block(int block, Term term) const {
    Floats total = splat(How == kSum ? 0 : -kInfinity);
    UNROLL for (int i = block * kSpan, n = 0; n < kSpan; i += kLanes, n += kLanes) {
      const Floats value = term(load<Floats>(logits + i), weights + i);
      total = How == kSum ? total + value : max(value, total);
    }
    return reduce<How, float>(total);
  }

  template <class Term>
  INLINE float sum(Term term) const {
    float total = 0;
    for (int block = 0; block < blocks; ++block) total += over_block<kSum>(block, term);
    return total;
  }

  struct Logit {
    INLINE Floats operator()(Floats logit, float*) const { return logit; }
  };
  struct Weigh {
    float peak, temperature;
    INLINE Floats operator()(Floats logit, float* weight) const {
      const Floats value = exp((logit - peak) / temperature);
      store(weight, value);
      return value;
    }
  };
  struct Reaches {
    float floor;
    INLINE Floats operator()(Floats logit, float*) const { return logit >= floor ? splat(1.f) : Floats{}; }
  };
  struct Mass {
    float floor, least = 0;
    INLINE Floats operator()(Floats logit, float* weight) const {
      const Floats value = load<Floats>(weight);
      return logit >= floor ? (value >= least ? value : Floats{}) : Floats{};
    }
  };

  void fill(const float* from, int vocab) const {
    __builtin_memcpy(logits, from, vocab * sizeof(float));
    for (int i = vocab; i < blocks * kSpan; ++i) logits[i] = -kInfinity;
  }

  // Rules out each token whose bit is clear. Most words have all their bits alike.
  void keep(const int32_t* mask, int words) const {
    for (int word = 0; word < words; ++word) {
      if (mask[word] == -1) continue;
      float* own = logits + 32 * word;
      if (mask[word] == 0)
        for (int i = 0; i < 32; i += kLanes) store(own + i, splat(-kInfinity));
      else
        for (uint32_t clear = ~mask[word]; clear; clear &= clear - 1) own[__builtin_ctz(clear)] = -kInfinity;
    }
  }

  void find_peaks() const {
    for (int block = 0; block < blocks; ++block) masses[block] = over_block<kMax>(block, Logit{});
  }

  static int first_largest(const float* values, int count) {
    int best = 0;
    for (int i = 1; i < count; ++i) best = values[i] > values[best] ? i : best;
    return best;
  }

  // After find_peaks.
  int likeliest() const {
    const int block = first_largest(masses, blocks);
    return block * kSpan + first_largest(logits + block * kSpan, kSpan);
  }

  // Unsigned keys are ordered as their floats are.
  static float from_key(uint32_t key) { return __builtin_bit_cast(float, key >> 31 ? key ^ 1u << 31 : ~key); }

  float kth_largest(int k) const {
    uint32_t key = 0;
    for (uint32_t bit = 1u << 31; bit && k; bit >>= 1) {
      const float count = sum(Reaches{from_key(key | bit)});
      if (count >= k) key |= bit;
      if (count == k) break;
    }
    return key ? from_key(key) : -kInfinity;
  }

  static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  static int race(const float* weights, int count, uint32_t key, uint32_t stream) {
    key = mix(key ^ stream) + 0x9E3779B9u;
    int winner = 0;
    float fastest = 0;
    for (int i = 0; i < count; ++i) {
      if (!(weights[i] > 0)) continue;
      const float speed = weights[i] / -__builtin_logf(((mix(mix(key ^ i) + key) >> 9) + 0.5f) * 0x1p-23f);
      if (speed > fastest) winner = i, fastest = speed;
    }
    return winner;
  }

  int draw(const Row& row, int position, int best) const {
    const float top_k = kth_largest(row.top_k);
    float total = sum(Weigh{logits[best], row.temperature}), floor = top_k;
    if (row.top_k) total = sum(Mass{top_k});
    uint32_t key = 0;
    const uint32_t words[] = {row.seed_low, row.seed_high, uint32_t(position)};
    for (uint32_t word : words) key = mix(key ^ word) + 0x9E3779B9u;

    for (int turn = 0; turn < kMaxRejections; ++turn) {
      const Mass allowed = {floor, row.min_p};
      for (int block = 0; block < blocks; ++block) masses[block] = over_block<kSum>(block, allowed);
      const int first = race(masses, blocks, key, 2 * turn) * kSpan;
      float within[kSpan];
      for (int i = 0; i < kSpan; i += kLanes) store(within + i, allowed(load<Floats>(logits + first + i), weights + first + i));
      const int token = first + race(within, kSpan, key, 2 * turn + 1);
      if (row.top_p >= 1) return token;
      floor = __builtin_nextafterf(logits[token], kInfinity);
      if (floor >= 0 && floor < __FLT_MIN__) floor = __FLT_MIN__;  // XLA's threads read a denormal as zero
      const float above = sum(Mass{floor});
      if (!(above > 0 && above >= row.top_p * total)) return token;
    }
    return best;
  }

  // Spoils the logits.
  void score(Sample& sample, int count, int vocab) const {
    find_peaks();
    const float peak = logits[likeliest()], log_total = peak + __builtin_logf(sum(Weigh{peak, 1}));
    sample.logprob = logits[sample.token] - log_total;
    for (int rank = 0; rank < count; ++rank) {
      const int token = likeliest();
      sample.top_ids[rank] = rank < vocab ? token : -1;
      sample.top_logprobs[rank] = logits[token] - log_total;
      logits[token] = -kInfinity;
      masses[token / kSpan] = over_block<kMax>(token / kSpan, Logit{});
    }
  }
};

struct SampleJob : Sampling {
  void run(int index) const {
    const Row& row = rows[index];
    const int blocks = ceil_div(vocab, kSpan), size = blocks * kSpan;
    float* memory = static_cast<float*>(scratch((2 * size + blocks) * sizeof(float)));
    const Distribution all = {memory, memory + size, memory + 2 * size, blocks};
    const float* raw = logits + size_t(index) * vocab;

    int token = row.target;
    if (token < 0) {
      all.fill(raw, vocab);
      for (const Adjustment* entry = adjustments + offsets[index]; entry < adjustments + offsets[index + 1]; ++entry) {
        float& logit = all.logits[entry->token];
        logit = (logit > 0 ? logit / entry->shrink : logit * entry->shrink) + entry->add;
      }
      if (row.mask) all.keep(masks + size_t(row.mask - 1) * ceil_div(vocab, 32), ceil_div(vocab, 32));
      all.find_peaks();
      token = all.likeliest();
      if (row.temperature > 1e-8f) token = all.draw(row, positions[index], token);
    }
    out[index].token = min(token, vocab - 1);
    if (row.logprobs >= 0) {
      all.fill(raw, vocab);
      all.score(out[index], min(row.logprobs, kMaxLogprobs), vocab);
    }
    if (!all_within(raw, vocab, __FLT_MAX__)) out[index].logprob = __builtin_nanf("");
  }
};

void sample(const Sampling& call) { parallel<&SampleJob::run>(call.threads, call.live, SampleJob{call}); }
