// Standard Normal noise by Box-Muller, and the map from counters to elements.
//
// Sixteen consecutive counters make one block. A counter gives kDraws<V> draws, and its j-th draw
// is element 16 j + (counter mod 16) of the block. So any number of lanes that divides 16 stores
// whole vectors with no shuffle, and element i depends on the key and on i alone.
#pragma once

#include "math/elementary.h"
#include "math/philox.h"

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

// t in [-1, 1] picks a point of the right half circle, and the sign bit of `side` mirrors it.
template <class V>
TR_INLINE Direction<V> box_muller(V uniform, V t, Bits<V> side) {
  const V length = sqrt(log_of_normal(uniform) * -2);
  const V radius = bit_cast<V>(to_bits(length) ^ (side & to_bits(splat<V>(-0.0))));
  const Direction<V> unit = direction(t);
  return {radius * unit.cosine, radius * unit.sine};
}

// The tails reach 6.76 for floats and 9.49 for doubles.
template <class V>
TR_INLINE Draws<V> normal_draws(const Quad<Bits<V>>& words) {
  const Bits<V>* word = words.word;
  if constexpr (kSingle<V>) {
    const auto [a, b] =
        box_muller(open_uniform<V>(word[0]), from_signed_word<V>(word[1] << 1) * 0x1p-31f, word[1]);
    const auto [c, d] =
        box_muller(open_uniform<V>(word[2]), from_signed_word<V>(word[3] << 1) * 0x1p-31f, word[3]);
    return {{a, b, c, d}};
  } else {
    const V t = fma(from_signed_word<V>(word[3] << 1), 0x1p-63,
                    fma(from_signed_word<V>(word[2]), 0x1p-31, 0x1p-32));
    const auto [a, b] = box_muller(open_uniform<V>(word[0], word[1]), t, word[3] << 32);
    return {{a, b}};
  }
}

}  // namespace torchreparam::math
