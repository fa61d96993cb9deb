// Kept sets, from masks and from lists of classes.
#include "cpu/rows/row.h"

namespace torchreparam::cpu {
namespace {

using math::kWordClasses;

uint32_t word_of(const uint8_t* bools, int count, int64_t stride) {
  uint32_t word = 0;
  int i = 0;
  for (; stride == 1 && i + 4 <= count; i += 4) {
    word |= math::bits_of_bools(load<uint32_t>(bools + i)) << i;
  }
  for (; i < count; ++i) word |= uint32_t(bools[i * stride] & 1) << i;
  return word;
}

}  // namespace

void run(const MaskPacking& job) {
  const int64_t classes = job.mask.classes(), stride = job.mask.strides[0];
  const int64_t words = math::words_for(classes);
  share(job.mask.count, divide_up(4 * kRowGrain, classes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* bools = static_cast<const uint8_t*>(job.mask.data) + job.mask.offset(row);
      for (int64_t word = 0, first = 0; word < words; ++word, first += kWordClasses) {
        pace_at(row * words + word, kWordClasses);
        const int count = std::min<int64_t>(kWordClasses, classes - first);
        job.kept[row * words + word] = word_of(bools + first * stride, count, stride);
      }
    }
  });
}

void run(const ListPacking& job) {
  const int64_t words = math::words_for(job.classes);
  share(job.rows, divide_up(kRowGrain, words + job.length), [&](int64_t begin, int64_t end) {
    std::fill(job.kept + begin * words, job.kept + end * words, 0);
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = row * job.length; i < (row + 1) * job.length; ++i) {
        const uint64_t index = job.index[i];
        if (index >= uint64_t(job.classes)) continue;
        job.kept[row * words + index / kWordClasses] |= 1u << index % kWordClasses;
      }
    }
  });
}

}  // namespace torchreparam::cpu
