// The list of elementwise ops. Every loop and every binding is generated from it.
#pragma once

#include "math/families/normal.h"
#include "math/families/normal_kl.h"
#include "math/families/tanh_normal.h"

namespace torchreparam::math {

template <class... Types>
struct List {};

using Ops =
    List<NormalRsample, NormalLogProb, NormalRsampleAndLogProb, NormalSampleAndLogProb,
         NormalPathOnly, NormalThroughDraw, NormalEntropy, NormalKlOfScales, NormalKlOfLogs,
         TanhNormalRsample, TanhNormalRsampleAndLogProb, TanhNormalSampleAndLogProb,
         TanhNormalPathOnly, TanhNormalThroughDraw, TanhNormalOwnLogProb, TanhNormalLogProb>;

// With noise as its input this pass draws, and with a smaller output it sums.
struct Copy {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    return results(x);
  }
};

// None of the domains holds NaN, and all of them hold +inf.
enum class Domain { kReal, kNonNegative, kPositive, kLogOfPositive };

// 1 for an element outside the domain, else 0. Its sum validates an argument.
template <Domain kDomain>
struct Outside {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    constexpr bool kFromZero = kDomain == Domain::kNonNegative || kDomain == Domain::kPositive;
    constexpr bool kOpen = kDomain == Domain::kPositive || kDomain == Domain::kLogOfPositive;
    const V bound = splat<V>(kFromZero ? 0 : -kInfinity<V>);
    return results(select(kOpen ? x > bound : x >= bound, V{}, 1));
  }
};

template <class... Op>
auto passes_of(List<Op...>) -> List<Copy, Outside<Domain::kReal>, Outside<Domain::kNonNegative>,
                                    Outside<Domain::kPositive>, Outside<Domain::kLogOfPositive>,
                                    typename Op::Forward..., Masked<typename Op::Backward>...>;

using Passes = decltype(passes_of(Ops{}));

template <class Wanted, class First, class... Rest>
constexpr int position(List<First, Rest...>) {
  if constexpr (std::is_same_v<Wanted, First>) {
    return 0;
  } else {
    return 1 + position<Wanted>(List<Rest...>{});
  }
}

// The number by which a loop is told to run this pass.
template <class Pass>
inline constexpr int kPassId = position<Pass>(Passes{});

}  // namespace torchreparam::math
