// The ops of a Normal cut off at two bounds. The arguments of a draw are (loc, scale, low, high).
// The twins are in torchreparam/_ops/formulas/truncated_normal.py.
#pragma once

#include "math/formula.h"
#include "math/special/normal_mass.h"

namespace torchreparam::math {

// The derivatives of one number. For a log-prob or an entropy, each is multiplied by the scale.
template <class V>
struct Slopes {
  V loc, scale, low, high;
};

template <class V>
struct Truncated {
  V anchor, shift;
  Interval<V> interval;

  TR_INLINE Truncated(V loc, Divisor<V> scale, V low, V high)
      : anchor(at_most(at_least(loc, low), high)),
        shift(apart(anchor, loc, scale)),
        interval(within(shift, kFarthestShift),
                 select(low <= high, within(apart(low, anchor, scale), kFarthestOffset), kNaN<V>),
                 within(apart(high, anchor, scale), kFarthestOffset)) {}

  // The log of what the density is divided by, but for the scale.
  TR_INLINE V log_mass() const {
    const V found = log(interval.whole.mass);
    if (!TR_RARELY(abs(shift) > kFarthestShift)) return found;
    return found - log(at_least(abs(shift) / kFarthestShift, 1));
  }

  // Those of the log-prob of a value that is held still.
  TR_INLINE Slopes<V> score(V offset, V energy) const {
    const Piece<V>& whole = interval.whole;
    return {offset - whole.mean.offset, (energy - whole.mean.energy) * 2,
            interval.low.density / whole.mass, -interval.high.density / whole.mass};
  }

  // For a number that stays the same if loc and both bounds move together, and gains `growth` times
  // the log of a stretch of all four. The terms of the slope of whichever is the anchor may cancel,
  // and those of the other two don't. If it is loc, so may the scale's.
  TR_INLINE Slopes<V> balanced(Slopes<V> of, Real<V> growth) const {
    const auto steep = !interval.flat();
    const V stretch = growth - fma(interval.low.z, of.low, interval.high.z * of.high);
    return {select(steep & (shift == 0), -(of.low + of.high), of.loc),
            select(steep & (shift == 0), stretch, of.scale),
            select(steep & (shift > 0), -(of.loc + of.high), of.low),
            select(steep & (shift < 0), -(of.loc + of.low), of.high)};
  }

 private:
  static constexpr Real<V> kFarthestShift = Real<V>(kSingle<V> ? 0x1p120 : 0x1p1000);

  // It is 0 for equal numbers, even if they are infinite or the scale is 0.
  static TR_INLINE V apart(V x, V origin, Divisor<V> scale) {
    return select(x == origin, V{}, scale.standardize(x, origin));
  }

  static TR_INLINE V within(V x, Real<V> reach) { return at_most(at_least(x, -reach), reach); }
};

// The gradients of loc, the scale's log and the bounds, from that of a log-prob or an entropy.
template <class V>
TR_INLINE Slopes<V> gradients_of(V grad, Slopes<V> of, Divisor<V> scale) {
  return {unless_masked(grad, scale.divide(grad * of.loc)), masked_product(grad, of.scale),
          unless_masked(grad, scale.divide(grad * of.low)),
          unless_masked(grad, scale.divide(grad * of.high))};
}

// Half of the noise's size is the share of the mass between the draw and a bound: the lower one if
// the noise is positive. For the upper one all is mirrored, so both tails have all of the bits.
template <class V>
class TruncatedDraw {
 public:
  TR_INLINE TruncatedDraw(V loc, Divisor<V> scale, V low, V high, V noise)
      : noise_(noise),
        low_(select(noise < 0, -high, low)),
        high_(select(noise < 0, -low, high)),
        law_(mirrored(loc), scale, low_, high_),
        place_(law_.interval.quantile(share())) {}

  // Close to the bound it is measured from there, so that it keeps its digits if that is 0.
  TR_INLINE V value(V scale) const {
    const V found =
        select(is_flat(law_.interval.low.z, place_.distance), fma(scale, place_.distance, low_),
               fma(scale, place_.offset, law_.anchor));
    return mirrored(at_most(at_least(found, low_), high_));
  }

  TR_INLINE V log_prob(V log_scale) const { return -(energy() + law_.log_mass()) - log_scale; }

  // The draw's own, by implicit differentiation of the CDF.
  TR_INLINE Slopes<V> slopes() const {
    const Interval<V>& all = law_.interval;
    const Point<V> at(all.shift, place_.offset);
    const Piece<V> below(all.low, at, place_.distance);
    const V inverse = 1 / at.density, stretch = below.mass * inverse;
    return {stretch * (all.whole.mean.offset - below.mean.offset),
            stretch * (all.whole.mean.energy - below.mean.energy) * 2,
            (1 - share()) * all.low.density * inverse, share() * all.high.density * inverse};
  }

  // The log-prob's, by way of the parameters alone, of the draw alone, and of both.
  TR_INLINE Slopes<V> score() const { return law_.score(place_.offset, energy()); }

  TR_INLINE Slopes<V> path(Slopes<V> of_draw) const {
    return {-z() * of_draw.loc, -z() * of_draw.scale, -z() * of_draw.low, -z() * of_draw.high};
  }

  TR_INLINE Slopes<V> total(Slopes<V> of_draw) const {
    const Slopes<V> a = score(), b = path(of_draw);
    return law_.balanced({a.loc + b.loc, a.scale + b.scale, a.low + b.low, a.high + b.high}, -1);
  }

  // To loc, the scale, its log and the bounds. The value's gradient is the one to go through
  // `of_draw`, and `rest` comes from the log-prob's.
  TR_INLINE auto gradients(V grad_value, Slopes<V> of_draw, Slopes<V> rest) const {
    const V grad = mirrored(grad_value);
    const Slopes<V> sum =
        unmirrored({fma(grad, of_draw.loc, rest.loc), grad * of_draw.scale,
                    fma(grad, of_draw.low, rest.low), fma(grad, of_draw.high, rest.high)});
    return results(sum.loc, sum.scale, rest.scale, sum.low, sum.high);
  }

  TR_INLINE Slopes<V> unmirrored(Slopes<V> of) const {
    return {mirrored(of.loc), of.scale, select(noise_ < 0, -of.high, of.low),
            select(noise_ < 0, -of.low, of.high)};
  }

  // The log-prob's gradient to the value, and whether the value can carry it.
  TR_INLINE V to_value(V grad, V scale) const { return mirrored(-grad * z() / scale); }

  TR_INLINE auto passes(Options options, V scale) const {
    return passes_through_draw(options, scale / (abs(law_.shift) + 1));
  }

 private:
  TR_INLINE V mirrored(V x) const { return select(noise_ < 0, -x, x); }
  TR_INLINE V share() const { return abs(noise_) * 0.5f; }
  TR_INLINE V z() const { return law_.interval.shift + place_.offset; }
  TR_INLINE V energy() const { return energy_at(law_.interval.shift, place_.offset); }

  V noise_, low_, high_;
  Truncated<V> law_;
  Place<V> place_;
};

inline constexpr Source kUniformNoise = noise(Noise::kSignedUniform);

struct TruncatedNormalRsample {
  static constexpr Signature kSignature = Signature{"truncated_normal", "rsample", 4, 1};

  struct Forward : Serial {
    static constexpr Source kSources[] = {argument(0), scale_of(1), divisor_of(1),
                                          argument(2), argument(3), kUniformNoise};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, Divisor<V> divisor, V low, V high,
                                V noise) {
      return results(TruncatedDraw<V>(loc, divisor, low, high, noise).value(scale));
    }
  };

  struct Backward : Serial {
    static constexpr Source kSources[] = {gradient(0), argument(0), divisor_of(1),
                                          argument(2), argument(3), kUniformNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V loc, Divisor<V> scale, V low, V high, V noise) {
      const TruncatedDraw<V> draw(loc, scale, low, high, noise);
      const auto found = draw.gradients(grad, draw.slopes(), {V{}, V{}, V{}, V{}});
      return results(found.value[0], found.value[1], found.value[3], found.value[4]);
    }
  };
};

struct TruncatedNormalRsampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"truncated_normal", "rsample_and_log_prob", 4, 2}.summing(1);

  struct Forward : Serial {
    static constexpr Source kSources[] = {argument(0), scale_of(1), divisor_of(1), log_scale_of(1),
                                          argument(2), argument(3), kUniformNoise};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, V scale, Divisor<V> divisor, V log_scale, V low,
                                V high, V noise) {
      const TruncatedDraw<V> draw(loc, divisor, low, high, noise);
      return results(draw.value(scale), draw.log_prob(log_scale));
    }
  };

  struct Backward : Serial {
    static constexpr Source kSources[] = {gradient(0), gradient(1), argument(0),  divisor_of(1),
                                          argument(2), argument(3), kUniformNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad_value, V grad_log_prob, V loc, Divisor<V> scale,
                                V low, V high, V noise) {
      const TruncatedDraw<V> draw(loc, scale, low, high, noise);
      const Slopes<V> slopes = draw.slopes();
      return draw.gradients(grad_value, slopes,
                            gradients_of(grad_log_prob, draw.total(slopes), scale));
    }
  };
};

struct TruncatedNormalSampleAndLogProb {
  static constexpr Signature kSignature =
      Signature{"truncated_normal", "sample_and_log_prob", 4, 2}.summing(1).with_constant(0);

  using Forward = TruncatedNormalRsampleAndLogProb::Forward;

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(1), argument(0), divisor_of(1),
                                          argument(2), argument(3), kUniformNoise};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V loc, Divisor<V> scale, V low, V high, V noise) {
      const TruncatedDraw<V> draw(loc, scale, low, high, noise);
      const Slopes<V> found = draw.unmirrored(gradients_of(grad, draw.score(), scale));
      return results(found.loc, found.scale, found.low, found.high);
    }
  };
};

// As LocationScale::PathOnly.
struct TruncatedNormalPathOnly {
  static constexpr Signature kSignature =
      Signature{"truncated_normal", "path_only", 4, 2}.summing(1).followed_by("through_draw");

  using Forward = TruncatedNormalRsampleAndLogProb::Forward;

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),   gradient(1), argument(0), scale_of(1),
                                          divisor_of(1), argument(2), argument(3), kUniformNoise};
    static constexpr Source kTargets[] = {argument(0), scale_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad_value, V grad_log_prob, V loc, V scale,
                                Divisor<V> divisor, V low, V high, V noise) {
      const TruncatedDraw<V> draw(loc, divisor, low, high, noise);
      const Slopes<V> slopes = draw.slopes();
      const V grad = select(draw.passes(options, scale), V{}, grad_log_prob);
      return draw.gradients(grad_value, slopes, gradients_of(grad, draw.path(slopes), divisor));
    }
  };
};

// (loc, scale, low, high, value) -> 0, with the log-prob's gradient to the value alone.
struct TruncatedNormalThroughDraw {
  static constexpr Signature kSignature =
      Signature{"truncated_normal", "through_draw", 5, 1}.summing(0).taking_draw(4);

  // Not from loc, which may be infinite.
  struct Forward {
    static constexpr Source kSources[] = {argument(0)};
    template <class V>
    static TR_INLINE auto apply(Options, V) {
      return results(V{});
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), argument(0), scale_of(1),  divisor_of(1),
                                          argument(2), argument(3), kUniformNoise};
    static constexpr Source kTargets[] = {argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options options, V grad, V loc, V scale, Divisor<V> divisor, V low,
                                V high, V noise) {
      const TruncatedDraw<V> draw(loc, divisor, low, high, noise);
      return results(select(draw.passes(options, scale), draw.to_value(grad, scale), 0));
    }
  };
};

// (value, loc, scale, low, high) -> log_prob. Outside the bounds it is -inf, with no gradient.
struct TruncatedNormalLogProb {
  static constexpr Signature kSignature =
      Signature{"truncated_normal", "log_prob", 5, 1}.summing(0);

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0),     argument(1), divisor_of(2),
                                          log_scale_of(2), argument(3), argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V value, V loc, Divisor<V> scale, V log_scale, V low,
                                V high) {
      const Truncated<V> law(loc, scale, low, high);
      const V offset = scale.standardize(value, law.anchor);
      const V energy = unless_masked(offset, energy_at(law.shift, offset));
      const V inside = -(energy + law.log_mass()) - log_scale;
      return results(select((value < low) | (value > high), splat<V>(-kInfinity<V>), inside));
    }
  };

  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0),   argument(0), argument(1),
                                          divisor_of(2), argument(3), argument(4)};
    static constexpr Source kTargets[] = {argument(0), argument(1), log_scale_of(2), argument(3),
                                          argument(4)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V value, V loc, Divisor<V> scale, V low, V high) {
      const Truncated<V> law(loc, scale, low, high);
      const V offset = scale.standardize(value, law.anchor);
      grad = select((value < low) | (value > high), V{}, grad);
      const auto found = gradients_of(grad, law.score(offset, energy_at(law.shift, offset)), scale);
      return results(unless_masked(grad, scale.divide(-grad * (law.shift + offset))), found.loc,
                     found.scale, found.low, found.high);
    }
  };
};

struct TruncatedNormalEntropy {
  static constexpr Signature kSignature = Signature{"truncated_normal", "entropy", 4, 1}.summing(0);

  struct Forward : Lengthy {
    static constexpr Source kSources[] = {argument(0), divisor_of(1), log_scale_of(1), argument(2),
                                          argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V loc, Divisor<V> scale, V log_scale, V low, V high) {
      const Truncated<V> law(loc, scale, low, high);
      return results((law.interval.whole.mean.energy + law.log_mass()) + log_scale);
    }
  };

  // To loc and the scale, it is the covariance of the energy with the score.
  struct Backward : Lengthy {
    static constexpr Source kSources[] = {gradient(0), argument(0), divisor_of(1), argument(2),
                                          argument(3)};
    static constexpr Source kTargets[] = {argument(0), log_scale_of(1), argument(2), argument(3)};
    template <class V>
    static TR_INLINE auto apply(Options, V grad, V loc, Divisor<V> scale, V low, V high) {
      const Truncated<V> law(loc, scale, low, high);
      const Interval<V>& all = law.interval;
      const Averages<V>& mean = all.whole.mean;
      const Slopes<V> ends = law.score(V{}, V{});
      const Slopes<V> slopes = {fma(-mean.energy, mean.offset, mean.product),
                                fma(-mean.energy, mean.energy, mean.square) * 2,
                                ends.low * ((mean.energy - 1) - all.low.energy),
                                ends.high * ((mean.energy - 1) - all.high.energy)};
      const Slopes<V> found = gradients_of(grad, law.balanced(slopes, 1), scale);
      return results(found.loc, found.scale, found.low, found.high);
    }
  };
};

using TruncatedNormalOps =
    List<TruncatedNormalRsample, TruncatedNormalRsampleAndLogProb, TruncatedNormalSampleAndLogProb,
         TruncatedNormalPathOnly, TruncatedNormalThroughDraw, TruncatedNormalLogProb,
         TruncatedNormalEntropy>;

}  // namespace torchreparam::math
