// Which passes a library has kernels for. Each object of map/family.cu enters its own when the
// library is loaded.
#pragma once

#include <stdexcept>

#include "math/formulas.h"

namespace torchreparam::cuda {

struct PassKernels;

template <class... Pass>
constexpr int size_of_list(math::List<Pass...>) {
  return sizeof...(Pass);
}

// By math::kPassId.
inline const PassKernels* registry[size_of_list(math::Passes{})] = {};

inline const PassKernels& kernels_of(int pass) {
  if (!registry[pass]) throw std::logic_error("this library has no kernels for the op's family");
  return *registry[pass];
}

template <class... Op>
auto family_passes(math::List<Op...>) -> math::List<math::ForwardPass<typename Op::Forward>...,
                                                    math::BackwardPass<typename Op::Backward>...>;

// -DTR_FAMILY=NormalOps asks for that family's passes, and -DTR_NO_FAMILY for those of none.
#if defined(TR_FAMILY)
using OwnPasses = decltype(family_passes(math::TR_FAMILY{}));
#elif defined(TR_NO_FAMILY)
using OwnPasses = decltype(math::passes_of(math::List<>{}));
#else
using OwnPasses = math::Passes;
#endif

}  // namespace torchreparam::cuda
