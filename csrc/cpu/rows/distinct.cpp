// Draws without replacement, and the log-prob of each given those before it.
#include "math/rows/distinct.h"

#include "cpu/rows/row.h"

namespace torchreparam::cpu {
namespace {

using math::Runner;
constexpr int kWide = kLanes<Doubles>;

// Finds the order in which a row's classes are drawn.
template <class T, class Form>
class Race {
 public:
  // It will be given rows in ascending order, up to `end_row`.
  Race(const RowScan& scan, int64_t end_row)
      : scan_(scan), classes_(scan.rows.classes()), end_(end_row * classes_) {}

  // Returns the faults. `entries` is padded.
  uint32_t run(int64_t row, const T* entries) {
    const int64_t draws = scan_.picks.draws;
    double largest = Form::template kLeastReference<T>;
    for (int64_t k = 0; k < classes_; ++k) {
      if (!(entries[k] < math::kInfinity<T>)) return kNoMass;
      if (!Form::kIsLogits && entries[k] < 0) return kNegativeWeight;
      largest = std::max<double>(largest, entries[k]);
    }
    runners_.clear();
    double bar = -math::kInfinity<double>;
    for (int64_t first = 0; first < classes_; first += kTile) {
      if (first > 0) pace();
      const int count = std::min<int64_t>(kTile, classes_ - first);
      const double* noise = noise_at(row * classes_ + first, count);
      double score[kTile];
      for (int i = 0; i < count; i += kWide) {
        const Doubles entry = load_wide(entries + first + i);
        store(score + i, math::race_score<Form>(entry, largest, load<Doubles>(noise + i)));
      }
      for (int i = 0; i < count; ++i) {
        if (score[i] < bar || entries[first + i] == Form::template kMasked<T>) continue;
        runners_.push_back({score[i], noise[i], first + i});
      }
      if (int64_t(runners_.size()) >= 2 * draws) bar = keep_best();
    }
    if (runners_.empty()) return kNoMass;
    if (int64_t(runners_.size()) < draws) return kTooFewClasses;
    if (place_by_counting(row)) return 0;
    sort_runners();
    for (int64_t draw = 0; draw < draws; ++draw) index(row, draw) = runners_[draw].index;
    return 0;
  }

 private:
  int64_t& index(int64_t row, int64_t draw) const {
    return scan_.picks.index[scan_.picks.position(row, draw)];
  }

  // A long sort takes many times as long as the passes around it, so it has to be paced too.
  void sort_runners() {
    if (int64_t(runners_.size()) <= kRowGrain) return std::sort(runners_.begin(), runners_.end());
    int64_t comparisons = 0;
    std::sort(runners_.begin(), runners_.end(), [&](const Runner& a, const Runner& b) {
      pace_at(comparisons++);
      return a < b;
    });
  }

  // The Gumbel noise of `count` classes. It is made a tile at a time, which serves many short rows.
  const double* noise_at(int64_t first, int count) {
    if (first + count > noise_end_) {
      const int made = std::min<int64_t>(kTile, end_ - first);
      fill_uniforms(scan_, first, 1, made, noise_);
      for (int i = 0; i < made; i += kWide)
        store(noise_ + i, math::gumbel(load<Doubles>(noise_ + i)));
      noise_begin_ = first;
      noise_end_ = first + made;
    }
    return noise_ + (first - noise_begin_);
  }

  // Returns the score that a class must now reach.
  double keep_best() {
    std::nth_element(runners_.begin(), runners_.begin() + scan_.picks.draws - 1, runners_.end());
    runners_.resize(scan_.picks.draws);
    return runners_.back().score;
  }

  // A runner's place is the number of higher scores. For a few runners, counting those beats a
  // sort, whose branches can't be predicted. False if there are too many, or if two scores tie.
  bool place_by_counting(int64_t row) const {
    constexpr int kMost = 256;
    if (runners_.size() > kMost) return false;
    const int count = runners_.size();
    double scores[kMost];
    for (int i = 0; i < count; ++i) scores[i] = runners_[i].score;
    std::fill(scores + count, scores + round_up(count, kWide), 0);
    int64_t sum_of_places = 0;
    for (int first = 0; first < count; first += kWide) {
      const Doubles own = load<Doubles>(scores + first);
      math::DoubleMask places{};
      for (int i = 0; i < count; ++i) places -= own < scores[i];
      for (int lane = 0; lane < std::min(kWide, count - first); ++lane) {
        if (places[lane] < scan_.picks.draws)
          index(row, places[lane]) = runners_[first + lane].index;
        sum_of_places += places[lane];
      }
    }
    return sum_of_places == count * (count - 1) / 2;
  }

  const RowScan& scan_;
  const int64_t classes_, end_;
  std::vector<Runner> runners_;
  double noise_[kTile + kWide] = {};
  int64_t noise_begin_ = 0, noise_end_ = 0;
};

// A copy of some consecutive rows, from which drawn classes can be struck. What concerns each draw
// lies in arrays that run through the draws of all those rows, so that short rows fill the lanes.
template <class T, class Form>
class Urn {
 public:
  Urn(const Rows& rows, const Picks& picks, int64_t most_rows)
      : rows_(rows),
        picks_(picks),
        pitch_(round_up(rows.classes(), kPad)),
        capacity_(std::clamp<int64_t>(kTile / pitch_, 1, most_rows)),
        entries_(capacity_ * pitch_),
        factors_(per_draw()),
        picked(per_draw()),
        references(per_draw()),
        totals(per_draw()) {}

  // It can be read as vectors from any draw, and from the next.
  std::vector<double> per_draw() const {
    return std::vector<double>(capacity_ * picks_.draws + kWide, 1);
  }

  // Takes as many rows as fit from `first` on, and returns their number.
  int64_t fill(int64_t first, int64_t end) {
    pace();
    first_ = first;
    count_ = std::min(capacity_, end - first);
    for (int64_t r = 0; r < count_; ++r) Row<T, Form>(rows_, first + r).copy(entries(r));
    return count_;
  }

  T* entries(int64_t r) { return &entries_[r * pitch_]; }
  int64_t position(int64_t r, int64_t draw) const { return picks_.position(first_ + r, draw); }
  int64_t index(int64_t r, int64_t draw) const { return picks_.index[position(r, draw)]; }

  math::Mass<Doubles> masses(int64_t i) const {
    return {load<Doubles>(&references[i]), load<Doubles>(&totals[i]), Doubles{}};
  }

  // Finds `picked` and the masses. These are summed from the last draw back, since taking a drawn
  // weight from the total would cancel.
  bool weigh(Faults& faults) {
    const int64_t draws = picks_.draws;
    for (int64_t r = 0; r < count_; ++r) {
      for (int64_t draw = 0; draw < draws; ++draw) {
        const int64_t k = index(r, draw);
        if (k < 0 || k >= rows_.classes()) {
          faults |= kNoSuchClass;
          return false;
        }
        picked[r * draws + draw] = entries(r)[k];
        if (draw + 1 < draws) entries(r)[k] = Form::template kMasked<T>;
      }
    }
    for (int64_t r = 0; r < count_; ++r) {
      const Mass left = Row<T, Form>(entries(r), kDType<T>, pitch_, 1).weigh(false, parts_, faults);
      const int64_t last = (r + 1) * draws - 1;
      references[last] = left.reference;
      for (int64_t i = last - 1; i >= r * draws; --i) {
        references[i] = std::max(references[i + 1], picked[i]);
      }
      last_totals_[r] = left.total;
    }
    // The lanes of a row's last draw get values that are never read.
    for (int64_t i = 0; i < count_ * draws; i += kWide) {
      const Doubles reference = load<Doubles>(&references[i]);
      const Doubles later = load<Doubles>(&references[i + 1]);
      store(&totals[i], Form::weight(load<Doubles>(&picked[i]), reference));
      store(&factors_[i], Form::weight(later, reference));
    }
    for (int64_t r = 0; r < count_; ++r) {
      const int64_t last = (r + 1) * draws - 1;
      totals[last] = last_totals_[r];
      for (int64_t i = last - 1; i >= r * draws; --i) totals[i] += factors_[i] * totals[i + 1];
    }
    return true;
  }

 private:
  const Rows& rows_;
  const Picks& picks_;
  const int64_t pitch_, capacity_;
  int64_t first_ = 0, count_ = 0;
  std::vector<T> entries_;
  std::vector<Mass> parts_;
  double last_totals_[kTile / kPad];
  std::vector<double> factors_;  // from the next draw's reference to this one's

 public:
  std::vector<double> picked;              // each draw's entry
  std::vector<double> references, totals;  // the mass of the classes that were left for each draw
};

template <class T, class Form>
void scan_rows(const RowScan& scan, int64_t begin, int64_t end, Faults& faults) {
  const int64_t draws = scan.picks.draws;
  const Doubles log_floor = math::splat<Doubles>(math::log(scan.rows.floor));
  Race<T, Form> race(scan, end);
  Urn<T, Form> urn(scan.rows, scan.picks, end - begin);
  for (int64_t first = begin, rows; first < end; first += rows) {
    rows = urn.fill(first, end);
    for (int64_t r = 0; r < rows; ++r) {
      if (const uint32_t fault = race.run(first + r, urn.entries(r))) {
        faults |= fault;
        return;
      }
    }
    if (!urn.weigh(faults)) return;
    double* const found = urn.picked.data();
    for (int64_t i = 0; i < rows * draws; i += kWide) {
      const auto left = urn.masses(i);
      store(found + i, Form::log_prob(load<Doubles>(found + i), left.reference,
                                      math::log_total(left), log_floor));
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t draw = 0; draw < draws; ++draw) {
        static_cast<T*>(scan.log_prob)[urn.position(r, draw)] = found[r * draws + draw];
      }
    }
  }
}

template <class T, class Form>
void differentiate_rows(const RowGradient& job, int64_t begin, int64_t end, Faults& faults) {
  using V = Vector<T>;
  const int64_t draws = job.picks.draws, classes = job.rows.classes();
  Urn<T, Form> urn(job.rows, job.picks, end - begin);
  std::vector<double> hits = urn.per_draw(), carried = urn.per_draw();
  for (int64_t first = begin, rows; first < end; first += rows) {
    rows = urn.fill(first, end);
    if (!urn.weigh(faults)) return;
    for (int64_t i = 0; i < rows * draws; i += kWide) {
      store(&carried[i + 1], math::share_left<Form>(urn.masses(i + 1), urn.masses(i)));
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t draw = 0, i = r * draws; draw < draws; ++draw, ++i) {
        const Mass left{urn.references[i], urn.totals[i], 0};
        const double hit = static_cast<const T*>(job.of_log_prob)[urn.position(r, draw)];
        hits[i] = is_above_floor<Form>(urn.picked[i], left, job.rows.floor) ? hit : 0;
        carried[i] = (draw > 0 ? carried[i - 1] * carried[i] : 0) + hits[i];
      }
    }
    for (int64_t i = 0; i < rows * draws; i += kWide) {
      store(&hits[i],
            math::gradient_of_drawn<Form>(load<Doubles>(&urn.picked[i]), urn.masses(i),
                                          load<Doubles>(&hits[i]), load<Doubles>(&carried[i])));
    }
    // The gradients take the entries' place, with no padding between rows.
    for (int64_t r = 0; r < rows; ++r) {
      using math::splat;
      const int64_t last = (r + 1) * draws - 1;
      const auto terms = math::log_prob_terms(splat<V>(urn.references[last]),
                                              splat<V>(urn.totals[last]), splat<V>(carried[last]));
      T* const to = urn.entries(0) + r * classes;
      for (int64_t k = 0; k < classes; k += kLanes<V>) {
        const V entry = load<V>(urn.entries(r) + k);
        store(to + k, Form::gradient(entry, Form::weight(entry, terms.reference), V{}, terms));
      }
      for (int64_t draw = 0; draw < draws; ++draw) to[urn.index(r, draw)] = hits[r * draws + draw];
    }
    write_dense(urn.entries(0), job.gradient, job.rows.dtype, first * classes, rows * classes);
  }
}

int64_t grain(const Rows& rows) { return divide_up(kRowGrain / 8, rows.classes()); }

}  // namespace

uint32_t scan_distinct(const RowScan& scan) {
  Faults faults{0};
  with_types(scan.rows, [&](auto real, auto form) {
    share(scan.rows.count, grain(scan.rows), [&](int64_t begin, int64_t end) {
      scan_rows<decltype(real), decltype(form)>(scan, begin, end, faults);
    });
  });
  return faults;
}

uint32_t differentiate_distinct(const RowGradient& job) {
  Faults faults{0};
  with_types(job.rows, [&](auto real, auto form) {
    share(job.rows.count, grain(job.rows), [&](int64_t begin, int64_t end) {
      differentiate_rows<decltype(real), decltype(form)>(job, begin, end, faults);
    });
  });
  return faults;
}

}  // namespace torchreparam::cpu
