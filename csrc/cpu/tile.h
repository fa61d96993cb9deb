// A tile is a short contiguous array of floats or doubles. Formulas see nothing else: this file
// moves elements between tiles and tensors of any dtype and strides.
#pragma once

#include <algorithm>

#include "loops/map.h"

namespace torchreparam::cpu {

using math::kLanes;
using math::Vector;

// Long enough to hide the bookkeeping, and short enough that all of a pass's tiles stay in L1.
inline constexpr int kTile = 512;
// Tiles are processed in whole multiples of this, so their buffers are padded to one.
inline constexpr int kPad = kLanes<math::Floats>;

template <class V>
TR_INLINE V load(const void* from) {
  V x;
  memcpy(&x, from, sizeof(V));
  return x;
}

template <class V>
TR_INLINE void store(void* to, V x) {
  memcpy(to, &x, sizeof(V));
}

TR_INLINE math::Doubles load_wide(const double* from) { return load<math::Doubles>(from); }
TR_INLINE math::Doubles load_wide(const float* from) {
  return math::widen(load<Vector<float, kLanes<math::Doubles>>>(from));
}

// Where each element of a box lies in one operand. Positions count through the box from its
// innermost dimension.
struct Layout {
  int dims;  // at least 2
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];

  Layout() {}
  Layout(int box_dims, const int64_t* extents, const int64_t* box_strides);

  bool is_one_run() const { return strides[0] == 1 && sizes[1] == 1; }

  // The offset of `position` if `count` elements from there lie side by side, else -1.
  int64_t contiguous_offset(int64_t position, int count) const {
    if (strides[0] != 1) return -1;
    if (position + count <= sizes[0]) return position;
    if (position % sizes[0] + count > sizes[0]) return -1;
    int64_t offset = 0;
    for (int dim = 0; dim < dims; position /= sizes[dim++]) {
      offset += position % sizes[dim] * strides[dim];
    }
    return offset;
  }

  // Cuts `count` elements from `position` into rectangles of the two innermost dimensions, and
  // calls visit(offset, elements before it, rows, columns) on each.
  template <class Visit>
  void for_each_rectangle(int64_t position, int64_t count, Visit visit) const {
    int64_t index[kMaxDims], offset = 0;
    for (int dim = 0; dim < dims; position /= sizes[dim++]) {
      index[dim] = position % sizes[dim];
      offset += index[dim] * strides[dim];
    }
    for (int64_t done = 0; done < count;) {
      const int64_t left = count - done, columns = std::min(left, sizes[0] - index[0]);
      const int64_t rows = columns == sizes[0] ? std::min(left / columns, sizes[1] - index[1]) : 1;
      visit(offset, done, rows, columns);
      done += rows * columns;
      offset += rows * strides[1] - index[0] * strides[0];
      index[0] = 0;
      index[1] += rows;
      for (int dim = 1; dim + 1 < dims && index[dim] == sizes[dim]; ++dim) {
        offset += strides[dim + 1] - sizes[dim] * strides[dim];
        index[dim] = 0;
        ++index[dim + 1];
      }
    }
  }
};

// Converts `count` elements, rounded up to kPad. One side is float32 or float64.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int count);

// Elements [position, position + count) of `data` as a tile. This is `data` itself where it can
// be. Otherwise it is `buffer`, padded with zeros, and count must be at most kTile.
template <class T>
const T* read_tile(void* data, DType dtype, const Layout& layout, int64_t position, int count,
                   T* buffer);

// The other way. `tile` is padded.
template <class T>
void write_tile(const T* tile, void* data, DType dtype, const Layout& layout, int64_t position,
                int count);

// Adds each element of the tile to its sum. The layout's strides are 0, or those of a dense array.
template <class T>
void add_tile(const T* tile, double* sums, const Layout& layout, int64_t position, int count);

}  // namespace torchreparam::cpu
