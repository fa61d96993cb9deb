// The log-prob of Multinomial counts, from terms that don't cancel (Loader, "Fast and accurate
// computation of binomial probabilities", 2000):
//
//   log p = stirling_rest(trials) - sum of (stirling_rest(count) + deviance(count))
//
// For a count of 0, the first is 0 and the second is the expected count.
#pragma once

#include "math/elementary.h"

namespace torchreparam::math {

// From here on, Stirling's series is within 4e-16.
inline constexpr int kLeastStirlingCount = 24;

// log x! - (x log x - x), which is about log(2 pi x) / 2. NaN below 0.
TR_INLINE double stirling_rest(double x) {
  if (x < kLeastStirlingCount) return ::lgamma(x + 1) - x * log(x) + x;
  const double series = horner(1 / (x * x), 1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680);
  return log(6.283185307179586 * x) / 2 + series / x;
}

// count log(count / expected) - (count - expected). Where `log_prob` is a floor, it is not the log
// of expected / trials, and it is the one that counts.
TR_INLINE double deviance(double count, double trials, double expected, double log_prob,
                          bool floored) {
  const double excess = count - expected;
  const bool near = !floored && ::fabs(excess) < expected / 2;
  return count * (near ? ::log1p(excess / expected) : log(count / trials) - log_prob) - excess;
}

}  // namespace torchreparam::math
