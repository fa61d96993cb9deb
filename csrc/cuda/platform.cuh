// All the device code that only nvcc can compile. The tests' emulator has a file of the same name.
#pragma once

#include <cuda_bf16.h>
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
// are always given: left to guess, the compiler spills a few registers to make room for a block.
template <int kBlockThreads, int kResident, class Body>
__global__ void __launch_bounds__(kBlockThreads, kResident)
    kernel(const __grid_constant__ Body body) {
  body();
}

template <int kBlockThreads, int kResident, class Body>
void start_kernel(int blocks, size_t shared_bytes, const Body& body) {
  const auto stream = static_cast<cudaStream_t>(runtime::stream());
  kernel<kBlockThreads, kResident><<<blocks, kBlockThreads, shared_bytes, stream>>>(body);
  runtime::check_launch();
}

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// The hardware's 2^x: within 2 ulp, exact at 0, and 0 where the result would be subnormal.
__device__ __forceinline__ float rough_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#define TR_REPORT_IF(found, fault, message) assert((!((found) & (fault)) && message))

}  // namespace torchreparam::cuda
