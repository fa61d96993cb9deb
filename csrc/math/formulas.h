// The list of elementwise ops. Every loop and every binding is generated from it.
#pragma once

#include "math/families/bernoulli.h"
#include "math/families/beta.h"
#include "math/families/gamma.h"
#include "math/families/laplace.h"
#include "math/families/log_normal.h"
#include "math/families/normal.h"
#include "math/families/student_t.h"
#include "math/families/tanh_normal.h"
#include "math/families/truncated_normal.h"
#include "math/pass.h"

namespace torchreparam::math {

template <class... First, class... Second>
List<First..., Second...> operator+(List<First...>, List<Second...>);

using Ops =
    decltype(NormalOps{} + TanhNormalOps{} + LogNormalOps{} + LaplaceOps{} + BernoulliOps{} +
             GammaOps{} + BetaOps{} + StudentTOps{} + TruncatedNormalOps{});

template <Noise kKind>
struct Draw {
  static constexpr Source kSources[] = {noise(kKind)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    return results(x);
  }
};

// With a smaller output, this pass sums.
struct Copy {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    return results(x);
  }
};

// None of the domains holds NaN, and the first four hold +inf.
enum class Domain { kReal, kNonNegative, kPositive, kLogOfPositive, kProbability, kBoolean };

// 1 for an element outside the domain, else 0. Its sum validates an argument.
template <Domain kDomain>
struct Outside {
  static constexpr Source kSources[] = {argument(0)};
  template <class V>
  static TR_INLINE auto apply(Options, V x) {
    if (kDomain == Domain::kProbability) return results(select((x >= 0) & (x <= 1), V{}, 1));
    if (kDomain == Domain::kBoolean) return results(select((x == 0) | (x == 1), V{}, 1));
    constexpr bool kFromZero = kDomain == Domain::kNonNegative || kDomain == Domain::kPositive;
    constexpr bool kOpen = kDomain == Domain::kPositive || kDomain == Domain::kLogOfPositive;
    const V bound = splat<V>(kFromZero ? 0 : -kInfinity<V>);
    return results(select(kOpen ? x > bound : x >= bound, V{}, 1));
  }
};

template <class... Op>
auto passes_of(List<Op...>)
    -> List<Copy, Draw<Noise::kNormal>, Draw<Noise::kSignedUniform>, Outside<Domain::kReal>,
            Outside<Domain::kNonNegative>, Outside<Domain::kPositive>,
            Outside<Domain::kLogOfPositive>, Outside<Domain::kProbability>,
            Outside<Domain::kBoolean>, ForwardPass<typename Op::Forward>...,
            BackwardPass<typename Op::Backward>...>;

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
