// The lane types of this build, and the operations that are written once for all of them.
// Throughout csrc/math/, V is float, double, or a vector of either.
#pragma once

#if defined(__CUDACC__)
#include "math/lanes/scalar.h"
#elif defined(TR_VECTOR_BYTES)
#include "math/lanes/generic.h"
#elif defined(__AVX512DQ__)
#include "math/lanes/avx512.h"
#elif defined(__AVX2__)
#include "math/lanes/avx2.h"
#elif defined(__AARCH64EL__)
#include "math/lanes/neon.h"
#else
#include "math/lanes/generic.h"
#endif

namespace torchreparam::math {

// A number in every lane; a V as it is.
template <class V, class X>
TR_INLINE V splat(X x) {
  if constexpr (std::is_same_v<V, X>) {
    return x;
  } else {
    return Real<V>(x) - V{};  // subtracting zero keeps -0, so it compiles to nothing
  }
}

template <class V>
TR_INLINE Bits<V> to_bits(V x) {
  return bit_cast<Bits<V>>(x);
}

template <class Mask, class V, class B>
TR_INLINE V select(Mask mask, V a, B b) {
  return mask ? a : splat<V>(b);
}

template <class V, class B, class C>
TR_INLINE V fma(V a, B b, C c) {
  return multiply_add(a, splat<V>(b), splat<V>(c));
}

template <class V>
TR_INLINE V abs(V x) {
  return bit_cast<V>(to_bits(x) & ~to_bits(splat<V>(-0.0)));
}

// For operands from 2^-60 to 2^60 in size, and 0 in place of `a` or `x`. A GPU has quicker ways.
template <class V>
TR_INLINE V moderate_quotient(V a, V b) {
  return a / b;
}

template <class V>
TR_INLINE V moderate_root(V x) {
  return sqrt(x);
}

// Whether any lane needs a path that almost no input takes.
#define TR_RARELY(mask) __builtin_expect(any(mask), false)

// Both give b if either is NaN.
template <class V>
TR_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
TR_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// Both keep a NaN in x.
template <class V, class B>
TR_INLINE V at_least(V x, B bound) {
  return larger(splat<V>(bound), x);
}

template <class V, class B>
TR_INLINE V at_most(V x, B bound) {
  return smaller(splat<V>(bound), x);
}

// The number that each lane's 32-bit word stands for in two's complement.
template <class V>
TR_INLINE V from_signed_word(Bits<V> words) {
  if constexpr (kSingle<V>) {
    return signed_to_float(words);
  } else {
    // The last bit of 2^52 is worth 1.
    return bit_cast<V>((words & 0xFFFFFFFF) ^ 0x4330000080000000) - (0x1p52 + 0x1p31);
  }
}

// constant + x (higher[0] + x (higher[1] + ...))
template <class V, class... Higher>
TR_INLINE V horner(V x, Real<V> constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(constant);
  } else {
    return fma(horner(x, higher...), x, constant);
  }
}

}  // namespace torchreparam::math
