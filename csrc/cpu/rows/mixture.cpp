// The log-prob of a mixture, and its gradient. A vector of rows is turned so that each component is
// a vector.
#include "math/rows/mixture.h"

#include "cpu/rows/row.h"
#include "cpu/rows/turn.h"

namespace torchreparam::cpu {
namespace {

template <class T>
void mix_panels(const MixtureRows& job, int64_t begin, int64_t end) {
  using V = Vector<T>;
  const int count = job.components;
  const int room = round_up(count, kLanes<V>);
  std::vector<Aligned<T>> memory(2 * room);
  V *const log_probs = reinterpret_cast<V*>(memory.data()), *const logits = log_probs + room;
  for (int64_t first = begin * kLanes<V>; first < end * kLanes<V>; first += kLanes<V>) {
    pace();
    const int rows = std::min<int64_t>(kLanes<V>, job.rows - first);
    const auto read = [&](const void* all, int columns, V* to) {
      turn(static_cast<const T*>(all) + first * columns, rows, columns, to);
    };
    const auto write = [&](const V* from, int columns, void* all) {
      if (all) turn_back(from, rows, columns, static_cast<T*>(all) + first * columns);
    };
    read(job.log_probs, count, log_probs);
    read(job.logits, count, logits);
    const math::Mixture<V, true> mixture(log_probs, logits, count);
    V own{};
    if (job.result) {
      own = mixture.log_prob();
      memcpy(static_cast<T*>(job.result) + first, &own, rows * sizeof(T));
      continue;
    }
    memcpy(&own, static_cast<const T*>(job.upstream) + first, rows * sizeof(T));
    mixture.differentiate(own, count, [&](int k, V of_log_prob, V of_logit) {
      log_probs[k] = of_log_prob, logits[k] = of_logit;
    });
    write(log_probs, count, job.of_log_probs);
    write(logits, count, job.of_logits);
  }
}

}  // namespace

void run(const MixtureRows& job) {
  const int lanes = job.in_double ? kLanes<Doubles> : kLanes<math::Floats>;
  const int64_t grain = divide_up(kRowGrain / 2, lanes * job.components);
  share(divide_up(job.rows, lanes), grain, [&](int64_t begin, int64_t end) {
    (job.in_double ? mix_panels<double> : mix_panels<float>)(job, begin, end);
  });
}

}  // namespace torchreparam::cpu
