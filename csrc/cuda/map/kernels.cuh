// The launchers of one pass. family.cu makes them, and `kernels_of(map.pass)` finds them.
#pragma once

#include "cuda/map/matrix_plan.cuh"
#include "cuda/map/plan.cuh"
#include "cuda/registry.h"

namespace torchreparam::cuda {

struct PassKernels {
  int gradients;  // how many of its inputs, from the first, are upstream gradients
  void (*matrix)(const Matrix& matrix, DType dtype, int blocks, size_t shared_bytes);
  void (*tiled_float)(const Plan& plan, int blocks, int sum_arrays);
  void (*tiled_double)(const Plan& plan, int blocks, int sum_arrays);
};

}  // namespace torchreparam::cuda
