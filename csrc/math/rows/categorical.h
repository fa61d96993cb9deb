// A row of classes, given by raw logits or by weights that need not sum to 1.
//
// Every quantity is taken relative to a reference, the row's largest entry, so that neither a large
// common offset nor a large common factor costs digits or overflows. Only then are logits
// multiplied by their `scale`, the inverse of a temperature. Weights have none.
#pragma once

#include "math/random/noise.h"

namespace torchreparam::math {

// Of some classes: the sum of their weights, and of weight * log(weight), relative to `reference`.
template <class V>
struct Mass {
  V reference, total, moment;
};

// What the gradient of each class needs to know of its row.
template <class V>
struct RowTerms {
  V reference, inverse_total, log_total, entropy;
  V of_log_probs;  // the upstream gradient, summed over the row's draws
  V of_entropy;
  V used;  // 0 only if every upstream gradient of the row is 0, which their sum can't tell
  V scale = splat<V>(1);
};

// What is left out of the loss has a gradient of 0. That holds too for a row with no mass, NaN or
// +inf, whose terms would turn a product with 0 into NaN.
template <class V>
TR_INLINE V zero_unless_used(V used, V gradient) {
  return select(used != 0, gradient, 0);
}

struct Logits {
  static constexpr bool kIsLogits = true;
  template <class V>
  static constexpr Real<V> kMasked = -kInfinity<V>;
  // Where a maximum starts. It is finite, so that a masked class has weight 0 and not NaN.
  template <class V>
  static constexpr Real<V> kLeastReference = std::numeric_limits<Real<V>>::lowest();

  template <class V>
  static TR_INLINE V weight(V logit, V reference, V scale = splat<V>(1)) {
    return exp_of_non_positive((logit - reference) * scale);
  }

  // For a product with the weight, which is 0 at this bound.
  template <class V>
  static TR_INLINE V bounded_log_weight(V logit, V reference, V scale = splat<V>(1)) {
    return at_least((logit - reference) * scale, kExpIsZero<V>);
  }

  template <class V>
  static TR_INLINE V log_prob(V logit, V reference, V log_total, V /*floor*/,
                              V scale = splat<V>(1)) {
    return (logit - reference) * scale - log_total;
  }

  // That of the scaled logit. `hits` is the upstream gradient, summed over the draws of this class.
  template <class V>
  static TR_INLINE V gradient(V logit, V weight, V hits, const RowTerms<V>& row) {
    const V surprise =
        bounded_log_weight(logit, row.reference, row.scale) - row.log_total + row.entropy;
    const V prob = weight * row.inverse_total;
    const V slope = -fma(surprise, row.of_entropy, row.of_log_probs);
    return zero_unless_used(row.used, fma(prob, slope, hits));
  }
};

struct Weights {
  static constexpr bool kIsLogits = false;
  template <class V>
  static constexpr Real<V> kMasked = 0;
  template <class V>
  static constexpr Real<V> kLeastReference = kSmallestNormal<V>;

  template <class V>
  static TR_INLINE V weight(V given, V reference, V /*scale*/ = V()) {
    return given / reference;
  }

  template <class V>
  static TR_INLINE V bounded_log_weight(V given, V reference, V /*scale*/ = V()) {
    return log_of_normal(larger(given / reference, splat<V>(kSmallestNormal<V>)));
  }

  template <class V>
  static TR_INLINE V log_prob(V given, V reference, V log_total, V log_floor, V /*scale*/ = V()) {
    return at_least(bounded_log_weight(given, reference) - log_total, log_floor);
  }

  // `hits` leaves out the draws whose log-prob is the floor, which is a constant.
  template <class V>
  static TR_INLINE V gradient(V /*given*/, V weight, V hits, const RowTerms<V>& row) {
    const V prob = weight * row.inverse_total, floored = at_least(prob, kRarest<V>);
    // The product is NaN for a row with no mass, and otherwise 0.
    V slope = hits / floored - fma(row.inverse_total, 0, row.of_log_probs);
    if (any(row.of_entropy != 0)) {
      const V own = select(prob < kRarest<V>, splat<V>(1), 0) - log_of_normal(floored);
      slope = fma(own - row.entropy, row.of_entropy, slope);
    }
    return zero_unless_used(row.used, slope * row.inverse_total / row.reference);
  }
};

// The same mass, relative to a reference that is at least its own.
template <class Form, class V>
TR_INLINE Mass<V> rebase(const Mass<V>& mass, V reference, V scale = splat<V>(1)) {
  const V factor = Form::weight(mass.reference, reference, scale);
  const V shift = Form::bounded_log_weight(mass.reference, reference, scale);
  return {reference, factor * mass.total, factor * fma(mass.total, shift, mass.moment)};
}

// NaN for a row with no mass, and so is all that is made from it.
template <class V>
TR_INLINE V log_total(const Mass<V>& mass) {
  return log(select(mass.total > 0, mass.total, kNaN<V>));
}

template <class V>
TR_INLINE V entropy(const Mass<V>& mass, V log_total) {
  return log_total - mass.moment / mass.total;
}

// `uses_log_prob` is whether any of the row's log-probs has an upstream gradient other than 0.
template <class V>
TR_INLINE RowTerms<V> row_terms(const Mass<double>& mass, double of_log_probs, double of_entropy,
                                bool uses_log_prob = true, double scale = 1) {
  const double log_sum = log_total(mass);
  const bool used = uses_log_prob || of_entropy != 0;
  return {splat<V>(mass.reference), splat<V>(1 / mass.total),
          splat<V>(log_sum),        splat<V>(entropy(mass, log_sum)),
          splat<V>(of_log_probs),   splat<V>(of_entropy),
          splat<V>(used),           splat<V>(scale)};
}

// The same where the entropy has no gradient, which saves a logarithm.
template <class V>
TR_INLINE RowTerms<V> log_prob_terms(V reference, V total, V of_log_probs, bool used = true) {
  return {reference, 1 / total, V{}, V{}, of_log_probs, V{}, splat<V>(used)};
}

// Whether a draw's log-prob is above the floor, and so has a gradient.
template <class Form>
TR_INLINE bool is_above_floor(double entry, const Mass<double>& mass, double floor) {
  return Form::kIsLogits || !(Form::weight(entry, mass.reference) < floor * mass.total);
}

// Two uniforms in (0, 1) for each lane's 64-bit counter. V holds doubles.
template <class V>
TR_INLINE Draws<V> uniforms_at(const Key& key, Bits<V> counter, uint32_t attempt = 0) {
  const Bits<V> zero{};
  Quad<Bits<V>> quads[] = {
      {{counter & 0xFFFFFFFF, counter >> 32, zero + (key.word[2] ^ attempt), zero + key.word[3]}}};
  philox(quads, key.word[0], key.word[1]);
  const Quad<Bits<V>>& words = quads[0];
  // 52 bits make a number in [1, 2), and the difference is exact: an odd multiple of 2^-53.
  const Bits<V> one = to_bits(splat<V>(1));
  const V first = bit_cast<V>(one | words.word[0] << 20 | words.word[1] >> 12);
  const V second = bit_cast<V>(one | words.word[2] << 20 | words.word[3] >> 12);
  return {{first - (1 - 0x1p-53), second - (1 - 0x1p-53)}};
}

// The point of the running sum that a uniform picks: in [0, total), whatever the uniform is. The
// first class whose running sum exceeds it has a weight above 0.
template <class V>
TR_INLINE V threshold(V uniform, V total) {
  return smaller(larger(uniform, V{}), splat<V>(1 - 0x1p-53)) * total;
}

template <class V>
TR_INLINE V gumbel(V uniform) {
  return -log_of_normal(-log_of_normal(uniform));
}

}  // namespace torchreparam::math
