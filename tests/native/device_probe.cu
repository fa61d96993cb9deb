// Instantiates every pass of csrc/math/, and the noise, as device code.
#include <utility>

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

template <class Pass, class T>
void launch_pass(T* data) {
  constexpr size_t kInputs = sizeof(Pass::kSources) / sizeof(Source);
  pass_kernel<Pass><<<1, 1>>>({}, {}, data, std::make_index_sequence<kInputs>{});
}

template <class T, class... Pass>
void launch(T* data, List<Pass...>) {
  noise_kernel<<<1, kBlockCounters>>>({}, data);
  (launch_pass<Pass>(data), ...);
}

void launch_all(float* floats, double* doubles) {
  launch(floats, Passes{});
  launch(doubles, Passes{});
}
