// The backward pass over rows, for entropies and for draws with replacement.
#include "cuda/rows/panel.cuh"
#include "cuda/rows/sort.cuh"
#include "cuda/rows/stretch.cuh"

namespace torchreparam::cuda {
namespace {

// A draw's class, and the gradient of its log-prob.
struct Hit {
  int64_t index;
  double gradient;

  TR_DEVICE bool operator<(const Hit& other) const { return index < other.index; }
};

template <class T, class Form>
struct Gradient {
  using Terms = math::RowTerms<T>;

  Table rows;
  void* gradient;
  const Terms* terms;  // if null, each thread finds its own
  Picks picks;         // those that are looked at one by one
  const Mass* masses;
  const T *of_log_prob, *of_entropy;
  double floor;

  TR_DEVICE Rule<T, Form> rule(int64_t row) const { return rows.rule<T, Form>(row); }

  TR_DEVICE Hit hit(int64_t row, int64_t draw) const {
    const int64_t position = picks.position(row, draw), index = picks.index[position];
    if (index < 0 || index >= rows.classes()) {
      report(kNoSuchClass);
      return {};
    }
    const bool counts =
        Form::kIsLogits ||
        math::is_above_floor<Form>(rows[row].template at<double>(index), masses[row], floor);
    return {index, counts ? of_log_prob[position] : 0};
  }

  TR_DEVICE Terms terms_of(int64_t row, double of_log_probs = 0, bool uses_log_prob = false) const {
#pragma unroll 1
    for (int64_t draw = 0; draw < picks.draws; ++draw) {
      const double own = hit(row, draw).gradient;
      of_log_probs += own;
      uses_log_prob |= own != 0;
    }
    return math::row_terms<T>(masses[row], of_log_probs, of_entropy ? of_entropy[row] : 0,
                              uses_log_prob, rule(row).scale);
  }

  static TR_DEVICE T of_class(T entry, T hits, const Terms& terms) {
    return Form::gradient(entry, Form::weight(entry, terms.reference, terms.scale), hits, terms);
  }

  // The finished gradient of one class.
  TR_DEVICE T of_hit(int64_t row, int64_t index, T hits, const Terms& terms) const {
    const Rule<T, Form> own = rule(row);
    return own.finished(of_class(own.entry(rows[row], index), hits, terms), index);
  }

  // Calls put(index, gradient) for each class of the row that was drawn, if takes(index).
  template <class Takes, class Put>
  TR_DEVICE void each_hit(int64_t row, const Terms& terms, Takes takes, Put put) const {
#pragma unroll 1
    for (int draw = 0; draw < picks.draws; ++draw) {
      const int64_t index = picks.index[picks.position(row, draw)];
      if (!takes(index)) continue;
      T hits = 0;
#pragma unroll 1
      for (int other = 0; other < picks.draws; ++other) {
        if (picks.index[picks.position(row, other)] == index) hits += hit(row, other).gradient;
      }
      put(index, of_hit(row, index, hits, terms));
    }
  }

  TR_DEVICE Row target(int64_t row) const { return rows.dense(gradient, rows.first.dtype, row); }
};

// These two write each class as if it were not hit, and then the same thread mends those that are.
template <DType kType, class Form>
void write_stretches(const Gradient<float, Form> job) {
  // The gradient of a weight takes divisions and a log, and more registers.
  for_each_team<kHalfResident - !Form::kIsLogits>(
      job.rows.all_parts(), kWarp, [=] __device__(const Team& team, int64_t row) {
        if (!team.live) return;
        const int64_t part = job.rows.parts.split(row);
        const Row target = job.target(row);
        const Stretch<kType> stretch(target, part);
        const math::RowTerms<float> terms = job.terms[row];
        map_stretch(stretch, job.rows[row], job.rule(row), target,
                    [&](float entry) { return job.of_class(entry, 0, terms); });
        job.each_hit(
            row, terms, [&](int64_t index) { return stretch.takes(index); },
            [&](int64_t index, float found) { write(target.data, kType, index, found); });
      });
}

template <DType kType, class Form>
void write_panels(const Gradient<float, Form> job) {
  for_each_panel<kType>(job.rows, [=] __device__(const Panel<kType>& panel) {
    if (panel.has_row()) {
      const int64_t row = panel.row();
      const math::RowTerms<float> terms = job.terms ? job.terms[row] : job.terms_of(row);
      const Rule<float, Form> rule = job.rule(row);
      panel.each_entry([&](float& entry) { entry = job.of_class(entry, 0, terms) * rule.scale; });
      panel.fill_unless_kept(rule.kept, 0);
      job.each_hit(
          row, terms, [&](int64_t index) { return index >= 0 && index < panel.classes; },
          [&](int64_t index, float found) { panel.entries()[index] = found; });
    }
    panel.store(job.gradient);
  });
}

template <class T, class Form>
void write_chunks(const Gradient<T, Form> job) {
  for_each_team(job.rows.all_parts(), job.rows.lanes,
                [=] __device__(const Team& team, int64_t row) {
                  const Span span = job.rows.any_span(team, job.rows.parts.split(row));
                  if (!team.live || span.first >= job.rows.classes()) return;
                  Chunk<T> chunk = job.rows.template entries<T, Form>(row, span), hits{};
                  const math::RowTerms<T> terms = job.terms ? job.terms[row] : job.terms_of(row);
                  for (int draw = 0; draw < job.picks.draws; ++draw) {
                    const int64_t index = job.picks.index[job.picks.position(row, draw)];
                    if (index < span.first || index > span[kChunk - 1]) continue;
                    const T own = job.hit(row, draw).gradient;
#pragma unroll
                    for (int j = 0; j < kChunk; ++j) hits.at[j] += span[j] == index ? own : 0;
                  }
#pragma unroll
                  for (int j = 0; j < kChunk; ++j)
                    chunk.at[j] = job.of_class(chunk.at[j], hits.at[j], terms);
                  job.rule(row).put_gradient(job.target(row), span, chunk);
                });
}

template <class T, class Form>
void write_gradient(const Gradient<T, Form>& job) {
  if (!has_panels(job.rows) && !has_stretches(job.rows)) return write_chunks(job);
  if constexpr (sizeof(T) == 4) {
    with_dtype(job.rows.first.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      has_panels(job.rows) ? write_panels<kType>(job) : write_stretches<kType>(job);
    });
  }
}

// `others` holds each row's upstream gradient from draws that the job does not list, and `used`
// whether any of those is not 0. Both are null if there are no such draws.
template <class T, class Form>
void find_terms(const Gradient<T, Form> job, const double* others, const int* used,
                math::RowTerms<T>* terms) {
  for_each(job.rows.count, [=] __device__(int64_t row) {
    terms[row] = others ? job.terms_of(row, others[row], used[row]) : job.terms_of(row);
  });
}

TR_DEVICE bool starts_class(const Hit* row, int64_t i) { return i == 0 || row[i - 1] < row[i]; }

// Leaves the sum of each class's hits in its first. After the pass of a given stride, a hit that
// starts a class or a span of 32 strides holds its class's sum up to the end of that span.
void add_up_classes(const Runs<Hit> sorted) {
  const int64_t draws = sorted.row_length;
  for (int64_t stride = 1; stride < draws; stride *= 32) {
    for_each(sorted.rows * draws, [=] __device__(int64_t item) {
      const int64_t i = item % draws, span = 32 * stride;
      Hit* const row = sorted.items + (item - i);
      if (i % span != 0 && !starts_class(row, i)) return;
      const int64_t end = math::smaller((i / span + 1) * span, draws);
      double sum = row[i].gradient;
      for (int64_t j = (i / stride + 1) * stride; j < end && row[j].index == row[i].index;
           j += stride) {
        sum += row[j].gradient;
      }
      row[i].gradient = sum;
    });
  }
}

// The gradient is first written as if no class were hit. Sorting the draws then brings together
// those of each class, and one thread writes that class again.
template <class T, class Form>
void differentiate_many(const Gradient<T, Form> job) {
  const int64_t rows = job.rows.count, draws = job.picks.draws;
  const Scratch<Hit> listed(rows * draws), spare(rows * draws);
  const Scratch<double> upstream(rows * draws), totals(rows);
  const Scratch<int> used(rows);
  const Scratch<math::RowTerms<T>> terms(rows);
  Hit* const hits = listed.data();
  double* const gradients = upstream.data();
  for_each(rows * draws, [=] __device__(int64_t i) {
    const Hit hit = job.hit(i / draws, i % draws);
    hits[i] = hit;
    gradients[i] = hit.gradient;
  });
  add_up(gradients, rows, draws, Along::kRows, totals.data());
  find_used({nullptr, draws, 1, draws, false}, rows, gradients, used.data());
  Gradient<T, Form> unhit = job;
  unhit.picks.draws = 0;
  unhit.terms = terms.data();
  find_terms(unhit, totals.data(), used.data(), terms.data());
  write_gradient(unhit);

  const Runs<Hit> sorted = sort_rows<Hit>({hits, rows, draws, 1}, draws, spare.data());
  add_up_classes(sorted);
  for_each(rows * draws, [=] __device__(int64_t i) {
    const int64_t row = i / draws;
    if (!starts_class(sorted.items + row * draws, i % draws)) return;
    const Hit hit = sorted.items[i];
    const Row target = unhit.target(row);
    write(target.data, target.dtype, hit.index,
          unhit.of_hit(row, hit.index, hit.gradient, unhit.terms[row]));
  });
}

template <class T, class Form>
void differentiate(const RowGradient& given) {
  Gradient<T, Form> job{Table::of(given.rows),
                        given.gradient,
                        nullptr,
                        given.of_log_prob ? given.picks : Picks{},
                        given.masses,
                        static_cast<const T*>(given.of_log_prob),
                        static_cast<const T*>(given.of_entropy),
                        given.rows.floor};
  if (job.picks.draws > kFewDraws) return differentiate_many(job);
  // A row's terms take logs in double, which only a few threads can afford to repeat.
  const Scratch<math::RowTerms<T>> terms(job.rows.lanes > 4 ? job.rows.count : 0);
  if (terms.data()) find_terms(job, nullptr, nullptr, terms.data());
  job.terms = terms.data();
  write_gradient(job);
}

}  // namespace

void find_used(const Picks picks, int64_t rows, const double* upstream, int* used) {
  for_each(rows, [=] __device__(int64_t row) { used[row] = 0; });
  for_each(rows * picks.draws, [=] __device__(int64_t position) {
    // Any number of threads may store it, for they agree.
    if (upstream[position] != 0) used[row_at(picks, rows, position)] = 1;
  });
}

void write_gradient_of_terms(const Rows& rows, const void* terms, void* gradient) {
  with_types(rows, [&](auto real, auto form) {
    using Job = Gradient<decltype(real), decltype(form)>;
    write_gradient(Job{Table::of(rows), gradient, static_cast<const typename Job::Terms*>(terms)});
  });
}

uint32_t run(const RowGradient& job) {
  if (job.picks.distinct) {
    differentiate_distinct(job);
  } else {
    with_types(job.rows,
               [&](auto real, auto form) { differentiate<decltype(real), decltype(form)>(job); });
  }
  return runtime::faults();
}

}  // namespace torchreparam::cuda
