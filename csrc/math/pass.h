// A formula as the loops run it. This is the one place that knows what a form means for a formula:
// what each input is derived by, and how a gradient gets back to the raw argument.
#pragma once

#include <iterator>
#include <utility>

#include "math/formula.h"

namespace torchreparam::math {

constexpr Derive derivation(Source::Role role, Form::Kind kind) {
  const auto by_kind = [kind](Derive plain, Derive log, Derive with_numbers) {
    return kind == Form::kPlain ? plain : kind == Form::kLog ? log : with_numbers;
  };
  switch (role) {
    case Source::kScale:
      return by_kind(Derive::kNothing, Derive::kExp, Derive::kFormValue);
    case Source::kLogScale:
      return by_kind(Derive::kLog, Derive::kNothing, Derive::kFormLog);
    case Source::kDivisor:
      return by_kind(Derive::kNothing, Derive::kInverseRoot, Derive::kFormInverseRoot);
    case Source::kScaleIfPlain:
      return by_kind(Derive::kNothing, Derive::kUnread, Derive::kUnread);
    case Source::kScaleIfFormed:
      return by_kind(Derive::kUnread, Derive::kExp, Derive::kFormValue);
    case Source::kLogSlope:
      return by_kind(Derive::kUnread, Derive::kUnread, Derive::kFormLogSlope);
    default:
      return Derive::kNothing;
  }
}

// The one simple derivation that a source of this role can need.
template <Source::Role kRole>
inline constexpr Derive kDerivation =
    derivation(kRole, kRole == Source::kLogScale ? Form::kPlain : Form::kLog);

struct Sources {
  Source at[16] = {};
  int size = 0;

  template <size_t kSize>
  constexpr Sources(const Source (&listed)[kSize]) {
    for (const Source source : listed) at[size++] = source;
  }

  constexpr int find(Source::Role role, int index) const {
    for (int i = 0; i < size; ++i) {
      if (at[i].role == role && at[i].index == index) return i;
    }
    return -1;
  }

  constexpr int arguments() const {
    int count = 0;
    for (int i = 0; i < size; ++i) count = at[i].index < count ? count : at[i].index + 1;
    return count;
  }

  // Where the chain rule finds an argument's scale. A plain argument's divisor is its scale too.
  constexpr int find_scale(int index, const Sources& targets) const {
    const bool to_scale = targets.find(Source::kScale, index) >= 0;
    for (const Source::Role role :
         {Source::kScale, Source::kScaleIfFormed, Source::kScaleIfPlain}) {
      if (find(role, index) >= 0) return find(role, index);
    }
    return to_scale ? -1 : find(Source::kDivisor, index);
  }

  // With all that the chain rule needs to reach these targets' arguments. The slopes come last.
  constexpr Sources chained_to(const Sources& targets) const {
    Sources all = *this;
    for (const bool adds_slopes : {false, true}) {
      for (int index = 0; index < targets.arguments(); ++index) {
        const bool to_scale = targets.find(Source::kScale, index) >= 0;
        const bool to_log = targets.find(Source::kLogScale, index) >= 0;
        if (!(to_scale || to_log) || (!adds_slopes && find_scale(index, targets) >= 0)) continue;
        const Source::Role scale = !to_log    ? Source::kScaleIfFormed
                                   : to_scale ? Source::kScale
                                              : Source::kScaleIfPlain;
        all.at[all.size++] = {adds_slopes ? Source::kLogSlope : scale, index};
      }
    }
    return all;
  }
};

template <Source::Role kRole, int kIndex, class V>
TR_INLINE auto as_source(Options options, V input) {
  if constexpr (kRole == Source::kDivisor) {
    return Divisor<V>{input, bool(options.formed >> kIndex & 1)};
  } else if constexpr (kRole == Source::kChance) {
    return Chance<V>{input, bool(options.formed >> kIndex & 1)};
  } else {
    return input;
  }
}

template <class Formula, size_t kInput>
inline constexpr Source::Role kRole = Formula::kSources[kInput].role;
template <class Formula, size_t kInput>
inline constexpr int kIndex = Formula::kSources[kInput].index;
template <class Formula>
using EachSource = std::make_index_sequence<std::size(Formula::kSources)>;

template <class Formula, class V, size_t... kInput>
TR_INLINE auto evaluate(Options options, const V* inputs, std::index_sequence<kInput...>) {
  return Formula::apply(options, as_source<kRole<Formula, kInput>, kIndex<Formula, kInput>>(
                                     options, inputs[kInput])...);
}

template <class Formula>
struct ForwardPass : Formula {
  template <class V, class... Rest>
  static TR_INLINE auto apply(Options options, V first, Rest... rest) {
    const V inputs[] = {first, rest...};
    return evaluate<Formula>(options, inputs, EachSource<Formula>{});
  }
};

template <class Formula>
inline constexpr Sources kChained = Sources(Formula::kSources).chained_to(Formula::kTargets);

// It returns the gradient of each raw argument. An element that was left out of the loss gets
// gradients of 0, whatever it holds. The sources start with the one or two upstream gradients.
template <class Formula, class = std::make_index_sequence<kChained<Formula>.size>>
struct BackwardPass;

template <class Formula, size_t... kInput>
struct BackwardPass<Formula, std::index_sequence<kInput...>> {
  static constexpr Source kSources[] = {kChained<Formula>.at[kInput]...};

  template <class V, class... Rest>
  static TR_INLINE auto apply(Options options, V first, Rest... rest) {
    const V inputs[] = {first, rest...};
    const auto found = evaluate<Formula>(options, inputs, EachSource<Formula>{});
    return gradients(options, inputs, found.value, EachArgument{});
  }

 private:
  static constexpr Sources kTargets = Formula::kTargets;
  using EachArgument = std::make_index_sequence<kTargets.arguments()>;

  static constexpr bool kMasksItself = std::is_base_of_v<MasksItself, Formula>;
  static constexpr bool kHasTwo = kSources[1].role == Source::kGradient;

  template <size_t kArgument>
  struct Places {
    static constexpr int kItself = kTargets.find(Source::kArgument, kArgument);
    static constexpr int kOfScale = kTargets.find(Source::kScale, kArgument);
    static constexpr int kOfLog = kTargets.find(Source::kLogScale, kArgument);
    static constexpr int kScale = kChained<Formula>.find_scale(kArgument, kTargets);
    static constexpr int kLogSlope = kChained<Formula>.find(Source::kLogSlope, kArgument);
  };

  template <class V, size_t... kArgument>
  static TR_INLINE auto gradients(Options options, const V* inputs, const V* found,
                                  std::index_sequence<kArgument...>) {
    if constexpr (kMasksItself) {
      return results(chain<kArgument>(options, inputs, found)...);
    } else {
      const V upstream = kHasTwo ? abs(inputs[0]) + abs(inputs[1]) : inputs[0];
      return results(unless_masked(upstream, chain<kArgument>(options, inputs, found))...);
    }
  }

  // One output may be left out while the other is not, so then each term has a mask of its own.
  template <class V>
  static TR_INLINE V term(V grad, V factor) {
    return kMasksItself || kHasTwo ? unless_masked(grad, factor) : factor;
  }

  template <size_t kArgument, class V>
  static TR_INLINE V chain(Options options, const V* inputs, const V* found) {
    using At = Places<kArgument>;
    if constexpr (At::kItself >= 0) {
      return found[At::kItself];
    } else if constexpr (At::kLogSlope < 0) {
      return V{};
    } else {
      // Adding -0 changes nothing, and so compiles to nothing.
      V of_scale = splat<V>(-0.0), of_log = of_scale;
      if constexpr (At::kOfScale >= 0) of_scale = found[At::kOfScale];
      if constexpr (At::kOfLog >= 0) of_log = found[At::kOfLog];
      const V scale = inputs[At::kScale], log_slope = inputs[At::kLogSlope];
      if (!(options.formed >> kArgument & 1)) {
        return At::kOfLog < 0 ? of_scale : of_scale + term(of_log, of_log / scale);
      }
      if (At::kOfScale >= 0) of_log = fma(of_scale, term(of_scale, scale), of_log);
      if (!(options.numbered >> kArgument & 1)) return of_log;
      return unless_masked(of_log, unless_masked(log_slope, of_log * log_slope));
    }
  }
};

template <class Mark, class Pass>
inline constexpr bool kIsMarked = std::is_base_of_v<Mark, Pass>;
template <class Mark, class Formula, class Inputs>
inline constexpr bool kIsMarked<Mark, BackwardPass<Formula, Inputs>> = kIsMarked<Mark, Formula>;

template <class Pass>
inline constexpr bool kIsLengthy = kIsMarked<Lengthy, Pass>;

}  // namespace torchreparam::math
