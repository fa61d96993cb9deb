#include "math/noise.h"

#include "cpu/cpu.h"
#include "cpu/passes.h"

namespace torchreparam::cpu {
namespace {

using math::kBlockCounters;

// Philox's words for whole blocks: of each block, 16 first words, then 16 second words, and so on.
template <class V>
void fill_words(const math::Key& shared_key, int64_t first_block, int64_t blocks, void* words) {
  const math::Key key = shared_key;  // a copy, which the stores can't alias
  auto* to = static_cast<math::Real<V>*>(words);
  for (int64_t block = 0; block < blocks; ++block, to += 4 * kBlockCounters) {
#pragma GCC unroll 2
    for (int lane = 0; lane < kBlockCounters; lane += kLanes<V>) {
      const auto quad = math::random_words<V>(key, (first_block + block) * kBlockCounters + lane);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) store(to + j * kBlockCounters + lane, quad.word[j]);
    }
  }
}

template <class T>
void fill_noise(const math::Key& key, int64_t first_block, int64_t blocks, T* to) {
  using V = Vector<T>;
  // Two loops with short dependency chains overlap their iterations; one long one does not.
  alignas(64) T words[(kTile / math::kBlockElements<V> + 1) * 4 * kBlockCounters];
  fill_words<V>(key, first_block, blocks, words);
  for (int64_t block = 0; block < blocks; ++block, to += math::kBlockElements<V>) {
    for (int lane = 0; lane < kBlockCounters; lane += kLanes<V>) {
      math::Quad<math::Bits<V>> quad;
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        quad.word[j] = load<math::Bits<V>>(words + (4 * block + j) * kBlockCounters + lane);
      }
      const math::Draws<V> draws = math::normal_draws<V>(quad);
#pragma GCC unroll 4
      for (int j = 0; j < math::kDraws<V>; ++j) store(to + j * kBlockCounters + lane, draws.draw[j]);
    }
  }
}

}  // namespace

template <class T>
void noise_tile(const math::Key& key, int64_t first, int count, T* to) {
  constexpr int kBlock = math::kBlockElements<T>;
  const int skipped = first % kBlock;
  if (skipped == 0 && count % kBlock == 0) return fill_noise(key, first / kBlock, count / kBlock, to);
  alignas(64) T whole_blocks[kTile + kBlock];
  fill_noise(key, first / kBlock, divide_up(skipped + count, kBlock), whole_blocks);
  std::copy_n(whole_blocks + skipped, count, to);
}

template void noise_tile(const math::Key&, int64_t, int, float*);
template void noise_tile(const math::Key&, int64_t, int, double*);

void philox_words(const math::Key& key, int64_t count, uint32_t* words) {
  constexpr int kBlock = math::kBlockElements<float>;
  parallel_for(count / kBlock, 256, [&](int64_t begin, int64_t end) {
    fill_words<math::Floats>(key, begin, end - begin, words + begin * kBlock);
  });
}

const char* instruction_set() { return TR_INSTRUCTION_SET; }

}  // namespace torchreparam::cpu
