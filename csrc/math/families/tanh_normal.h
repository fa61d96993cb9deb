// The ops of value = low + (high - low) (tanh(u) + 1) / 2, with u Normal. The arguments of a draw
// are (loc, scale, low, high). The twins are in torchreparam/_ops/formulas/tanh_normal.py.
#pragma once

#include "math/families/normal.h"

namespace torchreparam::math {

// log(d value / d u), with odds = exp(-2 |u|). It is finite however far out u is.
template <class V>
TR_INLINE V log_squash_slope(V u, V odds, V width) {
  const V far_share = moderate_quotient(splat<V>(1), odds + 1);
  return fma(abs(u), -2, log(width * far_share * far_share) + Real<V>(0.69314718055994530942));
}

// Where u lands between the bounds.
template <class V>
struct Squash {
  V u, low, high, odds;
  V near_share, far_share;  // of the width, to the nearer bound and to the other

  TR_INLINE Squash(V u, V low, V high)
      : u(u), low(low), high(high), odds(exp_of_non_positive(abs(u) * -2)) {
    far_share = moderate_quotient(splat<V>(1), odds + 1);
    near_share = odds * far_share;
  }

  TR_INLINE V width() const { return high - low; }
  TR_INLINE V share_below() const { return select(u < 0, near_share, far_share); }
  TR_INLINE V share_above() const { return select(u < 0, far_share, near_share); }
  TR_INLINE V slope() const { return width() * near_share * far_share * 2; }

  // Within 4.5 ulp.
  TR_INLINE V tanh() const {
    const V negative = less_one(abs(u) * -2, odds) * far_share;
    return select(u < 0, negative, -negative);
  }

  // Measured from the middle or from a bound, whichever is nearer, so that it keeps its digits
  // where either is 0, and never leaves the bounds.
  TR_INLINE V value() const {
    const V from_bound =
        select(u < 0, fma(width(), near_share, low), fma(-width(), near_share, high));
    return select(abs(u) < 0.5f, fma(width(), tanh(), low + high) * 0.5f, from_bound);
  }

  // To loc, scale, the scale's log and the bounds, from the gradients of the value and its
  // log-prob.
  TR_INLINE auto pathwise(Options options, V grad_value, V grad_log_prob, V noise) const {
    const V grad_loc = fma(grad_value, slope(), grad_log_prob * 2 * tanh());
    const V of_width =
        options.is_used(1) ? unless_masked(grad_log_prob, grad_log_prob / width()) : V{};
    return results(grad_loc, grad_loc * noise, -grad_log_prob,
                   grad_value * share_above() + of_width, grad_value * share_below() - of_width);
  }

  // The log-prob's gradient to the value, and whether the value can carry it.
  TR_INLINE V to_value(V grad_log_prob, V noise, V scale) const {
    return grad_log_prob * fma(tanh(), 2, -noise / scale) / slope();
  }

  TR_INLINE auto passes(Options options, V scale) const {
    return passes_through_draw(options, slope() * at_most(scale, 1));
  }
};

// The log-prob's gradient to loc, the scale's log and the bounds, with the value held still. The
// value lies `below` above low and `above` below high.
template <class V>
TR_INLINE auto squashed_score(V grad, V z, Divisor<V> scale, V below, V above, V width) {
  const V pull = grad * z, grad_loc = scale.divide(pull), of_width = grad / width;
  return results(grad_loc, fma(pull, z, -grad), fma(grad_loc, 0.5f, grad) / below - of_width,
                 fma(grad_loc, 0.5f, -grad) / above + of_width);
}

template <class V>
TR_INLINE auto squashed_score(V grad, V noise, Divisor<V> scale, const Squash<V>& at) {
  // Floored, so that a gradient of 0 stays 0 where the value has met a bound.
  const V below = at_least(at.width() * at.share_below(), kSmallestNormal<V>);
  const V above = at_least(at.width() * at.share_above(), kSmallestNormal<V>);
  return squashed_score(grad, noise, scale, below, above, at.width());
}

struct TanhNormalRsample {
  static constexpr Signature kSignature = Signature{"tanh_normal", "rsample", 4, 1};

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), argument(2), argument(3),
                                          kNormalNoise};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, V low, V high, V noise) {
      return results(Squash<V>(fma(scale, noise, loc), low, high).value());
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(1),
                                          argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V loc, V scale, V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      const V grad_loc = grad * at.slope();
      return results(grad_loc, grad_loc * noise, grad * at.share_above(), grad * at.share_below());
    }
  };
};

struct TanhNormalRsampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"tanh_normal", "rsample_and_log_prob", 4, 2}.summing(1);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1),
                                          argument(2), argument(3), kNormalNoise};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, V log_scale, V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      return results(at.value(), Normal::log_density(noise, log_scale) -
                                     log_squash_slope(at.u, at.odds, at.width()));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), gradient(1), argument(0), scale_of(1),
                                          argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, V loc, V scale,
                                V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      return at.pathwise(options, grad_value, grad_log_prob, noise);
    }
  };
};

struct TanhNormalSampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"tanh_normal", "sample_and_log_prob", 4, 2}.summing(1).with_constant(0);

  using Forward = TanhNormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(1), argument(0), scale_of(1), divisor_of(1),
                                          argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V loc, V scale, Divisor<V> divisor, V low, V high,
                                V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      return squashed_score(grad, noise, divisor, at);
    }
  };
};

// As LocationScale::PathOnly. What can't come by way of the value is the whole gradient less the
// score.
struct TanhNormalPathOnly {
  static constexpr Signature kSignature =
      Signature{"tanh_normal", "path_only", 4, 2}.summing(1).followed_by("through_draw");

  using Forward = TanhNormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(0),   gradient(1), argument(0), scale_of(1),
                                          divisor_of(1), argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, V loc, V scale,
                                Divisor<V> divisor, V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      const V grad = select(at.passes(options, scale), V{}, grad_log_prob);
      auto found = at.pathwise(options, grad_value, grad, noise);
      if (!TR_RARELY(grad != 0)) return found;
      const auto score = squashed_score(grad, noise, divisor, at);
      TR_UNROLL
      for (int i = 0; i < 4; ++i) found.value[i + (i > 0)] -= unless_masked(grad, score.value[i]);
      return found;
    }
  };
};

// (loc, scale, low, high, value) -> 0, with the log-prob's gradient to the value alone.
struct TanhNormalThroughDraw {
  static constexpr Signature kSignature =
      Signature{"tanh_normal", "through_draw", 5, 1}.summing(0).taking_draw(4);

  using Forward = Zero;

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(1),
                                          argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      const V grad_value = select(at.passes(options, scale), at.to_value(grad, noise, scale), 0);
      return results(grad_value);
    }
  };
};

// (loc, scale, low, high, value) -> (the value again, log_prob), for a value that this noise drew.
// As for any other value, the parameters get the score and the value gets its own gradient. Those
// two have terms in 1 / scale that cancel, so below a scale of 2^-9 the parameters get the total.
struct TanhNormalOwnLogProb {
  static constexpr Signature kSignature =
      Signature{"tanh_normal", "own_log_prob", 5, 2}.summing(1).with_constant(0).taking_draw(4);

  using Forward = TanhNormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(1), argument(0), scale_of(1),
                                          argument(2), argument(3), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1),
                                          argument(2), argument(3), argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, V low, V high, V noise) {
      const Squash<V> at(fma(scale, noise, loc), low, high);
      const auto passes = at.passes(options, scale) & cancels_well(options, scale);
      const auto total = at.pathwise(options, V{}, grad, noise);
      const auto score = squashed_score<V>(grad, noise, {scale}, at);
      const V *all = total.value, *own = score.value;
      return results(select(passes, own[0], all[0]), select(passes, V{}, all[1]),
                     select(passes, own[1], all[2]), select(passes, own[2], all[3]),
                     select(passes, own[3], all[4]),
                     select(passes, at.to_value(grad, noise, scale), 0));
    }
  };
};

// The u of a value strictly between the bounds. Within 5 ulp where they are -1 and 1.
template <class V>
TR_INLINE V unsquash(V value, V low, V high) {
  const V y = fma(value, 2, -(low + high)) / (high - low);
  const V central = fma(y * y * y * 0.5f, atanh_remainder(y * y), y);
  return select(abs(y) < 0.17f, central, log_of_ratio(value - low, high - value) * 0.5f);
}

// (value, loc, scale, low, high) -> log_prob
struct TanhNormalLogProb {
  static constexpr Signature kSignature = Signature{"tanh_normal", "log_prob", 5, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0),     argument(1), divisor_of(2),
                                          log_scale_of(2), argument(3), argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V loc, Divisor<V> scale, V log_scale, V low,
                                V high) {
      const V u = unsquash(value, low, high), below = value - low, above = high - value;
      const V z = scale.divide(u - loc);
      const V odds = smaller(below, above) / larger(below, above);
      return results(Normal::log_density(z, log_scale) - log_squash_slope(u, odds, high - low));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0),   argument(0), argument(1),
                                          divisor_of(2), argument(3), argument(4)};
    static constexpr Source kTargets[] = {argument(0), argument(1), log_scale_of(2), argument(3),
                                          argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V loc, Divisor<V> scale, V low, V high) {
      const V z = scale.divide(unsquash(value, low, high) - loc);
      const auto score = squashed_score(grad, z, scale, value - low, high - value, high - low);
      const V* of = score.value;
      // To move the value is to move both bounds the other way.
      return results(-(of[2] + of[3]), of[0], of[1], of[2], of[3]);
    }
  };
};

using TanhNormalOps =
    List<TanhNormalRsample, TanhNormalRsampleAndLogProb, TanhNormalSampleAndLogProb,
         TanhNormalPathOnly, TanhNormalThroughDraw, TanhNormalOwnLogProb, TanhNormalLogProb>;

}  // namespace torchreparam::math
