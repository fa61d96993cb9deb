// Four lanes: little-endian AArch64.
#pragma once

#include <arm_neon.h>

#define TR_INSTRUCTION_SET "neon"
#define TR_VECTOR_BYTES 16
#include "math/lanes/vector.h"

namespace torchreparam::math {

TR_INLINE Product<Words> multiply_wide(Words words, uint32_t factor) {
  const auto first = uint32x4_t(vmull_n_u32(vget_low_u32(words), factor));
  const auto second = uint32x4_t(vmull_high_n_u32(words, factor));
  return {vuzp2q_u32(first, second), vuzp1q_u32(first, second)};
}

TR_INLINE Product<WideWords> multiply_wide(WideWords words, uint32_t factor) {
  const auto product = WideWords(vmull_n_u32(vmovn_u64(uint64x2_t(words)), factor));
  return {product >> 32, product & 0xFFFFFFFF};
}

// There is no `larger` or `smaller` here, for neither FMAX nor FMAXNM treats a NaN as they must.
TR_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TR_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
TR_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
TR_INLINE Doubles sqrt(Doubles x) { return vsqrtq_f64(x); }
TR_INLINE bool any(FloatMask mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
TR_INLINE bool any(DoubleMask mask) { return any(FloatMask(mask)); }

TR_INLINE Doubles widen(Vector<float, 2> x) { return vcvt_f64_f32(x); }
TR_INLINE Words widen(Halves x) { return vmovl_u16(x); }
TR_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
TR_INLINE Halves to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

}  // namespace torchreparam::math
