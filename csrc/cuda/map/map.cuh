// The two ways to run a map, and the sums that other loops leave to them.
#pragma once

#include "cuda/divider.cuh"

namespace torchreparam::cuda {

// Runs the map and returns true if the matrix kernel can take it.
bool run_if_matrix(const Map& map);

// Any maps.
void run_tiled(const Map* maps, int64_t count);

// Into how many parts the steps of each group's sum are split: until there are enough to keep a
// device busy, or until a part would be short.
inline int64_t splits_for(int64_t groups, int64_t steps) {
  constexpr int kBusyItems = 2048, kLeastSteps = 8;
  return std::max<int64_t>(1, std::min(kBusyItems / groups, steps / kLeastSteps));
}

// Sums a dense array over each dimension in which `to` has a stride of 0.
Map sum_map(void* from, DType dtype, int dims, const int64_t* sizes, const Operand& to);

enum class Along { kRows, kColumns };

// The sum along each row, or each column, of a dense matrix.
void add_up(double* from, int64_t rows, int64_t columns, Along along, double* to);

}  // namespace torchreparam::cuda
