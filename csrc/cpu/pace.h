// How a long loop lets itself be stopped. Expanded tensors cost no memory, so nothing else bounds
// the time of a call.
#pragma once

#include "cpu/cpu.h"
#include "cpu/tile.h"

namespace torchreparam::cpu {

// A step takes from about 50 ns to 50 us, so checking in is too rare to cost anything, and comes at
// least every 50 ms.
inline constexpr uint32_t kStepsPerCheckIn = 1024;

// Counts steps of about a tile's work, and may throw. The count is the thread's and not a loop's,
// so that many short loops add up.
TR_INLINE void pace(uint32_t count = 1) {
  static thread_local uint32_t steps = 0;
  if (__builtin_expect((steps += count) < kStepsPerCheckIn, true)) return;
  steps = 0;
  check_in();
}

// The same, for a loop over items of `size` elements each. An item counts only if it completes a
// tile's worth, since reaching a thread's variable would show in the time of a short row.
TR_INLINE void pace_at(uint64_t item, uint64_t size = 1) {
  if ((item + 1) * size % kTile < size) pace();
}

}  // namespace torchreparam::cpu
