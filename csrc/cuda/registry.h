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

// With TR_FAMILY=NormalOps, an object has that family's passes, and without it those of no family.
// TR_SHARE=1 and TR_SHARES=4 keep every fourth op, so that a family can use several cores.
#ifndef TR_SHARES
#define TR_SHARE 0
#define TR_SHARES 1
#endif

template <class... Op>
auto share_of(math::List<Op...>)
    -> decltype((std::conditional_t<math::position<Op>(math::List<Op...>{}) % TR_SHARES == TR_SHARE,
                                    math::List<Op>, math::List<>>{} +
                 ...));

#ifdef TR_FAMILY
using OwnPasses = decltype(family_passes(share_of(math::TR_FAMILY{})));
#else
using OwnPasses = decltype(math::passes_of(math::List<>{}));
#endif

}  // namespace torchreparam::cuda
