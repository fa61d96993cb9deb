// Eight lanes: x86-64 with AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define TR_INSTRUCTION_SET "avx2"
#define TR_VECTOR_BYTES 32
#include "math/lanes/vector.h"

namespace torchreparam::math {

// The high words come in the order of lanes 0, 2, 1, 3, which one shuffle can gather.
TR_INLINE Words as_high_words(Words words) {
  return Words(_mm256_shuffle_epi32(__m256i(words), 0xD8));
}

TR_INLINE Product<Words> multiply_wide(Words words, uint32_t factor) {
  constexpr int kOddToEven = 0xF5, kOddOfEach = 0xDD;
  const __m256i x = __m256i(words), y = _mm256_set1_epi32(factor);
  const __m256i even = _mm256_mul_epu32(x, y);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(x, kOddToEven), y);
  return {Words(_mm256_shuffle_ps(__m256(even), __m256(odd), kOddOfEach)),
          Words(_mm256_mullo_epi32(x, y))};
}

TR_INLINE Product<WideWords> multiply_wide(WideWords words, uint32_t factor) {
  const auto product = WideWords(_mm256_mul_epu32(__m256i(words), _mm256_set1_epi64x(factor)));
  return {product >> 32, product & 0xFFFFFFFF};
}

TR_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TR_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
TR_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
TR_INLINE Doubles sqrt(Doubles x) { return _mm256_sqrt_pd(x); }
TR_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TR_INLINE Doubles larger(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
TR_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
TR_INLINE Doubles smaller(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
TR_INLINE uint32_t lane_bits(FloatMask mask) { return _mm256_movemask_ps(__m256(mask)); }
TR_INLINE uint32_t lane_bits(DoubleMask mask) { return _mm256_movemask_pd(__m256d(mask)); }
TR_INLINE bool any(FloatMask mask) { return lane_bits(mask) != 0; }
TR_INLINE bool any(DoubleMask mask) { return lane_bits(mask) != 0; }

TR_INLINE Doubles widen(Vector<float, 4> x) { return _mm256_cvtps_pd(x); }
TR_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
TR_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
TR_INLINE Halves to_float16(Floats x) {
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace torchreparam::math
