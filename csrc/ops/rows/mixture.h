// The log-prob of a mixture, from its components' and their logits, and its autograd node.
#pragma once

#include "ops/fallback.h"
#include "ops/gamma.h"
#include "ops/rows/rows.h"

namespace torchreparam::ops {

// Two tensors of one shape and one working dtype, whose last dimension counts the components.
class MixtureTensors {
 public:
  MixtureTensors(const Tensor& log_probs, const Tensor& logits) {
    check_is_working(log_probs, "log_probs");
    check_is_working(logits, "logits");
    TORCH_CHECK(log_probs.sizes() == logits.sizes() && log_probs.dtype() == logits.dtype(),
                "log_probs and logits must have one shape and one dtype");
    TORCH_CHECK(
        logits.dim() > 0 && logits.size(-1) > 0 && logits.size(-1) <= loops::kMostComponents,
        "a row must have from 1 to ", loops::kMostComponents, " components");
    log_probs_ = dense(log_probs, dtype_ = logits.scalar_type());
    logits_ = dense(logits, dtype_);
  }

  Tensor log_prob() const {
    const Tensor result = Space(batch()).empty(dtype_);
    run(result, {}, {Tensor(), Tensor()});
    return result;
  }

  variable_list gradients(const Tensor& upstream, const std::vector<bool>& needed) const {
    TORCH_CHECK(upstream.sizes() == batch(),
                "a tensor that a mixture saved for backward has changed its shape");
    variable_list found(2);
    for (const int at : {0, 1}) {
      if (needed[at]) found[at] = Space(logits_.sizes()).empty(dtype_);
    }
    run({}, dense(upstream, dtype_), found);
    return found;
  }

 private:
  IntArrayRef batch() const { return logits_.sizes().slice(0, logits_.dim() - 1); }

  void run(const Tensor& result, const Tensor& upstream, const variable_list& found) const {
    const int components = logits_.size(-1);
    const MixtureRows job{
        dtype_ == at::kDouble,    logits_.numel() / components, components,
        data_or_null(log_probs_), data_or_null(logits_),        data_or_null(result),
        data_or_null(upstream),   data_or_null(found[0]),       data_or_null(found[1])};
    Watch().run([&] { loops::run(job); },
                [&] { return c10::str("a mixture of shape ", logits_.sizes()); });
  }

  at::ScalarType dtype_;
  Tensor log_probs_, logits_;
};

struct MixtureLogProb : torch::autograd::Function<MixtureLogProb> {
  static Tensor forward(AutogradContext* context, const Tensor& log_probs, const Tensor& logits) {
    const Tensor result = MixtureTensors(log_probs, logits).log_prob();
    context->save_for_backward({savable(log_probs), savable(logits)});
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const std::vector<bool> needed{context->needs_input_grad(0), context->needs_input_grad(1)};
    if (!kernels_serve_backward(gradients, saved)) {
      return differentiate("mixture", std::tuple(), saved, needed, gradients);
    }
    const OnDevice on_device(saved);
    return MixtureTensors(saved[0], saved[1]).gradients(gradients[0], needed);
  }
};

inline Tensor mixture_log_prob(const Tensor& log_probs, const Tensor& logits) {
  const OnDevice on_device(log_probs);
  if (at::GradMode::is_enabled() && (log_probs.requires_grad() || logits.requires_grad())) {
    return MixtureLogProb::apply(log_probs, logits);
  }
  return MixtureTensors(log_probs, logits).log_prob();
}

}  // namespace torchreparam::ops
