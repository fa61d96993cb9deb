// One lane: the lane type of a GPU thread, and the vocabulary that the wider ones share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__CUDACC__)
#define TR_INLINE __host__ __device__ __forceinline__
#define TR_UNROLL
#else
#define TR_INLINE inline __attribute__((always_inline))
// Unrolls a short loop of fixed length, as nvcc does unasked.
#define TR_UNROLL _Pragma("GCC unroll 16")
#endif

namespace torchreparam::math {

// Real is the type of one lane of V, and Bits holds an unsigned integer of that width in each.
template <class V>
struct Lane {
  using Real = V;
  using Bits = std::conditional_t<sizeof(V) == 4, uint32_t, uint64_t>;
};

template <class V>
using Real = typename Lane<V>::Real;
template <class V>
using Bits = typename Lane<V>::Bits;
template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(Real<V>);
template <class V>
inline constexpr bool kSingle = sizeof(Real<V>) == 4;

template <class V>
inline constexpr Real<V> kInfinity = std::numeric_limits<Real<V>>::infinity();
template <class V>
inline constexpr Real<V> kNaN = std::numeric_limits<Real<V>>::quiet_NaN();
template <class V>
inline constexpr Real<V> kSmallestNormal = std::numeric_limits<Real<V>>::min();

template <class To, class From>
TR_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The 64-bit product of two 32-bit words. A 64-bit lane holds one word, in its low half.
template <class Words>
struct Product {
  Words high, low;
};

// A lane type may swap pairs of lanes in a product's high words. This makes the same swaps.
template <class Words>
TR_INLINE Words as_high_words(Words words) {
  return words;
}

TR_INLINE Product<uint32_t> multiply_wide(uint32_t word, uint32_t factor) {
#if defined(__CUDA_ARCH__)
  // One instruction, where nvcc makes two of the lines below.
  Product<uint32_t> product;
  asm("{ .reg .b64 both; mul.wide.u32 both, %2, %3; mov.b64 {%0, %1}, both; }"
      : "=r"(product.low), "=r"(product.high)
      : "r"(word), "r"(factor));
  return product;
#else
  const uint64_t product = uint64_t{word} * factor;
  return {uint32_t(product >> 32), uint32_t(product)};
#endif
}

TR_INLINE Product<uint64_t> multiply_wide(uint64_t word, uint32_t factor) {
  const auto [high, low] = multiply_wide(uint32_t(word), factor);
  return {high, low};
}

TR_INLINE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
TR_INLINE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }
TR_INLINE float sqrt(float x) { return ::sqrtf(x); }
TR_INLINE double sqrt(double x) { return ::sqrt(x); }
TR_INLINE float signed_to_float(uint32_t word) { return float(int32_t(word)); }

#if defined(__CUDA_ARCH__)
// The steps by which nvcc rounds a quotient or a root correctly, without its branch for operands
// out of range. See the functions of these names in lanes.h.
TR_INLINE float moderate_quotient(float a, float b) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
  inverse = ::fmaf(inverse, ::fmaf(-b, inverse, 1), inverse);
  const float rough = a * inverse;
  return ::fmaf(inverse, ::fmaf(-b, rough, a), rough);
}

TR_INLINE float moderate_root(float x) {
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(::fmaxf(x, 0x1p-100f)));
  const float rough = x * inverse;
  return ::fmaf(::fmaf(-rough, rough, x), inverse * 0.5f, rough);
}
#endif

TR_INLINE bool any(bool mask) { return mask; }

}  // namespace torchreparam::math
