// Binomial draws in a time that is bounded whatever the count. One lane: they reject and loop.
#pragma once

#include "math/rows/categorical.h"
#include "math/special/gamma.h"

namespace torchreparam::math {

// Below this mean, inversion; from it on, rejection, whose constants are fitted from there.
inline constexpr double kLeastRejectionMean = 10;

// log(k!) less Stirling's (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2.
TR_INLINE double stirling_error(double k) { return stirling_rest_from_one(k + 1); }

// Walks up from 0, in about n p + 1 steps. -1 if rounding left the uniform beyond the last term.
TR_INLINE double binomial_by_inversion(double n, double p, double uniform) {
  if (uniform < 1 - n * p) return 0;  // at most (1 - p)^n
  const double odds = p / (1 - p);
  double term = exp(n * ::log1p(-p));
  for (double k = 0; k <= n && term > 0; ++k) {
    if (uniform <= term) return k;
    uniform -= term;
    term *= odds * (n - k) / (k + 1);
  }
  return -1;
}

// One trial of BTRS (Hormann, "The generation of binomial random variates", 1993). -1 if rejected.
TR_INLINE double binomial_by_rejection(double n, double p, double uniform, double height) {
  const double deviation = sqrt(n * p * (1 - p));
  const double b = 1.15 + 2.53 * deviation, a = -0.0873 + 0.0248 * b + 0.01 * p;
  const double u = uniform - 0.5, margin = 0.5 - ::fabs(u);
  const double k = ::floor((2 * a / margin + b) * u + (n * p + 0.5));
  if (k < 0 || k > n) return -1;
  if (margin >= 0.07 && height <= 0.92 - 4.2 / b) return k;

  const double hat = (2.83 + 5.1 / b) * deviation / (a / (margin * margin) + b);
  const double mode = ::floor((n + 1) * p), step = k - mode;
  // log(P(k) / P(mode)). Each term is about `step` and not n, so the sum holds up at any count.
  const double log_ratio = (n - mode + 0.5) * ::log1p(step / (n - k + 1)) -
                           (mode + 0.5) * ::log1p(step / (mode + 1)) +
                           step * log(p * (n - k + 1) / ((1 - p) * (k + 1))) +
                           (stirling_error(mode) + stirling_error(n - mode)) -
                           (stirling_error(k) + stirling_error(n - k));
  return log(height * hat) <= log_ratio ? k : -1;
}

// How many of n trials go to `weight` and not to `rest`. It depends on the key and `counter` alone.
// `opening` is `uniforms_at` that counter, which a loop may make for many counters at once.
TR_INLINE double binomial(double n, double weight, double rest, const Key& key, uint64_t counter,
                          Draws<double> opening) {
  // The rarer side is drawn, since its probability has all its digits.
  const double p = smaller(weight, rest) / (weight + rest);
  double k = p > 0 ? -1 : 0;
  for (uint32_t attempt = 0; k < 0; ++attempt) {
    const Draws<double> own = attempt == 0 ? opening : uniforms_at<double>(key, counter, attempt);
    const double first = own.draw[0], second = own.draw[1];
    k = n * p < kLeastRejectionMean ? binomial_by_inversion(n, p, first)
                                    : binomial_by_rejection(n, p, first, second);
  }
  return weight <= rest ? k : n - k;
}

TR_INLINE double binomial(double n, double weight, double rest, const Key& key, uint64_t counter) {
  return binomial(n, weight, rest, key, counter, uniforms_at<double>(key, counter));
}

}  // namespace torchreparam::math
