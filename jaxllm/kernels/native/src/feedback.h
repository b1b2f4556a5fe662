// Rounding to int4 with error feedback. It is the twin of `_round_block` in jaxllm/kernels/feedback.py, and gives the
// same bytes. Each lane works on a row of its own.

struct Rounder : Feedback {
  using Grid = Encoder<kInt4>::Grid;
  static constexpr int kTogether = 6;  // trials, since each alone is one long chain of dependent operations

  // Rounds the group `x`, which starts at column `first`, on N grids, and gives each one's weighted error.
  template <int N>
  INLINE void attempt(const Floats* x, int first, const Ints* bits, Floats (*codes)[N], Floats (*misses)[N], Floats* errors) const {
    Floats scale[N], inverse[N], zero[N];
    UNROLL for (int n = 0; n < N; ++n) {
      const Grid grid(bits[n]);
      scale[n] = grid.scale, inverse[n] = grid.inverse, zero[n] = grid.zero, errors[n] = Floats{};
    }
    for (int i = 0; i < kGroup; ++i) {
      const float* share = shares + size_t(first + i) * columns + first;
      Floats value[N];
      UNROLL for (int n = 0; n < N; ++n) value[n] = x[i];
      for (int j = 0; j < i; ++j)
        UNROLL for (int n = 0; n < N; ++n) value[n] -= share[j] * misses[j][n];
      UNROLL for (int n = 0; n < N; ++n) {
        const Floats code = Grid::codes(value[n] * inverse[n] + zero[n]), miss = value[n] - (code - zero[n]) * scale[n];
        codes[i][n] = code, misses[i][n] = miss, errors[n] += miss * miss * importance[first + i];
      }
    }
  }

  INLINE Ints search(const Floats* x, int first) const {
    Floats low{}, high{};
    for (int i = 0; i < kGroup; ++i) low = min(low, x[i]), high = max(high, x[i]);
    const Floats plain = max((high - low) / 15, max(high, -low) / 11.25f);
    const Floats centre = (high + low) * 2 / max(plain, splat(1e-30f));
    Floats least = splat(__builtin_inff());
    Ints best{};
    for (int start = 0; start < trial_count; start += kTogether) {
      Ints bits[kTogether];
      Floats codes[kGroup][kTogether], misses[kGroup][kTogether], errors[kTogether];
      for (int n = 0; n < kTogether; ++n) {
        const float* trial = trials + 2 * min(start + n, trial_count - 1);
        const Floats quarters = clamp(centre / trial[0] + trial[1], -15, 15);
        const Ints scale = __builtin_convertvector(to_halves(plain * trial[0]), Ints);
        bits[n] = (scale & 0x7ff0) | ((quarters < 0) & 0x8000) | round_to_ints(abs(quarters));
      }
      attempt<kTogether>(x, first, bits, codes, misses, errors);
      for (int n = 0; n < kTogether; ++n) best = errors[n] < least ? bits[n] : best, least = min(errors[n], least);
    }
    return best;
  }

  void round_rows(int task) const {
    const int row = task * kLanes, count = min(rows - row, kLanes);
    Floats* x = static_cast<Floats*>(scratch(columns * sizeof(Floats)));
    for (int i = 0; i < columns; ++i) x[i] = load_some(values + size_t(i) * rows + row, count);
    for (int first = 0; first < columns; first += kGroup) {
      const Ints bits = search(x + first, first);
      Floats found[kGroup][1], misses[kGroup][1], error;
      attempt<1>(x + first, first, &bits, found, misses, &error);
      for (int i = 0; i < kGroup; ++i) store_some(values + size_t(first + i) * rows + row, misses[i][0], count);
      for (int lane = 0; lane < count; ++lane) {
        const size_t at = size_t(row + lane) * columns + first;
        scales[at / kGroup] = uint16_t(bits[lane]);
        for (int i = 0; i < kGroup; ++i) codes[at + i] = uint8_t(found[i][0][lane]);
      }
      for (int i = first + kGroup; i < columns; ++i) {
        Floats value = x[i];
        for (int j = 0; j < kGroup; ++j) value -= shares[size_t(i) * columns + first + j] * misses[j][0];
        x[i] = value;
      }
    }
  }
};

void feed_back(const Feedback& call) { parallel<&Rounder::round_rows>(call.threads, ceil_div(call.rows, kLanes), Rounder{call}); }
