// The two ways to run a map.
#pragma once

#include "cuda/divider.cuh"

namespace torchreparam::cuda {

inline bool is_uniform(const Map& map, const Operand& operand) {
  return std::all_of(operand.strides, operand.strides + map.dims, [](int64_t s) { return s == 0; });
}

// Runs the map and returns true if it is a flat array of whole packs, with no sums.
bool run_if_dense(const Map& map);

// Any maps.
void run_tiled(const Map* maps, int64_t count);

// Sums a dense array over each dimension in which `to` has a stride of 0.
void add_up(void* from, DType dtype, int dims, const int64_t* sizes, const Operand& to);

// The same for an array of doubles of shape (outer, inner), over one of the two.
void add_up_rows(double* from, int64_t outer, int64_t inner, double* to);
void add_up_columns(double* from, int64_t outer, int64_t inner, double* to);

}  // namespace torchreparam::cuda
