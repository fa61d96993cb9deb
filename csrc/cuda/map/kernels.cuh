// The launchers of one pass. family.cu makes them, and `kernels_of(map.pass)` finds them.
#pragma once

#include "cuda/map/plan.cuh"
#include "cuda/registry.h"

namespace torchreparam::cuda {

struct PassKernels {
  void (*dense_32)(const Map& map, DType dtype);
  void (*dense_16)(const Map& map, DType dtype);
  void (*tiled_float)(const Plan& plan, int blocks, int sum_arrays);
  void (*tiled_double)(const Plan& plan, int blocks, int sum_arrays);
};

}  // namespace torchreparam::cuda
