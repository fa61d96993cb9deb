// The ops of value = exp(u), with u Normal. They are as those of location_scale.h and tanh_normal.h
// of the same names. The twins are in torchreparam/_ops/formulas/log_normal.py.
#pragma once

#include "math/families/normal.h"

namespace torchreparam::math {

// A draw is never below the smallest normal number. It is its own slope even there, so that the
// gradient of its log is that of u.
template <class V>
struct Exponentiated {
  V u, value;

  TR_INLINE Exponentiated(Options options, V loc, V scale, V noise)
      : u(fma(scale, noise, loc)), value(at_least(exp(u), options.tiny<V>())) {}

  // The log-prob's gradient to the value, and whether the value can carry it.
  TR_INLINE V to_value(V grad_log_prob, V noise, V scale) const {
    return -grad_log_prob * (noise / scale + 1) / value;
  }

  TR_INLINE auto passes(Options options, V scale) const {
    return passes_through_draw(options, value * at_most(scale, 1)) &
           passes_through_draw(options, value);
  }
};

struct LogNormalRsample {
  static constexpr Signature kSignature = Signature{"log_normal", "rsample", 2, 1};

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), kNormalNoise};
    template <class V>
    static TR_INLINE auto apply(Options options, V loc, V scale, V noise) {
      return results(Exponentiated<V>(options, loc, scale, noise).value);
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(1), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, V noise) {
      const V grad_u = grad * Exponentiated<V>(options, loc, scale, noise).value;
      return results(grad_u, grad_u * noise);
    }
  };
};

struct LogNormalRsampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"log_normal", "rsample_and_log_prob", 2, 2}.summing(1);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1), kNormalNoise};
    template <class V>
    static TR_INLINE auto apply(Options options, V loc, V scale, V log_scale, V noise) {
      const Exponentiated<V> at(options, loc, scale, noise);
      return results(at.value, Normal::log_density(noise, log_scale) - at.u);
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), gradient(1), argument(0), scale_of(1),
                                          kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, V loc, V scale,
                                V noise) {
      const Exponentiated<V> at(options, loc, scale, noise);
      const V grad_u = fma(grad_value, unless_masked(grad_value, at.value), -grad_log_prob);
      return results(grad_u, grad_u * noise, -grad_log_prob);
    }
  };
};

struct LogNormalSampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"log_normal", "sample_and_log_prob", 2, 2}.summing(1).with_constant(0);

  using Forward = LogNormalRsampleAndLogProb::Forward;
  using Backward = LocationScale<Normal>::SampleAndLogProb::Backward;
};

struct LogNormalPathOnly {
  static constexpr Signature kSignature =
      Signature{"log_normal", "path_only", 2, 2}.summing(1).followed_by("through_draw");

  using Forward = LogNormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), gradient(1),   argument(0),
                                          scale_of(1), divisor_of(1), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, V loc, V scale,
                                Divisor<V> divisor, V noise) {
      const Exponentiated<V> at(options, loc, scale, noise);
      const V grad = select(at.passes(options, scale), V{}, grad_log_prob), pull = grad * noise;
      const V grad_u = fma(grad_value, unless_masked(grad_value, at.value), -grad);
      return results(grad_u - unless_masked(grad, divisor.divide(pull)), grad_u * noise,
                     -pull * noise);
    }
  };
};

struct LogNormalThroughDraw {
  static constexpr Signature kSignature =
      Signature{"log_normal", "through_draw", 3, 1}.summing(0).taking_draw(2);

  using Forward = Zero;

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(1), kNormalNoise};
    static constexpr Source kTargets[] = {argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, V noise) {
      const Exponentiated<V> at(options, loc, scale, noise);
      return results(select(at.passes(options, scale), at.to_value(grad, noise, scale), 0));
    }
  };
};

struct LogNormalOwnLogProb {
  static constexpr Signature kSignature =
      Signature{"log_normal", "own_log_prob", 3, 2}.summing(1).with_constant(0).taking_draw(2);

  using Forward = LogNormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(1), argument(0), scale_of(1), kNormalNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1), argument(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, V noise) {
      const Exponentiated<V> at(options, loc, scale, noise);
      const auto passes = at.passes(options, scale) & cancels_well(options, scale);
      const V pull = grad * noise;
      return results(select(passes, pull / scale, -grad), select(passes, V{}, -pull),
                     select(passes, fma(pull, noise, -grad), -grad),
                     select(passes, at.to_value(grad, noise, scale), 0));
    }
  };
};

struct LogNormalLogProb {
  static constexpr Signature kSignature = Signature{"log_normal", "log_prob", 3, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), argument(1), divisor_of(2), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V loc, Divisor<V> scale, V log_scale) {
      const V u = log(value);
      // The bound is for a value of 0, which would give inf - inf.
      return results(Normal::log_density(scale.divide(u - loc), log_scale) - at_least(u, -1000));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), divisor_of(2)};
    static constexpr Source kTargets[] = {argument(0), argument(1), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V loc, Divisor<V> scale) {
      const V z = scale.divide(log(value) - loc), pull = grad * z, grad_loc = scale.divide(pull);
      return results(-(grad_loc + grad) / value, grad_loc, fma(pull, z, -grad));
    }
  };
};

// (loc, scale) -> entropy
struct LogNormalEntropy {
  static constexpr Signature kSignature = Signature{"log_normal", "entropy", 2, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V log_scale) {
      return results(log_scale + Real<V>(Normal::kEntropy) + loc);
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad) {
      return results(grad, grad);
    }
  };
};

using LogNormalOps =
    List<LogNormalRsample, LogNormalRsampleAndLogProb, LogNormalSampleAndLogProb, LogNormalPathOnly,
         LogNormalThroughDraw, LogNormalOwnLogProb, LogNormalLogProb, LogNormalEntropy>;

}  // namespace torchreparam::math
