// The softmax of a row of logits plus Gumbel noise, which is a draw from the Concrete distribution
// (Maddison, Mnih and Teh 2017; Jang, Gu and Poole 2017). Its gradient needs only the result.
// torchreparam/_ops/rows/softmax.py is the same in plain torch.
#pragma once

#include "math/rows/categorical.h"

namespace torchreparam::math {

template <class V>
TR_INLINE V gumbel_of_exponential(V exponential) {
  return -log_of_normal(exponential);
}

// The upper tail, which decides how rare a class can be drawn, has every bit of a word. The noise
// reaches from -3.13 to 22.9 for floats, and from -3.81 to 45.1 for doubles.
template <class V>
TR_INLINE V gumbel_of_signed(V noise) {
  return gumbel_of_exponential(exponential_of_signed(noise));
}

// One class of a result, and its upstream gradient. A masked class has no say in any gradient, even
// if the caller's loss gave it NaN, as 0 log 0 does.
template <bool kIsLog, class V>
struct Share {
  V result, share, upstream;

  // `floor` is what was added to each class after the softmax.
  static TR_INLINE Share of(V result, V upstream, Real<V> floor) {
    if (kIsLog) {
      return {result, exp_of_non_positive(result), select(result != -kInfinity<V>, upstream, 0)};
    }
    return {result, result - floor, select(result != floor, upstream, 0)};
  }

  // The row's `mean` is the sum of these over that of the shares. A rounded result does not sum to
  // 1, and dividing by what it does sum to keeps the gradient of a class that has nearly all.
  TR_INLINE V pull() const { return kIsLog ? upstream : unless_masked(upstream, upstream * share); }

  // That of the scaled logit.
  TR_INLINE V gradient(V mean) const {
    if (kIsLog) return upstream - unless_masked(mean, mean * share);
    const V excess = upstream - mean;
    return unless_masked(excess, excess * share);
  }

  // The sum of these is the gradient of the scale's log. A scaled logit is the log of its share,
  // but for a constant, which the sum cancels.
  TR_INLINE V of_log_scale(V gradient) const {
    return unless_masked(gradient, gradient * (kIsLog ? result : log(share)));
  }
};

// A row that the loss leaves out has no pull, whatever its shares are.
TR_INLINE double mean_pull(double pull, double shares) { return pull != 0 ? pull / shares : 0; }

}  // namespace torchreparam::math
