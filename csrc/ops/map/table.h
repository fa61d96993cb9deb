// The ops of csrc/math/ as a table that can be read at run time.
#pragma once

#include <bitset>

#include "ops/maps.h"

namespace torchreparam::ops {

struct Pass {
  int id;
  c10::ArrayRef<math::Source> sources;
};

struct Op {
  math::Signature signature;
  Pass forward, backward;
  std::string name = c10::str(signature.family, "_", signature.method);
  std::optional<math::Noise> noise;
  std::bitset<kMaxOutputs> positives, chances;  // the arguments that may have a form

  Op(math::Signature signature, Pass forward, Pass backward)
      : signature(signature), forward(forward), backward(backward) {
    for (const math::Source source : backward.sources) {
      if (source.role == math::Source::kNoise) noise = math::Noise(source.index);
      if (source.is_positive()) positives.set(source.index);
      if (source.role == math::Source::kChance) chances.set(source.index);
    }
    TORCH_INTERNAL_ASSERT(positives.count() <= math::kMaxForms, name, " has too many forms");
  }
};

template <class Formula>
Pass pass_of() {
  return {math::kPassId<Formula>, Formula::kSources};
}

template <class... Formula>
std::vector<Op> table_of(math::List<Formula...>) {
  return {Op(Formula::kSignature, pass_of<math::ForwardPass<typename Formula::Forward>>(),
             pass_of<math::BackwardPass<typename Formula::Backward>>())...};
}

// Never released, since another thread may be in an op while the process ends.
inline const std::vector<Op>& kOps = *new auto(table_of(math::Ops{}));

inline int op_named(std::string_view name) {
  const auto op =
      std::find_if(kOps.begin(), kOps.end(), [&](const Op& each) { return each.name == name; });
  TORCH_CHECK_VALUE(op != kOps.end(), "there is no op named ", name);
  return op - kOps.begin();
}

// As Python has them: for each argument, nothing or a form's fields. The last may be left out.
using Forms = std::vector<std::optional<std::tuple<int, double, double, double>>>;

inline math::Form form_of(const Op& op, const Forms& forms, size_t argument) {
  if (argument >= forms.size() || !forms[argument]) return {};
  const auto [kind, factor, low, high] = *forms[argument];
  TORCH_CHECK_VALUE(op.positives[argument] || op.chances[argument], "argument ", argument, " of ",
                    op.name, " takes no form");
  const bool is_its_kind = op.chances[argument]
                               ? kind == math::Form::kLogit
                               : kind > math::Form::kPlain && kind <= math::Form::kSoftplus;
  TORCH_CHECK_VALUE(is_its_kind && factor == factor && low <= high, "argument ", argument, " of ",
                    op.name, " has an invalid form");
  return {math::Form::Kind(kind), factor, low, high};
}

}  // namespace torchreparam::ops
