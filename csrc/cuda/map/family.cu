// Makes the kernels of one family's passes. It is compiled once for each: see cuda/registry.h.
#include "cuda/map/dense.cuh"
#include "cuda/map/kernels.cuh"
#include "cuda/map/tiled.cuh"

namespace torchreparam::cuda {
namespace {

template <class Pass>
const PassKernels* make_kernels() {
  static const PassKernels kernels{run_dense<Pass, 4>, run_dense<Pass, 8>, launch_plan<Pass, float>,
                                   launch_plan<Pass, double>};
  return &kernels;
}

template <class... Pass>
bool register_passes(math::List<Pass...>) {
  ((registry[math::kPassId<Pass>] = make_kernels<Pass>()), ...);
  return true;
}

[[maybe_unused]] const bool kRegistered = register_passes(OwnPasses{});

}  // namespace
}  // namespace torchreparam::cuda
