// Vectors of kLanes lanes, and what can be done with them in the same way on every instruction set.
//
// Each instruction set's file includes this one in a namespace of its own, after kLanes and kRegisters. It then
// defines the operations declared here, and includes algorithms.h.

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * kLanes>;

INLINE Floats fma(Floats a, Floats b, Floats c);
INLINE Floats load_halves(const uint16_t* from);  // float16
INLINE Ints load_shorts(const uint16_t* from);
INLINE Ints load_bytes(const uint8_t* from);
INLINE Ints load_signed_bytes(const int8_t* from);
INLINE Words look_up(const uint8_t* table, Words indices);  // each byte, in a table of 16
INLINE void store_bytes(void* to, Ints values);  // each fits in a signed byte

// Integer products of the four bytes in each lane. A set has either the first operation (kHasDot), or the other two.
Ints dot(Ints sum, Words weights, Words x);  // sum + all four products; x is signed, and weights too if kSignedDot
Shorts dot_pairs(Words weights, Words x);    // unsigned weights by signed x, summed in twos; must not overflow
Ints dot_shorts(Shorts a, Shorts b);         // the sum of both products

template <class V>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// The first `count` floats, then zeros.
INLINE Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

INLINE void store_some(float* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

template <class V>
INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
INLINE V min(V a, V b) {
  return a < b ? a : b;
}

INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

enum Reduction { kSum, kMax };

template <Reduction How, class T, int N = kLanes>
INLINE T reduce(Vector<T, N> x) {
  if constexpr (N == 2) {
    return How == kSum ? x[0] + x[1] : max<T>(x[0], x[1]);
  } else {
    const union {
      Vector<T, N> whole;
      Vector<T, N / 2> half[2];
    } parts = {x};
    return reduce<How, T, N / 2>(How == kSum ? parts.half[0] + parts.half[1] : max(parts.half[0], parts.half[1]));
  }
}

// Whether no float is larger in size than `limit`. They are compared as integers, by which a NaN is the largest.
INLINE bool all_within(const float* from, int count, float limit) {
  Ints largest{};
  for (int i = 0; i < count; i += kLanes) largest = max(largest, Ints(abs(load_some(from + i, count - i))));
  return reduce<kMax, int32_t>(largest) <= load<int32_t>(&limit);
}

constexpr float kRounder = 0x1.8p23f;  // adding this leaves the nearest integer in a float's low bits

INLINE Ints round_to_ints(Floats x) { return Ints(x + kRounder) - Ints(splat(kRounder)); }

// For x up to 88, within 2 units in the last place. Below -87 it is exactly 0.
INLINE Floats exp(Floats x) {
  const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Floats series = splat(1 / 720.f);
  static constexpr float kTerms[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, r, splat(term));
  return x < -87.f ? Floats{} : series * Floats((Words(rounded) + 127) << 23);
}

// Near 0 the quotient would cancel, so a series takes over. A NaN stays one.
INLINE Floats tanh(Floats x) {
  const Floats square = x * x, grown = exp(x > 10.f ? splat(20.f) : 2 * x);
  Floats series = splat(62 / 2835.f);
  static constexpr float kTerms[] = {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f};
  UNROLL for (float term : kTerms) series = fma(series, square, splat(term));
  return square < 0.09f ? x * series : (grown - 1) / (grown + 1);
}

// Rounds to float16. What is too large becomes the largest finite value.
INLINE Vector<uint16_t> to_halves(Floats x) {
  const Floats size = min(abs(x), splat(65504.f));
  const Words normal = (Words(size) - (112 << 23) + 0xfff + (Words(size) >> 13 & 1)) >> 13;
  const Words finite = size < 0x1p-14f ? Words(size + 0.5f) - 0x3f000000 : normal;
  return __builtin_convertvector((x == x ? finite : splat(0x7e00u)) | (Words(x) >> 16 & 0x8000), Vector<uint16_t>);
}

INLINE Floats load_floats(const float* from) { return load<Floats>(from); }
INLINE Floats load_floats(const uint16_t* from) { return load_halves(from); }

INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
