// Kept sets, from masks and from lists of classes.
#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {

using math::kWordClasses;

// A thread for each word.
void run(const MaskPacking& job) {
  const Table mask = Table::of(job.mask);
  const Divider words = Divider::by(math::words_for(mask.classes()));
  uint32_t* const kept = job.kept;
  for_each(mask.count * words.size, [=] __device__(int64_t item) {
    using Fours = Pack<uint32_t, kWordClasses / 4>;
    int64_t row = item;
    const int64_t first = words.split(row) * kWordClasses, stride = mask.first.stride;
    const int count = math::smaller(mask.classes() - first, int64_t{kWordClasses});
    const auto* bools =
        static_cast<const uint8_t*>(mask.first.data) + mask.offset(row) + first * stride;
    uint32_t word = 0;
    if (stride == 1 && count == kWordClasses &&
        reinterpret_cast<uintptr_t>(bools) % alignof(Fours) == 0) {
      const Fours fours = *reinterpret_cast<const Fours*>(bools);
#pragma unroll
      for (int i = 0; i < kWordClasses / 4; ++i) word |= math::bits_of_bools(fours.at[i]) << 4 * i;
    } else if (stride == 1 && first > 0 && first + kWordClasses + 4 <= mask.classes()) {
      // From the aligned words around these bools, which are all within the row.
      const int skipped = reinterpret_cast<uintptr_t>(bools) % 4;
      const auto* fours = reinterpret_cast<const uint32_t*>(bools - skipped);
#pragma unroll
      for (int i = 0; i < kWordClasses / 4; ++i) word |= math::bits_of_bools(fours[i]) << 4 * i;
      const uint64_t last = math::bits_of_bools(fours[kWordClasses / 4]);
      word = (last << kWordClasses | word) >> skipped;
    } else {
#pragma unroll 8
      for (int i = 0; i < count; ++i) word |= uint32_t(bools[i * stride] & 1) << i;
    }
    kept[item] = word;
  });
}

// The order in which the bits are set does not show in the result.
void run(const ListPacking& given) {
  const ListPacking job = given;
  const int64_t words = math::words_for(job.classes);
  for_each(job.rows * words, [=] __device__(int64_t i) { job.kept[i] = 0; });
  for_each(job.rows * job.length, [=] __device__(int64_t i) {
    const uint64_t index = job.index[i];
    if (index >= uint64_t(job.classes)) return;
    atomicOr(job.kept + i / job.length * words + index / kWordClasses, 1u << index % kWordClasses);
  });
}

}  // namespace torchreparam::cuda
