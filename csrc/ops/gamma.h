// The Gamma's sampler, and the slope of its draws for compiled code.
#pragma once

#include "ops/map/elementwise.h"

namespace torchreparam::ops {

inline bool check_is_working(const Tensor& tensor, const char* name) {
  check_ordinary(tensor);
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kDouble, name,
                   " must be float32 or float64, not ", dtype);
  return dtype == at::kDouble;
}

// log(x / concentration) of a draw x for each element, counted in row-major order.
inline Tensor relative_logs(const Tensor& key, const Tensor& concentration) {
  const OnDevice on_device(key);
  check_key(key);
  const bool in_double = check_is_working(concentration, "concentration");
  const at::NoGradGuard no_grad;
  const Tensor logs = Space(concentration.sizes()).empty(concentration.scalar_type());
  logs.copy_(concentration);
  const Tensor words = key.contiguous();
  const GammaDraws draws{words.const_data_ptr<int64_t>(), in_double, logs.numel(), logs.data_ptr()};
  Watch().run([&] { loops::run(draws); },
              [&] { return c10::str("Gamma draws of shape ", logs.sizes()); });
  return logs;
}

// The gradient of the logs of the concentrations, from that of their draws' relative logs.
inline Tensor gamma_slopes(const Tensor& gradient, const Tensor& log_concentration,
                           const Tensor& logs) {
  const OnDevice on_device(gradient);
  const bool in_double = check_is_working(gradient, "gradient");
  const Space space(gradient.sizes());
  const Tensor found = space.empty(gradient.scalar_type());
  const Pass pass = pass_of<math::BackwardPass<math::GammaFollow::Backward>>();
  math::Options options;
  options.formed = 1;
  Launch launch;
  launch.add_map(pass.id, space, in_double, options);
  launch.add_input(gradient);
  for (const math::Source source : pass.sources.slice(1)) {
    launch.add_derived(source.index == 0 ? log_concentration : logs, source, {math::Form::kLog});
  }
  launch.add_output(found);
  launch.add_output({});
  launch.run();
  return found;
}

}  // namespace torchreparam::ops
