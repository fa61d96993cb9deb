// KL(p || q) of two rows of classes, whose forms P and Q are each Logits or Weights.
#pragma once

#include "math/rows/categorical.h"

namespace torchreparam::math {

// All that backward needs to know of a pair of rows.
template <class V>
struct Divergence {
  Mass<V> p, q;
  V kl;
  V unfloored;  // p's probability of the classes whose log-prob under q is above the floor
};

// What each class needs to know of its row. `least` is the floor, as a log-weight.
template <class V>
struct SideTerms {
  V reference, inverse_total, least;
  V scale = splat<V>(1);

  template <class Form>
  TR_INLINE V weight(V entry) const {
    return Form::weight(entry, reference, scale);
  }
};

template <class V>
inline constexpr Real<V> kLogRarest = Real<V>((kSingle<V> ? -63 : -511) * 0.6931471805599453);

template <class V, class P, class Q>
struct ClassPair {
  SideTerms<V> p, q;
  V shift;  // log(p's total / q's total), rounded once, so that close rows keep their digits

  TR_INLINE V prob(V p_entry) const { return p.template weight<P>(p_entry) * p.inverse_total; }
  TR_INLINE V q_weight(V q_entry) const { return q.template weight<Q>(q_entry); }

  // log(p / q). It is 0 where p has no mass, and else +inf where q has none.
  TR_INLINE V log_ratio(V prob, V p_entry, V q_entry) const {
    V ratio = (log_weight<P>(p_entry, p) - log_weight<Q>(q_entry, q)) - shift;
    if (!Q::kIsLogits) ratio += select(q_entry == 0, splat<V>(kInfinity<V>), 0);
    return select(prob != 0, ratio, 0);
  }

  TR_INLINE V unfloored(V prob, V q_weight) const {
    return Q::kIsLogits ? prob : select(q_weight * q.inverse_total < kRarest<V>, V{}, prob);
  }

  // An infinite KL is a constant.
  static TR_INLINE V slope(V kl, V upstream) { return select(kl == kInfinity<V>, V{}, upstream); }

  TR_INLINE V gradient_of_p(V prob, V log_ratio, V kl, V upstream) const {
    const V excess = select(kl == kInfinity<V>, V{}, log_ratio - kl);
    if (P::kIsLogits) return zero_unless_used(upstream, prob * excess * upstream);
    const V own = excess - select(prob < kRarest<V>, splat<V>(1), 0);
    return zero_unless_used(upstream, own * slope(kl, upstream) * p.inverse_total / p.reference);
  }

  // That of a log-prob under q, with -p for the upstream gradient of each class.
  TR_INLINE V gradient_of_q(V prob, V q_entry, V q_weight, V kl, V all_unfloored,
                            V upstream) const {
    const V factor = -slope(kl, upstream), sum = Q::kIsLogits ? factor : factor * all_unfloored;
    const RowTerms<V> row{q.reference, q.inverse_total, V{}, V{}, sum, V{}, upstream};
    return Q::gradient(q_entry, q_weight, factor * unfloored(prob, q_weight), row);
  }

 private:
  template <class Form>
  static TR_INLINE V log_weight(V entry, const SideTerms<V>& side) {
    if (Form::kIsLogits) return (entry - side.reference) * side.scale;
    return at_least(Form::bounded_log_weight(entry, side.reference), side.least);
  }
};

template <class V>
TR_INLINE SideTerms<V> side_terms(const Mass<double>& mass, double log_total, double scale) {
  return {splat<V>(mass.reference), splat<V>(1 / mass.total), splat<V>(kLogRarest<V> + log_total),
          splat<V>(scale)};
}

template <class V, class P, class Q>
TR_INLINE ClassPair<V, P, Q> pair_of(const Divergence<double>& found, double p_scale,
                                     double q_scale) {
  const double log_p = log_total(found.p), log_q = log_total(found.q);
  return {side_terms<V>(found.p, log_p, p_scale), side_terms<V>(found.q, log_q, q_scale),
          splat<V>(log_p - log_q)};
}

}  // namespace torchreparam::math
