// The AVX-512 instructions that Clang keeps as such in its IR, each as two of AVX2. See
// `lower_avx512` in tests/harness/lane_types.py. A call of any other one fails to link.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace {

template <class Half, class Whole, class Function>
Whole by_halves(Whole a, Whole b, Function function) {
  Half x[2], y[2];
  memcpy(x, &a, sizeof(a));
  memcpy(y, &b, sizeof(b));
  for (int i = 0; i < 2; ++i) x[i] = function(x[i], y[i]);
  memcpy(&a, x, sizeof(a));
  return a;
}

}  // namespace

extern "C" {

__m512 halves_max_ps_512(__m512 a, __m512 b, int) { return by_halves<__m256>(a, b, _mm256_max_ps); }
__m512 halves_min_ps_512(__m512 a, __m512 b, int) { return by_halves<__m256>(a, b, _mm256_min_ps); }

__m512d halves_max_pd_512(__m512d a, __m512d b, int) {
  return by_halves<__m256d>(a, b, _mm256_max_pd);
}

__m512d halves_min_pd_512(__m512d a, __m512d b, int) {
  return by_halves<__m256d>(a, b, _mm256_min_pd);
}

__v16hi halves_mask_vcvtps2ph_512(__m512 x, int rounding, __v16hi, uint16_t mask) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT || mask != 0xFFFF) __builtin_trap();
  __m256 half[2];
  memcpy(half, &x, sizeof(x));
  return __v16hi(_mm256_set_m128i(_mm256_cvtps_ph(half[1], _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(half[0], _MM_FROUND_TO_NEAREST_INT)));
}
}
