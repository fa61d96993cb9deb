// A probability, which the kernels are given as it is or as its logit.
// torchreparam/_ops/engine/chance.py is the same in plain torch.
#pragma once

#include "math/special/elementary.h"

namespace torchreparam::math {

// The square root of the smallest normal number: 1 / p^2 is finite for any p above it.
template <class V>
inline constexpr Real<V> kRarest = Real<V>(kSingle<V> ? 0x1p-63 : 0x1p-511);

// Of the two outcomes, one is the rare one. Its probability keeps all its digits, which a
// probability near 1 would not.
template <class V>
struct Outcomes {
  bool from_logit;
  V lean;  // above 0 if the outcome 1 is the common one
  V rare, common, log_common;
  V gap;  // log(common / rare)
  Real<V> floor;

  // From a number that is positive towards the common outcome to one that is so towards 1.
  TR_INLINE V towards_one(V x) const { return select(lean > 0, x, -x); }

  // The share of the rare outcome in a value from 0 to 1.
  TR_INLINE V rare_part(V value) const { return select(lean > 0, 1 - value, value); }

  // For a product with this weight: an outcome that has none adds nothing, even if it is
  // impossible.
  TR_INLINE V gap_for(V weight) const {
    const auto is_impossible = gap == kInfinity<V>;
    return TR_RARELY(is_impossible) ? select(is_impossible & (weight == 0), V{}, gap) : gap;
  }

  TR_INLINE auto is_certain() const { return from_logit ? gap == kInfinity<V> : rare == 0; }

  // The derivative of the entropy in `rare`. Under the floor, log(rare) is a constant.
  TR_INLINE V entropy_slope() const {
    return from_logit ? gap_for(rare) : select(rare < floor, gap + 1, gap);
  }

  // These two give the gradient of the argument: from those of log(rare) and log(common), which sum
  // to 1, and from that of the probability of 1.
  TR_INLINE V from_logs(V of_rare, V of_common) const {
    if (from_logit) return towards_one(rare - of_rare);
    return towards_one(of_common / common - select(rare < floor, V{}, of_rare / rare));
  }

  TR_INLINE V from_probability(V gradient) const {
    return from_logit ? gradient * (rare * common) : gradient;
  }
};

template <class V>
struct Chance {
  V raw;
  bool is_logit;

  // The log of a given probability stops at that of `floor`. A logit has no floor.
  TR_INLINE Outcomes<V> outcomes(Real<V> floor = kRarest<V>) const {
    if (is_logit) {
      const V odds = exp_of_non_positive(-abs(raw)),
              common = moderate_quotient(splat<V>(1), 1 + odds);
      return {true, raw, odds * common, common, -log1p(odds), abs(raw), floor};
    }
    const V rare = at_least(smaller(raw, 1 - raw), 0), log_common = -log1p(rare / (1 - rare));
    const V gap = log_common - log_of_normal(at_least(rare, floor));
    return {false, raw - 0.5f, rare, 1 - rare, log_common, gap, floor};
  }
};

}  // namespace torchreparam::math
