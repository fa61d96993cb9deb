// What an elementwise op is made of.
//
// An op has a Signature and two formulas, Forward and Backward. A formula lists its inputs in
// kSources, and its `apply` takes one V for each, a Divisor or a Chance. Forward returns the
// op's outputs. Backward returns the gradient of each of its kTargets: an argument, a scale, or a
// scale's log. pass.h, the loops and csrc/ops/ do the rest: forms, dtypes, strides, broadcasts and
// autograd.
#pragma once

#include "math/chance.h"
#include "math/form.h"

namespace torchreparam {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

}  // namespace torchreparam

namespace torchreparam::math {

// The op's name is its family's and its method's, joined by an underscore.
struct Signature {
  const char* family;
  const char* method;
  int arguments;
  int outputs;
  int summed = -1;
  int constant = -1;
  int shift = -1;
  int draw = -1;
  bool is_linear = false;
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
  // The family's op of this name takes the same arguments and noise, and then output 0 as its draw.
  // Its value is 0, and it is added to the summed output for the sake of its gradient.
  constexpr Signature followed_by(const char* op) const { return with(&Signature::sequel, op); }
  // The op is linear in its arguments, so backward needs only those that have a form.
  constexpr Signature linear() const { return with(&Signature::is_linear, true); }
};

// The masks have one bit for each argument or output. The first two are for pass.h alone.
struct Options {
  uint8_t formed = 0;             // arguments that are not plain
  uint8_t numbered = 0;           // arguments whose form has numbers
  uint8_t unused = 0;             // outputs that got no gradient
  DType dtype = DType::kFloat32;  // of the results, and so of the gradient of a draw

  TR_INLINE bool is_used(int output) const { return !(unused >> output & 1); }

  // The smallest normal number that a result can be.
  template <class V>
  TR_INLINE Real<V> tiny() const {
    if (dtype == DType::kFloat64) return kSmallestNormal<V>;
    return dtype == DType::kFloat16 ? 0x1p-14f : kSmallestNormal<float>;
  }

  // The largest result below 1.
  template <class V>
  TR_INLINE Real<V> below_one() const {
    if (dtype == DType::kFloat64) return Real<V>(1 - 0x1p-53);
    return 1 - (dtype == DType::kFloat32   ? 0x1p-24f
                : dtype == DType::kFloat16 ? 0x1p-11f
                                           : 0x1p-8f);
  }

  // The least probability whose log is a result. For float16 it is the epsilon, which is smaller
  // than the root that kRarest would be.
  template <class V>
  TR_INLINE Real<V> rarest() const {
    if (dtype == DType::kFloat64) return kRarest<V>;
    return dtype == DType::kFloat16 ? 0x1p-10f : kRarest<float>;
  }
};

// math/random/noise.h makes each kind.
enum class Noise : uint8_t { kNormal, kSignedUniform };

struct Source {
  enum Role {
    kArgument,
    kNoise,
    kGradient,
    kChance,
    kScale,
    kLogScale,
    kDivisor,
    // pass.h adds these for the chain rule.
    kScaleIfPlain,
    kScaleIfFormed,
    kLogSlope,
  };
  Role role;
  int index;

  constexpr bool is_positive() const { return role >= kScale; }
};

constexpr Source argument(int index) { return {Source::kArgument, index}; }
constexpr Source gradient(int output) { return {Source::kGradient, output}; }
constexpr Source noise(Noise kind) { return {Source::kNoise, int(kind)}; }

// A probability, in either form. Its gradient is that of the argument, which Outcomes gives.
constexpr Source chance_of(int index) { return {Source::kChance, index}; }

// These three are made from a positive argument, in whatever form it came. They depend on that
// argument alone, so a loop may compute them once for all the elements that share it.
constexpr Source scale_of(int index) { return {Source::kScale, index}; }
constexpr Source log_scale_of(int index) { return {Source::kLogScale, index}; }
constexpr Source divisor_of(int index) { return {Source::kDivisor, index}; }

// A term of an output that was left out of the loss is 0, even if it is infinite or NaN.
template <class V>
TR_INLINE V unless_masked(V grad, V term) {
  return select(grad != 0, term, 0);
}

template <class V>
TR_INLINE V masked_product(V grad, V factor) {
  return unless_masked(grad, grad * factor);
}

// Whether a gradient can pass through a draw that moves by `stretch` for each unit of noise. It is
// divided by that on the way in and multiplied on the way out, and must stay in range meanwhile.
template <class V>
TR_INLINE auto passes_through_draw(Options options, V stretch) {
  const bool is_wide = !kSingle<V> && options.dtype == DType::kFloat64;
  const Real<V> most = options.dtype == DType::kFloat16 ? 0x1p10 : is_wide ? 0x1p400 : 0x1p40;
  return (stretch >= 1 / most) & (stretch < most);
}

// Whether a log-prob's gradient to its draw may be taken off again at the parameters. Both terms
// grow as the scale shrinks, and their difference must keep its digits.
template <class V>
TR_INLINE auto cancels_well(Options options, V scale) {
  return scale >= (options.dtype == DType::kFloat64 ? 0x1p-30f : 0x1p-9f);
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

// The base of a backward formula so short that masking all its results would show in its time.
struct MasksItself {};

// The base of a formula so long that more than one copy of it in a loop would show in the build.
struct Lengthy {};

// The base of a lengthy formula whose steps wait for each other, so that a CPU's loop of floats is
// worth its second copy.
struct Serial : Lengthy {};

// The forward formula of an op that is there for its gradient: how far an argument is from itself.
struct Zero {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    return results(x - x);
  }
};

template <class... Types>
struct List {};

}  // namespace torchreparam::math
