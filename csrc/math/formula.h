// What an elementwise op is made of.
//
// An op has a Signature and two passes, Forward and Backward. A pass lists its inputs in kSources,
// and its `apply` takes one V for each. Forward returns the op's outputs, and Backward the gradient
// of each argument. The loops and csrc/ops/ do the rest: dtypes, strides, broadcasts and autograd.
#pragma once

#include "math/special/elementary.h"

namespace torchreparam::math {

struct Signature {
  const char* name;
  int arguments;
  int outputs;
  int summed = -1;
  int constant = -1;
  int shift = -1;
  int draw = -1;
  bool saves_logs_only = false;
  const char* sequel = nullptr;

  template <class T>
  constexpr Signature with(T Signature::* field, T value) const {
    Signature changed = *this;
    changed.*field = value;
    return changed;
  }

  // This output, which is the last, is summed over the event dimensions.
  constexpr Signature summing(int output) const { return with(&Signature::summed, output); }
  // This output carries no gradient.
  constexpr Signature with_constant(int output) const { return with(&Signature::constant, output); }
  // This argument is added to output 0 and does nothing else. So its gradient is that output's,
  // and it is not saved for backward.
  constexpr Signature shifted_by(int argument) const { return with(&Signature::shift, argument); }
  // This argument, which is the last, is the draw that the other arguments and the noise make. So
  // it is neither read nor saved, and is there to get a gradient.
  constexpr Signature taking_draw(int argument) const { return with(&Signature::draw, argument); }
  // The op of this name takes the same arguments and noise, and then output 0 as its draw. Its
  // value is 0, and it is added to the summed output for the sake of its gradient.
  constexpr Signature followed_by(const char* op) const { return with(&Signature::sequel, op); }
  // The op is linear in every argument but a log_scale, so backward needs no other.
  constexpr Signature saving_logs_only() const { return with(&Signature::saves_logs_only, true); }
};

// The masks have one bit for each argument or output.
struct Options {
  uint32_t logs = 0;        // arguments that are a log_scale, not a scale
  uint16_t unused = 0;      // outputs that got no gradient
  bool is_float16 = false;  // the results are, and so is the gradient of a draw

  TR_INLINE bool is_log(int argument) const { return logs >> argument & 1; }
  TR_INLINE bool is_used(int output) const { return !(unused >> output & 1); }
};

struct Source {
  enum Role { kArgument, kScale, kLogScale, kDivisor, kSlope, kNoise, kGradient };
  Role role;
  int index;
};

constexpr Source argument(int index) { return {Source::kArgument, index}; }
constexpr Source gradient(int output) { return {Source::kGradient, output}; }
constexpr Source noise() { return {Source::kNoise, 0}; }

// These four are made from an argument that is a scale or a log_scale. They depend on that
// argument alone, so a loop may compute them once for all the elements that share it.
constexpr Source scale_of(int index) { return {Source::kScale, index}; }
constexpr Source log_scale_of(int index) { return {Source::kLogScale, index}; }
constexpr Source divisor_of(int index) { return {Source::kDivisor, index}; }  // see Divisor
// d scale / d log_scale. It is not read where the argument is a scale.
constexpr Source slope_of(int index) { return {Source::kSlope, index}; }

enum class Derive : uint8_t { kNothing, kExp, kLog, kInverseRoot };

constexpr Derive derivation(Source::Role role, bool is_log) {
  if (role == Source::kScale || role == Source::kSlope) {
    return is_log ? Derive::kExp : Derive::kNothing;
  }
  if (role == Source::kLogScale) return is_log ? Derive::kNothing : Derive::kLog;
  return role == Source::kDivisor && is_log ? Derive::kInverseRoot : Derive::kNothing;
}

template <class V>
TR_INLINE V derive(Derive how, V x) {
  if (how == Derive::kExp) return exp(x);
  if (how == Derive::kLog) return log(x);
  // Kept finite, so that 0 / scale is 0. Past the cap, any other quotient's square overflows.
  if (how == Derive::kInverseRoot) return exp(at_most(x * -0.5f, kSingle<V> ? 88 : 709));
  return x;
}

// What a source of this role is derived by, in the one form of its argument that needs deriving.
template <Source::Role kRole>
inline constexpr Derive kDerivation = derivation(kRole, kRole != Source::kLogScale);

// Division by a scale that may be out of the dtype's range.
template <class V>
struct Divisor {
  V factor;  // the scale, or exp(-log_scale / 2)
  bool is_log;

  TR_INLINE V divide(V x) const { return is_log ? x * factor * factor : x / factor; }

  // (value - loc) / scale, also where the difference alone overflows.
  TR_INLINE V standardize(V value, V loc) const {
    const V difference = value - loc;
    const auto overflowed = abs(difference) == kInfinity<V>;
    if (!TR_RARELY(overflowed)) return divide(difference);
    return select(overflowed, divide(value * 0.5f - loc * 0.5f) * 2, divide(difference));
  }

  // The gradient of the argument, from that of log_scale.
  TR_INLINE V chain(V grad_log_scale) const {
    return is_log ? grad_log_scale : grad_log_scale / factor;
  }
};

// A term of an output that was left out of the loss is 0, even if it is infinite or NaN.
template <class V>
TR_INLINE V unless_masked(V grad, V term) {
  return select(grad != 0, term, 0);
}

// Whether a gradient can pass through a draw that moves by `stretch` for each unit of noise. It is
// divided by that on the way in and multiplied on the way out, and must stay in range meanwhile.
template <class V>
TR_INLINE auto passes_through_draw(Options options, V stretch) {
  return (stretch >= (options.is_float16 ? 0x1p-10f : 0x1p-40f)) & (stretch < 0x1p40f);
}

template <class V, int kCount>
struct Results {
  static constexpr int kSize = kCount;
  V value[kCount];
};

template <class V, class... More>
TR_INLINE Results<V, 1 + sizeof...(More)> results(V first, More... more) {
  return {{first, more...}};
}

// The base of a backward pass so short that masking all its results would show in its time.
struct MasksItself {};

// A backward pass as it is run: an element that was left out of the loss gets gradients of 0,
// whatever it holds. The sources start with the one or two upstream gradients.
template <class Backward>
struct Masked : Backward {
  static constexpr bool kHasTwo = Backward::kSources[1].role == Source::kGradient;

  template <class V, class... Rest>
  static TR_INLINE auto apply(Options options, V first, V second, Rest... rest) {
    auto found = Backward::apply(options, first, second, rest...);
    if constexpr (std::is_base_of_v<MasksItself, Backward>) return found;
    const V upstream = kHasTwo ? abs(first) + abs(second) : first;
    TR_UNROLL
    for (int i = 0; i < found.kSize; ++i) found.value[i] = unless_masked(upstream, found.value[i]);
    return found;
  }
};

}  // namespace torchreparam::math
