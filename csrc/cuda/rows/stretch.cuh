// A warp for each part of a long row, if the classes are neighbours and are computed in float.
//
// A lane takes 64 classes, in vectors of 16 bytes, and meets the other lanes only at the end. A row
// may start at any address, so the few classes on either side of the vectors get a lane each.
#pragma once

#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {

inline bool has_stretches(const Table& rows) {
  return !rows.is_short() && rows.first.stride == 1 && rows.first.dtype != DType::kFloat64;
}

template <DType kType>
struct Stretch {
  static constexpr int kCount = kVectorBytes / size_of(kType);
  // A lane has this many vectors in flight.
  static constexpr int kLoads = 32 / kCount;
  using Values = Pack<float, kCount>;

  int64_t first;
  int count, head, vectors, lane = threadIdx.x % kWarp;

  // The vectors are those that are aligned in this row.
  TR_DEVICE Stretch(const Row& row, int64_t part)
      : first(part * kPart), count(math::smaller(row.classes - first, int64_t{kPart})) {
    const int to_boundary = -reinterpret_cast<uintptr_t>(row.data) % kVectorBytes;
    head = math::smaller(to_boundary / size_of(kType), count);
    vectors = unsigned(count - head) / kCount;
  }

  TR_DEVICE bool has_edge() const { return lane < count - vectors * kCount; }
  TR_DEVICE int64_t edge() const { return first + (lane < head ? lane : lane + vectors * kCount); }

  // This lane's first vector in a row. Its others follow at steps of a warp.
  TR_DEVICE char* start(const Row& row) const {
    return advance(row.data, first + head + lane * kCount, kType);
  }

  // Which classes are kept of this lane's vector, `vector` past its first. There is a kept set.
  template <class Form>
  TR_DEVICE uint32_t bits(const Rule<float, Form>& rule, int vector) const {
    // A part starts at a whole word, so the rest needs only 32-bit arithmetic.
    Rule<float, Form> of_part = rule;
    of_part.kept += first / math::kWordClasses;
    return vector + lane < vectors ? of_part.bits(unsigned(head + (vector + lane) * kCount), kCount)
                                   : 0;
  }

  TR_DEVICE bool takes(int64_t index) const {
    if (index < first || index >= first + count) return false;
    const unsigned place = int(index - first) - head;
    if (place < unsigned(vectors) * kCount) return place / kCount % kWarp == unsigned(lane);
    return has_edge() && edge() == index;
  }
};

// The mass of a part, in every lane.
template <DType kType, class Form>
TR_DEVICE Mass weigh_stretch(const Row& row, Rule<float, Form> rule, int64_t part, bool with_moment,
                             Watch watch) {
  using Own = Stretch<kType>;
  constexpr float kMasked = Form::template kMasked<float>;
  const Own stretch(row, part);
  const bool has_edge = stretch.has_edge() && math::is_kept(rule.kept, stretch.edge());
  const float edge = has_edge ? read<float>(row.data, kType, stretch.edge()) : kMasked;
  const float padding =
      size_of(kType) == 4 ? kMasked : math::bit_cast<float>(narrow(kMasked, kMasked, kType));
  const char* const from = stretch.start(row);
  Tally<float, Form, kType> tally{rule.scale};
  float low = 0;
#pragma unroll 1
  for (int done = 0; done < stretch.vectors; done += Own::kLoads * kWarp) {
    // The bits come first, into one word. Beside the vectors, their loads would spill.
    uint32_t kept = 0;
    if (rule.kept) {
#pragma unroll 4
      for (int i = 0; i < Own::kLoads; ++i)
        kept |= stretch.bits(rule, done + i * kWarp) % (1 << Own::kCount) << i * Own::kCount;
    }
    typename Own::Values loaded[Own::kLoads];
#pragma unroll
    for (int i = 0; i < Own::kLoads; ++i) {
      const int vector = done + i * kWarp;
      loaded[i] = Own::Values::of(padding);
      if (vector + stretch.lane < stretch.vectors)
        start_load(loaded[i], from + vector * kVectorBytes, kType);
    }
#pragma unroll
    for (auto& values : loaded) unpack(values, kType);
    if (rule.kept) {
#pragma unroll
      for (int i = 0; i < Own::kLoads; ++i) {
        rule.fill_unless(kept >> i * Own::kCount, kMasked, loaded[i]);
      }
    }
    float high = tally.reference;
#pragma unroll
    for (const auto& values : loaded) {
#pragma unroll
      for (const float entry : values.at) {
        high = tally.highest(entry, high);
        low = std::fmin(entry, low);
      }
    }
    if (done == 0) tally.reference = high;
    tally.raise_to(high);
#pragma unroll
    for (const auto& values : loaded) {
#pragma unroll
      for (const float entry : values.at) tally.add(entry, with_moment);
    }
  }
  if (!Form::kIsLogits && std::fmin(edge, low) < 0) watch(kNegativeWeight);
  tally.raise_to(reduce_in_warp(tally.highest(edge, tally.reference), kWarp, Larger{}));
  tally.add(edge, with_moment);
  tally.sums = reduce_in_warp(tally.sums, kWarp, Plus{});
  return tally.mass();
}

// Writes a stretch of a gradient, from function(entry), which is that of the scaled logit. What it
// gives for a class that is not kept does not matter. `from` may be aligned otherwise than `to`.
template <DType kType, class Form, class Function>
TR_DEVICE void map_stretch(const Stretch<kType>& stretch, const Row& from, Rule<float, Form> rule,
                           const Row& to, Function function) {
  using Own = Stretch<kType>;
  constexpr int kLoads = 4;
  const char* const source = stretch.start(from);
  char* const target = stretch.start(to);
  // The edge is finished first. Held through the loop, it would spill on sm_80.
  if (stretch.has_edge()) {
    const float edge = read<float>(from.data, kType, stretch.edge());
    write(to.data, kType, stretch.edge(), rule.finished(function(edge), stretch.edge()));
  }
  const bool is_aligned = reinterpret_cast<uintptr_t>(source) % kVectorBytes == 0;
#pragma unroll 1
  for (int done = 0; done < stretch.vectors; done += kLoads * kWarp) {
    typename Own::Values loaded[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = done + i * kWarp;
      if (vector + stretch.lane >= stretch.vectors) break;
      if (is_aligned) {
        start_load(loaded[i], source + vector * kVectorBytes, kType);
      } else {
        start_unaligned_load(loaded[i], source + vector * kVectorBytes, kType);
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int vector = done + i * kWarp;
      if (vector + stretch.lane >= stretch.vectors) break;
      unpack(loaded[i], kType);
#pragma unroll
      for (float& entry : loaded[i].at) entry = function(entry) * rule.scale;
      if (rule.kept) rule.fill_unless(stretch.bits(rule, vector), 0, loaded[i]);
      store(target + vector * kVectorBytes, kType, loaded[i]);
    }
  }
}

}  // namespace torchreparam::cuda
