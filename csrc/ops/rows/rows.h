// From tensors to the plain structs that the row loops take, and from their faults to errors.
#pragma once

#include <variant>

#include "ops/noise.h"

namespace torchreparam::ops {

inline Tensor dense(const Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined()) return tensor;
  check_ordinary(tensor);
  const Tensor typed = tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
  return (typed.is_neg() ? typed.resolve_neg() : typed).contiguous();
}

template <class T = void>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(const_cast<void*>(tensor.const_data_ptr())) : nullptr;
}

inline IntArrayRef batch_of(const Tensor& rows) { return rows.sizes().slice(0, rows.dim() - 1); }

// All but the dtype and what goes with it.
inline Rows layout_of(const Tensor& tensor) {
  Rows rows{const_cast<void*>(tensor.const_data_ptr())};
  rows.dims = tensor.dim();
  std::copy(tensor.sizes().rbegin(), tensor.sizes().rend(), rows.sizes);
  std::copy(tensor.strides().rbegin(), tensor.strides().rend(), rows.strides);
  rows.count = tensor.numel() / rows.classes();
  return rows;
}

// A number, or a tensor of shape (*batch, 1) whose batch shape may be broadcast.
using Numbers = std::variant<Tensor, double>;

// The scale of the logits, and the words of their kept set. None stands for neither.
using Options = std::optional<std::tuple<Numbers, std::optional<Tensor>>>;

// Lays tensors over the rows of a batch, and owns what it had to copy for that.
class OverRows {
 public:
  PerRow numbers(const char* name, const Numbers& given, IntArrayRef batch) {
    if (const double* value = std::get_if<double>(&given)) return {*value};
    const Tensor& laid = lay(name, std::get<Tensor>(given), at::kDouble, batch, 1);
    return {0, data_or_null<double>(laid), laid.numel() > 1};
  }

  RowOptions options(const Options& given, bool is_logits, IntArrayRef batch, int64_t classes) {
    if (!given) return {};
    TORCH_CHECK_VALUE(is_logits, "only logits take options");
    RowOptions options{numbers("scale", std::get<0>(*given), batch)};
    if (const std::optional<Tensor>& kept = std::get<1>(*given)) {
      const int64_t words = math::words_for(classes);
      const Tensor& laid = lay("kept", *kept, at::kInt, batch, words);
      options.kept = data_or_null<uint32_t>(laid);
      options.kept_step = laid.numel() > words ? words : 0;
    }
    return options;
  }

 private:
  // Dense, with one row for all or with a row for each.
  const Tensor& lay(const char* name, const Tensor& given, at::ScalarType dtype, IntArrayRef batch,
                    int64_t width) {
    check_ordinary(given);
    TORCH_CHECK_TYPE(given.scalar_type() == dtype, name, " must be ", dtype, ", not ",
                     given.scalar_type());
    Shape shape(batch);
    shape.push_back(width);
    TORCH_CHECK_VALUE(
        given.dim() > 0 && given.size(-1) == width && broadcasts_to(given.sizes(), shape), name,
        " of shape ", given.sizes(), " does not broadcast to ", IntArrayRef(shape));
    const bool fits = given.numel() == width || given.sizes() == IntArrayRef(shape);
    return owned_.emplace_back(dense(fits ? given : given.expand(shape), dtype));
  }

  c10::SmallVector<Tensor, 4> owned_;
};

// A parameter whose last dimension is the classes.
class RowTensor {
 public:
  RowTensor(const Tensor& parameter, bool is_logits, const Options& options = {})
      : name_(is_logits ? "logits" : "probs") {
    check_ordinary(parameter);
    const auto dtype = kernel_dtype(parameter.scalar_type());
    TORCH_CHECK_TYPE(dtype, name_, " must be floating-point, not ", parameter.scalar_type());
    TORCH_CHECK_VALUE(parameter.dim() > 0 && parameter.size(-1) > 0, name_,
                      " must have at least one class, but has shape ", parameter.sizes());
    tensor_ = parameter.is_neg() ? parameter.resolve_neg() : parameter;
    rows_ = layout_of(tensor_);
    rows_.dtype = *dtype;
    rows_.is_logits = is_logits;
    rows_.options = over_rows_.options(options, is_logits, batch(), rows_.classes());
    rows_.floor = math::Options{.dtype = *dtype}.rarest<double>();
  }

  const Rows& rows() const { return rows_; }
  IntArrayRef batch() const { return batch_of(tensor_); }
  at::ScalarType working() const {
    return rows_.dtype == DType::kFloat64 ? at::kDouble : at::kFloat;
  }

  // Picks of shape (..., *batch), or of shape (*batch, draws).
  Picks picks(IntArrayRef shape, bool draws_last, bool distinct) const {
    const size_t dims = batch().size();
    const bool fits = draws_last
                          ? shape.size() == dims + 1 && shape.slice(0, dims) == batch()
                          : shape.size() >= dims && shape.slice(shape.size() - dims) == batch();
    TORCH_CHECK_VALUE(fits, "shape ", shape, " does not fit the batch shape ", batch());
    const int64_t draws = rows_.count == 0 ? 0 : Space(shape).elements() / rows_.count;
    return draws_last ? Picks{nullptr, draws, 1, draws, distinct && draws > 1}
                      : Picks{nullptr, draws, rows_.count, 1, false};
  }

  // Returns loop(), which runs over these rows.
  template <class Loop>
  auto run(const Loop& loop) const {
    return Watch().run(loop, [&] { return c10::str(name_, " of shape ", tensor_.sizes()); });
  }

  // A row with no mass has NaN for its log-probs, so it is an error only for a draw.
  void raise(uint32_t faults, bool draws) const {
    TORCH_CHECK_VALUE(!(faults & kBadTotal), "total_count must be from 0 to 2**53");
    TORCH_CHECK(!(faults & kNegativeWeight), "probs must not hold a negative weight");
    TORCH_CHECK(!(faults & kNoSuchClass), "value must hold class indices from 0 to ",
                rows_.classes() - 1);
    TORCH_CHECK(!draws || !(faults & kNoMass), "can't draw from a row of ", name_,
                " that has no mass", rows_.options.kept ? " within mask and among" : "",
                ", or that holds NaN or +inf");
    TORCH_CHECK(!(faults & kTooFewClasses),
                "can't draw without replacement: num_samples is more "
                "than the classes that are not masked in a row of ",
                name_);
  }

 private:
  const char* name_;
  Tensor tensor_;
  OverRows over_rows_;
  Rows rows_;
};

// Whether each row has mass, and holds no NaN, +inf or negative weight.
inline bool rows_are_valid(const Tensor& parameter, bool is_logits) {
  const OnDevice on_device(parameter);
  const RowTensor input(parameter, is_logits);
  return input.rows().count == 0 || input.run([&] { return loops::are_valid(input.rows()); });
}

// Whether each element is the index of a class.
inline bool classes_are_valid(const Tensor& value, int64_t classes) {
  const OnDevice on_device(value);
  check_ordinary(value);
  TORCH_CHECK_TYPE(value.scalar_type() == at::kLong, "value must be int64");
  TORCH_CHECK_VALUE(classes > 0, "classes must be at least 1, not ", classes);
  const Tensor index = dense(value, at::kLong);
  return index.numel() == 0 ||
         loops::are_classes(index.const_data_ptr<int64_t>(), index.numel(), classes);
}

}  // namespace torchreparam::ops
