// Memory for the many small results or gradients of a Joint's members.
#pragma once

#include <c10/core/CPUAllocator.h>

#include "ops/device.h"

namespace torchreparam::ops {

// Cuts small tensors from shared blocks, since an aligned `malloc` for each takes longer than its
// arithmetic. Each has a storage of its own, so nothing but its lifetime ties it to the others. A
// block is a page, which is all that one tensor can keep alive.
class Arena {
 public:
  // A few calls are not worth a block, and a GPU's allocator keeps blocks of its own.
  void expect(size_t calls) { is_on_ = kOnHost && calls >= 16; }

  // The strides are those of a dense tensor.
  Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, at::ScalarType dtype) {
    const size_t elements = is_on_ ? c10::multiply_integers(sizes) : 0;
    const size_t bytes = elements * c10::elementSize(dtype);
    if (bytes == 0 || bytes > kBlockBytes / 4) return ops::empty_strided(sizes, strides, dtype);
    if (!block_ || used_ + bytes > kBlockBytes) block_ = c10::make_intrusive<Block>(), used_ = 0;
    c10::DataPtr data(static_cast<char*>(block_->memory.get()) + used_,
                      c10::intrusive_ptr<Block>(block_).release(), release, c10::kCPU);
    used_ += round_up(bytes, 64);
    Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data),
                     c10::GetCPUAllocator(), /*resizable=*/true),
        c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return tensor;
  }

 private:
  static constexpr size_t kBlockBytes = 4096;

  struct Block : c10::intrusive_ptr_target {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(kBlockBytes);
  };

  static void release(void* block) {
    c10::intrusive_ptr<Block>::reclaim(static_cast<Block*>(block));
  }

  bool is_on_ = false;
  c10::intrusive_ptr<Block> block_;
  size_t used_ = 0;
};

}  // namespace torchreparam::ops
