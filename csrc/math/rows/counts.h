// The log-prob of Multinomial counts, from terms that don't cancel (Loader, "Fast and accurate
// computation of binomial probabilities", 2000):
//
//   log p = stirling_rest(trials) - sum of (stirling_rest(count) + deviance(count))
//
// For a count of 0, the first is 0 and the second is the expected count.
#pragma once

#include "math/rows/categorical.h"
#include "math/special/gamma.h"

namespace torchreparam::math {

// log x! - (x log x - x), which is about log(2 pi x) / 2. NaN below 0.
TR_INLINE double stirling_rest(double x) {
  const double log_x = log(x);
  return log_x / 2 + kLogRootTwoPi + Stirling<double>(x).rest(log_x);
}

struct StirlingRest {
  TR_INLINE double operator()(double x) const { return stirling_rest(x); }
};

// The log-prob of one row of counts, gathered class by class. `rest` is like StirlingRest.
template <class Form>
struct CountTerms {
  double reference, log_total, log_floor, trials, per_weight;
  double unseen = 0, cost = 0;  // the weight of the classes with no count, and the others' terms
  int negatives = 0;

  TR_INLINE CountTerms(const Mass<double>& mass, double trials, double log_floor)
      : reference(mass.reference),
        log_total(math::log_total(mass)),
        log_floor(log_floor),
        trials(trials),
        per_weight(trials / mass.total) {}

  // count log(count / expected) - (count - expected). Where the class's log-prob is the floor, it
  // is not the log of expected / trials, and it is the one that counts.
  template <class V>
  TR_INLINE V deviance(V entry, V weight, V count) const {
    const V floor = splat<V>(Form::kIsLogits ? -kInfinity<double> : log_floor);
    const V own = Form::log_prob(entry, splat<V>(reference), splat<V>(log_total), floor);
    const V expected = weight * per_weight, excess = count - expected;
    const auto is_near = (own != floor) & (abs(excess) < expected / 2);
    const V growth = excess / expected, sum = growth + 1;
    // A count of 0 is padding, which must not take the logarithm's slow way.
    const V ratio = select(is_near, sum, select(count != 0, count / trials, 1));
    const V log_ratio = log(ratio) + select(is_near, (growth - (sum - 1)) / sum, -own);
    return count * log_ratio - excess;
  }

  template <class Rest>
  TR_INLINE void add(double entry, double weight, double count, Rest rest) {
    if (count == 0) {
      unseen += weight;
      return;
    }
    negatives |= count < 0;
    cost += rest(count) + deviance(entry, weight, count);
  }

  template <class Rest>
  TR_INLINE double log_prob(Rest rest) const {
    if (negatives > 0) return -kInfinity<double>;
    return (trials == 0 ? 0 : rest(trials)) - cost - unseen * per_weight;
  }
};

// The log-prob of a masked class is a constant, and so is the floor.
template <class Form>
TR_INLINE bool counts_have_gradient(double entry, const Mass<double>& mass, double floor) {
  return Form::kIsLogits ? entry != -kInfinity<double> : is_above_floor<Form>(entry, mass, floor);
}

}  // namespace torchreparam::math
