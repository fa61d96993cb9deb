// The forward pass over rows: masses, entropies, draws with replacement, and log-probs.
//
// A draw inverts the running sum in two steps, a part and then a class. The sums are in fixed
// point, where a parallel scan is exact: so they never fall, and a masked class adds nothing.
#include "cuda/rows/panel.cuh"
#include "cuda/rows/sort.cuh"
#include "cuda/rows/stretch.cuh"

namespace torchreparam::cuda {
namespace {

// Weights are at most 1, and a part has 2^11 of them. Any weight above 0 gets a unit.
template <class T>
TR_DEVICE uint64_t units_of(T weight) {
  static_assert(kPart <= 1 << 11);
  return weight > 0 && weight <= 1 ? uint64_t(std::ceil(weight * T(0x1p52))) : 0;
}

TR_DEVICE uint64_t threshold_of(double uniform, uint64_t total) {
  return math::smaller(uint64_t(math::threshold(uniform, double(total))), total - 1);
}

// The first of these running sums that exceeds a uniform's share of the last. The uniform is left
// as its place within that step, which is uniform again.
TR_DEVICE int64_t search(const uint64_t* sums, int64_t count, double& uniform) {
  const uint64_t threshold = threshold_of(uniform, sums[count - 1]);
  const int64_t found =
      count_leading(sums, count - 1, [&](uint64_t sum) { return sum <= threshold; });
  const uint64_t before = found > 0 ? sums[found - 1] : 0;
  uniform = double(threshold - before) / double(sums[found] - before);
  return found;
}

// The running sums of a part's weights, spread over its team.
struct RunningSums {
  uint64_t sums[kChunk], total = 0;

  template <class T>
  TR_DEVICE RunningSums(const Team& team, const Chunk<T>& weights) {
    uint64_t own = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) sums[j] = own += units_of(weights.at[j]);
    const uint64_t before = team.scan(own, total);
#pragma unroll
    for (uint64_t& sum : sums) sum += before;
  }

  // Only a part that is at fault leads past its last class.
  TR_DEVICE int search(const Team& team, double uniform) const {
    const uint64_t threshold = threshold_of(uniform, total);
    int passed = 0;
#pragma unroll
    for (const uint64_t sum : sums) passed += sum <= threshold;
    return team.reduce(passed);
  }
};

// A RowScan, and the scratch of a long row's parts.
template <class T, class Form>
struct Scan {
  Table rows;
  Picks picks;
  const int64_t* key;
  const double* uniforms;
  T *log_prob, *entropy;
  Mass* masses;
  double log_floor;
  Watch watch;
  Mass* parts;
  uint64_t* part_sums;

  TR_INLINE bool draws() const { return key || uniforms; }

  // Short rows with few picks are done in one kernel, from registers.
  TR_INLINE bool is_fused() const { return rows.is_short() && picks.draws <= kFewDraws; }

  TR_DEVICE Rule<T, Form> rule(int64_t row) const { return rows.rule<T, Form>(row); }

  TR_DEVICE Chunk<T> entries(const Team& team, int64_t row, int64_t part) const {
    return rows.entries<T, Form>(row, rows.span(team, part));
  }

  TR_DEVICE RunningSums running_sums(const Team& team, int64_t row, int64_t part) const {
    const T reference = (rows.is_short() ? masses : parts)[row * rows.parts.size + part].reference;
    Chunk<T> weights = entries(team, row, part);
    const T scale = rule(row).scale;
#pragma unroll
    for (T& each : weights.at) each = Form::weight(each, reference, scale);
    return {team, weights};
  }

  TR_DEVICE double uniform(int64_t position) const {
    return uniforms ? uniforms[position]
                    : math::uniforms_at<double>(load_key(key, 0), position).draw[0];
  }

  TR_DEVICE int64_t find_part(int64_t row, double& uniform) const {
    return rows.is_short() ? 0
                           : search(part_sums + row * rows.parts.size, rows.parts.size, uniform);
  }

  TR_DEVICE void keep(int64_t position, int64_t index) const {
    picks.index[position] = math::smaller(index, rows.classes() - 1);
  }

  TR_DEVICE void score(int64_t row, int64_t position, double reference, double log_total) const {
    const int64_t index = picks.index[position];
    if (index < 0 || index >= rows.classes()) return report(kNoSuchClass);
    const Rule<T, Form> own = rule(row);
    const double entry = own.template entry<double>(rows[row], index);
    log_prob[position] = Form::log_prob(entry, reference, log_total, log_floor, double(own.scale));
  }

  // Returns the log of the total.
  TR_DEVICE double conclude(int64_t row, const Mass& mass) const {
    if (!(mass.total > 0)) watch(kNoMass);
    if (masses) masses[row] = mass;
    if (!entropy && !log_prob) return 0;
    const double log_total = math::log_total(mass);
    if (entropy) entropy[row] = math::entropy(mass, log_total);
    return log_total;
  }

  // The same, and the log-probs of the row's first picks.
  TR_DEVICE void conclude(int64_t row, const Mass& mass, int scored) const {
    const double log_total = conclude(row, mass);
#pragma unroll 1
    for (int draw = 0; log_prob && draw < scored; ++draw) {
      score(row, picks.position(row, draw), mass.reference, log_total);
    }
  }
};

// One thread adds up a row in order, so its running sums never fall, even in floating point.
template <DType kType, class Form>
TR_DEVICE void draw_from(const Scan<float, Form>& scan, const Panel<kType>& panel,
                         const Tally<float, Form, kType>& tally) {
  double total = 0;
  panel.each_entry([&](float& entry) { total += entry = tally.weight_of(entry); });
  if (!(total > 0)) scan.watch(kNoMass);
#pragma unroll 1
  for (int draw = 0; draw < int(scan.picks.draws); ++draw) {
    const int64_t position = scan.picks.position(panel.row(), draw);
    const double uniform = scan.uniform(position);
    // A key's uniforms are in range as they come.
    const double threshold = scan.uniforms ? math::threshold(uniform, total) : uniform * total;
    double sum = 0;
    int passed = 0;
    panel.each_entry([&](float weight) { passed += (sum += weight) <= threshold; });
    scan.picks.index[position] = math::smaller(passed, panel.classes - 1);
  }
}

template <DType kType, class Form>
void scan_panels(const Scan<float, Form> scan) {
  const int draws = scan.draws(), scores = !draws || scan.log_prob || scan.entropy || scan.masses;
  for_each_panel<kType>(scan.rows, [=] __device__(const Panel<kType>& panel) {
    if (!panel.has_row()) return;
    const Rule<float, Form> rule = scan.rule(panel.row());
    panel.fill_unless_kept(rule.kept, Form::template kMasked<float>);
    Tally<float, Form, kType> tally{rule.scale};
    float low = 0;
    panel.each_entry([&](float entry) {
      tally.reference = tally.highest(entry, tally.reference);
      low = std::fmin(entry, low);
    });
    if (!Form::kIsLogits && low < 0) scan.watch(kNegativeWeight);
    if (scores) panel.each_entry([&](float entry) { tally.add(entry, scan.entropy); });
    if (draws) draw_from(scan, panel, tally);
    if (scores) scan.conclude(panel.row(), tally.mass(), scan.picks.draws);
  });
}

template <DType kType, class Form>
void weigh_stretches(const Scan<float, Form> scan) {
  for_each_team<kHalfResident>(
      scan.rows.all_parts(), kWarp, [=] __device__(const Team& team, int64_t item) {
        if (!team.live) return;
        int64_t row = item;
        const int64_t part = scan.rows.parts.split(row);
        const Mass mass = weigh_stretch<kType, Form>(scan.rows[row], scan.rule(row), part,
                                                     scan.entropy, scan.watch);
        if (team.leads()) scan.parts[item] = mass;
      });
}

template <class T, class Form>
void scan_short_rows(const Scan<T, Form> scan) {
  for_each_team(scan.rows.count, scan.rows.lanes, [=] __device__(const Team& team, int64_t row) {
    Chunk<T> weights = scan.entries(team, row, 0);
    const Mass mass = weigh<T, Form>(team, weights, scan.rule(row).scale, scan.entropy, scan.watch);
    const int draws = scan.is_fused() ? scan.picks.draws : 0;
    if (draws > 0 && scan.draws()) {
      const RunningSums sums(team, weights);
      for (int draw = 0; draw < draws; ++draw) {
        const int64_t position = scan.picks.position(row, draw);
        const int index = sums.search(team, scan.uniform(position));
        if (team.leads()) scan.keep(position, index);
      }
    }
    if (team.leads()) scan.conclude(row, mass, draws);
  });
}

template <class T, class Form>
void weigh_parts(const Scan<T, Form> scan) {
  for_each_team(scan.rows.all_parts(), kThreads, [=] __device__(const Team& team, int64_t item) {
    int64_t row = item;
    const int64_t part = scan.rows.parts.split(row);
    Chunk<T> entries = scan.entries(team, row, part);
    const Mass mass = weigh<T, Form>(team, entries, scan.rule(row).scale, scan.entropy, scan.watch);
    if (team.leads()) scan.parts[item] = mass;
  });
}

template <class T, class Form>
void join_parts(const Scan<T, Form> scan) {
  const int64_t count = scan.rows.parts.size;
  for_each_team(scan.rows.count, lanes_for(count), [=] __device__(const Team& team, int64_t row) {
    const Mass* const parts = scan.parts + row * count;
    const double scale = scan.rule(row).scale;
    Mass mass{parts[0].reference, 0, 0};
    for (int64_t i = team.lane; i < count; i += team.lanes) {
      mass.reference = math::larger(parts[i].reference, mass.reference);
    }
    mass.reference = team.reduce(mass.reference, Larger{});
    for (int64_t i = team.lane; i < count; i += team.lanes) {
      const Mass rebased = math::rebase<Form>(parts[i], mass.reference, scale);
      mass.total += rebased.total;
      mass.moment += rebased.moment;
    }
    mass.total = team.reduce(mass.total);
    mass.moment = team.reduce(mass.moment);
    if (team.leads()) scan.conclude(row, mass);
    uint64_t carry = 0;
    for (int64_t i = team.lane; scan.draws() && i - team.lane < count; i += team.lanes) {
      const double total =
          i < count ? math::rebase<Form>(parts[i], mass.reference, scale).total : 0;
      const double share = total / mass.total;
      const uint64_t own = share > 0 && share < 2 ? uint64_t(std::ceil(share * 0x1p62)) : 0;
      const uint64_t before = team.scan(own, carry);
      if (team.live && i < count) scan.part_sums[row * count + i] = before + own;
    }
  });
}

// A team for each draw, which weighs again the one part that it needs. One warp finds that part.
template <class T, class Form>
void draw_few(const Scan<T, Form> scan) {
  struct Place {
    int64_t row, part;
    double uniform;
  };
  constexpr int kResident = sizeof(T) == 4 ? kHalfResident : kFewResident;
  const int64_t count = scan.rows.count * scan.picks.draws;
  for_each_team<kResident>(
      count, scan.rows.lanes, [=] __device__(const Team& team, int64_t position) {
        Place place{};
        if (team.lane < kWarp) {
          place.row = row_at(scan.picks, scan.rows.count, position);
          place.uniform = scan.uniform(position);
          place.part = scan.find_part(place.row, place.uniform);
        }
        place = team.of_first_warp(place);
        const int index =
            scan.running_sums(team, place.row, place.part).search(team, place.uniform);
        if (team.leads()) scan.keep(position, place.part * kPart + index);
      });
}

// A table of all the running sums, and then a thread for each draw.
template <class T, class Form>
void draw_many(const Scan<T, Form> scan) {
  const int64_t classes = scan.rows.classes();
  const Scratch<uint64_t> scratch(scan.rows.count * classes);
  uint64_t* const table = scratch.data();
  for_each_team(scan.rows.all_parts(), scan.rows.lanes,
                [=] __device__(const Team& team, int64_t row) {
                  const int64_t part = scan.rows.parts.split(row);
                  const RunningSums found = scan.running_sums(team, row, part);
                  const Span span = scan.rows.span(team, part);
#pragma unroll
                  for (int j = 0; j < kChunk; ++j) {
                    if (team.live && span[j] < classes)
                      table[row * classes + span[j]] = found.sums[j];
                  }
                });
  for_each(scan.rows.count * scan.picks.draws, [=] __device__(int64_t position) {
    const int64_t row = row_at(scan.picks, scan.rows.count, position);
    double uniform = scan.uniform(position);
    const int64_t first = scan.find_part(row, uniform) * kPart;
    const int64_t count = math::smaller(classes - first, int64_t{kPart});
    scan.keep(position, first + search(table + row * classes + first, count, uniform));
  });
}

template <class T, class Form>
void score_picks(const Scan<T, Form> scan) {
  for_each(scan.rows.count * scan.picks.draws, [=] __device__(int64_t position) {
    const int64_t row = row_at(scan.picks, scan.rows.count, position);
    scan.score(row, position, scan.masses[row].reference, math::log_total(scan.masses[row]));
  });
}

// Panels and stretches add up a row in an order that depends on where it lies.
enum class Order { kQuickest, kByShape };

template <class T, class Form>
void scan_at_once(const Scan<T, Form>& scan, Order order) {
  if constexpr (sizeof(T) == 4) {
    if (order == Order::kQuickest && has_panels(scan.rows)) {
      return with_dtype(scan.rows.first.dtype,
                        [&](auto type) { scan_panels<decltype(type)::value>(scan); });
    }
  }
  scan_short_rows(scan);
}

template <class T, class Form>
void weigh_long_rows(const Scan<T, Form>& scan, Order order) {
  if constexpr (sizeof(T) == 4) {
    if (order == Order::kQuickest && has_stretches(scan.rows)) {
      return with_dtype(scan.rows.first.dtype,
                        [&](auto type) { weigh_stretches<decltype(type)::value>(scan); });
    }
  }
  weigh_parts(scan);
}

template <class T, class Form>
void run_scan(const RowScan& job, Watch watch, Order order) {
  Scan<T, Form> scan{Table::of(job.rows),
                     job.picks,
                     job.key,
                     job.uniforms,
                     static_cast<T*>(job.log_prob),
                     static_cast<T*>(job.entropy),
                     job.masses,
                     math::log(job.rows.floor),
                     watch};
  if (scan.is_fused()) return scan_at_once(scan, order);
  const int64_t parts = scan.rows.is_short() ? 0 : scan.rows.all_parts();
  const Scratch<Mass> masses(job.masses ? 0 : job.rows.count), part_masses(parts);
  const Scratch<uint64_t> part_sums(scan.draws() ? parts : 0);
  if (!job.masses) scan.masses = masses.data();
  scan.parts = part_masses.data();
  scan.part_sums = part_sums.data();
  scan.rows.is_short() ? scan_short_rows(scan) : weigh_long_rows(scan, order);
  if (!scan.rows.is_short()) join_parts(scan);
  if (scan.draws()) job.picks.draws <= scan.rows.parts.size ? draw_few(scan) : draw_many(scan);
  if (scan.log_prob) score_picks(scan);
}

void run_scan(const RowScan& scan, bool in_double, Watch watch, Order order = Order::kQuickest) {
  with_types(scan.rows, [&](auto real, auto form) {
    using Form = decltype(form);
    (in_double ? run_scan<double, Form> : run_scan<decltype(real), Form>)(scan, watch, order);
  });
}

void clear(int* flag) {
  for_each(1, [=] __device__(int64_t) { *flag = 0; });
}

}  // namespace

void find_masses(const Rows& rows, bool in_double, Watch watch, Mass* masses) {
  RowScan scan{rows};
  scan.masses = masses;
  run_scan(scan, in_double, watch, Order::kByShape);
}

uint32_t run(const RowScan& scan) {
  scan.picks.distinct ? scan_distinct(scan) : run_scan(scan, false, watch_for(scan.draws()));
  return runtime::faults();
}

bool are_valid(const Rows& rows) {
  const Scratch<int> flag(1);
  clear(flag.data());
  run_scan(RowScan{rows}, false, {kNegativeWeight | kNoMass, flag.data()});
  int at_fault;
  runtime::read_back(&at_fault, flag.data(), sizeof(at_fault));
  return !at_fault;
}

// Each block writes a count of its own, so nothing has to be cleared first.
bool are_classes(const int64_t* index, int64_t count, int64_t classes) {
  constexpr int kMostBlocks = 256;
  const int blocks = std::min<int64_t>(divide_up(count, kPart), kMostBlocks);
  const Scratch<int> scratch(blocks);
  int* const faults = scratch.data();
  for_each_team(blocks, kThreads, [=] __device__(const Team& team, int64_t block) {
    int is_wrong = 0;
    for (int64_t i = block * kThreads + team.lane; i < count; i += blocks * kThreads) {
      is_wrong |= uint64_t(index[i]) >= uint64_t(classes);
    }
    const int wrong = team.reduce(is_wrong);
    if (team.leads()) faults[block] = wrong;
  });
  int found[kMostBlocks];
  runtime::read_back(found, faults, blocks * sizeof(int));
  return std::count(found, found + blocks, 0) == blocks;
}

}  // namespace torchreparam::cuda
