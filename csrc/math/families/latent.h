// The ops that draw and score, for a family whose draw is a function of its parameters and of
// *latents*: random arguments that an earlier op has made, and that may carry a gradient. They are
// as those of location_scale.h and tanh_normal.h of the same names. The twins are in
// torchreparam/_ops/formulas/latent.py. A Law has:
//
//   kName, kArguments   the family's name, and how many parameters and latents it takes
//   kSources, kTargets  as a backward formula's, without the upstream gradients
//   At<V>               made from the Options and those sources, with:
//     value, log_prob()
//     of_value(), total()  their gradients, as Results in the order of kTargets
//     path(), score()      the log-prob's by way of the value alone, and with the value held still
//     to_value()           the log-prob's to the value
//     passes(options)      whether the value can carry that
//     cancels(options)     whether `path` plus `score` keeps the digits of `total`
#pragma once

#include <iterator>
#include <utility>

#include "math/formula.h"

namespace torchreparam::math {

template <class Law, class = std::make_index_sequence<std::size(Law::kSources)>,
          class = std::make_index_sequence<std::size(Law::kTargets)>>
struct FromLatents;

template <class Law, size_t... kIn, size_t... kOut>
struct FromLatents<Law, std::index_sequence<kIn...>, std::index_sequence<kOut...>> {
  template <class V>
  using At = typename Law::template At<V>;
  static constexpr int kDraw = Law::kArguments;

  struct RsampleAndLogProb {
    static constexpr Signature kSignature =
        Signature{Law::kName, "rsample_and_log_prob", kDraw, 2}.summing(1);

    struct Forward : Lengthy {
      static constexpr Source kSources[] = {Law::kSources[kIn]...};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V first, Rest... rest) {
        const At<V> at(options, first, rest...);
        return results(at.value, at.log_prob());
      }
    };

    struct Backward : Lengthy {
      static constexpr Source kSources[] = {gradient(0), gradient(1), Law::kSources[kIn]...};
      static constexpr Source kTargets[] = {Law::kTargets[kOut]...};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, Rest... rest) {
        const At<V> at(options, rest...);
        return weighted(grad_value, at.of_value(), grad_log_prob, at.total());
      }
    };
  };

  struct SampleAndLogProb {
    static constexpr Signature kSignature =
        Signature{Law::kName, "sample_and_log_prob", kDraw, 2}.summing(1).with_constant(0);

    using Forward = typename RsampleAndLogProb::Forward;

    struct Backward : Lengthy {
      static constexpr Source kSources[] = {gradient(1), Law::kSources[kIn]...};
      static constexpr Source kTargets[] = {Law::kTargets[kOut]...};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V grad, Rest... rest) {
        const auto score = At<V>(options, rest...).score();
        return results(grad * score.value[kOut]...);
      }
    };
  };

  struct PathOnly {
    static constexpr Signature kSignature =
        Signature{Law::kName, "path_only", kDraw, 2}.summing(1).followed_by("through_draw");

    using Forward = typename RsampleAndLogProb::Forward;

    struct Backward : Lengthy {
      static constexpr Source kSources[] = {gradient(0), gradient(1), Law::kSources[kIn]...};
      static constexpr Source kTargets[] = {Law::kTargets[kOut]...};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, Rest... rest) {
        const At<V> at(options, rest...);
        const V grad = select(at.passes(options), V{}, grad_log_prob);
        return weighted(grad_value, at.of_value(), grad, at.path());
      }
    };
  };

  struct ThroughDraw {
    static constexpr Signature kSignature =
        Signature{Law::kName, "through_draw", kDraw + 1, 1}.summing(0).taking_draw(kDraw);

    using Forward = Zero;

    struct Backward : Lengthy {
      static constexpr Source kSources[] = {gradient(0), Law::kSources[kIn]...};
      static constexpr Source kTargets[] = {argument(kDraw)};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V grad, Rest... rest) {
        const At<V> at(options, rest...);
        return results(select(at.passes(options), grad * at.to_value(), 0));
      }
    };
  };

  struct OwnLogProb {
    static constexpr Signature kSignature =
        Signature{Law::kName, "own_log_prob", kDraw + 1, 2}.summing(1).with_constant(0).taking_draw(
            kDraw);

    using Forward = typename RsampleAndLogProb::Forward;

    struct Backward : Lengthy {
      static constexpr Source kSources[] = {gradient(1), Law::kSources[kIn]...};
      static constexpr Source kTargets[] = {Law::kTargets[kOut]..., argument(kDraw)};
      template <class V, class... Rest>
      static TR_INLINE auto apply(Options options, V grad, Rest... rest) {
        const At<V> at(options, rest...);
        const auto passes = at.passes(options) & at.cancels(options);
        const auto score = at.score(), total = at.total();
        return results(grad * select(passes, score.value[kOut], total.value[kOut])...,
                       select(passes, grad * at.to_value(), 0));
      }
    };
  };

  template <class... More>
  using With = List<RsampleAndLogProb, SampleAndLogProb, PathOnly, ThroughDraw, More...>;

  template <class V, class Slopes>
  static TR_INLINE Slopes weighted(V first, const Slopes& of_first, V second,
                                   const Slopes& of_second) {
    return results(masked_product(first, of_first.value[kOut]) +
                   masked_product(second, of_second.value[kOut])...);
  }
};

}  // namespace torchreparam::math
