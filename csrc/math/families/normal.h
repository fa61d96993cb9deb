// The Normal's ops. The twins are in torchreparam/_ops/formulas/normal.py.
#pragma once

#include "math/families/location_scale.h"
#include "math/special/normal.h"

namespace torchreparam::math {

struct Normal {
  static constexpr char kName[] = "normal";
  static constexpr Noise kNoise = Noise::kNormal;
  static constexpr double kEntropy = kLogRootTwoPi + 0.5;

  template <class V>
  static TR_INLINE V standard(V noise) {
    return noise;
  }

  template <class V>
  static TR_INLINE V log_density(V z, V log_scale) {
    return fma(z * -0.5f, z, Real<V>(-kLogRootTwoPi) - log_scale);
  }

  template <class V>
  static TR_INLINE V descent(V z) {
    return z;
  }
};

inline constexpr Source kNormalNoise = noise(Noise::kNormal);

// KL(p || q), from (p_loc, p_scale, q_loc, q_scale). With r = p_scale / q_scale and
// z = (p_loc - q_loc) / q_scale, it is z^2 / 2 + (r^2 - 1) / 2 - log r. The last two terms cancel
// near r = 1, where a series takes over.
template <class V>
TR_INLINE V kl_of_distant_scales(V r, V log_r) {
  return fma(r * 0.5f, r, -0.5f) - at_most(log_r, 1000);  // past the cap it would be inf - inf
}

// To each loc, and to the log of each scale.
template <class V>
TR_INLINE auto kl_gradients(V grad, V p_loc, V q_loc, Divisor<V> q_scale, V r_squared_less_1) {
  const V z = q_scale.standardize(p_loc, q_loc), pull = grad * z;
  const V stretch = grad * r_squared_less_1;
  const V grad_loc = q_scale.divide(pull);
  return results(grad_loc, stretch, -grad_loc, -fma(pull, z, stretch));
}

struct NormalKl {
  static constexpr Signature kSignature = Signature{"normal", "kl", 4, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), log_scale_of(1), argument(2),
                                          log_scale_of(3), divisor_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V p_loc, V p_log, V q_loc, V q_log, Divisor<V> q_scale) {
      const V z = q_scale.standardize(p_loc, q_loc);
      const V log_r = p_log - q_log, r = exp(log_r);
      const V close = log_r * log_r * 2 * exp_remainder(log_r * 2);
      const V apart = kl_of_distant_scales(r, log_r);
      return results(fma(z * 0.5f, z, select(abs(log_r) < 0.17f, close, apart)));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0),     log_scale_of(1),
                                          argument(2), log_scale_of(3), divisor_of(3)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2),
                                          log_scale_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V p_loc, V p_log, V q_loc, V q_log,
                                Divisor<V> q_scale) {
      const V twice_log_r = (p_log - q_log) * 2;
      return kl_gradients(grad, p_loc, q_loc, q_scale, less_one(twice_log_r, exp(twice_log_r)));
    }
  };
};

// The same from the scales themselves, whose difference is exact where they are close, as that of
// their logs is not.
struct NormalKlOfScales {
  static constexpr Signature kSignature = Signature{"normal", "kl_of_scales", 4, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), argument(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V p_loc, V p_scale, V q_loc, V q_scale) {
      const V z = Divisor<V>{q_scale}.standardize(p_loc, q_loc);
      const V r = p_scale / q_scale, excess = (p_scale - q_scale) / q_scale;
      const V close = excess * excess * kl_quotient(excess);
      const V apart = kl_of_distant_scales(r, log_of_ratio(p_scale, q_scale));
      return results(fma(z * 0.5f, z, select(abs(excess) < 0.125f, close, apart)));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), argument(2),
                                          argument(3)};
    static constexpr Source kTargets[] = {argument(0), argument(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V p_loc, V p_scale, V q_loc, V q_scale) {
      const V excess = (p_scale - q_scale) / q_scale;
      auto found = kl_gradients<V>(grad, p_loc, q_loc, {q_scale}, excess * (excess + 2));
      found.value[1] /= p_scale;
      found.value[3] /= q_scale;
      return found;
    }
  };
};

// (value, loc, scale) -> the CDF, or its log.
template <bool kIsLog>
struct NormalCdf {
  static constexpr Signature kSignature = Signature{"normal", kIsLog ? "log_cdf" : "cdf", 3, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), argument(1), divisor_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V loc, Divisor<V> scale) {
      const NormalTail<V> tail(scale.standardize(value, loc));
      return results(kIsLog ? tail.log_cdf() : tail.cdf());
    }
  };

  // An infinite value is common, as the bound of a bin, and gives no gradient.
  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), divisor_of(2)};
    static constexpr Source kTargets[] = {argument(0), argument(1), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V loc, Divisor<V> scale) {
      const V z = scale.standardize(value, loc);
      const NormalTail<V> tail(z);
      const V slope = kIsLog ? tail.slope_of_log_cdf() : tail.density();
      const V pull = select(abs(z) == kInfinity<V>, V{}, grad * slope);
      const V grad_value = unless_masked(pull, scale.divide(pull));
      return results(grad_value, -grad_value, masked_product(pull, -z));
    }
  };
};

// (probability, loc, scale) -> the quantile.
struct NormalIcdf {
  static constexpr Signature kSignature = Signature{"normal", "icdf", 3, 1};

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), argument(1), scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V p, V loc, V scale) {
      return results(fma(scale, normal_quantile(p), loc));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(2)};
    static constexpr Source kTargets[] = {argument(0), argument(1), scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V p, V scale) {
      const V z = normal_quantile(p);
      return results(grad * scale / NormalTail<V>(z).density(), grad, grad * z);
    }
  };
};

using NormalOps = LocationScale<Normal>::With<NormalKl, NormalKlOfScales, NormalCdf<false>,
                                              NormalCdf<true>, NormalIcdf>;

}  // namespace torchreparam::math
