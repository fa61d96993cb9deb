// The classes that a row keeps, and where a filter cuts them off.
//
// A kept set is a bit for each class, in words of 32. Rank order is by logit, then by lower index.
#pragma once

#include "math/rows/categorical.h"

namespace torchreparam::math {

inline constexpr int kWordClasses = 32;

TR_INLINE constexpr int64_t words_for(int64_t classes) {
  return (classes + kWordClasses - 1) / kWordClasses;
}

TR_INLINE bool is_kept(const uint32_t* kept, uint64_t index) {
  return !kept || kept[index / kWordClasses] >> index % kWordClasses & 1;
}

// Four bools, which lie in the bytes of a word, as its four lowest bits.
TR_INLINE uint32_t bits_of_bools(uint32_t bytes) { return (bytes & 0x01010101) * 0x01020408 >> 24; }

// The lowest `count` of a word's ones. The count is left as how many more were wanted.
TR_INLINE uint32_t take_lowest(uint32_t word, int64_t& count) {
  uint32_t rest = word;
  for (; rest != 0 && count > 0; --count) rest &= rest - 1;
  return word ^ rest;
}

// What one row's filters ask for. Each is off at its default.
struct Limits {
  double top_k = kInfinity<double>, top_p = 1, min_p = 0;

  // A share that falls short of its limit by no more than this meets it. So probabilities of 1/2
  // and 1/4 meet a top_p of 3/4, however their logs were rounded.
  static constexpr double kSlack = 0x1p-40;

  TR_INLINE double needed_mass(double total) const {
    return larger(top_p * (1 - kSlack) * total, kSmallestNormal<double>);
  }
};

// It keeps each class whose logit is above `entry`, and the first `ties` of those that equal it.
template <class T>
struct Cutoff {
  static constexpr int64_t kAllTies = std::numeric_limits<int64_t>::max();

  T entry = -kInfinity<T>;
  int64_t ties = 0;

  // With as many ties, each of this weight, as it takes to make up what is `needed`.
  static TR_INLINE Cutoff reaching(T entry, double weight, double needed) {
    return {entry, int64_t(smaller(std::ceil(needed / weight), 0x1p62))};
  }

  // Of the classes with at least `min_p` times the probability of the largest.
  static TR_INLINE Cutoff within(double min_p, T largest, double scale) {
    const double gap = (log(min_p) - Limits::kSlack) / scale;
    if (!(largest + gap >= Logits::kLeastReference<T>)) return {};
    const T nearest = T(largest + gap);
    return {nearest, double(nearest) - largest >= gap ? kAllTies : 0};
  }

  TR_INLINE Cutoff stricter(const Cutoff& other) const {
    return entry > other.entry || (entry == other.entry && ties < other.ties) ? *this : other;
  }
};

}  // namespace torchreparam::math
