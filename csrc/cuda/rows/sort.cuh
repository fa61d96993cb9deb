// A stable merge sort of each row. Every item finds its own place, by counting those before it.
#pragma once

#include "cuda/launch.cuh"

namespace torchreparam::cuda {

// The leading items of `run` for which `is_before` holds.
template <class Item, class Test>
TR_DEVICE int64_t count_leading(const Item* run, int64_t length, Test is_before) {
  int64_t low = 0;
  while (low < length) {
    const int64_t middle = (low + length) / 2;
    if (is_before(run[middle])) {
      low = middle + 1;
    } else {
      length = middle;
    }
  }
  return low;
}

// Dense rows, each made of sorted runs. A row's last run may be shorter.
template <class Item>
struct Runs {
  Item* items;
  int64_t rows, row_length, run_length;
};

// Merges each four runs, and keeps at most the first `keep` items of each result.
template <class Item>
Runs<Item> merge_runs(const Runs<Item> from, int64_t keep, Item* spare) {
  const int64_t group = 4 * from.run_length, length = std::min(group, keep);
  const Runs<Item> to{spare, from.rows,
                      from.row_length / group * length + std::min(from.row_length % group, length),
                      length};
  for_each(from.rows * from.row_length, [=] __device__(int64_t index) {
    const int64_t row = index / from.row_length, own = index % from.row_length;
    const Item* const items = from.items + row * from.row_length;
    const Item item = items[own];
    const int64_t first = own / group * group, end = math::smaller(first + group, from.row_length);
    int64_t rank = 0;
    for (int64_t run = first; run < end && rank < length; run += from.run_length) {
      const int64_t size = math::smaller(from.run_length, end - run);
      if (own >= run && own < run + size) {
        rank += own - run;
      } else {
        rank += count_leading(items + run, size, [&](const Item& other) {
          return run < own ? !(item < other) : other < item;
        });
      }
    }
    if (rank < length) to.items[row * to.row_length + own / group * length + rank] = item;
  });
  return to;
}

// `spare` is as large as the items, and the result lies in either.
template <class Item>
Runs<Item> sort_rows(Runs<Item> runs, int64_t keep, Item* spare) {
  while (runs.run_length < runs.row_length) {
    Item* const used = runs.items;
    runs = merge_runs(runs, keep, spare);
    spare = used;
  }
  return runs;
}

}  // namespace torchreparam::cuda
