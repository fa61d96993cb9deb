// The KL between rows, and its gradient.
#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {
namespace {

using Divergence = math::Divergence<double>;

// A pair of rows, as each of its classes needs it.
template <class T, class P, class Q>
struct PairTerms {
  math::ClassPair<T, P, Q> pair;
  T kl, unfloored;
};

template <class T, class P, class Q>
struct Pairs {
  Table p, q;

  TR_DEVICE math::ClassPair<T, P, Q> pair_of(int64_t row, const Divergence& found) const {
    return math::pair_of<T, P, Q>(found, p.options.scale[row], q.options.scale[row]);
  }

  // Calls body(j, p's entry, q's entry, p's probability) for the classes of a chunk.
  template <class Body>
  TR_DEVICE void visit(int64_t row, Span span, const math::ClassPair<T, P, Q>& pair,
                       Body body) const {
    const Chunk<T> of_p = p.entries<T, P>(row, span), of_q = q.entries<T, Q>(row, span);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      body(j, of_p.at[j], of_q.at[j], pair.prob(of_p.at[j]));
    }
  }
};

struct Sums {
  double kl, unfloored;

  TR_DEVICE Sums operator+(Sums b) const { return {kl + b.kl, unfloored + b.unfloored}; }
};

template <class T, class P, class Q>
void find_divergences(const RowPairs& given, T* kl) {
  const Pairs<T, P, Q> pairs{Table::of(given.p), Table::of(given.q)};
  const int64_t rows = given.p.count, parts = pairs.p.parts.size;
  const Scratch<Mass> masses(2 * rows);
  const Scratch<math::ClassPair<T, P, Q>> row_terms(rows);
  const Scratch<Sums> part_sums(rows * parts);
  Mass *const of_p = masses.data(), *const of_q = of_p + rows;
  math::ClassPair<T, P, Q>* const terms = row_terms.data();
  Sums* const sums = part_sums.data();
  Divergence* const kept = given.kept;

  find_masses(given.p, given.in_double(), watch_for(false), of_p);
  find_masses(given.q, given.in_double(), watch_for(false), of_q);
  for_each(rows, [=] __device__(int64_t row) {
    terms[row] = pairs.pair_of(row, {of_p[row], of_q[row]});
  });
  for_each_team(rows * parts, pairs.p.lanes, [=] __device__(const Team& team, int64_t item) {
    int64_t row = item;
    const Span span = pairs.p.span(team, pairs.p.parts.split(row));
    const math::ClassPair<T, P, Q> pair = terms[row];
    T own = 0, unfloored = 0;
    pairs.visit(row, span, pair, [&](int, T p_entry, T q_entry, T prob) {
      own = math::fma(prob, pair.log_ratio(prob, p_entry, q_entry), own);
      if (!Q::kIsLogits) unfloored += pair.unfloored(prob, pair.q_weight(q_entry));
    });
    const Sums all = team.reduce(Sums{own, unfloored});
    if (team.leads()) sums[item] = all;
  });
  for_each_team(rows, lanes_for(parts), [=] __device__(const Team& team, int64_t row) {
    Sums all{};
    for (int64_t part = team.lane; part < parts; part += team.lanes)
      all = all + sums[row * parts + part];
    all = team.reduce(all);
    if (!team.leads()) return;
    kl[row] = all.kl;
    if (kept) kept[row] = {of_p[row], of_q[row], all.kl, all.unfloored};
  });
}

// Where a kernel writes one side's gradient: in place, or in scratch that is then summed.
template <class T>
class Sink {
 public:
  explicit Sink(const SideGradient& side)
      : rows_(side.rows), scratch_(side.summed ? rows_.count * rows_.classes() : 0) {}

  void* data() const { return scratch_.data() ? scratch_.data() : rows_.data; }
  DType dtype() const { return scratch_.data() ? kDType<T> : rows_.dtype; }

  void close() const {
    if (!scratch_.data()) return;
    Operand total{rows_.data, rows_.dtype};
    std::copy_n(rows_.strides, rows_.dims, total.strides);
    const Map map = sum_map(data(), dtype(), rows_.dims, rows_.sizes, total);
    run_tiled(&map, 1);
  }

 private:
  const Rows& rows_;
  Scratch<T> scratch_;
};

template <class T, class P, class Q>
void differentiate(const PairGradient& job) {
  const Pairs<T, P, Q> pairs{Table::of(job.pairs.p), Table::of(job.pairs.q)};
  const Scratch<PairTerms<T, P, Q>> row_terms(pairs.p.count);
  PairTerms<T, P, Q>* const terms = row_terms.data();
  const Divergence* const kept = job.pairs.kept;
  for_each(pairs.p.count, [=] __device__(int64_t row) {
    terms[row] = {pairs.pair_of(row, kept[row]), T(kept[row].kl), T(kept[row].unfloored)};
  });

  const Sink<T> p_sink(job.of_p), q_sink(job.of_q);
  void *const to_p = p_sink.data(), *const to_q = q_sink.data();
  const DType p_dtype = p_sink.dtype(), q_dtype = q_sink.dtype();
  const T* const upstream = static_cast<const T*>(job.upstream);
  for_each_team(pairs.p.all_parts(), pairs.p.lanes, [=] __device__(const Team& team, int64_t row) {
    const Span span = pairs.p.any_span(team, pairs.p.parts.split(row));
    if (!team.live || span.first >= pairs.p.classes()) return;
    const PairTerms<T, P, Q> own = terms[row];
    const T slope = upstream[row];
    Chunk<T> of_p{}, of_q{};
    pairs.visit(row, span, own.pair, [&](int j, T p_entry, T q_entry, T prob) {
      if (to_p) {
        of_p.at[j] =
            own.pair.gradient_of_p(prob, own.pair.log_ratio(prob, p_entry, q_entry), own.kl, slope);
      }
      if (to_q) {
        const T weight = own.pair.q_weight(q_entry);
        of_q.at[j] = own.pair.gradient_of_q(prob, q_entry, weight, own.kl, own.unfloored, slope);
      }
    });
    if (to_p)
      Rule<T, P>(pairs.p.options, row).put_gradient(pairs.p.dense(to_p, p_dtype, row), span, of_p);
    if (to_q)
      Rule<T, Q>(pairs.q.options, row).put_gradient(pairs.p.dense(to_q, q_dtype, row), span, of_q);
  });
  p_sink.close();
  q_sink.close();
}

}  // namespace

uint32_t find_kl(const RowPairs& pairs, void* kl) {
  with_types(pairs, [&](auto real, auto p, auto q) {
    using T = decltype(real);
    find_divergences<T, decltype(p), decltype(q)>(pairs, static_cast<T*>(kl));
  });
  return runtime::faults();
}

void run(const PairGradient& job) {
  with_types(job.pairs, [&](auto real, auto p, auto q) {
    differentiate<decltype(real), decltype(p), decltype(q)>(job);
  });
}

}  // namespace torchreparam::cuda
