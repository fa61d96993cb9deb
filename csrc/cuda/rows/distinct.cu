// The log-prob of each draw without replacement, given those before it, and its gradient. The
// recurrences of csrc/cpu/rows/distinct.cpp run here as scans.
#include "math/rows/distinct.h"

#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {
namespace {

template <class Form>
struct Pool {
  TR_DEVICE Mass operator()(const Mass& a, const Mass& b) const {
    const double reference = math::larger(a.reference, b.reference);
    return {reference,
            Form::weight(a.reference, reference) * a.total +
                Form::weight(b.reference, reference) * b.total,
            0};
  }
};

// x -> factor x + term
struct Step {
  double factor, term;
};

struct Then {
  TR_DEVICE Step operator()(Step a, Step b) const {
    return {a.factor * b.factor, a.term * b.factor + b.term};
  }
};

struct Urn {
  Table rows;
  Picks picks;
  double floor;
  Mass* masses;  // of the classes that were left for each draw

  // Kept inside the row.
  TR_DEVICE int64_t index(int64_t row, int64_t draw) const {
    const int64_t given = picks.index[picks.position(row, draw)];
    if (given >= 0 && given < rows.classes()) return given;
    report(kNoSuchClass);
    return 0;
  }

  TR_DEVICE double picked(int64_t row, int64_t draw) const {
    return rows[row].at<double>(index(row, draw));
  }

  TR_DEVICE Mass& mass(int64_t row, int64_t draw) const { return masses[row * picks.draws + draw]; }
};

// What was left for the last draw is weighed in a copy of the rows, with the other draws masked.
// The earlier masses are summed from there back, since taking a drawn weight away would cancel.
template <class T, class Form>
void weigh_draws(const Rows& rows, const Urn urn) {
  const int64_t classes = rows.classes(), others = urn.picks.draws - 1;
  const Scratch<T> scratch(rows.count * classes);
  const Scratch<Mass> last_masses(rows.count);
  T* const copy = scratch.data();
  Mass* const last = last_masses.data();
  for_each_team(urn.rows.all_parts(), urn.rows.lanes,
                [=] __device__(const Team& team, int64_t row) {
                  const Span span = urn.rows.any_span(team, urn.rows.parts.split(row));
                  if (team.live)
                    urn.rows.dense(copy, kDType<T>, row).put(span, urn.rows[row].load<T>(span, 0));
                });
  for_each(rows.count * others, [=] __device__(int64_t i) {
    copy[i / others * classes + urn.index(i / others, i % others)] = Form::template kMasked<T>;
  });
  find_masses(dense_like(rows, copy, kDType<T>), false, {}, last);
  for_each_team(rows.count, lanes_for(others), [=] __device__(const Team& team, int64_t row) {
    Mass carry = last[row];
    if (team.leads()) urn.mass(row, others) = carry;
    for (int64_t draw = others - 1 - team.lane; draw + team.lane >= 0; draw -= team.lanes) {
      const Mass own{draw >= 0 ? urn.picked(row, draw) : carry.reference, draw >= 0 ? 1.0 : 0.0, 0};
      const Mass later = team.scan(own, carry, Pool<Form>{});
      if (team.live && draw >= 0) urn.mass(row, draw) = Pool<Form>{}(later, own);
    }
  });
}

template <class T, class Form>
void score(const RowScan& scan) {
  const int64_t draws = scan.picks.draws;
  const Scratch<Mass> masses(scan.rows.count * draws);
  const Urn urn{Table::of(scan.rows), scan.picks, scan.rows.floor, masses.data()};
  weigh_draws<T, Form>(scan.rows, urn);
  T* const log_prob = static_cast<T*>(scan.log_prob);
  const double log_floor = math::log(urn.floor);
  for_each(scan.rows.count * draws, [=] __device__(int64_t i) {
    const int64_t row = i / draws, draw = i % draws;
    const Mass mass = urn.mass(row, draw);
    log_prob[urn.picks.position(row, draw)] =
        Form::log_prob(urn.picked(row, draw), mass.reference, math::log_total(mass), log_floor);
  });
}

template <class T, class Form>
void differentiate(const RowGradient& job) {
  const int64_t rows = job.rows.count, draws = job.picks.draws;
  const Scratch<Mass> masses(rows * draws);
  const Urn urn{Table::of(job.rows), job.picks, job.rows.floor, masses.data()};
  weigh_draws<T, Form>(job.rows, urn);

  const Scratch<math::RowTerms<T>> row_terms(rows);
  const Scratch<T> of_drawn(rows * draws);
  math::RowTerms<T>* const terms = row_terms.data();
  T* const own = of_drawn.data();
  const T* const upstream = static_cast<const T*>(job.of_log_prob);
  for_each_team(rows, lanes_for(draws), [=] __device__(const Team& team, int64_t row) {
    Step carry{1, 0};
    for (int64_t first = 0; first < draws; first += team.lanes) {
      const int64_t draw = math::smaller(first + team.lane, draws - 1);
      const Mass mass = urn.mass(row, draw), before = urn.mass(row, draw > 0 ? draw - 1 : 0);
      const double entry = urn.picked(row, draw);
      const bool counts = math::is_above_floor<Form>(entry, mass, urn.floor);
      const Step step{math::share_left<Form>(mass, before),
                      counts ? upstream[urn.picks.position(row, draw)] : 0};
      const double carried = Then{}(team.scan(step, carry, Then{}), step).term;
      if (!team.live || first + team.lane >= draws) continue;
      own[row * draws + draw] = math::gradient_of_drawn<Form>(entry, mass, step.term, carried);
      if (draw == draws - 1) terms[row] = math::row_terms<T>(mass, carried, 0);
    }
  });
  void* const gradient = job.gradient;
  write_gradient_of_terms(job.rows, terms, gradient);
  for_each(rows * draws, [=] __device__(int64_t i) {
    const int64_t row = i / draws;
    write(gradient, urn.rows.first.dtype, row * urn.rows.classes() + urn.index(row, i % draws),
          own[i]);
  });
}

}  // namespace

void scan_distinct(const RowScan& scan) {
  draw_distinct(scan);
  with_types(scan.rows, [&](auto real, auto form) { score<decltype(real), decltype(form)>(scan); });
}

void differentiate_distinct(const RowGradient& job) {
  with_types(job.rows,
             [&](auto real, auto form) { differentiate<decltype(real), decltype(form)>(job); });
}

}  // namespace torchreparam::cuda
