// What the kernels can serve. Everything else goes to plain torch.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/device.h"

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

// A dense tensor on this kind of device, or a host scalar, with memory of its own and no tangent.
inline bool is_ordinary(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  using Backend = c10::BackendComponent;
  const Backend backend =
      is_host_scalar(tensor) ? Backend::CPUBit : c10::toBackendComponent(Key::TR_DEVICE_TYPE);
  const c10::DispatchKeySet ordinary = c10::DispatchKeySet{Key::Dense, Key::Negative} |
                                       c10::getAutogradRelatedKeySetFromBackend(backend) |
                                       c10::getAutocastRelatedKeySetFromBackend(backend);
  return ordinary.isSupersetOf(tensor.key_set()) && tensor.has_storage() &&
         tensor.dim() <= kMaxDims && !tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace torchreparam::ops
