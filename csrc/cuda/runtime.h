// What the CUDA loops ask of their host, always for the current device and its current stream.
// csrc/ops/cuda_runtime.cpp answers from torch, and the tests' emulator from the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchreparam::cuda::runtime {

void* stream();

// Throws if the last launch was refused.
void check_launch();

// Enough blocks to keep the device busy. A kernel with more items than this strides over them.
int most_blocks();

// Memory is released in the order of the stream, so kernels that are queued may still use it.
void* allocate(size_t bytes);
void release(void* memory);

// Waits for the stream.
void read_back(void* to, const void* from, size_t bytes);

// The Faults that kernels have reported since the last call. A GPU has none to give: there a report
// is a device-side assert, which torch raises later.
uint32_t faults();

}  // namespace torchreparam::cuda::runtime
