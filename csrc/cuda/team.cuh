// Threads that work on one item together: part of a warp, or some whole warps of a block.
#pragma once

#include "cuda/pack.cuh"

namespace torchreparam::cuda {

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

// The value of another lane of the warp. Every lane calls this.
template <class V>
TR_DEVICE V shuffle(V value, int from_lane) {
  struct Words {
    uint32_t at[sizeof(V) / 4];
  };
  Words words = math::bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_sync(kWholeWarp, word, from_lane);
  return math::bit_cast<V>(words);
}

struct Plus {
  template <class V>
  TR_DEVICE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Larger {
  template <class V>
  TR_DEVICE V operator()(V a, V b) const {
    return math::larger(a, b);
  }
};

// Of groups of `lanes` neighbours in a warp. `join` commutes, so each lane gets the same bits.
template <class V, class Join>
TR_DEVICE V reduce_in_warp(V value, int lanes, Join join) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = join(value, shuffle(value, threadIdx.x % kWarp ^ distance));
  }
  return value;
}

// All the threads of a block call these methods together. So a team with no item left
// repeats the last one, and is not `live`: it must write nothing.
struct Team {
  static constexpr int kLargestValue = 32;
  static constexpr size_t kSharedBytes = kThreads / kWarp * kLargestValue;

  int lanes;  // a power of two
  int lane;
  bool live;

  TR_DEVICE bool leads() const { return live && lane == 0; }

  template <class V, class Join = Plus>
  TR_DEVICE V reduce(V value, Join join = {}) const {
    value = reduce_in_warp(value, lanes < kWarp ? lanes : kWarp, join);
    if (lanes <= kWarp) return value;
    const V* of_warp = exchange(value);
    value = of_warp[0];
    for (int warp = 1; warp < lanes / kWarp; ++warp) value = join(value, of_warp[warp]);
    return value;
  }

  // A value on which the lanes of the team's first warp agree.
  template <class V>
  TR_DEVICE V of_first_warp(V value) const {
    return lanes <= kWarp ? value : exchange(value)[0];
  }

  // Whether it is true for any of the threads that have to reduce together with this one.
  TR_DEVICE bool any_in_step(bool value) const {
    const int all = lanes > kWarp ? kThreads : kWarp;
    return Team{all, int(threadIdx.x) & (all - 1), true}.reduce(int(value)) > 0;
  }

  // Returns `carry` joined with the values of the lanes before this one, and leaves it joined with
  // all of them. `join` takes the earlier value first.
  template <class V, class Join = Plus>
  TR_DEVICE V scan(V value, V& carry, Join join = {}) const {
    const int width = lanes < kWarp ? lanes : kWarp, in_warp = threadIdx.x % kWarp;
    const int place = in_warp & (width - 1);
    for (int distance = 1; distance < width; distance *= 2) {
      const V earlier = shuffle(value, place >= distance ? in_warp - distance : in_warp);
      if (place >= distance) value = join(earlier, value);
    }
    const V previous = shuffle(value, place > 0 ? in_warp - 1 : in_warp);
    const V all = shuffle(value, in_warp | (width - 1));
    V before = carry;
    if (lanes <= kWarp) {
      carry = join(carry, all);
    } else {
      const V* of_warp = exchange(all);
      for (int warp = 0; warp < lanes / kWarp; ++warp) {
        if (warp == lane / kWarp) before = carry;
        carry = join(carry, of_warp[warp]);
      }
    }
    return place > 0 ? join(before, previous) : before;
  }

 private:
  // The value of each warp of the team.
  template <class V>
  TR_DEVICE const V* exchange(V value) const {
    static_assert(sizeof(V) <= kLargestValue);
    V* const of_warp = static_cast<V*>(shared_memory());
    __syncthreads();  // the last exchange has been read
    if (lane % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();  // this one has been written
    return of_warp + (threadIdx.x - lane) / kWarp;
  }
};

// The smallest team with a lane for each of `count` things, or else the largest.
inline int lanes_for(int64_t count, int most = kThreads) {
  int lanes = 1;
  while (lanes < count && lanes < most) lanes *= 2;
  return lanes;
}

template <class Body>
struct EachTeam {
  int64_t count;
  int log_lanes;
  Body body;

  TR_DEVICE void operator()() const {
    const int lanes = 1 << log_lanes, teams = kThreads >> log_lanes;
    const int64_t step = int64_t{gridDim.x} * teams;
    for (int64_t first = int64_t{blockIdx.x} * teams; first < count; first += step) {
      const int64_t item = first + (threadIdx.x >> log_lanes);
      const Team team{lanes, int(threadIdx.x) & (lanes - 1), item < count};
      body(team, team.live ? item : count - 1);
    }
  }
};

// Calls body(team, item) on each lane of a team, for each item below `count`.
template <int kResident = kFewResident, class Body>
void for_each_team(int64_t count, int lanes, const Body& body) {
  launch<kResident>(blocks_for(divide_up(count, kThreads / lanes)), Team::kSharedBytes,
                    EachTeam<Body>{count, __builtin_ctz(lanes), body});
}

}  // namespace torchreparam::cuda
