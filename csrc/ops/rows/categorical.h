// Draws, log-probs and entropies of rows of classes, under one autograd node.
#pragma once

#include "ops/fallback.h"
#include "ops/rows/saved_options.h"

namespace torchreparam::ops {

// What a call is asked for, as bits. torchreparam/_ops/rows/request.py has the same.
enum Request : int64_t {
  kLogits = 1,
  kLogProb = 2,
  kEntropy = 4,
  kDrawsLast = 8,
  kDistinct = 16,
  kUnrounded = 32
};

// Where a call's classes come from: they are given, or drawn by a key or by given uniforms.
struct ClassSource {
  Tensor value, key, uniforms;
  Shape shape;

  bool draws() const { return key.defined() || uniforms.defined(); }
};

struct Categorical : torch::autograd::Function<Categorical> {
  struct Found {
    Tensor index, log_prob, entropy, masses;

    // Those of the log-prob and the entropy that were asked for.
    variable_list outputs() const {
      variable_list result;
      if (log_prob.defined()) result.push_back(log_prob);
      if (entropy.defined()) result.push_back(entropy);
      return result;
    }
  };

  static Found run(const Tensor& parameter, int64_t request, const Options& options,
                   const ClassSource& source, bool for_backward) {
    const at::NoGradGuard no_grad;
    const RowTensor input(parameter, request & kLogits, options);
    RowScan scan{input.rows()};
    Found found;
    if (source.draws() || request & kLogProb) {
      scan.picks = input.picks(source.shape, request & kDrawsLast, request & kDistinct);
      const Space space(source.shape);
      found.index = source.draws() ? space.empty(at::kLong) : dense(source.value, at::kLong);
      if (request & kLogProb) found.log_prob = space.empty(input.working());
    }
    if (request & kEntropy) found.entropy = Space(input.batch()).empty(input.working());
    if (for_backward && loops::keeps_masses(scan.rows, scan.picks)) {
      found.masses = ops::empty({scan.rows.count, 3}, at::kDouble);
    }
    scan.picks.index = data_or_null<int64_t>(found.index);
    scan.key = data_or_null<int64_t>(source.key);
    scan.uniforms = data_or_null<double>(source.uniforms);
    scan.log_prob = data_or_null(found.log_prob);
    scan.entropy = data_or_null(found.entropy);
    scan.masses = data_or_null<math::Mass<double>>(found.masses);
    if (scan.rows.count > 0)
      input.raise(input.run([&] { return loops::run(scan); }), source.draws());
    if (request & kUnrounded) return found;
    found.log_prob = dense(found.log_prob, density_dtype(parameter.scalar_type()));
    found.entropy = dense(found.entropy, density_dtype(parameter.scalar_type()));
    return found;
  }

  // The loops have run by now, and this only ties their results to the parameter.
  static variable_list forward(AutogradContext* context, const Tensor& parameter, int64_t request,
                               const Options& options, const Found& found, bool drawn) {
    // The caller gets the drawn classes too, and may edit them.
    const Tensor& index = found.index;
    const Tensor kept = !index.defined() ? index : drawn ? index.clone() : savable(index);
    variable_list saved{savable(parameter), kept, found.masses};
    save_options(context, "scale", options, saved);
    context->save_for_backward(saved);
    context->saved_data["request"] = request;
    context->set_materialize_grads(false);
    return found.outputs();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const int64_t request = context->saved_data["request"].toInt();
    const variable_list saved = context->get_saved_variables();
    const Tensor &parameter = saved[0], &index = saved[1];
    const Options options = saved_options(context, "scale", saved, 3);
    variable_list result(5);
    if (!gradients.front().defined() && !gradients.back().defined()) return result;
    if (!kernels_serve_backward(gradients, saved)) {
      result[0] = differentiate("categorical", std::tuple(request, index, options), {parameter},
                                {true}, gradients)[0];
      return result;
    }
    result[0] = gradient(parameter, request, options,
                         {index, request & kLogProb ? gradients[0] : Tensor(),
                          request & kEntropy ? gradients.back() : Tensor(), saved[2]});
    return result;
  }

  // `found` has the upstream gradients in place of the results.
  static Tensor gradient(const Tensor& parameter, int64_t request, const Options& options,
                         const Found& found) {
    const OnDevice on_device(parameter);
    const RowTensor input(parameter, request & kLogits, options);
    const Tensor& index = found.index;
    const Tensor of_log_prob = dense(found.log_prob, input.working());
    const Tensor of_entropy = dense(found.entropy, input.working());
    // A saved-tensor hook may hand these back in any layout.
    const Tensor classes = dense(index, at::kLong), masses = dense(found.masses, at::kDouble);
    const Tensor result = Space(parameter.sizes()).empty(parameter.scalar_type());
    RowGradient job{input.rows(),
                    {},
                    data_or_null<math::Mass<double>>(masses),
                    data_or_null(of_log_prob),
                    data_or_null(of_entropy),
                    data_or_null(result)};
    if (index.defined()) {
      job.picks = input.picks(index.sizes(), request & kDrawsLast, request & kDistinct);
      job.picks.index = data_or_null<int64_t>(classes);
    }
    const bool unchanged =
        (!of_log_prob.defined() || (index.defined() && of_log_prob.sizes() == index.sizes())) &&
        (!of_entropy.defined() || of_entropy.sizes() == input.batch()) &&
        (!loops::keeps_masses(job.rows, job.picks) || masses.numel() == 3 * job.rows.count);
    TORCH_CHECK(unchanged, "a tensor that a Categorical saved for backward has changed its shape");
    if (job.rows.count > 0) input.raise(input.run([&] { return loops::run(job); }), false);
    return result;
  }
};

// The classes if they are drawn, then what `request` asks for.
inline variable_list run_categorical(const Tensor& parameter, int64_t request,
                                     const Options& options, const ClassSource& source) {
  const bool can_be_distinct = source.key.defined() && !options &&
                               (request & ~kLogits) == (kDistinct | kDrawsLast | kLogProb);
  TORCH_CHECK_VALUE(!(request & kDistinct) || can_be_distinct,
                    "request can be without replacement only for a keyed draw and its log-prob");
  const bool wanted =
      at::GradMode::is_enabled() && parameter.requires_grad() && request & (kLogProb | kEntropy);
  const Categorical::Found found = Categorical::run(parameter, request, options, source, wanted);
  variable_list result =
      wanted ? Categorical::apply(parameter, request, options, found, source.draws())
             : found.outputs();
  if (wanted) fill_gradients_for_hooks(result);
  if (source.draws()) result.insert(result.begin(), found.index);
  return result;
}

inline ClassSource given_classes(int64_t request, const std::optional<Tensor>& value) {
  TORCH_CHECK_VALUE(value.has_value() == bool(request & kLogProb),
                    "give a value if, and only if, request asks for a log-prob");
  TORCH_CHECK_VALUE(!(request & kDistinct), "given classes are not scored without replacement");
  return value ? ClassSource{*value, {}, {}, Shape(value->sizes())} : ClassSource{};
}

inline variable_list score_classes(const Tensor& parameter, int64_t request,
                                   const std::optional<Tensor>& value, const Options& options) {
  const OnDevice on_device(parameter);
  return run_categorical(parameter, request, options, given_classes(request, value));
}

// The two halves of that, for a node that is not ours. Forward's last result is for backward, and
// has a shape that does not depend on the loop.
inline variable_list scores_forward(const Tensor& parameter, int64_t request,
                                    const std::optional<Tensor>& value, const Options& options) {
  const OnDevice on_device(parameter);
  const auto found =
      Categorical::run(parameter, request, options, given_classes(request, value), true);
  variable_list result = found.outputs();
  const int64_t rows = parameter.numel() / parameter.size(-1);
  result.push_back(found.masses.defined() ? found.masses
                                          : ops::empty({rows, 3}, at::kDouble).zero_());
  return result;
}

inline Tensor scores_backward(const Tensor& parameter, int64_t request,
                              const std::optional<Tensor>& value, const Options& options,
                              const Tensor& masses, const std::optional<Tensor>& of_log_prob,
                              const std::optional<Tensor>& of_entropy) {
  return Categorical::gradient(parameter, request, options,
                               {given_classes(request, value).value, of_log_prob.value_or(Tensor()),
                                of_entropy.value_or(Tensor()), masses});
}

inline variable_list draw_classes(const Tensor& parameter, int64_t request,
                                  const std::vector<int64_t>& shape,
                                  const std::optional<at::Generator>& generator,
                                  const Options& options) {
  const OnDevice on_device(parameter);
  return run_categorical(parameter, request, options, {{}, draw_key(generator), {}, Shape(shape)});
}

// The classes alone, for a program that draws its own key.
inline Tensor classes_of_key(const Tensor& key, const Tensor& parameter, int64_t request,
                             const std::vector<int64_t>& shape, const Options& options) {
  const OnDevice on_device(parameter);
  check_key(key);
  return run_categorical(parameter, request, options,
                         {{}, dense(key, at::kLong), {}, Shape(shape)})[0];
}

// The draw that each of the given uniforms stands for.
inline variable_list classes_at(const Tensor& parameter, int64_t request, const Tensor& uniforms) {
  const OnDevice on_device(parameter);
  return run_categorical(parameter, request, {},
                         {{}, {}, dense(uniforms, at::kDouble), Shape(uniforms.sizes())});
}

}  // namespace torchreparam::ops
