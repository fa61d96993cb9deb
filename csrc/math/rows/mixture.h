// The log-prob of a mixture, with one row of components in each lane. The twin is in
// torchreparam/_ops/rows/mixture.py.
#pragma once

#include "math/formula.h"

namespace torchreparam::math {

// With kKeepsWeights the entries are overwritten by their exponentials, which backward then reads.
template <class V, bool kKeepsWeights>
class Mixture {
 public:
  using Entries = std::conditional_t<kKeepsWeights, V*, const V*>;

  TR_INLINE Mixture(Entries log_probs, Entries logits, int count)
      : log_probs_(log_probs), logits_(logits) {
    for (int k = 0; k < count; ++k) top_logit_ = larger(logits[k], top_logit_);
    for (int k = 0; k < count; ++k) top_joint_ = larger(joint(k), top_joint_);
    for (int k = 0; k < count; ++k) {
      const V prior = weigh_prior(k), posterior = weigh_posterior(k);
      prior_total_ += prior, total_ += posterior;
      if constexpr (kKeepsWeights) logits[k] = prior, log_probs[k] = posterior;
    }
  }

  TR_INLINE V log_prob() const { return log(total_ / prior_total_) + top_joint_; }

  // Calls put(k, the gradient of the log-prob, that of the logit) for each component.
  template <class Put>
  TR_INLINE void differentiate(V grad, int count, Put put) const {
    const V of_posterior = grad / total_, of_prior = grad / prior_total_;
    for (int k = 0; k < count; ++k) {
      const V share = (kKeepsWeights ? log_probs_[k] : weigh_posterior(k)) * of_posterior;
      const V prior = kKeepsWeights ? logits_[k] : weigh_prior(k);
      put(k, unless_masked(grad, share), unless_masked(grad, fma(-prior, of_prior, share)));
    }
  }

 private:
  // A component with no weight does not count, even if its log-prob is NaN or +inf.
  TR_INLINE V joint(int k) const {
    return select(logits_[k] == -kInfinity<V>, logits_[k],
                  log_probs_[k] + (logits_[k] - top_logit_));
  }

  TR_INLINE V weigh_prior(int k) const { return exp_of_non_positive(logits_[k] - top_logit_); }

  // The reference is finite, so that an infinite log-prob is the mixture's, and not NaN.
  TR_INLINE V weigh_posterior(int k) const {
    const V reference = select(abs(top_joint_) < kInfinity<V>, top_joint_, 0);
    return exp_of_non_positive(at_most(joint(k) - reference, 0));
  }

  Entries log_probs_, logits_;
  V top_logit_ = splat<V>(-kInfinity<V>), top_joint_ = top_logit_, prior_total_{}, total_{};
};

}  // namespace torchreparam::math
