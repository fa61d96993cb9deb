// The log-prob of a mixture, and its gradient, with a thread for each row.
#include "cuda/launch.cuh"
#include "math/rows/mixture.h"

namespace torchreparam::cuda {
namespace {

template <class T>
void mix_each(const MixtureRows job) {
  for_each(job.rows, [=] __device__(int64_t row) {
    const int64_t first = row * job.components;
    const math::Mixture<T, false> mixture(static_cast<const T*>(job.log_probs) + first,
                                          static_cast<const T*>(job.logits) + first,
                                          job.components);
    if (job.result) {
      static_cast<T*>(job.result)[row] = mixture.log_prob();
      return;
    }
    const T grad = static_cast<const T*>(job.upstream)[row];
    mixture.differentiate(grad, job.components, [&](int k, T of_log_prob, T of_logit) {
      if (job.of_log_probs) static_cast<T*>(job.of_log_probs)[first + k] = of_log_prob;
      if (job.of_logits) static_cast<T*>(job.of_logits)[first + k] = of_logit;
    });
  });
}

}  // namespace

void run(const MixtureRows& job) { job.in_double ? mix_each<double>(job) : mix_each<float>(job); }

}  // namespace torchreparam::cuda
