// The AVX-512 instructions that the kernels use, in plain C++, as Intel's manual defines them. qemu has no AVX-512.
#include <algorithm>
#include <cmath>
#include <cstdint>

#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes), may_alias, aligned(1)))
VECTOR(__m128i, uint8_t, 16);
VECTOR(__m256i, uint16_t, 32);
VECTOR(__m512i, int32_t, 64);
VECTOR(__m512, float, 64);
VECTOR(I16, int16_t, 64);
VECTOR(I8, int8_t, 64);
VECTOR(U8, uint8_t, 64);
#define EACH(type, count, value) \
  type result;                   \
  for (int i = 0; i < count; ++i) result[i] = (value);

inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(float(exponent ? fraction + 1024 : fraction), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}
inline int byte_pair(__m512i a, __m512i b, int i) { return U8(a)[i] * I8(b)[i] + U8(a)[i + 1] * I8(b)[i + 1]; }

inline __m256i _mm256_loadu_si256(const __m256i* from) { return *from; }
inline void _mm_storeu_si128(__m128i* to, __m128i value) { *to = value; }
inline __m128i _mm512_cvtepi32_epi8(__m512i a) { return __builtin_convertvector(a, __m128i); }
inline __m512i _mm512_cvtepu16_epi32(__m256i a) { return __builtin_convertvector(a, __m512i); }
inline __m512i _mm512_cvtepu8_epi32(__m128i a) { return __builtin_convertvector(a, __m512i); }
inline __m512i _mm512_cvtepi8_epi32(__m128i a) { EACH(__m512i, 16, int8_t(a[i])) return result; }
inline __m512i _mm512_broadcast_i32x4(__m128i a) { EACH(U8, 64, a[i % 16]) return __m512i(result); }
inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  EACH(U8, 64, U8(b)[i] & 128 ? 0 : U8(a)[i / 16 * 16 + U8(b)[i] % 16]) return __m512i(result);
}
inline __m512 _mm512_cvtph_ps(__m256i a) { EACH(__m512, 16, from_half(a[i])) return result; }
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { EACH(__m512, 16, std::fma(a[i], b[i], c[i])) return result; }

inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  EACH(I16, 32, std::clamp(byte_pair(a, b, 2 * i), -32768, 32767)) return __m512i(result);
}
inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  EACH(__m512i, 16, I16(a)[2 * i] * I16(b)[2 * i] + I16(a)[2 * i + 1] * I16(b)[2 * i + 1]) return result;
}
inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  EACH(__m512i, 16, sum[i] + byte_pair(a, b, 4 * i) + byte_pair(a, b, 4 * i + 2)) return result;
}
