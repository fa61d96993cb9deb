// Gamma draws, by the method of Marsaglia and Tsang ("A simple method for generating gamma
// variables", 2000), as relative logs: see math/special/gamma_slope.h.
//
// Element i takes its attempts from the counters whose index is i, and whose third word is the
// key's xor the number of the counter: one for each attempt with floats, and two with doubles. So
// it depends on the key, its concentration and i alone. At least 95% of attempts are accepted.
#pragma once

#include "math/random/noise.h"

namespace torchreparam::math {

// A smaller concentration draws as this one does, so that the relative log stays finite.
template <class V>
inline constexpr Real<V> kLeastConcentration = Real<V>(kSingle<V> ? 0x1p-100 : 0x1p-900);

// What an attempt gives if it is rejected. No draw is infinite, and a NaN is accepted.
template <class V>
inline constexpr Real<V> kRejected = kInfinity<V>;

// The random numbers of one attempt. The last two are signed uniforms.
template <class V>
struct GammaNoise {
  V normal, to_accept, to_shrink;
};

template <class V>
TR_INLINE GammaNoise<V> gamma_noise(const Key& key, Bits<V> index_low, uint32_t index_high,
                                    uint32_t attempt) {
  constexpr int kCounters = kSingle<V> ? 1 : 2;
  const Bits<V> zero{};
  Quad<Bits<V>> quads[kCounters];
  for (int i = 0; i < kCounters; ++i) {
    const uint32_t third = key.word[2] ^ (attempt * kCounters + i);
    quads[i] = {{index_low, zero + index_high, zero + third, zero + key.word[3]}};
  }
  philox(quads, key.word[0], key.word[1]);
  const Draws<V> uniforms = signed_uniform_draws<V>(quads[kCounters - 1]);
  return {normal_draws<V>(quads[0]).draw[0], uniforms.draw[kDraws<V> - 2],
          uniforms.draw[kDraws<V> - 1]};
}

// Below a concentration of 1, the draw is that of a + 1 times a uniform to the power 1 / a.
template <class V>
TR_INLINE V gamma_attempt(V concentration, const GammaNoise<V>& noise) {
  const V a = at_most(at_least(concentration, kLeastConcentration<V>), 1 / kLeastConcentration<V>);
  const V offset = select(a < 1, splat<V>(2.0 / 3), -1.0 / 3), d = a + offset;
  // The proposal is d (1 + step)^3.
  const V step = noise.normal / sqrt(d * 9), root = 1 + step;
  const V log_cube = log_near_one(root, step) * 3;
  const V cube_less_one = step * fma(step, step + 3, 3);
  const V allowed = fma(noise.normal * 0.5f, noise.normal, exponential_of_signed(noise.to_accept));
  const auto is_rejected = (root <= 0) | (d * above_tangent(log_cube, cube_less_one) > allowed);
  const V inverse = 1 / a, excess = offset * inverse;
  V t = log_cube + log_near_one(1 + excess, excess);
  if (any(a < 1)) t -= select(a < 1, exponential_of_signed(noise.to_shrink) * inverse, 0);
  return select(concentration >= 0, select(is_rejected, splat<V>(kRejected<V>), t), kNaN<V>);
}

}  // namespace torchreparam::math
