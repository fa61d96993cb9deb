// The Bernoulli's ops. The twins are in torchreparam/_ops/formulas/bernoulli.py.
#pragma once

#include "math/formula.h"

namespace torchreparam::math {

struct Bernoulli {
  static constexpr char kName[] = "bernoulli";
  static constexpr Source kNoise = noise(Noise::kSignedUniform);

  // The noise stands for a uniform on (0, 1): half of itself if it is positive, and else 1 plus
  // that half. The draw is 1 if that uniform is under the probability, and both ends keep their
  // digits.
  template <class V>
  static TR_INLINE V draw(const Outcomes<V>& of, V noise) {
    const V from_rare_end = of.towards_one(-noise);
    return of.rare_part(
        select((from_rare_end > 0) & (from_rare_end <= 2 * of.rare), splat<V>(1), 0));
  }

  template <class V>
  static TR_INLINE V log_mass(const Outcomes<V>& of, V value) {
    const V weight = of.rare_part(value);
    return of.log_common - unless_masked(weight, weight * of.gap);
  }

  template <class V>
  static TR_INLINE V score(const Outcomes<V>& of, V value) {
    const V weight = of.rare_part(value);
    return of.from_logs(weight, select(of.lean > 0, value, 1 - value));
  }

  // A draw is a step function of its parameter, so its derivative is 0.
  struct Sample {
    static constexpr Signature kSignature = Signature{kName, "sample", 1, 1};

    struct Forward {
      static constexpr Source kSources[] = {chance_of(0), kNoise};
      template <class V>
      static TR_INLINE auto apply(Options, Chance<V> chance, V noise) {
        return results(draw(chance.outcomes(), noise));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), chance_of(0), kNoise};
      static constexpr Source kTargets[] = {argument(0)};
      template <class V>
      static TR_INLINE auto apply(Options, V, Chance<V>, V) {
        return results(V{});
      }
    };
  };

  struct SampleAndLogProb {
    static constexpr Signature kSignature =
        Signature{kName, "sample_and_log_prob", 1, 2}.summing(1).with_constant(0);

    struct Forward {
      static constexpr Source kSources[] = {chance_of(0), kNoise};
      template <class V>
      static TR_INLINE auto apply(Options options, Chance<V> chance, V noise) {
        const Outcomes<V> of = chance.outcomes(options.rarest<V>());
        const V value = draw(of, noise);
        return results(value, log_mass(of, value));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(1), chance_of(0), kNoise};
      static constexpr Source kTargets[] = {argument(0)};
      template <class V>
      static TR_INLINE auto apply(Options options, V grad, Chance<V> chance, V noise) {
        const Outcomes<V> of = chance.outcomes(options.rarest<V>());
        return results(grad * score(of, draw(of, noise)));
      }
    };
  };

  // The value may be any number: between 0 and 1, this is minus the cross-entropy.
  struct LogProb {
    static constexpr Signature kSignature = Signature{kName, "log_prob", 2, 1}.summing(0);

    struct Forward {
      static constexpr Source kSources[] = {argument(0), chance_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options options, V value, Chance<V> chance) {
        return results(log_mass(chance.outcomes(options.rarest<V>()), value));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), argument(0), chance_of(1)};
      static constexpr Source kTargets[] = {argument(0), argument(1)};
      template <class V>
      static TR_INLINE auto apply(Options options, V grad, V value, Chance<V> chance) {
        const Outcomes<V> of = chance.outcomes(options.rarest<V>());
        const V logit = of.towards_one(of.gap_for(of.rare_part(value)));
        return results(grad * logit, grad * score(of, value));
      }
    };
  };

  struct Entropy {
    static constexpr Signature kSignature = Signature{kName, "entropy", 1, 1}.summing(0);

    struct Forward {
      static constexpr Source kSources[] = {chance_of(0)};
      template <class V>
      static TR_INLINE auto apply(Options, Chance<V> chance) {
        const Outcomes<V> of = chance.outcomes();
        return results(of.rare * of.gap_for(of.rare) - of.log_common);
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), chance_of(0)};
      static constexpr Source kTargets[] = {argument(0)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad, Chance<V> chance) {
        const Outcomes<V> of = chance.outcomes();
        return results(grad * of.from_probability(of.towards_one(-of.entropy_slope())));
      }
    };
  };

  // It is infinite where p has mass on an outcome that q rules out, and there it has no gradient.
  struct Kl {
    static constexpr Signature kSignature = Signature{kName, "kl", 2, 1}.summing(0);

    // The mass that p has on the rare outcome of q, or else on the common one.
    template <bool kOnRare, class V>
    static TR_INLINE V mass(const Outcomes<V>& p, const Outcomes<V>& q) {
      const V of_one = select(p.lean > 0, p.common, p.rare);
      const V of_zero = select(p.lean > 0, p.rare, p.common);
      return kOnRare ? select(q.lean > 0, of_zero, of_one) : select(q.lean > 0, of_one, of_zero);
    }

    struct Forward {
      static constexpr Source kSources[] = {chance_of(0), chance_of(1)};
      template <class V>
      static TR_INLINE auto apply(Options, Chance<V> p_chance, Chance<V> q_chance) {
        const Outcomes<V> p = p_chance.outcomes(), q = q_chance.outcomes();
        const V on_rare = mass<true>(p, q);
        const V of_gaps = on_rare * q.gap_for(on_rare) - p.rare * p.gap_for(p.rare);
        const V kl = (p.log_common - q.log_common) + of_gaps;
        return results(select(q.is_certain() & (on_rare > 0), splat<V>(kInfinity<V>), kl));
      }
    };

    struct Backward {
      static constexpr Source kSources[] = {gradient(0), chance_of(0), chance_of(1)};
      static constexpr Source kTargets[] = {argument(0), argument(1)};
      template <class V>
      static TR_INLINE auto apply(Options, V grad, Chance<V> p_chance, Chance<V> q_chance) {
        const Outcomes<V> p = p_chance.outcomes(), q = q_chance.outcomes();
        const V on_rare = mass<true>(p, q);
        const V logits = p.towards_one(p.entropy_slope()) - q.towards_one(q.gap_for(on_rare));
        const V to_p = p.from_probability(logits), to_q = -q.from_logs(on_rare, mass<false>(p, q));
        const auto is_infinite = q.is_certain() & (on_rare > 0);
        return results(select(is_infinite, V{}, grad * to_p),
                       select(is_infinite, V{}, grad * to_q));
      }
    };
  };
};

using BernoulliOps = List<Bernoulli::Sample, Bernoulli::SampleAndLogProb, Bernoulli::LogProb,
                          Bernoulli::Entropy, Bernoulli::Kl>;

}  // namespace torchreparam::math
