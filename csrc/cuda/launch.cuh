// Launches, scratch memory, and the report of bad input.
#pragma once

#include <algorithm>

#include "cuda/cuda.h"
#include "cuda/platform.cuh"

#define TR_DEVICE __device__ __forceinline__

namespace torchreparam::cuda {

// Every block has this many threads, in one dimension.
inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;

// What every card allows without being asked.
inline constexpr size_t kMostParameterBytes = 4096, kMostSharedBytes = 48 * 1024;

inline int blocks_for(int64_t items) {
  return std::min<int64_t>({items, runtime::most_blocks(), block_limit});
}

// How many blocks a multiprocessor must have room for, which leaves a thread 128 registers or 64.
// A kernel that is to keep up with memory needs half of all the threads that could be resident.
inline constexpr int kFewResident = 2, kHalfResident = 4;

// Calls body() on each thread of the grid.
template <int kResident = kFewResident, class Body>
void launch(int blocks, size_t shared_bytes, const Body& body) {
  static_assert(sizeof(Body) <= kMostParameterBytes);
  if (blocks > 0) start_kernel<kThreads, kResident>(blocks, shared_bytes, body);
}

template <class Body>
struct EachIndex {
  int64_t count;
  Body body;

  TR_DEVICE void operator()() const {
    const int64_t step = int64_t{gridDim.x} * kThreads;
    for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) body(i);
  }
};

// Calls body(index) for each index below `count`. The threads don't work together.
template <class Body>
void for_each(int64_t count, const Body& body) {
  launch(blocks_for(divide_up(count, kThreads)), 0, EachIndex<Body>{count, body});
}

// Device memory, not initialised. A count of 0 gives a null pointer.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(count > 0 ? static_cast<T*>(runtime::allocate(count * sizeof(T))) : nullptr) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_) runtime::release(data_);
  }

  T* data() const { return data_; }

 private:
  T* data_;
};

// A kernel that reports a Fault must still be safe to run to its end.
static inline TR_NOINLINE void report(uint32_t faults) {
  TR_REPORT_IF(faults, kNegativeWeight, "probs must not hold a negative weight");
  TR_REPORT_IF(faults, kNoSuchClass, "value must hold class indices, from 0 to the last");
  TR_REPORT_IF(faults, kNoMass, "can't draw from a row that has no mass, or holds NaN or +inf");
  TR_REPORT_IF(faults, kTooFewClasses, "num_samples is more than the classes that are not masked");
  TR_REPORT_IF(faults, kBadTotal, "total_count must be from 0 to 2**53");
}

}  // namespace torchreparam::cuda
