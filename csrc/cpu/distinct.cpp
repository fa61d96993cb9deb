// Draws without replacement, and the log-prob of each given those before it.
#include "math/distinct.h"

#include "cpu/row.h"

namespace torchreparam::cpu {
namespace {

// One row at a time, in a copy from which drawn classes can be struck.
template <class T, class Form>
class Urn {
 public:
  Urn(const Rows& rows, const Picks& picks, Faults& faults)
      : rows_(rows),
        picks_(picks),
        faults_(faults),
        entries_(round_up(rows.classes(), kPad)),
        picked(picks.draws),
        masses(picks.draws) {}

  void fill(int64_t row) {
    Row<T, Form>(rows_, row).copy(entries_.data());
    index_ = picks_.index + picks_.position(row, 0);
    row_ = row;
  }

  int64_t& index(int64_t draw) const { return index_[draw * picks_.draw_step]; }

  bool draw(const RowScan& scan) {
    const int64_t classes = rows_.classes();
    double largest = Form::template kLeastReference<T>;
    for (int64_t k = 0; k < classes; ++k) {
      if (!(entries_[k] < math::kInfinity<T>)) return fail(kNoMass);
      if (!Form::kIsLogits && entries_[k] < 0) return fail(kNegativeWeight);
      largest = std::max<double>(largest, entries_[k]);
    }
    runners_.clear();
    double bar = -math::kInfinity<double>;
    for (int64_t first = 0; first < classes; first += kTile) {
      const int count = std::min<int64_t>(kTile, classes - first);
      double noise[kTile], score[kTile];
      fill_uniforms(scan, row_ * classes + first, 1, count, noise);
      for (int i = 0; i < count; i += kLanes<Doubles>) {
        const Doubles entry = load_wide(&entries_[first + i]);
        const Doubles gumbel = math::gumbel(load<Doubles>(noise + i));
        store(noise + i, gumbel);
        store(score + i, math::race_score<Form>(entry, largest, gumbel));
      }
      for (int i = 0; i < count; ++i) {
        if (score[i] < bar || entries_[first + i] == Form::template kMasked<T>) continue;
        runners_.push_back({score[i], noise[i], first + i});
      }
      if (int64_t(runners_.size()) >= 2 * picks_.draws) bar = keep_best();
    }
    if (runners_.empty()) return fail(kNoMass);
    if (int64_t(runners_.size()) < picks_.draws) return fail(kTooFewClasses);
    std::sort(runners_.begin(), runners_.end());
    for (int64_t draw = 0; draw < picks_.draws; ++draw) index(draw) = runners_[draw].index;
    return true;
  }

  // Finds `picked` and `masses`. These are summed from the last draw back, since taking a drawn
  // weight from the total would cancel.
  bool weigh() {
    for (int64_t draw = 0; draw < picks_.draws; ++draw) {
      if (index(draw) < 0 || index(draw) >= rows_.classes()) return fail(kNoSuchClass);
      picked[draw] = entries_[index(draw)];
      if (draw + 1 < picks_.draws) entries_[index(draw)] = Form::template kMasked<T>;
    }
    Row<T, Form> left(entries_.data(), kDType<T>, rows_.classes(), 1);
    masses.back() = left.weigh(false, parts_, faults_);
    for (int64_t draw = picks_.draws - 2; draw >= 0; --draw) {
      const Mass& later = masses[draw + 1];
      const double reference = std::max(later.reference, picked[draw]);
      const double total = Form::weight(picked[draw], reference) +
                           Form::weight(later.reference, reference) * later.total;
      masses[draw] = {reference, total, 0};
    }
    return true;
  }

 private:
  // Returns the score that a class must now reach.
  double keep_best() {
    std::nth_element(runners_.begin(), runners_.begin() + picks_.draws - 1, runners_.end());
    runners_.resize(picks_.draws);
    return runners_.back().score;
  }

  bool fail(Fault fault) {
    faults_ |= fault;
    return false;
  }

  const Rows& rows_;
  const Picks& picks_;
  Faults& faults_;
  int64_t row_ = 0;
  int64_t* index_ = nullptr;
  std::vector<T> entries_;
  std::vector<math::Runner> runners_;
  std::vector<Mass> parts_;

 public:
  std::vector<double> picked;  // each draw's entry
  std::vector<Mass> masses;    // of the classes that were left for each draw
};

template <class T, class Form>
void scan_rows(const RowScan& scan, int64_t begin, int64_t end, Faults& faults) {
  Urn<T, Form> urn(scan.rows, scan.picks, faults);
  const double log_floor = math::log(scan.rows.floor);
  for (int64_t row = begin; row < end; ++row) {
    urn.fill(row);
    if (!urn.draw(scan) || !urn.weigh()) return;
    for (int64_t draw = 0; draw < scan.picks.draws; ++draw) {
      const Mass& mass = urn.masses[draw];
      static_cast<T*>(scan.log_prob)[scan.picks.position(row, draw)] =
          Form::log_prob(urn.picked[draw], mass.reference, math::log_total(mass), log_floor);
    }
  }
}

template <class T, class Form>
void differentiate_rows(const RowGradient& job, int64_t begin, int64_t end, Faults& faults) {
  Urn<T, Form> urn(job.rows, job.picks, faults);
  std::vector<std::pair<int64_t, T>> own(job.picks.draws);
  for (int64_t r = begin; r < end; ++r) {
    urn.fill(r);
    if (!urn.weigh()) return;
    double carried = 0;
    for (int64_t draw = 0; draw < job.picks.draws; ++draw) {
      const Mass &mass = urn.masses[draw], &before = urn.masses[std::max<int64_t>(draw - 1, 0)];
      const double entry = urn.picked[draw];
      double hit = static_cast<const T*>(job.of_log_prob)[job.picks.position(r, draw)];
      if (!is_above_floor<Form>(entry, mass, job.rows.floor)) hit = 0;
      carried = carried * math::share_left<Form>(mass, before) + hit;
      own[draw] = {urn.index(draw), math::gradient_of_drawn<Form>(entry, mass, hit, carried)};
    }
    std::sort(own.begin(), own.end(), [](auto a, auto b) { return a.first < b.first; });
    const Row<T, Form> row(job.rows, r);
    const auto terms = math::row_terms<Vector<T>>(urn.masses.back(), carried, 0);
    auto next = own.begin();
    for (int64_t tile = 0; tile < row.tiles(); ++tile) {
      row.write_gradient(job, r * row.classes(), tile, terms, nullptr, [&](T* gradient) {
        for (; next != own.end() && next->first / kTile == tile; ++next) {
          gradient[next->first % kTile] = next->second;
        }
      });
    }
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
