// The matrix kernel's sums. Threads leave their terms in an output's slot, and then a few lanes for
// each sum add them up.
#pragma once

#include "cuda/map/matrix_plan.cuh"
#include "cuda/team.cuh"

namespace torchreparam::cuda {
namespace {

template <class T>
TR_DEVICE T* slot_at(int start) {
  return reinterpret_cast<T*>(static_cast<char*>(shared_memory()) + start);
}

// This thread's part of a slot.
template <class T>
TR_DEVICE T& own(int start) {
  return slot_at<T>(start)[threadIdx.x];
}

template <class T, int kCount>
TR_DEVICE void add_to(Pack<T, kCount>& slot, const Pack<float, kCount>& terms) {
  Pack<T, kCount> sums = slot;
#pragma unroll
  for (int j = 0; j < kCount; ++j) sums.at[j] += terms.at[j];
  slot = sums;
}

template <int kCount>
TR_NOINLINE void keep_terms(Pack<float, kCount> terms, Way way, int slot) {
  if (is(way, Way::kByRow, Way::kTotal)) {
    double sum = is(way, Way::kTotal) ? own<double>(slot) : 0;
#pragma unroll
    for (const float term : terms.at) sum += term;
    own<double>(slot) = sum;
  } else if (is(way, Way::kByColumnInFloat)) {
    add_to(own<Pack<float, kCount>>(slot), terms);
  } else if (is(way, Way::kByColumn)) {
    add_to(own<Pack<double, kCount>>(slot), terms);
  } else {
    own<Pack<float, kCount>>(slot) = terms;
  }
}

// Where some sums and their terms lie in a slot, and where the sums go.
struct Sums {
  int count, step;
  int terms, term_step;
  bool of_floats;
  uint32_t first, stride;

  TR_DEVICE void write_to(const Side& side) const {
    const int lanes = 1 << side.log_lanes, lane = threadIdx.x & (lanes - 1);
    const int in_warp = threadIdx.x % kWarp >> side.log_lanes;
#pragma unroll 1
    for (int index = threadIdx.x >> side.log_lanes; index - in_warp < count;
         index += kThreads >> side.log_lanes) {
      double sum = 0;
      if (index < count) {
        sum = of_floats ? add_up(slot_at<float>(side.slot) + index * step, lane, lanes)
                        : add_up(slot_at<double>(side.slot) + index * step, lane, lanes);
      }
      sum = reduce_in_warp(sum, lanes, Plus{});
      if (lane == 0 && index < count) write(side.data, side.dtype, first + index * stride, sum);
    }
  }

  template <class T>
  TR_DEVICE double add_up(const T* from, int lane, int lanes) const {
    double sum = 0;
#pragma unroll 1
    for (int i = lane; i < terms; i += lanes) sum += from[i * term_step];
    return sum;
  }
};

TR_DEVICE int columns_of(const Matrix& matrix, uint32_t piece) {
  return math::smaller(matrix.width, matrix.columns - piece * matrix.width);
}

// After each step, of the tile whose first row is `top`.
template <int kCount>
TR_DEVICE void write_row_sums(const Matrix& matrix, uint32_t top, uint32_t piece) {
  const int rows = math::smaller(matrix.height, matrix.rows - top);
  const int shift = matrix.straddles ? 0 : kCount == 4 ? 2 : 3;
#pragma unroll 1
  for (int i = matrix.first_sum; i < matrix.end_sum; ++i) {
    const Side& side = matrix.sides[i];
    if (!is_by_row(side.ways[0])) continue;
    const Sums sums{rows,
                    int(matrix.width >> shift),
                    columns_of(matrix, piece) >> shift,
                    1,
                    matrix.straddles != 0,
                    top * side.row_stride + piece * side.share_stride,
                    side.row_stride};
    sums.write_to(side);
  }
}

template <int kCount>
TR_DEVICE void clear_sums(const Matrix& matrix) {
#pragma unroll 1
  for (int i = matrix.first_sum; i < matrix.end_sum; ++i) {
    const Way way = matrix.sides[i].ways[0];
    const int slot = matrix.sides[i].slot;
    if (is(way, Way::kByColumnInFloat)) own<Pack<float, kCount>>(slot) = {};
    if (is(way, Way::kByColumn)) own<Pack<double, kCount>>(slot) = {};
    if (is(way, Way::kTotal)) own<double>(slot) = 0;
  }
}

// After a block's last step.
TR_DEVICE void write_sums_of_steps(const Matrix& matrix, uint32_t piece, uint32_t split) {
#pragma unroll 1
  for (int i = matrix.first_sum; i < matrix.end_sum; ++i) {
    const Side& side = matrix.sides[i];
    const Way way = side.ways[0];
    if (!is_sum(way) || is_by_row(way)) continue;
    Sums sums{1, 0, kThreads, 1, false, (split * matrix.pieces + piece) * side.share_stride};
    if (!is(way, Way::kTotal)) {
      sums = {columns_of(matrix, piece),
              1,
              int(matrix.height),
              int(matrix.width),
              is(way, Way::kByColumnInFloat),
              piece * matrix.width * side.column_stride + split * side.share_stride,
              side.column_stride};
    }
    sums.write_to(side);
  }
}

}  // namespace
}  // namespace torchreparam::cuda
