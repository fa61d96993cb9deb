// Any CPU: no intrinsics, so the compiler picks the instructions.
#pragma once

#define TR_INSTRUCTION_SET "generic"
#ifndef TR_VECTOR_BYTES
#define TR_VECTOR_BYTES 16
#endif
#include "math/lanes/vector.h"

namespace torchreparam::math {

template <class V, class Function>
TR_INLINE V each_lane(Function function) {
  V result{};
  TR_UNROLL
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(result[0]); ++lane) {
    result[lane] = function(lane);
  }
  return result;
}

TR_INLINE Product<WideWords> multiply_wide(WideWords words, uint32_t factor) {
  const WideWords product = (words & 0xFFFFFFFF) * uint64_t{factor};
  return {product >> 32, product & 0xFFFFFFFF};
}

TR_INLINE Product<Words> multiply_wide(Words words, uint32_t factor) {
  return {each_lane<Words>([&](int lane) { return multiply_wide(words[lane], factor).high; }),
          words * factor};
}

// Rounds twice on a CPU with no fused instruction, where `fma` is a slow library call.
template <class V>
TR_INLINE V multiply_add(V a, V b, V c) {
#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return each_lane<V>([&](int lane) { return multiply_add(a[lane], b[lane], c[lane]); });
#else
  return a * b + c;
#endif
}

template <class V>
TR_INLINE V sqrt(V x) {
  return each_lane<V>([&](int lane) { return sqrt(x[lane]); });
}

TR_INLINE bool any(DoubleMask mask) {
  int64_t all = 0;
  for (int lane = 0; lane < kLanes<Doubles>; ++lane) all |= mask[lane];
  return all != 0;
}

TR_INLINE bool any(FloatMask mask) { return any(DoubleMask(mask)); }

TR_INLINE Doubles widen(Vector<float, kLanes<Doubles>> x) {
  return __builtin_convertvector(x, Doubles);
}

TR_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

TR_INLINE Floats from_float16(Halves x) {
  const Words bits = widen(x), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + (112u << 23);  // the exponent biases differ by 112
  const Words subnormal = Words(signed_to_float(magnitude) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return Floats((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (bits ^ magnitude) << 16);
}

// Rounds to nearest, ties to even.
TR_INLINE Halves to_float16(Floats x) {
  const Words magnitude = Words(x) & 0x7FFFFFFF;
  const Words normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats near 1/2 are 2^-24 apart, as the subnormal halves are, so the sum does the rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7FF;
  Words bits = magnitude < (113u << 23) ? subnormal : normal;
  bits = magnitude < (143u << 23) ? bits : Words{} + 0x7C00;
  bits = magnitude <= 0x7F800000 ? bits : Words{} + 0x7E00;
  return __builtin_convertvector(bits | (Words(x) ^ magnitude) >> 16, Halves);
}

}  // namespace torchreparam::math
