// The Gamma's rejection sampler. The rejected elements of a tile are packed, and tried again.
#include "math/random/gamma.h"

#include "cpu/pace.h"
#include "math/lanes/twin.h"

namespace torchreparam::cpu {
namespace {

template <class V, class T>
TR_INLINE math::Twin<V> load_two(const T* from) {
  return {load<V>(from), load<V>(from + sizeof(V) / sizeof(T))};
}

// `first` is a multiple of kTile, so all the indices have one high word.
template <class T>
void draw_tile(const math::Key& key, uint64_t first, int count, T* data) {
  using V = Vector<T>;
  using Two = math::Twin<V>;
  constexpr int kStep = 2 * kLanes<V>;
  using Word = math::Bits<T>;
  alignas(64) T concentrations[kTile], results[kTile];
  alignas(64) Word indices[kTile];
  alignas(64) math::GammaNoise<Two> noises[kTile / kStep];
  std::fill(std::copy_n(data, count, concentrations), concentrations + kTile, T(1));
  for (int i = 0; i < kTile; ++i) indices[i] = uint32_t(first) + i;
  for (uint32_t attempt = 0; count > 0; ++attempt) {
    // Two loops, since the CPU overlaps the iterations of a short one.
    for (int i = 0; i < count; i += kStep) {
      const auto index = load_two<math::Bits<V>>(indices + i);
      noises[i / kStep] = math::gamma_noise<Two>(key, index, first >> 32, attempt);
    }
    for (int i = 0; i < count; i += kStep) {
      const auto [a, b] = math::gamma_attempt(load_two<V>(concentrations + i), noises[i / kStep]);
      store(results + i, a);
      store(results + i + kLanes<V>, b);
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
