// The CPU loops over rows of classes. Those that can fail return a set of Faults. No result
// depends on the number of threads or on the strides.
#pragma once

#include "loops/rows.h"

namespace torchreparam::cpu {

uint32_t run(const RowScan& scan);
uint32_t run(const RowGradient& job);
uint32_t run(const RowCounts& job);

// Whether backward reads the masses that forward found, and does not find them again.
bool keeps_masses(const Rows& rows, const Picks& picks);

}  // namespace torchreparam::cpu
