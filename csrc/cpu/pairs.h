// What the loops over pairs of rows share.
#pragma once

#include "cpu/row.h"

namespace torchreparam::cpu {

uint32_t find_short_kl(const RowPairs& pairs, void* kl);
void differentiate_short(const PairGradient& job);

inline Layout layout_of(const Rows& rows) { return {rows.dims, rows.sizes, rows.strides}; }

// Takes tiles of one side's gradient, at positions that count through all the pairs.
class GradientSink {
 public:
  explicit GradientSink(const SideGradient& side) : side_(side) {
    if (is_wanted()) layout_ = layout_of(side.rows);
  }

  bool is_wanted() const { return side_.rows.data; }

  // Where to compute a tile: in place if it can be, and else in `buffer`.
  template <class T>
  T* target(int64_t position, bool is_whole, T* buffer) const {
    const bool direct = is_wanted() && is_whole && !side_.summed && side_.rows.dtype == kDType<T>;
    return direct ? static_cast<T*>(side_.rows.data) + position : buffer;
  }

  template <class T>
  void take(const T* buffer, int64_t position, int count) const {
    if (side_.summed) {
      add_tile(buffer, static_cast<double*>(side_.rows.data), layout_, position, count);
    } else if (is_wanted()) {
      write_tile(buffer, side_.rows.data, side_.rows.dtype, layout_, position, count);
    }
  }

 private:
  const SideGradient& side_;
  Layout layout_;
};

}  // namespace torchreparam::cpu
