// Two vectors that go through a formula step by step together. A long formula is one chain of
// dependent instructions, too long for the CPU to see the next iteration's past it.
#pragma once

#include "math/lanes.h"

namespace torchreparam::math {

template <class V>
struct Twin {
  V a, b;
};

template <class V>
struct Lane<Twin<V>> {
  using Real = math::Real<V>;
  using Bits = Twin<math::Bits<V>>;
};

template <class A, class B>
TR_INLINE Twin<A> twin(A a, B b) {
  return {a, b};
}

// A number beside a twin is taken in the type of its lanes.
template <class V>
struct ElementOf {
  using Type = std::decay_t<decltype(V{}[0])>;
};
template <class V>
struct ElementOf<Twin<V>> : ElementOf<V> {};
template <class V>
using Element = typename ElementOf<V>::Type;

#define TR_TWIN_BINARY(op)                              \
  template <class V>                                    \
  TR_INLINE auto operator op(Twin<V> x, Twin<V> y) {    \
    return twin(x.a op y.a, x.b op y.b);                \
  }                                                     \
  template <class V>                                    \
  TR_INLINE auto operator op(Twin<V> x, Element<V> y) { \
    return twin(x.a op y, x.b op y);                    \
  }                                                     \
  template <class V>                                    \
  TR_INLINE auto operator op(Element<V> x, Twin<V> y) { \
    return twin(x op y.a, x op y.b);                    \
  }

#define TR_TWIN_ASSIGN(op)                                \
  template <class V, class Other>                         \
  TR_INLINE void operator op## = (Twin<V> & x, Other y) { \
    x = x op y;                                           \
  }

#define TR_TWIN_UNARY(name, op)    \
  template <class V>               \
  TR_INLINE auto name(Twin<V> x) { \
    return twin(op(x.a), op(x.b)); \
  }

// clang-format off
TR_TWIN_BINARY(+) TR_TWIN_BINARY(-) TR_TWIN_BINARY(*) TR_TWIN_BINARY(/)
TR_TWIN_BINARY(&) TR_TWIN_BINARY(|) TR_TWIN_BINARY(^) TR_TWIN_BINARY(<<) TR_TWIN_BINARY(>>)
TR_TWIN_BINARY(<) TR_TWIN_BINARY(<=) TR_TWIN_BINARY(>) TR_TWIN_BINARY(>=)
TR_TWIN_BINARY(==) TR_TWIN_BINARY(!=)
TR_TWIN_ASSIGN(+) TR_TWIN_ASSIGN(-) TR_TWIN_ASSIGN(*) TR_TWIN_ASSIGN(/)
TR_TWIN_ASSIGN(&) TR_TWIN_ASSIGN(|) TR_TWIN_ASSIGN(^)
TR_TWIN_UNARY(operator-, -) TR_TWIN_UNARY(operator~, ~) TR_TWIN_UNARY(operator!, !)
TR_TWIN_UNARY(signed_to_float, signed_to_float) TR_TWIN_UNARY(sqrt, sqrt)
TR_TWIN_UNARY(as_high_words, as_high_words)
#undef TR_TWIN_BINARY
#undef TR_TWIN_ASSIGN
#undef TR_TWIN_UNARY

template <class Mask>
TR_INLINE bool any(Twin<Mask> mask) {
  return any(mask.a | mask.b);
}
// clang-format on

template <class Mask, class V, class B>
TR_INLINE Twin<V> select(Twin<Mask> mask, Twin<V> x, B other) {
  const auto y = splat<Twin<V>>(other);
  return {select(mask.a, x.a, y.a), select(mask.b, x.b, y.b)};
}

template <class V>
TR_INLINE Twin<V> abs(Twin<V> x) {
  return {abs(x.a), abs(x.b)};
}

template <class V>
TR_INLINE Twin<V> multiply_add(Twin<V> x, Twin<V> y, Twin<V> z) {
  return {multiply_add(x.a, y.a, z.a), multiply_add(x.b, y.b, z.b)};
}

template <class V>
TR_INLINE Twin<V> larger(Twin<V> x, Twin<V> y) {
  return {larger(x.a, y.a), larger(x.b, y.b)};
}

template <class V>
TR_INLINE Twin<V> smaller(Twin<V> x, Twin<V> y) {
  return {smaller(x.a, y.a), smaller(x.b, y.b)};
}

template <class Words>
TR_INLINE Product<Twin<Words>> multiply_wide(Twin<Words> words, uint32_t factor) {
  const auto a = multiply_wide(words.a, factor), b = multiply_wide(words.b, factor);
  return {{a.high, b.high}, {a.low, b.low}};
}

// Half by half, for a copy of the whole would go through memory.
template <class To, class V>
TR_INLINE To bit_cast(Twin<V> from) {
  using Half = decltype(To::a);
  return {bit_cast<Half>(from.a), bit_cast<Half>(from.b)};
}

}  // namespace torchreparam::math
