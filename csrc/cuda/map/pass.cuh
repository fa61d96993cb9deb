// What the two kernels of a map share: a pass over packs, and the forms of its inputs.
#pragma once

#include <iterator>
#include <utility>

#include "cuda/map/noise.cuh"
#include "math/formulas.h"

namespace torchreparam::cuda {

template <class Pass>
inline constexpr int kInputs = std::size(Pass::kSources);

using math::kRole;

template <class Pass, int kInput>
inline constexpr bool kMayBeNoise = kRole<Pass, kInput> == math::Source::kNoise;

template <class Pass, int kInput>
inline constexpr bool kIsGradient = kRole<Pass, kInput> == math::Source::kGradient;

template <class Pass, int kInput>
inline constexpr math::Noise kNoise = math::Noise(math::kIndex<Pass, kInput>);

template <class Pass, int kInput>
inline constexpr bool kIsPositive = Pass::kSources[kInput].is_positive();

template <class Pass>
inline constexpr bool kIsShort = false;

template <class Formula, class Inputs>
inline constexpr bool kIsShort<math::BackwardPass<Formula, Inputs>> =
    std::is_base_of_v<math::MasksItself, Formula>;

template <class Pass, int... kInput>
constexpr int count_outputs(std::integer_sequence<int, kInput...>) {
  return decltype(Pass::apply(math::Options{}, (0.0f + kInput)...))::kSize;
}

template <class Pass>
using InputIndices = std::make_integer_sequence<int, kInputs<Pass>>;

template <class Pass>
inline constexpr int kOutputs = count_outputs<Pass>(InputIndices<Pass>{});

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

// These two are called, not inlined, and on two elements at a time. Each kernel has its own copy of
// what it calls, and these would otherwise be most of its code, and of the time to build it.
template <math::Derive kHow, class T>
TR_NOINLINE Pack<T, 2> by_form(Pack<T, 2> pair, FormIn<T> form) {
  if (form.kind == math::Form::kExp) {
#pragma unroll
    for (T& each : pair.at) each = math::derive_exp(kHow, each, form.factor, form.low, form.high);
  } else {
#pragma unroll
    for (T& each : pair.at) each = math::derive_softplus(kHow, each, form.low);
  }
  return pair;
}

template <class T>
TR_NOINLINE Pack<T, 2> any_logs(Pack<T, 2> pair) {
  return {{math::log(pair.at[0]), math::log(pair.at[1])}};
}

// For the same reason, and since a pack's worth of it would not fit the registers.
template <class Pass, class... T>
TR_NOINLINE auto lengthy(math::Options options, T... inputs) {
  return Pass::apply(options, inputs...);
}

template <class Pass, class... T>
TR_DEVICE auto results_of(math::Options options, T... inputs) {
  if constexpr (math::kIsLengthy<Pass>) {
    return lengthy<Pass>(options, inputs...);
  } else {
    return Pass::apply(options, inputs...);
  }
}

template <class T, int kCount, class Function>
TR_DEVICE void each_pair(Pack<T, kCount>& pack, Function function) {
#pragma unroll
  for (int j = 0; j < kCount; j += 2) pack.set_part(j, function(pack.template part<2>(j)));
}

// One test for the whole pack, of whether all are normal numbers above 0.
template <class T, int kCount>
TR_DEVICE void take_logs(Pack<T, kCount>& pack) {
  const auto least = math::to_bits(math::kSmallestNormal<T>);
  math::Bits<T> most = 0;
#pragma unroll
  for (const T each : pack.at) most = math::larger(math::to_bits(each) - least, most);
  if (most >= math::to_bits(math::kInfinity<T>) - least) {
    return each_pair(pack, [](Pack<T, 2> pair) { return any_logs(pair); });
  }
#pragma unroll
  for (T& each : pack.at) each = math::log_of_normal(each);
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
    if constexpr (kSimple == math::Derive::kLog) {
      if (how == kSimple) take_logs(pack);
    } else if constexpr (math::is_simple(kSimple)) {
      if (how == kSimple) {
#pragma unroll
        for (T& each : pack.at) each = math::derive(kSimple, each);
      }
    }
    if constexpr (math::is_by_form(kOther)) {
      if (how == kOther)
        each_pair(pack, [&](Pack<T, 2> pair) { return by_form<kOther>(pair, form()); });
    }
  }
}

template <class Pass, class T, int kCount, int... kInput>
TR_DEVICE void apply(math::Options options, const Pack<T, kCount> (&inputs)[kInputs<Pass>],
                     Pack<T, kCount> (&outputs)[kOutputs<Pass>],
                     std::integer_sequence<int, kInput...>) {
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const auto results = results_of<Pass>(options, inputs[kInput].at[j]...);
#pragma unroll
    for (int i = 0; i < kOutputs<Pass>; ++i) outputs[i].at[j] = results.value[i];
  }
}

}  // namespace torchreparam::cuda
