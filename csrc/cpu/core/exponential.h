// 2^x, e^x and log(1 + x) on vectors, over the ranges that softplus and softmax need.
// Each is a series that is good to a few roundings.
#pragma once

#include <array>
#include <numbers>

#include "simd.h"

namespace fastmine {

template <class T>
constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
// Adding this rounds a number to a whole n, and leaves the exponent field of 2ⁿ in the low bits.
template <class T>
constexpr T kExponentRounder =
    (int64_t{3} << (kFractionBits<T> - 1)) + std::numeric_limits<T>::max_exponent - 1;

// 2ⁿ·2^r for |r| ≤ ½, or 2ⁿ·e^r for |r| ≤ ½ ln 2, given shifted = n + kExponentRounder.
template <bool InPowersOfTwo, class V>
FASTMINE_INLINE V scaled_series(V shifted, V r) {
  using T = Element<V>;
  constexpr int kDegree = sizeof(T) == 4 ? 6 : 13;
  constexpr auto kTerms = [] {
    std::array<double, kDegree + 1> terms{1};
    for (int n = 1; n <= kDegree; ++n)
      terms[n] = terms[n - 1] * (InPowersOfTwo ? std::numbers::ln2 : 1) / n;
    return terms;
  }();
  V series = splat(T(kTerms[kDegree]));
  FASTMINE_UNROLL for (int n = kDegree - 1; n >= 0; --n) {
    series = fma(series, r, splat(T(kTerms[n])));
  }
  return series * (V)((Vec<std::make_unsigned_t<Int<T>>>)shifted << kFractionBits<T>);
}

// Powers of two below this count as 0. The product of two that remain is still a normal float.
template <class T>
constexpr T kLeastPower = sizeof(T) == 4 ? -50 : -1000;

// 2^x for x ≤ 0.
template <class V>
FASTMINE_INLINE V exp2_nonpositive(V x) {
  using T = Element<V>;
  const V shifted = x + kExponentRounder<T>;
  const V power = scaled_series<true>(shifted, x - (shifted - kExponentRounder<T>));
  return (V)((Mask<T>)power & (x > kLeastPower<T>));
}

// e^x for x ≤ 0. Results below the normal range become 0, and NaN stays NaN.
template <class V>
FASTMINE_INLINE V exp_nonpositive(V x) {
  using T = Element<V>;
  // ln 2 in two parts, of which the first is short enough to multiply exactly.
  constexpr T kHigh = 0.693359375, kLow = -2.12194440054690583e-4;
  constexpr T kLeast = sizeof(T) == 4 ? -87 : -708;
  const V shifted = fma(x, splat(T(std::numbers::log2e)), splat(kExponentRounder<T>));
  const V n = shifted - kExponentRounder<T>;
  const V r = fma(n, splat(-kLow), fma(n, splat(-kHigh), x));
  return x < kLeast ? V{} : scaled_series<false>(shifted, r);
}

// log(1 + x) for 0 ≤ x ≤ 1, as 2·atanh(x / (2 + x)).
template <class V>
FASTMINE_INLINE V log1p_unit(V x) {
  using T = Element<V>;
  constexpr int kDegree = sizeof(T) == 4 ? 13 : 33;
  const V s = x / (2 + x), square = s * s;
  V series = splat(T(2.0 / kDegree));
  FASTMINE_UNROLL for (int n = kDegree - 2; n > 0; n -= 2) {
    series = fma(series, square, splat(T(2.0 / n)));
  }
  return series * s;
}

}  // namespace fastmine
