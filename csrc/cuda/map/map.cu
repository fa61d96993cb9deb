// Chooses the kernel for a map.
#include "cuda/map/map.cuh"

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

}  // namespace torchreparam::cuda
