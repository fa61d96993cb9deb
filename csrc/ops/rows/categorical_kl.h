// The KL between rows of classes, and its autograd node.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/fallback.h"
#include "ops/rows/rows.h"

namespace torchreparam::ops {

// Two parameters whose batch shapes broadcast.
class PairTensors {
 public:
  PairTensors(const Tensor& p, bool p_is_logits, const Tensor& q, bool q_is_logits)
      : p_(p, p_is_logits), q_(q, q_is_logits), shape_(at::infer_size(p.sizes(), q.sizes())) {
    TORCH_CHECK(p.size(-1) == q.size(-1), "p and q must have the same number of classes");
    count_ = Space(shape_).elements() / shape_.back();
  }

  RowPairs pairs(const Tensor& kept) const {
    return {spread(p_.rows()), spread(q_.rows()), data_or_null<math::Divergence<double>>(kept)};
  }

  int64_t count() const { return count_; }
  int64_t kept_size() const { return count_ * sizeof(math::Divergence<double>) / sizeof(double); }
  IntArrayRef batch() const { return IntArrayRef(shape_).slice(0, shape_.size() - 1); }
  at::ScalarType working() const { return c10::promoteTypes(p_.working(), q_.working()); }

  // Returns loop(), which runs over these pairs.
  template <class Loop>
  auto run(const Loop& loop) const {
    return Watch().run(loop, [&] { return c10::str("pairs of shape ", IntArrayRef(shape_)); });
  }

  void raise(uint32_t faults) const { p_.raise(faults, false); }

  // Allocates `gradient`.
  SideGradient gradient_of(const Tensor& parameter, Tensor& gradient) const {
    const bool summed = parameter.numel() != count_ * shape_.back();
    gradient = Space(parameter.sizes()).empty(summed ? at::kDouble : parameter.scalar_type());
    if (summed) gradient.zero_();
    return {spread(RowTensor(gradient, true).rows()), summed};
  }

 private:
  Rows spread(Rows rows) const {
    for (int dim = 1; dim < int(shape_.size()); ++dim) {
      if (dim >= rows.dims || rows.sizes[dim] == 1) rows.strides[dim] = 0;
      rows.sizes[dim] = shape_.rbegin()[dim];
    }
    rows.dims = shape_.size();
    rows.count = count_;
    return rows;
  }

  RowTensor p_, q_;
  std::vector<int64_t> shape_;
  int64_t count_;
};

struct CategoricalKl : torch::autograd::Function<CategoricalKl> {
  // If `kept` is given, it gets what backward will need.
  static Tensor run(const Tensor& p, const Tensor& q, bool p_is_logits, bool q_is_logits,
                    Tensor* kept) {
    const OnDevice on_device(p);
    const PairTensors input(p, p_is_logits, q, q_is_logits);
    const Tensor kl = Space(input.batch()).empty(input.working());
    if (kept && loops::keeps_divergences(input.pairs({}))) {
      *kept = ops::empty({input.kept_size()}, at::kDouble);
    }
    if (input.count() > 0) {
      const RowPairs pairs = input.pairs(kept ? *kept : Tensor());
      input.raise(input.run([&] { return loops::find_kl(pairs, data_or_null(kl)); }));
    }
    return dense(kl, density_dtype(c10::promoteTypes(p.scalar_type(), q.scalar_type())));
  }

  static Tensor forward(AutogradContext* context, const Tensor& p, const Tensor& q,
                        bool p_is_logits, bool q_is_logits) {
    Tensor kept;
    const Tensor kl = run(p, q, p_is_logits, q_is_logits, &kept);
    context->save_for_backward({savable(p), savable(q), kept});
    context->saved_data["p_is_logits"] = p_is_logits;
    context->saved_data["q_is_logits"] = q_is_logits;
    return kl;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const bool p_is_logits = context->saved_data["p_is_logits"].toBool();
    const bool q_is_logits = context->saved_data["q_is_logits"].toBool();
    const variable_list saved = context->get_saved_variables();
    const Tensor &p = saved[0], &q = saved[1];
    const std::vector<bool> needed{context->needs_input_grad(0), context->needs_input_grad(1)};
    if (!kernels_serve_backward(gradients, saved)) {
      variable_list result = differentiate("categorical_kl", std::tuple(p_is_logits, q_is_logits),
                                           {p, q}, needed, gradients);
      result.resize(4);
      return result;
    }
    const OnDevice on_device(p);
    const PairTensors input(p, p_is_logits, q, q_is_logits);
    const Tensor upstream = dense(gradients[0], input.working());
    const Tensor kept = dense(saved[2], at::kDouble);
    PairGradient job{input.pairs(kept), data_or_null(upstream)};
    const bool unchanged = upstream.sizes() == input.batch() &&
                           (!loops::keeps_divergences(job.pairs) ||
                            (kept.defined() && kept.numel() == input.kept_size()));
    TORCH_CHECK(unchanged, "a tensor that a KL saved for backward has changed its shape");
    variable_list result(4);
    if (needed[0]) job.of_p = input.gradient_of(p, result[0]);
    if (needed[1]) job.of_q = input.gradient_of(q, result[1]);
    if (input.count() > 0) input.run([&] { loops::run(job); });
    result[0] = dense(result[0], p.scalar_type());
    result[1] = dense(result[1], q.scalar_type());
    return result;
  }
};

inline Tensor categorical_kl(const Tensor& p, bool p_is_logits, const Tensor& q, bool q_is_logits) {
  const bool wanted = at::GradMode::is_enabled() && (p.requires_grad() || q.requires_grad());
  return wanted ? CategoricalKl::apply(p, q, p_is_logits, q_is_logits)
                : CategoricalKl::run(p, q, p_is_logits, q_is_logits, nullptr);
}

}  // namespace torchreparam::ops
