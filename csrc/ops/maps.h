// From tensors to the plain structs that the loops take.
#pragma once

#include <c10/util/safe_numerics.h>

#include <numeric>

#include "math/formulas.h"
#include "ops/arena.h"
#include "ops/served.h"
#include "ops/watch.h"

namespace torchreparam::ops {

using Shape = c10::SmallVector<int64_t, 6>;

// Only an input of a map may be a scalar on the host.
inline void check_ordinary(const Tensor& tensor, bool is_map_input = false) {
  TORCH_CHECK_TYPE(tensor.defined() && is_ordinary(tensor), "the kernels take dense ",
                   c10::DeviceTypeName(kDeviceType), " tensors of at most ", kMaxDims,
                   " dimensions");
  TORCH_CHECK(
      kOnHost || tensor.device() == current_device() || (is_map_input && is_host_scalar(tensor)),
      "expected all tensors on ", current_device(), ", but one is on ", tensor.device());
  if (tensor.numel() == 0) return;
  const size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  TORCH_CHECK(tensor.storage().data() != nullptr && tensor.storage().nbytes() >= needed,
              "a tensor of shape ", tensor.sizes(), " has had some or all of its memory freed");
}

inline void check_key(const Tensor& key) {
  check_ordinary(key);
  TORCH_CHECK_VALUE(key.scalar_type() == at::kLong && key.numel() == 4,
                    "key must hold four int64 words, but got ", key.scalar_type(), key.sizes());
}

inline bool broadcasts_to(IntArrayRef from, IntArrayRef to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; });
}

// The shape of a map, and the order in which its dimensions lie in memory.
class Space {
 public:
  explicit Space(IntArrayRef shape) : shape_(shape), order_(shape.size()) {
    TORCH_CHECK_VALUE(shape.size() <= kMaxDims, "shape ", shape, " has too many dimensions");
    TORCH_CHECK(std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= 0; }),
                "shape ", shape, " has a negative dimension");
    uint64_t product = 0;
    TORCH_CHECK(!c10::safe_multiplies_u64(shape, &product) && product < uint64_t{1} << 59, "shape ",
                shape, " has too many elements to allocate");
    elements_ = product;
    std::iota(order_.rbegin(), order_.rend(), 0);
  }

  // Takes the order of the first tensor that fills the shape, so that `channels_last` is kept.
  void follow(at::TensorList tensors) {
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined() || tensor.sizes() != shape()) continue;
      if (tensor.is_contiguous()) return;
      const IntArrayRef strides = tensor.strides();
      if (std::count(strides.begin(), strides.end(), 0) > 0) continue;
      std::stable_sort(order_.begin(), order_.end(),
                       [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
      return;
    }
  }

  IntArrayRef shape() const { return shape_; }
  IntArrayRef order() const { return order_; }
  int64_t elements() const { return elements_; }
  bool is_row_major() const { return std::is_sorted(order_.rbegin(), order_.rend()); }

  // A tensor in this order, whose dimensions stand for the shape's from `first_dim` on.
  Tensor empty(IntArrayRef sizes, at::ScalarType dtype, int64_t first_dim, Arena& arena) const {
    Shape strides(sizes.size());
    int64_t stride = 1;
    for (const int64_t dim : order_) {
      const int64_t own = dim - first_dim;
      if (own < 0 || own >= int64_t(sizes.size())) continue;
      strides[own] = stride;
      stride *= std::max<int64_t>(sizes[own], 1);
    }
    return arena.empty_strided(sizes, strides, dtype);
  }

  Tensor empty(at::ScalarType dtype) const {
    Arena none;
    return empty(shape_, dtype, 0, none);
  }

 private:
  Shape shape_;
  Shape order_;  // from the innermost
  int64_t elements_;
};

// Maps that run as one call, and the tensors that they point into.
class Launch {
 public:
  Arena arena;  // for the outputs

  // The operands that follow belong to this map: first its inputs, then its outputs.
  void add_map(int pass, const Space& space, bool in_double, math::Options options = {}) {
    space_ = &space;
    Map& map = maps_.emplace_back();
    map.pass = pass;
    map.options = options;
    map.in_double = in_double;
    map.dims = space.shape().size();
    for (int dim = 0; dim < map.dims; ++dim) map.sizes[dim] = space.shape()[space.order()[dim]];
  }

  // An undefined tensor reads as zeros. `missing_dims` counts the innermost dimensions of the
  // shape that the tensor lacks.
  void add_input(const Tensor& tensor, int64_t missing_dims = 0) {
    const bool negated = tensor.defined() && tensor.is_neg();
    next_operand(negated ? tensor.resolve_neg() : tensor, missing_dims);
    ++maps_.back().input_count;
  }

  // What a formula takes as this source, from an argument of this form.
  void add_derived(const Tensor& tensor, math::Source source, const math::Form& form) {
    Map& map = maps_.back();
    if (derivation(source.role, form.kind) == math::Derive::kUnread) {
      ++map.input_count;
    } else {
      add_input(tensor);
    }
    map.derive(map.operands[map.input_count - 1], source, form);
  }

  // Noise from the key, which is left in `kept` unless that is null. The space is row-major.
  void add_noise(math::Noise kind, const Tensor& key, uint32_t stream, void* kept) {
    check_key(key);
    Operand& operand = next_operand({}, 0);
    Map& map = maps_.back();
    operand.is_noise = true;
    operand.data = kept;
    for (int dim = 0; dim < map.dims; ++dim) {
      operand.strides[dim] = dim == 0 ? 1 : operand.strides[dim - 1] * map.sizes[dim - 1];
    }
    map.key = alive_.emplace_back(key.contiguous()).const_data_ptr<int64_t>();
    map.stream = stream;
    map.noise = kind;
    ++map.input_count;
  }

  // An undefined tensor is dropped, and one smaller than the shape gets sums.
  void add_output(const Tensor& tensor, int64_t missing_dims = 0) {
    next_operand(tensor, missing_dims);
    ++maps_.back().output_count;
    if (space_->elements() == 0 && tensor.defined()) tensor.zero_();  // each is a sum of nothing
  }

  // On the host, the sum of all the elements, with no tensor to hold it.
  void add_total(double& total) {
    Map& map = maps_.back();
    map.operands[map.operand_count()] = {&(total = 0), DType::kFloat64};
    ++map.output_count;
  }

  void run() {
    const auto is_empty = [](const Map& map) { return map.elements() == 0; };
    maps_.erase(std::remove_if(maps_.begin(), maps_.end(), is_empty), maps_.end());
    for (Map& map : maps_) map.coalesce();
    watch_.run([&] { loops::run(maps_.data(), maps_.size()); }, [&] { return describe(); });
    maps_.clear();
    alive_.clear();
  }

  // Runs the maps so far if there are many. On a CPU, thousands of them would leave the cache
  // before they ran; on a GPU, fewer launches matter more.
  void run_if_many() {
    if (kOnHost && maps_.size() >= 32) run();
  }

 private:
  std::string describe() const {
    int64_t most = 0;
    for (const Map& map : maps_) most = std::max(most, map.elements());
    return c10::str(most, " elements");
  }

  Operand& next_operand(const Tensor& tensor, int64_t missing_dims) {
    Map& map = maps_.back();
    Operand& operand = map.operands[map.operand_count()];
    if (!tensor.defined()) return operand;
    check_ordinary(tensor, true);
    const auto dtype = kernel_dtype(tensor.scalar_type());
    TORCH_CHECK_TYPE(dtype, "the kernels take floating-point tensors, not ", tensor.scalar_type());
    if (is_host_scalar(tensor)) {
      operand.constant = tensor.item<double>();
      return operand;
    }
    const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    const IntArrayRef shape = space_->shape().slice(0, map.dims - missing_dims);
    TORCH_CHECK(broadcasts_to(sizes, shape), "a tensor of shape ", sizes,
                " does not broadcast to shape ", shape);
    for (int dim = 0; dim < map.dims; ++dim) {
      const int64_t own = space_->order()[dim] - int64_t(shape.size() - sizes.size());
      const bool present = own >= 0 && own < int64_t(sizes.size()) && sizes[own] != 1;
      operand.strides[dim] = present ? strides[own] : 0;
    }
    operand.dtype = *dtype;
    operand.data = const_cast<void*>(alive_.emplace_back(tensor).const_data_ptr());
    return operand;
  }

  Watch watch_;  // one for all the runs, so that many short ones can be stopped too
  const Space* space_ = nullptr;
  c10::SmallVector<Map, 2> maps_;  // zeroed as they are added
  c10::SmallVector<Tensor, kMaxInputs + kMaxOutputs> alive_;
};

}  // namespace torchreparam::ops
