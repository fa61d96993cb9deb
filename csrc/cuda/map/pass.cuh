// What the two kernels of a map share: noise for a tile, and a pass over packs.
#pragma once

#include <iterator>
#include <utility>

#include "cuda/pack.cuh"
#include "math/formulas.h"
#include "math/random/noise.h"

namespace torchreparam::cuda {

template <class Pass>
inline constexpr int kInputs = std::size(Pass::kSources);

using math::kRole;

template <class Pass, int kInput>
inline constexpr bool kMayBeNoise = kRole<Pass, kInput> == math::Source::kNoise;

template <class Pass, int kInput>
inline constexpr math::Noise kNoise = math::Noise(math::kIndex<Pass, kInput>);

template <class Pass, int kInput>
inline constexpr bool kIsPositive = Pass::kSources[kInput].is_positive();

template <class Pass, int... kInput>
constexpr int count_outputs(std::integer_sequence<int, kInput...>) {
  return decltype(Pass::apply(math::Options{}, (0.0f + kInput)...))::kSize;
}

template <class Pass>
using InputIndices = std::make_integer_sequence<int, kInputs<Pass>>;

template <class Pass>
inline constexpr int kOutputs = count_outputs<Pass>(InputIndices<Pass>{});

// This thread's pack of the `count` draws from `first` on, which all the threads of the block make
// together in `shared`. A counter's draws lie 16 apart, and a pack's side by side.
template <math::Noise kKind, class T, int kCount>
TR_DEVICE Pack<T, kCount> tile_noise(const math::Key& key, int64_t first, int count, T* shared) {
  constexpr int kBlock = math::kBlockElements<T>, kCounters = math::kBlockCounters;
  const int skipped = uint64_t(first) % kBlock;
  const int counters = (skipped + count + kBlock - 1) / kBlock * kCounters;
  const uint64_t first_counter = uint64_t(first) / kBlock * kCounters;
  __syncthreads();  // the last tile's noise has been read
#pragma unroll 1
  for (int counter = threadIdx.x; counter < counters; counter += kThreads) {
    const auto draws =
        math::draws_of<kKind, T>(math::random_words<T>(key, first_counter + counter));
#pragma unroll
    for (int j = 0; j < math::kDraws<T>; ++j) {
      const int place =
          counter / kCounters * kBlock + j * kCounters + counter % kCounters - skipped;
      if (place >= 0 && place < count) shared[place] = draws.draw[j];
    }
  }
  __syncthreads();  // this tile's noise has been written
  return reinterpret_cast<const Pack<T, kCount>*>(shared)[threadIdx.x];
}

// A form's numbers, in the type that they are used in.
template <class T>
struct FormIn {
  math::Form::Kind kind;
  T factor, low, high;

  static FormIn of(const math::Form& form) {
    return {form.kind, T(form.factor), T(form.low), T(form.high)};
  }
};

namespace {

// Called, not inlined, so that each pass's kernel stays short.
template <math::Derive kHow, class T, int kCount>
TR_NOINLINE Pack<T, kCount> by_form(FormIn<T> form, Pack<T, kCount> pack) {
  if (form.kind == math::Form::kExp) {
#pragma unroll
    for (T& each : pack.at) each = math::derive_exp(kHow, each, form.factor, form.low, form.high);
  } else {
#pragma unroll
    for (T& each : pack.at) each = math::derive_softplus(kHow, each, form.low);
  }
  return pack;
}

}  // namespace

template <math::Source::Role kRole>
inline constexpr math::Derive kByForm = derivation(kRole, math::Form::kExp);

// `form()` gives the input's form, if that is needed.
template <class Pass, int kInput, class T, int kCount, class Form>
TR_DEVICE void derive(math::Derive how, Form form, Pack<T, kCount>& pack) {
  if constexpr (kIsPositive<Pass, kInput>) {
    constexpr math::Derive kSimple = math::kDerivation<kRole<Pass, kInput>>,
                           kOther = kByForm<kRole<Pass, kInput>>;
    if constexpr (math::is_simple(kSimple)) {
      if (how == kSimple) {
#pragma unroll
        for (T& each : pack.at) each = math::derive(kSimple, each);
      }
    }
    if constexpr (math::is_by_form(kOther)) {
      if (how == kOther) pack = by_form<kOther>(form(), pack);
    }
  }
}

template <class Pass, class T, int kCount, int... kInput>
TR_DEVICE void apply(math::Options options, const Pack<T, kCount> (&inputs)[kInputs<Pass>],
                     Pack<T, kCount> (&outputs)[kOutputs<Pass>],
                     std::integer_sequence<int, kInput...>) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const auto results = Pass::apply(options, inputs[kInput].at[j]...);
#pragma unroll
    for (int i = 0; i < kOutputs<Pass>; ++i) outputs[i].at[j] = results.value[i];
  }
}

}  // namespace torchreparam::cuda
