// What a node saves of an argument. torchreparam/_ops/engine/saving.py has the same rule.
#pragma once

#include "ops/maps.h"

namespace torchreparam::ops {

// Whether the version counter can't be trusted to say that this very tensor was edited. It does not
// see NumPy write, and it counts a write to any other part of the storage.
inline bool is_borrowed(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t bytes = tensor.itemsize();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) != 0) bytes *= tensor.size(dim);
  }
  return !storage.resizable() || storage.nbytes() > bytes;
}

// A dimension that is expanded stays so.
inline Tensor copy_of(const Tensor& tensor) {
  Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.is_same(tensor) ? tensor.clone() : distinct.clone().expand(tensor.sizes());
}

// The tensor itself if autograd can watch over it, or if it needs a gradient. Otherwise a copy.
inline Tensor savable(const Tensor& tensor) {
  const bool copied = tensor.is_inference() || (!tensor.requires_grad() && is_borrowed(tensor));
  return copied ? copy_of(tensor) : tensor;
}

}  // namespace torchreparam::ops
