// The autograd node of every elementwise op. One node serves any number of calls, which run as one
// launch; a single op is the case of one.
#pragma once

#include <ATen/ops/stack.h>

#include "ops/elementwise.h"

namespace torchreparam::ops {

inline bool any_requires_grad(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& each) { return each.requires_grad(); });
}

// Calls of one op and one dtype. `arguments` holds those of each call in turn, and so does the
// result with their outputs. With `total`, the summed outputs are added up into one, which comes
// last.
struct Elementwise : torch::autograd::Function<Elementwise> {
  static variable_list forward(AutogradContext* context, at::TensorList arguments,
                               c10::ArrayRef<Call> calls, bool total,
                               const std::optional<Tensor>& key) {
    variable_list saved;
    const variable_list outputs = run(arguments, calls, total, key, &saved);
    const math::Signature& signature = calls[0].signature();
    std::vector<int64_t> packed{total};
    variable_list constants;
    at::TensorList unseen = outputs;
    for (const Call& call : calls) {
      call.pack(packed);
      const bool frozen = !any_requires_grad(take(arguments, signature.arguments));
      const at::TensorList own = take(unseen, signature.outputs - total);
      for (int i = 0; i < int(own.size()); ++i) {
        if (frozen || i == signature.constant) constants.push_back(own[i]);
      }
    }
    context->saved_data["calls"] = std::move(packed);
    context->save_for_backward(std::move(saved));
    if (!constants.empty()) context->mark_non_differentiable(constants);
    context->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& all_gradients) {
    const std::vector<int64_t> packed = context->saved_data["calls"].toIntVector();
    const bool total = packed[0];
    const variable_list all_saved = context->get_saved_variables();
    const OnDevice on_device(all_gradients);
    const bool served = kernels_serve_backward(all_gradients, all_saved);
    at::TensorList saved = all_saved, gradients = all_gradients;
    Launch launch;
    variable_list result;
    result.reserve(all_saved.size() + 3);
    uint32_t stream = 0;
    for (const int64_t* from = &packed[1]; from != packed.data() + packed.size(); ++stream) {
      const Call call(from);
      const int count = call.signature().arguments;
      const at::TensorList arguments = take(saved, count);
      variable_list own = take(gradients, call.signature().outputs - total).vec();
      if (total) own.push_back(all_gradients.back());
      const Tensor& randomness = take(saved, 1)[0];
      std::vector<bool> needed(count);
      for (int i = 0; i < count; ++i) needed[i] = context->needs_input_grad(result.size() + i);
      variable_list found(count);
      if (std::any_of(own.begin(), own.end(), [](const Tensor& each) { return each.defined(); })) {
        found = served ? call.add_backward(launch, arguments, needed, own, randomness, stream)
                       : call.plain_backward(arguments, needed, own, randomness, stream);
      }
      std::move(found.begin(), found.end(), std::back_inserter(result));
      launch.run_if_many();
    }
    launch.run();
    result.resize(result.size() + 3);  // nothing for `calls`, `total` and `key`
    return result;
  }

  // The forward pass itself. If `saved` is given, it gets what backward will need.
  static variable_list run(at::TensorList all_arguments, c10::ArrayRef<Call> calls, bool total,
                           const std::optional<Tensor>& key, variable_list* saved) {
    Launch launch;
    variable_list result, terms;
    uint32_t stream = 0;
    for (const Call& call : calls) {
      const at::TensorList arguments = take(all_arguments, call.signature().arguments);
      Tensor randomness = key.value_or(Tensor());
      const variable_list outputs =
          call.add_forward(launch, arguments, randomness, stream++, saved, total);
      result.insert(result.end(), outputs.begin(), outputs.end() - total);
      if (total) terms.push_back(outputs.back());
      launch.run_if_many();
      if (!saved) continue;
      call.save(arguments, *saved);
      saved->push_back(randomness);
    }
    launch.run();
    if (total) result.push_back(add_up(terms).to(density_dtype(calls[0].dtype())));
    return result;
  }

 private:
  static at::TensorList take(at::TensorList& from, size_t count) {
    const at::TensorList first = from.slice(0, count);
    from = from.slice(count);
    return first;
  }

  // The terms are our own tensors of doubles.
  static Tensor add_up(at::TensorList terms) {
    if (!kOnHost) return terms.size() == 1 ? terms[0] : at::stack(terms).sum(0);
    const Tensor sum = terms[0].contiguous();
    double* const to = sum.data_ptr<double>();
    for (const Tensor& term : terms.slice(1)) {
      TORCH_CHECK_VALUE(term.sizes() == sum.sizes(), "can't total results of shapes ", sum.sizes(),
                        " and ", term.sizes());
      const Tensor dense = term.contiguous();
      std::transform(to, to + sum.numel(), dense.const_data_ptr<double>(), to, std::plus<>());
    }
    return sum;
  }
};

// With a node only if a gradient is wanted.
inline variable_list run_calls(at::TensorList arguments, c10::ArrayRef<Call> calls, bool total,
                               const std::optional<at::Generator>& generator) {
  std::optional<Tensor> key;
  if (calls[0].op().draws()) key = draw_key(generator);
  const bool wanted = at::GradMode::is_enabled() && any_requires_grad(arguments);
  return wanted ? Elementwise::apply(arguments, calls, total, key)
                : Elementwise::run(arguments, calls, total, key, nullptr);
}

// One call's logs, shape and event dimensions.
using Member = std::tuple<uint32_t, std::vector<int64_t>, int64_t>;

// Many calls of one op, with the total of its summed output if it has one.
inline variable_list run_members(const std::string& name, const variable_list& arguments,
                                 const std::vector<Member>& members, at::ScalarType dtype,
                                 const std::optional<at::Generator>& generator) {
  const auto op = std::find_if(kOps.begin(), kOps.end(),
                               [&](const Op& each) { return each.signature.name == name; });
  TORCH_CHECK_VALUE(op != kOps.end(), "there is no op named ", name);
  const size_t count = op->signature.arguments;
  TORCH_CHECK_VALUE(!members.empty() && arguments.size() == count * members.size(), name, " takes ",
                    count, " tensors for each of one or more members");
  const OnDevice on_device(arguments);
  std::vector<Call> calls;
  calls.reserve(members.size());
  for (const auto& [logs, shape, event_dims] : members) {
    const at::TensorList own(&arguments[count * calls.size()], count);
    calls.emplace_back(op - kOps.begin(), own, logs, shape, dtype, event_dims);
  }
  return run_calls(arguments, calls, op->signature.summed >= 0, generator);
}

}  // namespace torchreparam::ops
