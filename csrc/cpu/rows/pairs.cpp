// The KL of long rows, one pair at a time, with the lanes across classes.
#include "cpu/rows/pairs.h"

namespace torchreparam::cpu {
namespace {

using math::pair_of;
using math::splat;
using Divergence = math::Divergence<double>;

struct TileSums {
  double kl, unfloored;
};

template <class T, class P, class Q>
TileSums sum_tile(const Row<T, P>& p, const Row<T, Q>& q, int64_t tile,
                  const math::ClassPair<Vector<T>, P, Q> pair) {
  using V = Vector<T>;
  alignas(64) T p_buffer[kTile], q_buffer[kTile];
  const T *p_entries = p.read(tile, p_buffer), *q_entries = q.read(tile, q_buffer);
  V kl{}, unfloored{};
  for (int i = 0, count = p.size(tile); i < count; i += kLanes<V>) {
    const V p_entry = load<V>(p_entries + i), q_entry = load<V>(q_entries + i);
    const V prob = pair.prob(p_entry);
    kl = math::fma(prob, pair.log_ratio(prob, p_entry, q_entry), kl);
    if (!Q::kIsLogits) unfloored += pair.unfloored(prob, pair.q_weight(q_entry));
  }
  TileSums sums{};
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    sums.kl += kl[lane];
    sums.unfloored += unfloored[lane];
  }
  return sums;
}

template <class T, class P, class Q>
void find_rows(const RowPairs& pairs, T* kl, int64_t begin, int64_t end, Faults& faults) {
  std::vector<Mass> parts;
  std::vector<TileSums> sums(divide_up(pairs.p.classes(), kTile));
  Divergence found{};
  for (int64_t r = begin; r < end; ++r) {
    pace_at(r, pairs.p.classes());
    const Row<T, P> p(pairs.p, r);
    const Row<T, Q> q(pairs.q, r);
    const auto is_new = [&](const Rows& rows) {
      return r == begin || rows.options.differ_by_row() || rows.offset(r) != rows.offset(r - 1);
    };
    if (is_new(pairs.p)) found.p = p.weigh(false, parts, faults);
    if (is_new(pairs.q)) found.q = q.weigh(false, parts, faults);
    const auto pair = pair_of<Vector<T>, P, Q>(found, p.scale(), q.scale());
    share(p.tiles(), kRowGrain / kTile, [&](int64_t first_tile, int64_t end_tile) {
      for (int64_t tile = first_tile; tile < end_tile; ++tile) {
        sums[tile] = sum_tile(p, q, tile, pair);
      }
    });
    found.kl = found.unfloored = 0;
    for (const TileSums& each : sums) {
      found.kl += each.kl;
      found.unfloored += each.unfloored;
    }
    kl[r] = found.kl;
    if (pairs.kept) pairs.kept[r] = found;
  }
}

template <class T, class P, class Q>
void differentiate_tiles(const PairGradient& job, int64_t begin, int64_t end, int64_t first_tile,
                         int64_t end_tile) {
  using V = Vector<T>;
  const GradientSink of_p(job.of_p), of_q(job.of_q);
  const bool p_wanted = of_p.is_wanted(), q_wanted = of_q.is_wanted();
  alignas(64) T p_buffer[kTile], q_buffer[kTile], p_result[kTile] = {}, q_result[kTile] = {};
  for (int64_t r = begin; r < end; ++r) {
    pace_at(r, job.pairs.p.classes());
    const Row<T, P> p(job.pairs.p, r);
    const Row<T, Q> q(job.pairs.q, r);
    const Divergence& found = job.pairs.kept[r];
    const auto pair = pair_of<V, P, Q>(found, p.scale(), q.scale());
    const V kl = splat<V>(found.kl), unfloored = splat<V>(found.unfloored);
    const V upstream = splat<V>(static_cast<const T*>(job.upstream)[r]);
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      const T *p_entries = p.read(tile, p_buffer), *q_entries = q.read(tile, q_buffer);
      const int64_t position = r * p.classes() + tile * kTile;
      const int count = p.size(tile);
      T* to_p = of_p.target(position, count % kPad == 0, p_result);
      T* to_q = of_q.target(position, count % kPad == 0, q_result);
      for (int i = 0; i < count; i += kLanes<V>) {
        const V p_entry = load<V>(p_entries + i), q_entry = load<V>(q_entries + i);
        const V prob = pair.prob(p_entry);
        if (p_wanted) {
          const V ratio = pair.log_ratio(prob, p_entry, q_entry);
          store(to_p + i, pair.gradient_of_p(prob, ratio, kl, upstream));
        }
        if (q_wanted) {
          const V weight = pair.q_weight(q_entry);
          store(to_q + i, pair.gradient_of_q(prob, q_entry, weight, kl, unfloored, upstream));
        }
      }
      if (p_wanted) p.finish_gradient(tile, to_p);
      if (q_wanted) q.finish_gradient(tile, to_q);
      if (to_p == p_result) of_p.take(p_result, position, count);
      if (to_q == q_result) of_q.take(q_result, position, count);
    }
  }
}

}  // namespace

bool keeps_divergences(const RowPairs& pairs) { return pairs.p.classes() > kShortClasses; }

uint32_t find_kl(const RowPairs& pairs, void* kl) {
  if (!keeps_divergences(pairs)) return find_short_kl(pairs, kl);
  Faults faults{0};
  with_types(pairs, [&](auto real, auto p, auto q) {
    using T = decltype(real);
    share_rows(pairs.p.count, 2 * pairs.p.classes(), [&](int64_t begin, int64_t end) {
      find_rows<T, decltype(p), decltype(q)>(pairs, static_cast<T*>(kl), begin, end, faults);
    });
  });
  return faults;
}

void run(const PairGradient& job) {
  if (!keeps_divergences(job.pairs)) return differentiate_short(job);
  const int64_t rows = job.pairs.p.count, classes = job.pairs.p.classes();
  const int64_t tiles = divide_up(classes, kTile);
  with_types(job.pairs, [&](auto real, auto p, auto q) {
    const auto differentiate = differentiate_tiles<decltype(real), decltype(p), decltype(q)>;
    // Threads that split the classes take each sum in the order of the rows.
    const auto split_classes = [&](const PairGradient& own, int64_t begin, int64_t end) {
      share(tiles, divide_up(kRowGrain / kTile, end - begin),
            [&](int64_t first, int64_t last) { differentiate(own, begin, end, first, last); });
    };
    if (job.of_p.summed || job.of_q.summed) {
      tiles < 64 ? share_summed(job, rows, split_classes) : split_classes(job, 0, rows);
    } else if (rows < 8) {
      split_classes(job, 0, rows);
    } else {
      share(rows, divide_up(kRowGrain, classes),
            [&](int64_t begin, int64_t end) { differentiate(job, begin, end, 0, tiles); });
    }
  });
}

}  // namespace torchreparam::cpu
