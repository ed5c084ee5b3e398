// e^x and log(1 + x) on vectors, over the ranges that softplus and softmax need.
// Floats use series that are good to about 2e-7; doubles use the C library.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace fastmine {

// e^x for x ≤ 0. Results below the normal range become 0.
FASTMINE_INLINE Vec<float> exp_nonpositive(Vec<float> x) {
  // x = n·ln 2 + r with |r| ≤ ½ ln 2. Adding 1.5·2²³ rounds n and leaves it in the low bits.
  constexpr float kRounder = 12582912.0f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec<float> shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec<float> n = shifted - kRounder;
  const Vec<float> r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Vec<float> series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Vec<float> power = (Vec<float>)(((Vec<uint32_t>)shifted + 127) << 23);
  return x < -87.0f ? Vec<float>{} : series * power;
}

// log(1 + x) for 0 ≤ x ≤ 1, as 2·atanh(x / (2 + x)).
FASTMINE_INLINE Vec<float> log1p_unit(Vec<float> x) {
  const Vec<float> s = x / (2.0f + x), square = s * s;
  Vec<float> series = splat(2.0f / 13);
  for (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = fma(series, square, splat(term));
  }
  return series * s;
}

FASTMINE_INLINE Vec<double> exp_nonpositive(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

FASTMINE_INLINE Vec<double> log1p_unit(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::log1p(x[lane]);
  return x;
}

}  // namespace fastmine
