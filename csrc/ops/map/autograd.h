// The autograd node of every elementwise op. One node serves any number of calls, which run as one
// launch; a single op is the case of one.
#pragma once

#include <ATen/ops/stack.h>

#include <variant>

#include "ops/map/elementwise.h"

namespace torchreparam::ops {

inline bool any_requires_grad(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Tensor& each) { return each.requires_grad(); });
}

inline at::TensorList take(at::TensorList& from, size_t count) {
  const at::TensorList first = from.slice(0, count);
  from = from.slice(count);
  return first;
}

// What one node is made of: the calls that need a gradient, which have run. A constant is left out
// of `outputs`, since compiled autograd refuses a node with an output that is marked as one.
struct Record {
  // The calls' summed outputs are added up into one, which is the last output.
  bool has_total;
  // The node has one more argument, the last: the output that its own is added to.
  bool is_sequel;
  c10::SmallVector<int64_t, 48> calls;
  Tensors arguments;
  variable_list outputs, saved;

  void add(const Call& call, uint32_t stream, at::TensorList own_arguments,
           at::TensorList own_outputs, const Tensor& randomness) {
    if (calls.empty()) saved.reserve(own_arguments.size() + 1), outputs.reserve(2);
    calls.push_back(stream);
    call.pack(calls);
    arguments.append(own_arguments.begin(), own_arguments.end());
    call.save(own_arguments, saved);
    saved.push_back(randomness.defined() ? savable(randomness) : randomness);
    for (int i = 0; i < int(own_outputs.size()); ++i) {
      if (i != call.signature().constant) outputs.push_back(own_outputs[i]);
    }
  }
};

struct Elementwise : torch::autograd::Function<Elementwise> {
  // The loops have run by now, and this only ties their results to the arguments.
  static variable_list forward(AutogradContext* context, at::TensorList, Record* record) {
    // Compiled autograd would capture a new graph for every new list of integers, but it takes a
    // tensor for an input.
    const Tensor plan = at::detail::empty_cpu({int64_t(record->calls.size()) + 2}, at::kLong);
    int64_t* const to = plan.data_ptr<int64_t>();
    to[0] = record->has_total;
    to[1] = record->is_sequel;
    std::copy(record->calls.begin(), record->calls.end(), to + 2);
    context->saved_data["plan"] = plan;
    context->save_for_backward(std::move(record->saved));
    context->set_materialize_grads(false);
    return std::move(record->outputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& all_gradients) {
    const Tensor plan = context->saved_data["plan"].toTensor();
    const int64_t* from = plan.const_data_ptr<int64_t>();
    const int64_t* const end = from + plan.numel();
    const bool total = *from++, is_sequel = *from++;
    const variable_list all_saved = context->get_saved_variables();
    const OnDevice on_device(all_gradients);
    const bool served = kernels_serve_backward(all_gradients, all_saved);
    const torch::autograd::Edge* const all_edges = edges_of(context);
    at::TensorList saved = all_saved, gradients = all_gradients;
    Launch launch;
    HookSearch hooks;
    variable_list result;
    result.reserve(all_saved.size() + 2);
    while (from != end) {
      const uint32_t stream = *from++;
      const Call call(from);
      const math::Signature& signature = call.signature();
      const int count = signature.arguments;
      launch.arena.expect(all_saved.size() / (count + 1));
      const at::TensorList arguments = take(saved, count);
      const Tensor& randomness = take(saved, 1)[0];
      Tensors own(signature.outputs);
      for (int i = 0; i < signature.outputs; ++i) {
        if (i == signature.constant) continue;
        own[i] = total && i == signature.summed ? all_gradients.back() : take(gradients, 1)[0];
      }
      const torch::autograd::Edge* const edges = all_edges ? all_edges + result.size() : nullptr;
      Needed needed;
      for (int i = 0; i < count; ++i) needed[i] = context->needs_input_grad(result.size() + i);
      Tensors found(count);
      if (std::any_of(own.begin(), own.end(), [](const Tensor& each) { return each.defined(); })) {
        found = served ? call.add_backward(launch, arguments, needed, own, randomness, stream)
                       : call.plain_backward(arguments, needed, own, randomness, stream, edges);
      }
      for (int i = 0; i < count; ++i) {
        if (!needed[i] || found[i].defined()) continue;
        if (!edges || hooks.finds_one_from(edges[i].function.get())) {
          found[i] = call.zero_gradient(i);
        }
      }
      std::move(found.begin(), found.end(), std::back_inserter(result));
      launch.run_if_many();
    }
    launch.run();
    if (is_sequel) result.push_back(all_gradients.back());
    result.emplace_back();  // nothing for the record
    return result;
  }

  // Gives the record's outputs their node.
  static void tie(Record& record) {
    fill_gradients_for_hooks(apply(at::TensorList(record.arguments), &record));
  }

 private:
  // Those of the node that is running. Compiled autograd runs no node, and expects every gradient.
  static const torch::autograd::Edge* edges_of(const AutogradContext* context) {
    const auto current = torch::autograd::get_current_node();
    const auto* node = dynamic_cast<torch::autograd::CppNode<Elementwise>*>(current.get());
    return node && &node->ctx_ == context ? node->next_edges().data() : nullptr;
  }
};

// The terms are our own tensors of doubles.
inline Tensor add_up(at::TensorList terms) {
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

// Each call's own key or noise. Or else a generator, or none for the default one. The list is tried
// first, since asking whether an object is a generator runs Python code.
using Randomness = std::optional<std::variant<variable_list, at::Generator>>;

inline const variable_list* given_in(const Randomness& source, size_t calls) {
  const variable_list* given = source ? std::get_if<variable_list>(&*source) : nullptr;
  if (!given) return nullptr;
  TORCH_CHECK_VALUE(given->size() == calls, "give one key or one tensor of noise for each call");
  for (const Tensor& each : *given) {
    check_ordinary(each);
    if (!each.is_floating_point()) check_key(each);
    TORCH_CHECK_VALUE(!each.requires_grad(), "the kernels give no gradient to their noise");
  }
  return given;
}

// Calls of one op and one dtype. `all_arguments` holds those of each call in turn, and so does the
// result with their outputs. With `total`, the summed outputs are added up into one, which comes
// last. There is a node only if a gradient is wanted.
inline variable_list run_calls(at::TensorList all_arguments, c10::ArrayRef<Call> calls, bool total,
                               const Randomness& source) {
  const math::Signature& signature = calls[0].signature();
  const bool draws = calls[0].op().noise.has_value();
  const variable_list* const given = given_in(source, calls.size());
  Tensor key;
  if (draws && !given)
    key = draw_key(source ? std::optional(std::get<at::Generator>(*source)) : std::nullopt);
  const int sequel_op =
      signature.sequel ? op_named(std::string(signature.family) + "_" + signature.sequel) : -1;
  const bool records = at::GradMode::is_enabled();
  Record record{total, false}, sequel{true, true};
  variable_list results, terms;
  results.reserve(calls.size() * signature.outputs);
  {
    const at::NoGradGuard no_grad;
    Launch launch;
    launch.arena.expect(calls.size());
    for (uint32_t index = 0; index < calls.size(); ++index) {
      const at::TensorList arguments = take(all_arguments, signature.arguments);
      const bool wanted = records && any_requires_grad(arguments);
      const uint32_t stream = given ? 0 : index;
      Tensor randomness = draws && given ? (*given)[index] : key;
      Tensors outputs =
          calls[index].add_forward(launch, arguments, randomness, stream, wanted, total);
      if (total) terms.push_back(std::move(outputs.back()));
      outputs.resize(outputs.size() - total);
      results.insert(results.end(), outputs.begin(), outputs.end());
      if (wanted) record.add(calls[index], stream, arguments, outputs, randomness);
      if (wanted && signature.sequel) {
        Tensors with_draw(arguments.begin(), arguments.end());
        with_draw.push_back(outputs[0]);
        sequel.add(calls[index].sequel(sequel_op), stream, with_draw, {}, randomness);
        const auto draw = sequel.arguments.end() - 1;  // which alone gets a gradient
        for (auto each = draw - arguments.size(); each != draw; ++each) *each = each->detach();
      }
      launch.run_if_many();
    }
    launch.run();
    if (total) results.push_back(add_up(terms).to(density_dtype(calls[0].dtype())));
  }
  if (record.calls.empty()) return results;
  if (total) record.outputs.push_back(results.back());
  Elementwise::tie(record);
  if (!signature.sequel) return results;
  // The sequel's value is 0, so its node takes over the summed output as it is.
  sequel.arguments.push_back(results.back());
  results.back() = results.back().variable_data();
  sequel.outputs.push_back(results.back());
  Elementwise::tie(sequel);
  return results;
}

// One call's forms, shape and event dimensions.
using Member = std::tuple<Forms, std::vector<int64_t>, int64_t>;

// Many calls of one op, with the total of its summed output if it has one.
inline variable_list run_members(const std::string& name, const variable_list& arguments,
                                 const std::vector<Member>& members, at::ScalarType dtype,
                                 const Randomness& source) {
  const int op = op_named(name);
  const size_t count = kOps[op].signature.arguments;
  TORCH_CHECK_VALUE(!members.empty() && arguments.size() == count * members.size(), name, " takes ",
                    count, " tensors for each of one or more members");
  const OnDevice on_device(arguments);
  std::vector<Call> calls;
  calls.reserve(members.size());
  for (const auto& [forms, shape, event_dims] : members) {
    const at::TensorList own(&arguments[count * calls.size()], count);
    calls.emplace_back(op, own, forms, shape, dtype, event_dims);
  }
  return run_calls(arguments, calls, kOps[op].signature.summed >= 0, source);
}

}  // namespace torchreparam::ops
