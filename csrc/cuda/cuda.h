// The CUDA loops, as csrc/ops/ sees them. They take what those of csrc/cpu/ take, with pointers to
// the device's memory, and queue their kernels on the current stream. Only the two `are_` functions
// wait for the device. No result depends on the card, or on the order in which threads run.
#pragma once

#include <climits>

#include "loops/rows.h"

namespace torchreparam::cuda {

// Neighbouring maps of one pass share a launch. No noise input has data: to make noise again is
// cheaper here than to read it back.
void run(const Map* maps, int64_t count);

void philox_words(const math::Key& key, int64_t count, uint32_t* words);
void run(const NoiseRuns& runs);
void run(const GammaDraws& draws);

// Only one library has the loops of csrc/cuda/rows/, so each of them has to be weak. These return
// runtime::faults().
[[gnu::weak]] uint32_t run(const RowScan& scan);
[[gnu::weak]] uint32_t run(const RowGradient& job);
[[gnu::weak]] uint32_t run(const RowCounts& job);
[[gnu::weak]] uint32_t find_log_probs(const CountScore& job, double* log_prob);
[[gnu::weak]] uint32_t find_gradient(const CountScore& job, const double* upstream, void* gradient);
[[gnu::weak]] uint32_t find_kl(const RowPairs& pairs, void* kl);
[[gnu::weak]] void run(const PairGradient& job);
[[gnu::weak]] uint32_t run(const RowSoftmax& job);
[[gnu::weak]] void run(const SoftmaxGradient& job);
// A thread takes a whole row, so longer ones are left to torch.
inline constexpr int kMostComponents = 64;
[[gnu::weak]] void run(const MixtureRows& job);
[[gnu::weak]] void run(const RowFilter& job);
[[gnu::weak]] void run(const MaskPacking& job);
[[gnu::weak]] void run(const ListPacking& job);

// Whether a scan of these rows would find no fault.
[[gnu::weak]] bool are_valid(const Rows& rows);
[[gnu::weak]] bool are_classes(const int64_t* index, int64_t count, int64_t classes);

// For the checks: a small grid strides over small inputs, as a large one does over large.
inline int block_limit = INT_MAX;

inline bool keeps_divergences(const RowPairs&) { return true; }
inline bool keeps_masses(const Rows&, const Picks& picks) { return !picks.distinct; }

inline const char* instruction_set() { return "cuda"; }

}  // namespace torchreparam::cuda
