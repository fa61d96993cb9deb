// The Gamma's rejection sampler. The rejected elements of a tile are packed, and tried again.
#include "math/random/gamma.h"

#include "cpu/pace.h"

namespace torchreparam::cpu {
namespace {

// `first` is a multiple of kTile, so all the indices have one high word.
template <class T>
void draw_tile(const math::Key& key, uint64_t first, int count, T* data) {
  using V = Vector<T>;
  using Word = math::Bits<T>;
  alignas(64) T concentrations[kTile], results[kTile];
  alignas(64) Word indices[kTile];
  alignas(64) math::GammaNoise<V> noises[kTile / kLanes<V>];
  std::fill(std::copy_n(data, count, concentrations), concentrations + kTile, T(1));
  for (int i = 0; i < kTile; ++i) indices[i] = uint32_t(first) + i;
  for (uint32_t attempt = 0; count > 0; ++attempt) {
    // Two loops, since the CPU overlaps the iterations of a short one.
    for (int i = 0; i < count; i += kLanes<V>) {
      const auto index = load<math::Bits<V>>(indices + i);
      noises[i / kLanes<V>] = math::gamma_noise<V>(key, index, first >> 32, attempt);
    }
    for (int i = 0; i < count; i += kLanes<V>) {
      store(results + i, math::gamma_attempt(load<V>(concentrations + i), noises[i / kLanes<V>]));
    }
    if (attempt == 0) {
      std::copy_n(results, count, data);
    } else {
      for (int i = 0; i < count; ++i) data[indices[i] % kTile] = results[i];
    }
    int left = 0;
    for (int i = 0; i < count; i += kLanes<V>) {
      uint32_t lanes = math::lane_bits(load<V>(results + i) == math::kRejected<V>);
      for (; lanes != 0; lanes &= lanes - 1) {
        const int at = i + __builtin_ctz(lanes);
        if (at >= count) break;
        concentrations[left] = concentrations[at];
        indices[left++] = indices[at];
      }
    }
    count = left;
  }
}

template <class T>
void draw_tiles(const GammaDraws& draws, int64_t begin, int64_t end) {
  const math::Key key = load_key(draws.key, 0);
  for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
    pace();
    const int count = std::min<int64_t>(kTile, draws.count - first);
    draw_tile(key, first, count, static_cast<T*>(draws.data) + first);
  }
}

}  // namespace

void run(const GammaDraws& draws) {
  parallel_for(divide_up(draws.count, kTile), 8, [&](int64_t begin, int64_t end) {
    (draws.in_double ? draw_tiles<double> : draw_tiles<float>)(draws, begin, end);
  });
}

}  // namespace torchreparam::cpu
