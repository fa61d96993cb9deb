// Memory for large results.
//
// torch allocates with posix_memalign. Before 2.38, glibc serves that from a block a little larger
// than was asked for, so a freed result can't serve the same request at the next step: results
// wander through the heap, and are written to memory that is not in the cache. A block from malloc
// is reused.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <cstdlib>

namespace torchreparam::ops {

class ReusingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kLarge = 1 << 18, kAlignment = c10::gAlignment;
    // torch's allocator is the one that reports to the profiler, and that says why it has failed.
    const bool ours = bytes >= kLarge && !c10::memoryProfilingEnabled();
    char* const block = ours ? static_cast<char*>(std::malloc(bytes + kAlignment)) : nullptr;
    if (!block) return c10::GetCPUAllocator()->allocate(bytes);
    // malloc's own alignment leaves room, just below the data, for the block's address.
    void* const data = block + kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
    static_cast<void**>(data)[-1] = block;
    return {data, data, [](void* data) { std::free(static_cast<void**>(data)[-1]); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline c10::Allocator* result_allocator() {
#if defined(__GLIBC__)
  static auto* const allocator = new ReusingAllocator;  // never destroyed: tensors outlive statics
  return allocator;
#else
  return c10::GetCPUAllocator();
#endif
}

}  // namespace torchreparam::ops
