// All the device code that only nvcc can compile. The tests' emulator has a file of the same name.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>

#include "cuda/runtime.h"

#ifdef NDEBUG
#error "Bad input is reported by assert, so these files need it on."
#endif

#define TR_NOINLINE __device__ __noinline__

namespace torchreparam::cuda {

// A grid constant is read where it lies, also through a pointer or a computed index. The bounds
// allow 128 registers: left to guess, the compiler spills a few to make room for one more block.
template <int kBlockThreads, class Body>
__global__ void __launch_bounds__(kBlockThreads, 2) kernel(const __grid_constant__ Body body) {
  body();
}

template <int kBlockThreads, class Body>
void start_kernel(int blocks, size_t shared_bytes, const Body& body) {
  const auto stream = static_cast<cudaStream_t>(runtime::stream());
  kernel<kBlockThreads><<<blocks, kBlockThreads, shared_bytes, stream>>>(body);
  runtime::check_launch();
}

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

#define TR_REPORT_IF(found, fault, message) assert((!((found) & (fault)) && message))

}  // namespace torchreparam::cuda
