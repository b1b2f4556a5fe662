// What the two AVX-512 paths share.

constexpr int kLanes = 16, kRegisters = 32;
constexpr bool kSignedDot = false;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint16_t* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
INLINE Ints load_shorts(const uint16_t* from) { return Ints(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from))); }
INLINE void store_bytes(void* to, Ints values) { _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8(__m512i(values))); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
INLINE Ints load_signed_bytes(const int8_t* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}
