// Sixteen lanes: x86-64 with AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 takes the deliberately undefined vectors of its own header for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define TR_INSTRUCTION_SET "avx512"
#define TR_VECTOR_BYTES 64
#include "math/lanes/vector.h"

namespace torchreparam::math {

// Of each pair of words, DDBB copies the odd one to both places, and CCAA the even one.
TR_INLINE Product<Words> multiply_wide(Words words, uint32_t factor) {
  const __m512i x = __m512i(words), y = _mm512_set1_epi32(factor);
  const __m512i even = _mm512_mul_epu32(x, y);
  const __m512i odd = _mm512_mul_epu32(_mm512_shuffle_epi32(x, _MM_PERM_DDBB), y);
  return {Words(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB)),
          Words(_mm512_mask_shuffle_epi32(even, 0xAAAA, odd, _MM_PERM_CCAA))};
}

TR_INLINE Product<WideWords> multiply_wide(WideWords words, uint32_t factor) {
  const auto product = WideWords(_mm512_mul_epu32(__m512i(words), _mm512_set1_epi64(factor)));
  return {product >> 32, product & 0xFFFFFFFF};
}

TR_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TR_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
TR_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
TR_INLINE Doubles sqrt(Doubles x) { return _mm512_sqrt_pd(x); }
TR_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TR_INLINE Doubles larger(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
TR_INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TR_INLINE Doubles smaller(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
TR_INLINE uint32_t lane_bits(FloatMask mask) { return _mm512_movepi32_mask(__m512i(mask)); }
TR_INLINE uint32_t lane_bits(DoubleMask mask) { return _mm512_movepi64_mask(__m512i(mask)); }
TR_INLINE bool any(FloatMask mask) { return lane_bits(mask) != 0; }
TR_INLINE bool any(DoubleMask mask) { return lane_bits(mask) != 0; }

TR_INLINE Doubles widen(Vector<float, 8> x) { return _mm512_cvtps_pd(x); }
TR_INLINE Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
TR_INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
TR_INLINE Halves to_float16(Floats x) {
  return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace torchreparam::math
