// The log-prob of Multinomial counts, and its gradient.
//
// Most classes of a long row have no count, and only their total weight matters. That is found in
// the working dtype: its error is a small part of their expected count, and the log-prob is at
// least that large. The classes that were seen are listed, and taken in double, where terms cancel.
#include <array>

#include "cpu/rows/counts.h"
#include "math/rows/counts.h"

namespace torchreparam::cpu {
namespace {

using math::splat;

constexpr int kWide = kLanes<Doubles>;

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

// The classes of a row whose count is not 0. The lists are padded with masked classes.
template <class T, class Form>
struct Seen {
  // Lists the classes and their counts.
  void find(const Rows& all, int64_t row) {
    all.dtype == DType::kFloat64 ? find(Row<double, math::Weights>(all, row))
                                 : find(Row<float, math::Weights>(all, row));
  }

  template <class C>
  void find(const Row<C, math::Weights>& given) {
    constexpr int kWord = 64, kStep = kLanes<Vector<C>>;
    alignas(64) C buffer[kTile];
    size = 0;
    for (int64_t tile = 0; tile < given.tiles(); ++tile) {
      const C* const from = given.read(tile, buffer);
      const int width = given.size(tile);
      if (int64_t(classes.size()) < size + width + kWide) {
        const int64_t room = 2 * size + width + kWide;
        classes.resize(room), counts.resize(room), entries.resize(room), weights.resize(room);
      }
      for (int first = 0; first < width; first += kWord) {
        uint64_t word = 0;
        TR_UNROLL
        for (int i = 0; i < kWord; i += kStep) {
          if (first + i >= width) break;
          word |= uint64_t{math::lane_bits(load<Vector<C>>(from + first + i) != 0)} << i;
        }
        for (; word != 0; word &= word - 1, ++size) {
          const int at = first + __builtin_ctzll(word);
          classes[size] = tile * kTile + at, counts[size] = from[at];
        }
      }
    }
    store(&counts[size], Doubles{});
  }

  // Lists their entries and weights too, and returns the row's mass.
  Mass weigh(const Row<T, Form>& row, const WholeRow<T, Form>& whole) {
    for (int64_t i = 0; i < size; ++i) entries[i] = row[classes[i]];
    store(&entries[size], splat<Doubles>(Form::template kMasked<double>));
    const Doubles reference = splat<Doubles>(whole.reference);
    Doubles sums{};
    for (int64_t i = 0; i < size; i += kWide) {
      const Doubles weight = Form::weight(load<Doubles>(&entries[i]), reference);
      store(&weights[i], weight);
      sums += weight;
    }
    const double own = sum_of_lanes(sums);
    // A difference keeps its digits only if it is the larger part.
    unseen =
        own <= whole.total / 2 ? whole.total - own : weigh_others(whole.weights, row.classes());
    return {whole.reference, unseen + own, 0};
  }

  double weigh_others(T* all, int64_t count) {
    if (size == count) return 0;
    taken.resize(size);
    for (int64_t i = 0; i < size; ++i) taken[i] = std::exchange(all[classes[i]], 0);
    Doubles sums{};
    for (int64_t k = 0; k < count; k += kLanes<Vector<T>>)
      sums += widened(load<Vector<T>>(all + k));
    for (int64_t i = 0; i < size; ++i) all[classes[i]] = taken[i];
    return sum_of_lanes(sums);
  }

  double total() const {
    Doubles sum{};
    for (int64_t i = 0; i < size; i += kWide) sum += load<Doubles>(&counts[i]);
    return sum_of_lanes(sum);
  }

  std::vector<int64_t> classes;
  std::vector<double> counts, entries, weights;
  std::vector<T> taken;
  int64_t size = 0;
  double unseen = 0;  // the weight of all the others
};

template <class T, class Form>
uint32_t score_counts(const CountScore& job, double* log_prob, int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes(), draws = job.draws();
  const double log_floor = math::log(job.rows.floor);
  WholeRow<T, Form> whole(classes);
  Seen<T, Form> seen;
  for (int64_t item = begin; item < end; ++item) {
    pace_at(item, classes);
    const int64_t r = item / draws, draw = item % draws, position = draw * job.rows.count + r;
    const Row<T, Form> row(job.rows, r);
    if ((item == begin || draw == 0) && !whole.read(row)) return kNegativeWeight;
    seen.find(job.counts, position);
    math::CountTerms<Form> terms(seen.weigh(row, whole), seen.total(), log_floor);
    Doubles deviances{};
    for (int64_t i = 0; i < seen.size; i += kWide) {
      pace_at(i / kWide, kWide);
      const Doubles count = load<Doubles>(&seen.counts[i]);
      const Doubles deviance =
          terms.deviance(load<Doubles>(&seen.entries[i]), load<Doubles>(&seen.weights[i]), count);
      deviances += math::select(count != 0, deviance, 0);
      terms.negatives |= math::any(count < 0);
    }
    double rests = 0;
    for (int64_t i = 0; i < seen.size; ++i) rests += stirling_rest(seen.counts[i]);
    terms.cost = rests + sum_of_lanes(deviances);
    terms.unseen = seen.unseen;
    log_prob[position] = terms.log_prob(stirling_rest);
  }
  return 0;
}

// Lists a row's hits: its counts times their upstream gradient, summed over its draws. Returns
// whether any of those is in the loss. Counts that are left out of it may be NaN.
template <class T, class Form>
bool find_hits(const CountScore& job, const double* upstream, int64_t row, Seen<T, Form>& seen,
               std::vector<double>& sums) {
  const int64_t classes = job.rows.classes(), draws = job.draws();
  if (draws == 1) {
    seen.find(job.counts, row);
    for (int64_t i = 0; i < seen.size; ++i) seen.counts[i] *= upstream[row];
    return upstream[row] != 0;
  }
  sums.assign(round_up(classes, kPad), 0);
  bool used = false;
  for (int64_t draw = 0; draw < draws; ++draw) {
    pace_at(draw, classes);
    const int64_t position = draw * job.rows.count + row;
    if (upstream[position] == 0) continue;
    used = true;
    const Row<double, math::Weights> counts(job.counts, position);
    for (int64_t tile = 0; tile < counts.tiles(); ++tile) {
      alignas(64) double buffer[kTile];
      const double* const from = counts.read(tile, buffer);
      double* const to = &sums[tile * kTile];
      for (int i = 0; i < counts.size(tile); i += kWide) {
        store(to + i,
              math::fma(load<Doubles>(from + i), upstream[position], load<Doubles>(to + i)));
      }
    }
  }
  seen.find(Row<double, math::Weights>(sums.data(), DType::kFloat64, classes, 1));
  return used;
}

// Turns each of the row's weights into its gradient.
template <class T, class Form>
void differentiate_row(const Mass& mass, double floor, bool used, Seen<T, Form>& seen, T* weights,
                       int64_t classes) {
  using V = Vector<T>;
  for (int64_t i = 0; i < seen.size; ++i) {
    if (!math::counts_have_gradient<Form>(seen.entries[i], mass, floor)) seen.counts[i] = 0;
  }
  const auto terms =
      math::log_prob_terms(splat<Doubles>(mass.reference), splat<Doubles>(mass.total),
                           splat<Doubles>(seen.total()), used);
  // With no hits, a logit's gradient is in proportion to its weight, and all weights' are alike.
  const V unit = splat<V>(Form::gradient(terms.reference, splat<Doubles>(1), Doubles{}, terms)[0]);
  for (int64_t k = 0; k < classes; k += kLanes<V>) {
    store(weights + k, Form::kIsLogits && used ? load<V>(weights + k) * unit : unit);
  }
  for (int64_t i = 0; i < seen.size; i += kWide) {
    const Doubles found =
        Form::gradient(load<Doubles>(&seen.entries[i]), load<Doubles>(&seen.weights[i]),
                       load<Doubles>(&seen.counts[i]), terms);
    for (int lane = 0; lane < std::min<int64_t>(kWide, seen.size - i); ++lane) {
      weights[seen.classes[i + lane]] = found[lane];
    }
  }
}

template <class T, class Form>
uint32_t differentiate_counts(const CountScore& job, const double* upstream, void* gradient,
                              int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes();
  WholeRow<T, Form> whole(classes);
  Seen<T, Form> seen;
  std::vector<double> sums;
  for (int64_t r = begin; r < end; ++r) {
    pace_at(r, classes * (job.draws() + 1));
    const Row<T, Form> row(job.rows, r);
    // A row's last vector spills into the rows after it, so those must be this thread's.
    const bool direct = job.rows.dtype == kDType<T> && (end - r - 1) * classes >= kPad;
    if (!whole.read(row, direct ? static_cast<T*>(gradient) + r * classes : nullptr)) {
      return kNegativeWeight;
    }
    const bool used = find_hits(job, upstream, r, seen, sums);
    const Mass mass = seen.weigh(row, whole);
    differentiate_row(mass, job.rows.floor, used, seen, whole.weights, classes);
    if (!direct) write_dense(whole.weights, gradient, job.rows.dtype, r * classes, classes);
  }
  return 0;
}

}  // namespace

uint32_t find_log_probs(const CountScore& job, double* log_prob) {
  return share_items(job.rows, job.counts.count, 2 * job.rows.classes() + 256,
                     [&](auto real, auto form, int64_t begin, int64_t end) {
                       return score_counts<decltype(real), decltype(form)>(job, log_prob, begin,
                                                                           end);
                     });
}

uint32_t find_gradient(const CountScore& job, const double* upstream, void* gradient) {
  return share_items(job.rows, job.rows.count, (job.draws() + 1) * job.rows.classes() + 256,
                     [&](auto real, auto form, int64_t begin, int64_t end) {
                       return differentiate_counts<decltype(real), decltype(form)>(
                           job, upstream, gradient, begin, end);
                     });
}

}  // namespace torchreparam::cpu
