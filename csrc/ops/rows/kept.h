// Kept sets: int32 words of shape (*batch, ceil(classes / 32)), with a bit for each class.
#pragma once

#include "ops/rows/rows.h"

namespace torchreparam::ops {

inline Tensor empty_words(IntArrayRef batch, int64_t classes) {
  Shape shape(batch);
  shape.push_back(math::words_for(classes));
  return Space(shape).empty(at::kInt);
}

inline Tensor pack_mask(const Tensor& mask) {
  const OnDevice on_device(mask);
  check_ordinary(mask);
  TORCH_CHECK_TYPE(mask.scalar_type() == at::kBool, "mask must be bool, not ", mask.scalar_type());
  TORCH_CHECK_VALUE(mask.dim() > 0 && mask.size(-1) > 0, "mask must have at least one class");
  const Tensor kept = empty_words(batch_of(mask), mask.size(-1));
  const MaskPacking job{layout_of(mask), data_or_null<uint32_t>(kept)};
  if (kept.numel() == 0) return kept;
  Watch().run([&] { loops::run(job); }, [&] { return c10::str("mask of shape ", mask.sizes()); });
  return kept;
}

// An index that is out of range is padding.
inline Tensor pack_classes(const Tensor& among, int64_t classes) {
  const OnDevice on_device(among);
  check_ordinary(among);
  TORCH_CHECK_TYPE(among.scalar_type() == at::kLong, "among must be int64");
  TORCH_CHECK_VALUE(among.dim() > 0 && classes > 0 && classes < int64_t{1} << 62,
                    "among must have a dimension, and there must be at least one class");
  const Tensor index = dense(among, at::kLong), kept = empty_words(batch_of(among), classes);
  const ListPacking job{data_or_null<int64_t>(index), kept.numel() / kept.size(-1), among.size(-1),
                        classes, data_or_null<uint32_t>(kept)};
  if (kept.numel() == 0) return kept;
  Watch().run([&] { loops::run(job); }, [&] { return c10::str("among of shape ", among.sizes()); });
  return kept;
}

inline Tensor filter_classes(const Tensor& logits, const Options& options, const Numbers& top_k,
                             const Numbers& top_p, const Numbers& min_p) {
  const OnDevice on_device(logits);
  const at::NoGradGuard no_grad;
  const RowTensor input(logits, true, options);
  const Tensor kept = empty_words(input.batch(), input.rows().classes());
  OverRows over_rows;
  const RowFilter job{input.rows(), over_rows.numbers("top_k", top_k, input.batch()),
                      over_rows.numbers("top_p", top_p, input.batch()),
                      over_rows.numbers("min_p", min_p, input.batch()),
                      data_or_null<uint32_t>(kept)};
  if (kept.numel() > 0) input.run([&] { loops::run(job); });
  return kept;
}

}  // namespace torchreparam::ops
