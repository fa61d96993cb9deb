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

TR_INLINE Floats signed_to_float(Words words) {
  return __builtin_convertvector(Vector<int32_t>(words), Floats);
}

}  // namespace torchreparam::math
