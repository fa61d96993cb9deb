// How a Gamma draw moves with its concentration a, while its quantile stays (Figurnov, Mohamed and
// Mnih, "Implicit reparameterization gradients", 2018). The twin is in
// torchreparam/_ops/formulas/gamma_core.py.
//
// A draw x of rate 1 is held as its *relative log* t = log(x / a), which keeps its digits whether x
// underflows or lies within a few roundings of a. The slope is d t / d log(a). Three methods, each
// of a fixed length, cover all of (a, t).
#pragma once

#include "math/special/gamma.h"

namespace torchreparam::math {

// The terms of the lower incomplete Gamma function are T(n) = x^n / ((a + 1) ... (a + n)). Then
// d log(x) / d log(a) is the sum of T(n) (digamma(a + 1 + n) - log(x)). It is summed from the last
// term, so nothing underflows. `gap` is digamma(a + 1) - log(x).
template <class V>
TR_INLINE V slope_by_sum(V a, V x, V gap) {
  V terms = splat<V>(1), weighted{};
  x = at_least(x, 0x1p-60f);
  for (Real<V> n = kSingle<V> ? 16 : 30; n > 0; --n) {
    const V inverse = 1 / (a + n), ratio = x * inverse;
    weighted = ratio * fma(inverse, terms, weighted);
    terms = fma(ratio, terms, 1);
  }
  return fma(gap, terms, weighted - 1);
}

// From Legendre's continued fraction f of the upper function, and f's derivative in a.
template <class V>
TR_INLINE V slope_by_fraction(V a, V x, V gap) {
  constexpr Real<V> kDepth = kSingle<V> ? 10 : 20;
  const V excess = x - a;
  V fraction = excess + (2 * kDepth + 1), derivative = splat<V>(-1);
  for (Real<V> n = kDepth; n > 0; --n) {
    const V inverse = 1 / fraction, share = (a - n) * inverse;
    derivative = fma(inverse * n, fma(-share, derivative, 1), -1);
    fraction = fma(share, n, excess + (2 * n - 1));
  }
  return fma(-a, gap + derivative / fraction, 1) / fraction - 1;
}

// For a large a, the slope is G0(t) - 1 plus the sum of Gk(t) / a^k, where G0 = t / (exp(t) - 1),
// and each Gk is the derivative of the one before, less its value at 0, over exp(t) - 1.
//
// 1 plus the result is within 1e-5 of its size for floats, and 1e-10 for doubles.
template <class V>
TR_INLINE V gamma_slope(V a, V log_a, V t) {
  constexpr Real<V> kLarge = kSingle<V> ? 4 : 8;
  const auto is_central = (a >= kLarge) & (abs(t) <= 1);
  V slope{};
  if (any(is_central)) slope = slope_series(select(is_central, t, 0), 1 / at_least(a, kLarge));
  if (!any(!is_central)) return slope;
  const V log_x = log_a + t, x = exp(at_least(log_x, -50)), gap = digamma_of_next(a) - log_x;
  const auto is_low = (x < kLarge / 2) | (t < 0);
  const auto by_sum = is_low & (!is_central);
  const auto by_fraction = !(is_low | is_central);
  if (any(by_sum)) slope = select(by_sum, slope_by_sum(a, x, gap), slope);
  if (any(by_fraction)) slope = select(by_fraction, slope_by_fraction(a, x, gap), slope);
  return slope;
}

}  // namespace torchreparam::math
