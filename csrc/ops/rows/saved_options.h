// A row's options, in an autograd node. They are constants there.
#pragma once

#include "ops/fallback.h"
#include "ops/rows/rows.h"

namespace torchreparam::ops {

inline constexpr int kSavedOfOptions = 2;

// The tensors go at the end of `saved`, and a number goes under `name`.
inline void save_options(AutogradContext* context, const char* name, const Options& options,
                         variable_list& saved) {
  saved.resize(saved.size() + kSavedOfOptions);
  if (!options) return;
  const auto& [scale, kept] = *options;
  const Tensor* const scales = std::get_if<Tensor>(&scale);
  TORCH_CHECK(!scales || !scales->requires_grad(), "scale must not need a gradient");
  context->saved_data[name] = scales ? 1 : std::get<double>(scale);
  if (scales) saved.end()[-2] = savable(*scales);
  if (kept) saved.back() = savable(*kept);
}

inline Options saved_options(AutogradContext* context, const char* name, const variable_list& saved,
                             int first) {
  const auto number = context->saved_data.find(name);
  if (number == context->saved_data.end()) return {};
  const Tensor &scales = saved[first], &kept = saved[first + 1];
  return std::tuple(scales.defined() ? Numbers(scales) : Numbers(number->second.toDouble()),
                    kept.defined() ? std::optional(kept) : std::nullopt);
}

}  // namespace torchreparam::ops
