// Draws without replacement: the first few of each row's math::Runners.
#include "cuda/rows/row.cuh"
#include "cuda/rows/sort.cuh"
#include "math/rows/distinct.h"

namespace torchreparam::cuda {
namespace {

// Up to this many draws, each part first picks its own winners, and only those are sorted.
constexpr int kFewWinners = 32;
// Rows are sorted in batches of about this many runners, to bound the scratch.
constexpr int64_t kBatchRunners = 1 << 22;

using math::Runner;

// It loses to any class that can be drawn.
TR_DEVICE Runner nobody() { return {-math::kInfinity<double>, -math::kInfinity<double>, -1}; }

struct Better {
  TR_DEVICE Runner operator()(const Runner& a, const Runner& b) const { return a < b ? a : b; }
};

template <class Form>
struct Race {
  Table rows;
  Picks picks;
  const int64_t* key;
  const Mass* masses;

  TR_DEVICE Runner runner(int64_t row, int64_t index) const {
    if (index >= rows.classes()) return nobody();
    const double entry = rows[row].template at<double>(index);
    // No NaN may reach the sort.
    if (!(entry > Form::template kMasked<double> && entry < math::kInfinity<double>))
      return nobody();
    const int64_t counter = row * rows.classes() + index;
    const double noise = math::gumbel(math::uniforms_at<double>(load_key(key, 0), counter).draw[0]);
    return {math::race_score<Form>(entry, masses[row].reference, noise), noise, index};
  }
};

template <class Form>
void list_all(const Race<Form> race, int64_t first_row, const Runs<Runner> to) {
  for_each(to.rows * to.row_length, [=] __device__(int64_t i) {
    to.items[i] = race.runner(first_row + i / to.row_length, i % to.row_length);
  });
}

template <class Form>
void list_winners(const Race<Form> race, int64_t first_row, const Runs<Runner> to) {
  const int64_t parts = to.rows * race.rows.parts.size;
  for_each_team(parts, race.rows.lanes, [=] __device__(const Team& team, int64_t item) {
    int64_t row = item;
    const Span span{race.rows.parts.split(row) * kPart + team.lane, team.lanes};
    // Kept in order, by insertion, so that each round looks at the first alone.
    Runner own[kChunk];
#pragma unroll
    for (Runner& each : own) each = nobody();
#pragma unroll 1
    for (int j = 0; j < kChunk; ++j) {
      Runner next = race.runner(first_row + row, span[j]);
#pragma unroll
      for (Runner& each : own) {
        const Runner held = each;
        if (!(next < held)) continue;
        each = next;
        next = held;
      }
    }
    for (int place = 0; place < to.run_length; ++place) {
      const Runner winner = team.reduce(own[0], Better{});
      if (team.leads()) to.items[item * to.run_length + place] = winner;
      if (winner.index != own[0].index) continue;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) own[j] = j + 1 < kChunk ? own[(j + 1) % kChunk] : nobody();
    }
  });
}

void keep_winners(const Runs<Runner> sorted, const Picks picks, int64_t first_row) {
  for_each(sorted.rows * picks.draws, [=] __device__(int64_t i) {
    const int64_t row = i / picks.draws, draw = i % picks.draws;
    const int64_t index =
        draw < sorted.row_length ? sorted.items[row * sorted.row_length + draw].index : -1;
    if (index < 0) report(kTooFewClasses);
    picks.index[picks.position(first_row + row, draw)] = index < 0 ? 0 : index;
  });
}

template <class Form>
void run_race(const RowScan& scan) {
  const Scratch<Mass> masses(scan.rows.count);
  find_masses(scan.rows, false, watch_for(true), masses.data());
  const Race<Form> race{Table::of(scan.rows), scan.picks, scan.key, masses.data()};
  const int64_t draws = scan.picks.draws;
  const bool few = draws <= kFewWinners;
  const int64_t length = few ? race.rows.parts.size * draws : race.rows.classes();
  const int64_t batch = std::min(divide_up(kBatchRunners, length), scan.rows.count);
  const Scratch<Runner> listed(batch * length), spare(batch * length);
  for (int64_t first = 0; first < scan.rows.count; first += batch) {
    const Runs<Runner> runs{listed.data(), std::min(batch, scan.rows.count - first), length,
                            few ? draws : 1};
    few ? list_winners(race, first, runs) : list_all(race, first, runs);
    keep_winners(sort_rows(runs, draws, spare.data()), scan.picks, first);
  }
}

}  // namespace

void draw_distinct(const RowScan& scan) {
  scan.rows.is_logits ? run_race<math::Logits>(scan) : run_race<math::Weights>(scan);
}

}  // namespace torchreparam::cuda
