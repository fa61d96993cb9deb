// Multinomial counts: their draw, their log-prob and its gradient, all in double.
#include "math/rows/counts.h"

#include <array>
#include <numeric>

#include "cpu/rows/row.h"
#include "math/random/binomial.h"

namespace torchreparam::cpu {
namespace {

using math::splat;

// One whole row in double. The arrays are padded with masked classes.
template <class Form>
struct WideRow {
  explicit WideRow(int64_t classes) : entries(round_up(classes, kPad)), weights(entries.size()) {}

  uint32_t read(const Rows& rows, int64_t row) {
    Row<double, Form>(rows, row).copy(entries.data());
    Doubles high = splat<Doubles>(Form::template kLeastReference<double>), low{}, sum{};
    for (int64_t k = 0; k < rows.classes(); k += kLanes<Doubles>) {
      high = math::larger(load<Doubles>(&entries[k]), high);
      low = math::smaller(load<Doubles>(&entries[k]), low);
    }
    mass = {high[0], 0, 0};
    for (int lane = 1; lane < kLanes<Doubles>; ++lane) {
      mass.reference = std::max(mass.reference, high[lane]);
    }
    high = splat<Doubles>(mass.reference);
    for (int64_t k = 0; k < rows.classes(); k += kLanes<Doubles>) {
      const Doubles weight = Form::weight(load<Doubles>(&entries[k]), high);
      store(&weights[k], weight);
      sum += weight;
    }
    for (int lane = 0; lane < kLanes<Doubles>; ++lane) mass.total += sum[lane];
    if (!Form::kIsLogits && math::any(low < 0)) return kNegativeWeight;
    return mass.total > 0 ? 0 : uint32_t{kNoMass};
  }

  std::vector<double> entries, weights;
  Mass mass;
};

// Calls body(Form{}, begin, end) on ranges of `count` items that each take about `work` elements'
// time, and gathers the faults that it returns.
template <class Body>
uint32_t share_items(const Rows& rows, int64_t count, int64_t work, const Body& body) {
  Faults faults{0};
  share(count, divide_up(kRowGrain, work + 1), [&](int64_t begin, int64_t end) {
    faults |= rows.is_logits ? body(math::Logits{}, begin, end) : body(math::Weights{}, begin, end);
  });
  return faults;
}

// Each class in turn takes a binomial share of the trials that are left. Items run through the
// draws of a row before the next row, so that its weights are found once.
template <class Form>
uint32_t draw_counts(const RowCounts& job, int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes();
  const math::Key key = load_key(job.key, 0);
  WideRow<Form> wide(classes);
  std::vector<double> rests(classes);  // the weight of all later classes
  for (int64_t item = begin; item < end; ++item) {
    pace_at(item, classes);
    const int64_t row = item / job.draws, draw = item % job.draws;
    if (item == begin || draw == 0) {
      if (const uint32_t fault = wide.read(job.rows, row)) return fault;
      for (int64_t k = classes - 1; k > 0; --k) rests[k - 1] = rests[k] + wide.weights[k];
    }
    const int64_t position = draw * job.rows.count + row, first = position * classes;
    double left = job.totals[position];
    int64_t k = 0;
    while (k < classes && left > 0) {
      constexpr int kBatch = 32;
      pace_at(k / kBatch, kBatch);
      const int count = std::min<int64_t>(kBatch, classes - k);
      double uniforms[2][kBatch];
      math::WideWords counter{};
      for (int lane = 0; lane < kLanes<Doubles>; ++lane) counter[lane] = first + k + lane;
      for (int i = 0; i < count; i += kLanes<Doubles>, counter += kLanes<Doubles>) {
        const auto made = math::uniforms_at<Doubles>(key, counter);
        store(uniforms[0] + i, made.draw[0]);
        store(uniforms[1] + i, made.draw[1]);
      }
      for (int i = 0; i < count && left > 0; ++i, ++k) {
        left -= job.counts[first + k] = math::binomial(
            left, wide.weights[k], rests[k], key, first + k, {{uniforms[0][i], uniforms[1][i]}});
      }
    }
    std::fill(job.counts + first + k, job.counts + first + classes, 0);
  }
  return 0;
}

// Most counts are small whole numbers, for which the formula is at its slowest.
double stirling_rest(double count) {
  static const auto small = [] {
    std::array<double, 24> table{};
    for (size_t k = 1; k < table.size(); ++k) table[k] = math::stirling_rest(k);
    return table;
  }();
  const bool listed = count >= 0 && count < small.size() && count == int(count);
  return listed ? small[int(count)] : math::stirling_rest(count);
}

template <class Form>
uint32_t score_counts(const CountScore& job, double* log_prob, int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes(), draws = job.draws();
  const double log_floor = math::log(job.rows.floor);
  WideRow<Form> wide(classes);
  std::vector<double> counts(wide.entries.size());
  for (int64_t item = begin; item < end; ++item) {
    pace_at(item, classes);
    const int64_t row = item / draws, draw = item % draws, position = draw * job.rows.count + row;
    if ((item == begin || draw == 0) && wide.read(job.rows, row) == kNegativeWeight) {
      return kNegativeWeight;
    }
    Row<double, math::Weights>(job.counts, position).copy(counts.data());
    math::CountTerms<Form> terms(wide.mass, std::reduce(counts.begin(), counts.end()), log_floor);
    for (int64_t first = 0; first < classes; first += kTile) {
      if (first > 0) pace();
      for (int64_t k = first, last = std::min(first + kTile, classes); k < last; ++k) {
        terms.add(wide.entries[k], wide.weights[k], counts[k], stirling_rest);
      }
    }
    log_prob[position] = terms.log_prob(stirling_rest);
  }
  return 0;
}

template <class Form>
uint32_t differentiate_counts(const CountScore& job, const double* upstream, void* gradient,
                              int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes(), draws = job.draws();
  WideRow<Form> wide(classes);
  std::vector<double> counts(wide.entries.size()), hits(counts.size());
  // Short rows gather here, and are written a tile at a time.
  std::vector<double> found(kTile + counts.size() + kPad);
  for (int64_t row = begin, waiting = 0; row < end; ++row) {
    if (wide.read(job.rows, row) == kNegativeWeight) return kNegativeWeight;
    for (int64_t k = 0; k < classes; k += kLanes<Doubles>) store(&hits[k], Doubles{});
    bool used = false;
    for (int64_t draw = 0; draw < draws; ++draw) {
      pace_at(row * draws + draw, classes);
      const int64_t position = draw * job.rows.count + row;
      if (upstream[position] == 0) continue;  // counts that are left out of the loss may be NaN
      used = true;
      Row<double, math::Weights>(job.counts, position).copy(counts.data());
      for (int64_t k = 0; k < classes; k += kLanes<Doubles>) {
        const Doubles count = load<Doubles>(&counts[k]);
        store(&hits[k], math::fma(count, upstream[position], load<Doubles>(&hits[k])));
      }
    }
    for (int64_t k = 0; k < classes; ++k) {
      if (!math::counts_have_gradient<Form>(wide.entries[k], wide.mass, job.rows.floor))
        hits[k] = 0;
    }
    const auto terms =
        math::log_prob_terms(splat<Doubles>(wide.mass.reference), splat<Doubles>(wide.mass.total),
                             splat<Doubles>(std::reduce(hits.begin(), hits.end())), used);
    for (int64_t k = 0; k < classes; k += kLanes<Doubles>) {
      store(&found[waiting + k],
            Form::gradient(load<Doubles>(&wide.entries[k]), load<Doubles>(&wide.weights[k]),
                           load<Doubles>(&hits[k]), terms));
    }
    waiting += classes;
    if (waiting < kTile && row + 1 < end) continue;
    write_dense(found.data(), gradient, job.rows.dtype, (row + 1) * classes - waiting, waiting);
    waiting = 0;
  }
  return 0;
}

}  // namespace

uint32_t run(const RowCounts& job) {
  if (!std::all_of(job.totals, job.totals + job.rows.count * job.draws, RowCounts::is_exact))
    return kBadTotal;
  return share_items(job.rows, job.rows.count * job.draws, 32 * job.rows.classes(),
                     [&](auto form, int64_t begin, int64_t end) {
                       return draw_counts<decltype(form)>(job, begin, end);
                     });
}

uint32_t find_log_probs(const CountScore& job, double* log_prob) {
  return share_items(job.rows, job.counts.count, 16 * job.rows.classes(),
                     [&](auto form, int64_t begin, int64_t end) {
                       return score_counts<decltype(form)>(job, log_prob, begin, end);
                     });
}

uint32_t find_gradient(const CountScore& job, const double* upstream, void* gradient) {
  return share_items(job.rows, job.rows.count, (job.draws() + 2) * job.rows.classes(),
                     [&](auto form, int64_t begin, int64_t end) {
                       return differentiate_counts<decltype(form)>(job, upstream, gradient, begin,
                                                                   end);
                     });
}

}  // namespace torchreparam::cpu
