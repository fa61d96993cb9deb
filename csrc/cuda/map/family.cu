// Makes the kernels of one family's passes. It is compiled once for each: see cuda/registry.h.
#include "cuda/map/kernels.cuh"
#include "cuda/map/matrix.cuh"
#include "cuda/map/tiled.cuh"

namespace torchreparam::cuda {
namespace {

template <class Pass, int... kInput>
constexpr int count_gradients(std::integer_sequence<int, kInput...>) {
  return (kIsGradient<Pass, kInput> + ...);
}

template <class Pass>
const PassKernels* make_kernels() {
  static PassKernels kernels{count_gradients<Pass>(InputIndices<Pass>{}), nullptr,
                             launch_plan<Pass, float>, launch_plan<Pass, double>};
  // A copy is there to add up partial sums, and goes straight to the tiled kernel. So does a pass
  // whose own arithmetic outweighs that kernel's.
  if constexpr (!std::is_same_v<Pass, math::Copy> && !math::kIsLengthy<Pass>) {
    kernels.matrix = launch_matrix<Pass>;
  }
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
