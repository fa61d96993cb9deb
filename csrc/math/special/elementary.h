// Elementary functions. The tests hold each to the bound given here, on every lane type.
#pragma once

#include "math/special/polynomials.h"

namespace torchreparam::math {

template <class V>
inline constexpr int kFractionBits = kSingle<V> ? 23 : 52;
template <class V>
inline constexpr int kExponentBias = kSingle<V> ? 127 : 1023;

inline constexpr double kLog2 = 0.69314718055994530942, kLogRootTwoPi = 0.91893853320467274178;

// log 2 in two parts. The first is short enough that its product with an exponent is exact.
template <class V>
inline constexpr Real<V> kLog2High = Real<V>(kSingle<V> ? 0x1.62e4p-1 : 0x1.62e42feep-1);
template <class V>
inline constexpr Real<V> kLog2Low =
    Real<V>(kSingle<V> ? 1.4286068203094172e-6 : 1.9082149292705877e-10);

// Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
template <class V>
inline constexpr Real<V> kRounder = Real<V>(kSingle<V> ? 0x1.8p23 : 0x1.8p52);

// Any x, subnormal results included. Within 1.5 ulp.
template <class V>
TR_INLINE V exp(V x) {
  x = at_most(at_least(x, kSingle<V> ? -105 : -746), kSingle<V> ? 89 : 710);
  const V rounded = fma(x, 1.4426950408889634, kRounder<V>);
  const V n = rounded - kRounder<V>;
  const V r = fma(n, -kLog2Low<V>, fma(n, -kLog2High<V>, x));
  const V fraction = fma(r * r, exp_remainder(r), r) + 1;
  // 2^n may be out of range where the result is not, so it comes as two factors.
  const Bits<V> both = to_bits(rounded) + 2 * kExponentBias<V>, first = both >> 1;
  return fraction * bit_cast<V>(first << kFractionBits<V>) *
         bit_cast<V>((both - first) << kFractionBits<V>);
}

// exp rounds to 0 from here down.
template <class V>
inline constexpr Real<V> kExpIsZero = Real<V>(kSingle<V> ? -105.3 : -746.5);

// The same for x <= 0 or NaN, in two thirds of the operations. Within 1.5 ulp.
template <class V>
TR_INLINE V exp_of_non_positive(V x) {
  // 2^(n + shift) is a normal number wherever the result is not 0. At the bound its bits are those
  // of 0, so a masked class meets no subnormal, which would be slow on some CPUs.
  constexpr Real<V> kBiased = kRounder<V> + (kExponentBias<V> + (kSingle<V> ? 25 : 54));
  constexpr Real<V> kUnshift = Real<V>(kSingle<V> ? 0x1p-25 : 0x1p-54);
  x = at_least(x, kExpIsZero<V>);
  const V rounded = fma(x, 1.4426950408889634, kBiased);
  const V n = rounded - kBiased;
  const V r = fma(n, -kLog2Low<V>, fma(n, -kLog2High<V>, x));
  const V power = bit_cast<V>(to_bits(rounded) << kFractionBits<V>);
  return fma(fma(r * r, exp_remainder(r), r), power, power) * kUnshift;
}

// log(x 2^shift) for a finite x that is at least the smallest normal number. Within 1.5 ulp.
template <class V>
TR_INLINE V log_of_normal(V x, V shift = splat<V>(-0.0)) {
  // x = 2^n (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
  const Bits<V> lowest = to_bits(splat<V>(0.70710678118654752)), one = to_bits(splat<V>(1));
  const Bits<V> biased = (to_bits(x) + (one - lowest)) >> kFractionBits<V>;
  const V f = bit_cast<V>(to_bits(x) + one - (biased << kFractionBits<V>)) - 1;
  const V n = from_signed_word<V>(biased - kExponentBias<V>) + shift;
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f, so the leading term is exact.
  const V s = moderate_quotient(f, f + 2), square = s * s;
  const V correction = fma(s, fma(square, atanh_remainder(square), -f), n * kLog2Low<V>);
  return fma(n, kLog2High<V>, f + correction);
}

// Any x. Within 1.5 ulp.
template <class V>
TR_INLINE V log(V x) {
  const auto small_or_nan = !(x >= kSmallestNormal<V>);
  if (!TR_RARELY(small_or_nan | (x == kInfinity<V>))) return log_of_normal(x);
  const auto subnormal = x < kSmallestNormal<V>;
  V result = log_of_normal(select(subnormal, x * 0x1p54f, x), select(subnormal, splat<V>(-54), 0));
  result = select(x < kInfinity<V>, result, x);
  result = select(x != 0, result, -kInfinity<V>);
  return select(x >= 0, result, kNaN<V>);
}

// log(a / b), also where the ratio is out of range. NaN if either is negative.
template <class V>
TR_INLINE V log_of_ratio(V a, V b) {
  const V ratio = a / b;
  const auto small_or_nan = !(ratio >= kSmallestNormal<V>);
  const auto unusual = small_or_nan | (ratio == kInfinity<V>) | (b < 0);
  if (!TR_RARELY(unusual)) return log_of_normal(ratio);
  return select(unusual, log(a) - log(b), log_of_normal(ratio));
}

// exp(x) - 1 with all its digits, given exp(x). Within 4.5 ulp.
template <class V>
TR_INLINE V less_one(V x, V exp_of_x) {
  return select(abs(x) < 0.34f, fma(x * x, exp_remainder(x), x), exp_of_x - 1);
}

// exp(x) - 1 - x with all its digits, given exp(x) - 1.
template <class V>
TR_INLINE V above_tangent(V x, V exp_less_one) {
  return select(abs(x) < 0.34f, x * x * exp_remainder(x), exp_less_one - x);
}

// log(1 + excess) with all its digits, given that sum, rounded, as a normal number. Within 3 ulp.
template <class V>
TR_INLINE V log_near_one(V sum, V excess) {
  return log_of_normal(sum) + select(abs(excess) < 0.5f, excess - (sum - 1), 0);
}

// The same for a quotient that may be out of range, given a difference of logs that never is.
template <class V>
TR_INLINE V log_of_quotient(V quotient, V excess, V rough) {
  constexpr Real<V> kFar = 0x1p40;
  return select((quotient > 1 / kFar) & (quotient < kFar), log_near_one(quotient, excess), rough);
}

// log(1 + x) for x in [0, 1], as `softplus` takes it.
template <class V>
TR_INLINE V log1p(V x) {
  return fma(x * x, log1p_remainder(x), x);
}

// log(1 + exp(x)), given exp(-|x|). Within 4.5 ulp.
template <class V>
TR_INLINE V softplus(V x, V odds) {
  return at_least(x, 0) + log1p(odds);
}

template <class V>
struct Direction {
  V cosine, sine;
};

// The angle t pi/2, for t in [-1, 1]. Each within 3.5 ulp.
template <class V>
TR_INLINE Direction<V> direction(V t) {
  const V square = t * t;
  return {(1 - t) * (1 + t) * cosine_quotient(square), t * sine_quotient(square)};
}

}  // namespace torchreparam::math
