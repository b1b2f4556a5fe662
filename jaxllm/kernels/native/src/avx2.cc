#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"
#include "pool.h"

namespace jaxllm {
BEGIN_TARGET("avx2,fma,f16c")
namespace avx2 {

constexpr int kLanes = 8, kRegisters = 16;
constexpr bool kHasDot = false, kSignedDot = false;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint16_t* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
INLINE Ints load_shorts(const uint16_t* from) { return Ints(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))); }
INLINE Shorts dot_pairs(Words weights, Words x) { return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))); }
INLINE Ints dot_shorts(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Ints load_bytes(const uint8_t* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from))); }
INLINE Ints load_signed_bytes(const int8_t* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from))); }

INLINE Words look_up(const uint8_t* table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

INLINE void store_bytes(void* to, Ints values) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  store(to, _mm_packs_epi16(shorts, shorts)[0]);
}

#include "algorithms.h"

}  // namespace avx2
END_TARGET

const Path kAvx2 = avx2::kPath;

}  // namespace jaxllm
#endif
