// The softmax of rows, with or without Gumbel noise, and its gradient. A team takes a whole row. A
// short one stays in registers, and a long one is read again, part by part, for each step.
#include "math/rows/softmax.h"

#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {
namespace {

// A chunk's classes lie 16 apart, as a counter's draws do, so that they need few counters.
TR_DEVICE Span span_of(const Team& team, int64_t part) {
  const int step = math::smaller(team.lanes, math::kBlockCounters), within = team.lane & (step - 1);
  return {part * kPart + (team.lane - within) * kChunk + within, step};
}

// Adds the key's Gumbel noise to a chunk of the row that starts at element `first` of the stream.
template <class T>
TR_DEVICE void add_noise(const math::Key& key, int64_t first, Span span, int64_t classes,
                         Chunk<T>& chunk) {
  constexpr int kCounters = math::kBlockCounters, kBlock = math::kBlockElements<T>;
  uint64_t held = ~uint64_t{0};
  math::Draws<T> draws{};
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    if (span[j] >= classes) continue;
    const uint64_t element = first + span[j];
    const uint64_t counter = element / kBlock * kCounters + element % kCounters;
    if (counter != held) {
      held = counter;
      draws = math::signed_uniform_draws<T>(math::random_words<T>(key, counter));
    }
    T noise = draws.draw[0];
#pragma unroll
    for (int at = 1; at < math::kDraws<T>; ++at) {
      if (int(element % kBlock / kCounters) == at) noise = draws.draw[at];
    }
    chunk.at[j] += math::gumbel_of_signed(noise);
  }
}

template <class T>
void run_softmax(const RowSoftmax& job) {
  using Sum = Tally<T, math::Logits>;
  const Table rows = Table::of(job.rows);
  const int64_t* const key = job.key;
  void *const result = job.result, *const one_hot = job.one_hot;
  const DType dtype = job.dtype;
  const bool is_log = job.is_log;
  const T rest = 1 - job.unimix, floor = job.unimix / rows.classes();
  for_each_team(rows.count, rows.lanes, [=] __device__(const Team& team, int64_t row) {
    const int64_t classes = rows.classes(), parts = rows.parts.size;
    const Row logits = rows[row];
    const T scale = rows.options.scale[row];
    Chunk<T> chunk;
    T high = math::Logits::kLeastReference<T>;
    for (int64_t part = 0; part < parts; ++part) {
      chunk = logits.load<T>(span_of(team, part), math::Logits::kMasked<T>);
#pragma unroll
      for (const T each : chunk.at) high = Sum::highest(each, high);
    }
    high = team.reduce(high, Larger{});

    // The first round weighs the scores, and the second writes. They share the code of the noise.
    Sum tally{scale};
    int64_t winner = 0;
    T total = 0;
#pragma unroll 1
    for (int round = 0; round < 2; ++round) {
      for (int64_t part = 0; part < parts; ++part) {
        const Span span = span_of(team, part);
        if (parts > 1) chunk = logits.load<T>(span, math::Logits::kMasked<T>);
        if (parts > 1 || round == 0) {
#pragma unroll
          for (T& each : chunk.at) each -= high;
          if (key) add_noise(load_key(key, 0), row * classes, span, classes, chunk);
        }
        if (round == 0) {
          T top = tally.reference;
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            if (chunk.at[j] > top) top = chunk.at[j], winner = span[j];
          }
          tally.raise_to(top);
#pragma unroll
          for (const T each : chunk.at) tally.add(each, false);
        } else if (team.live) {
          const T factor = is_log ? math::log(total) : rest / total;
          Chunk<T> found;
#pragma unroll
          for (int j = 0; j < kChunk; ++j) {
            found.at[j] = is_log ? (chunk.at[j] - tally.reference) * scale - factor
                                 : math::fma(tally.weight_of(chunk.at[j]), factor, floor);
          }
          rows.dense(result, dtype, row).put(span, found);
          if (!one_hot) continue;
#pragma unroll
          for (int j = 0; j < kChunk; ++j) found.at[j] = span[j] == winner;
          rows.dense(one_hot, dtype, row).put(span, found);
        }
      }
      if (round == 1) break;
      const T top = team.reduce(tally.reference, Larger{});
      if (one_hot) winner = -team.reduce(tally.reference == top ? -winner : -classes, Larger{});
      tally.raise_to(top);
      total = team.reduce(tally.sums.ones + tally.sums.small);
      if (key && team.leads() && !(total > 0)) report(kNoMass);
    }
  });
}

template <class T, bool kIsLog>
void differentiate(const SoftmaxGradient& job) {
  const Table results = Table::of(job.results), upstream = Table::of(job.upstream);
  void* const gradient = job.gradient;
  double* const of_scale = job.of_scale;
  const DType dtype = job.dtype;
  const T floor = job.unimix / results.classes();
  for_each_team(results.count, results.lanes, [=] __device__(const Team& team, int64_t row) {
    using Share = math::Share<kIsLog, T>;
    const int64_t parts = results.parts.size;
    Chunk<T> found, given;
    const auto load = [&](int64_t part) {
      const Span span = results.any_span(team, part);
      found = results[row].load<T>(span, kIsLog ? math::Logits::kMasked<T> : floor);
      given = upstream[row].load<T>(span, 0);
    };
    double pull = 0, shares = 0, of_log_scale = 0;
    for (int64_t part = 0; part < parts; ++part) {
      load(part);
      T own_pull = 0, own_shares = 0;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const Share each = Share::of(found.at[j], given.at[j], floor);
        own_pull += each.pull();
        own_shares += each.share;
      }
      pull += own_pull;
      shares += own_shares;
    }
    pull = team.reduce(T(pull));
    const T mean = math::mean_pull(pull, team.reduce(T(shares)));
    const double scale = results.options.scale[row];
    for (int64_t part = 0; part < parts; ++part) {
      if (parts > 1) load(part);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const Share each = Share::of(found.at[j], given.at[j], floor);
        given.at[j] = each.gradient(mean) * T(scale);
        if (of_scale) of_log_scale += each.of_log_scale(each.gradient(mean));
      }
      if (team.live) results.dense(gradient, dtype, row).put(results.any_span(team, part), given);
    }
    if (!of_scale) return;
    of_log_scale = team.reduce(of_log_scale);
    if (team.leads()) of_scale[row] = of_log_scale / scale;
  });
}

}  // namespace

uint32_t run(const RowSoftmax& job) {
  job.rows.dtype == DType::kFloat64 ? run_softmax<double>(job) : run_softmax<float>(job);
  return runtime::faults();
}

void run(const SoftmaxGradient& job) {
  if (job.results.dtype == DType::kFloat64) {
    job.is_log ? differentiate<double, true>(job) : differentiate<double, false>(job);
  } else {
    job.is_log ? differentiate<float, true>(job) : differentiate<float, false>(job);
  }
}

}  // namespace torchreparam::cuda
