#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels.h"
#include "pool.h"

namespace jaxllm {
#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace neon {

constexpr int kLanes = 4, kRegisters = 32;
constexpr bool kHasDot = true, kSignedDot = true;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load_halves(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE Ints load_shorts(const uint16_t* from) { return Ints(vmovl_u16(vld1_u16(from))); }
INLINE Ints load_bytes(const uint8_t* from) { return __builtin_convertvector(load<Vector<uint8_t>>(from), Ints); }
INLINE Ints load_signed_bytes(const int8_t* from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }
INLINE Words look_up(const uint8_t* table, Words indices) { return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices))); }
INLINE void store_bytes(void* to, Ints values) { store(to, __builtin_convertvector(values, Vector<int8_t>)); }
INLINE Ints dot(Ints sum, Words weights, Words x) { return vdotq_s32(sum, int8x16_t(weights), int8x16_t(x)); }

#include "algorithms.h"

}  // namespace neon
END_TARGET

const Path kNeon = neon::kPath;

}  // namespace jaxllm
#endif
