// What the loops over pairs of rows share.
#pragma once

#include "cpu/rows/row.h"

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

// Calls body(job, begin, end) on ranges of `units` that hold all the pairs, where a side's gradient
// is summed. Each range but the first adds to sums of its own, and those are added up in order. The
// cut depends on the shapes alone, and so do the bits.
template <class Body>
void share_summed(const PairGradient& job, int64_t units, const Body& body) {
  const auto sums_of = [](const SideGradient& side) {
    int64_t count = side.summed;
    for (int dim = 0; side.summed && dim < side.rows.dims; ++dim) {
      count += (side.rows.sizes[dim] - 1) * side.rows.strides[dim];
    }
    return count;
  };
  const int64_t of_p = sums_of(job.of_p), of_q = sums_of(job.of_q);
  // The copies stay small beside the work.
  const int64_t least_work = std::max(kRowGrain, 16 * (of_p + of_q));
  const int64_t elements = job.pairs.p.count * job.pairs.p.classes();
  const int64_t parts = std::clamp<int64_t>(elements / least_work, 1, std::min<int64_t>(units, 64));
  std::vector<double> copies((parts - 1) * (of_p + of_q));
  const auto copy = [&](int64_t part) { return copies.data() + (part - 1) * (of_p + of_q); };
  share(parts, 1, [&](int64_t begin, int64_t end) {
    PairGradient own = job;
    for (int64_t part = begin; part < end; ++part) {
      if (part > 0 && of_p > 0) own.of_p.rows.data = copy(part);
      if (part > 0 && of_q > 0) own.of_q.rows.data = copy(part) + of_p;
      body(own, units * part / parts, units * (part + 1) / parts);
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < of_p; ++i) static_cast<double*>(job.of_p.rows.data)[i] += copy(part)[i];
    for (int64_t i = 0; i < of_q; ++i)
      static_cast<double*>(job.of_q.rows.data)[i] += copy(part)[of_p + i];
  }
}

}  // namespace torchreparam::cpu
