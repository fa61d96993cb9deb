// Many short rows with few draws from each. A lane holds a row, so no lane idles however few the
// classes are, and nothing is reduced across lanes. Draws are those of rows.cpp, bit for bit.
#include "cpu/row.h"

namespace torchreparam::cpu {
namespace {

constexpr int kWide = kLanes<Doubles>;

// As many rows as there are lanes, turned so that each class is a vector.
template <class T, class Form>
struct Panel {
  using V = Vector<T>;
  static constexpr int kRows = kLanes<V>;

  // Lanes past `rows` repeat the last row.
  Panel(const T* tile, int rows, int classes, bool with_moment, Faults& faults) {
    const T* starts[kRows];
    for (int lane = 0; lane < kRows; ++lane)
      starts[lane] = tile + std::min(lane, rows - 1) * classes;
    V high = math::splat<V>(Form::template kLeastReference<T>), low{}, sum{};
    for (int k = 0; k < classes; ++k) {
      const V entry = entries[k] = column(starts, k, std::make_index_sequence<kRows>());
      high = math::larger(entry, high);
      if (!Form::kIsLogits) low = math::smaller(entry, low);
    }
    if (math::any(low < 0)) faults |= kNegativeWeight;
    for (int k = 0; k < classes; ++k) {
      const V weight = Form::weight(entries[k], high);
      store(weights[k], weight);
      if (with_moment) sum = math::fma(weight, Form::bounded_log_weight(entries[k], high), sum);
    }
    store(reference, high);
    store(moment, sum);
    for (int lane = 0; lane < kRows; lane += kWide) {
      Doubles running{};
      for (int k = 0; k < classes; ++k)
        store(sums[k] + lane, running += load_wide(weights[k] + lane));
      store(total + lane, running);
      if (math::any(!(running > 0))) faults |= kNoMass;
    }
  }

  template <size_t... kLane>
  static TR_INLINE V column(const T* const* starts, int k, std::index_sequence<kLane...>) {
    return V{starts[kLane][k]...};
  }

  void take_logs() {
    for (int lane = 0; lane < kRows; lane += kWide) {
      const math::Mass<Doubles> mass{{}, load<Doubles>(total + lane), load_wide(moment + lane)};
      const Doubles log = math::log_total(mass);
      store(log_total + lane, log);
      store(entropy + lane, math::entropy(mass, log));
    }
  }

  // The class is the number of running sums that don't exceed the threshold.
  void draw(const double* uniforms, int classes, int64_t* index) const {
    for (int lane = 0; lane < kRows; lane += kWide) {
      const Doubles threshold =
          math::threshold(load<Doubles>(uniforms + lane), load<Doubles>(total + lane));
      math::DoubleMask count{};
      for (int k = 0; k + 1 < classes; ++k) count -= load<Doubles>(sums[k] + lane) <= threshold;
      store(index + lane, count);
    }
  }

  V entries[kShortClasses];
  alignas(64) T weights[kShortClasses][kRows];
  alignas(64) double sums[kShortClasses][kRows];
  T reference[kRows], moment[kRows];
  double total[kRows], log_total[kRows], entropy[kRows];
};

// Calls body(first row, rows, their entries) on as many whole panels as fit a tile.
template <class T, class Body>
void for_each_tile(const Rows& rows, const Body& body) {
  static_assert(kShortClasses * kPad <= kTile);
  const int64_t classes = rows.classes(), per_tile = kTile / classes / kPad * kPad;
  const Layout layout(rows.dims, rows.sizes, rows.strides);
  share(divide_up(rows.count, per_tile), kRowGrain / kTile, [&](int64_t begin, int64_t end) {
    alignas(64) T buffer[kTile];
    for (int64_t first = begin * per_tile; first < end * per_tile; first += per_tile) {
      const int count = std::min(per_tile, rows.count - first);
      body(first, count,
           read_tile(rows.data, rows.dtype, layout, first * classes, count * classes, buffer));
    }
  });
}

template <class T, class Form>
void scan_panel(const RowScan& scan, int64_t first, int rows, const T* tile, double log_floor,
                Faults& faults) {
  constexpr int kRows = Panel<T, Form>::kRows;
  const int classes = scan.rows.classes();
  const int64_t step = scan.picks.row_step;
  Panel<T, Form> panel(tile, rows, classes, scan.entropy, faults);
  if (scan.log_prob || scan.entropy) panel.take_logs();
  if (scan.entropy) std::copy_n(panel.entropy, rows, static_cast<T*>(scan.entropy) + first);
  for (int64_t draw = 0; draw < scan.picks.draws; ++draw) {
    const int64_t position = scan.picks.position(first, draw);
    int64_t* index = scan.picks.index + position;
    if (scan.draws()) {
      double uniforms[kRows] = {};
      int64_t drawn[kRows];
      fill_uniforms(scan, position, step, rows, uniforms);
      panel.draw(uniforms, classes, drawn);
      for (int lane = 0; lane < rows; ++lane) index[lane * step] = drawn[lane];
    }
    for (int lane = 0; scan.log_prob && lane < rows; ++lane) {
      const uint64_t k = index[lane * step];
      if (k >= uint64_t(classes)) {
        faults |= kNoSuchClass;
        continue;
      }
      static_cast<T*>(scan.log_prob)[position + lane * step] = Form::template log_prob<double>(
          tile[lane * classes + k], panel.reference[lane], panel.log_total[lane], log_floor);
    }
  }
}

template <class T, class Form>
void differentiate_panel(const RowGradient& job, int64_t first, int rows, const T* tile, T* to,
                         Faults& faults) {
  using V = Vector<T>;
  constexpr int kRows = kLanes<V>;
  const int classes = job.rows.classes();
  T of_log_probs[kRows] = {}, of_entropy[kRows] = {}, inverse[kRows], log[kRows], entropy[kRows];
  alignas(64) T hits[kShortClasses][kRows];
  std::fill_n(hits[0], classes * kRows, 0);
  Panel<T, Form> panel(tile, rows, classes, job.of_entropy, faults);
  panel.take_logs();
  for (int64_t draw = 0; job.of_log_prob && draw < job.picks.draws; ++draw) {
    for (int lane = 0; lane < rows; ++lane) {
      const int64_t position = job.picks.position(first + lane, draw);
      const uint64_t k = job.picks.index[position];
      const T gradient = static_cast<const T*>(job.of_log_prob)[position];
      const Mass mass{panel.reference[lane], panel.total[lane], 0};
      if (k >= uint64_t(classes)) {
        faults |= kNoSuchClass;
      } else if (is_above_floor<Form>(tile[lane * classes + k], mass, job.rows.floor)) {
        hits[k][lane] += gradient;
        of_log_probs[lane] += gradient;
      }
    }
  }
  if (job.of_entropy) std::copy_n(static_cast<const T*>(job.of_entropy) + first, rows, of_entropy);
  for (int lane = 0; lane < kRows; ++lane) {
    inverse[lane] = 1 / T(panel.total[lane]);
    log[lane] = panel.log_total[lane];
    entropy[lane] = panel.entropy[lane];
  }
  const math::RowTerms<V> terms{
      load<V>(panel.reference), load<V>(inverse),      load<V>(log),
      load<V>(entropy),         load<V>(of_log_probs), load<V>(of_entropy)};
  for (int k = 0; k < classes; ++k) {
    const V gradient =
        Form::gradient(panel.entries[k], load<V>(panel.weights[k]), load<V>(hits[k]), terms);
    TR_UNROLL
    for (int lane = 0; lane < kRows; ++lane) to[lane * classes + k] = gradient[lane];
  }
}

}  // namespace

uint32_t scan_short(const RowScan& scan) {
  Faults faults{0};
  const double log_floor = math::log(scan.rows.floor);
  with_types(scan.rows, [&](auto real, auto form) {
    using T = decltype(real);
    constexpr int kRows = kLanes<Vector<T>>;
    for_each_tile<T>(scan.rows, [&](int64_t first, int count, const T* tile) {
      for (int row = 0; row < count; row += kRows) {
        scan_panel<T, decltype(form)>(scan, first + row, std::min(kRows, count - row),
                                      tile + row * scan.rows.classes(), log_floor, faults);
      }
    });
  });
  return faults;
}

uint32_t differentiate_short(const RowGradient& job) {
  Faults faults{0};
  const int64_t classes = job.rows.classes(), elements = job.rows.count * classes, unit = 1;
  const Layout dense(1, &elements, &unit);
  with_types(job.rows, [&](auto real, auto form) {
    using T = decltype(real);
    constexpr int kRows = kLanes<Vector<T>>;
    for_each_tile<T>(job.rows, [&](int64_t first, int count, const T* tile) {
      alignas(64) T result[kTile];
      const bool direct = job.rows.dtype == kDType<T> && count % kRows == 0;
      T* to = direct ? static_cast<T*>(job.gradient) + first * classes : result;
      for (int row = 0; row < count; row += kRows) {
        differentiate_panel<T, decltype(form)>(job, first + row, std::min(kRows, count - row),
                                               tile + row * classes, to + row * classes, faults);
      }
      if (direct) return;
      write_tile(result, job.gradient, job.rows.dtype, dense, first * classes, count * classes);
    });
  });
  return faults;
}

}  // namespace torchreparam::cpu
