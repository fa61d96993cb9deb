// The two ways to run a map, and the sums that other loops leave to them.
#pragma once

#include "cuda/divider.cuh"

namespace torchreparam::cuda {

// Runs the map and returns true if it is a flat array of whole packs, with no sums.
bool run_if_dense(const Map& map);

// Any maps.
void run_tiled(const Map* maps, int64_t count);

// Sums a dense array over each dimension in which `to` has a stride of 0.
Map sum_map(void* from, DType dtype, int dims, const int64_t* sizes, const Operand& to);

enum class Along { kRows, kColumns };

// The sum along each row, or each column, of a dense matrix.
void add_up(double* from, int64_t rows, int64_t columns, Along along, double* to);

}  // namespace torchreparam::cuda
