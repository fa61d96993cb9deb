// Chooses the kernel for a map.
#include "cuda/map/map.cuh"

#include "cuda/divider.cuh"
#include "math/random/noise.h"

namespace torchreparam::cuda {

void run(const Map* maps, int64_t count) {
  // Many small maps are quicker in one launch than each in a kernel that suits it.
  constexpr int64_t kFillsDevice = 1 << 18;
  const Map* waiting = maps;
  for (const Map* map = maps; map < maps + count; ++map) {
    if ((count > 1 && map->elements() < kFillsDevice) || !run_if_matrix(*map)) continue;
    if (waiting < map) run_tiled(waiting, map - waiting);
    waiting = map + 1;
  }
  if (waiting < maps + count) run_tiled(waiting, maps + count - waiting);
}

void add_up(double* from, int64_t rows, int64_t columns, Along along, double* to) {
  Operand sums{to, DType::kFloat64};
  sums.strides[along == Along::kRows ? 1 : 0] = 1;
  const int64_t sizes[] = {columns, rows};
  const Map map = sum_map(from, DType::kFloat64, 2, sizes, sums);
  run_tiled(&map, 1);
}

void philox_words(const math::Key& key, int64_t count, uint32_t* words) {
  for_each(count / 4, [=] __device__(int64_t counter) {
    constexpr int kCounters = math::kBlockCounters;
    const auto quad = math::random_words<float>(key, counter);
    uint32_t* const to = words + counter / kCounters * 4 * kCounters + counter % kCounters;
    for (int j = 0; j < 4; ++j) to[j * kCounters] = quad.word[j];
  });
}

namespace {

// A thread for each counter of the blocks that a run may touch.
template <class T>
void fill_runs(const NoiseRuns runs) {
  constexpr int kCounters = math::kBlockCounters, kBlock = math::kBlockElements<T>;
  const Divider counters = Divider::by(divide_up(runs.length + kBlock - 1, kBlock) * kCounters);
  for_each(runs.count * counters.size, [=] __device__(int64_t item) {
    int64_t run = item;
    const int64_t counter = counters.split(run);
    const uint64_t start = runs.starts[run];
    const int64_t first = counter / kCounters * kBlock + counter % kCounters - int(start % kBlock);
    if (first >= runs.length) return;
    const auto words =
        math::random_words<T>(load_key(runs.key, 0), start / kBlock * kCounters + counter);
    const auto made = runs.kind == math::Noise::kNormal
                          ? math::draws_of<math::Noise::kNormal, T>(words)
                          : math::draws_of<math::Noise::kSignedUniform, T>(words);
#pragma unroll
    for (int j = 0; j < math::kDraws<T>; ++j) {
      const int64_t at = first + j * kCounters;
      if (at >= 0 && at < runs.length)
        static_cast<T*>(runs.noise)[run * runs.length + at] = made.draw[j];
    }
  });
}

}  // namespace

void run(const NoiseRuns& runs) {
  if (runs.length > 0) runs.in_double ? fill_runs<double>(runs) : fill_runs<float>(runs);
}

}  // namespace torchreparam::cuda
