// Keys, and the noise that is a pure function of one.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/randint.h>

#include "ops/maps.h"

namespace torchreparam::ops {

// The same draw as torch.randint(2**32, (4,)), so seeding and `generator=` are torch's.
inline Tensor draw_key(const std::optional<at::Generator>& generator) {
  // A mode may replay an op's result, but not an edit in place.
  if (c10::impl::dispatch_mode_enabled()) {
    return at::randint(int64_t{1} << 32, {4}, generator,
                       at::dtype(at::kLong).device(current_device()));
  }
  const Tensor key = ops::empty({4}, at::kLong);
  const at::AutoDispatchBelowADInplaceOrView no_bookkeeping;
  return key.random_(0, int64_t{1} << 32, generator);
}

inline Tensor make_noise(math::Noise kind, const Tensor& key, uint32_t stream, IntArrayRef shape,
                         bool in_double) {
  using math::Draw, math::kPassId, math::Noise;
  constexpr int kPasses[] = {kPassId<Draw<Noise::kNormal>>, kPassId<Draw<Noise::kSignedUniform>>};
  TORCH_CHECK_VALUE(size_t(kind) < std::size(kPasses), "unknown kind of noise ", int(kind));
  const Tensor noise = ops::empty(shape, in_double ? at::kDouble : at::kFloat);
  // Flat, so that the shape may have any number of dimensions.
  const Space space(Shape{noise.numel()});
  Launch launch;
  launch.add_map(kPasses[int(kind)], space, in_double);
  launch.add_noise(kind, key, stream, kOnHost ? noise.data_ptr() : nullptr);
  launch.add_output(kOnHost ? Tensor() : noise.view(space.shape()));
  launch.run();
  return noise;
}

// Row i is the `length` elements of the key's noise from starts[i] on. A shard is such runs.
inline Tensor noise_runs(const Tensor& key, const Tensor& starts, int64_t length, bool in_double,
                         uint8_t kind) {
  const OnDevice on_device(key);
  check_key(key);
  check_ordinary(starts);
  TORCH_CHECK_VALUE(kind <= uint8_t(math::Noise::kSignedUniform), "unknown kind of noise ",
                    int(kind));
  TORCH_CHECK_VALUE(starts.scalar_type() == at::kLong && starts.dim() == 1,
                    "starts must be a vector of int64, but got ", starts.scalar_type(),
                    starts.sizes());
  const Tensor dense = starts.resolve_neg().contiguous();
  const int64_t *first = dense.const_data_ptr<int64_t>(), count = dense.numel();
  const auto is_place = [](int64_t start) { return uint64_t(start) < uint64_t{1} << 59; };
  // A GPU is not waited for. Its kernel is safe with any start.
  TORCH_CHECK_VALUE(!kOnHost || std::all_of(first, first + count, is_place),
                    "starts must be from 0 to 2**59");
  const Tensor noise = Space(Shape{count, length}).empty(in_double ? at::kDouble : at::kFloat);
  const Tensor words = key.contiguous();
  const NoiseRuns runs{
      math::Noise(kind), words.const_data_ptr<int64_t>(), in_double, first, count, length,
      noise.data_ptr()};
  Watch().run([&] { loops::run(runs); },
              [&] { return c10::str("noise of shape ", noise.sizes()); });
  return noise;
}

inline Tensor philox_words(const Tensor& key, int64_t count) {
  const OnDevice on_device(key);
  check_key(key);
  TORCH_CHECK_VALUE(count >= 0 && count % 64 == 0, "count must be a multiple of 64, not ", count);
  const Tensor words = ops::empty({count}, at::kInt);
  loops::philox_words(load_key(key.cpu().contiguous().const_data_ptr<int64_t>(), 0), count,
                      static_cast<uint32_t*>(words.data_ptr()));
  return words;
}

}  // namespace torchreparam::ops
