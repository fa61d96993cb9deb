// How a positive argument is made from the raw tensor that the kernels are given.
// torchreparam/_ops/engine/forms.py is the same in plain torch.
#pragma once

#include "math/special/elementary.h"

namespace torchreparam::math {

// An op may have this many positive arguments.
inline constexpr int kMaxForms = 4;

struct Form {
  enum Kind : uint8_t {
    kPlain,     // raw
    kLog,       // exp(raw)
    kExp,       // exp(factor clamp(raw, low, high))
    kSoftplus,  // low + softplus(raw)
    kLogit,     // sigmoid(raw), which only a probability has: see chance.h
  };
  Kind kind;
  double factor, low, high;

  // The first two kinds are derived inside a pass's own loop, and the others in one that all share.
  constexpr bool has_numbers() const { return kind == kExp || kind == kSoftplus; }
  constexpr bool operator==(const Form& other) const {
    return kind == other.kind && factor == other.factor && low == other.low && high == other.high;
  }
};

// What is done to an input as it is read.
enum class Derive : uint8_t {
  kNothing,
  kUnread,  // the pass has no use for it under this form
  kExp,
  kLog,
  kInverseRoot,
  // These four need the form's numbers.
  kFormValue,
  kFormLog,
  kFormInverseRoot,
  kFormLogSlope,  // d log(value) / d raw
};

TR_INLINE constexpr bool is_by_form(Derive how) { return how >= Derive::kFormValue; }
TR_INLINE constexpr bool is_simple(Derive how) { return how >= Derive::kExp && !is_by_form(how); }

template <class V>
TR_INLINE V derive(Derive how, V x) {
  if (how == Derive::kExp) return exp(x);
  if (how == Derive::kLog) return log(x);
  // Kept finite, so that 0 / scale is 0. Past the cap, any other quotient's square overflows.
  if (how == Derive::kInverseRoot) return exp(at_most(x * -0.5f, kSingle<V> ? 88 : 709));
  return x;
}

template <class V>
TR_INLINE V derive_exp(Derive how, V raw, Real<V> factor, Real<V> low, Real<V> high) {
  if (how == Derive::kFormLogSlope) return select((raw < low) | (raw > high), V{}, factor);
  const V log_value = at_most(at_least(raw, low), high) * factor;
  if (how == Derive::kFormLog) return log_value;
  return derive(how == Derive::kFormValue ? Derive::kExp : Derive::kInverseRoot, log_value);
}

// From exp(-|raw|) and the value, which all four share.
template <class V>
TR_INLINE V derive_softplus(Derive how, V raw, Real<V> floor, V odds, V value) {
  if (how == Derive::kFormValue) return value;
  // From here down the value is exp(raw) to the last digit, and may underflow.
  const auto is_exp = raw < (floor > 0 ? -kInfinity<V> : kSingle<V> ? -20 : -40);
  if (how == Derive::kFormLog) return select(is_exp, raw, log(value));
  if (how == Derive::kFormLogSlope) {
    return select(is_exp, splat<V>(1), select(raw < 0, odds, 1) / fma(odds, value, value));
  }
  const V inverse_root = 1 / sqrt(value);
  if (!TR_RARELY(is_exp)) return inverse_root;
  return select(is_exp, derive(Derive::kInverseRoot, raw), inverse_root);
}

template <class V>
TR_INLINE V derive_softplus(Derive how, V raw, Real<V> floor) {
  const V odds = exp_of_non_positive(-abs(raw));
  return derive_softplus(how, raw, floor, odds, softplus(raw, odds) + floor);
}

// Division by a scale that may be out of the dtype's range.
template <class V>
struct Divisor {
  V factor;  // the scale, or one over its root
  bool is_inverse_root = false;

  TR_INLINE V divide(V x) const { return is_inverse_root ? x * factor * factor : x / factor; }

  // (value - loc) / scale, also where the difference alone overflows.
  TR_INLINE V standardize(V value, V loc) const {
    const V difference = value - loc;
    const auto overflowed = abs(difference) == kInfinity<V>;
    if (!TR_RARELY(overflowed)) return divide(difference);
    return select(overflowed, divide(value * 0.5f - loc * 0.5f) * 2, divide(difference));
  }
};

}  // namespace torchreparam::math
