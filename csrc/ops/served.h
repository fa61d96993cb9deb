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

// Whether ops are faked or recorded. A mode that only watches, such as a counter of FLOPs, must not
// change the path: a checkpoint may run under it once, and again outside it.
inline bool is_in_abstract_mode() {
  using Key = c10::impl::TorchDispatchModeKey;
  const auto is_on = [](Key key) {
    return c10::impl::TorchDispatchModeTLS::get_mode(key).has_value();
  };
  return c10::impl::dispatch_mode_enabled() &&
         (is_on(Key::FAKE) || is_on(Key::PROXY) || is_on(Key::FUNCTIONAL));
}

// No tracer or torch.func transform is at work: none would see a kernel.
inline bool is_eager() {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWatchers{Key::Tracer, Key::FuncTorchDynamicLayerFrontMode,
                                          Key::Functionalize, Key::PreDispatch, Key::VmapMode};
  return !c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers) &&
         !is_in_abstract_mode();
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
