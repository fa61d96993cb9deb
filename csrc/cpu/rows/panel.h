// Short rows, a vector of them at a time.
#pragma once

#include "cpu/rows/row.h"
#include "cpu/rows/turn.h"

namespace torchreparam::cpu {

// Whole panels, in either working dtype.
constexpr int64_t rows_per_tile(int64_t classes) { return kTile / classes / kPad * kPad; }
static_assert(rows_per_tile(kShortClasses) > 0);

inline constexpr int kWide = kLanes<Doubles>;

// As many rows as there are lanes, turned so that each class is a vector. It is their reader, and
// the writer of their gradient: with options, its entries are scaled logits whose largest is 0.
template <class T, class Form>
struct Panel {
  using V = Vector<T>;
  static constexpr int kRows = kLanes<V>;

  // `tile` holds `rows` rows of `all`, from the row `first` on. Further lanes repeat the last.
  Panel(const Rows& all, int64_t first, const T* tile, int rows, bool with_moment, Faults& faults)
      : has_options(Form::kIsLogits && all.options.are_given()) {
    const int classes = all.classes();
    turn(tile, rows, classes, entries);
    V high = math::splat<V>(Form::template kLeastReference<T>), low{}, sum{};
    for (int k = 0; k < classes; ++k) {
      high = math::larger(entries[k], high);
      if (!Form::kIsLogits) low = math::smaller(entries[k], low);
    }
    if (math::any(low < 0)) faults |= kNegativeWeight;
    if (has_options) {
      apply(all.options, first, rows, classes);
      high = V{};
    }
    // Four at a time, which hides their latency. Those past the last class repeat it.
    using math::twin;
    const auto highs = twin(twin(high, high), twin(high, high));
    for (int k = 0; k < classes; k += 4) {
      const auto at = [&](int next) { return entries[std::min(k + next, classes - 1)]; };
      const auto [front, back] = Form::weight(twin(twin(at(0), at(1)), twin(at(2), at(3))), highs);
      store(weights[k], front.a), store(weights[k + 1], front.b);
      store(weights[k + 2], back.a), store(weights[k + 3], back.b);
    }
    for (int k = 0; with_moment && k < classes; ++k) {
      sum = math::fma(load<V>(weights[k]), Form::bounded_log_weight(entries[k], high), sum);
    }
    store(reference, high);
    store(moment, sum);
    Doubles running[kRows / kWide] = {};
    for (int k = 0; k < classes; ++k) {
      TR_UNROLL
      for (int lane = 0; lane < kRows; lane += kWide) {
        store(sums[k] + lane, running[lane / kWide] += load_wide(weights[k] + lane));
      }
    }
    for (int lane = 0; lane < kRows; lane += kWide) {
      const Doubles all = load<Doubles>(sums[classes - 1] + lane);
      store(total + lane, all);
      if (math::any(!(all > 0))) faults |= kNoMass;
    }
  }

  void take_logs() {
    for (int lane = 0; lane < kRows; lane += kWide) {
      const math::Mass<Doubles> mass{{}, load<Doubles>(total + lane), load_wide(moment + lane)};
      const Doubles log = math::log_total(mass);
      store(log_total + lane, log);
      store(entropy + lane, math::entropy(mass, log));
    }
  }

  // The class is the number of running sums that don't exceed the threshold.
  void draw(const double* uniforms, int classes, int64_t* index) const {
    for (int lane = 0; lane < kRows; lane += kWide) {
      const Doubles threshold =
          math::threshold(load<Doubles>(uniforms + lane), load<Doubles>(total + lane));
      math::DoubleMask count{};
      for (int k = 0; k + 1 < classes; ++k) count -= load<Doubles>(sums[k] + lane) <= threshold;
      store(index + lane, count);
    }
  }

  // Writes the gradient of the given entries to a whole panel. of_class(k) is that of `entries[k]`.
  template <class OfClass>
  TR_INLINE void put_gradient(int classes, T* to, OfClass of_class) const {
    V found[kShortClasses];
    for (int k = 0; k < classes; ++k) {
      found[k] = of_class(k);
      if (has_options) found[k] = math::select(keeps(k), found[k] * scale, 0);
    }
    turn_back(found, kRows, classes, to);
  }

  V entries[kShortClasses];
  alignas(64) T weights[kShortClasses][kRows];
  alignas(64) double sums[kShortClasses][kRows];
  T reference[kRows], moment[kRows];
  double total[kRows], log_total[kRows], entropy[kRows];

 private:
  void apply(const RowOptions& options, int64_t first, int rows, int classes) {
    for (int lane = 0; lane < kRows; ++lane) {
      const int64_t row = first + std::min(lane, rows - 1);
      scale[lane] = options.scale[row];
      for (int word = 0; word < math::words_for(classes); ++word) {
        kept[word][lane] = options.kept ? options.kept_of(row)[word] : ~0u;
      }
    }
    V high = math::splat<V>(Form::template kLeastReference<T>);
    for (int k = 0; k < classes; ++k) {
      entries[k] = math::select(keeps(k), entries[k], Form::template kMasked<T>);
      high = math::larger(entries[k], high);
    }
    for (int k = 0; k < classes; ++k) entries[k] = (entries[k] - high) * scale;
  }

  TR_INLINE auto keeps(unsigned k) const {
    return (kept[k / math::kWordClasses] & (1u << k % math::kWordClasses)) != 0;
  }

  bool has_options;
  V scale{};
  math::Bits<V> kept[math::words_for(kShortClasses)]{};
};

}  // namespace torchreparam::cpu
