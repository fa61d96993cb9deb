// csrc/cuda/runtime.h, from torch.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <vector>

#include "cuda/runtime.h"

namespace torchreparam::cuda::runtime {

void* stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_launch() { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

// A multiprocessor holds at most 8 blocks. Several turns of them keep the last turn short.
int most_blocks() {
  static const std::vector<int> multiprocessors = [] {
    std::vector<int> counts(c10::cuda::device_count());
    for (size_t device = 0; device < counts.size(); ++device) {
      C10_CUDA_CHECK(
          cudaDeviceGetAttribute(&counts[device], cudaDevAttrMultiProcessorCount, device));
    }
    return counts;
  }();
  return 32 * multiprocessors[c10::cuda::current_device()];
}

// During a graph's capture, this takes from the graph's own pool.
void* allocate(size_t bytes) { return c10::cuda::CUDACachingAllocator::raw_alloc(bytes); }

void release(void* memory) { c10::cuda::CUDACachingAllocator::raw_delete(memory); }

void read_back(void* to, const void* from, size_t bytes) {
  c10::cuda::memcpy_and_sync(to, from, bytes, cudaMemcpyDeviceToHost,
                             c10::cuda::getCurrentCUDAStream());
}

uint32_t faults() { return 0; }

}  // namespace torchreparam::cuda::runtime
