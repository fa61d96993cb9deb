// The CPU loops over rows of classes. Those that can fail return a set of Faults. No result
// depends on the number of threads or on the strides.
#pragma once

#include <algorithm>

#include "loops/rows.h"

namespace torchreparam::cpu {

uint32_t run(const RowScan& scan);
uint32_t run(const RowGradient& job);
uint32_t run(const RowCounts& job);
uint32_t run(const RowSoftmax& job);
void run(const SoftmaxGradient& job);
// A vector of rows of this many stays in the second cache.
inline constexpr int kMostComponents = 1024;
void run(const MixtureRows& job);
void run(const RowFilter& job);
void run(const MaskPacking& job);
void run(const ListPacking& job);

inline bool are_valid(const Rows& rows) { return run(RowScan{rows}) == 0; }

inline bool are_classes(const int64_t* index, int64_t count, int64_t classes) {
  return std::all_of(index, index + count, [&](uint64_t each) { return each < uint64_t(classes); });
}

// `log_prob` and `upstream` have one element for each row of the counts, and `gradient` is dense
// and in the dtype of the job's rows.
uint32_t find_log_probs(const CountScore& job, double* log_prob);
uint32_t find_gradient(const CountScore& job, const double* upstream, void* gradient);

uint32_t find_kl(const RowPairs& pairs, void* kl);
void run(const PairGradient& job);

// Whether backward reads `pairs.kept`.
bool keeps_divergences(const RowPairs& pairs);

// Whether backward reads the masses that forward found, and does not find them again.
bool keeps_masses(const Rows& rows, const Picks& picks);

}  // namespace torchreparam::cpu
