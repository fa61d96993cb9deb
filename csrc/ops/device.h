// The kind of device that this build serves. csrc/ops/ is compiled once for the CPU, and once with
// -DTR_DEVICE_TYPE=CUDA for the loops of csrc/cuda/.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#ifdef TR_DEVICE_TYPE
#include "cuda/cuda.h"
#include "cuda/registry.h"
#else
#include "cpu/cpu.h"
#include "cpu/rows.h"
#endif

namespace torchreparam {

#ifdef TR_DEVICE_TYPE
#define TR_CUDA_LOOPS
namespace loops = cuda;
#else
#define TR_DEVICE_TYPE CPU
namespace loops = cpu;
#endif

}  // namespace torchreparam

namespace torchreparam::ops {

using at::IntArrayRef;
using at::Tensor;

inline constexpr auto kDeviceType = c10::DeviceType::TR_DEVICE_TYPE;
inline constexpr bool kOnHost = kDeviceType == c10::DeviceType::CPU;

// As in torch, a number with no dimensions may stay on the host beside tensors on a device.
inline bool is_host_scalar(const Tensor& tensor) {
  return !kOnHost && tensor.is_cpu() && tensor.dim() == 0 && tensor.is_floating_point();
}

// Makes current the device of the first of these tensors that is on one. Results and scratch are
// allocated there, and kernels go to its current stream. Every way into an op starts with this.
class OnDevice {
 public:
  explicit OnDevice(at::TensorList tensors) {
    for (const Tensor& tensor : kOnHost ? at::TensorList() : tensors) {
      if (!tensor.defined() || tensor.device().type() != kDeviceType) continue;
      guard_.reset_device(tensor.device());
      return;
    }
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

// The dtype of a log-prob, an entropy or a KL. Off the CPU, autocast takes logs in float32, so
// torch's come out in that.
inline at::ScalarType density_dtype(at::ScalarType dtype) {
  if (kOnHost || c10::elementSize(dtype) >= 4) return dtype;
  const auto backend = c10::toBackendComponent(c10::DispatchKey::TR_DEVICE_TYPE);
  const auto autocast = c10::getAutocastRelatedKeySetFromBackend(backend);
  return c10::impl::tls_is_dispatch_keyset_excluded(autocast) ? dtype : at::kFloat;
}

inline c10::Device current_device() {
  if constexpr (kOnHost) return c10::kCPU;
  return c10::impl::getDeviceGuardImpl(kDeviceType)->getDevice();
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, at::ScalarType dtype) {
  if constexpr (kOnHost) return at::detail::empty_strided_cpu(sizes, strides, dtype);
  return at::empty_strided(sizes, strides, at::dtype(dtype).device(current_device()));
}

inline Tensor empty(IntArrayRef sizes, at::ScalarType dtype) {
  if constexpr (kOnHost) return at::detail::empty_cpu(sizes, dtype);
  return at::empty(sizes, at::dtype(dtype).device(current_device()));
}

}  // namespace torchreparam::ops
