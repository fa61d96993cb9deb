// The standard Normal between two points, however far out they lie and however close together.
//
// A point is z = shift + offset. The shift is the z of an anchor, which is the point of the whole
// interval that is nearest to 0. Densities and masses are in units of the density at the anchor, so
// they stay in range, and an offset keeps its digits however large the shift is. The twins are in
// torchreparam/_ops/formulas/normal_mass.py.
#pragma once

#include "math/special/normal.h"

namespace torchreparam::math {

// The density is 0 from this offset on.
inline constexpr float kFarthestOffset = 64;

// (z^2 - shift^2) / 2, which is minus the log of the density.
template <class V>
TR_INLINE V energy_at(V shift, V offset) {
  return offset * fma(offset, 0.5f, shift);
}

template <class V>
struct Point {
  V offset, z, energy, density;
  Mills<V> mills;

  TR_INLINE Point(V shift, V offset)
      : offset(offset),
        z(shift + offset),
        energy(at_most(energy_at(shift, offset), 2048)),
        density(exp_of_non_positive(-energy)),
        mills(abs(z)) {}

  // The mass from here on, away from 0.
  TR_INLINE V tail() const { return density * mills.ratio; }
  TR_INLINE V outward(V x) const { return select(z < 0, -x, x); }
};

// The means of the offset, the energy, their product and the energy's square, over some mass.
template <class V>
struct Averages {
  V offset{}, energy{}, product{}, square{};

  TR_INLINE void add(V share, const Averages& part) {
    offset = fma(share, part.offset, offset);
    energy = fma(share, part.energy, energy);
    product = fma(share, part.product, product);
    square = fma(share, part.square, square);
  }
};

template <class V>
TR_INLINE Averages<V> means_of_tail(const Point<V>& from) {
  const V x = abs(from.z), e = from.energy, h = from.mills.excess, k = from.mills.next;
  const V xh = x * h, gain = fma(xh, 0.5f, 0.5f);  // of energy, beyond the point's
  return {from.offset + from.outward(h), e + gain,
          fma(from.offset, e + gain, from.outward(fma(xh * 0.5f, k, fma(h, e, h)))),
          fma(e, fma(gain, 2, e), fma(xh, fma(x * k, 0.25f, 1.5f), h * k * 0.75f))};
}

// Whether the density changes so little over this width that two tails' masses would cancel.
template <class V>
TR_INLINE auto is_flat(V start, V width) {
  const V radius = width * 0.5f;
  return width * larger(abs(start + radius), radius) <= 0.69f;
}

// What lies between two points. The width is given, for it may have more digits than their offsets.
template <class V>
struct Piece {
  V mass{};
  Averages<V> mean;

  TR_INLINE Piece(const Point<V>& start, const Point<V>& end, V width) {
    const auto flat = is_flat(start.z, width);
    if (any(!flat)) from_tails(start, end);
    if (!any(flat)) return;
    const V radius = width * 0.5f;
    Quadrature sum{radius * (start.z + radius), radius * radius * 0.5f, radius};
    sum.middle = start.offset + radius, sum.level = start.energy + sum.tilt;
    add_legendre_nodes<V>(sum);
    Averages<V> flat_mean;
    flat_mean.add(1 / sum.total, sum.weighted);
    mass = select(flat, start.density * exp_near_zero(-sum.tilt) * sum.total * radius, mass);
    mean = {
        select(flat, flat_mean.offset, mean.offset), select(flat, flat_mean.energy, mean.energy),
        select(flat, flat_mean.product, mean.product), select(flat, flat_mean.square, mean.square)};
  }

 private:
  static TR_INLINE V exp_near_zero(V x) { return fma(x * x, exp_remainder(x), x) + 1; }

  // Over a flat piece, the energy is within 0.345 of `level`, the mean of that of its ends.
  struct Quadrature {
    V tilt, bend, radius, middle{}, level{}, total{};
    Averages<V> weighted{};

    TR_INLINE void add(Real<V> node, Real<V> weight) {
      const V rise = fma(tilt, node, bend * (node * node - 1));
      const V share = exp_near_zero(-rise) * weight;
      const V offset = fma(radius, node, middle), energy = level + rise;
      total += share;
      weighted.add(share, {offset, energy, offset * energy, energy * energy});
    }
  };

  // A piece that holds 0 is the whole line less two tails, and then the shift is 0.
  TR_INLINE void from_tails(const Point<V>& start, const Point<V>& end) {
    const V line = select((start.z < 0) & (end.z >= 0), splat<V>(kRootTwoPi), 0);
    const V first = start.outward(start.tail()), last = -end.outward(end.tail());
    mass = (line + first) + last;
    const V inverse = 1 / at_least(mass, kSmallestNormal<V>);
    mean = {V{}, line * inverse * 0.5f, V{}, line * inverse * 0.75f};
    mean.add(first * inverse, means_of_tail(start));
    mean.add(last * inverse, means_of_tail(end));
  }
};

// A place past the start of an interval. Each field has digits where the other may not.
template <class V>
struct Place {
  V offset, distance;
};

template <class V>
struct Interval {
  V shift;
  Point<V> low, high;
  Piece<V> whole;

  TR_INLINE Interval(V shift, V from, V to)
      : shift(shift), low(shift, from), high(shift, to), whole(low, high, to - from) {}

  TR_INLINE auto flat() const { return is_flat(low.z, high.offset - low.offset); }

  // The place with this share of the mass below it, which is at most a half: a guess, and one step
  // that triples its digits.
  TR_INLINE Place<V> quantile(V share) const {
    const V wanted = share * whole.mass, level = wanted / low.density;
    // So near the start, the density is all but level, and the Normal's quantile lacks the digits.
    const auto is_near = fma(level, abs(low.z), level) < (kSingle<V> ? 0x1p-9f : 0x1p-19f);
    const V offset = select(is_near, low.offset + level, rough_quantile(wanted));
    const V distance = select(is_near, level, offset - low.offset);
    const Point<V> guess(shift, offset);
    const V newton = (wanted - Piece<V>(low, guess, distance).mass) / guess.density;
    const V step = fma(newton * guess.z * 0.5f, newton, newton);
    return {offset + step, distance + step};
  }

 private:
  TR_INLINE V rough_quantile(V wanted) const {
    const V below = low.tail() + wanted, above = high.tail() + (whole.mass - wanted);
    const auto is_lower = (shift < 0) | ((shift == 0) & (below < above));
    const V beyond = select(is_lower, below, above), start = abs(shift);
    const V p = beyond * NormalTail<V>(shift).density();
    constexpr Real<V> kRarest = Real<V>(kSingle<V> ? 1e-15 : 1e-50);
    V outward = -normal_quantile(at_least(p, kRarest)) - start;
    if (any(p < kRarest)) outward = select(p < kRarest, far_offset(start, beyond), outward);
    return select(is_lower, -outward, outward);
  }

  // Solves exp(-energy) ratio(z) = beyond, where the ratio changes far more slowly.
  static TR_INLINE V far_offset(V start, V beyond) {
    const V capped = at_most(start, 0x1p40f);  // so that its square is in range
    V z = at_least(start, 8), energy{};
    for (int step = 0; step < 3; ++step) {
      energy = -log_of_normal(at_least(beyond * (z + 1 / (z + 2 / z)), kSmallestNormal<V>));
      z = sqrt(fma(capped, capped, energy * 2)) + (start - capped);
    }
    return energy * 2 / (start + z);
  }
};

}  // namespace torchreparam::math
