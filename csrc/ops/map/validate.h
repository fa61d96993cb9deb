// Validation of arguments: one pass over each, with no mask.
#pragma once

#include "ops/maps.h"

namespace torchreparam::ops {

// Whether each tensor lies in its math::Domain.
inline bool all_inside(const std::vector<Tensor>& tensors, const std::vector<int>& domains) {
  using math::Domain, math::kPassId, math::Outside;
  constexpr int kPasses[] = {
      kPassId<Outside<Domain::kReal>>,        kPassId<Outside<Domain::kNonNegative>>,
      kPassId<Outside<Domain::kPositive>>,    kPassId<Outside<Domain::kLogOfPositive>>,
      kPassId<Outside<Domain::kProbability>>, kPassId<Outside<Domain::kBoolean>>};
  TORCH_CHECK_VALUE(tensors.size() == domains.size(), "give one domain for each tensor");
  const OnDevice on_device(tensors);
  Launch launch;
  c10::SmallVector<double, 2> totals(tensors.size());
  c10::SmallVector<Tensor, 2> counts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK_VALUE(size_t(domains[i]) < std::size(kPasses), "unknown domain ", domains[i]);
    check_ordinary(tensors[i], true);
    Space space(tensors[i].sizes());
    space.follow(tensors[i]);
    launch.add_map(kPasses[domains[i]], space, tensors[i].scalar_type() == at::kDouble);
    launch.add_input(tensors[i]);
    kOnHost ? launch.add_total(totals[i])
            : launch.add_output(counts.emplace_back(ops::empty({}, at::kDouble)));
  }
  launch.run();
  return std::all_of(totals.begin(), totals.end(), [](double total) { return total == 0; }) &&
         std::all_of(counts.begin(), counts.end(),
                     [](const Tensor& count) { return count.item<double>() == 0; });
}

}  // namespace torchreparam::ops
