// Written by tools/fit_polynomials.py: change that script, not this file.
#pragma once

#include "math/lanes.h"

namespace torchreparam::math {

// (exp(x) - 1 - x) / x^2, for x in [-0.347, 0.347].
template <class V>
TR_INLINE V exp_remainder(V x) {
  if constexpr (kSingle<V>) {
    // Fitted to 6.5e-08.
    return horner(x, 5.00000000e-01f, 1.66665766e-01f, 4.16665541e-02f, 8.36324667e-03f,
                  1.39262681e-03f);
  } else {
    // Fitted to 1.4e-18.
    return horner(x, 5.0000000000000000e-01, 1.6666666666666671e-01, 4.1666666666666671e-02,
                  8.3333333333260699e-03, 1.3888888888883703e-03, 1.9841269875048905e-04,
                  2.4801587325710759e-05, 2.7557255110978891e-06, 2.7557273436570488e-07,
                  2.5105337244665209e-08, 2.0914772832248089e-09);
  }
}

// 2 (atanh(s) - s) / s^3 with x = s^2, for x in [0, 0.0295].
template <class V>
TR_INLINE V atanh_remainder(V x) {
  if constexpr (kSingle<V>) {
    // Fitted to 1.9e-07.
    return horner(x, 6.66666852e-01f, 3.99887318e-01f, 2.95821589e-01f);
  } else {
    // Fitted to 3.1e-16.
    return horner(x, 6.6666666666666696e-01, 3.9999999999898189e-01, 2.8571428626570206e-01,
                  2.2222211037816589e-01, 1.8182896183483085e-01, 1.5331487235865734e-01,
                  1.4619343453512615e-01);
  }
}

// (x + x^2 / 2 - log(1 + x)) / x^2, for x in [-0.125, 0.125].
template <class V>
TR_INLINE V kl_quotient(V x) {
  if constexpr (kSingle<V>) {
    // Fitted to 1.7e-08.
    return horner(x, 1.00000002e+00f, -3.33333347e-01f, 2.49982519e-01f, -1.99984455e-01f,
                  1.69638107e-01f, -1.45499274e-01f);
  } else {
    // Fitted to 3.5e-17.
    return horner(x, 1.0000000000000000e+00, -3.3333333333333010e-01, 2.4999999999999697e-01,
                  -2.0000000000576906e-01, 1.6666666667207694e-01, -1.4285713990702370e-01,
                  1.2499999723337528e-01, -1.1111175696457833e-01, 1.0000060567179904e-01,
                  -9.0840492244579074e-02, 8.3269004534629917e-02, -8.0403963207528364e-02,
                  7.4692577284239697e-02);
  }
}

// sin(t pi/2) / t with x = t^2, for x in [0, 1].
template <class V>
TR_INLINE V sine_quotient(V x) {
  if constexpr (kSingle<V>) {
    // Fitted to 6.7e-09.
    return horner(x, 1.57079632e+00f, -6.45963760e-01f, 7.96899183e-02f, -4.67414384e-03f,
                  1.51671704e-04f);
  } else {
    // Fitted to 3.3e-19.
    return horner(x, 1.5707963267948966e+00, -6.4596409750624617e-01, 7.9692626246165646e-02,
                  -4.6817541353042554e-03, 1.6044118471309160e-04, -3.5988430204672576e-06,
                  5.6921364280986254e-08, -6.6844168318560846e-10, 5.8729757447999503e-12);
  }
}

// cos(t pi/2) / (1 - t^2) with x = t^2, for x in [0, 1].
template <class V>
TR_INLINE V cosine_quotient(V x) {
  if constexpr (kSingle<V>) {
    // Fitted to 8.8e-10.
    return horner(x, 9.99999999e-01f, -2.33700506e-01f, 1.99686062e-02f, -8.93535501e-04f,
                  2.36006896e-05f);
  } else {
    // Fitted to 2.5e-20.
    return horner(x, 1.0000000000000000e+00, -2.3370055013616983e-01, 1.9968957764878077e-02,
                  -8.9452299847364439e-04, 2.4737276358836732e-05, -4.6476599159529779e-07,
                  6.3214409042583571e-09, -6.5105291567976844e-11, 5.1084696854224100e-13);
  }
}

}  // namespace torchreparam::math
