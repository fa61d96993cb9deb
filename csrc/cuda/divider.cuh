// Index arithmetic without division, for which a GPU has no instruction.
#pragma once

#include "cuda/launch.cuh"

namespace torchreparam::cuda {

// Divides numbers in [0, 2^63) by a fixed size, with one multiplication (Granlund and Montgomery,
// "Division by invariant integers using multiplication", 1994).
struct Divider {
  int64_t size;
  uint64_t magic;
  int shift;

  static Divider by(int64_t size) {
    int shift = 0;
    while (uint64_t{1} << shift < uint64_t(size)) ++shift;
    const unsigned __int128 excess = (uint64_t{1} << shift) - size;
    return {size, uint64_t((excess << 64) / size) + 1, shift};
  }

  // Returns the remainder, and leaves the quotient in `index`.
  TR_DEVICE int64_t split(int64_t& index) const {
    const int64_t whole = index;
    index = (__umul64hi(whole, magic) + whole) >> shift;
    return whole - index * size;
  }
};

// Where an element lies, from its place in the order that runs through dimension 0 first.
TR_DEVICE int64_t offset_of(int64_t index, int dims, const Divider* sizes, const int64_t* strides) {
  int64_t offset = 0;
#pragma unroll 1
  for (int dim = 0; dim + 1 < dims; ++dim) offset += sizes[dim].split(index) * strides[dim];
  return offset + index * strides[dims - 1];
}

}  // namespace torchreparam::cuda
