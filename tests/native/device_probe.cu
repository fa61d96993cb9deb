// Instantiates every pass of csrc/math/, the noise and the rows' formulas, as device code.
#include <utility>

#include "math/binomial.h"
#include "math/counts.h"
#include "math/formulas.h"
#include "math/noise.h"

using namespace torchreparam::math;

template <class Pass, class T, size_t... kInput>
__global__ void pass_kernel(Options options, Derive how, T* data, std::index_sequence<kInput...>) {
  const auto results = Pass::apply(options, derive(how, data[kInput])...);
  for (int i = 0; i < results.kSize; ++i) data[i] = results.value[i];
}

template <class T>
__global__ void noise_kernel(Key key, T* data) {
  const Draws<T> draws = normal_draws<T>(random_words<T>(key, threadIdx.x));
  for (int j = 0; j < kDraws<T>; ++j) data[j * kBlockCounters + threadIdx.x] = draws.draw[j];
}

template <class Form, class T>
__global__ void row_kernel(Key key, RowTerms<T> terms, T* data) {
  const Mass<T> mass = rebase<Form>(Mass<T>{data[0], data[1], data[2]}, data[3]);
  data[0] = Form::log_prob(data[0], mass.reference, log_total(mass), entropy(mass, data[1]));
  data[1] = Form::gradient(data[1], data[2], data[3], terms);
  data[2] = binomial(data[0], threshold<double>(data[1], 1), gumbel<double>(data[2]), key, 0);
  data[3] = stirling_rest(data[0]) + deviance(data[0], data[1], data[2], data[3], false);
}

template <class Pass, class T>
void launch_pass(T* data) {
  constexpr size_t kInputs = sizeof(Pass::kSources) / sizeof(Source);
  pass_kernel<Pass><<<1, 1>>>({}, {}, data, std::make_index_sequence<kInputs>{});
}

template <class T, class... Pass>
void launch(T* data, List<Pass...>) {
  noise_kernel<<<1, kBlockCounters>>>({}, data);
  row_kernel<Logits, T><<<1, 1>>>({}, {}, data);
  row_kernel<Weights, T><<<1, 1>>>({}, {}, data);
  (launch_pass<Pass>(data), ...);
}

void launch_all(float* floats, double* doubles) {
  launch(floats, Passes{});
  launch(doubles, Passes{});
}
