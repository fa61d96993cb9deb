// Draws without replacement. The classes with the largest log-weight plus Gumbel noise, in order,
// are such a draw (Kool, van Hoof and Welling, "Stochastic beams and where to find them", 2019).
#pragma once

#include "math/rows/categorical.h"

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
template <class Form, class V>
TR_INLINE V share_left(const Mass<V>& left, const Mass<V>& before) {
  return Form::weight(left.reference, before.reference) * left.total / before.total;
}

template <class Form, class V>
TR_INLINE V gradient_of_drawn(V entry, const Mass<V>& left, V hit, V carried) {
  const RowTerms<V> terms = log_prob_terms(left.reference, left.total, carried);
  return Form::gradient(entry, Form::weight(entry, left.reference), hit, terms);
}

}  // namespace torchreparam::math
