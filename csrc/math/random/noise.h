// Each kind of noise from Philox's words, and the map from counters to elements.
//
// Sixteen consecutive counters make one block. A counter gives kDraws<V> draws, and its j-th draw
// is element 16 j + (counter mod 16) of the block. So any number of lanes that divides 16 stores
// whole vectors with no shuffle, and element i depends on the key and on i alone.
#pragma once

#include "math/formula.h"
#include "math/random/philox.h"

namespace torchreparam::math {

inline constexpr int kBlockCounters = 16;
template <class V>
inline constexpr int kDraws = kSingle<V> ? 4 : 2;
template <class V>
inline constexpr int kBlockElements = kBlockCounters * kDraws<V>;

template <class V>
struct Draws {
  V draw[kDraws<V>];
};

// (word + 1/2) / 2^32, rounded once: in [2^-33, 1], so its log is finite.
template <class V>
TR_INLINE V open_uniform(Bits<V> word) {
  const V low = fma(from_signed_word<V>(word & 0xFFFF), 0x1p-32, 0x1p-33);
  return fma(from_signed_word<V>(word >> 16), 0x1p-16, low);
}

// The same from a 64-bit number, for doubles: in [2^-65, 1].
template <class V>
TR_INLINE V open_uniform(Bits<V> high, Bits<V> low) {
  const V upper = from_signed_word<V>(high ^ 0x80000000) + 0x1p31;
  return (upper + open_uniform<V>(low)) * 0x1p-32;
}

// Box-Muller makes two draws from a uniform and an angle. A counter's words hold two such pairs for
// floats, and one for doubles. The three steps are apart so that a loop may run them apart.
template <class V>
inline constexpr int kPairs = kDraws<V> / 2;

template <class V>
TR_INLINE V radial_uniform(const Quad<Bits<V>>& words, int pair) {
  if constexpr (kSingle<V>) {
    return open_uniform<V>(words.word[2 * pair]);
  } else {
    return open_uniform<V>(words.word[0], words.word[1]);
  }
}

// Its root reaches 6.76 for floats and 9.49 for doubles, and so do the tails.
template <class V>
TR_INLINE V squared_radius(V uniform) {
  return log_of_normal(uniform) * -2;
}

// t in [-1, 1] picks a point of the right half circle, and the last word's top bit mirrors it.
template <class V>
TR_INLINE Direction<V> pair_of_draws(V squared_radius, const Quad<Bits<V>>& words, int pair) {
  const Bits<V> last = words.word[kSingle<V> ? 2 * pair + 1 : 3];
  V t = from_signed_word<V>(last << 1) * 0x1p-31f;
  if constexpr (!kSingle<V>) {
    t = fma(t, 0x1p-32, fma(from_signed_word<V>(words.word[2]), 0x1p-31, 0x1p-32));
  }
  const Bits<V> sign = (last & 0x80000000) << (kSingle<V> ? 0 : 32);
  const V radius = bit_cast<V>(to_bits(moderate_root(squared_radius)) ^ sign);
  const Direction<V> unit = direction(t);
  return {radius * unit.cosine, radius * unit.sine};
}

template <class V>
TR_INLINE Draws<V> normal_draws(const Quad<Bits<V>>& words) {
  Draws<V> draws;
  TR_UNROLL
  for (int pair = 0; pair < kPairs<V>; ++pair) {
    const auto [a, b] = pair_of_draws(squared_radius(radial_uniform<V>(words, pair)), words, pair);
    draws.draw[2 * pair] = a;
    draws.draw[2 * pair + 1] = b;
  }
  return draws;
}

// Uniform on [-1, 1], and never 0. A draw's first word gives the sign by its top bit, and the size
// by the rest. The size reaches down to 2^-32 for floats, and to 2^-64 for doubles.
template <class V>
TR_INLINE Draws<V> signed_uniform_draws(const Quad<Bits<V>>& words) {
  Draws<V> draws;
  TR_UNROLL
  for (int j = 0; j < kDraws<V>; ++j) {
    const Bits<V> first = words.word[kSingle<V> ? j : 2 * j], rest = first & 0x7FFFFFFF;
    V half;
    if constexpr (kSingle<V>) {
      half = open_uniform<V>(rest);
    } else {
      half = open_uniform<V>(rest, words.word[2 * j + 1]);
    }
    draws.draw[j] =
        bit_cast<V>(to_bits(half * 2) ^ ((first & 0x80000000) << (kSingle<V> ? 0 : 32)));
  }
  return draws;
}

// Minus the log of a uniform on (0, 1), which is half of the noise if that is positive, and else 1
// plus that half. So both ends have every bit of a word.
template <class V>
TR_INLINE V exponential_of_signed(V noise) {
  const V half = noise * 0.5f, base = select(noise < 0, splat<V>(1), 0), uniform = base + half;
  const V rounded_off = (base - uniform) + half;
  return -log_of_normal(uniform) - rounded_off;
}

template <Noise kKind, class V>
TR_INLINE Draws<V> draws_of(const Quad<Bits<V>>& words) {
  if constexpr (kKind == Noise::kNormal) return normal_draws<V>(words);
  if constexpr (kKind == Noise::kSignedUniform) return signed_uniform_draws<V>(words);
}

}  // namespace torchreparam::math
