// For any processor: the compiler maps these vectors to what it has.
#include "kernels.h"
#include "pool.h"

namespace jaxllm {
namespace portable {

constexpr int kLanes = 4, kRegisters = 16;
constexpr bool kHasDot = false, kSignedDot = false;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints load_shorts(const uint16_t* from) { return __builtin_convertvector(load<Vector<uint16_t>>(from), Ints); }
INLINE Ints load_bytes(const uint8_t* from) { return __builtin_convertvector(load<Vector<uint8_t>>(from), Ints); }
INLINE Ints load_signed_bytes(const int8_t* from) { return __builtin_convertvector(load<Vector<int8_t>>(from), Ints); }
INLINE void store_bytes(void* to, Ints values) { store(to, __builtin_convertvector(values, Vector<int8_t>)); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  auto bytes = Vector<uint8_t, 4 * kLanes>(indices);
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

// No step makes a subnormal float32, which XLA's threads flush to zero.
INLINE Floats load_halves(const uint16_t* from) {
  const Ints bits = load_shorts(from), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  return Floats(Words(size < 0x400 ? Ints(to_floats(size) * 0x1p-24f) : normal) | Words(bits & 0x8000) << 16);
}

INLINE Shorts dot_pairs(Words weights, Words x) {
  using Unsigned = Vector<uint16_t, 2 * kLanes>;
  return (Shorts(weights) & 255) * (Shorts(Unsigned(x) << 8) >> 8) + Shorts(Unsigned(weights) >> 8) * (Shorts(x) >> 8);
}

INLINE Ints dot_shorts(Shorts a, Shorts b) {
  return (Ints(Words(a) << 16) >> 16) * (Ints(Words(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

#include "algorithms.h"

}  // namespace portable

const Path kPortable = portable::kPath;

}  // namespace jaxllm
