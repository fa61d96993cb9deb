// The autograd node of every elementwise op. One node serves any number of calls, which run as one
// launch; a single op is the case of one.
#pragma once

#include "ops/elementwise.h"

namespace torchreparam::ops {

struct Elementwise : torch::autograd::Function<Elementwise> {
  // `arguments` holds those of each call in turn, and so does the result with their outputs.
  static variable_list forward(AutogradContext* context, at::TensorList arguments,
                               c10::ArrayRef<Call> calls, const std::optional<Tensor>& key) {
    variable_list saved;
    const variable_list outputs = run(arguments, calls, key, &saved);
    std::vector<int64_t> packed;
    variable_list constants;
    auto output = outputs.begin();
    for (const Call& call : calls) {
      call.pack(packed);
      if (call.signature().constant >= 0) constants.push_back(output[call.signature().constant]);
      output += call.signature().outputs;
    }
    context->saved_data["calls"] = std::move(packed);
    context->save_for_backward(std::move(saved));
    if (!constants.empty()) context->mark_non_differentiable(constants);
    context->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& all_gradients) {
    const std::vector<int64_t> packed = context->saved_data["calls"].toIntVector();
    const variable_list all_saved = context->get_saved_variables();
    const bool served = kernels_serve_backward(all_gradients, all_saved);
    at::TensorList saved = all_saved, gradients = all_gradients;
    Launch launch;
    variable_list result;
    uint32_t stream = 0;
    for (const int64_t* from = packed.data(); from != packed.data() + packed.size(); ++stream) {
      const Call call(from);
      const int count = call.signature().arguments;
      const at::TensorList arguments = take(saved, count);
      const at::TensorList own = take(gradients, call.signature().outputs);
      const Tensor& randomness = take(saved, 1)[0];
      std::vector<bool> needed(count);
      for (int i = 0; i < count; ++i) needed[i] = context->needs_input_grad(result.size() + i);
      variable_list found(count);
      if (std::any_of(own.begin(), own.end(), [](const Tensor& each) { return each.defined(); })) {
        found = served ? call.add_backward(launch, arguments, needed, own, randomness, stream)
                       : call.plain_backward(arguments, needed, own, randomness, stream);
      }
      result.insert(result.end(), found.begin(), found.end());
    }
    launch.run();
    result.resize(result.size() + 2);  // nothing for `calls` and `key`
    return result;
  }

  // The forward pass itself. If `saved` is given, it gets what backward will need.
  static variable_list run(at::TensorList all_arguments, c10::ArrayRef<Call> calls,
                           const std::optional<Tensor>& key, variable_list* saved) {
    Launch launch;
    variable_list result;
    uint32_t stream = 0;
    for (const Call& call : calls) {
      const at::TensorList arguments = take(all_arguments, call.signature().arguments);
      Tensor randomness = key.value_or(Tensor());
      const variable_list outputs =
          call.add_forward(launch, arguments, randomness, stream++, saved);
      result.insert(result.end(), outputs.begin(), outputs.end());
      if (!saved) continue;
      call.save(arguments, *saved);
      saved->push_back(randomness);
    }
    launch.run();
    return result;
  }

 private:
  static at::TensorList take(at::TensorList& from, size_t count) {
    const at::TensorList first = from.slice(0, count);
    from = from.slice(count);
    return first;
  }
};

// Runs calls of one op, with a node only if a gradient is wanted.
inline variable_list run_calls(at::TensorList arguments, c10::ArrayRef<Call> calls,
                               const std::optional<at::Generator>& generator) {
  std::optional<Tensor> key;
  if (calls[0].op().draws()) key = draw_key(generator);
  const bool wanted =
      at::GradMode::is_enabled() && torch::autograd::any_variable_requires_grad(arguments.vec());
  return wanted ? Elementwise::apply(arguments, calls, key)
                : Elementwise::run(arguments, calls, key, nullptr);
}

}  // namespace torchreparam::ops
