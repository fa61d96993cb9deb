// The Beta's ops. A draw is one Gamma draw's share of the sum of two, so its latents are their
// relative logs. Each side of the value, x or 1 - x, has a relative log u of its own, beside its
// mean. The log-prob is then the sum of the two sides' as Gammas (see gamma.h), plus a constant.
// The twins are in torchreparam/_ops/formulas/beta.py.
#pragma once

#include "math/families/gamma.h"

namespace torchreparam::math {

// Each concentration's share of their sum, also where that is out of range.
template <class V>
struct Means {
  V first, second;

  TR_INLINE Means(V a, V log_a, V b, V log_b) : first(a / (a + b)), second(b / (a + b)) {
    const auto is_unusual = (a + b < 0x1p-100f) | (a + b == kInfinity<V>);
    if (!TR_RARELY(is_unusual)) return;
    first = select(is_unusual, 1 / (1 + exp(log_b - log_a)), first);
    second = select(is_unusual, 1 / (1 + exp(log_a - log_b)), second);
  }
};

template <class V>
struct BetaShape {
  Means<V> mean;
  Concentration<V> first, second, total;

  TR_INLINE BetaShape(V a, V log_a, V b, V log_b)
      : mean(a, log_a, b, log_b),
        first{a, log_a},
        second{b, log_b},
        total{a + b, larger(log_a, log_b) - log_of_normal(larger(mean.first, mean.second))} {}

  // log(total^3 / (first second)) / 2, which for large ones is minus the log of the deviation.
  TR_INLINE V log_height() const {
    return ((total.log - first.log) + (total.log - second.log) + total.log) * 0.5f;
  }

  // `excess` is total x - first.
  TR_INLINE V log_density(V u, V v, V excess) const {
    const V rests = total.rest() - first.rest() - second.rest() - Real<V>(kLogRootTwoPi);
    return rests + log_height() - (first.cost(u, excess) + second.cost(v, -excess));
  }

  // What the log-prob's slope in the log of each concentration has beside its term in u or v.
  TR_INLINE Results<V, 2> offsets() const {
    const V slope = total.stirling().slope();
    return results(fma(mean.first, slope, mean.second * 0.5f) - first.stirling().slope(),
                   fma(mean.second, slope, mean.first * 0.5f) - second.stirling().slope());
  }
};

// A draw, from the difference of its latents. Each side is at least the smallest normal number.
template <class V>
struct BetaDraw {
  V difference, odds, sum, x, y, value;

  TR_INLINE BetaDraw(Options options, Means<V> mean, V difference)
      : difference(difference), odds(exp_of_non_positive(-abs(difference))) {
    const V first = mean.first * select(difference < 0, odds, 1);
    const V second = mean.second * select(difference < 0, splat<V>(1), odds);
    sum = first + second;
    x = at_least(first / sum, options.tiny<V>());
    y = at_least(second / sum, options.tiny<V>());
    value = at_most(x, options.below_one<V>());
  }

  // The gradient of the logit of the value, to each of Beta::kTargets.
  static TR_INLINE auto spread(V to_logit) {
    return results(to_logit, -to_logit, to_logit, -to_logit);
  }
};

struct Beta {
  static constexpr char kName[] = "beta";
  static constexpr int kArguments = 4;
  static constexpr Source kSources[] = {scale_of(0),     log_scale_of(0), scale_of(1),
                                        log_scale_of(1), argument(2),     argument(3)};
  static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), argument(2), argument(3)};

  template <class V>
  struct At : BetaDraw<V> {
    using BetaDraw<V>::difference, BetaDraw<V>::odds, BetaDraw<V>::sum, BetaDraw<V>::x,
        BetaDraw<V>::y, BetaDraw<V>::spread;
    BetaShape<V> shape;
    V u, v, excess;

    TR_INLINE At(Options options, V a, V log_a, V b, V log_b, V first, V second)
        : BetaDraw<V>(options, {a, log_a, b, log_b}, first - second), shape(a, log_a, b, log_b) {
      const auto is_low = difference < 0;
      const V gap = -less_one(-abs(difference), odds);
      const V shrunk = select(is_low, shape.mean.first, shape.mean.second) * gap;
      const V log_sum = log_of_quotient(sum, -shrunk, log(sum));
      u = at_most(difference, 0) - log_sum;
      v = at_most(-difference, 0) - log_sum;
      excess = select(is_low, -b, a) * shrunk / sum;
    }

    // The log-prob's slope in the logit of the value.
    TR_INLINE V pull() const { return x - y - excess; }

    TR_INLINE V log_prob() const { return shape.log_density(u, v, excess); }
    TR_INLINE V to_value() const { return pull() / (x * y); }
    TR_INLINE auto of_value() const { return spread(x * y); }
    TR_INLINE auto path() const { return spread(pull()); }

    TR_INLINE auto score() const {
      const auto offsets = shape.offsets();
      return results(fma(shape.first.a, u, offsets.value[0]),
                     fma(shape.second.a, v, offsets.value[1]), V{}, V{});
    }

    TR_INLINE auto total() const {
      const auto offsets = shape.offsets();
      return results(offsets.value[0] + (x - y) - shape.first.deviance(u, excess),
                     offsets.value[1] - (x - y) - shape.second.deviance(v, -excess), pull(),
                     -pull());
    }

    TR_INLINE auto passes(Options options) const { return passes_through_draw(options, x * y); }
    TR_INLINE auto cancels(Options options) const {
      return cancels_well(options, 1 / sqrt(shape.first.a * shape.mean.second));
    }
  };
};

// (concentration1, concentration0, two latents) -> sample
struct BetaRsample {
  static constexpr Signature kSignature = Signature{"beta", "rsample", 4, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0),     log_scale_of(0), scale_of(1),
                                          log_scale_of(1), argument(2),     argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V a, V log_a, V b, V log_b, V first, V second) {
      return results(BetaDraw<V>(options, {a, log_a, b, log_b}, first - second).value);
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(0),     log_scale_of(0),
                                          scale_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V a, V log_a, V b, V log_b, V first,
                                V second) {
      const BetaDraw<V> draw(options, {a, log_a, b, log_b}, first - second);
      return draw.spread(grad * (draw.x * draw.y));
    }
  };
};

// (value, concentration1, concentration0) -> log_prob
struct BetaLogProb {
  static constexpr Signature kSignature = Signature{"beta", "log_prob", 3, 1}.summing(0);

  template <class V>
  struct Sides {
    BetaShape<V> shape;
    V excess, u, v;

    TR_INLINE Sides(V x, V a, V log_a, V b, V log_b)
        : shape(a, log_a, b, log_b),
          excess(fma(b, x, -a * (1 - x))),
          u(log_of_quotient(x / shape.mean.first, excess / a, log(x) + (shape.total.log - log_a))),
          v(log_of_quotient((1 - x) / shape.mean.second, -excess / b,
                            log(1 - x) + (shape.total.log - log_b))) {}
  };

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1), scale_of(2),
                                          log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V x, V a, V log_a, V b, V log_b) {
      const Sides<V> of(x, a, log_a, b, log_b);
      return results(of.shape.log_density(of.u, of.v, of.excess));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),     argument(0), scale_of(1),
                                          log_scale_of(1), scale_of(2), log_scale_of(2)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V x, V a, V log_a, V b, V log_b) {
      const Sides<V> of(x, a, log_a, b, log_b);
      const auto offsets = of.shape.offsets();
      const V to_value =
          unless_masked(a - 1, (a - 1) / x) - unless_masked(b - 1, (b - 1) / (1 - x));
      return results(grad * to_value, grad * fma(a, of.u, offsets.value[0]),
                     grad * fma(b, of.v, offsets.value[1]));
    }
  };
};

// (concentration1, concentration0) -> entropy. It is that of the two Gammas, less that of their
// sum, less the mean log of the sum.
struct BetaEntropy {
  static constexpr Signature kSignature = Signature{"beta", "entropy", 2, 1}.summing(0);

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0), log_scale_of(0), scale_of(1),
                                          log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V a, V log_a, V b, V log_b) {
      const BetaShape<V> shape(a, log_a, b, log_b);
      const auto& [mean, first, second, total] = shape;
      const V of_sum = total.entropy_rest() + (total.stirling().slope() - 0.5f) / total.a;
      const V rests = first.entropy_rest() + second.entropy_rest() - of_sum;
      return results(rests + (Real<V>(kLogRootTwoPi + 0.5) - shape.log_height()));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(0), log_scale_of(0), scale_of(1),
                                          log_scale_of(1)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V a, V log_a, V b, V log_b) {
      const auto [mean, first, second, total] = BetaShape<V>(a, log_a, b, log_b);
      const V of_sum = total.entropy_slope() + (total.stirling().bend() + 0.5f) / total.a + 1.5f;
      return results(grad * fma(-mean.first, of_sum, first.entropy_slope() + 0.5f),
                     grad * fma(-mean.second, of_sum, second.entropy_slope() + 0.5f));
    }
  };
};

// KL(p || q), from each one's concentrations. The sum of two Gammas is independent of their shares,
// so it is the two KLs less that of the sums. With rates that give each sum a mean of 1, no large
// terms cancel.
struct BetaKl {
  static constexpr Signature kSignature = Signature{"beta", "kl", 4, 1}.summing(0);

  template <class V>
  struct Terms {
    BetaShape<V> p, q;
    ShapeKl<V> first, second, total;
    V u, v, excess;  // as those of q's log-prob at p's mean

    TR_INLINE Terms(V a, V log_a, V b, V log_b, V c, V log_c, V d, V log_d)
        : p(a, log_a, b, log_b),
          q(c, log_c, d, log_d),
          first(p.first, q.first, c - a),
          second(p.second, q.second, d - b),
          total(p.total, q.total, (c - a) + (d - b)),
          u(total.quotient.log - first.quotient.log),
          v(total.quotient.log - second.quotient.log) {
      // The two sides' excesses sum to 0, and the smaller concentration's has the smaller error.
      const V own = select(c < d, u, v);
      excess = select(c < d, c, -d) * less_one(own, exp(own));
    }

    TR_INLINE V of_first() const { return q.first.deviance(u, excess); }
    TR_INLINE V of_second() const { return q.second.deviance(v, -excess); }
  };

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0),     log_scale_of(0), scale_of(1),
                                          log_scale_of(1), scale_of(2),     log_scale_of(2),
                                          scale_of(3),     log_scale_of(3)};
    template <class V, class... Rest>
    static TR_INLINE auto apply(Options, V first, Rest... rest) {
      const Terms<V> of(first, rest...);
      const V of_shapes = of.first.value() + of.second.value() - of.total.value();
      return results(of.of_first() + of.of_second() + of_shapes);
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),     scale_of(0),     log_scale_of(0),
                                          scale_of(1),     log_scale_of(1), scale_of(2),
                                          log_scale_of(2), scale_of(3),     log_scale_of(3)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), log_scale_of(2),
                                          log_scale_of(3)};
    template <class V, class... Rest>
    static TR_INLINE auto apply(Options, V grad, Rest... rest) {
      const Terms<V> of(rest...);
      const V to_p = -of.total.to_p(), to_q = -of.total.to_q();
      return results(
          grad * (fma(of.p.mean.first, to_p, of.first.to_p()) + of.excess),
          grad * (fma(of.p.mean.second, to_p, of.second.to_p()) - of.excess),
          grad * (fma(of.q.mean.first, to_q, of.first.to_q()) + (of.of_first() - of.excess)),
          grad * (fma(of.q.mean.second, to_q, of.second.to_q()) + (of.of_second() + of.excess)));
    }
  };
};

using BetaOps = FromLatents<Beta>::With<FromLatents<Beta>::OwnLogProb, BetaRsample, BetaLogProb,
                                        BetaEntropy, BetaKl>;

}  // namespace torchreparam::math
