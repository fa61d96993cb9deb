// The Laplace's ops. The twins are in torchreparam/_ops/formulas/laplace.py.
#pragma once

#include "math/families/location_scale.h"

namespace torchreparam::math {

struct Laplace {
  static constexpr char kName[] = "laplace";
  static constexpr Noise kNoise = Noise::kSignedUniform;
  static constexpr double kLogTwo = 0.69314718055994530942, kEntropy = kLogTwo + 1;

  // The noise's size is the mass of the two tails, so they keep all their digits.
  template <class V>
  static TR_INLINE V standard(V noise) {
    const V log_size = log_of_normal(abs(noise));
    return select(noise < 0, log_size, -log_size);
  }

  template <class V>
  static TR_INLINE V log_density(V z, V log_scale) {
    return Real<V>(-kLogTwo) - log_scale - abs(z);
  }

  // At the kink it is 0, as in torch.
  template <class V>
  static TR_INLINE V descent(V z) {
    return select(z < 0, splat<V>(-1), select(z > 0, splat<V>(1), z));
  }
};

// KL(p || q), from (p_loc, p_scale, q_loc, q_scale). Let r = p_scale / q_scale, and let a and b be
// the distance of the locs in units of p_scale and of q_scale. Then it is the sum of two terms that
// are never negative, r - 1 - log r and b (1 - (1 - exp(-a)) / a). Each has a series near its 0.
struct LaplaceKl {
  static constexpr Signature kSignature = Signature{"laplace", "kl", 4, 1}.summing(0);

  template <class V>
  static TR_INLINE V of_locs(V a, V b, V decay) {
    const V share = select(a < 0.34f, a * exp_remainder(-a), 1 - (1 - decay) / a);
    return unless_masked(share, b * share);
  }

  struct Forward {
    static constexpr Source kSources[] = {argument(0), log_scale_of(1), divisor_of(1),
                                          argument(2), log_scale_of(3), divisor_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V p_loc, V p_log, Divisor<V> p_scale, V q_loc, V q_log,
                                Divisor<V> q_scale) {
      const V a = abs(p_scale.standardize(p_loc, q_loc)), log_r = p_log - q_log;
      const V b = abs(q_scale.standardize(p_loc, q_loc));
      const V apart = exp(log_r) - 1 - at_most(log_r, 1000);  // past the cap it would be inf - inf
      const V of_scales = select(abs(log_r) < 0.34f, log_r * log_r * exp_remainder(log_r), apart);
      return results(of_scales + of_locs(a, b, exp_of_non_positive(-a)));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0),   argument(0), log_scale_of(1),
                                          divisor_of(1), argument(2), log_scale_of(3),
                                          divisor_of(3)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2),
                                          log_scale_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V p_loc, V p_log, Divisor<V> p_scale, V q_loc,
                                V q_log, Divisor<V> q_scale) {
      const V z = p_scale.standardize(p_loc, q_loc), log_r = p_log - q_log;
      const V a = at_most(abs(z), 0x1p100f), decay = exp_of_non_positive(-a);
      const V b = abs(q_scale.standardize(p_loc, q_loc));
      const V grad_loc = q_scale.divide(grad * Laplace::descent(z) * -less_one(-a, decay));
      // The slope in log p_scale is r (1 + a) exp(-a) - 1, which is exp(x) - 1.
      const V x = log_r + select(a < 1, a * a * log1p_remainder(a), log_of_normal(1 + a) - a);
      const V q_slope = less_one(log_r, exp(log_r)) + of_locs(a, b, decay);
      return results(grad_loc, grad * less_one(x, exp(x)), -grad_loc, -grad * q_slope);
    }
  };
};

using LaplaceOps = LocationScale<Laplace>::With<LaplaceKl>;

}  // namespace torchreparam::math
