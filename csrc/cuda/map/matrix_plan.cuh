// How the matrix kernel is told of its map: rows by columns, with 32-bit indices.
//
// A tile is as many whole rows as a block can take, or a piece of one long row. A block takes one
// piece of the columns, and steps down the rows, so a thread stays with its columns. A flat array
// is cut into rows of one tile.
#pragma once

#include "cuda/map/map.cuh"
#include "cuda/map/pass.cuh"

namespace torchreparam::cuda {

// A thread's elements of a tile: 16 bytes of each operand, but where the registers would not do.
constexpr int matrix_pack(DType dtype, int inputs, int outputs) {
  return size_of(dtype) == 2 && inputs <= 5 && inputs + outputs <= 7 ? 8 : 4;
}

// How a thread gets its pack of an operand, or puts it away. Each way is a bit, and is tested as
// one: of equalities nvcc would make a table of jumps, which is slower. Bit 0 takes longer too.
enum class Way {
  kPacks = 1 << 1,   // in one access, in the kernel's dtype
  kShared = 1 << 2,  // from the slot: noise, or what the block's first step left there
  kNone = 1 << 3,    // an input of zeros, or an output that is dropped
  kConstant = 1 << 4,
  kPerRow = 1 << 5,      // an upstream gradient with one element for the whole pack
  kOtherPacks = 1 << 6,  // whole, in another dtype
  kGathered = 1 << 7,
  // The sums are in double, but for a 16-bit gradient's terms in one thread.
  kByRow = 1 << 8,
  kByStraddledRow = 1 << 9,
  kByColumn = 1 << 10,
  kByColumnInFloat = 1 << 11,
  kTotal = 1 << 12,
};

template <class... Ways>
TR_INLINE bool is(Way way, Ways... any) {
  return int(way) & (int(any) | ...);
}

TR_INLINE bool is_sum(Way way) { return way >= Way::kByRow; }
TR_INLINE bool is_by_row(Way way) { return is(way, Way::kByRow, Way::kByStraddledRow); }

struct Array {
  void* data;
  uint32_t row_stride, column_stride;
  DType dtype;
};

// An operand. What each step reads of it is in whole words.
struct Side : Array {
  Way ways[2];   // in a block's first step, and in the later ones
  int slot;      // where its part of shared memory starts, or -1
  int has_more;  // whether an input, once read, is derived or is left in its slot
  int derive;    // a math::Derive
  float constant;
  FormIn<float> form;
  // Of a sum: the threads that add up its terms, and the step between the pieces' or the splits'
  // shares, which a later map adds up.
  int log_lanes;
  uint32_t share_stride;
};

struct Matrix {
  static constexpr int kShift = 22;

  uint32_t rows, columns;
  uint32_t elements;             // the last row of a flat array may be short
  uint32_t height, width, area;  // of a tile
  uint32_t inverse_width;  // 2^kShift / width, rounded up: exact enough for the places of a tile
  uint32_t pieces, splits;
  uint32_t leap, flat_leap;  // the rows, and the elements, from one step of a block to its next
  int first_sum, end_sum;    // the outputs that are summed lie among these sides
  int draws, sums_rows, sums_steps;
  int straddles;  // whether a pack may reach into the next row
  math::Options options;
  const int64_t* key;
  uint32_t stream;
  Side sides[kMaxInputs + kMaxOutputs];
};

}  // namespace torchreparam::cuda
