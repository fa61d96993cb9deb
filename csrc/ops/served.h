// What the kernels can serve. Everything else goes to plain torch.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "loops/map.h"

namespace torchreparam::ops {

inline std::optional<DType> kernel_dtype(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    default:
      return std::nullopt;
  }
}

// No tracer, dispatch mode or torch.func transform is watching: none would see a kernel.
inline bool is_eager() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWatchers{Key::Tracer, Key::FuncTorchDynamicLayerFrontMode,
                                          Key::Functionalize, Key::PreDispatch, Key::VmapMode};
  return !c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers) &&
         !c10::impl::dispatch_mode_enabled();
}

// A dense CPU tensor with memory of its own, and with no tangent.
inline bool is_ordinary(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary{Key::CPU, Key::AutogradCPU, Key::ADInplaceOrView,
                                          Key::AutocastCPU, Key::Negative};
  return kOrdinary.isSupersetOf(tensor.key_set()) && tensor.has_storage() &&
         tensor.dim() <= kMaxDims && !tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace torchreparam::ops
