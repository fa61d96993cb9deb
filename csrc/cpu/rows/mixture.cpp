// The log-prob of a mixture, and its gradient. A vector of rows is turned so that each component is
// a vector.
#include "math/rows/mixture.h"

#include "cpu/rows/row.h"

namespace torchreparam::cpu {
namespace {

template <class T, size_t... kLane>
TR_INLINE Vector<T> column(const T* from, int step, std::index_sequence<kLane...>) {
  return Vector<T>{from[kLane * step]...};
}

// Lanes past the last row are 0.
template <class T>
void turn(const void* all, int64_t first, int rows, int count, Vector<T>* to) {
  constexpr int kRows = kLanes<Vector<T>>;
  const T* from = static_cast<const T*>(all) + first * count;
  T padded[kRows * kMostComponents];
  if (rows < kRows) {
    std::fill(std::copy_n(from, rows * count, padded), padded + kRows * count, T(0));
    from = padded;
  }
  for (int k = 0; k < count; ++k)
    to[k] = column(from + k, count, std::make_index_sequence<kRows>());
}

template <class T>
void turn_back(const Vector<T>* from, int64_t first, int rows, int count, void* all) {
  T* to = static_cast<T*>(all) + first * count;
  for (int lane = 0; lane < rows; ++lane, to += count) {
    for (int k = 0; k < count; ++k) to[k] = from[k][lane];
  }
}

template <class T>
void mix_panels(const MixtureRows& job, int64_t begin, int64_t end) {
  using V = Vector<T>;
  const int count = job.components;
  V log_probs[kMostComponents], logits[kMostComponents];
  for (int64_t first = begin * kLanes<V>; first < end * kLanes<V>; first += kLanes<V>) {
    pace();
    const int rows = std::min<int64_t>(kLanes<V>, job.rows - first);
    turn<T>(job.log_probs, first, rows, count, log_probs);
    turn<T>(job.logits, first, rows, count, logits);
    const math::Mixture<V, true> mixture(log_probs, logits, count);
    if (job.result) {
      const V found = mixture.log_prob();
      turn_back<T>(&found, first, rows, 1, job.result);
      continue;
    }
    V grad;
    turn<T>(job.upstream, first, rows, 1, &grad);
    mixture.differentiate(grad, count, [&](int k, V of_log_prob, V of_logit) {
      log_probs[k] = of_log_prob, logits[k] = of_logit;
    });
    if (job.of_log_probs) turn_back<T>(log_probs, first, rows, count, job.of_log_probs);
    if (job.of_logits) turn_back<T>(logits, first, rows, count, job.of_logits);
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
