// The compiler's vector types, TR_VECTOR_BYTES wide. They bring arithmetic, comparison and `?:`
// with them; the file that includes this one adds what needs an instruction of its own.
#pragma once

#include "math/lanes/scalar.h"

namespace torchreparam::math {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T, int kCount = TR_VECTOR_BYTES / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;
using WideWords = Vector<uint64_t>;
using Halves = Vector<uint16_t, TR_VECTOR_BYTES / 4>;  // as many as there are in Floats
using FloatMask = decltype(Floats{} < Floats{});
using DoubleMask = decltype(Doubles{} < Doubles{});

template <>
struct Lane<Floats> {
  using Real = float;
  using Bits = Words;
};

template <>
struct Lane<Doubles> {
  using Real = double;
  using Bits = WideWords;
};

// Bit i is set if lane i of the mask is. An instruction set may have a quicker overload.
template <class Mask>
TR_INLINE uint32_t lane_bits(Mask mask) {
  uint32_t bits = 0;
  TR_UNROLL
  for (unsigned lane = 0; lane < sizeof(Mask) / sizeof(mask[0]); ++lane) {
    bits |= uint32_t(mask[lane]) & 1u << lane;
  }
  return bits;
}

// The other way, for the lanes of V.
template <class V>
TR_INLINE auto lane_mask(uint32_t bits) {
  Bits<V> own{};
  TR_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) own[lane] = 1u << lane;
  return (own & bits) != 0;
}

// Lanes of `a`, and past those of `b`. GCC has Clang's name for it only from version 12.
template <size_t... kPlace, class V>
TR_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kPlace...);
#else
  return __builtin_shuffle(a, b, Bits<V>{kPlace...});
#endif
}

TR_INLINE Floats signed_to_float(Words words) {
  return __builtin_convertvector(Vector<int32_t>(words), Floats);
}

}  // namespace torchreparam::math
