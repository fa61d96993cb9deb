// A node with several outputs runs if any of them is used, and the others' gradients are undefined.
// A tensor's hook would get None for those, which it never does where each output has its own node.
// So wherever a hook is there to see it, an undefined gradient becomes zeros.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <unordered_set>

namespace torchreparam::ops {

using torch::autograd::Node;
using torch::autograd::variable_list;

// The first of a node's tensor hooks, so that the caller's come after it.
class FillGradients : public torch::autograd::FunctionPreHook {
 public:
  explicit FillGradients(Node& node) : node_(node) {}

  variable_list operator()(const variable_list& gradients) override {
    variable_list filled = gradients;
    if (node_.tensor_pre_hooks().size() == 1) return filled;
    for (size_t i = 0; i < filled.size(); ++i) {
      if (!filled[i].defined()) filled[i] = node_.input_metadata(i).zeros_like();
    }
    return filled;
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

 private:
  Node& node_;  // which owns this hook
};

// For the hooks on these outputs, which are all those of one node.
inline void fill_gradients_for_hooks(const variable_list& outputs) {
  if (outputs.size() < 2) return;
  Node& node = *outputs[0].grad_fn();
  node.add_tensor_pre_hook(std::make_unique<FillGradients>(node));
}

// For the hooks on a node's arguments, and on all that they were computed from.
class HookSearch {
 public:
  bool finds_one_from(Node* start) {
    std::vector<Node*> pending{start};
    std::unordered_set<Node*> seen{start};
    while (!pending.empty()) {
      Node* const node = pending.back();
      pending.pop_back();
      if (!node || unhooked_.count(node)) continue;
      for (const auto& hook : node->tensor_pre_hooks()) {
        if (!dynamic_cast<FillGradients*>(hook.get())) return true;
      }
      for (const auto& edge : node->next_edges()) {
        if (seen.insert(edge.function.get()).second) pending.push_back(edge.function.get());
      }
    }
    unhooked_.merge(seen);
    return false;
  }

 private:
  std::unordered_set<Node*> unhooked_;
};

}  // namespace torchreparam::ops
