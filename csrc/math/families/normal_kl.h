// KL(p || q) of two Normals, from (p_loc, p_scale, q_loc, q_scale). With r = p_scale / q_scale and
// z = (p_loc - q_loc) / q_scale, it is z^2 / 2 + (r^2 - 1) / 2 - log r. The last two terms cancel
// near r = 1, where a series takes over. The twins are in torchreparam/_ops/formulas/normal_kl.py.
#pragma once

#include "math/formula.h"

namespace torchreparam::math {

template <class V>
TR_INLINE V kl_of_distant_scales(V r, V log_r) {
  return fma(r * 0.5f, r, -0.5f) - at_most(log_r, 1000);  // past the cap it would be inf - inf
}

template <class V>
TR_INLINE auto kl_gradients(V grad, V p_loc, Divisor<V> p_scale, V q_loc, Divisor<V> q_scale,
                            V r_squared_less_1) {
  const V z = q_scale.standardize(p_loc, q_loc), pull = grad * z;
  const V stretch = grad * r_squared_less_1;
  const V grad_loc = q_scale.divide(pull);
  return results(grad_loc, p_scale.chain(stretch), -grad_loc,
                 -q_scale.chain(fma(pull, z, stretch)));
}

// Both are scales. Their difference is exact where they are close, as that of their logs is not.
struct NormalKlOfScales {
  static constexpr Signature kSignature = Signature{"normal_kl_of_scales", 4, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), argument(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V p_loc, V p_scale, V q_loc, V q_scale) {
      const V z = Divisor<V>{q_scale, false}.standardize(p_loc, q_loc);
      const V r = p_scale / q_scale, excess = (p_scale - q_scale) / q_scale;
      const V close = excess * excess * kl_quotient(excess);
      const V apart = kl_of_distant_scales(r, log_of_ratio(p_scale, q_scale));
      return results(fma(z * 0.5f, z, select(abs(excess) < 0.125f, close, apart)));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V p_loc, V p_scale, V q_loc, V q_scale) {
      const V excess = (p_scale - q_scale) / q_scale;
      return kl_gradients<V>(grad, p_loc, {p_scale, false}, q_loc, {q_scale, false},
                             excess * (excess + 2));
    }
  };
};

// At least one is a log_scale.
struct NormalKlOfLogs {
  static constexpr Signature kSignature = Signature{"normal_kl_of_logs", 4, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), log_scale_of(1), argument(2),
                                          log_scale_of(3), divisor_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V p_loc, V p_log, V q_loc, V q_log, V divisor) {
      const V z = Divisor<V>{divisor, options.is_log(3)}.standardize(p_loc, q_loc);
      const V log_r = p_log - q_log, r = exp(log_r);
      const V close = log_r * log_r * 2 * exp_remainder(log_r * 2);
      const V apart = kl_of_distant_scales(r, log_r);
      return results(fma(z * 0.5f, z, select(abs(log_r) < 0.17f, close, apart)));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0),     argument(0), argument(1),
                                          log_scale_of(1), argument(2), log_scale_of(3),
                                          divisor_of(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V p_loc, V p_spread, V p_log, V q_loc,
                                V q_log, V divisor) {
      const V twice_log_r = (p_log - q_log) * 2;
      return kl_gradients<V>(grad, p_loc, {p_spread, options.is_log(1)}, q_loc,
                             {divisor, options.is_log(3)}, less_one(twice_log_r, exp(twice_log_r)));
    }
  };
};

}  // namespace torchreparam::math
