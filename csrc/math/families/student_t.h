// The ops of Student's t. Its latents are t, the relative log of a Gamma draw of concentration
// df / 2, and a Normal draw. The value is loc + scale z, where z is the Normal draw over exp(t /
// 2). The twins are in torchreparam/_ops/formulas/student_t.py.
#pragma once

#include "math/families/gamma.h"

namespace torchreparam::math {

// Half of df, and that plus 1/2. From the cap on it is a Normal, to the last digit.
template <class V>
struct Freedom {
  Concentration<V> half, next;
  V log_step;  // log(next / half)

  TR_INLINE Freedom(V df, V log_df) {
    df = at_most(df, 0x1p100f);
    half = {df * 0.5f, at_most(log_df, 100 * kLog2) - Real<V>(kLog2)};
    next = {half.a + 0.5f, V{}};  // Stirling's rest reads only the log of a tiny one
    log_step = log_of_quotient(1 + 1 / df, 1 / df, -log_df);
  }

  // lgamma(next) - lgamma(half) - log(half) / 2, which goes to 0, and its slope in log(df).
  TR_INLINE V normalizer() const {
    return next.rest() - half.rest() + fma(half.a, log_step, -0.5f);
  }

  TR_INLINE V normalizer_slope() const {
    const V of_next = half.a / next.a * (next.stirling().slope() - 0.5f);
    return fma(half.a, log_step, of_next) - half.stirling().slope();
  }
};

// The density at z, which may have overflowed while its log has not.
template <class V>
struct Standardized {
  Freedom<V> freedom;
  V z, share, log_sum;  // z^2 / (df + z^2), and log(1 + z^2 / df)

  // `log_size()` gives log |z|.
  template <class LogSize>
  TR_INLINE Standardized(V df, V log_df, V z, LogSize log_size) : freedom(df, log_df), z(z) {
    const V ratio = z * (z / (freedom.half.a * 2));
    share = ratio / (1 + ratio);
    log_sum = log_near_one(1 + ratio, ratio);
    const auto is_far = !(ratio < 0x1p60f);
    if (!TR_RARELY(is_far)) return;
    const V log_ratio = log_size() * 2 - log_df;
    share = select(is_far, select(log_ratio == log_ratio, splat<V>(1), log_ratio), share);
    log_sum = select(is_far, log_ratio, log_sum);
  }

  TR_INLINE V log_density(V log_scale) const {
    const V constant = freedom.normalizer() - (log_scale + Real<V>(kLogRootTwoPi));
    return fma(-freedom.next.a, log_sum, constant);
  }

  // Minus the slope of the log-density in z, and in log |z|.
  TR_INLINE V descent() const {
    const V df = freedom.half.a * 2;
    return select(share < 0.5f, z * ((df + 1) / fma(z, z, df)), log_descent() / z);
  }

  TR_INLINE V log_descent() const { return freedom.next.a * 2 * share; }

  // Its slope in log(df).
  TR_INLINE V to_df() const {
    return freedom.normalizer_slope() + fma(freedom.next.a, share, -freedom.half.a * log_sum);
  }
};

template <class V>
struct LogSizeOfDraw {
  V t, normal;
  TR_INLINE V operator()() const { return fma(t, -0.5f, log(abs(normal))); }
};

template <class V>
struct LogSizeOfValue {
  V value, loc, log_scale;
  TR_INLINE V operator()() const {
    return log(abs(value * 0.5f - loc * 0.5f)) + (Real<V>(kLog2) - log_scale);
  }
};

struct StudentT {
  static constexpr char kName[] = "student_t";
  static constexpr int kArguments = 5;
  static constexpr Source kSources[] = {scale_of(0),   log_scale_of(0), argument(1), scale_of(2),
                                        divisor_of(2), log_scale_of(2), argument(3), argument(4)};
  static constexpr Source kTargets[] = {log_scale_of(0), argument(1), log_scale_of(2), argument(3),
                                        argument(4)};

  template <class V>
  struct At {
    V scale, log_scale, stretch;
    Divisor<V> divisor;
    Standardized<V> of;
    V value;

    TR_INLINE At(Options, V df, V log_df, V loc, V scale, Divisor<V> divisor, V log_scale, V t,
                 V normal)
        : scale(scale),
          log_scale(log_scale),
          stretch(exp(t * -0.5f)),
          divisor(divisor),
          of(df, log_df, normal * stretch, LogSizeOfDraw<V>{t, normal}),
          value(fma(scale, of.z, loc)) {}

    TR_INLINE V log_prob() const { return of.log_density(log_scale); }
    TR_INLINE V to_value() const { return -divisor.divide(of.descent()); }
    TR_INLINE V to_normal() const { return -masked_product(of.descent(), stretch); }

    TR_INLINE auto of_value() const {
      return results(V{}, splat<V>(1), scale * of.z, scale * of.z * -0.5f, scale * stretch);
    }

    TR_INLINE auto total() const {
      return results(of.to_df(), V{}, splat<V>(-1), of.log_descent() * 0.5f, to_normal());
    }

    TR_INLINE auto path() const {
      return results(V{}, to_value(), -of.log_descent(), of.log_descent() * 0.5f, to_normal());
    }

    TR_INLINE auto score() const {
      return results(of.to_df(), -to_value(), of.log_descent() - 1, V{}, V{});
    }

    TR_INLINE auto passes(Options options) const {
      return passes_through_draw(options, scale) &
             passes_through_draw(options, scale * at_least(abs(of.z), 1));
    }
  };
};

// (df, loc, scale, t, normal) -> sample
struct StudentTRsample {
  static constexpr Signature kSignature = Signature{"student_t", "rsample", 5, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(1), scale_of(2), argument(3), argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, V t, V normal) {
      return results(fma(scale, normal * exp(t * -0.5f), loc));
    }
  };

  // df is among the targets so that it may have a form.
  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(2), argument(3), argument(4)};
    static constexpr Source kTargets[] = {scale_of(0), argument(1), scale_of(2), argument(3),
                                          argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V scale, V t, V normal) {
      const V stretched = grad * exp(t * -0.5f), to_scale = stretched * normal;
      return results(V{}, grad, to_scale, to_scale * scale * -0.5f, stretched * scale);
    }
  };
};

// (value, df, loc, scale) -> log_prob
struct StudentTLogProb {
  static constexpr Signature kSignature = Signature{"student_t", "log_prob", 4, 1}.summing(0);

  template <class V>
  static TR_INLINE auto standardized(V value, V df, V log_df, V loc, Divisor<V> scale,
                                     V log_scale) {
    return Standardized<V>(df, log_df, scale.standardize(value, loc),
                           LogSizeOfValue<V>{value, loc, log_scale});
  }

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), scale_of(1),   log_scale_of(1),
                                          argument(2), divisor_of(3), log_scale_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V df, V log_df, V loc, Divisor<V> scale,
                                V log_scale) {
      return results(standardized(value, df, log_df, loc, scale, log_scale).log_density(log_scale));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),     argument(0), scale_of(1),
                                          log_scale_of(1), argument(2), divisor_of(3),
                                          log_scale_of(3)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2),
                                          log_scale_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V df, V log_df, V loc, Divisor<V> scale,
                                V log_scale) {
      const Standardized<V> of = standardized(value, df, log_df, loc, scale, log_scale);
      const V far = of.log_descent() / (value - loc);  // in range where z is not
      const V to_loc = grad * select(abs(of.z) < kInfinity<V>, scale.divide(of.descent()), far);
      return results(-to_loc, grad * of.to_df(), to_loc, grad * (of.log_descent() - 1));
    }
  };
};

// (df, scale) -> entropy
struct StudentTEntropy {
  static constexpr Signature kSignature = Signature{"student_t", "entropy", 2, 1}.summing(0);

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {scale_of(0), log_scale_of(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V df, V log_df, V log_scale) {
      const auto [half, next, log_step] = Freedom<V>(df, log_df);
      const V slope = half.stirling().slope();
      const V rests = (half.rest() - slope) - (next.rest() - next.stirling().slope());
      const V tails = fma(log_step + (0.5f - slope) / half.a, 0.5f, rests);
      return results(log_scale + Real<V>(kLogRootTwoPi + 0.5) + tails);
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), scale_of(0), log_scale_of(0)};
    static constexpr Source kTargets[] = {log_scale_of(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V df, V log_df) {
      const auto [half, next, log_step] = Freedom<V>(df, log_df);
      const V bend = half.stirling().bend();
      const V of_next = fma(half.a, next.stirling().bend(), -0.25f) / next.a;
      return results(grad * (of_next - bend - (bend + 0.5f) / (half.a * 2)), grad);
    }
  };
};

using StudentTOps = FromLatents<StudentT>::With<Follow<StudentT, true>, StudentTRsample,
                                                StudentTLogProb, StudentTEntropy>;

}  // namespace torchreparam::math
