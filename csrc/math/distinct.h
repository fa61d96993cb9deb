// Draws without replacement. The classes with the largest log-weight plus Gumbel noise, in order,
// are such a draw (Kool, van Hoof and Welling, "Stochastic beams and where to find them", 2019).
#pragma once

#include "math/categorical.h"

namespace torchreparam::math {

template <class Form, class V>
TR_INLINE V race_score(V entry, double largest, V noise) {
  return (Form::kIsLogits ? entry - largest : log(entry)) + noise;
}

struct Runner {
  double score, noise;
  int64_t index;

  // Whether this one is drawn first. Far below the largest logit the noise is rounded out of the
  // score, so it breaks the ties.
  TR_INLINE bool operator<(const Runner& other) const {
    if (score != other.score) return score > other.score;
    return noise != other.noise ? noise > other.noise : index < other.index;
  }
};

// A class is in the total of each draw up to its own. So backward carries the sum of their upstream
// gradients, each times the share of its total that is left: that makes them one draw from the
// rest.
template <class Form>
TR_INLINE double share_left(const Mass<double>& left, const Mass<double>& before) {
  return Form::weight(left.reference, before.reference) * left.total / before.total;
}

template <class Form>
TR_INLINE double gradient_of_drawn(double entry, const Mass<double>& left, double hit,
                                   double carried) {
  const RowTerms<double> terms{left.reference, 1 / left.total, 0, 0, carried, 0};
  return Form::gradient(entry, Form::weight(entry, left.reference), hit, terms);
}

}  // namespace torchreparam::math
