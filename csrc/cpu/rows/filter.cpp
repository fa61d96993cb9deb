// top_k, top_p and min_p, with no sort of a long row.
//
// A cutoff is found in rounds. Each takes seven of the candidates for pivots, adds up what lies
// above every pivot in one pass, and goes on with the candidates between the two pivots where the
// sum reaches what is needed. That leaves about an eighth, until only a few or equal ones are left.
// For top_p of a long row, a histogram takes the place of the first rounds.
#include <numeric>

#include "cpu/rows/histogram.h"

namespace torchreparam::cpu {
namespace {

using math::kInfinity;
using math::kWordClasses;
using math::splat;

constexpr int kBuckets = 8;
constexpr int kFew = 16;  // candidates that are sorted, since a round would take longer
// Rows this short are read entry by entry: a vector would wait for the stores that pad them.
constexpr int kTiny = 6;

// The next lower number. Where the processor takes subnormals for 0, the next that it tells apart.
template <class T>
T just_below(T x) {
  const T next = std::nextafter(x, -kInfinity<T>);
  return next < x ? next : x - math::kSmallestNormal<T>;
}

// One row at a time. It holds the scratch memory.
template <class T>
class Filter {
 public:
  void run(const RowFilter& job, int64_t r) {
    const Logits row(job.rows, r);
    const math::Limits limits{job.top_k[r], job.top_p[r], job.min_p[r]};
    const bool by_count = limits.top_k < row.classes(), by_mass = limits.top_p < 1;
    const int64_t words = math::words_for(row.classes());
    uint32_t* const kept = job.kept + r * words;
    if (!(by_count || by_mass || limits.min_p > 0) || !find_highs(row)) {
      const uint32_t* const given = job.rows.options.kept_of(r);
      given ? std::copy_n(given, words, kept) : std::fill_n(kept, words, ~0u);
      kept[words - 1] &= ~0u >> (words * kWordClasses - row.classes());
      return;
    }
    scale_ = row.scale();
    random_ = 0;
    Cutoff cutoff;
    if (by_count) cutoff = first_by_rank(row, std::max(limits.top_k, 1.0));
    if (by_count && by_mass) {
      gather({row, highs_.data()}, cutoff.entry, kInfinity<T>, candidates_);
      candidates_.insert(candidates_.end(), cutoff.ties, cutoff.entry);
    }
    if (by_mass) {
      const auto needed = [&](double total) { return limits.needed_mass(total); };
      cutoff =
          cutoff.stricter(by_count ? search<true>(listed(), needed) : first_by_mass(row, needed));
    }
    if (limits.min_p > 0) cutoff = cutoff.stricter(Cutoff::within(limits.min_p, largest_, scale_));
    write(row, cutoff, kept);
  }

 private:
  using V = Vector<T>;
  using Logits = Row<T, math::Logits>;
  using Cutoff = math::Cutoff<T>;
  static constexpr int kStep = kLanes<V>;

  // The row with each tile's largest logit, or else the candidates.
  struct Source {
    Logits row;
    const T* highs;
  };

  Source listed() {
    return {{candidates_.data(), kDType<T>, int64_t(candidates_.size()), 1}, nullptr};
  }

  // Returns whether the row has mass, and holds no NaN or +inf.
  bool find_highs(const Logits& row) {
    alignas(64) T buffer[kTile];
    highs_.assign(row.tiles(), -kInfinity<T>);
    if (row.classes() <= kTiny) {
      bool is_nan = false;
      for (int i = 0; i < row.classes(); ++i) {
        highs_[0] = std::max(highs_[0], row[i]);
        is_nan |= row[i] != row[i];
      }
      return !is_nan && std::isfinite(largest_ = highs_[0]);
    }
    decltype(V{} < 0) is_nan{};
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      if (row.keeps_none_of(tile)) continue;
      const T* entries = row.read(tile, buffer);
      V high = splat<V>(-kInfinity<T>), other_high = high;
      row.fetch(tile + 2);
      // From both ends, for two chains.
      for (int i = 0, j = round_up(row.size(tile), kPad) - kStep; i <= j; i += kStep, j -= kStep) {
        const V front = load<V>(entries + i), back = load<V>(entries + j);
        high = math::larger(front, high);
        other_high = math::larger(back, other_high);
        is_nan |= front + back != front + back;
      }
      highs_[tile] = largest_lane(math::larger(high, other_high));
    }
    largest_ = *std::max_element(highs_.begin(), highs_.end());
    return !math::any(is_nan) && std::isfinite(largest_);
  }

  // If k tiles reach some logit, then so do k classes, and no lower one is a candidate.
  Cutoff first_by_rank(const Logits& row, double k) {
    const auto needed = [k](double count) { return std::min(k, count); };
    if (k >= row.tiles()) return search<false>({row, highs_.data()}, needed);
    spare_ = highs_;
    const auto kth = spare_.begin() + (int64_t(std::ceil(k)) - 1);
    std::nth_element(spare_.begin(), kth, spare_.end(), std::greater());
    gather({row, highs_.data()}, just_below(*kth), kInfinity<T>, candidates_);
    return search<false>(listed(), needed);
  }

  template <class Needed>
  Cutoff first_by_mass(const Logits& row, Needed needed_of) {
    if (!Histogram::suits(row.classes())) return search<true>({row, highs_.data()}, needed_of);
    Histogram histogram(largest_, scale_);
    alignas(64) T buffer[kTile];
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      if (histogram.leaves_out(highs_[tile])) continue;
      histogram.add(row.read(tile, buffer), round_up(row.size(tile), kPad));
    }
    const Histogram::Boundary found = histogram.boundary(needed_of);
    // These are just beyond the bin, or else round to a logit at its end.
    const auto beside = [&](int side) {
      return T(std::clamp<double>(histogram.logit_at(found.bin + 0.51 * side),
                                  math::Logits::kLeastReference<T>, largest_));
    };
    gather({row, highs_.data()}, just_below(beside(1)), beside(-1), candidates_);
    const auto is_outside = [&](T entry) { return histogram.bin_of(entry) != found.bin; };
    candidates_.erase(std::remove_if(candidates_.begin(), candidates_.end(), is_outside),
                      candidates_.end());
    return search<true>(listed(), [&](double) { return found.needed; });
  }

  // The fewest classes in rank order whose mass, or else whose count, is needed_of(that of all).
  template <bool kByMass, class Needed>
  Cutoff search(Source source, Needed needed_of) {
    for (double needed = -1;; source = listed()) {
      if (source.row.classes() <= kFew) return among_few<kByMass>(source.row, needed, needed_of);
      T pivots[kBuckets];
      double sums[kBuckets];
      choose(source.row, pivots);
      add_up<kByMass>(source.row, pivots, sums);
      // Rounding may have left a little more to find than these candidates have.
      const double all = sums[kBuckets - 1];
      needed = std::min(needed < 0 ? needed_of(all) : needed, all);
      const int bucket = std::lower_bound(sums, sums + kBuckets - 1, needed) - sums;
      const T low = pivots[bucket], high = bucket > 0 ? pivots[bucket - 1] : kInfinity<T>;
      if (bucket > 0) needed -= sums[bucket - 1];
      if (low >= just_below(high) && bucket > 0) {
        const double weight = kByMass ? math::Logits::weight<double>(high, largest_, scale_) : 1;
        return Cutoff::reaching(high, weight, needed);
      }
      gather(source, low, high, spare_);
      candidates_.swap(spare_);
    }
  }

  // The end of a search. `needed` is negative until a round has set it.
  template <bool kByMass, class Needed>
  Cutoff among_few(const Logits& row, double needed, Needed needed_of) const {
    T sorted[kFew];
    double weights[kFew];
    const int count = row.classes();
    std::fill_n(sorted, kFew, -kInfinity<T>);
    for (int i = 0; i < count; ++i) {  // an insertion sort with no branch to mispredict
      T entry = row[i];
      for (int j = 0; j < i; ++j) {
        const T other = sorted[j];
        sorted[j] = std::max(other, entry), entry = std::min(other, entry);
      }
      sorted[i] = entry;
    }
    const auto weigh = [&](auto entry) {
      using W = decltype(entry);
      return kByMass ? math::Logits::weight(entry, splat<W>(largest_), splat<W>(scale_))
                     : math::select(entry > -kInfinity<double>, splat<W>(1), 0);
    };
    if (count <= kTiny) {
      for (int i = 0; i < count; ++i) weights[i] = weigh(double(sorted[i]));
    } else {
      for (int i = 0; i < count; i += kLanes<Doubles>)
        store(weights + i, weigh(load_wide(sorted + i)));
    }
    const double all = std::accumulate(weights, weights + count, 0.0);
    needed = std::min(needed < 0 ? needed_of(all) : needed, all);
    int last = 0, ties = 1;
    for (double sum = weights[0]; last + 1 < count && sum < needed; sum += weights[++last]) {
      ties = sorted[last + 1] == sorted[last] ? ties + 1 : 1;
    }
    return {sorted[last], ties};
  }

  // They fall to -inf. One that repeats is moved just below itself, which sets its ties apart. So
  // every round either loses a candidate or ends the search.
  void choose(const Logits& row, T* pivots) {
    for (int i = 0; i < kBuckets - 1; ++i) {
      random_ = random_ * 6364136223846793005 + 1442695040888963407;  // Knuth's generator
      pivots[i] = row[int64_t((random_ >> 32) * 0x1p-32 * row.classes())];
    }
    std::sort(pivots, pivots + kBuckets - 1, std::greater());
    for (int i = 1; i < kBuckets - 1; ++i) {
      if (pivots[i] >= pivots[i - 1]) pivots[i] = just_below(pivots[i - 1]);
    }
    pivots[kBuckets - 1] = -kInfinity<T>;
  }

  // Weights are in double, so that a boundary among 10^5 classes falls where a sort's would.
  template <bool kByMass>
  void add_up(const Logits& row, const T* pivots, double* sums) const {
    constexpr int kWide = kLanes<Doubles>;
    alignas(64) T buffer[kTile];
    alignas(64) double weights[kTile];
    Doubles above[kBuckets] = {};
    const Doubles largest = splat<Doubles>(largest_), scale = splat<Doubles>(scale_);
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      if (row.keeps_none_of(tile)) continue;
      const T* entries = row.read(tile, buffer);
      const int count = round_up(row.size(tile), kPad);
      for (int i = 0; kByMass && i < count; i += 2 * kWide) {
        using math::twin;
        const auto two = twin(load_wide(entries + i), load_wide(entries + i + kWide));
        store(weights + i, math::Logits::weight(two, twin(largest, largest), twin(scale, scale)));
      }
      for (int i = 0; i < count; i += kWide) {
        const Doubles entry = load_wide(entries + i);
        const Doubles weight = kByMass ? load<Doubles>(weights + i) : splat<Doubles>(1);
        TR_UNROLL
        for (int j = 0; j < kBuckets; ++j) {
          above[j] = entry > double(pivots[j]) ? above[j] + weight : above[j];
        }
      }
    }
    for (int j = 0; j < kBuckets; ++j) {
      sums[j] = 0;
      for (int lane = 0; lane < kWide; ++lane) sums[j] += above[j][lane];
    }
  }

  // A bit for each of up to 32 padded entries, from test(a vector of them).
  template <class Test>
  static TR_INLINE uint32_t word_where(const T* entries, int count, Test test) {
    uint32_t word = 0;
    TR_UNROLL
    for (int i = 0; i < kWordClasses; i += kStep) {
      if (i < count) word |= math::lane_bits(test(load<V>(entries + i))) << i;
    }
    return word;
  }

  // The logits above `low`, and no higher than `high`.
  static void gather(const Source& source, T low, T high, std::vector<T>& to) {
    alignas(64) T buffer[kTile], found[kTile];
    const auto is_between = [=](V x) { return (x > low) & (x <= high); };
    to.clear();
    for (int64_t tile = 0; tile < source.row.tiles(); ++tile) {
      if (source.highs && source.highs[tile] <= low) continue;
      const T* entries = source.row.read(tile, buffer);
      T* end = found;
      for (int i = 0, size = source.row.size(tile); i < size; i += kWordClasses) {
        uint32_t word = word_where(entries + i, size - i, is_between);
        for (; word != 0; word &= word - 1) *end++ = entries[i + __builtin_ctz(word)];
      }
      to.insert(to.end(), found, end);
    }
  }

  void write(const Logits& row, Cutoff cutoff, uint32_t* kept) const {
    alignas(64) T buffer[kTile];
    const T least = cutoff.entry;
    const auto is_tie = [=](V x) { return x == least; };
    if (row.classes() <= kTiny) {
      uint32_t above = 0, ties = 0;
      for (int i = 0; i < row.classes(); ++i) {
        above |= (row[i] > least) << i, ties |= (row[i] == least) << i;
      }
      *kept = above | math::take_lowest(ties, cutoff.ties);
      return;
    }
    std::fill_n(kept, math::words_for(row.classes()), 0);
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      if (highs_[tile] < least) continue;
      const T* entries = row.read(tile, buffer);
      for (int i = 0, size = row.size(tile); i < size; i += kWordClasses) {
        const uint32_t above = word_where(entries + i, size - i, [&](V x) { return x > least; });
        const uint32_t ties = cutoff.ties ? word_where(entries + i, size - i, is_tie) : 0;
        kept[(tile * kTile + i) / kWordClasses] = above | math::take_lowest(ties, cutoff.ties);
      }
    }
  }

  std::vector<T> highs_, candidates_, spare_;
  T largest_;
  double scale_;
  uint64_t random_;
};

template <class T>
void filter_rows(const RowFilter& job) {
  const int64_t work = job.rows.classes() + 256;  // the rounds of a short row count too
  const int64_t rows = job.rows.count, grain = divide_up(kRowGrain, work);
  // Rows differ in cost with their limits, so a thread takes the next ones when it is free.
  std::atomic<int64_t> next = 0;
  share(rows, grain, [&](int64_t, int64_t) {
    Filter<T> filter;
    for (int64_t begin; (begin = next.fetch_add(grain)) < rows;) {
      for (int64_t row = begin; row < std::min(begin + grain, rows); ++row) {
        pace();
        filter.run(job, row);
      }
    }
  });
}

}  // namespace

void run(const RowFilter& job) {
  job.rows.dtype == DType::kFloat64 ? filter_rows<double>(job) : filter_rows<float>(job);
}

}  // namespace torchreparam::cpu
