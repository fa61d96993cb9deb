// The ops of value = loc + scale z, for any law of z. The twins are in
// torchreparam/_ops/formulas/location_scale.py. A Law has:
//
//   kName                      the family's name
//   kNoise                     the kind of noise that it draws from
//   standard(noise)            z
//   log_density(z, log_scale)  that of the value
//   descent(z)                 minus the slope of the log-density of z
//   kEntropy                   that of z
#pragma once

#include "math/formula.h"

namespace torchreparam::math {

template <class Law>
struct LocationScale {
  static constexpr Source kNoise = noise(Law::kNoise);

  // (loc, scale) -> sample
  struct Rsample {
    static constexpr Signature kSignature =
        Signature{Law::kName, "rsample", 2, 1}.shifted_by(0).linear();

    struct Forward {
      static constexpr Source kSources[] = {argument(0), scale_of(1), kNoise};
      template <class V>
      static TR_INLINE auto apply(Options, V loc, V scale, V noise) {
        return results(fma(scale, Law::standard(noise), loc));
      }
    };

    struct Backward : MasksItself {
      static constexpr Source kSources[] = {gradient(0), kNoise};
      static constexpr Source kTargets[] = {argument(0), scale_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad, V noise) {
        return results(grad, grad * Law::standard(noise));
      }
    };
  };

  // (value, loc, scale) -> log_prob
  struct LogProb {
    static constexpr Signature kSignature = Signature{Law::kName, "log_prob", 3, 1}.summing(0);

    struct Forward {
      static constexpr Source kSources[] = {argument(0), argument(1), divisor_of(2),
                                            log_scale_of(2)};
      template <class V>
      static TR_INLINE auto apply(Options, V value, V loc, Divisor<V> scale, V log_scale) {
        return results(Law::log_density(scale.standardize(value, loc), log_scale));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), argument(0), argument(1), divisor_of(2)};
      static constexpr Source kTargets[] = {argument(0), argument(1), log_scale_of(2)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad, V value, V loc, Divisor<V> scale) {
        const V z = scale.standardize(value, loc), pull = grad * Law::descent(z);
        const V grad_loc = scale.divide(pull);
        return results(-grad_loc, grad_loc, fma(pull, z, -grad));
      }
    };
  };

  // (loc, scale) -> (sample, log_prob), with the gradient through both.
  struct RsampleAndLogProb {
    static constexpr Signature kSignature =
        Signature{Law::kName, "rsample_and_log_prob", 2, 2}.summing(1).shifted_by(0);

    struct Forward {
      static constexpr Source kSources[] = {argument(0), scale_of(1), log_scale_of(1), kNoise};
      template <class V>
      static TR_INLINE auto apply(Options, V loc, V scale, V log_scale, V noise) {
        const V z = Law::standard(noise);
        return results(fma(scale, z, loc), Law::log_density(z, log_scale));
      }
    };

    struct Backward : MasksItself {
      static constexpr Source kSources[] = {gradient(0), gradient(1), kNoise};
      static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad_sample, V grad_log_prob, V noise) {
        return results(grad_sample, grad_sample * Law::standard(noise), -grad_log_prob);
      }
    };
  };

  // (loc, scale) -> (sample, log_prob), with the sample a constant: the score function.
  struct SampleAndLogProb {
    static constexpr Signature kSignature =
        Signature{Law::kName, "sample_and_log_prob", 2, 2}.summing(1).with_constant(0);

    using Forward = typename RsampleAndLogProb::Forward;

    struct Backward {
      static constexpr Source kSources[] = {gradient(1), divisor_of(1), kNoise};
      static constexpr Source kTargets[] = {argument(0), log_scale_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad, Divisor<V> scale, V noise) {
        const V z = Law::standard(noise), pull = grad * Law::descent(z);
        return results(scale.divide(pull), fma(pull, z, -grad));
      }
    };
  };

  // (loc, scale) -> (sample, log_prob), with the parameters inside the log-prob held still. The
  // log-prob's gradient comes by way of the sample, from ThroughDraw. Only where it can't pass that
  // way is it added here.
  struct PathOnly {
    static constexpr Signature kSignature =
        Signature{Law::kName, "path_only", 2, 2}.summing(1).followed_by("through_draw");

    using Forward = typename RsampleAndLogProb::Forward;

    struct Backward : MasksItself {
      static constexpr Source kSources[] = {gradient(0), gradient(1), scale_of(1), divisor_of(1),
                                            kNoise};
      static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options options, V grad_sample, V grad_log_prob, V scale,
                                  Divisor<V> divisor, V noise) {
        const V z = Law::standard(noise);
        const V grad = select(passes_through_draw(options, scale), V{}, grad_log_prob);
        if (!TR_RARELY(grad != 0)) return results(grad_sample, grad_sample * z, V{});
        const V pull = grad * Law::descent(z);
        return results(grad_sample - unless_masked(grad, divisor.divide(pull)), grad_sample * z,
                       -pull * z);
      }
    };
  };

  // (loc, scale, sample) -> 0, with the log-prob's gradient to the sample and to nothing else.
  struct ThroughDraw {
    static constexpr Signature kSignature =
        Signature{Law::kName, "through_draw", 3, 1}.summing(0).taking_draw(2);

    using Forward = Zero;

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), scale_of(1), kNoise};
      static constexpr Source kTargets[] = {argument(2)};
      template <class V>
      static TR_INLINE auto apply(Options options, V grad, V scale, V noise) {
        const V grad_sample = -grad * Law::descent(Law::standard(noise)) / scale;
        return results(select(passes_through_draw(options, scale), grad_sample, 0));
      }
    };
  };

  // (scale) -> entropy
  struct Entropy {
    static constexpr Signature kSignature = Signature{Law::kName, "entropy", 1, 1}.summing(0);

    struct Forward {
      static constexpr Source kSources[] = {log_scale_of(0)};
      template <class V>
      static TR_INLINE auto apply(Options, V log_scale) {
        return results(log_scale + Real<V>(Law::kEntropy));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0)};
      static constexpr Source kTargets[] = {log_scale_of(0)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad) {
        return results(grad);
      }
    };
  };

  template <class... More>
  using With = List<Rsample, LogProb, RsampleAndLogProb, SampleAndLogProb, PathOnly, ThroughDraw,
                    Entropy, More...>;
};

}  // namespace torchreparam::math
