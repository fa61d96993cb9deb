// The Normal's ops. Each has a twin of the same name in torchreparam/_ops/formulas/normal.py.
#pragma once

#include "math/formula.h"

namespace torchreparam::math {

template <class V>
inline constexpr Real<V> kLogRootTwoPi = Real<V>(0.91893853320467274178);

template <class V>
TR_INLINE V normal_log_density(V z, V log_scale) {
  return fma(z * -0.5f, z, -kLogRootTwoPi<V> - log_scale);
}

// (loc, scale) -> loc + scale noise
struct NormalRsample {
  static constexpr Signature kSignature =
      Signature{"normal_rsample", 2, 1}.shifted_by(0).saving_logs_only();

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, V noise) {
      return results(fma(scale, noise, loc));
    }
  };

  struct Backward : MasksItself {
    static constexpr Source kSources[] = {gradient(0), slope_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V slope, V noise) {
      const V grad_scale = grad * noise;
      return results(grad,
                     options.is_log(1) ? grad_scale * unless_masked(grad, slope) : grad_scale);
    }
  };
};

// (value, loc, scale) -> log_prob
struct NormalLogProb {
  static constexpr Signature kSignature = Signature{"normal_log_prob", 3, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), argument(1), divisor_of(2), log_scale_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V value, V loc, V divisor, V log_scale) {
      const Divisor<V> scale{divisor, options.is_log(2)};
      return results(normal_log_density(scale.standardize(value, loc), log_scale));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), divisor_of(2)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V value, V loc, V divisor) {
      const Divisor<V> scale{divisor, options.is_log(2)};
      const V z = scale.standardize(value, loc), pull = grad * z;
      const V grad_loc = scale.divide(pull);
      return results(-grad_loc, grad_loc, scale.chain(fma(pull, z, -grad)));
    }
  };
};

// (loc, scale) -> (sample, log_prob), with the gradient through both.
struct NormalRsampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"normal_rsample_and_log_prob", 2, 2}.summing(1).shifted_by(0);

  struct Forward {
    static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, V log_scale, V noise) {
      return results(fma(scale, noise, loc), normal_log_density(noise, log_scale));
    }
  };

  struct Backward : MasksItself {
    static constexpr Source kSources[] = {gradient(0), gradient(1), scale_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_sample, V grad_log_prob, V scale, V noise) {
      V grad_scale = grad_sample * noise;
      if (options.is_log(1)) {
        grad_scale = fma(grad_scale, unless_masked(grad_sample, scale), -grad_log_prob);
      } else if (options.is_used(1)) {
        grad_scale -= unless_masked(grad_log_prob, grad_log_prob / scale);
      }
      return results(grad_sample, grad_scale);
    }
  };
};

// (loc, scale) -> (sample, log_prob), with the sample a constant: the score function.
struct NormalSampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"normal_sample_and_log_prob", 2, 2}.summing(1).with_constant(0);

  using Forward = NormalRsampleAndLogProb::Forward;

  struct Backward {
    static constexpr Source kSources[] = {gradient(1), divisor_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V divisor, V noise) {
      const Divisor<V> scale{divisor, options.is_log(1)};
      const V pull = grad * noise;
      return results(scale.divide(pull), scale.chain(fma(pull, noise, -grad)));
    }
  };
};

// (loc, scale) -> (sample, log_prob), with the parameters inside the log-prob held still. The
// log-prob's gradient comes by way of the sample, from NormalThroughDraw. Only where it can't pass
// that way is it added here.
struct NormalPathOnly {
  static constexpr Signature kSignature =
      Signature{"normal_path_only", 2, 2}.summing(1).followed_by("normal_through_draw");

  using Forward = NormalRsampleAndLogProb::Forward;

  struct Backward : MasksItself {
    static constexpr Source kSources[] = {gradient(0), gradient(1), scale_of(1), divisor_of(1),
                                          noise()};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_sample, V grad_log_prob, V scale, V divisor,
                                V noise) {
      V grad_scale = grad_sample * noise;
      if (options.is_log(1)) grad_scale *= unless_masked(grad_sample, scale);
      const V grad = select(passes_through_draw(options, scale), V{}, grad_log_prob);
      if (!TR_RARELY(grad != 0)) return results(grad_sample, grad_scale);
      const Divisor<V> by_scale{divisor, options.is_log(1)};
      const V pull = grad * noise;
      return results(grad_sample - unless_masked(grad, by_scale.divide(pull)),
                     grad_scale - unless_masked(grad, by_scale.chain(pull * noise)));
    }
  };
};

// The forward pass of an op that is there for its gradient: how far an argument is from itself.
struct Zero {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    return results(x - x);
  }
};

// (loc, scale, sample) -> 0, with the log-prob's gradient to the sample and to nothing else.
struct NormalThroughDraw {
  static constexpr Signature kSignature =
      Signature{"normal_through_draw", 3, 1}.summing(0).taking_draw(2);

  using Forward = Zero;

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), scale_of(1), noise()};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V scale, V noise) {
      const V grad_sample = -grad * noise / scale;
      return results(V{}, V{}, select(passes_through_draw(options, scale), grad_sample, 0));
    }
  };
};

// (scale) -> entropy
struct NormalEntropy {
  static constexpr Signature kSignature = Signature{"normal_entropy", 1, 1}.summing(0);

  struct Forward {
    static constexpr Source kSources[] = {log_scale_of(0)};
    template <class V>
    static TR_INLINE auto apply(Options, V log_scale) {
      return results(log_scale + (kLogRootTwoPi<V> + 0.5f));
    }
  };

  struct Backward {
    static constexpr Source kSources[] = {gradient(0), argument(0)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V scale) {
      return results(options.is_log(0) ? grad : grad / scale);
    }
  };
};

}  // namespace torchreparam::math
