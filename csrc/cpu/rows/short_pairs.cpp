// The KL of short rows, with a pair of rows in each lane.
#include "cpu/rows/pairs.h"
#include "cpu/rows/panel.h"

namespace torchreparam::cpu {
namespace {

template <class T, class P, class Q>
struct PanelPair {
  using V = Vector<T>;
  static constexpr int kRows = kLanes<V>;

  PanelPair(const RowPairs& all, int64_t first, const T* p_tile, const T* q_tile, int rows,
            Faults& faults)
      : p(all.p, first, p_tile, rows, false, faults), q(all.q, first, q_tile, rows, false, faults) {
    const int classes = all.p.classes();
    pair.p = side(p);
    pair.q = side(q);
    T shift[kRows];
    for (int lane = 0; lane < kRows; ++lane) shift[lane] = p.log_total[lane] - q.log_total[lane];
    pair.shift = load<V>(shift);
    for (int k = 0; k < classes; ++k) {
      ratios[k] = pair.log_ratio(prob(k), p.entries[k], q.entries[k]);
      kl = math::fma(prob(k), ratios[k], kl);
      if (!Q::kIsLogits) unfloored += pair.unfloored(prob(k), load<V>(q.weights[k]));
    }
  }

  template <class Form>
  static math::SideTerms<V> side(Panel<T, Form>& panel) {
    panel.take_logs();
    T total[kRows], log_total[kRows];
    std::copy_n(panel.total, kRows, total);
    std::copy_n(panel.log_total, kRows, log_total);
    return {load<V>(panel.reference), 1 / load<V>(total), load<V>(log_total) + math::kLogRarest<V>};
  }

  V prob(int k) const { return load<V>(p.weights[k]) * pair.p.inverse_total; }

  // Each of `to_p` and `to_q` is null, or has room for a whole panel.
  void differentiate(V upstream, int classes, T* to_p, T* to_q) const {
    const auto of_p = [&](int k) { return pair.gradient_of_p(prob(k), ratios[k], kl, upstream); };
    const auto of_q = [&](int k) {
      const V weight = load<V>(q.weights[k]);
      return pair.gradient_of_q(prob(k), q.entries[k], weight, kl, unfloored, upstream);
    };
    if (to_p) p.put_gradient(classes, to_p, of_p);
    if (to_q) q.put_gradient(classes, to_q, of_q);
  }

  Panel<T, P> p;
  Panel<T, Q> q;
  math::ClassPair<V, P, Q> pair;
  V ratios[kShortClasses], kl{}, unfloored{};
};

int64_t tiles_of(const RowPairs& pairs) {
  return divide_up(pairs.p.count, rows_per_tile(pairs.p.classes()));
}

constexpr int64_t kTileGrain = kRowGrain / kTile / 2;

// Calls body(first pair, pairs, p's entries, q's entries) on each of these tiles of whole panels.
template <class T, class Body>
void for_each_tile(const RowPairs& pairs, int64_t begin, int64_t end, const Body& body) {
  const Rows &p = pairs.p, &q = pairs.q;
  const int64_t classes = p.classes(), per_tile = rows_per_tile(classes);
  const Layout p_layout = layout_of(p), q_layout = layout_of(q);
  alignas(64) T p_buffer[kTile], q_buffer[kTile];
  for (int64_t first = begin * per_tile; first < end * per_tile; first += per_tile) {
    pace();
    const int count = std::min(per_tile, p.count - first);
    body(first, count,
         read_tile(p.data, p.dtype, p_layout, first * classes, count * classes, p_buffer),
         read_tile(q.data, q.dtype, q_layout, first * classes, count * classes, q_buffer));
  }
}

template <class T, class P, class Q>
void find_panels(const RowPairs& pairs, T* kl, int64_t begin, int64_t end, Faults& faults) {
  constexpr int kRows = kLanes<Vector<T>>;
  const int classes = pairs.p.classes();
  for_each_tile<T>(pairs, begin, end, [&](int64_t first, int count, const T* p, const T* q) {
    for (int row = 0; row < count; row += kRows) {
      const int rows = std::min(kRows, count - row), start = row * classes;
      const PanelPair<T, P, Q> panels(pairs, first + row, p + start, q + start, rows, faults);
      for (int lane = 0; lane < rows; ++lane) kl[first + row + lane] = panels.kl[lane];
    }
  });
}

template <class T, class P, class Q>
void differentiate_panels(const PairGradient& job, int64_t begin, int64_t end) {
  constexpr int kRows = kLanes<Vector<T>>;
  const int classes = job.pairs.p.classes();
  const GradientSink of_p(job.of_p), of_q(job.of_q);
  Faults reported_by_forward{0};
  for_each_tile<T>(job.pairs, begin, end, [&](int64_t first, int count, const T* p, const T* q) {
    alignas(64) T p_result[kTile], q_result[kTile];
    T* to_p = of_p.target(first * classes, count % kRows == 0, p_result);
    T* to_q = of_q.target(first * classes, count % kRows == 0, q_result);
    for (int row = 0; row < count; row += kRows) {
      const int rows = std::min(kRows, count - row), start = row * classes;
      T upstream[kRows] = {};
      std::copy_n(static_cast<const T*>(job.upstream) + first + row, rows, upstream);
      const PanelPair<T, P, Q> panels(job.pairs, first + row, p + start, q + start, rows,
                                      reported_by_forward);
      panels.differentiate(load<Vector<T>>(upstream), classes,
                           of_p.is_wanted() ? to_p + start : nullptr,
                           of_q.is_wanted() ? to_q + start : nullptr);
    }
    if (to_p == p_result) of_p.take(p_result, first * classes, count * classes);
    if (to_q == q_result) of_q.take(q_result, first * classes, count * classes);
  });
}

}  // namespace

uint32_t find_short_kl(const RowPairs& pairs, void* kl) {
  Faults faults{0};
  with_types(pairs, [&](auto real, auto p, auto q) {
    using T = decltype(real);
    share(tiles_of(pairs), kTileGrain, [&](int64_t begin, int64_t end) {
      find_panels<T, decltype(p), decltype(q)>(pairs, static_cast<T*>(kl), begin, end, faults);
    });
  });
  return faults;
}

void differentiate_short(const PairGradient& job) {
  with_types(job.pairs, [&](auto real, auto p, auto q) {
    const auto differentiate = differentiate_panels<decltype(real), decltype(p), decltype(q)>;
    const int64_t tiles = tiles_of(job.pairs);
    if (job.of_p.summed || job.of_q.summed) return share_summed(job, tiles, differentiate);
    share(tiles, kTileGrain, [&](int64_t begin, int64_t end) { differentiate(job, begin, end); });
  });
}

}  // namespace torchreparam::cpu
