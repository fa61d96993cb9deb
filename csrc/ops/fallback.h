// Backward's way out. What a backward kernel can't serve goes to one Python function, which
// differentiates the plain-torch formula.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/hooks.h"
#include "ops/saving.h"

namespace torchreparam::ops {

using torch::autograd::AutogradContext;

// Never released: a static's destructor would run after the interpreter has gone.
inline PyObject* differentiate_in_python = nullptr;

// Grad mode is on in backward only under create_graph, where a kernel would give a second
// derivative of zero.
inline bool kernels_serve_backward(const variable_list& gradients, const variable_list& saved) {
  const auto served = [](const Tensor& tensor) { return !tensor.defined() || is_ordinary(tensor); };
  return !at::GradMode::is_enabled() && is_eager() &&
         std::all_of(gradients.begin(), gradients.end(), served) &&
         std::all_of(saved.begin(), saved.end(), served);
}

// The gradients of `arguments` under the plain formula `name`, which gets `constants` and then the
// arguments. Undefined tensors cross as None, in both directions.
template <class Constants>
variable_list differentiate(const char* name, const Constants& constants,
                            const variable_list& arguments, const std::vector<bool>& needed,
                            const variable_list& gradients) {
  py::gil_scoped_acquire gil;
  TORCH_CHECK(differentiate_in_python, "set_fallback was not called");
  try {
    const py::object found =
        py::handle(differentiate_in_python)(name, constants, arguments, needed, gradients);
    variable_list result;
    for (const py::handle each : found) {
      result.push_back(each.is_none() ? Tensor() : each.cast<Tensor>());
    }
    return result;
  } catch (py::error_already_set& error) {
    // The autograd engine carries only this type back to the thread that called backward.
    error.restore();
    python_error carried;
    carried.persist();
    throw carried;
  }
}

}  // namespace torchreparam::ops
