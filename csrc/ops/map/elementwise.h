// One call of an elementwise op of csrc/math/: its tensors, and its forward and backward maps.
#pragma once

#include <ATen/ExpandUtils.h>

#include "ops/fallback.h"
#include "ops/map/table.h"
#include "ops/noise.h"

namespace torchreparam::ops {

// One for each argument or output of a call. A small step would notice a `malloc` for each list.
using Tensors = c10::SmallVector<Tensor, kMaxOutputs>;
using Needed = std::bitset<kMaxOutputs>;

// All that backward needs to know of a call but its tensors. It travels as a list of integers.
class Call {
 public:
  // The result's shape is the broadcast of `shape` and the arguments'.
  Call(int op, at::TensorList arguments, const Forms& forms, IntArrayRef shape,
       at::ScalarType dtype, int64_t event_dims)
      : op_(op), dtype_(dtype), event_dims_(event_dims), shape_(shape) {
    TORCH_CHECK_TYPE(int(arguments.size()) == signature().arguments, kOps[op].name, " takes ",
                     signature().arguments, " tensors, but got ", arguments.size());
    TORCH_CHECK_VALUE(forms.size() <= arguments.size(), "there are more forms than arguments");
    TORCH_CHECK_TYPE(kernel_dtype(dtype), "dtype must be floating-point, not ", dtype);
    in_double_ = dtype == at::kDouble;
    for (const Tensor& argument : arguments) {
      check_ordinary(argument, true);
      TORCH_CHECK_TYPE(kernel_dtype(argument.scalar_type()),
                       "the kernels take floating-point tensors, not ", argument.scalar_type());
      if (!broadcasts_to(argument.sizes(), shape_)) {
        const auto wider = at::infer_size_dimvector(argument.sizes(), shape_);
        shape_.assign(wider.begin(), wider.end());
      }
      in_double_ |= argument.scalar_type() == at::kDouble;
      arguments_.push_back({Shape(argument.sizes()), argument.scalar_type(),
                            form_of(kOps[op], forms, arguments_.size())});
    }
    TORCH_CHECK_VALUE(event_dims >= 0 && event_dims <= int64_t(shape_.size()), "can't sum ",
                      event_dims, " event dimensions of shape ", IntArrayRef(shape_));
  }

  void pack(c10::SmallVectorImpl<int64_t>& to) const {
    const auto put = [&](IntArrayRef shape) {
      to.push_back(shape.size());
      to.append(shape.begin(), shape.end());
    };
    to.append({op_, int64_t(dtype_), in_double_, event_dims_});
    put(shape_);
    for (const Argument& argument : arguments_) {
      put(argument.shape);
      const math::Form& form = argument.form;
      to.push_back(int64_t(argument.dtype));
      to.push_back(form.kind);
      if (!form.has_numbers()) continue;
      for (const double number : {form.factor, form.low, form.high})
        to.push_back(math::bit_cast<int64_t>(number));
    }
  }

  // Reads what `pack` wrote, and moves `from` past it.
  explicit Call(const int64_t*& from)
      : op_(*from++), dtype_(at::ScalarType(*from++)), in_double_(*from++), event_dims_(*from++) {
    const auto take = [&] {
      const IntArrayRef shape(from + 1, *from);
      from = shape.end();
      return Shape(shape);
    };
    shape_ = take();
    for (int i = 0; i < signature().arguments; ++i) {
      arguments_.push_back(
          {take(), at::ScalarType(*from++), {math::Form::Kind(*from++), 1, -kInfinity, kInfinity}});
      math::Form& form = arguments_.back().form;
      if (!form.has_numbers()) continue;
      for (double* number : {&form.factor, &form.low, &form.high})
        *number = math::bit_cast<double>(*from++);
    }
  }

  // The call of the op that follows this one, which takes the draw too.
  Call sequel(int op) const {
    Call next = *this;
    next.op_ = op;
    next.arguments_.push_back({shape_, dtype_, {}});
    return next;
  }

  at::ScalarType dtype() const { return dtype_; }
  const Op& op() const { return kOps[op_]; }
  const math::Signature& signature() const { return op().signature; }

  // Adds the forward map, and returns the outputs that it will fill. `randomness` comes as the key
  // or the noise, if the op draws, and is left as what backward is to get its noise from.
  // For a total, the summed output is left in double, so that it is rounded only once.
  Tensors add_forward(Launch& launch, at::TensorList arguments, Tensor& randomness, uint32_t stream,
                      bool for_backward, bool for_total) const {
    Space space(shape_);
    space.follow(arguments);
    // A pass that reads no noise, such as a sequel's, would leave a wrong shape for backward to
    // find.
    TORCH_CHECK(
        !randomness.defined() || is_key(randomness) || broadcasts_to(randomness.sizes(), shape_),
        "noise of shape ", randomness.sizes(), " does not broadcast to shape ",
        IntArrayRef(shape_));
    Tensor kept;
    if (is_key(randomness) && !space.is_row_major()) {
      // The stream runs in row-major order, so a loop in any other order has to look it up.
      randomness = make_noise(*op().noise, randomness, stream, shape_, in_double_);
    } else if (is_key(randomness) && for_backward && keeps_noise(space.elements())) {
      kept = space.empty(shape_, in_double_ ? at::kDouble : at::kFloat, 0, launch.arena);
    }
    launch.add_map(op().forward.id, space, in_double_, options());
    add_inputs(launch, op().forward, arguments, {}, randomness, stream, kept);
    Tensors outputs;
    for (int i = 0; i < signature().outputs; ++i) {
      const int64_t summed = summed_dims(i);
      const at::ScalarType dtype = i != signature().summed ? dtype_
                                   : for_total             ? at::kDouble
                                                           : density_dtype(dtype_);
      const IntArrayRef sizes = space.shape().slice(0, shape_.size() - summed);
      outputs.push_back(space.empty(sizes, dtype, 0, launch.arena));
      launch.add_output(outputs.back(), summed);
    }
    if (kept.defined()) randomness = kept;
    return outputs;
  }

  // Appends the arguments as they are to be saved: undefined, where no derivative depends on one.
  void save(at::TensorList arguments, variable_list& saved) const {
    for (int i = 0; i < signature().arguments; ++i) {
      const bool linear = i == signature().shift || (signature().is_linear && is_plain(i));
      saved.push_back(linear || i == signature().draw ? Tensor() : savable(arguments[i]));
    }
  }

  Tensor zero_gradient(int argument) const {
    return ops::empty(arguments_[argument].shape, arguments_[argument].dtype).zero_();
  }

  // Adds the backward map, if one is needed, and returns the gradients that it will fill.
  Tensors add_backward(Launch& launch, at::TensorList saved, Needed needed,
                       at::TensorList gradients, const Tensor& randomness, uint32_t stream) const {
    Space space(shape_);
    if (!is_key(randomness)) space.follow(gradients[0].defined() && op().noise ? gradients : saved);
    math::Options options = this->options();
    for (int i = 0; i < signature().outputs; ++i) options.unused |= !gradients[i].defined() << i;
    Tensors found(signature().arguments), to_fill(signature().arguments);
    bool any_to_fill = false;
    for (int i = 0; i < signature().arguments; ++i) {
      const auto& [shape, dtype, form] = arguments_[i];
      if (!needed[i]) continue;
      if (i == signature().shift && gradients[0].defined() && shape == shape_) {
        found[i] = gradients[0];
        continue;
      }
      found[i] = to_fill[i] = space.empty(shape, dtype, shape_.size() - shape.size(), launch.arena);
      any_to_fill = true;
    }
    if (!any_to_fill) return found;
    launch.add_map(op().backward.id, space, in_double_, options);
    add_inputs(launch, op().backward, saved, gradients, randomness, stream, {});
    for (const Tensor& gradient : to_fill) launch.add_output(gradient);
    return found;
  }

  // The same gradients from the plain formula, with the same noise. `edges` lead to the arguments,
  // if they are known.
  Tensors plain_backward(at::TensorList saved, Needed needed, at::TensorList gradients,
                         const Tensor& randomness, uint32_t stream,
                         const torch::autograd::Edge* edges) const {
    variable_list arguments = saved.vec();
    for (int i = 0; i < signature().arguments; ++i) {
      if (arguments[i].defined()) continue;
      // No derivative depends on the value of an argument that was not saved, so any will do.
      const auto& [shape, dtype, form] = arguments_[i];
      const Tensor zero = ops::empty_strided(shape, Shape(shape.size(), 0), dtype).zero_();
      arguments[i] = zero;
      if (i == signature().draw && edges && edges[i].is_valid()) {
        torch::autograd::impl::set_gradient_edge(zero, edges[i]);  // for the next derivative
      } else {
        zero.set_requires_grad(needed[i]);
      }
    }
    const Tensor noise = is_key(randomness)
                             ? make_noise(*op().noise, randomness, stream, shape_, in_double_)
                             : randomness;
    const std::vector<int64_t> shape(shape_.begin(), shape_.end());
    Forms forms(arguments_.size());
    std::vector<bool> wanted(forms.size());
    for (size_t i = 0; i < forms.size(); ++i) {
      const math::Form& form = arguments_[i].form;
      if (!is_plain(i)) forms[i].emplace(form.kind, form.factor, form.low, form.high);
      wanted[i] = needed[i];
    }
    return Tensors(differentiate(op().name.c_str(),
                                 std::tuple(forms, shape, dtype_, event_dims_, noise), arguments,
                                 wanted, gradients.vec()));
  }

 private:
  static constexpr double kInfinity = math::kInfinity<double>;

  struct Argument {
    Shape shape;
    at::ScalarType dtype;
    math::Form form;
  };

  static bool is_key(const Tensor& randomness) {
    return randomness.defined() && !randomness.is_floating_point();
  }

  math::Options options() const {
    math::Options options;
    options.dtype = *kernel_dtype(dtype_);
    for (size_t i = 0; i < arguments_.size(); ++i) {
      options.formed |= !is_plain(i) << i;
      options.numbered |= arguments_[i].form.has_numbers() << i;
    }
    return options;
  }

  bool is_plain(int argument) const { return arguments_[argument].form.kind == math::Form::kPlain; }
  int64_t summed_dims(int output) const { return output == signature().summed ? event_dims_ : 0; }

  // On a CPU, reading noise back costs less than making it again. It is kept if it is small, or no
  // larger than an argument that the caller holds anyway.
  bool keeps_noise(int64_t elements) const {
    if (!kOnHost) return false;
    constexpr int64_t kSmall = 4096;
    return elements <= kSmall ||
           std::any_of(arguments_.begin(), arguments_.end(), [&](const Argument& argument) {
             return c10::multiply_integers(argument.shape) == elements &&
                    c10::elementSize(argument.dtype) == (in_double_ ? 8 : 4);
           });
  }

  void add_inputs(Launch& launch, const Pass& pass, at::TensorList arguments,
                  at::TensorList gradients, const Tensor& randomness, uint32_t stream,
                  const Tensor& kept) const {
    for (const auto [role, index] : pass.sources) {
      if (role == math::Source::kGradient) {
        launch.add_input(gradients[index], summed_dims(index));
      } else if (role != math::Source::kNoise) {
        launch.add_derived(arguments[index], {role, index}, arguments_[index].form);
      } else if (is_key(randomness)) {
        launch.add_noise(*op().noise, randomness, stream,
                         kept.defined() ? kept.data_ptr() : nullptr);
      } else {
        launch.add_input(randomness);
      }
    }
  }

  int op_;
  at::ScalarType dtype_;
  bool in_double_;
  int64_t event_dims_;
  Shape shape_;
  c10::SmallVector<Argument, 4> arguments_;
};

}  // namespace torchreparam::ops
