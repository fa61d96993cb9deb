// Multinomial counts: their draw, their log-prob and its gradient, all in double.
#include "math/rows/counts.h"

#include "cuda/rows/row.cuh"
#include "math/random/binomial.h"

namespace torchreparam::cuda {
namespace {

// A class's weight, and that of all later classes.
struct Share {
  double weight, rest;
};

struct Smaller {
  TR_DEVICE int operator()(int a, int b) const { return a < b ? a : b; }
};

// Each class in turn takes a binomial share of the trials that are left, as on the CPU. Where the
// draws are too few to fill the device, a warp tries its next 32 classes at once: the tries stand
// up to the first class that takes any trials.
void draw_counts(const RowCounts job, const Share* shares) {
  const int64_t classes = job.rows.classes(), positions = job.rows.count * job.draws;
  const int lanes = positions <= 4096 && classes > 8 ? kWarp : 1;
  for_each_team(positions, lanes, [=] __device__(const Team& team, int64_t position) {
    if (!team.live) return;  // a whole warp or a lone thread, so no other waits for it
    const Share* const row = shares + position % job.rows.count * classes;
    const int64_t total = job.totals[position], first = position * classes;
    if (!RowCounts::is_exact(total)) report(kBadTotal);
    const math::Key key = load_key(job.key, 0);
    double left = RowCounts::is_exact(total) ? total : 0;
    for (int64_t next = 0; next < classes;) {
      const int64_t k = next + team.lane;
      const double count = k < classes && left > 0
                               ? math::binomial(left, row[k].weight, row[k].rest, key, first + k)
                               : 0;
      const int last = reduce_in_warp(count > 0 ? team.lane : lanes - 1, lanes, Smaller{});
      if (team.lane <= last && k < classes) job.counts[first + k] = count;
      left -= lanes == 1 ? count : shuffle(count, last);
      next += last + 1;
    }
  });
}

// Rows, with their masses.
template <class Form>
struct Weighed {
  Table rows;
  const Mass* masses;
  double floor;

  TR_DEVICE double entry(int64_t row, int64_t k) const { return rows[row].template at<double>(k); }
  TR_DEVICE double weight(int64_t row, double entry) const {
    return Form::weight(entry, masses[row].reference);
  }
};

template <class Form>
void find_shares(const Weighed<Form> input, Share* shares) {
  const int64_t classes = input.rows.classes();
  for_each_team(input.rows.count, lanes_for(classes),
                [=] __device__(const Team& team, int64_t row) {
                  double carry = 0;
                  for (int64_t k = classes - 1 - team.lane; k + team.lane >= 0; k -= team.lanes) {
                    // A row at fault must not keep a binomial draw from ending.
                    const double given = k >= 0 ? input.weight(row, input.entry(row, k)) : 0;
                    const double weight = given > 0 && given <= 1 ? given : 0,
                                 rest = team.scan(weight, carry);
                    if (team.live && k >= 0) shares[row * classes + k] = {weight, rest};
                  }
                });
}

template <class Form>
void score_counts(const Weighed<Form> input, const Table counts, double* log_prob) {
  const int64_t classes = counts.classes();
  const double log_floor = math::log(input.floor);
  for_each_team(
      counts.count, lanes_for(classes / 2), [=] __device__(const Team& team, int64_t position) {
        const int64_t row = position % input.rows.count;
        const Row given = counts[position];
        double trials = 0;
        for (int64_t k = team.lane; k < classes; k += team.lanes) trials += given.at<double>(k);
        math::CountTerms<Form> terms(input.masses[row], team.reduce(trials), log_floor);
        for (int64_t k = team.lane; k < classes; k += team.lanes) {
          const double entry = input.entry(row, k);
          terms.add(entry, input.weight(row, entry), given.at<double>(k), math::StirlingRest{});
        }
        terms.unseen = team.reduce(terms.unseen);
        terms.cost = team.reduce(terms.cost);
        terms.negatives = team.reduce(terms.negatives);
        if (team.leads()) log_prob[position] = terms.log_prob(math::StirlingRest{});
      });
}

template <class Form>
void differentiate_counts(const Weighed<Form> input, const Table counts, const double* upstream,
                          void* gradient) {
  const int64_t rows = input.rows.count, classes = counts.classes(), draws = counts.count / rows;
  const Scratch<double> of_draws(counts.count * classes),
      of_classes(draws == 1 ? 0 : rows * classes);
  double* const each = of_draws.data();
  double* const hits = draws == 1 ? each : of_classes.data();
  for_each(counts.count * classes, [=] __device__(int64_t i) {
    const double slope = upstream[i / classes];
    each[i] = math::zero_unless_used(slope, counts[i / classes].at<double>(i % classes) * slope);
  });
  const Scratch<int> flags(rows);
  int* const used = flags.data();
  find_used({nullptr, draws, rows, 1, false}, rows, upstream, used);
  if (draws > 1) add_up(each, draws, rows * classes, Along::kColumns, hits);
  for_each_team(rows, lanes_for(classes / 2), [=] __device__(const Team& team, int64_t row) {
    const Mass mass = input.masses[row];
    const auto hits_of = [&](int64_t k, double entry) {
      const bool counts = draws > 0 && math::counts_have_gradient<Form>(entry, mass, input.floor);
      return counts ? hits[row * classes + k] : 0;
    };
    double sum = 0;
    for (int64_t k = team.lane; k < classes; k += team.lanes)
      sum += hits_of(k, input.entry(row, k));
    const auto terms = math::row_terms<double>(mass, team.reduce(sum), 0, used[row]);
    for (int64_t k = team.lane; team.live && k < classes; k += team.lanes) {
      const double entry = input.entry(row, k);
      write(gradient, input.rows.first.dtype, row * classes + k,
            Form::gradient(entry, input.weight(row, entry), hits_of(k, entry), terms));
    }
  });
}

// Calls body(Weighed<Form>).
template <class Body>
uint32_t with_masses(const Rows& rows, bool draws, Body body) {
  const Scratch<Mass> masses(rows.count);
  find_masses(rows, true, watch_for(draws), masses.data());
  with_types(rows, [&](auto, auto form) {
    body(Weighed<decltype(form)>{Table::of(rows), masses.data(), rows.floor});
  });
  return runtime::faults();
}

}  // namespace

uint32_t run(const RowCounts& job) {
  return with_masses(job.rows, true, [&](const auto& input) {
    const Scratch<Share> shares(job.rows.count * job.rows.classes());
    find_shares(input, shares.data());
    draw_counts(job, shares.data());
  });
}

uint32_t find_log_probs(const CountScore& job, double* log_prob) {
  return with_masses(job.rows, false, [&](const auto& input) {
    score_counts(input, Table::of(job.counts), log_prob);
  });
}

uint32_t find_gradient(const CountScore& job, const double* upstream, void* gradient) {
  return with_masses(job.rows, false, [&](const auto& input) {
    differentiate_counts(input, Table::of(job.counts), upstream, gradient);
  });
}

}  // namespace torchreparam::cuda
