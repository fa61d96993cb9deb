// The log of the Gamma function and its derivatives, as what is left of each past Stirling's terms.
//
// The large terms of lgamma cancel in every density, so the families cancel them on paper and
// compute with the rest, which falls as 1 / (12 a):
//
//   lgamma(a)   = rest + (a - 1/2) log(a) - a + log(2 pi) / 2
//   digamma(a)  = (slope - 1/2) / a + log(a)
//   trigamma(a) = (bend + 1/2 + a) / a^2
//
// So `slope` is a times the first derivative of `rest`, and `bend` is a^2 times the second. The
// twins are in torchreparam/_ops/formulas/stirling.py.
#pragma once

#include "math/special/elementary.h"

namespace torchreparam::math {

// For a >= 1.
template <class V>
TR_INLINE V stirling_rest_from_one(V a) {
  const V x = 1 / (a + 1);
  return x * stirling_quotient(x);
}

// For a >= 0. From 1 on, each is within 3 epsilons times its size. Below, where it comes from
// that of a + 1, each is within 3 epsilons times 1 plus its size.
template <class V>
class Stirling {
 public:
  TR_INLINE explicit Stirling(V a)
      : a_(a), inverse_(1 / (a + 1)), x_(select(a < 1, 1 / (a + 2), inverse_)) {}

  TR_INLINE V rest(V log_a) const {
    const V own = x_ * stirling_quotient(x_);
    return select(a_ < 1, own + fma(a_ + 0.5f, select(a_ < kLeast, -log_a, step()), -1), own);
  }

  TR_INLINE V slope() const {
    const V own = x_ * digamma_quotient(x_);
    return select(a_ < 1, fma(fma(a_, own - 1, -0.5f), inverse_, a_ * step()), own);
  }

  TR_INLINE V bend() const {
    const V own = x_ * trigamma_quotient(x_);
    return select(a_ < 1, fma(a_ * a_, own, 0.5f) * inverse_ * inverse_, own);
  }

 private:
  static constexpr Real<V> kLeast = 0x1p-58;

  // log((a + 1) / a)
  TR_INLINE V step() const { return log_of_normal(1 + 1 / at_least(a_, kLeast)); }

  V a_, inverse_, x_;
};

// digamma(a + 1), for a finite a >= 0. Within 3 epsilons times 1 plus its size.
template <class V>
TR_INLINE V digamma_of_next(V a) {
  const V x = 1 / (a + 2);
  return fma(x, digamma_quotient(x), -0.5f) / (a + 1) + log_of_normal(a + 1);
}

}  // namespace torchreparam::math
