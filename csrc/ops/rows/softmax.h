// The softmax of rows, with or without Gumbel noise. Its node saves the result, and not the logits.
#pragma once

#include "ops/fallback.h"
#include "ops/rows/rows.h"

namespace torchreparam::ops {

// torchreparam/_ops/rows/softmax.py has the same.
enum SoftmaxKind : int64_t { kSoft, kHard, kLog };

inline void check_softmax(int64_t kind, double unimix, at::ScalarType logits,
                          at::ScalarType result) {
  TORCH_CHECK_VALUE(kind >= kSoft && kind <= kLog, "unknown kind of softmax ", kind);
  TORCH_CHECK_VALUE(unimix >= 0 && unimix <= (kind == kSoft), "unimix must be from 0 to ",
                    int(kind == kSoft));
  TORCH_CHECK_TYPE(
      kernel_dtype(logits) && (result == logits || (result == at::kFloat && logits != at::kDouble)),
      "logits of ", logits, " can't have a softmax of ", result);
}

// The softmax or its log, and after it the one-hot if that is asked for.
inline variable_list softmax_forward(const Tensor& logits, const Numbers& scale,
                                     const std::optional<Tensor>& key, int64_t kind, double unimix,
                                     at::ScalarType dtype) {
  const OnDevice on_device(logits);
  const at::NoGradGuard no_grad;
  check_softmax(kind, unimix, logits.scalar_type(), dtype);
  if (key) check_key(*key);
  const Tensor words = dense(key.value_or(Tensor()), at::kLong);
  const RowTensor input(logits, true, std::tuple(scale, std::nullopt));
  const Space space(logits.sizes());
  variable_list found{space.empty(dtype)};
  if (kind == kHard) found.push_back(space.empty(dtype));
  const RowSoftmax job{input.rows(),
                       data_or_null<int64_t>(words),
                       kind == kLog,
                       unimix,
                       *kernel_dtype(dtype),
                       data_or_null(found[0]),
                       kind == kHard ? data_or_null(found[1]) : nullptr};
  if (job.rows.count > 0) input.raise(input.run([&] { return loops::run(job); }), key.has_value());
  return found;
}

// The gradient of logits of this dtype, and then that of each row's scale if it is wanted.
inline variable_list softmax_backward(const Tensor& result, const Numbers& scale,
                                      const Tensor& upstream, int64_t kind, double unimix,
                                      at::ScalarType dtype, bool with_scale) {
  const OnDevice on_device(result);
  const at::NoGradGuard no_grad;
  check_softmax(kind, unimix, dtype, result.scalar_type());
  TORCH_CHECK(upstream.sizes() == result.sizes() && upstream.dtype() == result.dtype(),
              "a softmax's gradient must have the shape and the dtype of what was saved");
  const RowTensor input(result, true, std::tuple(scale, std::nullopt)), given(upstream, true);
  variable_list found{Space(result.sizes()).empty(dtype)};
  if (with_scale) found.push_back(Space(input.batch()).empty(at::kDouble).unsqueeze(-1));
  const SoftmaxGradient job{input.rows(),
                            given.rows(),
                            kind == kLog,
                            unimix,
                            *kernel_dtype(dtype),
                            data_or_null(found[0]),
                            with_scale ? data_or_null<double>(found[1]) : nullptr};
  if (job.results.count > 0) input.run([&] { loops::run(job); });
  return found;
}

struct Softmax : torch::autograd::Function<Softmax> {
  struct Made {
    variable_list outputs;
    double scale, unimix;
    int64_t kind;
  };

  // The loop has run by now. The arguments are the logits, and the scale if it is a tensor.
  static variable_list forward(AutogradContext* context, at::TensorList arguments, Made* made) {
    variable_list saved{made->outputs[0]};
    if (arguments.size() > 1) saved.push_back(savable(arguments[1]));
    context->save_for_backward(saved);
    context->saved_data["scale"] = made->scale;
    context->saved_data["unimix"] = made->unimix;
    context->saved_data["kind"] = made->kind;
    context->saved_data["dtype"] = int64_t(arguments[0].scalar_type());
    context->set_materialize_grads(false);
    return std::move(made->outputs);
  }

  // The one-hot's gradient is taken for the softmax's, which has its own in a second derivative.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& data = context->saved_data;
    const variable_list saved = context->get_saved_variables();
    Tensor upstream;
    for (const Tensor& each : gradients) {
      if (each.defined()) upstream = upstream.defined() ? upstream.add(each) : each;
    }
    const bool has_scale = saved.size() > 1, with_scale = has_scale && context->needs_input_grad(1);
    const Numbers scale = has_scale ? Numbers(saved[1]) : Numbers(data["scale"].toDouble());
    const int64_t kind = data["kind"].toInt();
    const double unimix = data["unimix"].toDouble();
    variable_list result;
    if (upstream.defined() && kernels_serve_backward({upstream}, saved)) {
      const auto dtype = at::ScalarType(data["dtype"].toInt());
      result = softmax_backward(saved[0], scale, upstream, kind, unimix, dtype, with_scale);
    } else if (upstream.defined()) {
      result = differentiate("softmax", std::tuple(scale, kind, unimix), {saved[0]},
                             {true, with_scale}, {upstream});
    }
    result.resize(saved.size() + 1);  // and nothing for what was made
    return result;
  }
};

// The last of forward's results.
inline Tensor softmax(const Tensor& logits, const Numbers& scale, const std::optional<Tensor>& key,
                      int64_t kind, double unimix, at::ScalarType dtype) {
  const Tensor* const scales = std::get_if<Tensor>(&scale);
  Softmax::Made made{softmax_forward(logits, scale, key, kind, unimix, dtype),
                     scales ? 1 : std::get<double>(scale), unimix, kind};
  const bool is_learned = logits.requires_grad() || (scales && scales->requires_grad());
  if (!is_learned || !at::GradMode::is_enabled()) return made.outputs.back();
  variable_list arguments{logits};
  if (scales) arguments.push_back(*scales);
  const variable_list outputs = Softmax::apply(at::TensorList(arguments), &made);
  fill_gradients_for_hooks(outputs);
  return outputs.back();
}

}  // namespace torchreparam::ops
