// The Gamma's rejection sampler, with a thread for each element.
#include "cuda/launch.cuh"
#include "math/random/gamma.h"

namespace torchreparam::cuda {
namespace {

template <class T>
void draw_each(const GammaDraws draws) {
  for_each(draws.count, [=] __device__(int64_t index) {
    const math::Key key = load_key(draws.key, 0);
    T& element = static_cast<T*>(draws.data)[index];
    const T concentration = element;
    T found = math::kRejected<T>;
    for (uint32_t attempt = 0; found == math::kRejected<T>; ++attempt) {
      const auto noise = math::gamma_noise<T>(key, uint32_t(index), index >> 32, attempt);
      found = math::gamma_attempt(concentration, noise);
    }
    element = found;
  });
}

}  // namespace

void run(const GammaDraws& draws) {
  draws.in_double ? draw_each<double>(draws) : draw_each<float>(draws);
}

}  // namespace torchreparam::cuda
