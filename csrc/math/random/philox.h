// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3",
// 2011): 128 random bits from a 128-bit counter and a 64-bit key.
#pragma once

#include "math/lanes.h"

namespace torchreparam::math {

// All that a draw depends on: Philox's key, then the upper half of its counter.
struct Key {
  uint32_t word[4];
};

template <class Words>
struct Quad {
  Words word[4];
};

// Words 1 and 3 meet a product's high words, so they go through the rounds with the same lanes
// swapped. Each round swaps those of all four words again, and ten such swaps cancel.
template <class Words, int kQuads>
TR_INLINE void swap_odd_words(Quad<Words> (&quads)[kQuads]) {
  TR_UNROLL
  for (Quad<Words>& x : quads) {
    x = {{x.word[0], as_high_words(x.word[1]), x.word[2], as_high_words(x.word[3])}};
  }
}

// Philox's key, which gives the two words of each round.
struct RoundKeys {
  static constexpr int kRounds = 10;

  uint32_t first, second;

  TR_INLINE RoundKeys operator[](int round) const {
    return {first + round * 0x9E3779B9u, second + round * 0xBB67AE85u};
  }
};

// Turns counters into random words, in place, one counter in each lane. A lane of 64 bits holds its
// word in the low half. The quads take each round together, so that one hides another's latency.
// `keys` is RoundKeys, or an array of those of each round.
template <class Words, int kQuads, class Keys>
TR_INLINE void philox(Quad<Words> (&quads)[kQuads], const Keys& keys) {
  swap_odd_words(quads);
  TR_UNROLL
  for (int round = 0; round < RoundKeys::kRounds; ++round) {
    const auto [key0, key1] = keys[round];
    TR_UNROLL
    for (Quad<Words>& x : quads) {
      const Product<Words> a = multiply_wide(x.word[0], 0xD2511F53u);
      const Product<Words> b = multiply_wide(x.word[2], 0xCD9E8D57u);
      x = {{b.high ^ (x.word[1] ^ key0), b.low, a.high ^ (x.word[3] ^ key1), a.low}};
    }
  }
  swap_odd_words(quads);
}

template <class Words, int kQuads>
TR_INLINE void philox(Quad<Words> (&quads)[kQuads], uint32_t key0, uint32_t key1) {
  philox(quads, RoundKeys{key0, key1});
}

// The counters first, first + 1, ..., one in each lane of V. `first` is a multiple of the number of
// lanes, so no lane carries into the second word.
template <class V>
TR_INLINE Quad<Bits<V>> counters(const Key& key, uint64_t first) {
  Bits<V> lanes{};
  if constexpr (kLanes<V> > 1) {
    for (int lane = 0; lane < kLanes<V>; ++lane) lanes[lane] = lane;
  }
  const Bits<V> zero{};
  return {{lanes + uint32_t(first), zero + uint32_t(first >> 32), zero + key.word[2],
           zero + key.word[3]}};
}

template <class V>
TR_INLINE Quad<Bits<V>> random_words(const Key& key, uint64_t first) {
  Quad<Bits<V>> quads[] = {counters<V>(key, first)};
  philox(quads, key.word[0], key.word[1]);
  return quads[0];
}

}  // namespace torchreparam::math
