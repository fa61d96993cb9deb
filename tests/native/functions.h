// The elementary functions under test, each beside the C library's in a wider type.
#pragma once

#include "math/families/tanh_normal.h"
#include "math/special/gamma.h"

namespace torchreparam::probe {

// Calls visit(name, lowest x, highest x, ours, exact) for each.
template <class Visit>
void for_each_function(Visit visit) {
  constexpr double kAll = math::kInfinity<double>;
  const auto sine = [](auto t) { return std::sin(t * decltype(t)(1.5707963267948966192313L)); };
  const auto exp = [](auto x) { return std::exp(x); };
  const auto one = [](auto x) { return math::splat<decltype(x)>(1); };
  visit("exp", -kAll, kAll, [](auto x) { return math::exp(x); }, exp);
  visit("exp_of_non_positive", -kAll, 0, [](auto x) { return math::exp_of_non_positive(x); }, exp);
  visit(
      "expm1", -kAll, kAll, [](auto x) { return math::less_one(x, math::exp(x)); },
      [](auto x) { return std::expm1(x); });
  visit("log", 0, kAll, [](auto x) { return math::log(x); }, [](auto x) { return std::log(x); });
  visit(
      "log1p", -1 + 0x1p-24, 1e30, [](auto x) { return math::log_near_one(1 + x, x); },
      [](auto x) { return std::log1p(x); });
  visit(
      "softplus", -kAll, kAll,
      [](auto x) { return math::derive_softplus(math::Derive::kFormValue, x, 0); },
      [](auto x) { return std::max(x, decltype(x){}) + std::log1p(std::exp(-std::abs(x))); });
  visit("sine", -1, 1, [](auto t) { return math::direction(t).sine; }, sine);
  visit(
      "cosine", -1, 1, [](auto t) { return math::direction(t).cosine; },
      [=](auto t) { return sine(1 - std::abs(t)); });
  visit(
      "tanh", -kAll, kAll, [=](auto u) { return math::Squash(u, -one(u), one(u)).tanh(); },
      [](auto u) { return std::tanh(u); });
  visit(
      "atanh", -1, 1, [=](auto y) { return math::unsquash(y, -one(y), one(y)); },
      [](auto y) { return std::atanh(y); });
}

// Calls visit(name, ours) for each function that the C library has no match for.
template <class Visit>
void for_each_special(Visit visit) {
  visit("rest", [](auto a) { return math::Stirling(a).rest(math::log(a)); });
  visit("slope", [](auto a) { return math::Stirling(a).slope(); });
  visit("bend", [](auto a) { return math::Stirling(a).bend(); });
  visit("digamma_of_next", [](auto a) { return math::digamma_of_next(a); });
  visit("mills_ratio", [](auto x) { return math::Mills(x).ratio; });
  visit("mills_excess", [](auto x) { return math::Mills(x).excess; });
  visit("mills_next", [](auto x) { return math::Mills(x).next; });
  visit("normal_cdf", [](auto z) { return math::NormalTail(z).cdf(); });
  visit("normal_log_cdf", [](auto z) { return math::NormalTail(z).log_cdf(); });
  visit("normal_quantile", [](auto p) { return math::normal_quantile(p); });
}

}  // namespace torchreparam::probe
