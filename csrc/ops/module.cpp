// The Python bindings. csrc/ops/ is this one translation unit, because torch's headers take most
// of the time of each.
#include <torch/csrc/autograd/python_variable.h>

#include "ops/gamma.h"
#include "ops/map/autograd.h"
#include "ops/map/validate.h"
#include "ops/rows/categorical.h"
#include "ops/rows/categorical_kl.h"
#include "ops/rows/counts.h"
#include "ops/rows/dirichlet.h"
#include "ops/rows/kept.h"
#include "ops/rows/mixture.h"
#include "ops/rows/softmax.h"

namespace torchreparam::ops {
namespace {

// A subclass may override __torch_function__, which only its Python type shows. Every call of an op
// starts here, and pybind11's dispatch would cost more than the answer.
PyObject* serves(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  std::optional<c10::Device> device;
  const auto is_served = [&](PyObject* object) {
    if (!THPVariable_CheckExact(object)) return false;
    const Tensor& tensor = THPVariable_Unpack(object);
    if (!is_ordinary(tensor)) return false;
    if (kOnHost || is_host_scalar(tensor)) return true;
    if (!device) device = tensor.device();
    return tensor.device() == device;
  };
  return PyBool_FromLong(is_eager() && std::all_of(tensors, tensors + count, is_served) &&
                         (kOnHost || device));
  END_HANDLE_TH_ERRORS
}

PyMethodDef kPlainFunctions[] = {
    {"serves", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(serves)), METH_FASTCALL,
     nullptr},
    {}};

// Binds a function that runs without the GIL, and whose errors become torch's own exceptions.
template <class Function>
void bind(py::module_& module, const char* name, Function&& function) {
  module.def(name, torch::wrap_pybind_function_no_gil(std::forward<Function>(function)));
}

void bind_elementwise(py::module_& module, int op) {
  bind(module, kOps[op].name.c_str(),
       [op](const variable_list& arguments, const Forms& forms, const std::vector<int64_t>& shape,
            at::ScalarType dtype, int64_t event_dims, const Randomness& source) {
         const OnDevice on_device(arguments);
         return run_calls(arguments, Call(op, arguments, forms, shape, dtype, event_dims), false,
                          source);
       });
}

void bind_rows(py::module_& module) {
  bind(module, "rows_are_valid", rows_are_valid);
  bind(module, "classes_are_valid", classes_are_valid);
  bind(module, "score_classes", score_classes);
  bind(module, "draw_classes", draw_classes);
  bind(module, "classes_of_key", classes_of_key);
  bind(module, "classes_at", classes_at);
  bind(module, "scores_forward", scores_forward);
  bind(module, "scores_backward", scores_backward);
  bind(module, "categorical_kl", categorical_kl);
  bind(module, "kl_forward", kl_forward);
  bind(module, "kl_backward", kl_backward);
  bind(module, "pack_mask", pack_mask);
  bind(module, "pack_classes", pack_classes);
  bind(module, "filter_classes", filter_classes);
  bind(module, "draw_counts", draw_counts);
  bind(module, "counts_of_key", counts_of_key);
  bind(module, "counts_log_prob", counts_log_prob);
  bind(module, "mixture_log_prob", mixture_log_prob);
  module.attr("most_components") = loops::kMostComponents;
  bind(module, "softmax", softmax);
  bind(module, "softmax_forward", softmax_forward);
  bind(module, "softmax_backward", softmax_backward);
}

void bind_gammas(py::module_& module) {
  bind(module, "gamma_slopes", gamma_slopes);
  bind(module, "dirichlet_draw", dirichlet_draw);
  bind(module, "dirichlet_log_prob", dirichlet_log_prob);
  bind(module, "dirichlet_kl", dirichlet_kl);
}

// A GPU's kernels are in several libraries, each of which binds only the ops that it has.
#ifdef TR_CUDA_LOOPS
bool has_rows() { return &cuda::are_valid != nullptr; }
bool has_op(const Op& op) {
  return cuda::registry[op.forward.id] && cuda::registry[op.backward.id];
}
#else
bool has_rows() { return true; }
bool has_op(const Op&) { return true; }
#endif

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("instruction_set") = loops::instruction_set();
  module.attr("max_dims") = kMaxDims;
  if (PyModule_AddFunctions(module.ptr(), kPlainFunctions) != 0) throw py::error_already_set();
  module.def("set_fallback",
             [](py::function function) { differentiate_in_python = function.release().ptr(); });
  bind(module, "run_members", run_members);
  bind(module, "all_inside", all_inside);
  if (has_rows()) bind_rows(module);
  bind(module, "draw_key",
       [](const variable_list& arguments, const std::optional<at::Generator>& generator) {
         const OnDevice on_device(arguments);
         for (const Tensor& argument : arguments) check_ordinary(argument, true);
         return draw_key(generator);
       });
  bind(module, "philox_words", philox_words);
  bind(module, "noise",
       [](const Tensor& key, const std::vector<int64_t>& shape, bool in_double, uint8_t kind) {
         const OnDevice on_device(key);
         return make_noise(math::Noise(kind), key, 0, shape, in_double);
       });
#ifdef TR_CUDA_LOOPS
  bind(module, "limit_blocks", [](int limit) {
    TORCH_CHECK_VALUE(limit > 0, "limit must be positive, not ", limit);
    return std::exchange(cuda::block_limit, limit);
  });
#endif
  bind(module, "noise_runs", noise_runs);
  bind(module, "relative_logs", relative_logs);
  if (has_op(kOps[op_named("gamma_follow")])) bind_gammas(module);
  py::list names;
  for (size_t op = 0; op < kOps.size(); ++op) {
    if (!has_op(kOps[op])) continue;
    bind_elementwise(module, op);
    names.append(kOps[op].name);
  }
  module.attr("elementwise_ops") = names;
}

}  // namespace torchreparam::ops
