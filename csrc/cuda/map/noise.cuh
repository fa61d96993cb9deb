// The noise of a tile, which a block makes together in shared memory.
//
// A counter's draws lie 16 apart and a pack's side by side, so they have to change hands. This way
// a tile may start anywhere in the stream, and no counter is run twice.
#pragma once

#include "cuda/pack.cuh"
#include "math/random/noise.h"

namespace torchreparam::cuda {

template <class T, int kCount>
struct TileNoise {
  static constexpr unsigned kBlock = math::kBlockElements<T>, kCounters = math::kBlockCounters;
  // The draws from one counter of each thread, and how many counters a thread runs together.
  static constexpr int kRound = kThreads * math::kDraws<T>, kAtOnce = kCount / math::kDraws<T>;

  // Noise is made in whole blocks of the stream, so there is room for one more on each side.
  alignas(kVectorBytes) T draws[kBlock + kThreads * kCount + kBlock];
  // To read a round's key costs a quarter of what it does to work it out.
  math::RoundKeys rounds[math::RoundKeys::kRounds];
  math::Key key;

  // Once, before any `make`.
  TR_DEVICE void set_key(const int64_t* words, uint32_t stream) {
    if (threadIdx.x >= math::RoundKeys::kRounds) return;
    const math::Key given = load_key(words, stream);
    rounds[threadIdx.x] = math::RoundKeys{given.word[0], given.word[1]}[threadIdx.x];
    if (threadIdx.x == 0) key = given;
  }

  // The `count` draws from `first` on. `Index` is unsigned.
  template <math::Noise kKind, class Index>
  TR_DEVICE void make(Index first, int count) {
    const unsigned skipped = first % kBlock;
    T* const start = draws + kBlock - skipped + threadIdx.x % kCounters;
    Index counter = first / kBlock * kCounters + threadIdx.x;
    __syncthreads();  // the last tile's noise has been read
#pragma unroll 1
    for (unsigned place = threadIdx.x / kCounters * kBlock; place < skipped + count;
         place += kAtOnce * kRound, counter += kAtOnce * kThreads) {
      math::Quad<math::Bits<T>> words[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) words[i] = math::counters<T>(key, counter + i * kThreads);
      math::philox(words, rounds);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i > 0 && place + i * kRound >= skipped + count) break;
        const auto made = math::draws_of<kKind, T>(words[i]);
#pragma unroll
        for (int j = 0; j < math::kDraws<T>; ++j)
          start[place + i * kRound + j * kCounters] = made.draw[j];
      }
    }
    __syncthreads();  // this tile's noise has been written
  }

  TR_DEVICE Pack<T, kCount> own() const {
    return reinterpret_cast<const Pack<T, kCount>*>(draws + kBlock)[threadIdx.x];
  }
};

}  // namespace torchreparam::cuda
