// Rows one at a time, with the lanes across classes: long rows, and many draws from one row.
#include "cpu/rows/row.h"

namespace torchreparam::cpu {
namespace {

// Up to this many draws from a row are looked at one by one; more get a table over the classes.
constexpr int kFewDraws = 8;

bool is_short(const Rows& rows, const Picks& picks) {
  return rows.classes() <= kShortClasses && picks.draws <= kFewDraws;
}

// Moves each index on to the first of its next `width` ascending sums that exceeds its threshold,
// or else to the last. The searches take each step together, so that their waits for memory
// overlap.
void search(const double* sums, int64_t width, const double* thresholds, int count,
            int64_t* index) {
  for (; width > 1; width -= width / 2) {
    const int64_t half = width / 2;
    for (int i = 0; i < count; ++i) {
      index[i] += half & -int64_t(sums[index[i] + half - 1] <= thresholds[i]);
    }
  }
}

// Inverts the running sum in two steps, a tile and then a class, each in double.
template <class T, class Form>
class Sampler {
 public:
  void prepare(const Row<T, Form>& row, const Mass& whole, const std::vector<Mass>& parts,
               int64_t draws) {
    row_ = &row;
    parts_ = parts.data();
    tile_sums_.assign(row.tiles() + 1, 0);
    for (int64_t tile = 0; row.tiles() > 1 && tile < row.tiles(); ++tile) {
      const Mass& part = parts[tile];
      const double factor =
          part.total == 0 ? 0 : Form::weight(part.reference, whole.reference, row.scale());
      tile_sums_[tile + 1] = tile_sums_[tile] + factor * part.total;
    }
    class_sums_.resize(draws >= row.tiles() ? row.tiles() * width() : 0);
    if (class_sums_.empty()) return;
    share(row.tiles(), kRowGrain / kTile, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) sum_tile(tile, &class_sums_[tile * kTile]);
    });
  }

  // `points` come as uniforms, and are overwritten.
  void draw(double* points, int count, int64_t* index) const {
    std::fill_n(index, count, 0);
    if (row_->tiles() > 1) {
      for (int i = 0; i < count; ++i) points[i] = math::threshold(points[i], tile_sums_.back());
      search(&tile_sums_[1], row_->tiles(), points, count, index);
      for (int i = 0; i < count; ++i) {
        const double before = tile_sums_[index[i]], after = tile_sums_[index[i] + 1];
        points[i] = (points[i] - before) / (after - before);
        index[i] *= kTile;
      }
    }
    const int last = width() - 1;
    if (!class_sums_.empty()) {
      const double* sums = class_sums_.data();
      for (int i = 0; i < count; ++i) points[i] = math::threshold(points[i], sums[index[i] + last]);
      search(sums, width(), points, count, index);
    } else {
      for (int i = 0; i < count; ++i) {
        double sums[kTile];
        sum_tile(index[i] / kTile, sums);
        const double threshold = math::threshold(points[i], sums[last]);
        int64_t within = 0;
        search(sums, width(), &threshold, 1, &within);
        index[i] += within;
      }
    }
    // Only the sums of a row that is at fault can lead a search into the padding.
    for (int i = 0; i < count; ++i) index[i] = std::min(index[i], row_->classes() - 1);
  }

 private:
  int width() const { return row_->size(0); }

  // The last tile is padded to the width of the others.
  void sum_tile(int64_t tile, double* sums) const {
    using V = Vector<T>;
    alignas(64) T weights[kTile];
    const T* entries = row_->read(tile, weights);
    const V reference = math::splat<V>(parts_[tile].reference),
            scale = math::splat<V>(row_->scale());
    const int size = row_->size(tile);
    for (int i = 0; i < size; i += kLanes<V>) {
      store(weights + i, Form::weight(load<V>(entries + i), reference, scale));
    }
    double sum = 0;
    for (int i = 0; i < size; ++i) sums[i] = sum += weights[i];
    std::fill(sums + size, sums + width(), sum);
  }

  const Row<T, Form>* row_ = nullptr;
  const Mass* parts_ = nullptr;
  std::vector<double> tile_sums_;   // before each tile, and after the last
  std::vector<double> class_sums_;  // within each tile; empty where few tiles will be needed
};

template <class T, class Form>
void scan_rows(const RowScan& scan, int64_t begin, int64_t end, Faults& faults) {
  const Picks& picks = scan.picks;
  const double log_floor = math::log(scan.rows.floor);
  std::vector<Mass> parts;
  Sampler<T, Form> sampler;
  for (int64_t r = begin; r < end; ++r) {
    pace_at(r, scan.rows.classes() + picks.draws);
    const Row<T, Form> row(scan.rows, r);
    const Mass mass = row.weigh(scan.entropy, parts, faults);
    const double log_total = math::log_total(mass);
    if (!(mass.total > 0)) faults |= kNoMass;
    if (scan.masses) scan.masses[r] = mass;
    if (scan.entropy) static_cast<T*>(scan.entropy)[r] = math::entropy(mass, log_total);
    if (scan.draws()) sampler.prepare(row, mass, parts, picks.draws);
    share(divide_up(picks.draws, kTile), 8, [&](int64_t first_batch, int64_t end_batch) {
      for (int64_t batch = first_batch; batch < end_batch; ++batch) {
        if (batch > 0) pace();
        const int count = std::min<int64_t>(kTile, picks.draws - batch * kTile);
        const int64_t first = picks.position(r, batch * kTile), step = picks.draw_step;
        if (scan.draws()) {
          double uniforms[kTile];
          int64_t drawn[kTile];
          fill_uniforms(scan, first, step, count, uniforms);
          sampler.draw(uniforms, count, drawn);
          for (int i = 0; i < count; ++i) picks.index[first + i * step] = drawn[i];
        }
        if (!scan.log_prob) continue;
        double found[kTile];
        for (int i = 0; i < count; ++i) {
          const uint64_t index = picks.index[first + i * step];
          if (index >= uint64_t(row.classes())) faults |= kNoSuchClass;
          found[i] = row[std::min<uint64_t>(index, row.classes() - 1)];
        }
        std::fill(found + count, found + round_up(count, kLanes<Doubles>), 0);
        for (int i = 0; i < count; i += kLanes<Doubles>) {
          using math::splat;
          store(found + i, Form::log_prob(load<Doubles>(found + i), splat<Doubles>(mass.reference),
                                          splat<Doubles>(log_total), splat<Doubles>(log_floor),
                                          splat<Doubles>(row.scale())));
        }
        for (int i = 0; i < count; ++i) static_cast<T*>(scan.log_prob)[first + i * step] = found[i];
      }
    });
  }
}

template <class T, class Form>
void differentiate_rows(const RowGradient& job, int64_t begin, int64_t end, Faults& faults) {
  struct Hit {
    int64_t index;
    T gradient;
  };
  const int64_t draws = job.of_log_prob ? job.picks.draws : 0, classes = job.rows.classes();
  std::vector<Hit> few;
  std::vector<double> table;
  for (int64_t r = begin; r < end; ++r) {
    pace_at(r, classes + draws);
    const Row<T, Form> row(job.rows, r);
    const Mass& mass = job.masses[r];
    few.clear();
    table.assign(draws > kFewDraws ? classes : 0, 0);
    double of_log_probs = 0;
    bool uses_log_prob = false;
    for (int64_t draw = 0; draw < draws; ++draw) {
      pace_at(draw);
      const int64_t position = job.picks.position(r, draw), index = job.picks.index[position];
      const T gradient = static_cast<const T*>(job.of_log_prob)[position];
      uses_log_prob |= gradient != 0;
      if (index < 0 || index >= classes) {
        faults |= kNoSuchClass;
      } else if (Form::kIsLogits || is_above_floor<Form>(row[index], mass, job.rows.floor)) {
        of_log_probs += gradient;
        table.empty() ? few.push_back({index, gradient}) : void(table[index] += gradient);
      }
    }
    const double of_entropy = job.of_entropy ? static_cast<const T*>(job.of_entropy)[r] : 0;
    const auto terms =
        math::row_terms<Vector<T>>(mass, of_log_probs, of_entropy, uses_log_prob, row.scale());
    share(row.tiles(), kRowGrain / kTile, [&](int64_t first_tile, int64_t end_tile) {
      alignas(64) T hits[kTile];
      for (int64_t tile = first_tile; tile < end_tile; ++tile) {
        const auto is_here = [&](const Hit& hit) { return hit.index / kTile == tile; };
        const bool any_hit = !table.empty() || std::any_of(few.begin(), few.end(), is_here);
        if (any_hit) std::fill_n(hits, round_up(row.size(tile), kPad), 0);
        if (!table.empty()) std::copy_n(&table[tile * kTile], row.size(tile), hits);
        for (const Hit& hit : few) {
          if (is_here(hit)) hits[hit.index % kTile] += hit.gradient;
        }
        row.write_gradient(job, r * classes, tile, terms, any_hit ? hits : nullptr);
      }
    });
  }
}

}  // namespace

bool keeps_masses(const Rows& rows, const Picks& picks) {
  return !picks.distinct && !is_short(rows, picks);
}

uint32_t run(const RowScan& scan) {
  if (scan.picks.distinct) return scan_distinct(scan);
  if (is_short(scan.rows, scan.picks)) return scan_short(scan);
  Faults faults{0};
  with_types(scan.rows, [&](auto real, auto form) {
    share_rows(scan.rows.count, scan.rows.classes() + 8 * scan.picks.draws,
               [&](int64_t begin, int64_t end) {
                 scan_rows<decltype(real), decltype(form)>(scan, begin, end, faults);
               });
  });
  return faults;
}

uint32_t run(const RowGradient& job) {
  if (job.picks.distinct) return differentiate_distinct(job);
  if (is_short(job.rows, job.picks)) return differentiate_short(job);
  Faults faults{0};
  with_types(job.rows, [&](auto real, auto form) {
    share_rows(job.rows.count, job.rows.classes() + job.picks.draws,
               [&](int64_t begin, int64_t end) {
                 differentiate_rows<decltype(real), decltype(form)>(job, begin, end, faults);
               });
  });
  return faults;
}

}  // namespace torchreparam::cpu
