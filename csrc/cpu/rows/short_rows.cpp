// Many short rows with few draws from each. A lane holds a row, so no lane idles however few the
// classes are, and nothing is reduced across lanes. Draws are those of rows.cpp, bit for bit.
#include "cpu/rows/panel.h"

namespace torchreparam::cpu {
namespace {

// Calls body(first row, rows, their entries) on as many whole panels as fit a tile.
template <class T, class Body>
void for_each_tile(const Rows& rows, const Body& body) {
  const int64_t classes = rows.classes(), per_tile = rows_per_tile(classes);
  const Layout layout(rows.dims, rows.sizes, rows.strides);
  share(divide_up(rows.count, per_tile), kRowGrain / kTile, [&](int64_t begin, int64_t end) {
    alignas(64) T buffer[kTile];
    for (int64_t first = begin * per_tile; first < end * per_tile; first += per_tile) {
      pace();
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
  Panel<T, Form> panel(scan.rows, first, tile, rows, scan.entropy, faults);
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
          panel.entries[k][lane], panel.reference[lane], panel.log_total[lane], log_floor);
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
  T uses_log_prob[kRows] = {};
  alignas(64) T hits[kShortClasses][kRows];
  std::fill_n(hits[0], classes * kRows, 0);
  Panel<T, Form> panel(job.rows, first, tile, rows, job.of_entropy, faults);
  panel.take_logs();
  for (int64_t draw = 0; job.of_log_prob && draw < job.picks.draws; ++draw) {
    for (int lane = 0; lane < rows; ++lane) {
      const int64_t position = job.picks.position(first + lane, draw);
      const uint64_t k = job.picks.index[position];
      const T gradient = static_cast<const T*>(job.of_log_prob)[position];
      const Mass mass{panel.reference[lane], panel.total[lane], 0};
      uses_log_prob[lane] += std::abs(gradient);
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
  const V used = load<V>(uses_log_prob) + math::abs(load<V>(of_entropy));
  const math::RowTerms<V> terms{
      load<V>(panel.reference), load<V>(inverse),    load<V>(log), load<V>(entropy),
      load<V>(of_log_probs),    load<V>(of_entropy), used};
  panel.put_gradient(classes, to, [&](int k) {
    return Form::gradient(panel.entries[k], load<V>(panel.weights[k]), load<V>(hits[k]), terms);
  });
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
  const int64_t classes = job.rows.classes();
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
      write_dense(result, job.gradient, job.rows.dtype, first * classes, count * classes);
    });
  });
  return faults;
}

}  // namespace torchreparam::cpu
