// The mass of a long row, by bins of the log-weight, from one pass.
//
// A bin is 1/32 of an octave. A weight is its bin's factor times the exponential of a small rest,
// so a short series gives it to 2^-48, and each factor is applied once, to the bin's sum.
#pragma once

#include <array>

#include "cpu/rows/row.h"

namespace torchreparam::cpu {

class Histogram {
 public:
  // Fewer classes don't pay for the bins. With more, those past the last bin could weigh as much as
  // a limit's slack.
  static bool suits(int64_t classes) { return classes >= 2 * kBins && classes <= 1 << 22; }

  Histogram(double largest, double scale) : axis_{largest, scale} {}

  // Of a tile whose largest logit is `high`.
  bool leaves_out(double high) const { return bin_of(high) == kBins; }

  // `count` is padded.
  template <class T>
  void add(const T* entries, int count) {
    alignas(64) double rests[kTile], bins[kTile];
    const Axis axis = axis_;  // a copy, which the stores can't alias
#pragma GCC unroll 4
    for (int i = 0; i < count; i += kWide) {
      const Doubles log_weight = axis.log_weight(load_wide(entries + i)), bin = bin_at(log_weight);
      store(rests + i, math::fma(bin - math::kRounder<Doubles>, kWidth, log_weight));
      store(bins + i, bin);
    }
    // The series is here to keep the vector units busy while the sums are loaded and stored.
#pragma GCC unroll 2
    for (int i = 0; i < count; i += kWide) {
      const Doubles rest = load<Doubles>(rests + i), square = rest * rest;
      const Doubles high = math::fma(rest, 1.0 / 120, 1.0 / 24),
                    low = math::fma(rest, 1.0 / 6, 0.5);
      const Doubles weight = math::fma(square, math::fma(square, high, low), rest + 1);
      TR_UNROLL
      for (int lane = 0; lane < kWide; ++lane) sums_[index_of(bins[i + lane])] += weight[lane];
    }
  }

  // The bin in which the mass, from the largest logit down, reaches needed_of(that of all).
  struct Boundary {
    int bin;
    double needed;  // of its own classes
  };

  template <class Needed>
  Boundary boundary(Needed needed_of) {
    double factors[kPerOctave], sum = 0;
    for (int i = 0; i < kPerOctave; ++i) factors[i] = math::exp(-i * kWidth);
    for (int bin = 0; bin < kBins; ++bin) {
      sums_[bin] = sum += sums_[bin] * factors[bin % kPerOctave];
      factors[bin % kPerOctave] /= 2;
    }
    const double needed = std::min(needed_of(sum), sum);
    const int bin = std::lower_bound(&sums_[0], &sums_[kBins - 1], needed) - &sums_[0];
    return {bin, bin > 0 ? needed - sums_[bin - 1] : needed};
  }

  int bin_of(double entry) const {
    return index_of(bin_at(axis_.log_weight(math::splat<Doubles>(entry)))[0]);
  }

  // A whole number is the middle of its bin.
  double logit_at(double bin) const { return axis_.largest - bin * kWidth / axis_.scale; }

 private:
  static constexpr int kWide = kLanes<Doubles>, kPerOctave = 32, kBins = 64 * kPerOctave;
  static constexpr double kWidth = 0.69314718055994531 / kPerOctave;

  struct Axis {
    double largest, scale;

    TR_INLINE Doubles log_weight(Doubles entry) const {
      return math::at_least((entry - largest) * scale, -kBins * kWidth);
    }
  };

  // In the low bits of a double.
  static TR_INLINE Doubles bin_at(Doubles log_weight) {
    return math::fma(log_weight, -1 / kWidth, math::kRounder<Doubles>);
  }

  static TR_INLINE uint32_t index_of(double bin) { return math::to_bits(bin); }

  const Axis axis_;
  std::array<double, kBins + 1> sums_{};  // the last is for all that is too light to count
};

}  // namespace torchreparam::cpu
