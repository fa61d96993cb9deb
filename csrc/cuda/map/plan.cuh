// How the tiled kernel is told of its maps.
//
// A block takes one tile at a time, and a thread one pack of it. A tile is a range of the map's
// flat index: all of the dimensions below `cut`, and a piece of that one. Tiles that add to the
// same sums are the `steps` of one group. A block takes a group, or a split of its steps if there
// are few groups, and then a later map adds up the splits.
#pragma once

#include "cuda/map/map.cuh"
#include "cuda/map/pass.cuh"

namespace torchreparam::cuda {

template <class T>
inline constexpr int kPackOf = kVectorBytes / sizeof(T);

enum class Access : uint8_t {
  kNone,  // a constant input, or an output that is dropped
  kNoise,
  kFlat,       // its offset is the flat index
  kRuns,       // a pack's elements are neighbours
  kScattered,  // each element has to be found
  kSummed,
};

// An operand.
struct Port {
  union {
    void* data;
    double constant;
  };
  uint16_t first_stride;
  DType dtype;
  Access access;
  math::Derive derive;
  uint8_t form;  // which of the plan's
  bool repeats;  // an input that is the same for every tile, and so is loaded and derived once
  uint8_t sums;  // which of the job's arrays of sums is this output's
};

// A map, for those of its outputs that are summed over the same dimensions or over none.
struct Job {
  const int64_t* key;
  uint32_t stream;
  math::Options options;
  int end_block;  // its blocks start where those of the job before end
  uint8_t first_port, first_dim, dims, cut;
  uint16_t summed_dims;  // a bit for each
  uint16_t inner;        // the elements of the dimensions below the cut
  uint16_t extent;       // the length of a piece
  uint16_t terms;        // the elements of a tile that add to one sum
  uint8_t lanes;         // the threads that add them up
  uint8_t sum_arrays;
  uint16_t splits;
  Divider pieces;
  int64_t items;  // groups times splits
  int64_t steps;
  int64_t split_stride;
};

// It travels as the kernel's parameter, so a launch copies nothing else and a graph can keep it.
struct Plan {
  static constexpr int kJobs = 10, kPorts = 60, kDims = 24, kStrides = 192;

  Job jobs[kJobs];
  Port ports[kPorts];
  math::Form forms[math::kMaxForms];
  Divider sizes[kDims];
  int64_t strides[kStrides];
};

// A block's shared memory: noise, then the order of a tile's terms, then arrays of sums.
template <class T>
struct Workspace {
  static constexpr int kTile = kThreads * kPackOf<T>;

  TileNoise<T, kPackOf<T>> noise;
  uint16_t terms[kTile];

  static constexpr size_t bytes(int sum_arrays) {
    return sizeof(Workspace) + sum_arrays * kTile * sizeof(double);
  }
  TR_DEVICE double* sums(int array) { return reinterpret_cast<double*>(this + 1) + array * kTile; }
};

// A map with more sums than this takes another job.
inline constexpr int kMostSumArrays = 5;
static_assert(Workspace<float>::bytes(kMostSumArrays) <= kMostSharedBytes);

}  // namespace torchreparam::cuda
