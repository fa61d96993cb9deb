// Cuts a map into boxes, the units of work for a thread. The cut depends on the map alone, so
// every sum is taken in the same order whatever the number of threads.
#pragma once

#include "cpu/tile.h"

namespace torchreparam::cpu {

// A box's rows are about this long, if the map's are: a page of floats.
inline constexpr int kRun = 2 * kTile;
// The elements of an ordinary box, and the fewest that are worth a thread.
inline constexpr int64_t kBoxElements = 16 * kTile;

struct Box {
  int dims;
  int64_t piece[kMaxDims];  // its place among the boxes, in each dimension
  int64_t start[kMaxDims];
  int64_t extents[kMaxDims];
  int64_t elements;

  int64_t offset(const int64_t* strides) const {
    int64_t sum = 0;
    for (int dim = 0; dim < dims; ++dim) sum += start[dim] * strides[dim];
    return sum;
  }

  Layout layout(const int64_t* strides) const { return {dims, extents, strides}; }
};

class Partition {
 public:
  explicit Partition(const Map& map) : map_(map) {
    std::fill_n(extents_, map.dims, 1);
    grow(kRun, [](int) { return true; });
    // Boxes that share a sum each keep a partial one, so they reach far along a summed dimension.
    const int64_t all = map.elements();
    grow(std::max({kBoxElements, std::min(8 * kBoxElements, all / 4), all / 256}),
         [&](int dim) { return repeats(map.input_count, map.operand_count(), dim); });
    grow(kBoxElements, [&](int dim) { return repeats(0, map.input_count, dim); });
    grow(kBoxElements, [](int) { return true; });
    for (int dim = 0; dim < map.dims; ++dim) {
      boxes_ *= pieces_[dim] = divide_up(map.sizes[dim], extents_[dim]);
    }
  }

  int64_t boxes() const { return boxes_; }
  int64_t pieces(int dim) const { return pieces_[dim]; }

  Box box(int64_t index) const {
    Box box;
    box.dims = map_.dims;
    box.elements = 1;
    for (int dim = 0; dim < map_.dims; index /= pieces_[dim++]) {
      box.piece[dim] = index % pieces_[dim];
      box.start[dim] = box.piece[dim] * extents_[dim];
      box.elements *= box.extents[dim] = std::min(extents_[dim], map_.sizes[dim] - box.start[dim]);
    }
    return box;
  }

 private:
  bool repeats(int first_operand, int end_operand, int dim) const {
    return std::any_of(map_.operands + first_operand, map_.operands + end_operand,
                       [&](const Operand& each) { return each.data && each.strides[dim] == 0; });
  }

  template <class Chosen>
  void grow(int64_t limit, Chosen chosen) {
    for (int dim = 0; dim < map_.dims; ++dim) {
      if (extents_[dim] == map_.sizes[dim] || !chosen(dim)) continue;
      const int64_t others = elements_ / extents_[dim];
      int64_t extent = limit / others;
      // A multiple of 64 starts every box on a whole block of noise.
      if (extent >= 64 && extent < map_.sizes[dim]) extent -= extent % 64;
      extents_[dim] = std::clamp(extent, extents_[dim], map_.sizes[dim]);
      elements_ = others * extents_[dim];
    }
  }

  const Map& map_;
  int64_t extents_[kMaxDims];
  int64_t pieces_[kMaxDims];
  int64_t elements_ = 1;
  int64_t boxes_ = 1;
};

}  // namespace torchreparam::cpu
