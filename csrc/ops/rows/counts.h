// Multinomial counts: their draw, and their log-prob with its autograd node.
#pragma once

#include "ops/fallback.h"
#include "ops/rows/rows.h"

namespace torchreparam::ops {

// Multinomial counts in float64. `totals` has shape (..., *batch).
inline Tensor counts_of_key(const Tensor& given_key, const Tensor& parameter, bool is_logits,
                            const Tensor& totals) {
  const OnDevice on_device(parameter);
  check_key(given_key);
  const RowTensor input(parameter, is_logits);
  const int64_t draws = input.picks(totals.sizes(), false, false).draws;
  Shape shape(totals.sizes());
  shape.push_back(input.rows().classes());
  const Tensor counts = Space(shape).empty(at::kDouble), trials = dense(totals, at::kLong);
  const Tensor key = dense(given_key, at::kLong);
  const RowCounts job{input.rows(), draws, data_or_null<int64_t>(trials),
                      data_or_null<int64_t>(key), data_or_null<double>(counts)};
  if (draws > 0) input.raise(input.run([&] { return loops::run(job); }), true);
  return counts;
}

inline Tensor draw_counts(const Tensor& parameter, bool is_logits, const Tensor& totals,
                          const std::optional<at::Generator>& generator) {
  const OnDevice on_device(parameter);
  return counts_of_key(draw_key(generator), parameter, is_logits, totals);
}

// In float64. `value` has shape (..., *batch, classes), and gets no gradient.
struct CountsLogProb : torch::autograd::Function<CountsLogProb> {
  static Tensor forward(AutogradContext* context, const Tensor& parameter, bool is_logits,
                        const Tensor& value) {
    const RowTensor input(parameter, is_logits), counts(value, false);
    const CountScore job = job_of(input, counts);
    const Tensor log_prob = Space(counts.batch()).empty(at::kDouble);
    if (job.counts.count > 0) {
      double* const to = data_or_null<double>(log_prob);
      input.raise(input.run([&] { return loops::find_log_probs(job, to); }), false);
    }
    if (parameter.requires_grad()) context->save_for_backward({savable(parameter), savable(value)});
    context->saved_data["is_logits"] = is_logits;
    return log_prob;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const bool is_logits = context->saved_data["is_logits"].toBool();
    const variable_list saved = context->get_saved_variables();
    const Tensor &parameter = saved[0], &value = saved[1];
    variable_list result(3);
    if (!kernels_serve_backward(gradients, saved)) {
      result[0] = differentiate("counts_log_prob", std::tuple(is_logits, value), {parameter},
                                {true}, gradients)[0];
      return result;
    }
    const OnDevice on_device(parameter);
    const RowTensor input(parameter, is_logits), counts(value, false);
    const CountScore job = job_of(input, counts);
    const Tensor upstream = dense(gradients[0], at::kDouble);
    TORCH_CHECK(upstream.sizes() == counts.batch(), "value has changed its shape since forward");
    result[0] = Space(parameter.sizes()).empty(parameter.scalar_type());
    if (job.rows.count == 0) return result;
    const uint32_t faults = input.run([&] {
      return loops::find_gradient(job, data_or_null<double>(upstream), data_or_null(result[0]));
    });
    input.raise(faults, false);
    return result;
  }

 private:
  static CountScore job_of(const RowTensor& input, const RowTensor& counts) {
    input.picks(counts.batch(), false, false);  // checks the shape
    TORCH_CHECK_VALUE(counts.rows().classes() == input.rows().classes(),
                      "value must hold one count for each class");
    return {input.rows(), counts.rows()};
  }
};

inline Tensor counts_log_prob(const Tensor& parameter, bool is_logits, const Tensor& value) {
  const OnDevice on_device(parameter);
  check_ordinary(parameter);
  check_ordinary(value);
  TORCH_CHECK_VALUE(!value.requires_grad(), "this kernel gives value no gradient");
  return CountsLogProb::apply(parameter, is_logits, value);
}

}  // namespace torchreparam::ops
