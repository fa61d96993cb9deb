#include "math/random/noise.h"

#include "cpu/cpu.h"
#include "cpu/map/passes.h"
#include "cpu/pace.h"

namespace torchreparam::cpu {
namespace {

using math::kBlockCounters;

// In cache lines, in either dtype. Half of what is upcoming is fetched during Philox's rounds, and
// half during Box-Muller's last step.
constexpr int kHalfBlock = 2;

// Philox's words for whole blocks: of each block, 16 first words, then 16 second words, and so on.
template <class V>
void fill_words(const math::Key& shared_key, int64_t first_block, int64_t blocks, void* words,
                const Upcoming& upcoming) {
  const math::Key key = shared_key;  // a copy, which the stores can't alias
  constexpr int kTogether = std::min(2, kBlockCounters / kLanes<V>);
  auto* to = static_cast<math::Real<V>*>(words);
  for (int64_t block = first_block; block < first_block + blocks;
       ++block, to += 4 * kBlockCounters) {
    upcoming.fetch<kHalfBlock>(kHalfBlock * (block - first_block));
    for (int lane = 0; lane < kBlockCounters; lane += kTogether * kLanes<V>) {
      math::Quad<math::Bits<V>> quads[kTogether];
      TR_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        quads[i] = math::counters<V>(key, block * kBlockCounters + lane + i * kLanes<V>);
      }
      math::philox(quads, key.word[0], key.word[1]);
      TR_UNROLL
      for (int i = 0; i < 4 * kTogether; ++i) {
        store(to + i % 4 * kBlockCounters + lane + i / 4 * kLanes<V>, quads[i / 4].word[i % 4]);
      }
    }
  }
}

template <class V>
TR_INLINE math::Quad<math::Bits<V>> load_quad(const math::Real<V>* words, int64_t block, int lane) {
  math::Quad<math::Bits<V>> quad;
  TR_UNROLL
  for (int j = 0; j < 4; ++j) {
    quad.word[j] = load<math::Bits<V>>(words + (4 * block + j) * kBlockCounters + lane);
  }
  return quad;
}

template <class T>
constexpr int kMostCounters = (kTile / math::kBlockElements<T> + 1) * kBlockCounters;

template <math::Noise kKind, class T>
void draws_from(const T* words, int64_t blocks, T* to) {
  using V = Vector<T>;
  for (int64_t block = 0; block < blocks; ++block, to += math::kBlockElements<V>) {
    for (int lane = 0; lane < kBlockCounters; lane += kLanes<V>) {
      const auto draws = math::draws_of<kKind, V>(load_quad<V>(words, block, lane));
      TR_UNROLL
      for (int j = 0; j < math::kDraws<V>; ++j)
        store(to + j * kBlockCounters + lane, draws.draw[j]);
    }
  }
}

// Loops with short dependency chains overlap their iterations, where one long loop would not.
template <class T>
TR_INLINE void normal_draws_from(const T* words, int64_t blocks, T* to, const Upcoming& upcoming) {
  using V = Vector<T>;
  alignas(64) T radii[math::kPairs<V> * kMostCounters<T>];
  const auto for_each_pair = [&](auto visit) __attribute__((always_inline)) {
    for (int64_t block = 0; block < blocks; ++block) {
      TR_UNROLL
      for (int lane = 0; lane < kBlockCounters; lane += kLanes<V>) {
        const auto quad = load_quad<V>(words, block, lane);
        TR_UNROLL
        for (int pair = 0; pair < math::kPairs<V>; ++pair) {
          visit(quad, pair, (block * math::kPairs<V> + pair) * kBlockCounters, lane);
        }
      }
    }
  };
  for_each_pair([&](const auto& quad, int pair, int64_t row, int lane)
                    __attribute__((always_inline)) {
                      store(radii + row + lane, math::radial_uniform<V>(quad, pair));
                    });
  for (int64_t i = 0; i < blocks * math::kPairs<V> * kBlockCounters; i += kLanes<V>) {
    store(radii + i, math::squared_radius(load<V>(radii + i)));
  }
  for_each_pair(
      [&](const auto& quad, int pair, int64_t row, int lane) __attribute__((always_inline)) {
        constexpr int kLines = kHalfBlock / math::kPairs<V>;
        if (lane == 0) upcoming.fetch<kLines>(kHalfBlock * blocks + kLines * row / kBlockCounters);
        const auto [a, b] = math::pair_of_draws(load<V>(radii + row + lane), quad, pair);
        store(to + 2 * row + lane, a);
        store(to + 2 * row + kBlockCounters + lane, b);
      });
}

template <class T>
void fill_noise(math::Noise kind, const math::Key& key, int64_t first_block, int64_t blocks, T* to,
                const Upcoming& upcoming) {
  alignas(64) T words[4 * kMostCounters<T>];
  fill_words<Vector<T>>(key, first_block, blocks, words, upcoming);
  switch (kind) {
    case math::Noise::kNormal:
      return normal_draws_from(words, blocks, to, upcoming);
    case math::Noise::kSignedUniform:
      return draws_from<math::Noise::kSignedUniform>(words, blocks, to);
  }
}

// Short runs that lie in one block share it, so a part never takes longer to make than the whole.
template <class T>
void fill_runs(const NoiseRuns& runs, int64_t begin, int64_t end) {
  constexpr int kBlock = math::kBlockElements<T>;
  alignas(64) T blocks[kTile];
  const math::Key key = load_key(runs.key, 0);
  int64_t held_begin = 0, held_end = 0;
  for (int64_t at = begin; at < end;) {
    pace();
    const int64_t within = at % runs.length, first = runs.starts[at / runs.length] + within;
    const int64_t count = std::min({runs.length - within, end - at, kTile - first % kBlock});
    if (first < held_begin || first + count > held_end) {
      held_begin = first - first % kBlock;
      held_end = divide_up(first + count, kBlock) * kBlock;
      fill_noise(runs.kind, key, first / kBlock, (held_end - held_begin) / kBlock, blocks, {});
    }
    std::copy_n(blocks + (first - held_begin), count, static_cast<T*>(runs.noise) + at);
    at += count;
  }
}

}  // namespace

template <class T>
void noise_tile(math::Noise kind, const math::Key& key, int64_t first, int count, T* to,
                const Upcoming& upcoming) {
  constexpr int kBlock = math::kBlockElements<T>;
  const int skipped = first % kBlock;
  if (skipped == 0 && count % kBlock == 0)
    return fill_noise(kind, key, first / kBlock, count / kBlock, to, upcoming);
  alignas(64) T whole_blocks[kTile + kBlock];
  fill_noise(kind, key, first / kBlock, divide_up(skipped + count, kBlock), whole_blocks, upcoming);
  std::copy_n(whole_blocks + skipped, count, to);
}

template void noise_tile(math::Noise, const math::Key&, int64_t, int, float*, const Upcoming&);
template void noise_tile(math::Noise, const math::Key&, int64_t, int, double*, const Upcoming&);

void philox_words(const math::Key& key, int64_t count, uint32_t* words) {
  constexpr int kBlock = math::kBlockElements<float>;
  parallel_for(count / kBlock, 256, [&](int64_t begin, int64_t end) {
    fill_words<math::Floats>(key, begin, end - begin, words + begin * kBlock, {});
  });
}

void run(const NoiseRuns& runs) {
  parallel_for(runs.count * runs.length, 32 * kTile, [&](int64_t begin, int64_t end) {
    runs.in_double ? fill_runs<double>(runs, begin, end) : fill_runs<float>(runs, begin, end);
  });
}

const char* instruction_set() { return TR_INSTRUCTION_SET; }

}  // namespace torchreparam::cpu
