// The CPU loops, as csrc/ops/ sees them.
#pragma once

#include <functional>

#include "loops/map.h"

namespace torchreparam::cpu {

// Calls body(begin, end) on ranges that cover [0, count), on several threads if each gets at least
// `grain`. csrc/ops/ defines it, so that the loops use torch's threads and know nothing of torch.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// Throws if the loop that this thread is in has to stop. csrc/ops/ defines this too. It may run a
// signal handler, which may call the loops again on this thread. See pace.h.
void check_in();

// Runs the maps, which may differ in everything. The bits don't depend on the number of threads.
void run(const Map* maps, int64_t count);

// The words behind the float32 noise of this key, in its order. `count` is a multiple of 64.
void philox_words(const math::Key& key, int64_t count, uint32_t* words);

void run(const NoiseRuns& runs);
void run(const GammaDraws& draws);

const char* instruction_set();

}  // namespace torchreparam::cpu
