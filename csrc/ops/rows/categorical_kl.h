// The KL between rows of classes, and its autograd node.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/fallback.h"
#include "ops/rows/saved_options.h"

namespace torchreparam::ops {

// What a side of a KL is beside its tensor: whether that holds logits, and their options.
using Side = std::tuple<bool, Options>;

// Two parameters whose batch shapes broadcast.
class PairTensors {
 public:
  static constexpr int64_t kKeptOfPair = sizeof(math::Divergence<double>) / sizeof(double);

  PairTensors(const Tensor& p, const Side& of_p, const Tensor& q, const Side& of_q)
      : p_(p, std::get<bool>(of_p)),
        q_(q, std::get<bool>(of_q)),
        shape_(at::infer_size(p.sizes(), q.sizes())) {
    TORCH_CHECK(p.size(-1) == q.size(-1), "p and q must have the same number of classes");
    count_ = Space(shape_).elements() / shape_.back();
    for (const Side* side : {&of_p, &of_q}) {
      options_.push_back(over_rows_.options(std::get<Options>(*side), std::get<bool>(*side),
                                            batch(), shape_.back()));
    }
  }

  RowPairs pairs(const Tensor& kept) const {
    return {spread(p_.rows(), options_[0]), spread(q_.rows(), options_[1]),
            data_or_null<math::Divergence<double>>(kept)};
  }

  int64_t count() const { return count_; }
  int64_t kept_size() const { return count_ * kKeptOfPair; }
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
  Rows spread(Rows rows, const RowOptions& options = {}) const {
    rows.options = options;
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
  OverRows over_rows_;
  c10::SmallVector<RowOptions, 2> options_;
};

struct CategoricalKl : torch::autograd::Function<CategoricalKl> {
  // If `kept` is given, it gets what backward will need.
  static Tensor run(const Tensor& p, const Tensor& q, const Side& of_p, const Side& of_q,
                    bool unrounded, Tensor* kept) {
    const OnDevice on_device(p);
    const PairTensors input(p, of_p, q, of_q);
    const Tensor kl = Space(input.batch()).empty(input.working());
    if (kept && loops::keeps_divergences(input.pairs({}))) {
      *kept = ops::empty({input.kept_size()}, at::kDouble);
    }
    if (input.count() > 0) {
      const RowPairs pairs = input.pairs(kept ? *kept : Tensor());
      input.raise(input.run([&] { return loops::find_kl(pairs, data_or_null(kl)); }));
    }
    if (unrounded) return kl;
    return dense(kl, density_dtype(c10::promoteTypes(p.scalar_type(), q.scalar_type())));
  }

  static Tensor forward(AutogradContext* context, const Tensor& p, const Tensor& q,
                        const Side& of_p, const Side& of_q, bool unrounded) {
    Tensor kept;
    const Tensor kl = run(p, q, of_p, of_q, unrounded, &kept);
    variable_list saved{savable(p), savable(q), kept};
    save_options(context, "p_scale", std::get<Options>(of_p), saved);
    save_options(context, "q_scale", std::get<Options>(of_q), saved);
    context->save_for_backward(saved);
    context->saved_data["p_is_logits"] = std::get<bool>(of_p);
    context->saved_data["q_is_logits"] = std::get<bool>(of_q);
    context->saved_data["unrounded"] = unrounded;
    return kl;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const Side of_p{data["p_is_logits"].toBool(), saved_options(context, "p_scale", saved, 3)};
    const Side of_q{data["q_is_logits"].toBool(),
                    saved_options(context, "q_scale", saved, 3 + kSavedOfOptions)};
    const Tensor &p = saved[0], &q = saved[1];
    const std::vector<bool> needed{context->needs_input_grad(0), context->needs_input_grad(1)};
    variable_list result =
        kernels_serve_backward(gradients, saved)
            ? gradient(p, of_p, q, of_q, saved[2], gradients[0], {needed[0], needed[1]})
            : differentiate("categorical_kl", std::tuple(of_p, of_q, data["unrounded"].toBool()),
                            {p, q}, needed, gradients);
    result.resize(5);
    return result;
  }

  static variable_list gradient(const Tensor& p, const Side& of_p, const Tensor& q,
                                const Side& of_q, const Tensor& saved, const Tensor& of_kl,
                                std::array<bool, 2> needed) {
    const OnDevice on_device(p);
    const PairTensors input(p, of_p, q, of_q);
    const Tensor upstream = dense(of_kl, input.working());
    const Tensor kept = dense(saved, at::kDouble);
    PairGradient job{input.pairs(kept), data_or_null(upstream)};
    const bool unchanged = upstream.sizes() == input.batch() &&
                           (!loops::keeps_divergences(job.pairs) ||
                            (kept.defined() && kept.numel() == input.kept_size()));
    TORCH_CHECK(unchanged, "a tensor that a KL saved for backward has changed its shape");
    variable_list result(2);
    if (needed[0]) job.of_p = input.gradient_of(p, result[0]);
    if (needed[1]) job.of_q = input.gradient_of(q, result[1]);
    if (input.count() > 0) input.run([&] { loops::run(job); });
    return {dense(result[0], p.scalar_type()), dense(result[1], q.scalar_type())};
  }
};

// An `unrounded` KL is in the working dtype.
inline Tensor categorical_kl(const Tensor& p, const Side& of_p, const Tensor& q, const Side& of_q,
                             bool unrounded) {
  const bool wanted = at::GradMode::is_enabled() && (p.requires_grad() || q.requires_grad());
  return wanted ? CategoricalKl::apply(p, q, of_p, of_q, unrounded)
                : CategoricalKl::run(p, q, of_p, of_q, unrounded, nullptr);
}

// The two halves of that, as for the scores. The KL is unrounded.
inline variable_list kl_forward(const Tensor& p, const Side& of_p, const Tensor& q,
                                const Side& of_q) {
  const OnDevice on_device(p);
  const at::NoGradGuard no_grad;
  Tensor kept;
  const Tensor kl = CategoricalKl::run(p, q, of_p, of_q, true, &kept);
  return {kl, kept.defined()
                  ? kept
                  : ops::empty({kl.numel() * PairTensors::kKeptOfPair}, at::kDouble).zero_()};
}

inline constexpr auto& kl_backward = CategoricalKl::gradient;

}  // namespace torchreparam::ops
