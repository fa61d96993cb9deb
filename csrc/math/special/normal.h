// The tails of the standard Normal. The twins are in torchreparam/_ops/formulas/normal.py and
// normal_mass.py.
#pragma once

#include "math/special/elementary.h"

namespace torchreparam::math {

inline constexpr double kRootTwoPi = 2.50662827463100050242;

// What lies beyond a finite x >= 0, from Laplace's continued fraction:
//
//   ratio = 1 / (x + excess),  excess = 1 / (x + next)
//
// Each is within 4 epsilons times its size, for x up to 2^120.
template <class V>
struct Mills {
  V ratio;   // of the mass to the density at x
  V excess;  // the mean distance from x
  V next;    // the mean squared distance, over the mean distance

  TR_INLINE explicit Mills(V x) {
    const V y = 1 / (x + 4);
    next = y * mills_quotient(fma(y, -8, 1));
    const V scaled = (x + next) * y;
    excess = y / scaled;
    ratio = scaled / fma(x, scaled, y);
  }
};

// The density, the CDF and its log at any z. An error of one epsilon in z moves a tail's mass by
// z^2 epsilons, and each is within 4 + z^2 epsilons times its size.
template <class V>
class NormalTail {
 public:
  TR_INLINE explicit NormalTail(V z)
      : z_(z), ratio_(Mills<V>(at_most(abs(z), kSingle<V> ? 0x1p120 : 0x1p1000)).ratio) {}

  TR_INLINE V density() const { return exp_of_non_positive(exponent()) * Real<V>(1 / kRootTwoPi); }
  TR_INLINE V cdf() const { return select(z_ < 0, beyond(), 1 - beyond()); }

  TR_INLINE V log_cdf() const {
    const V log = log_of_normal(select(z_ < 0, ratio_, 1 - beyond()));
    // What 1 - beyond() has rounded off is put back, to the first order.
    const V lost = ((1 - beyond()) - 1) + beyond();
    return select(z_ < 0, exponent() + (log - Real<V>(kLogRootTwoPi)), log - lost);
  }

  TR_INLINE V slope_of_log_cdf() const {
    return select(z_ < 0, splat<V>(1), density()) / select(z_ < 0, ratio_, 1 - beyond());
  }

 private:
  TR_INLINE V exponent() const { return z_ * -0.5f * z_; }
  TR_INLINE V beyond() const { return density() * ratio_; }

  V z_, ratio_;
};

// Any p. Within 4 epsilons times its size.
template <class V>
TR_INLINE V normal_quantile(V p) {
  const V squared = 4 - log(p * 4 * (1 - p)), root = sqrt(squared), inverse = 1 / root;
  V quotient = central_quantile_quotient(fma(inverse, 8, -3));
  if (TR_RARELY(squared > 16)) {
    const V far = far_quantile_quotient(fma(inverse, 28.0 / 3, -4.0 / 3));
    quotient = select(squared > 16, select(inverse > 0, far, 1), quotient);
  }
  return fma(p, 2, -1) * root * quotient;
}

}  // namespace torchreparam::math
