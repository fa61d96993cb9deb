// The Gamma's ops. Its latent is a draw's relative log t, so the value is exp(t) a / rate. With
// D(t) = exp(t) - 1 - t, the log-prob has no terms that cancel:
//
//   log(rate) - a D(t) - t - (Stirling's rest of a) - log(2 pi a) / 2
//
// The twins are in torchreparam/_ops/formulas/gamma.py.
#pragma once

#include "math/families/latent.h"
#include "math/special/gamma_slope.h"

namespace torchreparam::math {

// A concentration, and what the densities need of it.
template <class V>
struct Concentration {
  V a, log;

  TR_INLINE Stirling<V> stirling() const { return Stirling<V>(a); }
  TR_INLINE V rest() const { return stirling().rest(log); }

  // a D(t), given the excess a (exp(t) - 1).
  TR_INLINE V deviance(V t, V excess) const {
    return select(abs(t) < 0.34f, a * t * t * exp_remainder(t), fma(-a, t, excess));
  }

  // a D(t) + t, also at a value of 0, where t is -inf. The cap is for a value of inf.
  TR_INLINE V cost(V t, V excess) const {
    const V far = excess - masked_product(a - 1, at_most(t, 4000));
    return select(abs(t) < 0.34f, fma(a * t * t, exp_remainder(t), t), far);
  }

  // The entropy of a Gamma of rate 1, less log(2 pi e a) / 2, and the slope of that in log(a).
  TR_INLINE V entropy_rest() const {
    const V slope = stirling().slope();
    return rest() - slope + (slope - 0.5f) / a;
  }

  TR_INLINE V entropy_slope() const {
    const V bend = stirling().bend();
    return (bend + 0.5f) / a - bend;
  }
};

// q / p of two positive numbers: its log and its excess over 1, each with all its digits.
template <class V>
struct Quotient {
  V log, excess;

  TR_INLINE Quotient(V q, V p, V difference, V log_q, V log_p)
      : log(log_of_quotient(q / p, difference / p, log_q - log_p)),
        excess(select(p >= kSmallestNormal<V>, difference / p, exp(log) - 1)) {}
};

// The KL from a Gamma of concentration p to one of q that has the same mean.
template <class V>
struct ShapeKl {
  Concentration<V> p, q;
  Quotient<V> quotient;

  TR_INLINE ShapeKl(Concentration<V> p, Concentration<V> q, V difference)
      : p(p), q(q), quotient(q.a, p.a, difference, q.log, p.log) {}

  TR_INLINE V value() const {
    const V of_rests = fma(-quotient.excess, p.stirling().slope(), q.rest() - p.rest());
    return fma(above_tangent(quotient.log, quotient.excess), 0.5f, of_rests);
  }

  // Its slopes in the log of each concentration.
  TR_INLINE V to_p() const { return -quotient.excess * (p.stirling().bend() + 0.5f); }

  TR_INLINE V to_q() const {
    const V slope = p.stirling().slope();
    return fma(quotient.excess, 0.5f - slope, q.stirling().slope() - slope);
  }
};

// A draw is never below the smallest normal number. It is its own slope even there, so that the
// gradient of its log is right. exp(t) comes as two factors, for it may underflow on its own.
template <class V>
TR_INLINE V gamma_value(Options options, V a, Divisor<V> rate, V root) {
  return at_least(rate.divide(a * root) * root, options.tiny<V>());
}

struct Gamma {
  static constexpr char kName[] = "gamma";
  static constexpr int kArguments = 3;
  static constexpr Source kSources[] = {scale_of(0), log_scale_of(0), divisor_of(1),
                                        log_scale_of(1), argument(2)};
  static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), argument(2)};

  template <class V>
  static TR_INLINE V log_density(Concentration<V> shape, V log_rate, V t, V excess) {
    const V normalizer = fma(shape.log, 0.5f, shape.rest()) + Real<V>(kLogRootTwoPi);
    return (log_rate - normalizer) - shape.cost(t, excess);
  }

  // The log-prob's slope in log(a), at a value that is held still.
  template <class V>
  static TR_INLINE V shape_score(V a, V t) {
    return fma(a, t, 0.5f - Stirling<V>(a).slope());
  }

  template <class V>
  struct At {
    Concentration<V> shape;
    V log_rate, t, root, value, excess;

    TR_INLINE At(Options options, V a, V log_a, Divisor<V> rate, V log_rate, V t)
        : shape{a, log_a},
          log_rate(log_rate),
          t(t),
          root(exp(t * 0.5f)),
          value(gamma_value(options, a, rate, root)),
          excess(a * less_one(t, root * root)) {}

    // The log-prob's slope in the log of the value.
    TR_INLINE V pull() const { return -1 - excess; }

    TR_INLINE V log_prob() const { return log_density(shape, log_rate, t, excess); }
    TR_INLINE V to_value() const { return pull() / value; }
    TR_INLINE auto of_value() const { return results(value, -value, value); }
    TR_INLINE auto path() const { return results(pull(), -pull(), pull()); }
    TR_INLINE auto score() const { return results(shape_score(shape.a, t), -excess, V{}); }

    TR_INLINE auto total() const {
      const V to_shape = -0.5f - shape.stirling().slope() - shape.deviance(t, excess);
      return results(to_shape, splat<V>(1), pull());
    }

    TR_INLINE auto passes(Options options) const { return passes_through_draw(options, value); }
    TR_INLINE auto cancels(Options options) const {
      return cancels_well(options, 1 / sqrt(shape.a));
    }
  };
};

// (parameter, t) -> t, with the gradient of a draw's relative log to the parameter. The draw's
// concentration is that, or half of it.
template <class Law, bool kHalves>
struct Follow {
  static constexpr Signature kSignature = Signature{Law::kName, "follow", 2, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V t) {
      return results(t);
    }
  };

  struct Backward : Serial {
    static constexpr Source kSources[] = {gradient(0), scale_of(0), log_scale_of(0), argument(1)};
    static constexpr Source kTargets[] = {log_scale_of(0), argument(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V a, V log_a, V t) {
      if (kHalves) a *= 0.5f, log_a -= Real<V>(kLog2);
      return results(grad * gamma_slope(a, log_a, t), grad);
    }
  };
};

using GammaFollow = Follow<Gamma, false>;

// (concentration, rate, t) -> sample
struct GammaRsample {
  static constexpr Signature kSignature = Signature{"gamma", "rsample", 3, 1};

  struct Forward {
    static constexpr Source kSources[] = {scale_of(0), divisor_of(1), argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V a, Divisor<V> rate, V t) {
      return results(gamma_value(options, a, rate, exp(t * 0.5f)));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(0), divisor_of(1), argument(2)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V a, Divisor<V> rate, V t) {
      const V to_log = grad * gamma_value(options, a, rate, exp(t * 0.5f));
      return results(to_log, -to_log, to_log);
    }
  };
};

// (concentration, rate, t) -> the sample's log
struct GammaLogRsample {
  static constexpr Signature kSignature = Signature{"gamma", "log_rsample", 3, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {log_scale_of(0), log_scale_of(1), argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V log_a, V log_rate, V t) {
      return results(log_a - log_rate + t);
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1), argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad) {
      return results(grad, -grad, grad);
    }
  };
};

// (value, concentration, rate) -> log_prob
struct GammaLogProb {
  static constexpr Signature kSignature = Signature{"gamma", "log_prob", 3, 1}.summing(0);

  template <class V>
  static TR_INLINE V relative_log(V value, V a, V log_a, V rate, V log_rate) {
    const V rough = log(value) + (log_rate - log_a);
    return log_of_quotient(value * rate / a, fma(value, rate, -a) / a, rough);
  }

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1), scale_of(2),
                                          log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V a, V log_a, V rate, V log_rate) {
      const V t = relative_log(value, a, log_a, rate, log_rate);
      return results(Gamma::log_density<V>({a, log_a}, log_rate, t, fma(value, rate, -a)));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),     argument(0), scale_of(1),
                                          log_scale_of(1), scale_of(2), log_scale_of(2)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V a, V log_a, V rate, V log_rate) {
      const V t = relative_log(value, a, log_a, rate, log_rate);
      return results(grad * (unless_masked(a - 1, (a - 1) / value) - rate),
                     grad * Gamma::shape_score(a, t), -grad * fma(value, rate, -a));
    }
  };
};

// (concentration, rate) -> entropy
struct GammaEntropy {
  static constexpr Signature kSignature = Signature{"gamma", "entropy", 2, 1}.summing(0);

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0), log_scale_of(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V a, V log_a, V log_rate) {
      const V as_normal = fma(log_a, 0.5f, kLogRootTwoPi + 0.5) - log_rate;
      return results(as_normal + Concentration<V>{a, log_a}.entropy_rest());
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(0)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V a) {
      return results(grad * (Concentration<V>{a, V{}}.entropy_slope() + 0.5f), -grad);
    }
  };
};

// KL(p || q), from each one's concentration and rate. It is that of their shapes, plus q's
// concentration times D(t), where t is the log of p's mean over q's.
struct GammaKl {
  static constexpr Signature kSignature = Signature{"gamma", "kl", 4, 1}.summing(0);

  template <class V>
  struct Terms {
    ShapeKl<V> shapes;
    V t, excess;

    TR_INLINE Terms(V a, V log_a, V r, V log_r, V b, V log_b, V s, V log_s)
        : shapes({a, log_a}, {b, log_b}, b - a),
          t(Quotient<V>(s, r, s - r, log_s, log_r).log - shapes.quotient.log),
          excess(b * less_one(t, exp(t))) {}
  };

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0),     log_scale_of(0), scale_of(1),
                                          log_scale_of(1), scale_of(2),     log_scale_of(2),
                                          scale_of(3),     log_scale_of(3)};
    template <class V, class... Rest>
    static TR_INLINE auto apply(Options, V first, Rest... rest) {
      const Terms<V> of(first, rest...);
      return results(of.shapes.q.deviance(of.t, of.excess) + of.shapes.value());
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
      return results(grad * (of.excess + of.shapes.to_p()), -grad * of.excess,
                     grad * fma(-of.shapes.q.a, of.t, of.shapes.to_q()), grad * of.excess);
    }
  };
};

using GammaOps = FromLatents<Gamma>::With<FromLatents<Gamma>::OwnLogProb, GammaFollow, GammaRsample,
                                          GammaLogRsample, GammaLogProb, GammaEntropy, GammaKl>;

}  // namespace torchreparam::math
