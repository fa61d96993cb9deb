// What the draw of Multinomial counts shares with their log-prob.
#pragma once

#include "cpu/rows/row.h"

namespace torchreparam::cpu {

// The weight of each class of a row, padded with zeros.
template <class T, class Form>
class WholeRow {
 public:
  explicit WholeRow(int64_t classes) : vectors_(round_up(classes, kPad) / kLanes<V>) {}

  // Returns whether no weight is negative. They go to `room`, if that is given.
  bool read(const Row<T, Form>& row, T* room = nullptr) {
    weights = room ? room : reinterpret_cast<T*>(vectors_.data());
    alignas(64) T buffer[kTile];
    V high = math::splat<V>(Form::template kLeastReference<T>), low{};
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      const T* entries = row.read(tile, buffer);
      for (int i = 0, size = row.size(tile); i < size; i += kLanes<V>) {
        high = math::larger(load<V>(entries + i), high);
        if (!Form::kIsLogits) low = math::smaller(load<V>(entries + i), low);
      }
    }
    reference = largest_lane(high);
    Doubles sums{};
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      T* const to = weights + tile * kTile;
      V sum{};
      row.for_each_weight(tile, row.read(tile, buffer), math::splat<V>(reference),
                          math::splat<V>(1),
                          [&](int i, V, V weight) __attribute__((always_inline)) {
                            store(to + i, weight);
                            sum += weight;
                          });
      sums += widened(sum);
    }
    total = sum_of_lanes(sums);
    return !math::any(low < 0);
  }

  T* weights;
  T reference;
  double total;  // with the digits of T

 private:
  using V = Vector<T>;

  std::vector<Aligned<T>> vectors_;
};

// Calls body(T{}, Form{}, begin, end) on ranges of `count` items that each take about `work`
// elements' time, and gathers the faults that it returns.
template <class Body>
uint32_t share_items(const Rows& rows, int64_t count, int64_t work, const Body& body) {
  Faults faults{0};
  with_types(rows, [&](auto real, auto form) {
    share(count, divide_up(kRowGrain, work + 1),
          [&](int64_t begin, int64_t end) { faults |= body(real, form, begin, end); });
  });
  return faults;
}

}  // namespace torchreparam::cpu
